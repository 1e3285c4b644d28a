import pickle
import warnings
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.tables import QUICK, TINY

ROWS = 600
RULES = {
    "where": {"pregnancies": "sex == 'f' and age >= 20", "babies": "pregnancies > 0"},
    "derived": {"bmi": "weight / (height / 100) ** 2", "class": "'high' if bmi >= 27 else 'low'"},
    "bounds": {"babies": (0, "pregnancies"), "diagnosed": (1, "age")},
}


def hidden(table, share=0.2, seed=1):
    return table.mask(np.random.default_rng(seed).random(table.shape) < share)


@pytest.fixture(scope="module")
def people():
    random = np.random.default_rng(0)
    sex, age = random.choice(["f", "m"], ROWS), random.integers(5, 80, ROWS)
    height, pregnancies = random.normal(170, 9, ROWS), random.poisson(2, ROWS).astype(float)
    weight = (height / 100) ** 2 * (bmi := random.normal(26, 3, ROWS))
    pregnancies[(sex == "m") | (age < 20)] = np.nan
    babies = np.where(pregnancies > 0, random.binomial(np.nan_to_num(pregnancies).astype(int), 0.8), np.nan)
    columns = {"sex": sex, "age": age, "height": height, "weight": weight, "bmi": bmi}
    columns |= {"class": np.where(bmi >= 27, "high", "low"), "pregnancies": pregnancies, "babies": babies}
    return hidden(pd.DataFrame(columns | {"diagnosed": random.integers(1, age + 1)}))


@pytest.fixture(scope="module")
def model(people):
    return vadfast.fit(people, **RULES, **QUICK)


def assert_obeys(table):
    assert table.drop(columns=["pregnancies", "babies"]).notna().all(axis=None)
    assert table["pregnancies"].notna().equals((table["sex"] == "f") & (table["age"] >= 20))
    assert table["babies"].notna().equals(table["pregnancies"] > 0)
    assert not (table["babies"] > table["pregnancies"]).any()
    assert table["diagnosed"].between(1, table["age"]).all()
    np.testing.assert_allclose(table["bmi"], table["weight"] / (table["height"] / 100) ** 2, rtol=1e-8)
    assert (table["class"] == "high").equals(table["bmi"] >= 27)


def test_every_fill_and_draw_obeys_the_rules(model, people):
    for table in (model.impute(people), *model.draw(people, n=5)):
        assert_obeys(table)
        assert ((table == people) | people.isna()).all(axis=None)
    assert_obeys(model.sample(200))


def test_rules_are_saved_and_survive_an_update(model, people, tmp_path):
    model.save(tmp_path / "model")
    for copy in (vadfast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.impute(people), model.impute(people))
    assert_obeys(copy.partial_fit(people[:100]).impute(people))


def test_a_row_does_not_depend_on_its_batch(model, people):
    whole, part = model.draw(people[:80], n=2)[1], model.draw(people[50:80], n=2, row_offset=50)[1]
    pd.testing.assert_frame_equal(part, whole[50:], rtol=1e-4)
    pd.testing.assert_frame_equal(model.impute(people[50:80]), model.impute(people[:80])[50:], rtol=1e-4)


def test_an_observed_cell_that_breaks_a_rule_is_kept_and_counted(model, people):
    rows = people[:3].assign(sex="m", pregnancies=[1, 2, np.nan], babies=np.nan)
    with pytest.warns(UserWarning, match="2 break the condition for 'pregnancies'"):
        assert model.impute(rows)["pregnancies"].tolist()[:2] == [1, 2]
    with pytest.warns(UserWarning, match="2 break the condition for 'pregnancies'"):
        vadfast.fit(pd.concat([rows, people]), **RULES, **TINY)


def test_a_rounded_formula_is_not_counted_as_broken(model, people):
    rounded = people.assign(bmi=people["bmi"].round(1), **{"class": None})
    with warnings.catch_warnings(action="error"):
        model.impute(rounded)
    with pytest.warns(UserWarning, match="break the formula for 'bmi'"):
        model.impute(rounded.assign(bmi=rounded["bmi"] + 1))


