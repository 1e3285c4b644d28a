"""Prediction where a gap says something about the label, beside ignoring the gaps and beside boosting."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, root_mean_squared_error

import vadfast

from ..harness.results import Record

_COLUMNS, _TEST_ROWS, _SEEDS = 8, 3000, 2
Data = tuple[pd.DataFrame, np.ndarray]


def simulate(effect: str, rows: int, seed: int, number: bool = False) -> Data:
    """Correlated normal columns and a category, each a fifth missing. `effect` says what the gaps mean."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, 3)) @ random.standard_normal((3, _COLUMNS))
    x += random.standard_normal(x.shape)
    x /= x.std(0)
    level = np.digitize(x[:, 3] + random.standard_normal(rows), [-1, 0, 1])
    chance = np.full((rows, _COLUMNS + 1), 0.2)
    if effect == "self-masking":
        chance[:, :_COLUMNS] = expit(3 * x - 2.5)
    gaps = random.random(chance.shape) < chance
    signal = x[:, 0] - x[:, 1] + 0.5 * x[:, 2] * x[:, 3] + 0.5 * (level == 1) - 0.5
    signal += {
        "none": 0,
        "self-masking": 0,
        "one": 2 * gaps[:, 0],
        "category": 2 * gaps[:, -1],
        "interaction": 2.5 * gaps[:, 0] * x[:, 4],
        "pair": 2.0 * (gaps[:, 0] ^ gaps[:, 1]) - 0.6,
    }[effect]
    frame = pd.DataFrame(x).add_prefix("x").assign(level=pd.Categorical(np.array(list("abcd"))[level]))
    y = signal + 0.5 * random.standard_normal(rows) if number else random.random(rows) < expit(signal)
    return frame.mask(gaps), y


# Each has its training rows, and a function of all the rows and the seed.
TABLES: dict[str, tuple[int, Callable[[int, int], Data]]] = {
    **{
        effect: (2000, partial(simulate, effect))
        for effect in ("none", "one", "category", "interaction", "pair", "self-masking")
    },
    "short": (300, partial(simulate, "one")),
    "number": (2000, partial(simulate, "one", number=True)),
}


def compare(X: pd.DataFrame, y: np.ndarray, rows: int, seed: int) -> dict[str, float]:
    """The test log-loss or RMSE of each method."""
    classes = y.dtype == bool
    ours = vadfast.VADClassifier if classes else vadfast.VADRegressor
    boosting = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    generator = vadfast.fit(X[:rows], seed=seed, progress=False)
    options = {"generator": generator, "random_state": seed, "progress": False, "prediction_samples": 128}
    methods: dict[str, Any] = {
        "default": ours(**options),
        "ignoring": ours(**options, use_gaps=False),
        "boosting": boosting(random_state=seed),
        "stopped boosting": boosting(random_state=seed, early_stopping=True, max_iter=10_000),
    }
    found = {}
    for name, method in methods.items():
        method.fit(X[:rows], y[:rows])
        predicted = method.predict_proba(X[rows:])[:, 1] if classes else method.predict(X[rows:])
        found[name] = (log_loss if classes else root_mean_squared_error)(y[rows:], predicted)
    return found


def gaps(name: str, _: Path) -> Record:
    rows, make = TABLES[name]
    runs = [compare(*make(rows + _TEST_ROWS, seed), rows, seed) for seed in range(_SEEDS)]
    return pd.DataFrame(runs).mean().to_dict()
