PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Why is the sky blue? Answer briefly.
# Most of the tests' time is compiling, which keeps one core busy.
WORKERS ?= --numprocesses 2 --dist loadfile
ARM := .test_cache/arm
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

export MODULAR_TELEMETRY_ENABLED ?= 0
export MODULAR_CRASH_REPORTING_ENABLED ?= 0
export RAY_USAGE_STATS_ENABLED ?= 0
unexport PROMPT
export PIPELINES_PROMPT := $(value PROMPT)

.PHONY: run test test-more test-all test-arm lint bench

run: $(VENV)/.run
	$(BIN)/pipelines generate --prompt "$$PIPELINES_PROMPT"

test: $(VENV)/.dev
	$(BIN)/pytest $(WORKERS) $(ARGS)

test-more: $(VENV)/.dev
	$(BIN)/pytest $(WORKERS) -m "(extra_compile or heavy) and not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/pytest -m "not emulated" $(ARGS)

# Emulated, one compile takes ten minutes or more.
test-arm: $(VENV)/.dev $(ARM)/bin/python
	$(BIN)/pytest -m "" --numprocesses 2 -o faulthandler_timeout=7200 tests/arm $(ARGS)

$(ARM)/bin/python: tests/arm/prepare.sh constraints.txt | $(VENV)/.dev
	tests/arm/prepare.sh $(ARM) $(BIN)/python

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m pip uninstall --quiet --quiet --yes openvino-telemetry
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
