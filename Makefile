PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-gpu lint

run: .venv/installed
	$(BIN)/python train.py --minutes 1
	$(BIN)/python sample.py "A function"

test: .venv/installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4

test-gpu: .venv/installed
	$(BIN)/python -m pytest -m cuda

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gptlet needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
