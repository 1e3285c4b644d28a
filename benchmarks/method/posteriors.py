"""Metropolis-Hastings beside Adam, for the posteriors of new rows and in training."""

from pathlib import Path

import numpy as np

import vadfast

from ..data.tables import hide, load, score
from ..harness.clock import on_cpu_clock
from ..harness.results import Record

_ROWS, _INFERRED_ROWS = 1000, 100


def posteriors(name: str, data: Path) -> Record:
    truth = load(data, name, _ROWS)
    shown, found = hide(truth), {}
    options = {"effort": "fast", "members": 1, "progress": False}
    for method in ("adam", "metropolis"):
        model, fitting = on_cpu_clock(vadfast.fit, shown, inference=method, **options)
        posterior, inferring = on_cpu_clock(model.infer, shown[:_INFERRED_ROWS], method=method)
        error = score(model.reconstruct(shown), truth, shown)
        found[method] = {"error": error, "fitting": fitting, "row": inferring / _INFERRED_ROWS}
    return found | {"ess": np.median(posterior.ess.min(-1))}
