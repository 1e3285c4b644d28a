"""vadfast and mice, each as a function from a frame with gaps, a seed and a count to completed frames."""

import sys
from collections.abc import Callable
from functools import partial

import pandas as pd

import vadfast

from . import mice

Sampler = Callable[[pd.DataFrame, int, int], list[pd.DataFrame]]


def with_vadfast(table: pd.DataFrame, seed: int = 0, n: int = 20) -> list[pd.DataFrame]:
    return vadfast.fit(table, seed=seed, progress=False).draw(table, n=n, seed=seed)


SAMPLERS: dict[str, Sampler] = {
    "vadfast": with_vadfast,
    **{f"mice-{method}": partial(mice.mice, method=method) for method in mice.METHODS},
}


def available(names: list[str]) -> dict[str, Sampler]:
    """Those of `names` that can run here, with a message for each of the rest."""
    found = {name: SAMPLERS[name] for name in names if name == "vadfast" or mice.installed()}
    for name in names:
        if name not in found:
            print(f"{name} is skipped: it needs Rscript, with the packages mice and rpart", file=sys.stderr)
    return found
