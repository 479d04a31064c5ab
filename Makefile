# Each target sets up what it needs in $(VENV). `make test TORCH=2.11.0 VENV=.venv-2.11` tries another torch.
PYTHON ?= python3
TORCH ?= $(shell $(PYTHON) -c "import sys; print('2.16.0' if sys.version_info >= (3, 15) else '2.13.0')")
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench fuzz matrix

demo: $(VENV)/.library
	$(BIN)/python -m declop.demo

test: $(VENV)/.tools
	PYTHONDONTWRITEBYTECODE= PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.tools
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/.tools
	$(BIN)/python -m tests.fuzz $(ARGS)

matrix: $(VENV)/.library
	$(BIN)/python -m pip install --quiet nox uv
	$(BIN)/python -m nox $(ARGS)

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	$(BIN)/python -m pip install --quiet --editable . numpy
	touch $@

$(VENV)/.tools: $(VENV)/.library
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@
