"""What every writer does with a target that is no file, on a full disk, and when it is told to stop."""

import contextlib
import errno
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast.data import memory
from vadfast.io.outputs import replacing

ROOT = Path(__file__).parents[2]
X = hide(correlated(rows=60))
WRITERS = ["model", "report", "estimator", "impute", "checkpoint"]


@pytest.fixture(scope="module")
def writers():
    model = vadfast.fit(X, **TINY)
    return {
        "model": model.save,
        "report": model.report(X).save,
        "estimator": vadfast.VADRegressor(epochs=1).fit(X, np.arange(60.0)).save,
        "impute": lambda path: model.impute(X, out=path),
        "checkpoint": lambda path: vadfast.fit(X, checkpoint=path, **TINY),
    }


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def room_for(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_target_that_is_no_file_is_refused_and_kept(writers, writer):
    os.mkfifo("pipe.npy")
    with socket.socket(socket.AF_UNIX) as own:
        own.bind("socket.npy")
    os.symlink("pipe.npy", "link.npy")
    os.symlink("loop.npy", "loop.npy")
    before = {name: os.lstat(name).st_mode for name in os.listdir()}
    for name in before:
        with pytest.raises(ValueError, match=f"cannot write {name}: it is a (pipe|loop).*name a file"):
            writers[writer](name)
    assert {name: os.lstat(name).st_mode for name in os.listdir()} == before


@pytest.mark.parametrize("room", [0, 1500])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_is_named_with_the_path(writers, writer, room):
    with pytest.raises(OSError, match=r"^cannot write out\.npy: File too large$") as caught, room_for(room):
        writers[writer]("out.npy")
    assert caught.value.errno == errno.EFBIG
    assert os.listdir() == []


def test_errors_keep_pythons_classes(writers, monkeypatch):
    def denied(descriptor):
        raise PermissionError(errno.EACCES, "Permission denied")

    with pytest.raises(FileNotFoundError, match="cannot write none/model: there is no folder"):
        writers["model"]("none/model")
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        writers["model"](".")
    monkeypatch.setattr(os, "fsync", denied)
    with pytest.raises(PermissionError, match="cannot write model: Permission denied"):
        writers["model"]("model")


@pytest.mark.parametrize("fallocate", [True, False])
def test_a_mapped_array_claims_its_disk_or_names_the_folder_and_the_cure(fallocate, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not fallocate:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    message = f"in {re.escape(str(tmp_path))}: File too large. Set TMPDIR"
    with pytest.raises(OSError, match=message), room_for(1000):
        memory.mapped_zeros((100_000,), np.uint8)
    monkeypatch.setattr(np, "memmap", lambda file, *_, **__: os.fstat(file.fileno()).st_blocks * 512)
    assert memory.mapped_zeros((100_000,), np.uint8) >= 100_000


def test_a_full_disk_under_every_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [str(tmp_path)])
    with pytest.raises(OSError, match=f"full.*{re.escape(str(tmp_path))}.*Set TMPDIR"), room_for(0):
        memory.mapped_zeros((100,), np.uint8)


def test_a_signal_leaves_the_old_file_and_nothing_else(tmp_path):
    command = [sys.executable, "-m", "tests.jobs.stopped", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    status_and_whether_old = {
        "command": (-signal.SIGTERM, True),
        "hang-up": (-signal.SIGHUP, True),
        "impute": (-signal.SIGTERM, True),
        "checkpoint": (-signal.SIGTERM, True),
        "own handler": (7, True),
        "handler in C": (0, False),
        "ignored": (0, False),
        "forked worker": (0, False),
        "daemon thread": (0, True),
        "second fit": (3, True),
    }
    assert json.loads(done.stdout) == {
        name: [*ending, ["out.npy"]] for name, ending in status_and_whether_old.items()
    }


def test_signals_are_given_back_and_a_handler_set_meanwhile_stays():
    usual = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        with replacing("out"):
            assert signal.signal(signal.SIGHUP, print) != signal.SIG_DFL
        assert [signal.getsignal(number) for number in usual] == [signal.SIG_DFL, print]
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
