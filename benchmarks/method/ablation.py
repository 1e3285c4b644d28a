"""What each heuristic of the default buys: the change in each figure when it alone is turned off."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import vadfast
from vadfast.experiments.synthetic import multimodal
from vadfast.training.loop import train

from ..data import mixed, tables
from ..harness.clock import on_cpu_clock
from ..harness.results import Record
from .heuristics import HEURISTICS, IN_TRAINING, without

Figures = dict[str, float]
GROUPS = {
    "narrow": ("airfoil", "concrete", "letter", "magic"),
    "wide": ("card", "loanapp"),
    "mixed": ("adult",),
}
SIMULATED = ("circle", "low-noise", "pure-noise")
_ROWS = 2000
_DRAWS, _DRAWN_ROWS = 19, 250


class SharedTraining:
    """Takes the place of `train`, and gives a copy of the earlier run for a table that it has met."""

    def __init__(self) -> None:
        self.runs = {}

    def __call__(self, origin, ops, *others):
        key = origin.training.x.numpy().tobytes(), origin.settings.seed
        if key not in self.runs:
            self.runs[key] = train(origin, ops, *others)
        return copy.deepcopy(self.runs[key], {id(ops): ops})


def table_figures(truth: pd.DataFrame) -> Figures:
    """With 30% of the cells hidden. A category's error is the root of its error rate."""
    shown = mixed.hide(truth, 0.3, seed=1)
    model = vadfast.fit(shown, progress=False)
    filled, filling = on_cpu_clock(model.impute, shown)
    hidden, numbers = shown.isna() & truth.notna(), truth.select_dtypes("number").columns
    std = truth[numbers].std()

    def error(filled: pd.DataFrame) -> float:
        squares = (filled != truth[: len(filled)]).astype(float)
        squares[numbers] = ((filled[numbers] - truth[numbers][: len(filled)]) / std) ** 2
        return float(np.sqrt(squares.where(hidden).mean()).mean())

    head = shown[:_DRAWN_ROWS]
    figures = {"error": error(filled), "time": filling}
    cells = hidden[numbers][:_DRAWN_ROWS].to_numpy()
    true, *drawn = (
        (each[numbers] / std).to_numpy(float)[cells]
        for each in (truth[:_DRAWN_ROWS], *model.draw(head, n=_DRAWS))
    )
    return figures | {"CRPS": crps(np.array(drawn), true)}


def crps(drawn: np.ndarray, true: np.ndarray) -> float:
    """The mean continuous ranked probability score of [draws, cells], without bias for few draws."""
    spread = np.abs(drawn[:, None] - drawn).sum((0, 1)) / (len(drawn) * (len(drawn) - 1))
    return float((np.abs(drawn - true).mean(0) - spread / 2).mean())


def simulated_tables() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    angle, normal = random.uniform(0, 2 * np.pi, 1500), random.standard_normal
    return {
        "circle": np.column_stack([np.cos(angle), np.sin(angle)]) + 0.03 * normal((1500, 2)),
        "low-noise": normal((120, 30)) @ normal((30, 150)) / 30**0.5 + 0.05 * normal((120, 150)),
        "pure-noise": normal((200, 20)),
    }


def measure(case: Callable[[], Figures], name: str, shared: SharedTraining) -> Figures:
    with without(name), mock.patch("vadfast.fitting.train", train if name in IN_TRAINING else shared):
        return case()


def _load(name: str, data: Path) -> pd.DataFrame:
    if name == "large":
        return pd.DataFrame(multimodal(100_000, 32, 2, seed=0).astype(float))
    if name in GROUPS["mixed"]:
        return mixed.load(data / f"{name}.csv", _ROWS)
    return pd.DataFrame(simulated_tables()[name] if name in SIMULATED else tables.load(data, name, _ROWS))


def ablation(name: str, data: Path) -> Record:
    """Amortised inference acts only on the large table, which is too slow for the others."""
    case, shared = partial(table_figures, _load(name, data)), SharedTraining()
    names = [each for each in HEURISTICS if (each == "amortisation") == (name == "large")]
    return {each: measure(case, each, shared) for each in ("none", *names)}
