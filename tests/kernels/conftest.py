"""Fixtures that run a test on each backend, the CPU's other builds, and the CUDA source run on the host."""

import importlib.util
import json
import os

import pytest
import torch
from filelock import FileLock

from tests.conftest import GPU, device_for
from tests.kernels.host.build import CudaOnHostOps, SixteenLaneOps
from tests.kernels.target import Target
from vadfast.kernels.backends import NAMES, select
from vadfast.kernels.native.builds import instruction_sets
from vadfast.kernels.native.cpu import CpuOps

OTHER_CPU_BUILDS = {f"cpu-{name}": name for name in instruction_sets()[1:]}
# Where AVX-512 itself does not run, its code path does, without its instructions.
CPU_BUILDS = ["cpu", *OTHER_CPU_BUILDS, *([] if "avx512" in instruction_sets() else ["cpu-16-lanes"])]


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """The same for all of a run's workers, whose own folders lie in it."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(scope="session")
def cuda_on_host(shared_folder):
    return _built_once(CudaOnHostOps, shared_folder / "cuda_on_host")


@pytest.fixture(scope="session")
def sixteen_lanes(shared_folder):
    return _built_once(SixteenLaneOps, shared_folder / "sixteen_lanes")


def _built_once(kind, folder):
    """The first worker to come compiles the module, and the others load it."""
    folder.mkdir(exist_ok=True)
    record = folder / "module.json"
    with FileLock(folder / "lock"):
        if not record.exists():
            ops = kind(folder)
            record.write_text(json.dumps([ops.module.__spec__.name, ops.module.__file__]), "utf-8")
            return ops
    spec = importlib.util.spec_from_file_location(*json.loads(record.read_text("utf-8")))
    ops = kind.__new__(kind)
    ops.module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(ops.module)
    return ops


@pytest.fixture(params=[*NAMES, *CPU_BUILDS[1:], CudaOnHostOps.name])
def target(request):
    return _target(request)


@pytest.fixture(params=[*NAMES, *CPU_BUILDS[1:]])
def bank_target(request):
    """The CUDA source has only the three public ops to run on the host. This is for the others."""
    return _target(request)


def pytest_generate_tests(metafunc):
    """Triton joins the CPU's builds in test_tile_kernels.py on a GPU. Its interpreter must be asked to."""
    if "cpu_target" in metafunc.fixturenames:
        asked = GPU or os.environ.get("VADFAST_SWEEP") == "1"
        joins = asked and metafunc.definition.path.name == "test_tile_kernels.py"
        metafunc.parametrize("cpu_target", CPU_BUILDS + ["triton"] * joins, indirect=True)


@pytest.fixture
def cpu_target(request):
    return request.getfixturevalue("triton_target") if request.param == "triton" else _target(request)


@pytest.fixture
def triton_target():
    """For the tile kernels. With no GPU, the interpreter rounds as tensor cores do, and fails on a race."""
    device = device_for("triton")
    target = Target(select("triton", device), device)
    if GPU:
        yield target
    else:
        from tests.kernels.triton.strict_interpreter import strict_interpreter

        with strict_interpreter():
            yield target


def _target(request):
    if request.param in OTHER_CPU_BUILDS:
        return Target(CpuOps(OTHER_CPU_BUILDS[request.param]), torch.device("cpu"))
    built_here = {CudaOnHostOps.name: "cuda_on_host", "cpu-16-lanes": "sixteen_lanes"}
    if request.param in built_here:
        return Target(request.getfixturevalue(built_here[request.param]), torch.device("cpu"))
    device = device_for(request.param)
    return Target(select(request.param, device), device)
