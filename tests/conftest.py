"""The `backend` and `device` fixtures, which run a test once on each backend."""

import importlib.util
import os

import pytest
import torch

from vadfast.kernels.backends import NAMES

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported


def device_for(backend):
    """Where a backend's tests run. With a GPU nothing is skipped, so a missing backend fails there."""
    if GPU:
        return torch.device("cpu") if backend == "cpu" else torch.device("cuda", torch.cuda.current_device())
    if backend == "cuda":
        pytest.skip("needs a GPU")
    if backend == "triton" and importlib.util.find_spec("triton") is None:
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
