# `make demo` and `make test` set up .venv by themselves. The gpu targets use $(PYTHON) as it is.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
TORCH := torch==2.13.0
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
BUILD_TOOLS := "setuptools>=77" "pybind11>=2.13" "cmake>=3.24" ninja
IN_VENV := PATH="$(BIN):$$PATH" "$(BIN)/python"
# Python compiles the modules that it imports. Compiling all the others would double the time of an install.
# It must be allowed to keep them, or each process that a test starts would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(IN_VENV) -m pip install -q --no-compile
COMPILE := $(IN_VENV) setup.py -q build_ext --inplace

.PHONY: demo test lint oldest ports bench build gpu gpu-build clean

demo: .venv/.demo
	@echo "== Running the demo"
	$(BIN)/python -m benchmarks.demo

test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports --no-cache

# Every dependency at the lower bound that pyproject.toml gives it. Those have wheels for Python 3.11.
OLDEST := $(CURDIR)/build/oldest/bin/python
oldest: .venv/.built
	$(PYTHON) -m venv build/oldest
	$(PYTHON) tests/portability/lower_bounds.py > build/oldest/requirements.txt
	$(OLDEST) -m pip install -q --no-compile -r build/oldest/requirements.txt hypothesis pytest
	PYTHONPATH="$(CURDIR)" $(OLDEST) tests/portability/smoke.py
	$(OLDEST) -m pytest -q tests/io

# CONTRIBUTING.md lists the compilers and emulators. A port whose tools are absent is skipped.
ports: build
	$(INSTALL) ziglang
	$(IN_VENV) -m pytest -v -rs -m ports tests/native
	$(BIN)/mypy --platform win32
	$(BIN)/mypy --platform darwin

bench: build
	$(BIN)/python -m pytest benchmarks -q

build: .venv/.built .venv/.installed

# With the build tools in .venv, pip finds the kernels compiled, and does not compile them again.
.venv/.base:
	@echo "== Creating .venv, and installing torch and the build tools"
	@$(PYTHON) -m venv .venv
	@$(INSTALL) $(TORCH) $(BUILD_TOOLS)
	@touch $@

.venv/.demo: export VADFAST_BUILD_CUDA = 0
.venv/.demo: .venv/.base pyproject.toml $(NATIVE)
	@echo "== Compiling the kernels"
	@$(COMPILE)
	@echo "== Installing vadfast's dependencies"
	@$(INSTALL) --no-build-isolation -e .
	@touch $@

.venv/.built: .venv/.base $(NATIVE)
	@echo "== Compiling the kernels"
	@$(COMPILE)
	@touch $@

.venv/.installed: .venv/.base pyproject.toml vadfast/__init__.py | .venv/.built
	@echo "== Installing vadfast's dependencies and the development tools"
	@$(INSTALL) --no-build-isolation -e ".[dev]"
	@$(IN_VENV) -c "import vadfast.cli, vadfast.estimators"
	@touch $@

# These need no network. docs/gpu.md lists what $(PYTHON) must have.
gpu-build:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	$(PYTHON) setup.py -q build_ext --inplace

# All the stages, or those in STAGES.
gpu:
	$(PYTHON) -m benchmarks.gpu_stages $(if $(REPORT),--report "$(REPORT)") --stages $(STAGES)

clean:
	rm -rf build dist *.egg-info kernels/*.so .venv/.base .venv/.demo .venv/.built .venv/.installed
