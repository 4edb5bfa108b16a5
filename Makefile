PYTHON ?= python3
MICROMAMBA ?= micromamba
BIN := .venv/bin
COMPAT_PACKAGES := python=3.11 'pytorch=2.8.*=cpu*' pytorch_sparse pip
# Each requirement of the package and of its cuda extra, at the lowest version that it admits.
FLOORS := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print(*project["dependencies"], *project["optional-dependencies"]["cuda"], sep="\n")
# conda-forge's CPU builds of the newest torch are not for the newest Python, so each has an environment.
NEWEST := .newest .newest-torch
.newest/.installed: PACKAGES := python=3.14 'pytorch=*=cpu*'
.newest-torch/.installed: PACKAGES := 'pytorch=2.14.*=cpu*'
CREATE = $(MICROMAMBA) create --yes --quiet --prefix '$(CURDIR)/$(@D)' --override-channels -c conda-forge

# Tests may change folder, so a relative path is anchored here.
ifneq ($(filter-out /%,$(firstword $(FUSEDGNN_DATA))),)
override FUSEDGNN_DATA := $(CURDIR)/$(FUSEDGNN_DATA)
export FUSEDGNN_DATA
endif

PARALLEL := -n 2 --dist worksteal
# Empty, it selects every test.
MARKS := not slow
TRITON_TESTS := tests/ops tests/cuda tests/backends/test_hybrid.py tests/backends/test_chunks.py tests/nn/test_options.py tests/pyg_contract \
	tests/nn/test_edge_networks.py
# These run on flat tiles, as any new graph does, and again on rows.
SCHEDULED_TESTS := tests/ops tests/nn/test_options.py tests/pyg_contract tests/nn/test_edge_networks.py
QUICK_TRITON_TESTS := tests/cuda tests/backends/test_hybrid.py tests/backends/test_chunks.py \
	$(addprefix tests/ops/test_,spmm.py sddmm.py softmax.py attention.py types.py polynomials.py) \
	tests/nn/test_edge_networks.py::test_triton_does_at_most_twice_pygs_multiplications
CAPTURE_TESTS := tests/capture tests/test_compat.py tests/ops/test_recording.py $(addprefix tests/nn/test_,differential.py \
	plain_models.py traced.py stock_behaviour.py chains.py compiled_models.py)

# For this machine's target, as in an editable install. Compiles nothing when the libraries are up to date.
BUILD_KERNELS := from fusedgnn import codegen, native; \
	native.find_compiler() and native.build_prebuilt("fusedgnn/_prebuilt", codegen.prebuilt_sources, [native.current_target()])

.PHONY: demo test test-full lint types test-compat test-newest test-gpu check-gpu bench docs clean

# A C warning fails the checks, but never the demo.
test test-full test-compat test-newest: export FUSEDGNN_WERROR := 1

demo: .venv/.installed
	$(BIN)/python -c '$(BUILD_KERNELS)'
	$(BIN)/fusedgnn train

test: TRITON_TESTS := $(QUICK_TRITON_TESTS)
test: SCHEDULED_TESTS := tests/ops/test_softmax.py
test-full: MARKS :=
test test-full: .venv/.installed-dev
	$(BIN)/python -c '$(BUILD_KERNELS)'
	$(MAKE) --no-print-directory -j2 types lint docs
	$(BIN)/pytest $(PARALLEL) -m '$(MARKS)'
	$(BIN)/pytest $(PARALLEL) -m '$(MARKS)' --kernels interpreter $(TRITON_TESTS)
	FUSEDGNN_SCHEDULE=rows $(BIN)/pytest $(PARALLEL) -m '$(MARKS)' --kernels interpreter $(SCHEDULED_TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports

types: .venv/.installed-dev
	$(BIN)/mypy

# In the Python that is active, which needs a CUDA torch and pytest. Nothing is installed or built.
test-gpu:
	FUSEDGNN_SCHEDULE=tiles $(PYTHON) -m pytest --kernels gpu $(TRITON_TESTS)
	FUSEDGNN_SCHEDULE=rows $(PYTHON) -m pytest --kernels gpu $(SCHEDULED_TESTS)

# Also in the active Python, within 30 minutes. OPTIONS=--small runs a few cases under Triton's interpreter instead.
check-gpu:
	$(PYTHON) -m tests.cuda.check_gpu $(OPTIONS)

# The oldest supported version of each requirement, with torch-sparse and LLVM's OpenMP.
test-compat: export PYTHONPATH := $(CURDIR)
test-compat: .compat/.floors
	.compat/bin/python -c '$(BUILD_KERNELS)'
	.compat/bin/python -m pytest $(PARALLEL) -m '$(MARKS)' tests/graph tests/ops tests/nn tests/pyg_contract tests/sampling \
		tests/companions/test_switch.py tests/test_compat.py tests/cli/test_reading.py tests/cli/test_cli.py::test_help_does_not_import_torch
	.compat/bin/python -m pytest -m '$(MARKS)' tests/cuda/test_compile.py -k 'spmm or matrix'
	.compat/bin/python -m pytest --kernels interpreter tests/cuda/test_batches.py -k 'a_step or search'

# Capture depends on the interpreter and on torch's internals, so it also runs on the newest of each.
test-newest: export PYTHONPATH := $(CURDIR)
test-newest: export FUSEDGNN_SEEDS ?= 0:200
test-newest: $(NEWEST:=/.installed)
	.newest/bin/python -c '$(BUILD_KERNELS)'
	.newest/bin/python -m pytest $(PARALLEL) -m '$(MARKS)' -k 'not inductor' $(CAPTURE_TESTS) $(addprefix --ignore=tests/capture/test_,matrices.py sparse.py products.py)
	.newest-torch/bin/python -m pytest $(PARALLEL) -m '$(MARKS)' $(CAPTURE_TESTS)

# Rewrites the tables and pictures of the docs. ONLY="spmm layers" picks scripts.
bench: .venv/.installed-dev
	$(BIN)/python -c '$(BUILD_KERNELS)'
	$(BIN)/python benchmarks/run_all.py $(ONLY)

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --site-dir build/site

clean:
	rm -rf build dist fusedgnn.egg-info fusedgnn/_prebuilt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch .venv/.installed $@

.compat/.floors: .compat/.installed pyproject.toml
	.compat/bin/python -c '$(FLOORS)' | sed 's/>=/==/' > .compat/floors.txt
	.compat/bin/python -m pip install --quiet -r .compat/floors.txt pytest pytest-xdist
	touch $@

.compat/.installed:
	$(CREATE) $(COMPAT_PACKAGES)
	touch $@

$(NEWEST:=/.installed):
	$(CREATE) $(PACKAGES) pip
	$(@D)/bin/python -m pip install --quiet torch-geometric cffi scipy typer rich pytest pytest-xdist
	touch $@
