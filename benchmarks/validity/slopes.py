"""Whether regressions on completed tables, once pooled, find the true slopes and cover them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit
from statsmodels.formula.api import logit, ols

import vadfast

from ..harness.results import Record
from ..peers.mice import mice

Sampler = Callable[[pd.DataFrame, int, int], list[pd.DataFrame]]  # from a table, a seed and a count

NHANES = [
    *("Gender", "Age", "Race1", "Education", "MaritalStatus", "Poverty", "HomeRooms", "HomeOwn", "Work"),
    *("Height", "BMI", "Pulse", "BPSysAve", "BPDiaAve", "TotChol", "DirectChol", "UrineVol1", "UrineFlow1"),
    *("Diabetes", "HealthGen", "DaysPhysHlthBad", "DaysMentHlthBad", "SleepHrsNight", "SleepTrouble"),
    *("PhysActive", "Smoke100"),
]


@dataclass(frozen=True)
class Sample:
    """One repetition of a study."""

    table: pd.DataFrame  # with gaps
    formula: str
    slopes: dict[str, float]  # the true ones, by term
    # Its slopes are unbiased and share the pooled ones' sampling error, so the difference is precise.
    reference: pd.DataFrame
    logistic: bool = False

    def analyse(self, table: pd.DataFrame) -> Any:
        return logit(self.formula, table).fit(disp=False) if self.logistic else ols(self.formula, table).fit()


@dataclass(frozen=True)
class Result:
    ratio: float  # 1 plus the pooled slope's excess over the reference's, in true slopes
    error: float  # the ratio's standard error, with every slope of every repetition as one observation
    coverage: float  # of 95% intervals
    width: float


def with_vadfast(table: pd.DataFrame, seed: int = 0, n: int = 20) -> list[pd.DataFrame]:
    return vadfast.fit(table, seed=seed, progress=False).draw(table, n=n, seed=seed)


def _named(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x, columns=[f"x{column}" for column in range(x.shape[1])])


def _covariates(random: Generator, rows: int, columns: int) -> pd.DataFrame:
    """Any two have correlation 0.2."""
    return _named(random.standard_normal((rows, columns)) + random.standard_normal((rows, 1)) / 2)


def _treat(random: Generator, people: pd.DataFrame, outcome: str, adjustment: str) -> Sample:
    """A coin picks who is treated, which adds 0.4 to the outcome. Then 40% of the outcomes are lost."""
    treated, lost = random.integers(2, size=len(people)) == 1, random.random(len(people)) < 0.4
    table = people.assign(group=np.where(treated, "treated", "placebo"))
    table[outcome] = np.where(lost, np.nan, people[outcome] + 0.4 * treated)
    return Sample(table, f"{outcome} ~ group + {adjustment}", {"group[T.treated]": 0.4}, table[~lost])


def trial(random: Generator, rows: int = 1000, columns: int = 60) -> Sample:
    """A randomised treatment, whose one weak link is easily lost among many covariates."""
    people = _covariates(random, rows, columns)
    people["y"] = 0.3 * people["x0"] + random.standard_normal(rows)
    return _treat(random, people, "y", "x0")


def survey_trial(random: Generator, people: pd.DataFrame, rows: int = 1000) -> Sample:
    """A treatment for cholesterol, given to `rows` of `people`, from `load_people` or `simulate_people`."""
    chosen = people.iloc[random.choice(len(people), rows, replace=False)].reset_index(drop=True)
    return _treat(random, chosen, "TotChol", "Age + Gender")


def sparse_links(random: Generator, rows: int = 3000, columns: int = 100) -> Sample:
    """A random network with two parents for each column. Six cause y, and 30% of all cells are hidden."""
    x = random.standard_normal((rows, columns))
    for child in range(1, columns):
        parents = random.choice(child, min(child, 2), replace=False)
        mixed = x[:, child] + 0.35 * x[:, parents] @ random.choice([-1, 1], len(parents))
        x[:, child] = mixed / mixed.std()
    causes, whole = random.choice(columns, 6, replace=False), _named(x)
    whole["y"] = 0.3 * x[:, causes].sum(axis=1) + random.standard_normal(rows)
    slopes = {f"x{cause}": 0.3 for cause in causes}
    return Sample(whole.mask(random.random(whole.shape) < 0.3), f"y ~ {' + '.join(slopes)}", slopes, whole)


def cutoff(random: Generator, rows: int = 1000, limit: float = 0.0) -> Sample:
    """A straight line that must be followed into the gaps: y is hidden wherever x exceeds `limit`."""
    x, noise = random.standard_normal((2, rows))
    table = pd.DataFrame({"x": x, "y": np.where(x > limit, np.nan, x + noise / 2)})
    return Sample(table, "y ~ x", {"x": 1.0}, table[x <= limit])


def small(random: Generator, rows: int = 50) -> Sample:
    """So few rows that doubt about the imputer's own slope matters. Half of x is hidden (van Buuren)."""
    x, noise = random.standard_normal((2, rows))
    whole = pd.DataFrame({"x": x, "y": x + noise})
    table = whole.assign(x=np.where(random.random(rows) < 0.5, np.nan, x))
    return Sample(table, "y ~ x", {"x": 1.0}, whole)


