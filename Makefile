PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint peers headline demo-models

demo: $(VENV)/.sorter
	$(BIN)/seedline demo

test: $(VENV)/.everything
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

peers: $(VENV)/.everything
	$(BIN)/python -m benchmarks

headline: $(VENV)/.everything
	$(BIN)/python -m benchmarks.headline "$(PHOTOGRAPHS)" --mm-per-px "$(MM_PER_PX)" $(if $(TEST),--test "$(TEST)")

demo-models: $(VENV)/.everything
	rm -rf build/drawn
	$(BIN)/seedline draw build/drawn/belt
	$(BIN)/seedline train build/drawn/belt --mm-per-px 0.05 --effort 0.4 --out tools/demo/wheat.model
	$(BIN)/seedline draw build/drawn/speckle --for speckle --frames 64 --count 600
	$(BIN)/seedline train build/drawn/speckle --method speckle --out tools/demo/viability.model
	$(BIN)/seedline draw build/drawn/kernels --for fusion --count 120
	$(BIN)/seedline train build/drawn/kernels --method fusion --out tools/demo/heat.model

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.sorter: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.everything: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[train,test,peers,lint,rtx]'
	touch $@
