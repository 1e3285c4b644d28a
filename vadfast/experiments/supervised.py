"""Every way to predict from rows with gaps, on four toy tables and, given the data, on four real ones."""

from functools import partial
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
from .datasets import labelled
from .job import Job, Record, digest
from .output import table, write_csv, write_figure, write_text
from .toys import TOYS, toy
from .trials import Stopwatch

TABLES = ("letter", "magic", "dry_bean", "spambase")
METHODS = (
    *(f"{generator} {training}" for generator in GENERATORS for training in TRAININGS),
    *BASELINES,
    "mean + indicator",
    "boosting",
)
_HIDDEN_SHARE, _TEST_SHARE = 0.5, 0.2
_STRIP = 0.16  # of a panel's height

Split = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # X and y to train on, then to test on


def run(job: Job) -> None:
    rows, test_rows = (150, 50) if job.quick else (4000, 5000)
    toys = {name: (*toy(name, rows, 2 * job.seed), *toy(name, test_rows, 2 * job.seed + 1)) for name in TOYS}
    tables = {} if job.quick or job.data is None else {name: _real(job, name) for name in TABLES}
    records = [record for name, split in (toys | tables).items() for record in _compare(job, name, split)]

    write_csv(job, "supervised", [{k: v for k, v in each.items() if k != "surface"} for each in records])
    write_figure(job, "supervised", _figure(toys, records))
    paragraphs = [
        "# Prediction from rows with gaps",
        "Each cell has the test log-loss, the accuracy, and the CPU seconds to fit (with the generator), "
        f"on {torch.get_num_threads()} thread(s). The lowest loss is bold.",
        f"Toy tables: {rows:,} rows to train and {test_rows:,} to test, with x2 missing half the time.",
        _table(list(toys), records),
    ]
    if tables:
        about = f"{_HIDDEN_SHARE:.0%} of the cells hidden and {_TEST_SHARE:.0%} of the rows kept to test"
        paragraphs += [f"Real tables, de-duplicated and shuffled: {about}.", _table(list(tables), records)]
    write_text(job, "supervised", *paragraphs)


def _real(job: Job, name: str) -> Split:
    X, y = labelled(job, name)
    random = np.random.default_rng(job.seed)
    order = random.permutation(np.unique(X, axis=0, return_index=True)[1])
    X, y = np.where(masks.at_random(X[order], _HIDDEN_SHARE, seed=random), X[order], np.nan), y[order]
    cut = round(len(X) * (1 - _TEST_SHARE))
    return X[:cut], y[:cut], X[cut:], y[cut:]


def _compare(job: Job, name: str, split: Split) -> list[Record]:
    X, y, test_X, test_y = split
    generators: dict[str, tuple[Model, float]] = {}  # each is fitted once, and its time counted for all

    def measure(method: str) -> Record:
        kind = method.split()[0]
        if kind in GENERATORS and kind not in generators:
            sizes: Record = {"epochs": 3, "hidden": (8,), "effort": "fast", "members": 1} if job.quick else {}
            watch = Stopwatch()
            model = fit(X, seed=job.seed, device=job.device, inference=GENERATORS[kind], **sizes)
            generators[kind] = model, watch.cpu_seconds()
        generator, shared = generators.get(kind, (None, 0.0))
        estimator, watch = _estimator(job, method, generator), Stopwatch()
        estimator.fit(X, y)
        seconds = watch.cpu_seconds()
        chances = estimator.predict_proba(test_X)
        predicting = watch.cpu_seconds() - seconds
        record = {
            "log_loss": log_loss(test_y, chances, labels=estimator.classes_),
            "accuracy": float(np.mean(estimator.classes_[chances.argmax(1)] == test_y)),
            "fit_seconds": shared + seconds,
            "predict_seconds": predicting,
        }
        if name in TOYS:
            record["surface"] = estimator.predict_proba(_grid(X, job.quick)).round(3).tolist()
        return record

    key = {
        "experiment": "supervised",
        "device": job.device,
        "data": digest(b"".join(part.tobytes() for part in split)),
    }
    return [
        {"table": name, "method": method}
        | job.once(f"{name}: {method}", key | {"method": method}, partial(measure, method))
        for method in METHODS
    ]


