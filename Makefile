# Each target sets up .venv first. TORCH picks the release of torch that goes into it.
PYTHON ?= python3
TORCH ?= torch==2.13.0
WORKERS ?= auto
BIN := .venv/bin
# A test with no cases, as from a glob gone stale, is an error rather than a skip.
PYTEST := $(BIN)/pytest -q -n $(WORKERS) --maxprocesses 16 -o empty_parameter_set_mark=fail_at_collect

.PHONY: demo test kernels lint bench package

demo: .venv/ready
	$(BIN)/qgemm demo

test: .venv/ready
	$(PYTEST)

# Compiles two cases of each GPU test. All of them would take two cores about ten minutes.
kernels: .venv/ready
	$(PYTEST) --compile-only --cases 2 tests/gpu

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/ready
	$(BIN)/qgemm bench

package: .venv/ready
	.ci/package $(BIN)/python

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)" -e ".[cu13,test,lint]"
	touch $@
