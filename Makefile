PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-arm lint format demo bench bench-gpu

test: lint
	$(BIN)/python -m compileall -q src # once, and not in each process that a test starts
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 -m "not slow"
	OMP_WAIT_POLICY=passive $(BIN)/python tests/platforms/older_x86.py

test-arm:
	PYTHON=$(PYTHON) tests/platforms/arm64.sh @tests/platforms/core.txt @tests/platforms/arm64.txt

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/.dev-installed
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/python docs/write_api.py

demo: .venv/.installed
	$(BIN)/unpadded demo

bench: .venv/.bench-installed
	$(BIN)/python -m benchmarks

bench-gpu: .venv/.triton-installed
	$(BIN)/python -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

# The package with one of its extras.
.venv/.%-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@ .venv/.installed