@pytest.mark.parametrize("whole", [True, False])
def test_an_observed_total_is_met_by_its_missing_parts(whole):
    parts = np.random.default_rng(0).gamma(1.5, [2, 5, 10, 20], (300, 4))
    table = pd.DataFrame(parts.round() if whole else parts, columns=list("abcd"))
    table = hidden(table.assign(total=table.sum(axis=1)), 0.35)
    model = vadfast.fit(table, derived={"total": "a + b + c + d"}, **QUICK)
    for filled in (model.impute(table), *model.draw(table, n=3)):
        np.testing.assert_allclose(filled[list("abcd")].sum(axis=1), filled["total"], atol=1e-7)
        assert (filled >= 0).all(axis=None)
        assert (filled % 1 == 0).all(axis=None) == whole


@pytest.mark.parametrize("kind", ["integer", "category"])
def test_an_observed_score_is_met_by_its_missing_items(kind):
    random, items = np.random.default_rng(0), list("abcdef")
    table = pd.DataFrame((random.normal(1.5, 1, (300, 6))).round().clip(0, 3), columns=items)
    table = hidden(table.assign(score=table.sum(axis=1)), 0.3)
    model = vadfast.fit(table, derived={"score": "+".join(items)}, kinds=dict.fromkeys(items, kind), **TINY)
    for filled in (model.impute(table), *model.draw(table, n=2)):
        assert filled[items].sum(axis=1).equals(filled["score"])
        assert filled[items].isin(range(4)).all(axis=None)


