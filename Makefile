# PYTHON=python3  use this interpreter as it is, in place of setting up .venv
# ARCHS=9.0a      CUDA architectures to compile, or `none`; see docs/contributing.md
# JOBS=4          compilers to run at once
# ARGS=...        passed on to pytest, the demo or the benchmark

ifndef PYTHON
PYTHON := .venv/bin/python
SETUP := .venv/.installed
endif

CXX_SOURCES = $(shell find kernel-src torch-ext tests scripts -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

.PHONY: build demo test test-vllm bench lint clean

build: $(SETUP)
	$(PYTHON) scripts/build.py $(if $(ARCHS),--archs "$(ARCHS)") $(if $(JOBS),--jobs $(JOBS))

demo: build
	$(PYTHON) examples/demo.py $(ARGS)

test: build
	$(PYTHON) -m pytest $(ARGS)

# vLLM finds a plugin by its entry point, so these tests take the package from a wheel. They keep
# bytecode, since each of vLLM's processes would compile thousands of modules again.
test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/python -m pip install --quiet --no-compile --no-deps --no-build-isolation -C archs=none .
	PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$(CURDIR)/.venv-vllm/bytecode" \
	  .venv-vllm/bin/python -m pytest -m "" --confcutdir tests/vllm_plugin tests/vllm_plugin $(ARGS)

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

.venv-vllm/.installed: scripts/vllm_environment.py scripts/requirements-vllm.txt $(SETUP)
	$(PYTHON) $< $(@D)
	touch $@
