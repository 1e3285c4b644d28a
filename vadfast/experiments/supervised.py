"""Compares every way to predict from rows with gaps, on four toy tables and, if given, four real ones."""

import time
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline

from .. import masks
from ..fitting import fit
from ..interface import Model
from ..predictors import VADClassifier
from ..supervised.recipe import BASELINES, GENERATORS, TRAININGS
from .datasets import read
from .job import Job, Record, digest
from .output import table, write_figure, write_tables
from .toys import TOYS, toy

TABLES = ("letter", "magic", "dry_bean", "spambase")
METHODS = (
    *(f"{generator} {training}" for generator in GENERATORS for training in TRAININGS),
    *BASELINES,
    "mean + indicator",
    "boosting",
)
_HIDDEN_SHARE, _TEST_SHARE = 0.5, 0.2
_PLOTTED_RANGE = (0.002, 0.998)  # These quantiles of each feature bound a panel.
_STRIP = 0.16  # The strip for rows that lack x2 is this share of the range of x2.

Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # X, y, test X, test y
Results = dict[str, dict[str, Record]]  # The keys are the table and then the method.


def run(job: Job) -> None:
    rows, test_rows = (150, 50) if job.quick else (4000, 5000)
    toys = {name: (*toy(name, rows, 2 * job.seed), *toy(name, test_rows, 2 * job.seed + 1)) for name in TOYS}
    tables = {} if job.quick or job.data is None else {name: _real(job, name) for name in TABLES}
    results = {name: _compare(job, name, split) for name, split in (toys | tables).items()}

    records = [
        {"table": name, "method": method} | {k: v for k, v in result.items() if k != "surface"}
        for name in results
        for method, result in results[name].items()
    ]
    paragraphs = [
        "# Prediction from rows with gaps",
        "Each cell has the test log-loss, the accuracy, and the CPU seconds to fit (with the generator), "
        f"on {torch.get_num_threads()} thread(s). The lowest loss is bold.",
        f"Toy tables: {rows:,} rows to train and {test_rows:,} to test, with x2 missing half the time.",
        _table(TOYS, results),
    ]
    if tables:
        about = f"{_HIDDEN_SHARE:.0%} of the cells hidden and {_TEST_SHARE:.0%} of the rows kept to test"
        paragraphs += [f"Real tables, de-duplicated and shuffled: {about}.", _table(TABLES, results)]
    write_tables(job, "supervised", records, paragraphs)
    write_figure(job, "supervised", _figure(toys, results))


def _real(job: Job, name: str) -> Split:
    """A real table without its repeated rows, shuffled, with cells hidden at random."""
    arrays = read(job, name, ("y",), np.float64)
    X, y = arrays["X"], arrays.get("y")
    if y is None or y.shape != X.shape[:1]:
        raise ValueError(f"{name}.npz must hold y, one label for each row of X")
    random = np.random.default_rng(job.seed)
    order = random.permutation(np.unique(X, axis=0, return_index=True)[1])
    X, y = np.where(masks.at_random(X[order], _HIDDEN_SHARE, seed=random), X[order], np.nan), y[order]
    cut = round(len(X) * (1 - _TEST_SHARE))
    return X[:cut], y[:cut], X[cut:], y[cut:]


def _compare(job: Job, name: str, split: Split) -> dict[str, Record]:
    """Each method's scores on one table and, for a toy table, the probabilities that the figure shows."""
    X, y, test_X, test_y = split

    @cache
    def fit_generator(kind: str) -> tuple[Model, float]:
        """A generator is fitted once, but its CPU seconds count for every method that uses it."""
        sizes: Record = {"epochs": 3, "hidden": (8,), "effort": "fast", "members": 1} if job.quick else {}
        start = time.process_time()
        model = fit(X, seed=job.seed, device=job.device, inference=GENERATORS[kind], **sizes)
        return model, time.process_time() - start

    def measure(method: str) -> Record:
        kind = method.split()[0]
        generator, generator_seconds = fit_generator(kind) if kind in GENERATORS else (None, 0.0)
        start = time.process_time()
        estimator = _estimator(job, method, generator).fit(X, y)
        fitted = time.process_time()
        probabilities = estimator.predict_proba(test_X)
        predicted = time.process_time()
        record = {
            "log_loss": log_loss(test_y, probabilities, labels=estimator.classes_),
            "accuracy": float(np.mean(estimator.classes_[probabilities.argmax(1)] == test_y)),
            "fit_seconds": generator_seconds + fitted - start,
            "predict_seconds": predicted - fitted,
        }
        if name in TOYS:
            record["surface"] = estimator.predict_proba(_grid(X, job.quick)).round(3).tolist()
        return record

    key = {"experiment": "supervised", "device": job.device, "data": digest(*(a.tobytes() for a in split))}
    return {m: job.cached(f"{name}: {m}", key | {"method": m}, partial(measure, m)) for m in METHODS}


