# Every target sets up what it needs in .venv, and can be run again at any time.
PYTHON ?= python3
# Development is pinned to one torch. setup.cfg has the range that the package takes.
TORCH ?= torch==2.13.0
# The simulated device needs a compiler.
BACKENDS ?= $(if $(shell command -v g++),sim,gloo)
WORLDS ?= 2
PYTEST_ARGS ?= -n 2 --dist worksteal --durations=40
DEMO_ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest $(PYTEST_ARGS)
# An environment that holds the package alone. In a fresh clone, .venv is still one.
ALONE := $(if $(wildcard $(VENV)/.has-extras),.venvs/alone,$(VENV))
# fairscale imports torch while it builds, so builds must see the environment.
INSTALL := $(BIN)/python -m pip install --quiet --use-pep517 --no-build-isolation --config-settings editable_mode=compat

export OMP_NUM_THREADS ?= 1

# Each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-more test-alone test-torch demo readme simulator lint format coverage setup wheel

test: setup simulator
	$(PYTEST) -m "not slow" --backends=$(BACKENDS) --worlds=$(WORLDS)

# What does not fit into `make test`: whole jobs and other slow tests; the scenarios on gloo, at one and three ranks;
# mixed precision as across hosts; and meshes and checkpoints on NCCL's path. All three run, whichever fails.
test-more: setup simulator
	status=0; \
	$(PYTEST) -m slow --backends=$(BACKENDS) --worlds=$(WORLDS) || status=1; \
	$(PYTEST) -m "every_backend or last_backend" --backends=gloo --worlds=1,3 --ignore=tests/module/test_pairs.py \
		|| status=1; \
	$(PYTEST) -m "not slow and not gpu" --backends=sim-hosts --default-backend=renamed --worlds=$(WORLDS) \
		tests/scenarios/test_wide_models.py tests/module/test_precision.py tests/module/test_meshes.py \
		tests/module/test_wrapper.py $(patsubst %,tests/checkpoint/test_%.py,resuming meshes foreign exporting) \
		|| status=1; \
	exit $$status

# What a new user runs first, with none of the tests' dependencies installed.
test-alone:
	rm -rf runs/alone
	$(MAKE) demo VENV=$(ALONE) DEMO_ARGS="--steps=10 --out=runs/alone/demo"

# The whole suite on another torch, in an environment of its own: make test-torch TORCH=torch==2.16.0
test-torch:
	$(MAKE) --keep-going test test-more VENV=.venvs/$(shell echo '$(TORCH)' | tr -cs '[:alnum:].\n' -)

demo: $(VENV)/.has-package
	$(BIN)/torchrun --standalone --nproc-per-node=2 examples/demo.py $(DEMO_ARGS)

# The README's first script, on two ranks. It needs transformers, and downloads its model.
readme: setup
	rm -rf runs/readme && mkdir -p runs/readme
	awk '/^```/ && inside { exit } inside; /^```python/ { inside = 1 }' README.md > runs/readme/train.py
	cd runs/readme && $(abspath $(BIN))/torchrun --standalone --nproc-per-node=2 train.py
	test -f runs/readme/runs/first/manifest.json && rm -r runs/readme

simulator: $(VENV)/.has-package
	$(BIN)/python tests/simulator/build.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/circles.py

format: setup
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

coverage: setup simulator
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --backends=$(BACKENDS) --worlds=$(WORLDS) $(PYTEST_ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

wheel: $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

setup: $(VENV)/.has-extras

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: setup.cfg | $(BIN)/python
	$(INSTALL) "$(TORCH)" "setuptools>=77" wheel
	$(INSTALL) --editable .
	touch $@

$(VENV)/.has-extras: $(VENV)/.has-package
	$(INSTALL) "$(TORCH)" --editable ".[test,dev,hf,lightning,peft,onnx,bench]"
	touch $@
