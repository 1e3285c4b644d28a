"""How often `fit` finds a rule where there is none, and what rules and detection limits cost and give."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import vadfast

from ..harness.clock import on_cpu_clock
from ..harness.results import Record

_SHAPES = ("normal", "normal", "skewed", "count", "binary", "ordinal", "category", "curved", "heavy")


def without_rules(seed: int) -> pd.DataFrame:
    """Columns of many sorts that share two factors, strongly or weakly. Any row is possible."""
    random = np.random.default_rng(seed)
    rows, width = int(np.exp(random.uniform(np.log(50), np.log(5000)))), random.integers(3, 16)
    factors, columns = random.normal(size=(rows, 2)), {}
    factors[:, 0] += random.choice([0, 2]) * (random.random(rows) < 0.4)  # two clusters, in half the tables
    factors /= factors.std(0)
    for index in range(width):
        turn, loading = random.normal(0, 0.6), random.uniform(0.2, 0.95)
        z = loading * factors @ [np.cos(turn), np.sin(turn)] + (1 - loading**2) ** 0.5 * random.normal(
            size=rows
        )
        columns[f"c{index}"] = _shaped(random.choice(_SHAPES), z, random)
    table = pd.DataFrame(columns)
    chance = random.uniform(0.05, 0.4) / (1 + np.exp(-random.choice([0, 2]) * factors[:, :1]))
    return table.mask(random.random(table.shape) < chance)


def _shaped(shape: str, z: np.ndarray, random: np.random.Generator) -> Any:
    centre, scale = random.normal(0, 3), random.choice([1, 1, 1, 0.1, 10, 100])
    if shape == "count":
        return random.poisson(np.exp(random.uniform(0, 2.5) + 0.5 * z))
    if shape == "binary":
        return z > random.normal(0, 0.7)
    if shape == "ordinal":
        return np.array(list("abcde"))[np.digitize(z, np.sort(random.normal(0, 0.8, random.integers(2, 5))))]
    if shape == "category":
        logits = np.outer(z, random.normal(0, 1.5, 4)) + random.gumbel(size=(len(z), 4))
        return np.array(list("wxyz"))[logits.argmax(1)]
    curves = {
        "normal": centre + z,
        "skewed": np.exp(centre / 3 + random.uniform(0.3, 1) * z),
        "curved": centre + z**2 + random.normal(0, 0.5, len(z)),
        "heavy": centre + z / np.sqrt(random.chisquare(4, len(z)) / 4),
    }
    return (scale * curves[shape]).round(random.choice([2, 8]))


def false_rules(_: Path, tables: int = 200) -> Record:
    models = (vadfast.fit(without_rules(seed), effort="fast", epochs=2) for seed in range(tables))
    return {"tables with a rule": sum(bool(model.rules) for model in models)}


def below_limit(seed: int, rows: int = 1000) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The full table, and the same with a third of the log-normal x written as a detection limit."""
    random = np.random.default_rng(seed)
    age = random.normal(size=rows)
    x = np.exp(0.4 * age + random.normal(0, 0.9, rows))
    full = pd.DataFrame({"age": age, "x": x, "y": 0.5 * np.log(x) + 0.3 * age + random.normal(0, 0.7, rows)})
    limit = round(float(np.quantile(x, 1 / 3)), 2)
    return full, full.assign(x=[f"<{limit}" if each < limit else f"{each:.4f}" for each in x])


def slope(table: pd.DataFrame, scale: Callable[[Any], Any] = np.log) -> float:
    design = np.column_stack([scale(table["x"].astype(float)), table["age"], np.ones(len(table))])
    return float(np.linalg.lstsq(design, table["y"])[0][0])


def limits(_: Path, repetitions: int = 20) -> Record:
    ratios = []
    for seed in range(repetitions):
        full, table = below_limit(seed)
        draws = vadfast.fit(table, seed=seed).draw(table, n=10, seed=seed)
        ratios.append(np.mean([slope(each) for each in draws]) / slope(full))
    return {"ratio": np.mean(ratios), "error": pd.Series(ratios).sem()}


def survey(data: Path) -> Record:
    """The impossible cells in 20 draws, and the CPU seconds of those."""
    people = pd.read_csv(data / "nhanes.csv", keep_default_na=False, na_values=["NA"]).drop_duplicates("ID")
    stated = {
        "where": {
            "nPregnancies": "Gender == 'female' and Age >= 20",
            "nBabies": "nPregnancies > 0",
            "DiabetesAge": "Diabetes == 'Yes'",
        },
        "derived": {"BMI": "Weight / (Height / 100) ** 2"},
        "bounds": {"nBabies": (0, "nPregnancies"), "DiabetesAge": (0, "Age")},
    }
    found = {}
    for name, options in {"none": {"find_rules": False}, "found": {}, "stated": stated}.items():
        tables, seconds = on_cpu_clock(vadfast.fit(people, **options).draw, people, n=20)
        drawn = pd.concat(tables)
        counts = (drawn["nBabies"] > drawn["nPregnancies"]).sum(), (drawn["DiabetesAge"] > drawn["Age"]).sum()
        found[name] = {"impossible": int(sum(counts)), "seconds": seconds}
    return found


STUDIES = {each.__name__: each for each in (survey, false_rules, limits)}


def rules(name: str, data: Path) -> Record:
    return STUDIES[name](data)
