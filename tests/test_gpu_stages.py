"""The runner of the GPU's stages, on commands that pass, fail and hang, and the list of those stages."""

import contextlib
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks import gpu_stages
from benchmarks.gpu.runner import Command, Runner

ROOT = Path(__file__).parents[1]


def shell(script, **options):
    return Command(["sh", "-c", script], **options)


@pytest.fixture
def report(tmp_path):
    return tmp_path / "new folder" / "report.md"


def summary(report):
    return re.findall(r"^\| (\w+) \| (.*) \| \d+ \|$", report.read_text("utf-8"), re.MULTILINE)


def printed(report):
    return re.findall(r"^figure .*", report.read_text("utf-8"), re.MULTILINE)


def test_everything_after_a_failure_runs_and_goes_to_one_file(report):
    stages = {
        "first": [shell("echo figure 1; exit 3"), shell("echo figure 2 >&2")],
        "second": [Command(["no-such-program"])],
        "third": [shell("echo figure $VALUE", variables={"VALUE": "3"})],
    }
    assert not Runner(report, 60).run(stages)
    assert Runner(report, 60).run({"later": [shell("echo figure 4$VALUE")]})
    assert printed(report) == ["figure 1", "figure 2", "figure 3", "figure 4"]
    assert summary(report) == [
        ("first", "failed with status 3"),
        ("second", "could not start no-such-program (No such file or directory)"),
        ("third", "passed"),
        ("later", "passed"),
    ]


def test_a_stage_that_hangs_is_ended_with_its_workers(report):
    hang = shell("sleep 600 & echo figure $!; wait")
    assert not Runner(report, 1).run({"stuck": [hang, shell("true")], "next": [shell("true")]})
    assert summary(report) == [("stuck", "out of time; no time left"), ("next", "passed")]
    (line,) = printed(report)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int(line.split()[1]))
        assert any(worker.status() == psutil.STATUS_ZOMBIE or time.sleep(0.1) for _ in range(100))


def test_later_stages_keep_the_first_retry_that_works(report):
    retries = [{"A": "hangs"}, {"B": "works"}, {"C": "is not tried"}]
    check = shell('[ -z "$A" ] || sleep 600; [ -n "$B" ]', retries=retries, seconds=1)
    assert not Runner(report, 60).run({"check": [check], "next": [shell("echo figure $A$B$C")]})
    assert summary(report) == [("check", "failed with status 1, but passed with B=works"), ("next", "passed")]
    assert printed(report) == ["figure works"]


def test_without_a_gpu_no_stage_runs(report, monkeypatch):
    monkeypatch.setattr(gpu_stages, "_has_gpu", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_stages", "--report", str(report)])
    with pytest.raises(SystemExit, match="2"):
        gpu_stages.main()
    assert not report.exists()


@pytest.mark.parametrize(
    ("goals", "stages"),
    [
        ("gpu", " ".join(gpu_stages.STAGES)),
        ("gpu STAGES='speed kernels'", "build kernels speed"),
        ("gpu STAGES=bench", "build speed defaults accuracy"),
        ("gpu STAGES='check sanitize bench'", " ".join(gpu_stages.STAGES)),
    ],
)
def test_make_runs_the_chosen_stages_in_one_command(goals, stages, monkeypatch):
    done = subprocess.run(["make", "-sn", *shlex.split(goals)], cwd=ROOT, capture_output=True, check=True)
    (command,) = done.stdout.decode().replace("\\\n", "").splitlines()
    ran = []
    monkeypatch.setattr(sys, "argv", shlex.split(command.partition(" -m ")[2]))
    monkeypatch.setattr(gpu_stages, "_has_gpu", lambda: True)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(Runner, "run", lambda self, stages: ran.extend(stages) or True)
    with pytest.raises(SystemExit, match="0"):
        gpu_stages.main()
    assert ran == stages.split()


@pytest.mark.parametrize("stage", gpu_stages.STAGES)
def test_a_stage_names_only_files_that_exist(stage):
    words = [word for command in gpu_stages.STAGES[stage] for word in command.words]
    paths = [word for word in words if re.match(r"tests|setup|benchmarks$", word)]
    paths += [f"{word.replace('.', '/')}.py" for word in words if word.startswith("benchmarks.")]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
