"""Runs under Windows's rules, in the folder that it is given. Each spawned process imports it again."""

from tests.portability import windows_rules  # noqa: F401

# isort: split
import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from torch import distributed

import vadfast
from tests.portability import smoke
from tests.tables import correlated, hide
from vadfast import __main__, experiments
from vadfast.experiments.output import write_tables

X = hide(correlated(rows=120))


def rules_hold():
    for code in ("import resource", "import os; os.sysconf", "from signal import SIGHUP"):
        with pytest.raises((ImportError, AttributeError)):
            exec(code, {"__name__": "vadfast.probe"})
    with pytest.raises(EncodingWarning):
        exec("open('text', 'w')", {"__name__": "vadfast.probe"})
    with open("held", "wb"), pytest.raises(PermissionError):
        os.remove("held")


def mapped_output():
    np.save("table.npy", X)
    mapped = np.load("table.npy", mmap_mode="r")
    with pytest.raises(PermissionError, match=r"cannot write table\.npy: .* open in a program"):
        vadfast.fit(mapped, **smoke.TINY).impute(mapped, out="table.npy")
    np.testing.assert_equal(mapped, X)
    assert os.listdir() == ["table.npy"]


def narrow_console():
    def reproduce(name, job):
        job.out.mkdir()
        write_tables(job, name, [job.cached("run", {}, lambda: {"town": "東京"})], ["東京"])

    experiments.run = reproduce  # a real one takes seconds
    sys.argv[1:] = ["reproduce", next(iter(experiments.DRIVERS)), "-o", "out"]
    assert __main__.main() == 0
    assert "東京" in next(Path("out").glob("*.csv")).read_text("utf-8")


def fit_as_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    try:
        return vadfast.fit(X[rank::2], distributed=True, checkpoint="state", **smoke.TINY).impute(X)
    finally:
        distributed.destroy_process_group()


def in_spawned_processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first, second = pool.map(fit_as_rank, range(2), [Path("store").resolve()] * 2)
        assert not np.isnan(first).any()
        np.testing.assert_equal(first, second)
        smoke.spawned(pool)


if __name__ == "__main__":
    files = (smoke.command_line, smoke.mapped_files, mapped_output)
    for job in (rules_hold, *files, in_spawned_processes, narrow_console):
        (folder := Path(sys.argv[1], job.__name__)).mkdir()
        with contextlib.chdir(folder):
            job()