def test_a_formula_with_steps_is_met():
    def formulas(t):
        return {"decade": t["age"] // 10, "most": t[["a", "b"]].max(axis=1), "ratio": (t.age / t.a).round(1)}

    table = pd.DataFrame(np.random.default_rng(0).uniform(1, [90, 5, 5], (300, 3)), columns=["age", "a", "b"])
    for name, text in {"decade": "age // 10", "most": "max(a, b)", "ratio": "round(age / a, 1)"}.items():
        partial = hidden(table.assign(**{name: formulas(table)[name]}), 0.3)
        model = vadfast.fit(partial, derived={name: text}, **TINY)
        for filled in (model.impute(partial), *model.draw(partial, n=1)):
            np.testing.assert_allclose(filled[name], formulas(filled)[name], rtol=1e-9)


def test_a_constant_bound_on_a_derived_column_binds_its_inputs():
    table = pd.DataFrame(np.sort(np.random.default_rng(0).random((300, 2))), columns=["paid", "owed"])
    table = hidden(table, 0.4).assign(left=np.nan)
    model = vadfast.fit(table, derived={"left": "owed - paid"}, bounds={"left": (0, None)}, **TINY)
    for filled in model.draw(table, n=3):
        assert (filled["left"] >= 0).all()
        np.testing.assert_allclose(filled["left"], filled["owed"] - filled["paid"], atol=1e-9)


def test_a_date_in_a_string_is_not_a_subtraction(incomes):
    with pytest.raises(ValueError, match="a date, time or duration"):
        vadfast.fit(incomes[0], bounds={"day": (None, "2024-10-10")}, **TINY)


@pytest.mark.parametrize("skipped_together", [False, True])
def test_an_empty_follow_up_counts_against_its_condition_as_much_as_it_should(skipped_together):
    random = np.random.default_rng(0)
    smokes, lost = random.random((2, 3000)) < [[0.3], [0.4]]
    unanswered = lost if skipped_together else random.random(3000) < 0.2
    table = pd.DataFrame(
        {"x": random.normal(size=3000), "smokes": pd.Series(smokes, dtype="boolean").mask(lost)}
    )
    table["daily"] = np.where(smokes & ~unanswered, random.poisson(9, 3000), np.nan)
    draws = vadfast.fit(table, where={"daily": "smokes"}, **TINY).draw(table, n=5)
    # Ignoring the empty follow-up gives 0.47 in the first case, and always counting it 0.08 in the second.
    drawn = pd.concat(draws).loc[np.flatnonzero(lost), "smokes"]
    assert drawn.mean() == pytest.approx(smokes[~lost].mean(), abs=0.04)


def test_other_columns_agree_with_a_cell_that_a_rule_has_moved():
    random = np.random.default_rng(0)
    x = random.normal(size=ROWS)
    table = pd.DataFrame(
        {"x": x, "twice": 2 * x + 0.05 * random.normal(size=ROWS), "cap": 5 + random.random(ROWS)}
    )
    table.loc[ROWS - 1, "cap"] = -2
    table.loc[ROWS - 1, ["x", "twice"]] = np.nan
    model = vadfast.fit(table, bounds={"x": (None, "cap")}, **QUICK)
    for filled in (model.impute(table), *model.draw(table, n=5)):
        row = filled.iloc[-1]
        assert row["x"] <= -2
        assert row["twice"] == pytest.approx(2 * row["x"], abs=0.4)


def test_an_array_names_its_columns_by_place_and_an_empty_one_can_be_derived():
    X = np.column_stack([np.random.default_rng(0).normal(size=(50, 2)), np.full(50, np.nan)])
    X[::5, 0] = np.nan
    filled = vadfast.VADImputer(derived={2: "x0 * `1`"}, **TINY).fit_transform(X)
    np.testing.assert_array_equal(filled[:, 2], filled[:, 0] * filled[:, 1])
    assert not np.isnan(filled).any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"derived": {"age": "bmi", "bmi": "weight"}, "bounds": {"weight": ("age", None)}},
            ValueError,
            "cycle",
        ),
        ({"where": {"age": "age > 3"}}, ValueError, "cycle, 'age' -> 'age'"),
        ({"where": {"pay": "age > 3"}}, ValueError, "where names column 'pay'"),
        ({"bounds": {"age": (0, "oldest")}}, ValueError, r"bounds\['age'\] names column 'oldest'"),
        ({"bounds": {"sex": (0, "age")}}, ValueError, "'category'"),
        ({"derived": {"sex": "age"}}, ValueError, "gives a number, but the column holds a text"),
        ({"derived": {"class": "'x' if age else 'low'"}}, ValueError, "can give 'x'"),
        ({"where": "age > 3"}, TypeError, "where must be a dict"),
        ({"where": {"bmi": lambda row: True}}, TypeError, "an expression in a string"),
    ],
)
def test_a_wrong_rule_is_refused_before_training(people, monkeypatch, options, error, message):
    monkeypatch.setattr("vadfast.fitting.train", None)
    with pytest.raises(error, match=message):
        vadfast.fit(people, **options)


@pytest.fixture(scope="module")
def incomes():
    random = np.random.default_rng(0)
    income = random.normal(50_000, 8000, ROWS)
    table = pd.DataFrame({"income": income, "spent": income / 2 + random.normal(0, 500, ROWS)})
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(300, size=ROWS), "D")
    table = hidden(
        table.assign(rooms=random.integers(20, 60, ROWS), day=day, town=random.choice(list("abc"), ROWS)), 0.4
    )
    return table, vadfast.fit(table, **QUICK)


def test_a_shift_moves_the_gaps_and_carries_through(incomes):
    table, model = incomes
    shift = {"income": -5000, "rooms": 0.5, "day": timedelta(days=7)}
    plain, shifted = (pd.concat(model.draw(table, n=8, shift=each)) for each in (None, shift))
    gaps, moved = pd.concat([table.isna()] * 8), shifted.drop(columns="town") - plain.drop(columns="town")
    np.testing.assert_allclose(moved["income"], -5000 * gaps["income"])
    assert (moved["day"].dt.days == 7 * gaps["day"]).all()
    assert set(moved["rooms"]) == {0, 1}
    assert moved["rooms"][gaps["rooms"]].mean() == pytest.approx(0.5, abs=0.06)
    assert moved["spent"][gaps["spent"] & gaps["income"]].mean() == pytest.approx(-2500, abs=250)
    assert (moved["spent"][~gaps["spent"]] == 0).all()
    pd.testing.assert_frame_equal(model.draw(table, n=1, shift={"income": 0})[0], plain[:ROWS])


