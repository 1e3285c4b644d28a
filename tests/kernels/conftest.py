"""The `target` fixture: each backend, the CPU's other builds, and the CUDA source run on the host."""

import pytest
import torch

from tests.conftest import device_for
from tests.kernels.host.build import CudaOnHostOps
from tests.kernels.target import Target
from vadfast.kernels.backends import NAMES, select
from vadfast.kernels.cpu import CpuOps, instruction_sets

OTHER_CPU_BUILDS = {f"cpu-{name}": name for name in instruction_sets()[1:]}


@pytest.fixture(scope="session")
def cuda_on_host(tmp_path_factory):
    return CudaOnHostOps(tmp_path_factory.mktemp("cuda_on_host"))


@pytest.fixture(params=[*NAMES, *OTHER_CPU_BUILDS, CudaOnHostOps.name])
def target(request):
    if request.param in OTHER_CPU_BUILDS:
        return Target(CpuOps(OTHER_CPU_BUILDS[request.param]), torch.device("cpu"))
    if request.param == CudaOnHostOps.name:
        return Target(request.getfixturevalue("cuda_on_host"), torch.device("cpu"))
    device = device_for(request.param)
    return Target(select(request.param, device), device)
