"""Seasons, changes of the clocks, categories that last, and groups within groups."""

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.tables import QUICK, TINY
from vadfast.structure.layout import Layout
from vadfast.structure.states.seasons import find_seasons


def error(filled, truth, gaps):
    return np.sqrt(np.mean((np.asarray(filled) - truth)[gaps] ** 2))


@pytest.mark.parametrize(
    ("times", "length"),
    [
        (pd.date_range("2015-01-01", periods=96, freq="MS"), 12),
        (pd.date_range("2015-01-31", periods=60, freq="ME"), 12),
        (pd.date_range("2010-01-01", periods=40, freq="QS"), 4),
        (np.arange(96), 12),
        (2010 + np.arange(40) / 4, 4),
    ],
)
def test_a_short_series_has_its_seasons(times, length):
    random, steps = np.random.default_rng(0), np.arange(len(times))
    sales = 200 + 0.4 * steps + random.permutation(np.linspace(-25, 25, length))[steps % length]
    sales += random.normal(0, 2, len(steps))
    gaps = np.isin(steps, random.choice(steps, len(steps) // 7, replace=False))
    table = pd.DataFrame({"at": times, "sales": np.where(gaps, np.nan, sales)})
    assert error(vadfast.fit(table, time="at", **QUICK).impute(table)["sales"], sales, gaps) < 4


@pytest.mark.parametrize("length", [36, 17.3])
def test_a_cycle_of_any_length_goes_on_through_an_outage(length, tmp_path):
    random, steps = np.random.default_rng(0), np.arange(720)
    turns = 2 * np.pi * steps / length
    level = 10 * np.sin(turns) + 4 * np.cos(2 * turns) + random.normal(0, 1, 720)
    gaps = ((steps >= 400) & (steps < 460)) | (random.random(720) < 0.05)
    table = pd.DataFrame({"step": steps, "level": np.where(gaps, np.nan, level)})
    vadfast.fit(table, time="step", **QUICK).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    assert error(model.impute(table)["level"], level, gaps) < 1.4
    assert 1.1 < error(model.draw(table, n=1)[0]["level"], level, gaps) < 2  # two noises make 1.41


def test_noise_and_drift_seldom_seem_to_have_a_season():
    random, found = np.random.default_rng(0), 0
    for rows in [40, 150, 600] * 20:
        cells = random.normal(size=rows) + random.choice([0, 0.3, 3]) * random.normal(size=rows).cumsum()
        times = np.arange(rows, dtype=float)
        cells -= np.polyval(np.polyfit(times, cells, 1), times)
        found += bool(find_seasons(cells[:, None], Layout(np.zeros((1, rows), int), times, times), False))
    assert found <= 2


def test_time_runs_on_through_the_hour_that_autumn_repeats():
    random = np.random.default_rng(0)
    at = pd.date_range("2023-11-03", periods=600, freq="10min", tz="America/New_York")
    twice = np.flatnonzero(at.tz_localize(None).duplicated(keep=False))
    level = random.normal(0, 0.2, 600).cumsum() + 3 * (np.arange(600) - twice[0]).clip(-6, 18)
    gaps = np.isin(np.arange(600), twice[[2, 9]])
    table = pd.DataFrame({"at": at, "level": np.where(gaps, np.nan, level)})
    model = vadfast.fit(table, time="at", **QUICK)
    for rows in (table, table.assign(at=at.tz_convert("UTC"))):
        assert error(model.impute(rows)["level"], level, gaps) < 1


@pytest.mark.parametrize("labels", [["job", "study", "home"], [0, 1]])
def test_a_status_lasts_as_long_in_the_draws_as_in_the_data(labels, tmp_path):
    random, people, months = np.random.default_rng(0), 200, 20
    moves = (random.random((people, months)) < 0.07) * random.integers(1, len(labels), (people, months))
    status = np.array(labels)[(random.integers(9, size=(people, 1)) + moves.cumsum(1)) % len(labels)]
    gaps = np.abs(np.arange(months) - random.integers(3, months - 3, (people, 1))) <= 2
    table = pd.DataFrame(
        {"person": np.arange(people).repeat(months), "month": np.tile(np.arange(months), people)}
    )
    table["status"] = pd.Series(status.ravel()).mask(gaps.ravel())
    table["pay"] = 3.0 * (status.ravel() == labels[0]) + random.normal(size=len(table))
    table.loc[table["status"].isna() & (table["person"] % 2 == 0), "pay"] = np.nan
    vadfast.fit(table, groups="person", time="month", **TINY).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")

    def changes(cells):
        cells = np.asarray(cells).reshape(people, months)
        return (cells[:, 1:] != cells[:, :-1])[gaps[:, 1:] | gaps[:, :-1]].sum()

    draws = model.draw(table, n=5)
    assert 0.7 < np.mean([changes(each["status"]) for each in draws]) / changes(status) < 1.35
    assert (model.impute(table)["status"] == status.ravel())[gaps.ravel()].mean() > 0.85
    drawn = pd.concat(draws)[np.tile(gaps.ravel(), 5)]
    assert drawn["pay"][drawn["status"] == labels[0]].mean() == pytest.approx(3, abs=0.4)


def test_classes_are_nested_in_schools(tmp_path):
    random = np.random.default_rng(0)
    school, room = np.arange(1600) // 40, np.arange(1600) // 10
    table = pd.DataFrame({"school": school, "room": room % 4})  # each school has its own rooms 0 to 3
    table["budget"], table["teacher"] = random.normal(500, 90, 40)[school], random.normal(size=160)[room]
    table["score"] = random.normal(size=40)[school] + random.normal(size=160)[room] + random.normal(size=1600)
    partial = table.copy()
    partial.loc[(random.random(160) < 0.25)[room] | (school == 0), ["budget", "score"]] = np.nan
    partial.loc[random.random(1600) < 0.3, ["teacher", "score"]] = np.nan
    vadfast.fit(partial.sample(frac=1, random_state=0), groups=["school", "room"], **QUICK).save(
        tmp_path / "model"
    )
    model = vadfast.load(tmp_path / "model")
    draws, is_known = model.draw(partial, n=5), partial.groupby("school")["budget"].transform("count") > 0
    for filled in (model.impute(partial), *draws):
        assert filled["budget"][is_known].equals(table["budget"][is_known])
        assert filled.groupby("school")["budget"].nunique().max() == 1
        assert filled["teacher"].equals(table["teacher"])
    for keys in (school, room):  # the variance within each sort of group
        within = [each["score"].groupby(keys).var().mean() for each in (table, *draws)]
        assert np.mean(within[1:]) == pytest.approx(within[0], rel=0.15)


@pytest.mark.parametrize("sign", [1, -1])
def test_meters_and_their_total_all_keep_their_direction(sign):
    random, meters = np.random.default_rng(0), ["day", "night", "total"]
    table = pd.DataFrame({"house": np.arange(20).repeat(30), "week": np.tile(np.arange(30), 20)})
    table[meters[:2]] = 200 + sign * random.poisson([3, 2], (20, 30, 2)).cumsum(1).reshape(-1, 2)
    table["total"] = table["day"] + table["night"]
    table[meters] = table[meters].mask(random.random((600, 3)) < 0.4)
    model = vadfast.fit(table, groups="house", time="week", **TINY)
    for each in (model.impute(table), *model.draw(table, n=2)):
        assert (sign * each.groupby("house")[meters].diff().dropna() >= 0).all(axis=None)
        assert (each["day"] + each["night"] == each["total"]).all()