def exposure(random: Generator, rows: int = 2000, columns: int = 30) -> Sample:
    """A log odds ratio, with the exposure unknown for 50% of the cases and 30% of the controls."""
    table = _covariates(random, rows, columns)
    confounder = table["x0"].to_numpy()
    exposed = random.logistic(size=rows) < (confounder - 1) / 2
    case = random.logistic(size=rows) < 0.8 * exposed + 0.4 * confounder - 1
    known = random.random(rows) >= np.where(case, 0.5, 0.3)
    table["exposed"] = pd.Series(np.where(exposed, "yes", "no")).where(known)
    table["case"] = case.astype(int)
    return Sample(table, "case ~ exposed + x0", {"exposed[T.yes]": 0.8}, table[known], logistic=True)


def run(
    study: Callable[..., Sample],
    repetitions: int,
    imputer: Sampler = with_vadfast,
    *,
    seed: int = 0,
    draws: int = 20,
    **arguments: Any,
) -> Result:
    """Repeats `study(random, **arguments)`. With one seed, every imputer gets the same tables."""
    ratios, covered, widths = [], [], []
    for repetition in range(repetitions):
        sample = study(np.random.default_rng([seed, repetition]), **arguments)
        tables = imputer(sample.table, repetition, draws)
        pooled = vadfast.pool([sample.analyse(table) for table in tables])
        reference = sample.analyse(sample.reference).params
        for term, slope in sample.slopes.items():
            ratios.append(1 + (pooled.estimate[term] - reference[term]) / slope)
            covered.append(pooled.low[term] <= slope <= pooled.high[term])
            widths.append(pooled.high[term] - pooled.low[term])
    ratio, coverage, width = (float(np.mean(each)) for each in (ratios, covered, widths))
    return Result(ratio, float(pd.Series(ratios).sem()), coverage, width)


def interactions(
    whole: pd.DataFrame,
    repetitions: int = 2,
    imputer: Sampler = with_vadfast,
    *,
    seed: int = 0,
    draws: int = 20,
) -> float:
    """Deng and Lumley's study: the mean absolute bias of 14 coefficients, with a square and products.

    `whole` is their table, or one from `simulate_interactions`. A cell is hidden with chance 0.1 in the
    middle third of y plus a complete column, and 0.6 in the outer thirds.
    """
    drivers = dict.fromkeys(["norm1", "norm2", "norm3"], "norm4")
    drivers |= {"norm5": "norm6", "bin1": "norm6", "norm7": "norm8", "ord1": "norm8"}
    formula = "y ~ norm1 + I(norm1 ** 2) + norm2 * norm3 + norm5 * bin1 + norm7 * ord1"
    found = []
    for repetition in range(repetitions):
        random, table = np.random.default_rng([seed, repetition]), whole.copy()
        for name, driver in drivers.items():
            middle = (whole["y"] + whole[driver]).rank(pct=True).between(1 / 3, 2 / 3)
            table[name] = whole[name].where(random.random(len(whole)) >= np.where(middle, 0.1, 0.6))
        found += [ols(formula, each).fit().params for each in imputer(table, repetition, draws)]
    return float((pd.DataFrame(found).mean() - ols(formula, whole).fit().params).abs().mean())


