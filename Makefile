PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint kernels bench gpu-check peers

demo: .venv/bench.installed
	$(BIN)/python -m benchmarks.demo

test: .venv/dev.installed
	$(MAKE) --no-print-directory --jobs=2 lint kernels
	$(BIN)/python -m pytest -q --numprocesses auto --dist loadfile $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

kernels: .venv/dev.installed
	$(BIN)/python -m compileall -q loader_server client
	$(BIN)/python -m loader_server compile

# make bench ARGS="--faces faces/train.txt --photos photos/train.txt"
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing: PYTHON, or .venv by default, must have torch and our dependencies.
gpu-check:
	PYTHONPATH="$(CURDIR):$(CURDIR)/client$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) \
		-m benchmarks.gpu $(ARGS)

peers: .venv/bench.installed
	tools/install_peers

# An older pip searches without end for a boto3 that fits s3fs.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	tools/link_torch $(PYTHON)

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
