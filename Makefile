# Each target sets up .venv first. TORCH picks the release of torch that goes into it.
PYTHON ?= python3
TORCH ?= torch==2.13.0
WORKERS ?= auto
BIN := .venv/bin

.PHONY: demo test lint bench package

demo: .venv/ready
	$(BIN)/qgemm demo

test: .venv/ready
	$(BIN)/pytest -q -n $(WORKERS) --maxprocesses 16

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/ready
	$(BIN)/qgemm bench

package: .venv/ready
	.ci/package $(BIN)/python

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" -e ".[cu13,test,lint]"
	touch $@
