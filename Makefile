# Every target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# `make test-oldest` takes torch from conda-forge, whose CPU build is small. conda and mamba work too.
CONDA ?= micromamba
OLDEST ?= .venv-oldest
# Tests mostly wait for their ranks, so three at a time suit two cores. 0 runs them in one process.
WORKERS ?= 3
# `make differential` runs so many seeds, from this one on.
SEEDS ?= 400
FIRST_SEED ?= 0

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints-dev.txt
PYTEST := -m pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo test test-slow test-oldest faults lint benchmark benchmark-large benchmark-experts benchmark-scaling benchmark-link convergence
.PHONY: benchmark-tensor benchmark-overhead test-install benchmark-peers gpu-report docs differential
.PHONY: benchmark-offload benchmark-activations benchmark-pretrained benchmark-context benchmark-plan test-litgpt

demo: $(VENV)/.package-installed
	$(BIN)/python -m lightning_zero demo $(ARGS)

test: $(VENV)/.dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m slow $(ARGS)

test-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python $(PYTEST) $(ARGS)

# litgpt pins other versions of the development packages, so it goes into a folder of its own, without them.
test-litgpt: $(VENV)/.dev-installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/litgpt litgpt==0.5.13
	PYTHONPATH=$(abspath $(VENV))/litgpt OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/fabric/test_litgpt.py $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/install

faults: $(VENV)/.dev-installed
	ALL_FAULTS=1 $(BIN)/python -m pytest tests/faults $(ARGS)

differential: $(VENV)/.dev-installed
	DIFFERENTIAL_SEEDS=$(SEEDS) DIFFERENTIAL_FIRST_SEED=$(FIRST_SEED) OMP_NUM_THREADS=1 \
		$(BIN)/python $(PYTEST) tests/test_differential.py $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs-installed
	$(BIN)/mkdocs build --strict $(ARGS)

benchmark: $(VENV)/.package-installed
	$(BIN)/python benchmarks/compare.py $(ARGS)

benchmark-large: $(VENV)/.package-installed
	$(BIN)/python benchmarks/large_model.py $(ARGS)

benchmark-offload: $(VENV)/.package-installed
	$(BIN)/python benchmarks/offload.py $(ARGS)

benchmark-activations: $(VENV)/.dev-installed
	$(BIN)/python benchmarks/activations.py $(ARGS)

benchmark-pretrained: $(VENV)/.dev-installed
	$(BIN)/python benchmarks/pretrained.py $(ARGS)

benchmark-plan: $(VENV)/.dev-installed
	$(BIN)/python benchmarks/plan_accuracy.py $(ARGS)

benchmark-scaling: $(VENV)/.package-installed
	$(BIN)/python benchmarks/scaling.py $(ARGS)

benchmark-link: $(VENV)/.package-installed
	$(BIN)/python benchmarks/slow_link.py $(ARGS)

convergence: $(VENV)/.dev-installed
	$(BIN)/python benchmarks/convergence.py --plot docs/convergence.png $(ARGS)

benchmark-tensor: $(VENV)/.dev-installed
	$(BIN)/python benchmarks/tensor_parallel.py $(ARGS)

benchmark-overhead: $(VENV)/.package-installed
	$(BIN)/python benchmarks/overhead.py $(ARGS)

benchmark-peers: $(VENV)/.package-installed
	$(INSTALL) --editable '.[peers]'
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python benchmarks/compare.py $(ARGS)

gpu-report: $(VENV)/.dev-installed
	@$(BIN)/python benchmarks/gpu_report.py $(ARGS)

benchmark-context: $(VENV)/.dev-installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python benchmarks/context_parallel.py $(ARGS)

benchmark-experts: $(VENV)/.package-installed
	$(BIN)/python benchmarks/experts.py $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON to one.")'
	$(PYTHON) -m venv $(VENV)

# torch goes first, so that no other package chooses its version.
$(VENV)/.torch-installed: constraints-dev.txt | $(BIN)/pip
	$(INSTALL) torch
	@touch $@

$(VENV)/.package-installed: $(VENV)/.torch-installed setup.cfg
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev-installed: $(VENV)/.torch-installed setup.cfg
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.package-installed

# The `docs` extra without the package itself, since the site needs no torch.
$(VENV)/.docs-installed: constraints-dev.txt setup.cfg | $(BIN)/pip
	$(INSTALL) $$(sed -n '/^docs =/,/^[^ ]/s/^  *//p' setup.cfg)
	@touch $@

$(OLDEST)/.installed: constraints-oldest.txt setup.cfg
	test -x $(OLDEST)/bin/pip || \
		$(CONDA) create --yes --quiet --prefix $(abspath $(OLDEST)) --channel conda-forge python=3.11 pip pytorch-cpu=2.8.0
	$(OLDEST)/bin/python -m pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]'
	@touch $@
