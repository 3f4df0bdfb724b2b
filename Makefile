# `make bench`, `make lab` and `make test` need only Python 3.11+, make and a C compiler.
# With an environment of your own, name its interpreter and none is created: make test PY=python

PYTHON ?= python3
VENV ?= .venv
PY ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/bin/python,$(PY)),$(VENV)/.ready)
ARGS ?=
# UV=uv installs with uv, which is faster than pip.
INSTALL := $(if $(UV),$(UV) pip install --python $(PY),$(PY) -m pip install)

.PHONY: bench lab test test-all lint notebooks gpu-check env

bench: $(READY)
	$(PY) -m workbench bench $(ARGS)

lab: $(READY)
	$(PY) -m workbench lab $(ARGS)

test: $(READY)
	$(PY) -m pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# With every case of the large sweeps, which tests/selection.py thins out.
test-all:
	$(MAKE) test ARGS="--exhaustive $(ARGS)"

lint: $(READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

# Runs the notebooks again and keeps their outputs.
notebooks: $(READY)
	PATH="$(abspath $(dir $(PY))):$$PATH" $(PY) scripts/run_notebooks.py notebooks/*.ipynb

# Everything that needs a GPU: tests, compute-sanitizer, and the benchmarks, which are saved in RESULTS.
RESULTS ?= data/runs/gpu-check
LLAMA_BENCH ?= llama-bench
SANITIZED := -m pytest -q -n 3 --dist worksteal tests/backends/test_kernels.py tests/backends/test_block_kernels.py -k cuda:0
gpu-check: $(READY)
	$(PY) -m pytest -q -n 8 -m gpu
	for tool in memcheck racecheck; do \
		compute-sanitizer --tool $$tool --target-processes all --error-exitcode 1 $(PY) $(SANITIZED) || exit; done
	$(PY) -m benchmarks.speed $(RESULTS) --llama-bench $(LLAMA_BENCH)
	$(PY) -m benchmarks.weight_types $(RESULTS) cpu --llama-bench $(LLAMA_BENCH)
	$(PY) -m benchmarks.weight_types $(RESULTS) gpu
	$(PY) -m benchmarks.planner $(RESULTS) --llama-bench $(LLAMA_BENCH)
	for script in whole_requests expert_cache families llama_cpp_types; do \
		$(PY) -m benchmarks.$$script $(RESULTS) --llama-bench $(LLAMA_BENCH) || exit; done
	$(PY) -m benchmarks.op_lab $(RESULTS)/ops
	for script in accuracy depth resources examples; do $(PY) -m benchmarks.$$script $(RESULTS) || exit; done

env: $(READY)

$(VENV)/.ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; set PYTHON")'
	$(PYTHON) -m venv $(if $(UV),--without-pip) $(VENV)
	$(INSTALL) --quiet --editable ".[lab,dev$$($(PYTHON) scripts/cuda_extra.py)]"
	@touch $@
