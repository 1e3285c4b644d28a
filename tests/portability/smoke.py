"""Uses vadfast as an analyst would, on any system, with nothing installed but vadfast[all].

cibuildwheel runs this file against each wheel, and test_as_on_windows.py under Windows's rules.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import vadfast
from vadfast import cli

TINY = {"epochs": 2, "hidden": (8,), "effort": "fast", "backend": "cpu"}
SURVEY = "enquête 調査.csv"


def survey(rows=120):
    random = np.random.default_rng(0)
    size = random.normal(size=rows)
    frame = pd.DataFrame(
        {
            "größe": size.round(2),
            "weight": (50 + 10 * size + random.normal(size=rows)).round(1),
            "town": np.where(size > 0, "Zürich", "東京"),
            "day": pd.Timestamp("1960-01-01") + pd.to_timedelta((100 * size).round(), "D"),
        }
    )
    return frame, frame.mask(np.arange(rows)[:, None] % 10 == np.arange(4))


def run(*words):
    assert cli.main([*words, "--quiet"]) == 0, words


def command_line():
    """In the current folder, which starts empty."""
    truth, partial = survey()
    partial.to_csv(SURVEY, index=False)
    run("fit", SURVEY, "-o", "model", "--effort", "fast", "--checkpoint", "state", "--report", "report.html")
    run("impute", SURVEY, "-o", "draw.csv", "--model", "model", "--draws", "2")
    names = [f"filled.{suffix}" for suffix in ("csv.gz", "parquet", "xlsx", "dta", "sav")]
    for name in names:
        run("impute", SURVEY, "-o", name, "--model", "model")
        run("impute", name, "-o", name, "--model", "model")
    run("impute", SURVEY, "-o", SURVEY, "--model", "model")
    filled = pd.read_csv(SURVEY)
    assert filled.notna().all(axis=None)
    assert (filled["town"] == truth["town"]).mean() > 0.95
    assert (filled["weight"] - truth["weight"]).abs().max() < 8
    assert set(os.listdir()) == {
        SURVEY,
        "model",
        "state",
        "report.html",
        "draw-01.csv",
        "draw-02.csv",
        *names,
    }


def mapped_files():
    table = survey()[1][["größe", "weight"]].to_numpy()
    np.save("table.npy", table)
    model = vadfast.fit("table.npy", **TINY)
    model.impute("table.npy", out="table.npy")
    assert not np.isnan(np.load("table.npy")).any()
    model.save("model")
    vadfast.load("model").save("model")


def spawned(pool):
    """`pool` spawns its processes. A model that is sent there, or fitted there, gives what it does here."""
    partial = survey()[1]
    fitted = pool.submit(vadfast.fit, partial, **TINY)
    model = vadfast.fit(partial, **TINY)
    imputer = pool.submit(vadfast.VADImputer(**TINY).fit_transform, partial[["größe", "weight"]])
    for filled in (pool.submit(model.impute, partial).result(), fitted.result().impute(partial)):
        pd.testing.assert_frame_equal(filled, model.impute(partial), rtol=1e-3)
    assert not np.isnan(imputer.result()).any()


def main():
    doctor = subprocess.run([sys.executable, "-m", "vadfast", "doctor"], capture_output=True, check=True)
    print(report := doctor.stdout.decode())
    assert "cpu        works" in report
    for job in (command_line, mapped_files):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            job()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        spawned(pool)
    print(f"{Path(vadfast.__file__).parent} works")


if __name__ == "__main__":
    main()
