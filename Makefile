PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin

export ORT_DISABLE_TELEMETRY := 1
# Kernels and the tools that tests start must be the environment's.
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Installing also builds the C runtime and the browser's code, so it follows their sources.
BUILT_FROM := pyproject.toml hatch_build.py ortlab/binding/build.py \
	$(wildcard ortlab/binding/runtime/*.[ch] extension/*.json extension/*.mjs) \
	$(shell find extension/src -type f)
BENCHMARKS ?= nodes kernels matmul attention reductions short_rows deform_conv op_library edits graph \
	profile fusion models decoding export lab gallery cuda

.PHONY: lab test test-slow lint docs bench

lab: .venv/installed-lab
	$(BIN)/jupyter lab notebooks/01_first_op.ipynb --ip=127.0.0.1 \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS)

# Tests start many processes, which should neither compile Python again nor spin in BLAS.
test test-slow: export PYTHONDONTWRITEBYTECODE :=
test test-slow: export OPENBLAS_NUM_THREADS := 1
test: MARKERS := not slow
test-slow: MARKERS := slow
# A file stays in one process, because a notebook's cells share a kernel. Left to itself,
# xdist would keep the files with few tests, which are the slow ones, for the end.
test test-slow: .venv/installed-$(EXTRAS)
	$(BIN)/pytest --nbval --nbval-current-env -m "$(MARKERS)" \
		-n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

lint: .venv/installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd extension && npm run lint

docs: .venv/installed-dev,torch
	$(BIN)/python docs/generate_api.py

# OpenVINO's dependencies include its telemetry package, which it does not need.
bench: .venv/installed-bench
	$(BIN)/pip install --quiet --no-deps openvino
	@for name in $(BENCHMARKS); do echo "## $$name"; $(BIN)/python -m benchmarks.$$name || exit; echo; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python install.py $*
	touch $@
