# `make demo` and `make test` set up .venv by themselves. The gpu- targets use $(PYTHON) as it is.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
TORCH := torch==2.13.0
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py

.PHONY: demo test lint bench build gpu-build gpu-check gpu-sanitize gpu-bench clean

demo: build
	$(BIN)/python -m benchmarks.demo

test: build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: build
	$(BIN)/python -m pytest benchmarks -q
	$(BIN)/python -m benchmarks.speed

build: .venv/.built

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(TORCH)
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@ .venv/.built

.venv/.built: .venv/.installed $(NATIVE)
	test -z "$(filter-out .venv/%,$?)" || PATH="$(BIN):$$PATH" $(BIN)/python setup.py -q build_ext --inplace
	touch $@

# These need no network. docs/gpu.md lists what $(PYTHON) must have.
gpu-build:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	$(PYTHON) setup.py -q build_ext --inplace

gpu-check: gpu-build
	OMP_NUM_THREADS=2 $(PYTHON) -m pytest -q -n 8 tests/kernels tests/test_backends.py tests/test_gpu.py \
		-k "not on-host and not test_compile and not cpu-"
	$(PYTHON) -m pytest benchmarks -q -k cuda --benchmark-max-time=0.2
	$(PYTHON) -m benchmarks.speed --device cuda --rounds 2 --parts training inference bank

# A whole short run launches every kernel. Torch's cache would hide a stray access inside its large blocks.
SANITIZED = --error-exitcode 1 $(PYTHON) -m pytest -q tests/test_backends.py -k "triton or cuda"
gpu-sanitize: gpu-build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck $(SANITIZED)
	compute-sanitizer --tool racecheck $(SANITIZED)

gpu-bench: gpu-build
	$(PYTHON) -m benchmarks.gpu

clean:
	rm -rf build dist *.egg-info kernels/*.so .venv/.built .venv/.installed
