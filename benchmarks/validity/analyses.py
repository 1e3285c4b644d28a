"""Whether named analyses and studies of few clusters get the full data's answer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from scipy.special import expit

import vadfast

from ..harness.results import Record


class Study(NamedTuple):
    full: pd.DataFrame
    partial: pd.DataFrame
    options: dict[str, Any]  # of `fit`
    analyse: Callable[[pd.DataFrame], Any]
    term: str
    truth: float


def _without_x(table: pd.DataFrame, drive: np.ndarray, random: np.random.Generator) -> pd.DataFrame:
    """About 35% of x goes, and more where the observed `drive` is high."""
    scores = 3.46 * (pd.Series(drive).rank(pct=True).to_numpy() - 0.5)
    return table.assign(x=table["x"].mask(random.random(len(table)) < expit(scores - 0.75)))


def _predictors(random: np.random.Generator, rows: int) -> pd.DataFrame:
    z = random.normal(size=rows)
    return pd.DataFrame({"z": z, "x": 1 + 0.4 * z + 0.9 * random.normal(size=rows)})


def square(random: np.random.Generator, rows: int = 1000) -> Study:
    table, formula = _predictors(random, rows), "y ~ x + I(x ** 2) + z"
    table["y"] = 0.5 * table["x"] ** 2 - table["x"] + 0.3 * table["z"] + random.normal(size=rows)
    partial = _without_x(table, table["y"], random)
    return Study(table, partial, {"analysis": formula}, lambda t: smf.ols(formula, t).fit(), "I(x ** 2)", 0.5)


def logistic(random: np.random.Generator, rows: int = 2000) -> Study:
    table, formula = _predictors(random, rows), "y ~ x * z"
    table["y"] = 1 * (random.random(rows) < expit(0.5 * table["x"] + 0.7 * table["x"] * table["z"] - 1))
    partial = _without_x(table, table["y"] + table["z"], random)
    return Study(
        table, partial, {"analysis": formula}, lambda t: smf.logit(formula, t).fit(disp=0), "x:z", 0.7
    )


def cox(random: np.random.Generator, rows: int = 1000) -> Study:
    table = _predictors(random, rows)
    death = random.exponential(np.exp(-table["x"] - 0.5 * table["z"])) ** 0.7
    leaving = random.uniform(0, 2, rows)
    table = table.assign(time=np.minimum(death, leaving), died=1 * (death < leaving))
    partial = _without_x(table, table["z"] + table["died"], random)

    def analyse(rows: pd.DataFrame) -> Any:
        return smf.phreg("time ~ x + z", rows, status=rows["died"].to_numpy()).fit()

    return Study(table, partial, {"analysis": "Surv(time, died) ~ x + z"}, analyse, "x", 1.0)


def _clusters(random: np.random.Generator, count: int, size: int) -> tuple[pd.DataFrame, Callable[..., Any]]:
    cluster, budget = np.arange(count).repeat(size), random.normal(size=count)
    score = (0.5 * budget + random.normal(0, 0.5, count))[cluster] + random.normal(size=len(cluster))
    table = pd.DataFrame({"cluster": cluster, "budget": budget[cluster], "score": score})
    return table, lambda rows: smf.ols("score ~ budget", rows.groupby("cluster").mean()).fit()


def few_clusters(random: np.random.Generator) -> Study:
    """Eight clusters lose half of their scores, and one loses all."""
    table, analyse = _clusters(random, 8, 25)
    is_lost = (random.random(len(table)) < 0.5) | (table["cluster"] == 0)
    return Study(
        table, table.assign(score=table["score"].mask(is_lost)), {"groups": "cluster"}, analyse, "budget", 0.5
    )


def few_budgets(random: np.random.Generator) -> Study:
    """Two of eight clusters lack the budget."""
    table, analyse = _clusters(random, 8, 25)
    partial = table.assign(budget=table["budget"].mask(table["cluster"] < 2))
    return Study(table, partial, {"groups": "cluster"}, analyse, "budget", 0.5)


def result(study: Study, draws: int = 10, seed: int = 0, **options: Any) -> tuple[float, float, bool]:
    """The pooled estimate, the full data's, and whether the interval covers the truth."""
    tables = vadfast.fit(study.partial, seed=seed, **study.options | options).draw(
        study.partial, n=draws, seed=seed
    )
    pooled = vadfast.pool([study.analyse(each) for each in tables]).to_frame().loc[study.term]
    full = vadfast.pool([study.analyse(study.full)] * 2).estimate[study.term]
    return pooled["estimate"], full, pooled["low"] <= study.truth <= pooled["high"]


STUDIES = {each.__name__: each for each in (square, cox, few_clusters)}


def analyses(name: str, _: Path, repetitions: int = 30) -> Record:
    studies = (STUDIES[name](np.random.default_rng(seed)) for seed in range(repetitions))
    ours, full, covers = np.array([result(each, seed=seed) for seed, each in enumerate(studies)]).T
    error = np.std(ours - full) / np.sqrt(repetitions) / full.mean()
    return {"ratio": ours.mean() / full.mean(), "error": error, "coverage": covers.mean()}
