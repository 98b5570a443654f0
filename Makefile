PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run check test suite lint install clients

run: install
	$(BIN)/nightloop run

check: lint
	$(PYTEST) -m 'not slow' -r fE

test: lint suite

suite: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard nightloop/kernels/*.[ch])
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("nightloop needs Python 3.11 to 3.14: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q nightloop
	touch $@

# The tests' own copies of Codex and Gemini CLI: some 600 MB.
clients:
	npm install --prefix tests/clients --ignore-scripts --no-package-lock --no-audit --no-fund --loglevel error
