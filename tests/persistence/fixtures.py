"""Makes the fixtures of today's format: `python -m tests.persistence.fixtures`.

Each model is stored as a file and as a pickle, with its error on rows that it has not seen. Later formats are
measured on the same rows, so the tables here must never change.
"""

import json
import pickle
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import vadfast
from tests.tables import correlated, hide
from vadfast.persistence import storage

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"hidden": (16,), "latent_dim": 2, "effort": "fast"}
RULES = {"derived": {"total": "a + b"}, "where": {"follow_up": "visit > 0"}, "bounds": {"b": (-9, 9)}}


def households(seed):
    """Three people share all but one column of their household."""
    random = np.random.default_rng(seed)
    shared = random.standard_normal((70, 5)).round(2).repeat(3, axis=0)
    table = pd.DataFrame(shared, columns=list("abcde"))
    table["own"] = table["a"] + 0.3 * random.standard_normal(len(table))
    table["side"] = np.where(table["b"] > 0, "north", "south")
    table["code"] = np.where(table["b"] > 0, 10, 70)
    return table


def numbers(seed):
    return pd.DataFrame(correlated(2000, 4, seed, noise=0.05), columns=list("abcd"))


def visits(seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"person": np.arange(40).repeat(4), "visit": np.tile(np.arange(4), 40)})
    level = random.standard_normal(40).repeat(4)
    table["a"] = level + 0.2 * table["visit"] + 0.3 * random.standard_normal(160)
    table["b"] = table["a"] + 0.5 * random.standard_normal(160)
    table["total"] = table["a"] + table["b"]
    table["follow_up"] = (level + 0.3 * random.standard_normal(160)).round(2)
    return table.assign(follow_up=table["follow_up"].where(table["visit"] > 0))


def voyages(seed):
    """Everything that format 5 added to a model's structure, for each ship and month."""
    random, (ship, month) = np.random.default_rng(seed), np.divmod(np.arange(360), 30)
    table = pd.DataFrame({"fleet": ship // 3, "person": ship, "visit": month})
    table["heading"] = (random.normal(0, 30, 12)[ship] + random.normal(0, 8, 360)).round() % 360
    table["log"] = random.gamma(3, 1, (12, 30)).cumsum(1).ravel()
    table["sea"] = 3 * np.sin(2 * np.pi * month / 12) + random.normal(0, 0.5, 360)
    table["waves"] = table["sea"] + random.exponential(1, 360)
    table["docked"] = np.where((random.random(360) < 0.08).cumsum() % 2, "yes", "no")
    table["fuel"] = 0.3 * table["sea"] ** 2 + random.normal(0, 0.5, 360)
    return table.assign(fuel=table["fuel"].mask(np.arange(360) % 40 == 0, -999))


def with_gaps(table, seed):
    hidden = np.isnan(hide(np.zeros(table.shape), seed=seed)) & ~table.columns.isin(
        ["fleet", "person", "visit"]
    )
    return table.mask(hidden)


def labelled(name, seed):
    """The gaps of column d say something of the label."""
    table = numbers(seed)[:400]
    X = with_gaps(table, seed)
    y = table["a"] + table["b"] + X["d"].isna()
    return X, np.where(y > 0.2, "high", "low") if name == "classifier" else y


TABLES = {"neighbours": households, "amortised": numbers, "structure": visits, "voyages": voyages}
PREDICTORS = {"classifier": vadfast.VADClassifier, "regressor": vadfast.VADRegressor}
NAMES = [*TABLES, *PREDICTORS]


def root_mean_square(misses):
    return float(np.sqrt(np.mean(np.asarray(misses, float) ** 2)))


def fill_error(model, truth):
    """The mean over columns of the error in stds, or of the share of classes that are wrong."""
    shown, errors = with_gaps(truth, seed=7), []
    filled = model.impute(shown)
    for name in truth.columns:
        if (hidden := shown[name].isna() & truth[name].notna()).any():
            found, real = filled[name][hidden].to_numpy(), truth[name][hidden].to_numpy()
            if truth[name].dtype.kind in "ifM":
                errors.append(root_mean_square((found - real) / truth[name].std()))
            else:
                errors.append(np.mean(found != real))
    return float(np.mean(errors))


def error(name, model):
    if name == "plain":  # formats 1 and 2
        return fill_error(model, numbers(seed=1))
    if name in TABLES:
        return fill_error(model, TABLES[name](seed=1))
    X, y = labelled(name, seed=1)
    misses = model.predict_proba(X)[:, 0] - (y == "high") if name == "classifier" else model.predict(X) - y
    return root_mean_square(misses)


def fitted(name):
    if name in PREDICTORS:
        options = {"hidden": (8,), "use_gaps": True, "prediction_samples": 256}
        return PREDICTORS[name](**options, generator_options=SMALL | {"members": 1}).fit(*labelled(name, 0))
    options = RULES | {"groups": "person", "time": "visit"} if name == "structure" else {}
    if name == "voyages":
        options = {"groups": ["fleet", "person"], "time": "visit", "analysis": "fuel ~ sea + I(sea ** 2)"}
    members = 2 if name == "neighbours" else 1
    return vadfast.fit(with_gaps(TABLES[name](seed=0), seed=0), **SMALL, **options, members=members)


def main():
    folder, errors = FIXTURES / f"v{storage.FORMAT_VERSION}", {}
    folder.mkdir(exist_ok=True)
    with (
        patch("vadfast.training.bank._MOST_CELLS", 5000),  # keeps the files small
        patch("vadfast.training.amortised._LEAST_ROWS", 2000),
        patch("vadfast.training.amortised._AS_GOOD", 1.1),
        warnings.catch_warnings(action="ignore"),
    ):
        for name in NAMES:
            model = fitted(name)
            model.save(folder / f"{name}.safetensors")
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(model, protocol=5))
            errors[name] = error(name, model)
    (folder / "errors.json").write_text(json.dumps(errors, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    main()
