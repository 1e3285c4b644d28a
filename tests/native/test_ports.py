"""Builds check_kernels.cpp for other compilers and systems, with the package's own CMake files.

Where the program can run here, its results must be those of this machine's own build. `make ports` runs this.
"""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
# Zig takes minutes to build its C++ library, and would build another for CMake's unoptimised trials.
ZIG = f"{sys.executable};-m;ziglang;c++;-O3"
ARM = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_EXE_LINKER_FLAGS=-static")

pytestmark = [
    pytest.mark.ports,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux"
    ),
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    return done.stdout


def need(*tools):
    for tool in tools:
        if not (shutil.which(tool) or importlib.util.find_spec(tool)):
            pytest.skip(f"needs {tool}")


def build(folder, compiler, *options):
    own = ("-DVADFAST_CHECKS=ON", "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON")
    run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", f"-DCMAKE_CXX_COMPILER={compiler}", *own, *options)
    run("cmake", "--build", folder)
    return folder / "check_kernels"


def results(*program, **options):
    """Each number's op, and the numbers. The program has made its own checks of them."""
    lines = run(*program, "results", **options).splitlines()
    assert lines[-1] == "all passed"
    _, ops, numbers = zip(*(line.split() for line in lines if line.startswith("=")), strict=True)
    return ops, np.array(numbers, float)


@pytest.fixture(scope="module")
def own_build(tmp_path_factory):
    need("g++")
    return build(tmp_path_factory.mktemp("own"), "g++")


def assert_agrees(own_build, *program, **options):
    (ops, found), (own_ops, expected) = results(*program, **options), results(own_build)
    assert ops == own_ops
    assert len(set(ops)) == 18
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_clang(own_build, tmp_path):
    need("clang++")
    assert_agrees(own_build, build(tmp_path, "clang++"))


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-g++", "clang++;--target=aarch64-linux-gnu"])
def test_arm(own_build, compiler, tmp_path):
    need(compiler.partition(";")[0], "aarch64-linux-gnu-g++", "qemu-aarch64")
    assert_agrees(own_build, "qemu-aarch64", build(tmp_path, compiler, *ARM))


@pytest.mark.parametrize(
    ("processor", "wide"),
    [
        ("Nehalem", False),
        ("IvyBridge", False),
        ("Haswell,-fma", False),
        ("Haswell,-xsave", False),
        ("Haswell", True),
    ],
)
def test_a_processor_gets_only_the_builds_that_it_can_run(own_build, processor, wide):
    need("qemu-x86_64")
    assert ("build: avx2" in run("qemu-x86_64", "-cpu", processor, own_build)) == wide


def test_macos_on_arm_links(tmp_path):
    need("ziglang")
    program = build(tmp_path, f"{ZIG};-target;aarch64-macos.11.0", "-DCMAKE_SYSTEM_NAME=Darwin")
    assert program.read_bytes()[:8] == bytes.fromhex("cffaedfe 0c000001")  # Mach-O, for arm64


def test_windows(own_build, tmp_path):
    need("ziglang")
    program = build(tmp_path, f"{ZIG};-target;x86_64-windows-gnu", "-DCMAKE_SYSTEM_NAME=Windows")
    need("wine", "wineserver")
    environment = os.environ | {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all"}
    try:
        assert_agrees(own_build, "wine", program.with_suffix(".exe"), env=environment)
    finally:
        run("wineserver", "--wait", env=environment)
