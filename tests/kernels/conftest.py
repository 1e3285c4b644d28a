"""Fixtures that run a test on each backend, the CPU's other builds, and the CUDA source run on the host."""

import pytest
import torch

from tests.conftest import device_for
from tests.kernels.host.build import CudaOnHostOps, SixteenLaneOps
from tests.kernels.target import Target
from vadfast.kernels.backends import NAMES, select
from vadfast.kernels.cpu import CpuOps, instruction_sets

OTHER_CPU_BUILDS = {f"cpu-{name}": name for name in instruction_sets()[1:]}
# Where AVX-512 itself does not run, its code path does, without its instructions.
CPU_BUILDS = ["cpu", *OTHER_CPU_BUILDS, *([] if "avx512" in instruction_sets() else ["cpu-16-lanes"])]


@pytest.fixture(scope="session")
def cuda_on_host(tmp_path_factory):
    return CudaOnHostOps(tmp_path_factory.mktemp("cuda_on_host"))


@pytest.fixture(scope="session")
def sixteen_lanes(tmp_path_factory):
    return SixteenLaneOps(tmp_path_factory.mktemp("sixteen_lanes"))


@pytest.fixture(params=[*NAMES, *CPU_BUILDS[1:], CudaOnHostOps.name])
def target(request):
    return _target(request)


@pytest.fixture(params=[*NAMES, *CPU_BUILDS[1:]])
def bank_target(request):
    """The CUDA source has no bank kernel to run on the host."""
    return _target(request)


@pytest.fixture(params=CPU_BUILDS)
def cpu_target(request):
    return _target(request)


def _target(request):
    if request.param in OTHER_CPU_BUILDS:
        return Target(CpuOps(OTHER_CPU_BUILDS[request.param]), torch.device("cpu"))
    built_here = {CudaOnHostOps.name: "cuda_on_host", "cpu-16-lanes": "sixteen_lanes"}
    if request.param in built_here:
        return Target(request.getfixturevalue(built_here[request.param]), torch.device("cpu"))
    device = device_for(request.param)
    return Target(select(request.param, device), device)
