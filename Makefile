PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# The model hub's client fails to connect if it inherits a timeout of over 24 days.
export HF_HUB_ETAG_TIMEOUT := 600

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
