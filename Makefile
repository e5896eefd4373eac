# PYTHON=python3  use this interpreter as it is, in place of setting up .venv
# ARCHS=9.0a      CUDA architectures to compile, or `none`; see docs/contributing.md
# JOBS=4          compilers to run at once
# ARGS=...        passed on to pytest, the demo or the benchmark

ifndef PYTHON
PYTHON := .venv/bin/python
SETUP := .venv/.installed
endif

CXX_SOURCES = $(shell find kernel-src torch-ext tests scripts -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

.PHONY: build demo test bench lint clean

build: $(SETUP)
	$(PYTHON) scripts/build.py $(if $(ARCHS),--archs "$(ARCHS)") $(if $(JOBS),--jobs $(JOBS))

demo: build
	$(PYTHON) examples/demo.py $(ARGS)

test: build
	$(PYTHON) -m pytest $(ARGS)

bench: build
	$(PYTHON) benchmarks/scan.py $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m mypy examples
	@echo clang-format --dry-run
	@$(PYTHON) -c 'from clang_format import clang_format; clang_format()' --dry-run --Werror $(CXX_SOURCES)

clean:
	rm -rf build

.venv/.installed: scripts/requirements.txt
	@python3 -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Building needs Python 3.11 or later.")'
	test -x .venv/bin/python || python3 -m venv .venv
	.venv/bin/python -m pip install --quiet -r $<
	touch $@
