# Outside the checkout, where a pyenv shim does not insist on the version in .python-version.
PYTHON ?= $(shell cd / && python3 -c "import sys; print(sys.executable)")
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt

# uv installs no bytecode, and without a cache every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench setup

demo: .venv/installed
	$(BIN)/marlkit demo

test: setup
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup .peers/benchmarl/installed .peers/jaxmarl/installed
	$(BIN)/python benchmarks/bench.py .peers/benchmarl/bin/python
	$(BIN)/python benchmarks/simulator.py .peers/jaxmarl/bin/python

setup: .venv/installed-dev

$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet --constraint constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --clear --no-project --python ">=3.14" .venv
	$(INSTALL) --editable .
	touch $@

# Some test dependencies need the Python in .python-version, which uv finds or downloads.
.venv/installed-dev: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps ma-gym
	touch .venv/installed $@

.peers/benchmarl/installed: PEER := benchmarl==1.5.2 torchrl==0.11.1 torch==2.16.0 \
	mpe2==1.2.0 pettingzoo==1.28.0
.peers/jaxmarl/installed: PEER := jaxmarl==0.2.0 jax==0.12.2
.peers/%/installed: | $(UV)
	$(UV) venv --quiet --clear $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python $(PEER)
	touch $@
