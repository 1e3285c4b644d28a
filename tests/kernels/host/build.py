"""Compiles the project's C++ and CUDA sources for the host, and loads the result."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from vadfast.kernels.cuda import CudaOps

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"


class CudaOnHostOps(CudaOps):
    """The CUDA backend, bindings and kernels included, on the stand-in runtime of cuda_runtime.h."""

    name = "cuda-on-host"

    def __init__(self, folder):
        pybind11 = pytest.importorskip("pybind11")
        # As one unit, the headers are parsed once.
        source = folder / "all.cpp"
        files = [*sorted(CSRC.glob("cuda/*.cu")), CSRC / "cuda/module.cpp"]
        source.write_text("".join(f'#include "{file}"\n' for file in files))
        library = _compile(
            source,
            folder,
            *("-include", HERE / "cuda_runtime.h", "-I", HERE, "-fvisibility=hidden"),
            *("-I", pybind11.get_include(), "-I", sysconfig.get_path("include")),
            # A misaligned vector access is fatal on a GPU, so it is here.
            *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
        )
        spec = importlib.util.spec_from_file_location("_cuda", library)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)

    def runs_on(self, device):
        return device.type == "cpu"

    def launch(self, op, device, **arguments):
        getattr(self.module, op)(device=0, queue=0, **arguments)


def load_maths_probe(folder):
    return ctypes.CDLL(_compile(HERE / "maths_probe.cpp", folder, "-O2"))


def _compile(source, folder, *flags):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None or not sysconfig.get_platform().startswith("linux"):
        pytest.skip("needs Linux and a C++ compiler")
    library = str(folder / f"{source.stem}.so")
    subprocess.run(
        [compiler, "-std=c++17", "-shared", "-fPIC", "-I", CSRC, *flags, source, "-o", library], check=True
    )
    return library
