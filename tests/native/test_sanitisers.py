"""Builds check_kernels.cpp and the CPU kernels under the sanitisers, and runs it."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
X86 = platform.machine() == "x86_64"

# As in csrc/cpu/CMakeLists.txt. AVX-512 is left out for its compile time.
KERNEL_FLAGS = ("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing")
BUILDS = {"portable": ("-DVAD_LANES=4",)} | ({"avx2": ("-DVAD_LANES=8", "-mavx2", "-mfma")} if X86 else {})

# The deliberate faults that each build must report, and its words for them.
FAULTS = {
    "address,undefined": {
        "overrun": "ERROR: AddressSanitizer",
        "overflow": "signed integer overflow",
        "nan": "a result is not finite",
    },
    "thread": {"race": "ThreadSanitizer: data race"},
}


def run(*command, timeout=600):
    # The caller's own options could hide a report.
    environment = {name: value for name, value in os.environ.items() if not name.endswith("SAN_OPTIONS")}
    environment["TSAN_OPTIONS"] = "halt_on_error=1"
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)


def launcher():
    """Older sanitiser runtimes crash at random under newer kernels' address randomisation."""
    prefix = ("setarch", platform.machine(), "-R")
    return prefix if shutil.which("setarch") and run(*prefix, "true").returncode == 0 else ()


def compiler_for(sanitisers, folder):
    """The compile command. Skips if even an empty program fails, so our own code can never cause a skip."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None or sys.platform != "linux":
        pytest.skip("needs Linux and a C++ compiler")
    command = (compiler, "-std=c++17", "-g1", "-pthread", "-I", CSRC)
    command += (f"-fsanitize={sanitisers}", "-fno-sanitize-recover=all")
    (folder / "empty.cpp").write_text("int main() {}\n")
    if (built := run(*command, folder / "empty.cpp", "-o", folder / "empty")).returncode:
        pytest.skip(f"the compiler cannot build with -fsanitize={sanitisers}: {built.stderr[:300]}")
    if (started := run(*launcher(), folder / "empty")).returncode:
        pytest.skip(f"this system cannot run with -fsanitize={sanitisers}: {started.stderr[:300]}")
    return command


def build(sanitisers, folder):
    compiler = compiler_for(sanitisers, folder)

    def make(name, *arguments):
        built = run(*compiler, *arguments, "-o", folder / name)
        assert built.returncode == 0, built.stderr
        return folder / name

    source = (*KERNEL_FLAGS, "-c", CSRC / "cpu/kernels.cpp")
    kernels = [
        make(f"{name}.o", *source, f"-DVAD_KERNELS={name}_kernels", *flags) for name, flags in BUILDS.items()
    ]
    # The rest is one unit, so that its headers are parsed once. Optimising would cost more than it saves.
    rest = ("-include", CSRC / "cpu/team.cpp", HERE / "check_kernels.cpp", *(["-DVAD_X86"] if X86 else []))
    return make("check_kernels", *rest, *kernels)


# One test for each build, so that parallel workers do not compile it again.
@pytest.mark.parametrize("sanitisers", FAULTS)
def test_kernels_are_clean_and_faults_are_reported(sanitisers, tmp_path):
    program = (*launcher(), build(sanitisers, tmp_path))
    clean = run(*program)
    assert clean.returncode == 0, clean.stdout + clean.stderr
    assert clean.stdout.endswith("all passed\n")
    for fault, words in FAULTS[sanitisers].items():
        faulty = run(*program, fault)
        assert faulty.returncode != 0, f"the {fault} went unnoticed"
        assert words in faulty.stderr
