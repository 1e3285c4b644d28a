"""Runs whole jobs for checkouts.py, on whichever vadfast is on the path. It uses only public names.

Each line of its input is a job's name and arguments, and each line of its output the job's seconds, as JSON.
"""

import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

import vadfast

_SERVED_ROWS, _SERVED_FRAMES = 200, 20
# It prints its own peak in kB, on Linux. `getrusage` would count that of the process which started it.
_NEW_PROCESS = """
import json, sys, vadfast
vadfast.load(sys.argv[1]).impute(json.loads(sys.argv[2]))
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def _timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def table(source: str, out: str, draws: bool = False, parquet: str | None = None) -> dict[str, float]:
    partial = np.load(source)
    model, fit = _timed(lambda: vadfast.fit(partial, progress=False))
    filled, fill = _timed(lambda: model.impute(partial))
    np.save(out, filled)
    seconds = {"fit": fit, "fill": fill, "fit and fill": fit + fill}
    if draws:
        seconds["draws"] = _timed(lambda: model.draw(partial, n=20))[1]
    if parquet:
        seconds["file"] = _timed(lambda: model.impute(parquet, out=f"{out}.parquet"))[1]
    return seconds


def saved(source: str, model: str, out: str) -> dict[str, float]:
    frame = pd.read_parquet(source)
    fitted = vadfast.fit(frame, progress=False)
    fitted.save(model)
    fitted.impute(frame).to_parquet(out)
    return {}


def serving(source: str, model: str) -> dict[str, float]:
    frame, loaded = pd.read_parquet(source), vadfast.load(model)
    parts = [frame[start : start + 100] for start in range(0, _SERVED_FRAMES * 100, 100)]
    rows = [
        {key: cell for key, cell in row.items() if not pd.isna(cell)}
        for row in frame[:_SERVED_ROWS].to_dict("records")
    ]
    loaded.impute(rows[0]), loaded.impute(parts[0])
    command = [sys.executable, "-P", "-W", "ignore", "-c", _NEW_PROCESS, model, json.dumps(rows[0])]
    peak, start = _timed(lambda: subprocess.run(command, check=True, capture_output=True).stdout)
    return {
        "row": _timed(lambda: list(map(loaded.impute, rows)))[1] / len(rows),
        "frame": _timed(lambda: list(map(loaded.impute, parts)))[1] / len(parts),
        "start": start,
        "memory": 1024 * int(peak),
    }


def whole(source: str, model: str) -> dict[str, float]:
    frame, loaded = pd.read_parquet(source), vadfast.load(model)
    return {"whole": _timed(lambda: loaded.impute(frame))[1]}


def classifier(source: str, out: str) -> dict[str, float]:
    data, estimator = np.load(source), vadfast.VADClassifier(random_state=0, progress=False)
    probabilities, seconds = _timed(lambda: estimator.fit(data["X"], data["y"]).predict_proba(data["new"]))
    np.save(out, probabilities)
    return {"classifier": seconds}


def main() -> None:
    warnings.simplefilter("ignore")
    small = np.random.default_rng(0).normal(size=(200, 5))
    small[::3, 1] = np.nan
    vadfast.fit(small, epochs=2, progress=False).draw(small, n=2)  # so that no job pays for imports
    print(json.dumps(vadfast.__file__), flush=True)
    jobs = {job.__name__: job for job in (table, saved, serving, whole, classifier)}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(jobs[name](**arguments)), flush=True)


if __name__ == "__main__":
    main()
