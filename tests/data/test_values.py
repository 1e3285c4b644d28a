"""Values that are not plain measurements: codes for gaps, running numbers, detection limits and angles."""

import datetime
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

import vadfast
from benchmarks.validity.rules import below_limit, slope
from tests.tables import QUICK, TINY

ROWS = 600


def pulses(code, seed=0, rounded=True):
    """The table, the true pulses, and where they are gaps."""
    random = np.random.default_rng(seed)
    speed, luck = random.uniform(5, 15, ROWS), random.random(ROWS)
    pulse = (70 + 7 * speed + random.normal(0, 5, ROWS)).round(0 if rounded else 3)
    shown = np.where(luck < 0.15, np.nan, np.where(luck > 0.9, code, pulse))
    return pd.DataFrame({"speed": speed, "pulse": shown}), pulse, luck < 0.15


@pytest.mark.parametrize("code", [255, -999, -1, 999, 999.9, 9998, 65535, -200, 99_999_999, 1e20, -3.4e38])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_code_teaches_nothing_is_never_drawn_and_stays(code, as_array):
    table, pulse, gaps = pulses(code)
    X = table.to_numpy() if as_array else table
    with pytest.warns(UserWarning, match=r"taken for codes.* in column") as caught:
        model = vadfast.fit(X, **TINY)
    assert len(caught) == 1
    filled, *draws = (np.asarray(each)[:, 1] for each in (model.impute(X), *model.draw(X, n=3)))
    assert np.sqrt(np.mean((filled - pulse)[gaps] ** 2)) < 6.5
    for each in (filled, *draws):
        assert ((each[gaps] > 60) & (each[gaps] < 220)).all()
        np.testing.assert_array_equal(each[~gaps], table["pulse"][~gaps])


def test_a_code_is_no_predictor_in_new_rows_or_a_loaded_model(tmp_path):
    with pytest.warns(UserWarning, match="-999 in column 'pulse'"):
        vadfast.fit(pulses(-999)[0], **TINY).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    assert model.impute({"pulse": -999}) == model.impute({"pulse": None}) | {"pulse": -999}


def test_the_codes_of_a_questionnaire_are_found_together():
    random = np.random.default_rng(0)
    z = random.normal(size=ROWS)
    answers = np.where(
        random.random(ROWS) < 0.12, random.choice([97, 98, 99], ROWS), (z + 3).round().clip(1, 5)
    )
    table = pd.DataFrame({"z": z + random.normal(size=ROWS), "q": answers}).mask(
        random.random((ROWS, 2)) < 0.2
    )
    with pytest.warns(UserWarning, match="97 and 98 and 99 in column 'q'"):
        model = vadfast.fit(table, **TINY)
    assert set(model.draw(table, n=1)[0]["q"][table["q"].isna()]) == {1, 2, 3, 4, 5}


def test_a_top_code_that_follows_its_row_is_data():
    random = np.random.default_rng(0)
    rank = random.normal(size=ROWS)
    gain = np.where(
        rank + random.normal(0, 0.5, ROWS) > 1.6, 99_999, np.exp(7 + 0.6 * rank + random.random(ROWS))
    )
    table = pd.DataFrame({"rank": rank, "gain": gain.round()}).mask(random.random((ROWS, 2)) < [0, 0.3])
    assert vadfast.fit(table, **QUICK).draw(table, n=1)[0]["gain"][table["gain"].isna()].max() > 50_000


def test_a_value_within_the_users_bounds_is_data():
    table = pulses(255)[0]
    assert (vadfast.fit(table, bounds={"pulse": (0, 300)}, **TINY).sample(500)["pulse"] > 220).any()


