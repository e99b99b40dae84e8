# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py src/dualplane/planes/_native.c
CORE_VENV ?= .venv-core
CORE_TORCH ?= torch==2.13.0
CORE_TESTS := tests/codec tests/collectives tests/planes tests/test_context.py tests/test_loader.py tests/elastic/test_sync.py

# Tests start many interpreters, and each would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-core test-gpu test-install lint bench bench-gpu

demo: $(VENV)/.has-example
	$(BIN)/python examples/imagenet_elastic/demo.py

test: $(VENV)/.has-example $(VENV)/.has-test $(VENV)/.has-stacks
	$(BIN)/python -m pytest $(ARGS)

# The core, on an older torch and with no extras.
test-core: $(CORE_VENV)/.ready
	$(CORE_VENV)/bin/python -m pytest $(CORE_TESTS) $(ARGS)

# Without a GPU, every test is skipped with that reason.
test-gpu: $(VENV)/.has-example $(VENV)/.has-test
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-install: $(VENV)/.has-example
	.ci/check-install $(BIN)/python

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/state.py

bench-gpu: $(VENV)/.has-example
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/state.py --gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(CORE_VENV)/.ready: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(CORE_VENV)
	$(CORE_VENV)/bin/python -m pip install --quiet "$(CORE_TORCH)" --editable ".[test]"
	touch $@