@pytest.mark.parametrize(
    ("shift", "message"),
    [({"pay": 1}, "names column 'pay'"), ({"town": 1}, "'category'"), ({"income": np.nan}, "finite number")],
)
def test_a_wrong_shift_is_refused(incomes, shift, message):
    with pytest.raises(ValueError, match=message):
        incomes[1].draw(incomes[0], shift=shift)


def test_a_shift_keeps_the_rules(model, people):
    assert_obeys(model.draw(people, n=1, shift={"weight": 10, "babies": 2})[0])
    with pytest.raises(ValueError, match="which is derived"):
        model.draw(people, shift={"bmi": 1})


def test_the_report_points_out_what_needs_a_rule(model, people):
    table = people.assign(person_id=np.arange(ROWS) // 2)
    plain = vadfast.fit(table, kinds={"person_id": "passthrough"}, **TINY).report(table).html
    assert (
        "&#x27;pregnancies&#x27;, &#x27;babies&#x27; are empty wherever &#x27;sex&#x27; is &#x27;m&#x27;"
        in plain
    )
    assert "repeats: 600 rows have 300 values" in plain
    assert "empty wherever" not in model.report(people).html

    line = pd.DataFrame(
        {"t": np.arange(200) + 0.5, "y": np.where(np.arange(200) < 100, np.arange(200) + 0.25, np.nan)}
    )
    assert "Some fills of &#x27;y&#x27; lie beyond" in vadfast.fit(line, **TINY).report(line).html


@pytest.mark.parametrize(
    "rule", [{"derived": {"hours": "(came - left) / hours(1)"}}, {"bounds": {"came": ("left", None)}}]
)
def test_a_rule_across_time_zones_is_refused_and_one_within_a_zone_is_right(rule):
    left = pd.Series(pd.date_range("2024-06-01", periods=40, freq="5h", tz="Europe/London"))
    trips = pd.DataFrame({"left": left, "came": left + timedelta(hours=7), "hours": [np.nan] + [7.0] * 39})
    with pytest.raises(ValueError, match="mixes the time zones 'America/New_York'"):
        vadfast.fit(trips.assign(came=trips["came"].dt.tz_convert("America/New_York")), **rule, **TINY)
    assert vadfast.fit(trips, **rule, **TINY).impute(trips)["hours"][0] == 7


@pytest.mark.parametrize("derived", [{"hours": "(came - left) / hours(1)"}, {"came": "left + hours(hours)"}])
def test_a_span_is_the_time_that_passes_when_the_clocks_change(derived):
    starts = pd.to_datetime(["2024-03-30 16:00", "2024-10-26 16:00"]).tz_localize("Europe/London")
    left = pd.Series(starts.repeat(30) + pd.to_timedelta(7 * np.arange(60), "min"))
    hours = 12.0 + np.arange(60) % 5
    trips = pd.DataFrame({"left": left, "came": left + pd.to_timedelta(hours, "h"), "hours": hours})
    partial = trips.mask(np.arange(60)[:, None] % 6 == np.arange(3))
    model = vadfast.fit(partial, derived=derived, **TINY)
    for filled in (model.impute(partial), *model.draw(partial, n=1)):
        pd.testing.assert_frame_equal(filled, trips)


def test_local_midnights_stay_whole_days_apart():
    days = pd.Series(pd.date_range("2024-03-01", periods=47, tz="Europe/London"))
    stays = pd.DataFrame({"came": days[:40], "left": days.shift(-7)[:40], "nights": np.nan})
    model = vadfast.fit(stays, derived={"nights": "(left - came) / days(1)"}, **TINY)
    assert (model.impute(stays)["nights"] == 7).all()
