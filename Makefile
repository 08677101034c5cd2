PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test gpu lint

run: .venv/installed
	$(BIN)/python train.py --minutes 1
	$(BIN)/python sample.py "A function"

test: .venv/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

# Installs nothing, so that it works with no network: in .venv if that is there, or else in any Python with the packages.
gpu:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard .venv/installed)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gptlet needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable ".[dev]"
	@# pip would compile on one core. Like pip, pass over the few files that are not for this Python.
	$(BIN)/python -m compileall -qq -j 0 .venv 2>/dev/null || true
	touch $@
