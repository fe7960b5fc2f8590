PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# A sandbox cannot write bytecode, so without this each one would compile its guest again.
COMPILE := $(BIN)/python -m compileall -q codemode sandbox
EXTRAS := mcp,http,ray,otel,pydantic-ai,langchain,openai-agents,smolagents,fastmcp,inspect

.PHONY: demo test lint bench

demo: .venv/core
	$(BIN)/codemode run examples/scripts/most_imported.py --tools examples/stdlib_tools.py

test: .venv/test
	$(COMPILE)
	$(BIN)/pytest -q -n auto --dist loadfile --no-loadscope-reorder

lint: .venv/test
	$(INSTALL) --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/test
	$(INSTALL) --group bench
	$(COMPILE)
	$(BIN)/python benchmarks/monty.py

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/core: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/test: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[$(EXTRAS)]' --group test
	touch $@