def _estimator(job: Job, method: str, generator: Model | None) -> Any:
    if method == "boosting":
        most = 5 if job.quick else 10_000
        return HistGradientBoostingClassifier(early_stopping=True, max_iter=most, random_state=job.seed)
    sizes: Record = {"epochs": 3, "hidden": (8,), "prediction_samples": 16} if job.quick else {}
    network = partial(VADClassifier, random_state=job.seed, device=job.device, **sizes)
    if generator is not None:
        use_gaps = "auto" if method == "vad separate" else False  # all but the default are as published
        return network(generator=generator, training=method.split()[1], use_gaps=use_gaps)
    if method in BASELINES:
        return network(generator=method)
    return make_pipeline(SimpleImputer(add_indicator=True), network(generator="zero"))


def _table(names: tuple[str, ...], results: Results) -> str:
    def cell(name: str, method: str) -> str:
        own, best = results[name][method], min(each["log_loss"] for each in results[name].values())
        loss = f"**{best:.3f}**" if own["log_loss"] == best else f"{own['log_loss']:.3f}"
        return f"{loss}, {own['accuracy']:.3f}, {own['fit_seconds']:.1f} s"

    return table(["", *names], ([method, *(cell(name, method) for name in names)] for method in METHODS))


def _grid(X: np.ndarray, coarse: bool) -> np.ndarray:
    """The [(side + 1) * side, 2] points to plot: a line of x1 with x2 missing, and then one for each x2."""
    low, high = np.nanquantile(X, _PLOTTED_RANGE, axis=0)
    x1, x2 = np.linspace(low, high, 8 if coarse else 48).T
    return np.stack(np.meshgrid(x1, [np.nan, *x2]), axis=-1).reshape(-1, 2)


def _figure(toys: dict[str, Split], results: Results) -> Figure:
    """A row for each table and a column for each method. The classes' colours mix by their probabilities."""
    colours = colormaps["tab10"](range(4))[:, :3]
    style: Record = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    figure = Figure((1.15 * (len(METHODS) + 1), 1.45 * len(toys) + 0.7), layout="constrained")
    for panels, name in zip(figure.subplots(len(toys), len(METHODS) + 1, squeeze=False), toys, strict=True):
        X, y, _, _ = toys[name]
        (left, low), (right, high) = np.nanquantile(X, _PLOTTED_RANGE, axis=0)
        bottom, top = low - (_STRIP + 0.04) * (high - low), low - 0.04 * (high - low)
        # The first 600 rows are plotted, and those that lack x2 are spread over the strip's height.
        x1, x2 = X[:600].T
        x2 = np.where(np.isnan(x2), np.linspace(bottom, top, 600)[: len(x2)], x2)
        panels[0].scatter(x1, x2, s=1.5, c=colours[y[:600]], linewidths=0)
        panels[0].set_ylabel(name)
        for panel, result in zip(panels[1:], results[name].values(), strict=True):
            surface = np.array(result["surface"])  # [points, classes]
            image = (
                (surface @ colours[: surface.shape[1]]).clip(0, 1).reshape(-1, int(len(surface) ** 0.5), 3)
            )
            panel.imshow(image[1:], extent=(left, right, low, high), **style)
            panel.imshow(image[:1], extent=(left, right, bottom, top), **style)
            panel.set_xlabel(f"{result['log_loss']:.3f}", fontsize=8, labelpad=1)
        for panel, title in zip(panels, ("data", *METHODS), strict=True):
            panel.set(xlim=(left, right), ylim=(bottom, high), xticks=[], yticks=[])
            panel.set_title(title if name == TOYS[0] else "", fontsize=9)
    figure.supxlabel(
        "Predicted classes over x1 (across) and x2 (up). In the strip, x2 is missing. "
        "Below it is the test log-loss.",
        fontsize=9,
    )
    return figure
