"""Builds the native modules with CMake. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

ROOT = Path(__file__).resolve().parent
WANTS_CUDA = sys.platform == "linux" and os.environ.get("VADFAST_BUILD_CUDA") != "0"
NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc")) if WANTS_CUDA else None
MODULES = ["_cpu", "_engine", *["_cuda"] * bool(NVCC)]
KERNELS = [f"vadfast.{name}" for name in find_packages(include=["kernels", "kernels.*"])]
HOW_TO_GET_A_COMPILER = {
    "darwin": "Run `xcode-select --install` to get Apple's Clang",
    "win32": "Install Visual Studio's Build Tools for C++, with the component 'C++ Clang tools for Windows'",
}.get(sys.platform, "Install g++ or clang++, or name one in the variable CXX")


class CMakeBuild(build_ext):
    def run(self) -> None:
        # pip gives an editable install a new temporary folder, where everything would be compiled again.
        lasting = ROOT / "build" / f"in-place-{sys.implementation.cache_tag}"
        self.folder = lasting if self.inplace else Path(self.build_temp).resolve()
        super().run()

    def build_extensions(self) -> None:
        self.configure()
        subprocess.run(["cmake", "--build", str(self.folder), "--config", "Release"], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.folder / target.name, target)

    def configure(self) -> None:
        # An isolated build's ninja is in a new place each time, so a cached path goes stale.
        ninja = ("-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja') or 'ninja'}")
        command = [
            *("cmake", "-S", str(ROOT), "-B", str(self.folder)),
            # Visual Studio's generator finds clang-cl and the headers outside a developer's prompt too.
            *(("-T", "ClangCL") if sys.platform == "win32" else ninja),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DVADFAST_CUDA={'ON' if NVCC else 'OFF'}",
            *([f"-DCMAKE_CUDA_COMPILER={NVCC}"] if NVCC else []),
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode == 0:
            return
        shutil.rmtree(self.folder, ignore_errors=True)  # or CMake would keep to the same compiler next time
        if "The compiler can build the kernels" in done.stdout:
            raise PlatformError(f"CMake cannot set up vadfast's build:\n{done.stderr}")
        said = " ".join(done.stderr.strip().partition("\n\n")[0].partition("Call Stack")[0].split())
        raise PlatformError(
            "vadfast needs GCC or Clang, with C++17, to build from source, and found no compiler that works. "
            f"{HOW_TO_GET_A_COMPILER}. A wheel of vadfast needs no compiler. ({said})"
        )


setup(
    packages=sorted({*find_packages(include=["vadfast", "vadfast.*"]), *KERNELS}),
    package_dir={"vadfast.kernels": "kernels"},
    package_data={"vadfast": ["py.typed"]},
    ext_modules=[Extension(f"vadfast.kernels.{name}", []) for name in MODULES],
    cmdclass={"build_ext": CMakeBuild},
)
