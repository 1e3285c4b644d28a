"""The `backend` and `device` fixtures, which run a test once on each backend."""

import dataclasses
import gc
import importlib.util
import os
from pathlib import Path

import pytest
import torch

from vadfast.kernels.backends import NAMES
from vadfast.kernels.ops import Ops

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
HAS_TRITON = importlib.util.find_spec("triton") is not None
# Those that a fit calls only once it has trained.
LATER_OPS = (
    "bank_attention condition train_networks grow_trees run_trees gather_inputs tree_inputs curve_means"
)
# The first compiles a module that others would wait for. The rest are long, and would end on one core.
_FIRST = (
    "kernels/ops/test_tile_kernels.py",
    "regressions/test_validity.py",
    "kernels/test_compile.py",
    "native/test_sanitisers.py",
    "training/test_distributed.py",
    "test_gpu.py",
    "test_backends.py",
    "test_fit.py",
)
# These test statistics. Beside another worker, their threads would only wait for each other's cores.
_ON_ONE_THREAD = {
    *("analysis", "experiments", "inference", "lookups", "model", "pooling", "regressions", "report"),
    *("rules", "structure", "supervised", "test_benchmarks.py", "test_estimators.py", "test_gpu.py"),
}


def pytest_collection_modifyitems(items):
    turns = {Path(__file__).parent / name: turn for turn, name in enumerate(_FIRST)}
    items.sort(key=lambda item: turns.get(item.path, len(turns)))


def pytest_collection_finish():
    """Or each full garbage collection would walk the libraries and the thousands of collected tests."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="module", autouse=True)
def threads_of_a_worker(request):
    usual, folder = torch.get_num_threads(), request.path.relative_to(Path(__file__).parent).parts[0]
    if "PYTEST_XDIST_WORKER" in os.environ and folder in _ON_ONE_THREAD:
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Half of its time goes on patching the language again at each inner call, and on sums that it drops."""
    if GPU or not HAS_TRITON:
        return
    from triton.runtime import interpreter

    modules = set()

    def call(self, *arguments, **named):
        if self.fn.__module__ not in modules:
            modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **named)

    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # read only in debugging


@pytest.fixture
def only_training_interpreted(monkeypatch):
    """For a test of training, which would spend most of its time interpreting what follows."""
    if not GPU and HAS_TRITON:
        for name in LATER_OPS.split():
            monkeypatch.setattr(f"vadfast.kernels.triton.ops.TritonOps.{name}", getattr(Ops, name))


def device_for(backend):
    """Where a backend's tests run. With a GPU nothing is skipped, so a missing backend fails there."""
    if GPU:
        return torch.device("cpu") if backend == "cpu" else torch.device("cuda", torch.cuda.current_device())
    if backend == "cuda":
        pytest.skip("needs a GPU")
    if backend == "triton" and not HAS_TRITON:
        pytest.skip("needs Triton")
    return torch.device("cpu")


@pytest.fixture(params=NAMES)
def backend(request):
    """A backend's name."""
    device_for(request.param)
    return request.param


@pytest.fixture
def device(backend):
    """The device that `backend` is tested on."""
    return device_for(backend)
