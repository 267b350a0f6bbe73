# TensorFlow, LiteRT and ONNX Runtime have no build for Python 3.15 yet.
PYTHON ?= python3.14
# LiteRT 1.4 has none after 3.12.
OLD_PYTHON ?= python3.11
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/examples.installed
	$(BIN)/python examples/music.py --demo --out out/demo

test: $(VENV)/test.installed $(VENV)/litert-1.4
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

# mypy finds kseq.export only in a tree that has export/ inside kseq/, as an installed package does.
lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed && cp -r kseq build/typed/ && cp -r export build/typed/kseq/
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache kseq

# The release that phones commonly have. Where it cannot be installed, its tests are skipped.
$(VENV)/litert-1.4: | $(BIN)/python
	-$(OLD_PYTHON) -m venv --without-pip $@ \
		&& $(BIN)/python -m pip --python $@/bin/python install --quiet ai-edge-litert==1.4.0 || rm -rf $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
