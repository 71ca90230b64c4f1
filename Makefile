PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint setup

demo: setup
	$(BIN)/stream-engine demo

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/.installed

.venv/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
