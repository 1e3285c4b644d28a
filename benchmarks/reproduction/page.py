"""The part behind the page, and its tables and figures."""

import math

from vadfast.experiments import published
from vadfast.experiments.output import number, table

from ..harness.results import Record
from ..harness.running import Part
from .experiments import paper

PARTS = {"paper": Part(paper, ("mnist variance", "synthetic landmarks transfer optimizers modalities"))}
_RATIOS, _MODELS = (0.1, 0.5, 0.9), ("VAD", "VAE", "default")
_DATA = {
    "synthetic-2": "synthetic, K = 2",
    "synthetic-4": "synthetic, K = 4",
    "synthetic-6": "synthetic, K = 6",
    "muct68": "muct68",
    "mosi": "mosi",
    "mfeat": "mfeat",
    "mnist": "MNIST",
}

Runs = list[Record]


def figures(cases: Record) -> dict[str, str]:
    runs = {name: own for case in cases["paper"].values() for name, own in case.items()}
    compared = runs["synthetic"] + runs["landmarks"] + runs["modalities"] + runs["mnist"]
    return {
        "paper_errors_table": _errors(compared),
        "paper_wins_table": _wins(compared),
        "paper_transfer_table": _transfer(runs["transfer"], runs["optimizers"]),
        "paper_variance_table": _variance(runs["variance"]),
    }


def _by_ratio(runs: Runs, field: str, **match: object) -> dict[float, float]:
    """A model that diverged has an infinite error."""
    own = (run for run in runs if match.items() <= run.items())
    return {max(run["train_ratio"], run["test_ratio"]): run.get(field, math.inf) for run in own}


def _cells(errors: dict[float, float], ratios: tuple[float, ...] = _RATIOS) -> list[str]:
    return [number(errors[ratio]) if ratio in errors else "" for ratio in ratios]


def _errors(runs: Runs) -> str:
    rows = []
    for data, label in _DATA.items():
        for model in _MODELS:
            missing, full, means = (
                _by_ratio(runs, field, data=data, model=model) for field in ("missing", "full", "threshold")
            )
            first = (label, number(means[0.5])) if model == _MODELS[0] else ("", "")
            rows.append([first[0], model, *_cells(missing), *_cells(full, (0.0,)), first[1]])
    for model in _MODELS[:2]:
        theirs = dict(
            zip(published.RATIOS, published.TABLES[8, "mnist"][model, "missing"].split(), strict=True)
        )
        rows.append(["", f"*the paper's {model}*", *(f"*{theirs[ratio]}*" for ratio in _RATIOS), "", ""])
    return table(["Data", "Model", *map(str, _RATIOS), "No gaps", "Column means"], rows)


def _wins(runs: Runs) -> str:
    def wins(data: str, field: str) -> str:
        vad, vae = (_by_ratio(runs, field, data=data, model=model) for model in _MODELS[:2])
        ratios = [ratio for ratio in vad if ratio]
        won = [str(ratio) for ratio in ratios if vad[ratio] < vae[ratio]]
        return "all" if len(won) == len(ratios) else ", ".join(won) or "none"

    fields = ("full", "missing", "partial")
    rows = ([label, *(wins(data, field) for field in fields)] for data, label in _DATA.items())
    return table(["Data", *map(str.capitalize, fields)], rows)


def _transfer(transfer: Runs, optimizers: Runs) -> str:
    experiments = {
        "K = 2, trained whole": (transfer, _MODELS[:2], {"data": "synthetic-2", "train_ratio": 0}),
        "muct68, trained whole": (transfer, _MODELS[:2], {"data": "muct68", "train_ratio": 0}),
        "K = 2, tested whole": (transfer, _MODELS[:2], {"data": "synthetic-2", "test_ratio": 0}),
        "K = 2": (optimizers, ("VAD", "VAD with SGD"), {}),
    }
    rows = (
        [label * (model == "VAD"), model, *_cells(_by_ratio(runs, "full", model=model, **match))]
        for label, (runs, models, match) in experiments.items()
        for model in models
    )
    return table(["Experiment", "Model", *map(str, _RATIOS)], rows)


def _variance(runs: Runs) -> str:
    rows: dict[str, list[str]] = {}
    for run in runs:
        rows.setdefault(run["std"], []).extend(
            number(run.get(each, math.nan)) for each in ("missing", "distance")
        )
    header = ["Standard deviation", "VAD: Missing MSE", "Distance", "VAE: Missing MSE", "Distance"]
    return table(header, ([std, *cells] for std, cells in rows.items()))
