PYTHON ?= python3
BIN := .venv/bin
OLDEST ?= .venv-oldest
OLDEST_TOOLS := datasets flask flask-cors "moto[s3]" psutil pytest pytest-timeout pytest-xdist \
	timm torchvision webdataset
OLDEST_TESTS := "tests/test_docs.py::test_a_pages_samples_run[README.md]" \
	tests/client/delivery/test_kinds.py tests/codecs/test_encodings.py \
	tests/client/dropin/test_crops.py tests/client/dropin/test_recipes.py \
	tests/client/dropin/test_slots.py \
	tests/sources/test_as_saved.py tests/sources/mapping/test_round_trip.py \
	tests/storage/test_archives.py tests/storage/test_buckets.py tests/storage/test_web.py \
	tests/storage/test_parquet.py tests/sources/shards/test_same_batches.py \
	tests/service/test_steps.py::test_two_datasets_that_share_a_class_keep_their_own_generators \
	tests/service/test_sharing.py::test_status_and_metrics_say_who_waits \
	tests/service/test_ray.py::test_ray_local_needs_a_token_and_builds_and_serves_the_same_bytes

.PHONY: demo test test-oldest lint kernels bench gpu-check peers

demo: .venv/bench.installed
	$(BIN)/python -m benchmarks.demo

test: .venv/dev.installed
	$(MAKE) --no-print-directory --jobs=2 lint kernels
	$(BIN)/python -m pytest -q --numprocesses auto --dist loadfile $(ARGS)

# The README's example and a short set of tests, on the lowest versions that we allow.
test-oldest:
	test -d $(OLDEST) || $(PYTHON) -m venv $(OLDEST)
	tools/oldest_versions > $(OLDEST)/versions.txt
	$(OLDEST)/bin/python -m pip install --quiet "pip>=25.1"
	$(OLDEST)/bin/python -m pip install --quiet --requirement $(OLDEST)/versions.txt --editable . \
		$(OLDEST_TOOLS)
	$(OLDEST)/bin/python -m pytest -q --numprocesses 2 --dist loadfile $(or $(ARGS),$(OLDEST_TESTS))

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

kernels: .venv/dev.installed
	$(BIN)/python -m compileall -q loader_server client
	$(BIN)/python -m loader_server compile

# make bench ARGS="--faces faces/train.txt --photos photos/train.txt"
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.page $(ARGS)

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
