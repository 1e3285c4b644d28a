"""Prediction where a gap says something about the label, beside ignoring the gaps and beside boosting."""

import argparse
import time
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

TEST_ROWS = 3000
Data = tuple[pd.DataFrame, np.ndarray]


def simulate(effect: str, rows: int, seed: int, columns: int = 8, number: bool = False) -> Data:
    """Correlated normal columns and a category, each a fifth missing. `effect` says what the gaps mean."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, 3)) @ random.standard_normal((3, columns))
    x += random.standard_normal(x.shape)
    x /= x.std(0)
    level = np.digitize(x[:, 3] + random.standard_normal(rows), [-1, 0, 1])
    chance = np.full((rows, columns + 1), 0.2)
    if effect == "rare":
        chance[:, 0] = 0.02
    elif effect == "self-masking":
        chance[:, :columns] = expit(3 * x - 2.5)
    gaps = random.random(chance.shape) < chance
    signal = x[:, 0] - x[:, 1] + 0.5 * x[:, 2] * x[:, 3] + 0.5 * (level == 1) - 0.5
    signal += {
        "none": 0,
        "self-masking": 0,
        "one": 2 * gaps[:, 0],
        "rare": 4 * gaps[:, 0],
        "category": 2 * gaps[:, -1],
        "interaction": 2.5 * gaps[:, 0] * x[:, 4],
        "pair": 2.0 * (gaps[:, 0] ^ gaps[:, 1]) - 0.6,
        "count": 1.2 * (gaps.sum(1) - gaps.sum(1).mean()) / gaps.sum(1).std(),
    }[effect]
    frame = pd.DataFrame(x).add_prefix("x").assign(level=pd.Categorical(np.array(list("abcd"))[level]))
    y = signal + 0.5 * random.standard_normal(rows) if number else random.random(rows) < expit(signal)
    return frame.mask(gaps), y


def credit(path: Path, rows: int, seed: int) -> Data:
    frame = pd.read_csv(path).sample(frac=1, random_state=seed)[:rows]
    y = (frame.pop("Status") == "bad").to_numpy()
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category")), y


# Each has its training rows, and a function of all the rows and the seed.
TABLES: dict[str, tuple[int, Callable[[int, int], Data]]] = {
    **{
        effect: (2000, partial(simulate, effect))
        for effect in ("none", "one", "category", "interaction", "pair", "rare", "self-masking")
    },
    "count": (2000, partial(simulate, "count", columns=30)),
    "wide": (2000, partial(simulate, "one", columns=50)),
    "short": (300, partial(simulate, "one")),
    "long": (20_000, partial(simulate, "one")),
    "number-none": (2000, partial(simulate, "none", number=True)),
    "number-one": (2000, partial(simulate, "one", number=True)),
}


def compare(X: pd.DataFrame, y: np.ndarray, rows: int, seed: int) -> dict[str, float]:
    """The test log-loss or RMSE of each method, and what the default flagged and took."""
    classes = y.dtype == bool
    ours = vadfast.VADClassifier if classes else vadfast.VADRegressor
    boosting = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    start = time.process_time()
    generator = vadfast.fit(X[:rows], seed=seed, progress=False)
    shared = time.process_time() - start
    options = {"generator": generator, "random_state": seed, "progress": False, "prediction_samples": 128}
    methods: dict[str, Any] = {
        "default": ours(**options),
        "ignoring": ours(**options, use_gaps=False),
        "boosting": boosting(random_state=seed),
        "stopped boosting": boosting(random_state=seed, early_stopping=True, max_iter=10_000),
    }
    found, seconds = {}, {}
    for name, method in methods.items():
        start = time.process_time()
        method.fit(X[:rows], y[:rows])
        seconds[name] = shared + time.process_time() - start
        predicted = method.predict_proba(X[rows:])[:, 1] if classes else method.predict(X[rows:])
        found[name] = (log_loss if classes else root_mean_squared_error)(y[rows:], predicted)
        if "Income" in X:
            unstated = X["Income"][rows:].isna().to_numpy()
            found |= {f"{name}'s risk": predicted[unstated].mean(), "true risk": y[rows:][unstated].mean()}
    flags = len(methods["default"].informative_gaps_)
    return found | {"flags": flags, "time ratio": seconds["default"] / seconds["ignoring"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="*", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--credit", type=Path, help="credit_data of the R package modeldata, as CSV")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    options = parser.parse_args()
    tables = {name: TABLES[name] for name in options.tables}
    if options.credit:
        tables["credit"] = 3340, partial(credit, options.credit)
    for name, (rows, make) in tables.items():
        runs = pd.DataFrame([compare(*make(rows + TEST_ROWS, seed), rows, seed) for seed in options.seeds])
        wins = (runs["default"] <= runs[["boosting", "stopped boosting"]].min(axis=1)).sum()
        means = ", ".join(f"{key} {value:.3f}" for key, value in runs.mean().items())
        print(f"{name}: {means}; beats both boostings on {wins} of {len(runs)} seeds", flush=True)


if __name__ == "__main__":
    main()
