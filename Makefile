# PYTHON=python3  use this interpreter as it is, in place of setting up .venv
# ARCHS=9.0a      CUDA architectures to compile, or `none`; see docs/internals/contributing.md
# JOBS=4          compilers to run at once
# ARGS=...        passed on to pytest, the demo or the benchmark

ifndef PYTHON
PYTHON := .venv/bin/python
SETUP := .venv/.installed
endif

CXX_SOURCES = $(shell find kernel-src torch-ext tests scripts -name '*.cu' -o -name '*.cuh' -o -name '*.h' -o -name '*.cpp')

# Another interpreter may lack pytest-xdist, and some selections of tests need a process to themselves.
TEST_ARGS = $(or $(ARGS),$(if $(SETUP),-n logical --maxprocesses 4 --dist worksteal))

.PHONY: build demo test test-all test-vllm bench lint clean

build: $(SETUP)
	@$(PYTHON) scripts/build.py $(BUILD_FLAGS) $(if $(ARCHS),--archs "$(ARCHS)") $(if $(JOBS),--jobs $(JOBS))

# These compile only what this machine can run. The tests build the emulator for themselves.
demo test test-all bench: BUILD_FLAGS := --runnable --quiet

demo: build
	@$(PYTHON) examples/demo.py $(ARGS)

test: build
	$(PYTHON) -m pytest -m "not slow and not sanitizer and not soak" $(TEST_ARGS)

test-all: build
	$(PYTHON) -m pytest $(TEST_ARGS)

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
