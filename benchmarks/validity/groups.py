"""Whether draws keep the spread of groups, and whether fills bridge outages."""

from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import vadfast

from ..harness.results import Record

_SCHOOLS, _PUPILS, _SLOPE = 50, 20, 0.25
_PEOPLE, _WAVES = 400, 5


def _intraclass(table: pd.DataFrame) -> float:
    scores = table.groupby("school")["score"]
    between = scores.mean().var() - scores.var().mean() / _PUPILS
    return between / (between + scores.var().mean())


def schools(_: Path, repetitions: int = 50) -> Record:
    results = []
    for seed in range(repetitions):
        random, school = np.random.default_rng(seed), np.repeat(np.arange(_SCHOOLS), _PUPILS)
        (budget, effect), (x, noise) = (
            random.normal(size=(2, _SCHOOLS))[:, school],
            random.normal(size=(2, len(school))),
        )
        score = _SLOPE * budget + 0.37 * effect + 0.4 * x + 0.8 * noise
        full = pd.DataFrame({"school": school, "budget": budget, "x": x, "score": score})
        table = full.assign(score=full["score"].mask(random.random(len(full)) < 0.4))
        for column in ("school", None):
            draws = vadfast.fit(table, groups=column, kinds={"school": "passthrough"}, seed=seed).draw(
                table, n=10, seed=seed
            )
            robust = {"cov_type": "cluster", "cov_kwds": {"groups": school}, "use_t": True}
            fits = [smf.ols("score ~ budget + x", each).fit(**robust) for each in (full, *draws)]
            pooled, (low, high) = vadfast.pool(fits[1:]), fits[0].conf_int().loc["budget"]
            off = np.mean([_intraclass(each) for each in draws]) - _intraclass(full)
            covers = pooled.low["budget"] < _SLOPE < pooled.high["budget"]
            results.append((bool(column), off, pooled.estimate["budget"], covers, low < _SLOPE < high))
    return _means(results, ["correlation", "slope", "coverage", "full coverage"])


def _means(results: list[tuple[float, ...]], names: list[str]) -> Record:
    """Each result starts with whether the fit was given the structure."""
    means = pd.DataFrame(results, columns=["given", *names]).groupby("given").mean()
    return means.rename({True: "with", False: "without"}).to_dict("index")


def panel(_: Path, repetitions: int = 5) -> Record:
    results = []
    for seed in range(repetitions):
        random, (person, wave) = np.random.default_rng(seed), np.divmod(np.arange(_PEOPLE * _WAVES), _WAVES)
        drift = random.normal(size=(_PEOPLE, _WAVES))
        for later in range(1, _WAVES):
            drift[:, later] = 0.6 * drift[:, later - 1] + 0.8 * drift[:, later]
        degree = random.integers(3, size=_PEOPLE)[person]
        pay = 0.5 * degree + random.normal(size=_PEOPLE)[person] + 0.5 * drift.ravel()
        full = pd.DataFrame(
            {"person": person, "wave": wave, "degree": np.array(list("abc"))[degree], "pay": pay}
        )
        table = full.mask(random.random(full.shape) < [0, 0, 0.35, 0.35])
        for options in ({"groups": "person", "time": "wave"}, {}):
            draws = vadfast.fit(table, kinds={"person": "passthrough"}, seed=seed, **options).draw(
                table, n=10, seed=seed
            )
            *drawn, true = (each.groupby("person")["pay"].var().mean() ** 0.5 for each in (*draws, full))
            changed = np.mean([(each.groupby("person")["degree"].nunique() > 1).mean() for each in draws])
            results.append((bool(options), np.mean(drawn) / true, changed))
    return _means(results, ["spread", "changed"])


def sensors(data: Path) -> Record:
    full = (
        pd.read_csv(data / "air_quality.csv", sep=";", decimal=",")
        .dropna(how="all")
        .dropna(axis=1, how="all")
    )
    at = pd.to_datetime(full.pop("Date") + full.pop("Time"), format="%d/%m/%Y%H.%M.%S")
    full, random = full.replace(-200, np.nan), np.random.default_rng(1)
    starts, outages = random.permutation(np.arange(30, len(full) - 40, 40)), {}
    for turn, (hours, count) in enumerate([(1, full.shape[1]), (3, full.shape[1]), (24, 3)]):
        outages[f"{count} columns for {hours} h"] = hidden = np.zeros(full.shape, bool)
        for start in starts[turn::3]:
            hidden[start : start + hours, random.choice(full.shape[1], count, replace=False)] = True
    table = full.mask(np.any(list(outages.values()), axis=0))
    timed = table.assign(at=at)
    fills = {
        "linear interpolation": table.interpolate(),
        "without time": vadfast.fit(timed).impute(timed),
        "with time": vadfast.fit(timed, time="at").impute(timed),
    }
    squares = {name: ((filled[full.columns] - full) / full.std()) ** 2 for name, filled in fills.items()}
    return {
        kind: {name: (each.where(cells).mean() ** 0.5).mean() for name, each in squares.items()}
        for kind, cells in outages.items()
    }


STUDIES = {each.__name__: each for each in (schools, sensors, panel)}


def groups(name: str, data: Path) -> Record:
    return STUDIES[name](data)
