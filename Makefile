PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-manual test-slow lint docs notebooks bench

demo: .venv/.base
	$(BIN)/python -m jaxuq

test: .venv/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

# The code on the manual's pages, apart from those that `make test` runs.
test-manual: .venv/.test
	$(BIN)/python -m pytest -m slow -n 2 tests/test_docs.py

test-slow: .venv/.test
	$(BIN)/python -m pytest -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python jaxuq

docs: .venv/.dev
	$(BIN)/mkdocs build --strict --quiet

# With CI set, the notebooks run at a reduced size. Add FLAGS=--inplace to keep their outputs.
notebooks: .venv/.dev
	ls notebooks/*.ipynb | PATH="$(CURDIR)/$(BIN):$$PATH" xargs -n 1 -P 2 jupyter execute $(FLAGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
