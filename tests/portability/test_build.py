"""What someone sees who builds from source without a suitable compiler."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a compiler")
@pytest.mark.parametrize(
    ("compiler", "detail"),
    [("absent", "Could not find"), ("c++ -Dvector_size=unknown_attribute", "cannot build the kernels")],
    ids=["none", "no vector types"],
)
def test_a_compiler_that_cannot_build_the_kernels_gets_one_message(compiler, detail, tmp_path):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for CMake
    command = [sys.executable, "setup.py", "-q", "build_ext", "-t", tmp_path / "temp", "-b", tmp_path / "lib"]
    environment = os.environ | {"CXX": compiler, "PATH": path}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    [message] = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1
    assert message.startswith("error: vadfast needs GCC or Clang")
    assert detail in message
    assert not (tmp_path / "temp").exists()  # so the next try looks for a compiler again
