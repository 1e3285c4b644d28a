"""Builds the native modules with CMake. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NVCC = (
    None if os.environ.get("VADFAST_BUILD_CUDA") == "0" else shutil.which(os.environ.get("CUDACXX", "nvcc"))
)
KERNELS = [f"vadfast.{name}" for name in find_packages(include=["kernels", "kernels.*"])]


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        configure = [
            *("cmake", "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            # An isolated build's ninja is in a new place each time, so a cached path goes stale.
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja') or 'ninja'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DVADFAST_CUDA={'ON' if NVCC else 'OFF'}",
            *([f"-DCMAKE_CUDA_COMPILER={NVCC}"] if NVCC else []),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", str(folder)], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / target.name, target)


setup(
    packages=sorted({*find_packages(include=["vadfast", "vadfast.*"]), *KERNELS}),
    package_dir={"vadfast.kernels": "kernels"},
    package_data={"vadfast": ["py.typed"]},
    ext_modules=[Extension(f"vadfast.kernels.{name}", []) for name in ["_cpu"] + ["_cuda"] * bool(NVCC)],
    cmdclass={"build_ext": CMakeBuild},
)
