"""What each heuristic of the default buys: the change in each figure when it alone is turned off."""

import argparse
import copy
import json
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch

import vadfast
from vadfast.training.loop import train

from . import mixed, tables, validity
from .heuristics import HEURISTICS, IN_TRAINING, without
from .shapes import SHAPES, make_table

Figures = dict[str, float]
_DRAWS, _DRAWN_ROWS = 19, 250  # the range of 19 draws holds the truth 90% of the time
_POINTS = ("coverage off", "slope off")  # their changes are in points, and the others' in percent


class SharedTraining:
    """Takes the place of `train`, and gives a copy of the earlier run for a table that it has met."""

    def __init__(self) -> None:
        self._runs, self.seconds_saved = {}, 0.0

    def __call__(self, origin, ops, *others):
        key, start = (origin.training.x.numpy().tobytes(), origin.settings.seed), time.process_time()
        if key in self._runs:
            self.seconds_saved += self._runs[key][1]
        else:
            self._runs[key] = train(origin, ops, *others), time.process_time() - start
        return copy.deepcopy(self._runs[key][0], {id(ops): ops})


def table_figures(truth: pd.DataFrame) -> Figures:
    """With 30% of the cells hidden. A category's error is the root of its error rate."""
    shown = mixed.hide(truth, 0.3, seed=1)
    model = vadfast.fit(shown, progress=False)
    hidden, numbers = shown.isna() & truth.notna(), truth.select_dtypes("number").columns
    std = truth[numbers].std()

    def error(filled: pd.DataFrame) -> float:
        squares = (filled != truth[: len(filled)]).astype(float)
        squares[numbers] = ((filled[numbers] - truth[numbers][: len(filled)]) / std) ** 2
        return float(np.sqrt(squares.where(hidden).mean()).mean())

    head = shown[:_DRAWN_ROWS]
    figures = {"error": error(model.impute(shown)), "latent error": error(model.reconstruct(head))}
    cells = hidden[numbers][:_DRAWN_ROWS].to_numpy()
    true, *drawn = (
        (each[numbers] / std).to_numpy(float)[cells]
        for each in (truth[:_DRAWN_ROWS], *model.draw(head, n=_DRAWS))
    )
    return figures | draw_figures(np.array(drawn), true)


def draw_figures(drawn: np.ndarray, true: np.ndarray) -> Figures:
    """Of [draws, cells]. A truth that ties with some draws takes each of the ranks that it could have."""
    below, ranks = (drawn < true).sum(0), (drawn == true).sum(0) + 1
    outside = ((below == 0).astype(float) + (below + ranks == len(drawn) + 1)) / ranks
    spread = np.abs(drawn[:, None] - drawn).sum((0, 1)) / (len(drawn) * (len(drawn) - 1))
    crps = np.abs(drawn - true).mean(0) - spread / 2
    return {"CRPS": crps.mean(), "coverage off": 100 * abs(outside.mean() - 2 / (len(drawn) + 1))}


def study_figures(name: str, share: float) -> Figures:
    if name == "interactions":
        return {"bias": validity.interactions(validity.simulate_interactions(), max(round(10 * share), 1))}
    study, repetitions = validity.STUDIES[name]
    people = {"people": validity.simulate_people()} if name == "survey_trial" else {}
    result = validity.run(study, max(round(share * repetitions), 1), **people)
    return {"slope off": 100 * abs(result.ratio - 1), "width": result.width}


def hard_tables(seed: int = 0) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    angle, normal = random.uniform(0, 2 * np.pi, 1500), random.standard_normal
    original = normal((1000, 4)) @ normal((4, 4))
    return {
        "circle": np.column_stack([np.cos(angle), np.sin(angle)]) + 0.03 * normal((1500, 2)),
        "low-noise": normal((120, 30)) @ normal((30, 150)) / 30**0.5 + 0.05 * normal((120, 150)),
        "pure-noise": normal((200, 20)),
        "copied-column": np.column_stack([original, original[:, 0]]),
    }


def cases(group: str, folder: Path | None, share: float) -> dict[str, Callable[[], Figures]]:
    if group == "validity":
        return {name: partial(study_figures, name, share) for name in (*validity.STUDIES, "interactions")}
    if group in hard_tables():
        found = {f"{group} {seed}": hard_tables(seed)[group] for seed in range(4)}
    elif group == "large":
        found = {group: make_table(SHAPES["narrow"], "cpu", 100_000, missing=0).double().numpy()}
    elif folder is None:
        raise FileNotFoundError(f"the group {group} needs --data")
    elif group == "mixed":
        found = {"adult": mixed.load(folder / "adult.csv", 2000)}
        found["nhanes"] = validity.load_people(folder / "nhanes.csv")[:2000].reset_index(drop=True)
    else:
        found = {
            path.stem: tables.load(path, tables.usual_rows(path)) for path in tables.find(folder, [group])
        }
    return {name: partial(table_figures, pd.DataFrame(table)) for name, table in found.items()}


def measure(case: Callable[[], Figures], name: str, shared: SharedTraining) -> Figures:
    start, saved = time.process_time(), shared.seconds_saved
    with without(name), mock.patch("vadfast.fitting.train", train if name in IN_TRAINING else shared):
        figures = case()
    return figures | {"time": time.process_time() - start + shared.seconds_saved - saved}


def changes(records: list[dict]) -> pd.DataFrame:
    """By group and heuristic, the mean change of each figure. Above 0, the heuristic helps."""
    found = pd.DataFrame(records).set_index(["group", "case", "off"])
    ratios = found.columns.difference(_POINTS)
    found[ratios] = 100 * np.log(found[ratios])
    change = found.drop("none", level="off") - found.xs("none", level="off")
    means = change.groupby(["group", "off"], sort=False).mean()
    means[ratios] = 100 * np.expm1(means[ratios] / 100)
    return means


def main() -> None:
    groups = [*tables.SETS, "mixed", "validity", *hard_tables(), "large"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", default=groups, help=f"of {', '.join(groups)}, or a table's name"
    )
    parser.add_argument("--data", type=Path, help="the folder of the real tables")
    parser.add_argument("--off", nargs="+", choices=HEURISTICS, default=list(HEURISTICS), metavar="NAME")
    parser.add_argument("--share", type=float, default=0.2, help="of each validity study's repetitions")
    parser.add_argument(
        "--results", type=Path, default=Path("ablation.jsonl"), help="a rerun resumes from it"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    options.results.touch()

    def recorded() -> list[dict]:
        return [json.loads(line) for line in options.results.read_text().splitlines()]

    for group in options.groups:
        for label, case in cases(group, options.data, options.share).items():
            done, shared = {each["off"] for each in recorded() if each["case"] == label}, SharedTraining()
            for name in (name for name in ("none", *options.off) if name not in done):
                record = {"group": group, "case": label, "off": name} | measure(case, name, shared)
                with options.results.open("a") as file:
                    print(json.dumps(record), file=file)
    for group, table in changes(recorded()).groupby("group", sort=False):
        print(f"\n{group}\n{table.droplevel('group').dropna(axis=1, how='all').round(1).to_string()}")


if __name__ == "__main__":
    main()