@pytest.mark.parametrize("name", ["record_no", "row", "Serial Number", "#", "case", "seq"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_running_number_is_no_predictor(name, shuffled):
    table = pd.DataFrame(
        {name: np.arange(1, 201), "y": np.repeat([0.5, 9.5], 100), "x": np.arange(200) % 7 / 3}
    )
    with pytest.warns(UserWarning, match="a running number"):
        model = vadfast.fit(table.sample(150, random_state=0) if shuffled else table, **TINY)
    assert model.schema[name] == "passthrough"


@pytest.mark.parametrize("name", ["t", "x", "week_number", "year", "sample_size"])
def test_a_count_of_something_else_is_one(name):
    table = pd.DataFrame({name: np.arange(100), "y": 2.1 * np.arange(100)})
    assert vadfast.fit(table, **TINY).schema[name] == "integer"


def test_values_below_a_detection_limit_give_the_slope_of_the_full_data():
    full, table = below_limit(0, rows=3000)
    limit, is_below = float(table["x"].max()[1:]), table["x"].str.startswith("<")
    model = vadfast.fit(table, **QUICK)
    filled, *draws = model.impute(table), *model.draw(table, n=5)
    for each in (filled, *draws):
        assert each["x"][is_below].astype(float).between(0, limit, inclusive="neither").all()
        assert each["x"][~is_below].equals(table["x"][~is_below])
    assert filled["x"].astype(float)[is_below].mean() == pytest.approx(full["x"][is_below].mean(), rel=0.08)
    assert np.mean(list(map(slope, draws))) / slope(full) == pytest.approx(1, abs=0.06)


def test_a_limit_informs_the_rows_other_gaps_and_may_first_come_in_new_rows():
    random = np.random.default_rng(0)
    x = random.normal(100, 30, ROWS)
    model = vadfast.fit(pd.DataFrame({"x": x, "y": 2 * x + random.normal(0, 3, ROWS)}), **TINY)
    rows = [{"x": ">150"}, {"x": "≤ 50"}, {"x": 100}]
    for high, low, _ in (model.impute(rows), *model.draw(rows, n=5)):
        assert 150 < high["x"] < 230
        assert low["x"] <= 50
        assert [high["y"], low["y"]] == pytest.approx([2 * high["x"], 2 * low["x"]], abs=20)


def test_limits_are_read_from_any_frame():
    values = np.random.default_rng(0).lognormal(0, 1, 200).round(2)
    cells = ["<0.5" if each < 0.5 else ">6" if each > 6 else each for each in values.tolist()]
    mixed = pd.DataFrame({"x": pd.Series(cells, dtype=object), "y": values + 1})
    filled = vadfast.fit(mixed, **TINY).impute(mixed)["x"]
    assert set(map(type, filled)) == {float}
    text = pl.DataFrame({"x": list(map(str, cells)), "y": values + 1})
    for each in (filled.to_numpy(float), vadfast.fit(text, **TINY).impute(text)["x"].cast(float).to_numpy()):
        np.testing.assert_array_equal(np.digitize(each, [0.5, 6.001]), np.digitize(values, [0.5, 6.001]))


def test_bands_stay_a_category():
    table = pd.DataFrame({"children": ["0", "1", "2", ">2"] * 20, "y": np.arange(80) / 7})
    assert vadfast.fit(table, **TINY).schema["children"] == "category"


def arc(a, b, period):
    return np.abs((np.asarray(a, float) - b + period / 2) % period - period / 2) * 360 / period


@pytest.mark.parametrize(
    ("name", "period", "origin", "kinds"),
    [
        ("heading", 360, 0, None),
        ("phi", 360, 0, {"phi": "angle"}),
        ("longitude", 360, -180, None),
        ("phase", 2 * np.pi, -np.pi, None),
        ("hour", 24, 0, None),
    ],
)
def test_an_angle_wraps_around_as_an_input_and_as_a_fill(name, period, origin, kinds, tmp_path):
    random = np.random.default_rng(0)
    turn = random.uniform(0, 2 * np.pi, ROWS)
    angle = (turn + random.normal(0, 0.05, ROWS)) * period / (2 * np.pi) % period + origin
    full = pd.DataFrame({name: angle, "east": np.sin(turn), "north": np.cos(turn)})
    table = full.mask(np.eye(6, 3, dtype=bool)[random.integers(6, size=ROWS)])
    vadfast.fit(table, kinds=kinds, **QUICK).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    assert model.schema[name] == "angle"
    filled, drawn = model.impute(table), model.draw(table, n=1)[0]
    for each in (filled, drawn):
        assert arc(each[name], angle, period).max() < 30
        assert each[name].between(origin, origin + period).all()
    assert np.abs(filled["north"] - full["north"]).max() < 0.25
    assert 0 < model.history["held_out_rmse"][0] < 0.6 * model.history["column_mean_rmse"][0] < 0.1 * period
    assert name in model.report(table).html
    shifted = model.draw(table, n=1, shift={name: period / 4})[0]
    np.testing.assert_allclose(arc(shifted[name], drawn[name], period), 90 * table[name].isna(), atol=1e-6)


def test_an_array_can_have_an_angle_of_whole_degrees():
    random = np.random.default_rng(0)
    X = np.column_stack([random.normal(0, 15, 300).round() % 360, random.normal(size=300)])
    X[::4, 0] = np.nan
    model = vadfast.fit(X, kinds={0: "angle"}, **TINY)
    for each in (model.impute(X), model.sample(50)):
        assert (arc(each[:, 0], 0, 360) < 70).all()
        assert (each[:, 0] % 1 == 0).all()


def test_a_time_of_day_wraps_around_midnight():
    random = np.random.default_rng(0)
    minutes = random.normal(-10, 50, ROWS).round().astype(int) % 1440
    bed = pd.Series([datetime.time(*divmod(each, 60)) for each in minutes]).mask(random.random(ROWS) < 0.2)
    table = pd.DataFrame({"bed": bed, "x": random.normal(size=ROWS)})
    model = vadfast.fit(table, **TINY)
    for each in (model.impute(table), *model.draw(table, n=2)):
        assert {time.hour for time in each["bed"]} <= {20, 21, 22, 23, 0, 1, 2, 3}
        assert {time.second for time in each["bed"]} == {0}


def test_a_column_that_does_not_wrap_or_has_a_rule_stays_a_number():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"angle": random.uniform(0, 90, 200), "heading": random.uniform(0, 360, 200)})
    table["length"] = random.uniform(0, 360, 200)
    with warnings.catch_warnings(action="error"):
        assert set(vadfast.fit(table, where={"length": "heading >= 0"}, **TINY).schema.values()) == {"number"}
    with pytest.raises(ValueError, match="wraps around"):
        vadfast.fit(table, kinds={"heading": "angle"}, where={"length": "heading >= 0"})


