PYTHON ?= python3
BIN := .venv/bin
PACKAGES := cluster common orchestrator searchers trainables

.PHONY: demo test lint setup

demo: setup
	$(BIN)/schuss run examples/digits.yaml

test: setup
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.installed

# The links let mypy and editors see the five folders under the name that they install as.
.venv/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	mkdir -p .venv/links/schuss
	for package in $(PACKAGES); do ln -sfn ../../../$$package .venv/links/schuss/$$package; done
	touch $@
