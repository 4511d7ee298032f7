PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
GSM8K ?= openai/gsm8k

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := scripts/offline $(BIN)/python -m pytest
comma := ,

.PHONY: install run test test-systems test-all test-gpu test-models lint bench

install: $(VENV)/.installed
ifneq ($(EXTRAS),)
	$(PIP) --editable ".[dev$(comma)$(EXTRAS)]"
endif

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlx needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing rlx and its dependencies into $(VENV), which takes a few minutes the first time."
	$(PIP) --editable ".[dev]"
	touch $@

run: install
	$(BIN)/python -m rlx +recipe=quickstart

test: install
	$(PYTEST) --numprocesses 2 -m "not system and not matrix and not gpu"

# The tests run without a network, so the model that some of them use is fetched first.
test-models: install
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct --quiet \
		--include "*.json" --include "*.safetensors" --include "*.txt"

test-systems: test-models
	$(PYTEST) -m system

test-all: test-models
	$(PYTEST) -m "not gpu"

test-gpu: install
	$(PYTEST) -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(PIP) --editable ".[bench]"
	$(BIN)/python scripts/bench/compare.py --gsm8k $(GSM8K) $(ARGS)
