"""Compiles the project's C++ and CUDA sources for the host, and loads the result."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from vadfast.kernels.interrupts import stop_if_asked
from vadfast.kernels.native.cpu import CpuOps
from vadfast.kernels.native.cuda import CudaOps

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"


class CudaOnHostOps(CudaOps):
    """The CUDA backend, bindings and kernels included, on the stand-in runtime of cuda_runtime.h."""

    name = "cuda-on-host"

    def __init__(self, folder):
        self.module = _load_module(
            "_cuda",
            [*sorted(CSRC.glob("cuda/*.cu")), CSRC / "cuda/module.cpp"],
            folder,
            *("-include", HERE / "cuda_runtime.h", "-I", HERE),
            # A misaligned vector access is fatal on a GPU, so it is here.
            *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
        )

    def runs_on(self, device):
        return device.type == "cpu"

    def launch(self, op, device, **arguments):
        getattr(self.module, op)(device=0, queue=0, **arguments)


class SixteenLaneOps(CpuOps):
    """The CPU kernels with AVX-512's lanes and blocks, in generic vectors that any processor runs."""

    def __init__(self, folder):
        kernels = _compile(
            CSRC / "cpu/kernels.cpp",
            folder,
            *("-c", "-O0", "-DVAD_LANES=16", "-DVAD_KERNELS=portable_kernels", "-fno-strict-aliasing"),
            "-Wno-psabi",  # no vector crosses the object's boundary
        )
        self.module = _load_module(
            "_cpu", [CSRC / "cpu/module.cpp", CSRC / "cpu/team.cpp"], folder, kernels, "-pthread"
        )

    def call(self, op, **arguments):
        stop_if_asked()
        getattr(self.module, op)(instruction_set="portable", **arguments)


def load_maths_probe(folder):
    return ctypes.CDLL(_compile(HERE / "maths_probe.cpp", folder, "-O2"))


def _load_module(name, files, folder, *flags):
    pybind11 = pytest.importorskip("pybind11")
    # As one unit, the headers are parsed once.
    source = folder / "all.cpp"
    source.write_text("".join(f'#include "{file}"\n' for file in files))
    includes = ("-I", pybind11.get_include(), "-I", sysconfig.get_path("include"))
    library = _compile(source, folder, "-fvisibility=hidden", *includes, *flags)
    spec = importlib.util.spec_from_file_location(name, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _compile(source, folder, *flags):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None or not sysconfig.get_platform().startswith("linux"):
        pytest.skip("needs Linux and a C++ compiler")
    output = folder / (source.stem + (".o" if "-c" in flags else ".so"))
    kind = () if "-c" in flags else ("-shared",)
    subprocess.run(
        [compiler, "-std=c++17", *kind, "-fPIC", "-I", CSRC, *flags, source, "-o", output], check=True
    )
    return str(output)
