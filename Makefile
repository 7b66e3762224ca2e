PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench peers

demo: .venv/bench.installed
	$(BIN)/python -m benchmarks.demo

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -q $(ARGS)

# make bench ARGS="--faces faces/train.txt --photos photos/train.txt"
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

peers: .venv/bench.installed
	tools/install_peers

$(BIN)/python:
	$(PYTHON) -m venv .venv
	tools/link_torch $(PYTHON)

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