@pytest.mark.parametrize(("spread", "kind"), [(2.5, "angle"), (100, "integer")])
def test_whole_hours_wrap_only_if_they_have_a_direction(spread, kind):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"hour": random.normal(0, spread, ROWS).round() % 24, "x": random.normal(size=ROWS)})
    assert vadfast.fit(table, **TINY).schema["hour"] == kind


@pytest.mark.parametrize("options", [{}, {"analysis": "y ~ x"}])
def test_a_gap_beside_a_censored_cell_is_drawn_as_low_as_it_really_is(options):
    random = np.random.default_rng(0)
    x = random.normal(size=2500)
    y = x + random.normal(0, 0.5, 2500)
    table = pd.DataFrame({"x": x, "y": np.where(y < -0.3, "<-0.3", y.round(3).astype(str))})
    table.loc[random.random(2500) < 0.4, "x"] = np.nan
    both = table["x"].isna() & (y < -0.3)
    drawn = pd.concat(
        each[both].astype(float) for each in vadfast.fit(table, **options, **TINY).draw(table, n=4)
    )
    assert drawn.mean().tolist() == pytest.approx([x[both].mean(), y[both].mean()], abs=0.12)


def test_a_groups_censored_cell_has_one_value():
    random = np.random.default_rng(0)
    base = random.lognormal(size=40).round(2).repeat(5)
    table = pd.DataFrame({"person": np.arange(40).repeat(5), "y": random.normal(size=200)})
    table["base"] = pd.Series(np.where(base < 0.5, "<0.5", base.astype(str))).mask(random.random(200) < 0.2)
    model = vadfast.fit(table, groups="person", **TINY)
    for each in (model.impute(table), *model.draw(table, n=2)):
        assert (each.groupby("person")["base"].nunique() == 1).all()
        assert (each["base"][base < 0.5].astype(float) < 0.5).all()


def test_amounts_that_only_look_like_codes_angles_or_running_numbers_are_measurements():
    random = np.random.default_rng(0)
    tiers = {"days": [7, 14, 30, 90], "price": [9.99, 19.99, 49.99, 99.99], "change": [-10, 0, 1, 2, 3]}
    table = pd.DataFrame({name: random.choice(values, 100) for name, values in tiers.items()})
    table["hr_worked"], table["course_score"] = random.uniform(0, 24, 100), random.uniform(0, 6.28, 100)
    table["n"], table["0"] = random.choice(1500, 100, replace=False), random.permutation(100)
    with warnings.catch_warnings(action="error"):
        assert not {*vadfast.fit(table, **TINY).schema.values()} & {"angle", "passthrough"}


def test_a_value_that_a_rule_names_is_no_code_for_a_gap():
    random = np.random.default_rng(0)
    hours = np.where(random.random(ROWS) < 0.3, -1, random.integers(5, 60, ROWS))
    table = pd.DataFrame({"hours": hours, "pay": np.where(hours == -1, np.nan, random.normal(50, 5, ROWS))})
    with warnings.catch_warnings(action="error"):
        model = vadfast.fit(table, where={"pay": "hours != -1"}, **TINY)
    assert model.impute(table)["pay"].isna().equals(table["hours"] == -1)
