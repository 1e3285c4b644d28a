"""The command line and the parallel features, without what Linux has and Windows lacks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from vadfast import cli

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="the rules read /proc")
def test_without_posix_names_forks_shared_files_or_a_unicode_console(tmp_path):
    own = {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.portability.job", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | own, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode("cp1252")
    assert rb"\u6771\u4eac" in done.stdout


def test_an_output_that_is_open_in_excel_is_refused_before_the_input_is_read(tmp_path, monkeypatch, capsys):
    def denied(path, mode):
        raise PermissionError(13, "Permission denied")

    (output := tmp_path / "filled.csv").touch()
    monkeypatch.setattr(Path, "open", denied)
    assert cli.main(["impute", "absent.csv", "-o", str(output)]) == 1
    assert f"cannot write {output}: Permission denied. Is it read-only, or open in" in capsys.readouterr().err