def _estimator(job: Job, method: str, generator: Model | None) -> Any:
    if method == "boosting":
        most = 5 if job.quick else 10_000
        return HistGradientBoostingClassifier(early_stopping=True, max_iter=most, random_state=job.seed)
    sizes: Record = {"epochs": 3, "hidden": (8,), "prediction_samples": 16} if job.quick else {}
    network = partial(VADClassifier, random_state=job.seed, device=job.device, **sizes)
    if generator is not None:
        return network(generator=generator, training=method.split()[1])
    if method in BASELINES:
        return network(generator=method)
    return make_pipeline(SimpleImputer(add_indicator=True), network(generator="zero"))


def _table(names: list[str], records: list[Record]) -> str:
    best = {name: min(each["log_loss"] for each in records if each["table"] == name) for name in names}
    cells = {}
    for each in records:
        bold = "**" * (each["log_loss"] == best.get(each["table"]))
        cells[each["method"], each["table"]] = (
            f"{bold}{each['log_loss']:.3f}{bold}, {each['accuracy']:.3f}, {each['fit_seconds']:.1f} s"
        )
    return table(["", *names], ([method, *(cells[method, name] for name in names)] for method in METHODS))


def _box(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.nanquantile(X, 0.002, axis=0), np.nanquantile(X, 0.998, axis=0)


def _grid(X: np.ndarray, coarse: bool) -> np.ndarray:
    """[(side + 1) * side, 2]: a line of x1 with x2 missing, then one for each x2."""
    x1, x2 = np.linspace(*_box(X), 8 if coarse else 48).T
    return np.stack(np.meshgrid(x1, [np.nan, *x2]), axis=-1).reshape(-1, 2)


def _figure(toys: dict[str, Split], records: list[Record]) -> Figure:
    """A column for each method. A colour mixes the classes' own by their probabilities."""
    colours = colormaps["tab10"](range(4))[:, :3]
    figure = Figure((1.15 * (len(METHODS) + 1), 1.45 * len(toys) + 0.7), layout="constrained")
    for panels, (name, (X, y, _, _)) in zip(
        figure.subplots(len(toys), len(METHODS) + 1, squeeze=False), toys.items(), strict=True
    ):
        (left, low), (right, high) = _box(X)
        bottom, top = low - (_STRIP + 0.04) * (high - low), low - 0.04 * (high - low)
        shown = np.where(np.isnan(X[:, 1]), np.linspace(bottom, top, 600)[np.arange(len(X)) % 600], X[:, 1])
        panels[0].scatter(X[:600, 0], shown[:600], s=1.5, c=colours[y[:600]], linewidths=0)
        panels[0].set_ylabel(name)
        for panel, record in zip(
            panels[1:], (each for each in records if each["table"] == name), strict=True
        ):
            chances = np.array(record["surface"])
            image = (
                (chances @ colours[: chances.shape[1]]).clip(0, 1).reshape(-1, int(len(chances) ** 0.5), 3)
            )
            style: Record = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
            panel.imshow(image[1:], extent=(left, right, low, high), **style)
            panel.imshow(image[:1], extent=(left, right, bottom, top), **style)
            panel.set_xlabel(f"{record['log_loss']:.3f}", fontsize=8, labelpad=1)
        for panel, title in zip(panels, ("data", *METHODS), strict=True):
            panel.set(xlim=(left, right), ylim=(bottom, high), xticks=[], yticks=[])
            panel.set_title(title if name == TOYS[0] else "", fontsize=9)
    figure.supxlabel(
        "Predicted classes over x1 (across) and x2 (up). In the strip, x2 is missing. "
        "Below it is the test log-loss.",
        fontsize=9,
    )
    return figure
