"""Runs whole jobs for jobs.py, on whichever vadfast is on the path. It uses only public names.

Each line of its input is a job's name and arguments, and each line of its output the job's seconds, as JSON.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

import vadfast

_SERVED_ROWS = 50


def _timed(job: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def table(source: str, out: str, draws: bool = False, parquet: str | None = None) -> dict[str, float]:
    partial = np.load(source)
    model, fit = _timed(lambda: vadfast.fit(partial, progress=False))
    filled, fill = _timed(lambda: model.impute(partial))
    np.save(out, filled)
    seconds = {"fill": fit + fill}
    if draws:
        seconds["draws"] = fit + _timed(lambda: model.draw(partial, n=20))[1]
    if parquet:
        seconds["file"] = _timed(lambda: model.impute(parquet, out=f"{out}.parquet"))[1]
    return seconds


@cache
def _serving(source: str) -> tuple[vadfast.Model, list[pd.DataFrame]]:
    frame = pd.read_parquet(source)
    model = vadfast.fit(frame, progress=False)
    model.impute(frame[:1])
    return model, [frame.iloc[[row]] for row in range(_SERVED_ROWS)]


def row(source: str, as_dict: bool = False) -> dict[str, float]:
    model, rows = _serving(source)
    rows = [each.iloc[0].to_dict() for each in rows] if as_dict else rows
    return {"row": _timed(lambda: list(map(model.impute, rows)))[1] / len(rows)}


def classifier(source: str, out: str) -> dict[str, float]:
    data, estimator = np.load(source), vadfast.VADClassifier(random_state=0, progress=False)
    probabilities, seconds = _timed(lambda: estimator.fit(data["X"], data["y"]).predict_proba(data["new"]))
    np.save(out, probabilities)
    return {"classifier": seconds}


def epoch(source: str, options: dict[str, Any], epochs: int) -> dict[str, float]:
    partial = np.load(source)
    one, more = (
        _timed(lambda count=count: vadfast.fit(partial, epochs=count, progress=False, **options))[1]
        for count in (1, 1 + epochs)
    )
    return {"epoch": (more - one) / epochs}


def main() -> None:
    warnings.simplefilter("ignore")
    small = np.random.default_rng(0).normal(size=(200, 5))
    small[::3, 1] = np.nan
    vadfast.fit(small, epochs=2, progress=False).draw(small, n=2)  # so that no job pays for imports
    print(json.dumps(vadfast.__file__), flush=True)
    jobs = {job.__name__: job for job in (table, row, classifier, epoch)}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(jobs[name](**arguments)), flush=True)


if __name__ == "__main__":
    main()
