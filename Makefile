PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/examples.installed
	$(BIN)/python examples/music.py --demo --out out/demo

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

# mypy finds kseq.export only in a tree that has export/ inside kseq/, as an installed package does.
lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -r kseq build/typed/ && cp -r export build/typed/kseq/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache kseq

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
