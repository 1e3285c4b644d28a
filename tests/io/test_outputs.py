"""What every writer does with a target that is no file, on a full disk, and when it is told to stop."""

import contextlib
import errno
import itertools
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.io.filling import impute, tiny_fit
from tests.io.texts import opened
from tests.tables import TINY, correlated, hide
from vadfast.data import memory
from vadfast.io.formats import _SUFFIXES, READ_ONLY_SUFFIXES
from vadfast.io.writers import writing

ROOT = Path(__file__).parents[2]
X = hide(correlated(rows=60))
WRITTEN_SUFFIXES = [suffix for suffix in _SUFFIXES if suffix not in READ_ONLY_SUFFIXES]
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
        "command": (128 + signal.SIGTERM, True),
        "hang-up": (128 + signal.SIGHUP, True),
        "nohup": (0, False),
        "own handler": (7, True),
        "killed fit": (0, True),
        "second fit": (3, True),
    }
    assert json.loads(done.stdout) == {
        name: [*ending, ["out.npy"]] for name, ending in status_and_whether_old.items()
    }


@pytest.mark.parametrize("writer", WRITERS)
def test_the_library_leaves_signals_alone(writers, writer, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a handler was set"))
    writers[writer]("out.npy")
    assert os.listdir() == ["out.npy"]


def test_a_file_keeps_its_mode_and_its_link_and_a_new_one_follows_the_umask(writers):
    Path("private").touch(0o600)
    os.symlink("private", "link")
    usual = os.umask(0o027)
    try:
        writers["model"]("link")
        writers["model"]("new")
    finally:
        os.umask(usual)
    assert Path("link").is_symlink()
    assert Path("private").read_bytes() == Path("new").read_bytes()
    assert [os.stat(name).st_mode & 0o777 for name in ("private", "new")] == [0o600, 0o640]


@pytest.mark.parametrize("suffix", [*WRITTEN_SUFFIXES, ".csv.gz"])
def test_a_write_over_the_input_that_fails_at_any_block_leaves_it_whole(suffix, capsys):
    table = pd.DataFrame(hide(correlated(rows=200)), columns=list("abcdef")).round(4)
    if suffix != ".npy":
        table["town"] = pd.Series(["Bern", "Zug", None, "Chur"] * 50)
    table.to_csv("table.csv", index=False)
    path = Path("in" + suffix)
    with writing(path, source := opened(Path("table.csv"))) as write:
        for block in source.blocks():
            write(block, block.table)
    tiny_fit(path).save("model")
    old, command = path.read_bytes(), partial(impute, path, path, "--model", "model", "--quiet")
    assert command() == 0
    size = path.stat().st_size
    assert path.read_bytes() != old
    path.write_bytes(old)
    # A few bytes of a compressed file vary with the time that it records.
    for room in [*range(0, size - 16, 1024), size - 16]:
        with room_for(room):
            status = command()
        assert (status, path.read_bytes()) == (1, old), room
        assert re.fullmatch(f"vadfast: error: cannot write {path}: .*\n", capsys.readouterr().err), room
        assert sorted(os.listdir()) == [path.name, "model", "table.csv"]


@pytest.mark.parametrize("failing", [0, 1, 2])
@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx", ".dta"])
def test_no_draw_replaces_an_old_one_unless_all_are_written(suffix, failing, monkeypatch, capsys):
    def sync(descriptor):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    pd.DataFrame(X, columns=list("abcdef")).to_csv("in.csv", index=False)
    draws, calls = [Path(f"out-0{draw}{suffix}") for draw in (1, 2, 3)], itertools.count()
    for path in draws:
        path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", sync)
    assert impute("in.csv", f"out{suffix}", "--draws", 3, "--quiet") == 1
    assert f"error: cannot write {draws[-1 - failing]}: No space" in capsys.readouterr().err
    assert [path.read_bytes() for path in draws] == [b"old"] * 3
    assert len(os.listdir()) == 4
