# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_VENV ?= .venv-oldest
GPU_VENV ?= .venv-gpu
DIST_VENV ?= .venv-dist
BUILD_INPUTS := pyproject.toml setup.py $(wildcard src/dualplane/_native/*.[ch])

# Whole jobs and outside packages, which `make test` leaves to `make test-all`.
# Merely collecting the trainers' tests would import their packages.
QUICK := -m "not long" $(addprefix --ignore=tests/,integrations/hugging_face integrations/lightning examples/test_lora.py)
CORE_TESTS := $(addprefix tests/,codec values collectives transport memory data autograd ddp backend world/test_nccl.py \
	test_context.py test_compile.py test_simulated_gpu.py elastic/restore/test_sync.py elastic/items \
	elastic/commit/test_gpu.py elastic/commit/replicas)
BENCHMARKS ?= "speed.py --plot docs/latency.png" "gpu_host_time.py" \
	"ddp.py" "ddp.py --ranks 3" "ddp.py --no-shared-memory" "ddp.py --no-shared-memory --ranks 3" \
	"state.py" "shards.py" "trainers.py" "loader.py" "status.py"
SANITIZED_TESTS := $(addprefix tests/,codec/test_damage.py codec/test_native.py codec/test_sharing.py \
	codec/test_values.py codec/test_refusals.py codec/test_pool.py memory/test_kernels.py \
	transport/test_shm.py values/test_fast_path.py)
PARTS ?= all
WHEELS_PYTHON ?= 3.12

# The GPU targets use the torch that $(PYTHON) already has, since that is the one that suits the machine's driver.
HAS_TORCH := $(shell $(PYTHON) -c 'import importlib.util as u; print("yes" if u.find_spec("torch") else "")')
GPU_READY := $(if $(HAS_TORCH),$(GPU_VENV)/.ready,$(VENV)/.has-example $(VENV)/.has-test)
GPU_PYTHON := $(if $(HAS_TORCH),$(GPU_VENV),$(VENV))/bin/python
GPU_PIP := $(GPU_PYTHON) -m pip install --quiet --disable-pip-version-check $(if $(wildcard wheels),--no-index -f wheels)

# Tests start many interpreters, and each would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-oldest test-sanitized test-gpu test-install lint bench bench-gpu dist wheels

demo: $(VENV)/.has-example
	$(BIN)/python examples/imagenet_elastic/demo.py

test: $(VENV)/.has-example $(VENV)/.has-test $(VENV)/.has-stacks
	$(BIN)/python -m pytest $(QUICK) $(ARGS)

test-all: $(VENV)/.has-example $(VENV)/.has-test $(VENV)/.has-stacks
	$(BIN)/python -m pytest $(ARGS)

# Here the simulated ranks share one card and talk over sockets. Elsewhere each has its own.
test-oldest: $(OLDEST_VENV)/.ready
	SIMULATED_GPU_COUNT=1 $(OLDEST_VENV)/bin/python -m pytest $(CORE_TESTS) $(ARGS)

test-sanitized: $(VENV)/.has-test
	.ci/run-sanitized $(BIN)/python -m pytest -p tests.support.sanitized --capture=sys $(SANITIZED_TESTS) $(ARGS)

test-gpu: $(GPU_READY)
	$(GPU_PYTHON) -m pytest --gpu-parts=$(PARTS) --timeout=25 $(ARGS)

test-install: dist $(VENV)/.has-example
	.ci/check-install $(BIN)/python dist

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A benchmark that misses a target does not stop the rest.
bench: $(VENV)/.has-bench $(VENV)/.has-stacks
	@failed=; for benchmark in $(BENCHMARKS); do \
		$(BIN)/python benchmarks/$$benchmark || failed="$$failed\n  $$benchmark"; \
	done; [ -z "$$failed" ] || { printf "\nMissed a target, or failed:$$failed\n"; exit 1; }

bench-gpu: $(GPU_READY)
	$(GPU_PYTHON) benchmarks/gpu.py
	$(GPU_PYTHON) benchmarks/state.py --gpu

dist: $(DIST_VENV)/.ready
	.ci/build-dist $(DIST_VENV)/bin/python dist

wheels:
	$(PYTHON) -m pip download --quiet --only-binary=:all: --python-version=$(WHEELS_PYTHON) --dest=wheels \
		--requirement requirements/offline.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: $(BUILD_INPUTS) requirements/newest.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --requirement requirements/newest.txt --editable ".[$*]"
	touch $@

$(OLDEST_VENV)/.ready: $(BUILD_INPUTS) requirements/oldest.txt
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet --requirement requirements/oldest.txt --editable ".[test]"
	touch $@

$(DIST_VENV)/.ready: requirements/dist.txt
	$(PYTHON) -m venv $(DIST_VENV)
	$(DIST_VENV)/bin/python -m pip install --quiet --requirement requirements/dist.txt
	touch $@

# It sees all that $(PYTHON) has, pip too, and adds only what is missing.
$(GPU_VENV)/.ready: $(BUILD_INPUTS)
	$(PYTHON) -m venv --clear --without-pip $(GPU_VENV)
	$(PYTHON) -c 'import sys; print(*sys.path[1:], sep="\n")' \
		>"$$($(GPU_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
	$(GPU_PIP) "setuptools>=75"
	$(GPU_PIP) --no-build-isolation --editable ".[test]"
	touch $@
