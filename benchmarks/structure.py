"""Rules, groups and time: whether draws obey rules, keep the spread of groups, and bridge outages."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import vadfast

_SCHOOLS, _PUPILS, _SLOPE = 50, 20, 0.25
_PEOPLE, _WAVES = 400, 5


def rules(args: argparse.Namespace) -> None:
    people = pd.read_csv(args.data / "nhanes.csv", keep_default_na=False, na_values=["NA"]).drop_duplicates(
        "ID"
    )
    model = vadfast.fit(
        people,
        where={
            "nPregnancies": "Gender == 'female' and Age >= 20",
            "nBabies": "nPregnancies > 0",
            "DiabetesAge": "Diabetes == 'Yes'",
        },
        derived={"BMI": "Weight / (Height / 100) ** 2"},
        bounds={"nBabies": (0, "nPregnancies"), "DiabetesAge": (0, "Age")},
    )
    models = {
        "with no rules": vadfast.fit(people, find_rules=False),
        "under the found ones": vadfast.fit(people),
    }
    for name, each in (models | {"under those and the stated ones": model}).items():
        start = time.process_time()
        drawn = pd.concat(each.draw(people, n=20))
        counts = (drawn["nBabies"] > drawn["nPregnancies"]).sum(), (drawn["DiabetesAge"] > drawn["Age"]).sum()
        print(f"20 draws {name}: {time.process_time() - start:.1f} CPU s, {sum(counts)} impossible cells")
    filled = people[["Weight", "Height", "BMI"]].isna().any(axis=1).reindex(drawn.index)
    broken = {
        "pregnancies": drawn["nPregnancies"].notna()
        != ((drawn["Gender"] == "female") & (drawn["Age"] >= 20)),
        "babies": (drawn["nBabies"].notna() != (drawn["nPregnancies"] > 0))
        | (drawn["nBabies"] > drawn["nPregnancies"]),
        "BMI": filled & ~np.isclose(drawn["BMI"], drawn["Weight"] / (drawn["Height"] / 100) ** 2),
        "diagnosis": (drawn["DiabetesAge"].notna() != (drawn["Diabetes"] == "Yes"))
        | (drawn["DiabetesAge"] > drawn["Age"]),
    }
    print(
        f"The last 20 draws of {people.shape} break:",
        {name: int(rows.sum()) for name, rows in broken.items()},
    )


def _intraclass(table: pd.DataFrame) -> float:
    scores = table.groupby("school")["score"]
    between = scores.mean().var() - scores.var().mean() / _PUPILS
    return between / (between + scores.var().mean())


def schools(args: argparse.Namespace) -> None:
    results = []
    for seed in range(args.repetitions):
        random, school = np.random.default_rng(seed), np.repeat(np.arange(_SCHOOLS), _PUPILS)
        (budget, effect), (x, noise) = (
            random.normal(size=(2, _SCHOOLS))[:, school],
            random.normal(size=(2, len(school))),
        )
        score = _SLOPE * budget + 0.37 * effect + 0.4 * x + 0.8 * noise
        full = pd.DataFrame({"school": school, "budget": budget, "x": x, "score": score})
        table = full.assign(score=full["score"].mask(random.random(len(full)) < 0.4))
        for groups in ("school", None):
            draws = vadfast.fit(table, groups=groups, kinds={"school": "passthrough"}, seed=seed).draw(
                table, n=10
            )
            robust = {"cov_type": "cluster", "cov_kwds": {"groups": school}, "use_t": True}
            fits = [smf.ols("score ~ budget + x", each).fit(**robust) for each in (full, *draws)]
            pooled, (low, high) = vadfast.pool(fits[1:]), fits[0].conf_int().loc["budget"]
            off = np.mean([_intraclass(each) for each in draws]) - _intraclass(full)
            covers = pooled.low["budget"] < _SLOPE < pooled.high["budget"]
            results.append(
                (str(groups), off, abs(off), pooled.estimate["budget"], covers, low < _SLOPE < high)
            )
    names = [
        "groups",
        "correlation less the full data's",
        "its size",
        "slope",
        "coverage",
        "full data's coverage",
    ]
    print(pd.DataFrame(results, columns=names).groupby("groups").mean().round(3).T)


def panel(args: argparse.Namespace) -> None:
    results = []
    for seed in range(max(args.repetitions // 10, 1)):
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
                table, n=10
            )
            *drawn, true = (each.groupby("person")["pay"].var().mean() ** 0.5 for each in (*draws, full))
            changed = np.mean([(each.groupby("person")["degree"].nunique() > 1).mean() for each in draws])
            results.append((bool(options), np.mean(drawn) / true, changed))
    names = ["groups and time", "spread over the full data's", "people whose degree changes"]
    print(pd.DataFrame(results, columns=names).groupby(names[0]).agg(["mean", "min", "max"]).round(3).T)


def sensors(args: argparse.Namespace) -> None:
    full = (
        pd.read_csv(args.data / "air_quality.csv", sep=";", decimal=",")
        .dropna(how="all")
        .dropna(axis=1, how="all")
    )
    at = pd.to_datetime(full.pop("Date") + full.pop("Time"), format="%d/%m/%Y%H.%M.%S")
    full, random = full.replace(-200, np.nan), np.random.default_rng(1)
    starts, outages = random.permutation(np.arange(30, len(full) - 40, 40)), {}
    for turn, (hours, count) in enumerate([(1, full.shape[1]), (3, full.shape[1]), (24, 3)]):
        outages[f"{count} sensors for {hours} h"] = hidden = np.zeros(full.shape, bool)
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
    errors = {
        name: {kind: (each.where(cells).mean() ** 0.5).mean() for kind, cells in outages.items()}
        for name, each in squares.items()
    }
    print(pd.DataFrame(errors).round(3))


def main() -> None:
    parts = {part.__name__: part for part in (rules, schools, panel, sensors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of nhanes.csv and air_quality.csv")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repetitions", type=int, default=100)
    args = parser.parse_args()
    if args.data is None and {"rules", "sensors"} & set(args.parts):
        parser.error("the parts rules and sensors need --data")
    warnings.filterwarnings("ignore", "these columns are passed through")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
