# Each target sets up what it needs in $(VENV). `make test TORCH=2.11.0 VENV=.venv-2.11` tries another torch.
PYTHON ?= python3
TORCH ?= $(shell $(PYTHON) -c "import sys; print('2.16.0' if sys.version_info >= (3, 15) else '2.13.0')")
VENV ?= .venv
BIN = $(VENV)/bin

# Compiling every module of torch and the tools would take longer than compiling those that get imported.
INSTALL = $(BIN)/python -m pip install --quiet --no-compile
export PYTHONDONTWRITEBYTECODE =

.PHONY: demo test test-gpu lint bench fuzz matrix

demo: $(VENV)/.library
	$(BIN)/python -m declop.demo

test: $(VENV)/.tools
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

# This one installs nothing: it takes the torch, Triton and pytest that $(PYTHON) has.
GPU_TESTS = tests/devices tests/stack/test_triton.py tests/examples/test_triton.py tests/fuzz/test_fuzz.py \
	$(shell $(PYTHON) -c "import numpy" 2>/dev/null && echo tests/gradients/test_backward.py)

test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'This torch finds no GPU.')"
	$(PYTHON) -m pytest -m cuda -rs $(GPU_TESTS) $(ARGS)
	$(PYTHON) -m benchmarks.devices --device cuda

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.tools
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: $(VENV)/.tools
	$(BIN)/python -m tests.fuzz $(ARGS)

matrix: $(VENV)/.library
	$(INSTALL) nox uv
	$(BIN)/python -m nox $(ARGS)

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==$(TORCH)
	$(INSTALL) --editable . numpy
	touch $@

$(VENV)/.tools: $(VENV)/.library
	$(INSTALL) --editable ".[test]"
	touch $@
