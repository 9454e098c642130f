# Each target sets up .venv first. TORCH picks the release of torch that goes into it.
PYTHON ?= python3
TORCH ?= torch==2.13.0
WORKERS ?= auto
BIN := .venv/bin
# A test with no cases, as from a glob gone stale, is an error rather than a skip.
PYTEST := $(BIN)/pytest -q -n $(WORKERS) --maxprocesses 16 -o empty_parameter_set_mark=fail_at_collect

# Many tests start Python anew, and each would otherwise compile all of qgemm's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all kernels lint bench package

demo: .venv/ready
	$(BIN)/qgemm demo

test: .venv/ready
	$(PYTEST)

# Compiles two cases from each file of GPU tests.
kernels: .venv/ready
	$(PYTEST) --compile-only --per-file 2 tests/gpu

# Every case of both, which takes two cores about an hour.
test-all: .venv/ready
	$(PYTEST) --all --compile-only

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