def load_people(path: Path) -> pd.DataFrame:
    """Those in NHANES who answered all of 26 questions, once each."""
    table = pd.read_csv(path, usecols=["ID", *NHANES], keep_default_na=False, na_values=["NA"])
    return table.drop_duplicates("ID")[NHANES].dropna()


def simulate_people(rows: int = 1000, columns: int = 24, seed: int = 0) -> pd.DataFrame:
    """For `survey_trial` without NHANES: its three columns, and `columns` skewed, counted or coded ones."""
    random = np.random.default_rng(seed)
    x, age = _covariates(random, rows, columns), random.integers(20, 81, rows)
    female = random.random(rows) < 0.5
    answers = (
        lambda z: np.exp(z / 2),
        lambda z: random.poisson(np.exp(z)),
        lambda z: np.where(z > 0.5, "yes", "no"),
        lambda z: np.array(["poor", "fair", "good"])[np.digitize(z, [-0.5, 0.5])],
    )
    people = pd.DataFrame({name: answers[place % 4](x[name]) for place, name in enumerate(x)})
    cholesterol = 4.5 + 0.01 * age + 0.2 * female + random.standard_normal(rows)
    return people.assign(Age=age, Gender=np.where(female, "female", "male"), TotChol=cholesterol)


def simulate_interactions(rows: int = 2000, seed: int = 0) -> pd.DataFrame:
    """For `interactions` without Deng and Lumley's table: one of the same form."""
    random = np.random.default_rng(seed)
    shared = random.standard_normal((rows, 3))[:, [0, 0, 0, 0, 1, 1, 2, 2]]
    weight = np.repeat([0.5, 0.7], 4)  # the correlation within a block
    x = np.sqrt(weight) * shared + np.sqrt(1 - weight) * random.standard_normal((rows, 8))
    table = pd.DataFrame(x, columns=[f"norm{number}" for number in range(1, 9)])
    binary, level = random.binomial(1, expit(x[:, 5])), random.binomial(2, expit(x[:, 7]))
    y = x[:, :3].sum(axis=1) + x[:, 0] ** 2 + x[:, 1] * x[:, 2] + binary - level
    y += x[:, 4] * (1 - 3 * binary) + x[:, 6] * np.array([1, -1, 2])[level] + random.standard_normal(rows)
    labels = np.array(["c0", "c1", "c2"])
    return table.assign(bin1=labels[binary], ord1=labels[level], y=y)


STUDIES: dict[str, tuple[Callable[..., Sample], int]] = {  # each with its repetitions
    "trial": (trial, 20),
    "survey_trial": (survey_trial, 20),
    "cutoff": (cutoff, 40),
    "small": (small, 100),
    "exposure": (exposure, 20),
    "sparse_links": (sparse_links, 3),
}


def slopes(name: str, data: Path) -> Record:
    """mice is not run among sparse links, where it takes minutes for each table."""
    study, repetitions = STUDIES[name]
    people = {"people": load_people(data / "nhanes.csv")} if name == "survey_trial" else {}
    imputers = {"vadfast": with_vadfast} | (
        {} if name == "sparse_links" else {"mice": partial(mice, method="norm")}
    )
    found = {each: vars(run(study, repetitions, imputer, **people)) for each, imputer in imputers.items()}
    return {"repetitions": repetitions} | found


def products(name: str, data: Path) -> Record:
    return {"bias": interactions(pd.read_csv(data / f"{name}.csv"))}


def not_at_random(_: str, __: Path, repetitions: int = 30) -> Record:
    """The bias of three columns' means, where a cell is hidden more often when its own value is high."""
    means = []
    for seed in range(repetitions):
        random = np.random.default_rng(seed)
        x = (random.standard_normal((500, 4)) + random.standard_normal((500, 1))) / np.sqrt(2)
        whole = _named(x).assign(y=x @ [1.0, 0.5, -0.5, 0.25] + random.standard_normal(500))
        is_lost = random.random((500, 3)) < expit(x[:, :3] - 1.02)  # 30% of the cells
        table = whole.mask(np.pad(is_lost, ((0, 0), (0, 2))))
        tables = pd.concat(with_vadfast(table, seed)), table.dropna()
        means.append([each.to_numpy()[:, :3].mean() - x[:, :3].mean() for each in tables])
    return dict(zip(("draws", "complete rows"), np.mean(means, axis=0), strict=True))
