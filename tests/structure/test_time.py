import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import vadfast
from tests.tables import QUICK, TINY, coverage, rmse

HOURS = 24 * 40
SENSORS = ["a", "b", "c"]


def readings(seed):
    random = np.random.default_rng(seed)
    drift = lfilter([0.25], [1, -0.97], random.normal(size=(HOURS, 2)), axis=0)
    daily = np.sin(2 * np.pi * np.arange(HOURS) / 24)
    values = np.column_stack([drift, daily]) @ [[1, 0.5, 0], [0, 1, 1], [1, 0, -1]]
    table = pd.DataFrame(values + 0.05 * random.normal(size=values.shape), columns=SENSORS)
    return table.assign(at=pd.date_range("2024-03-01", periods=HOURS, freq="h"))


@pytest.mark.parametrize("seed", range(2))
def test_outages_are_bridged_in_unsorted_and_uneven_rows(seed):
    full = readings(seed)
    table = full.copy()
    table.loc[np.arange(HOURS) % 29 < 7, SENSORS] = np.nan
    kept = full.sample(frac=0.8, random_state=seed).index
    full, table = full.loc[kept], table.loc[kept]
    model = vadfast.fit(table, time="at", **QUICK)
    line = table.set_index("at").sort_index().interpolate("time", limit_direction="both").loc[table["at"]]
    truth, partial = full[SENSORS].to_numpy(), table[SENSORS].to_numpy()
    assert rmse(model.impute(table)[SENSORS], truth, partial) < 0.95 * rmse(line, truth, partial)
    draws = [each[SENSORS] for each in model.draw(table, n=19)]
    assert 0.8 < coverage(np.stack(draws), truth, partial) < 0.97
    # The draws of one outage follow each other, as the readings do.
    steps = [each.sort_index().diff().std().mean() for each in (draws[0], full[SENSORS])]
    assert steps[0] == pytest.approx(steps[1], rel=0.2)


def test_the_hour_and_the_weekend_inform_rows_that_are_far_apart():
    random = np.random.default_rng(0)
    at = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(10**6, size=800), "min"))
    y = (
        np.cos(2 * np.pi * at.dt.hour / 24)
        + 2 * (at.dt.day_of_week >= 5)
        + np.sin(2 * np.pi * at.dt.day_of_year / 365)
    )
    table = pd.DataFrame(
        {
            "day": at.dt.date,
            "clock": at.dt.time,
            "y": (y + 0.2 * random.normal(size=800)).mask(at.index % 4 == 0),
        }
    )
    table.loc[1, "day"] = None
    filled = vadfast.fit(table, time="day + clock", **QUICK).impute(table)
    assert filled.notna().all(axis=None)
    assert (filled["y"] - y)[table["y"].isna()].std() < 0.3  # of 1.3


@pytest.mark.parametrize("seed", range(2))
def test_a_panel_keeps_the_spread_within_a_person(seed):
    random = np.random.default_rng(seed)
    person, wave = np.divmod(np.arange(1500), 5)
    full = pd.DataFrame({"person": person, "year": 2000 + 2 * wave})
    full["pay"] = random.normal(size=300)[person] + 0.5 * random.normal(size=1500)
    table = full.assign(pay=full["pay"].mask(random.random(1500) < 0.3))
    draws = vadfast.fit(table, groups="person", time="year", **QUICK).draw(table, n=5)
    *drawn, true = (each.groupby("person")["pay"].var().mean() ** 0.5 for each in (*draws, full))
    assert np.mean(drawn) == pytest.approx(true, rel=0.08)  # rows alone give 1.6 times as much


def flights(rows=500):
    random = np.random.default_rng(0)
    miles = random.uniform(100, 3000, rows)
    leaves = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(2 * 10**6, size=rows), "min")
    minutes = (miles / 8 + random.gamma(2, 6, rows)).round()
    full = pd.DataFrame({"leaves": leaves, "lands": leaves + pd.to_timedelta(minutes, "min"), "miles": miles})
    return full.mask(random.random(full.shape) < [0.25, 0.25, 0]), minutes


def test_a_flight_lands_as_long_after_it_leaves_as_its_distance_says():
    table, minutes = flights()
    model = vadfast.fit(table, **QUICK)
    for updated in (False, True):
        for filled in (model.impute(table), *model.draw(table, n=3)):
            taken = (filled["lands"] - filled["leaves"]).dt.total_seconds() / 60
            assert taken.min() >= 0
            assert (taken - minutes)[table.isna().any(axis=1)].std() < 25, updated  # of 105
        model.partial_fit(table[:3])


@pytest.mark.parametrize("seed", range(4))
def test_dates_that_are_always_equally_far_apart_stay_so(seed):
    random = np.random.default_rng(seed)
    sent = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=400), "D")
    full = pd.DataFrame(
        {name: sent + pd.Timedelta(days=days) for name, days in zip("abc", (0, 30, 37), strict=True)}
    )
    table = full.assign(year=sent.year).mask(random.random((400, 4)) < 0.25)
    model = vadfast.fit(table, **TINY)
    for filled in (model.impute(table), *model.draw(table, n=1)):
        assert ((filled["b"] - filled["a"]).dt.days == 30).mean() > 0.95


def test_a_trend_goes_on_through_a_long_outage():
    t = np.arange(1000.0)
    full = pd.DataFrame({"t": t, "y": t / 100 + 0.05 * np.random.default_rng(0).normal(size=1000)})
    table = full.assign(y=full["y"].mask((t > 850) | ((t > 300) & (t < 500))))
    model = vadfast.fit(table, time="t", **QUICK)
    for filled in (model.impute(table), *model.draw(table, n=1)):
        assert (filled["y"] - full["y"])[table["y"].isna()].std() < 0.15  # with no trend it is 0.6


def test_rows_of_one_time_inform_each_other():
    random, day = np.random.default_rng(0), np.arange(900) // 15
    full = pd.DataFrame({"day": day, "y": random.normal(size=60)[day] + 0.5 * random.normal(size=900)})
    table = full.assign(y=full["y"].mask(random.random(900) < 0.3))
    filled = vadfast.fit(table, time="day", **QUICK).impute(table)
    assert (filled["y"] - full["y"])[table["y"].isna()].std() < 0.7  # of 1.1


@pytest.mark.parametrize("rows", [1, 2, 6])
def test_a_very_short_series_gets_a_finite_answer(rows):
    table = readings(0)[:rows].copy()
    table.loc[1:1, "a"] = np.nan
    assert vadfast.fit(table, time="at", **TINY).draw(table, n=1)[0].notna().all(axis=None)
