"""What holds in every observed row holds in the fills and draws, although nobody said so."""

import pickle

import numpy as np
import pandas as pd
import pytest

import vadfast
from benchmarks.validity.rules import without_rules
from tests.tables import QUICK, TINY

ROWS = 600


def hidden(table, share=0.2, seed=1):
    return table.mask(np.random.default_rng(seed).random(table.shape) < share)


def prices(random):
    path = 50 + random.normal(0, 0.3, (ROWS, 16)).cumsum().reshape(ROWS, 16)
    table = pd.DataFrame({"a": path[:, 0], "b": path.max(1), "c": path.min(1), "d": path[:, -1]}).round(2)
    return table, "c <= a <= b and c <= d <= b"


def temperatures(random):
    low = random.normal(8, 8, ROWS)
    return pd.DataFrame(
        {"temp_min": low, "temp_max": low + random.gamma(6, 1.2, ROWS)}
    ), "temp_min <= temp_max"


def spans(random):
    came = random.normal(40, 10, ROWS)
    return pd.DataFrame({"came": came, "left": came + random.exponential(4, ROWS)}), "came <= left"


def successes(random):
    tried = random.poisson(4, ROWS)
    return pd.DataFrame({"tried": tried, "won": random.binomial(tried, 0.6)}), "won <= tried"


def counts(random):
    parts = pd.DataFrame(random.poisson([20, 6, 0.5], (ROWS, 3)), columns=["a", "b", "c"])
    return parts.assign(every=parts.sum(axis=1), other=random.normal(size=ROWS)), "a + b + c == every"


def subtotals(random):
    parts = pd.DataFrame(random.gamma(2, [10, 200, 30, 5], (ROWS, 4)).round(2), columns=list("abcd"))
    table = parts.assign(ab=parts["a"] + parts["b"], total=parts.sum(axis=1)).round(2)
    return table, "abs(a + b - ab) < 1e-6 and abs(ab + c + d - total) < 1e-6"


def profits(random):
    table = pd.DataFrame({"sales": random.lognormal(5, 0.5, ROWS), "cost": random.lognormal(5, 0.3, ROWS)})
    return table.assign(profit=table["sales"] - table["cost"]), "abs(sales - cost - profit) < 1e-6"


def shares(random):
    table = pd.DataFrame(100 * random.dirichlet([4, 2, 1], ROWS), columns=["sand", "silt", "clay"])
    return table.round(1), "abs(sand + silt + clay - 100) < 0.151 and sand >= 0 and silt >= 0 and clay >= 0"


def dummies(random):
    table = pd.DataFrame(np.eye(4, dtype=int)[random.integers(4, size=ROWS)], columns=list("abcd"))
    return table, "a + b + c + d == 1"


def pregnancies(random):
    sex = random.choice(["f", "m"], ROWS)
    table = pd.DataFrame({"sex": sex, "height": random.normal(165, 7, ROWS) + 12 * (sex == "m")})
    is_pregnant = (sex == "f") & (random.random(ROWS) < 0.3)
    return table.assign(pregnant=np.where(is_pregnant, "yes", "no")), "sex == 'f' or pregnant == 'no'"


def smokers(random):
    smokes = random.random(ROWS) < 0.3
    table = pd.DataFrame({"smokes": smokes * 1, "daily": smokes * (1 + random.poisson(12, ROWS))})
    return table.assign(
        packs=smokes * random.gamma(2, 4, ROWS)
    ), "(smokes == 1) == (daily > 0) == (packs > 0)"


def drivers(random):
    age = random.integers(5, 70, ROWS)
    drives = np.where((age >= 17) & (random.random(ROWS) < 0.7), "yes", "no")
    return pd.DataFrame({"age": age, "drives": drives}), "age >= 17 or drives == 'no'"


def grades(random):
    score = random.normal(65, 15, ROWS)
    grade = np.array(list("FCBA"))[np.digitize(score, [50, 65, 80])]
    return pd.DataFrame({"score": score, "grade": grade}), "(score >= 50) == (grade != 'F')"


def menus(random):
    plan = random.choice(["free", "plus", "pro"], ROWS)
    paid = random.choice(["card", "invoice", "transfer"], ROWS)
    table = pd.DataFrame(
        {"plan": plan, "paid": np.where((plan == "plus") & (paid == "invoice"), "card", paid)}
    )
    return table, "plan != 'plus' or paid != 'invoice'"


def proportions(random):
    z = random.normal(size=ROWS)
    return pd.DataFrame(
        {"z": z, "p": 1 / (1 + np.exp(-1.5 - 2 * z - random.normal(size=ROWS)))}
    ), "0 <= p <= 1"


def doses(random):
    z = random.normal(size=ROWS)
    dose = np.array([0.125, 0.25, 1.0, 2.5])[np.digitize(z + random.normal(0, 0.5, ROWS), [-1, 0, 1])]
    return pd.DataFrame({"z": z, "dose": dose}), "dose in [0.125, 0.25, 1.0, 2.5]"


def stars(random):
    z = random.normal(size=ROWS)
    rating = ((7.2 + 1.6 * z + random.normal(size=ROWS)).round() / 2).clip(0.5, 5)
    return pd.DataFrame({"z": z, "rating": rating}), "rating % 0.5 == 0 and 0.5 <= rating <= 5"


TABLES = [prices, temperatures, spans, successes, counts, subtotals, profits, shares, dummies, pregnancies]
TABLES += [smokers, drivers, grades, menus, proportions, doses, stars]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("make", TABLES)
def test_a_rule_is_found_and_kept(make, seed):
    full, rule = make(np.random.default_rng(seed))
    assert full.eval(rule).all()
    table = hidden(full)
    model = vadfast.fit(table, **TINY)
    for filled in (model.impute(table), *model.draw(table, n=3), model.sample(300)):
        assert filled.notna().all(axis=None)
        assert filled.eval(rule).all(), model.rules


def test_rules_are_listed_in_words_and_can_be_switched_off():
    table = hidden(
        pd.concat([each(np.random.default_rng(0))[0] for each in (counts, spans, drivers)], axis=1)
    )
    rules = vadfast.fit(table, bounds={"other": (-9, None)}, where={"drives": "came > 0"}, **TINY).rules
    assert rules == [
        "drives is asked where came > 0",
        "other >= -9",
        "every == a + b + c",
        "came <= left",
        "if drives == 'yes' then age > 16",
    ]
    assert vadfast.fit(table, find_rules=False, **TINY).rules == []
    assert vadfast.fit(table, preset="paper", epochs=1).rules == []
    with pytest.raises(TypeError, match="find_rules must be True or False"):
        vadfast.fit(table, find_rules="no")


def test_tables_with_no_rule_get_none():
    tables = filter(lambda table: len(table) < 1500, map(without_rules, range(1000, 1030)))
    assert sum(bool(vadfast.fit(table, **TINY).rules) for table in tables) <= 1


def test_copies_of_rows_are_no_evidence():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal([0, 2.5, 0, 0, 0], 1, (25, 5)), columns=list("abcde")).query("a < b")
    assert vadfast.fit(pd.concat([table] * 40), **TINY).rules == []


@pytest.fixture(scope="module")
def summed():
    table = hidden(counts(np.random.default_rng(0))[0])
    return table, vadfast.fit(table, **TINY)


def test_a_found_rule_gives_way_to_a_new_row_that_breaks_it(summed):
    _, model = summed
    rows = pd.DataFrame({"a": [15, 30, 20], "b": [5, np.nan, np.nan], "c": 0, "every": [39, 20, 27]})
    for filled in (model.impute(rows := rows.assign(other=np.nan)), *model.draw(rows, n=2)):
        assert filled["every"].tolist() == [39, 20, 27]
        assert filled["b"][1] >= 0
        assert filled["b"][2] == 7


def test_a_found_rule_gives_way_to_the_users(summed):
    table, _ = summed
    model = vadfast.fit(table, bounds={"b": (None, 4)}, **TINY)
    for filled in (model.impute(table), *model.draw(table, n=2)):
        assert filled["b"][table["b"].isna()].max() == 4


def test_found_rules_are_saved_and_an_update_drops_those_that_it_breaks(summed, tmp_path):
    table, model = summed
    model.save(tmp_path / "model")
    for copy in (vadfast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.rules == model.rules == ["every == a + b + c"]
        pd.testing.assert_frame_equal(copy.draw(table, n=1)[0], model.draw(table, n=1)[0])
    assert copy.partial_fit(table[:50]).rules == model.rules
    assert copy.partial_fit(table[:50].assign(every=table["every"] + 1)).rules == []


def test_a_row_under_found_rules_does_not_depend_on_its_batch(summed):
    table, model = summed
    whole, part = model.draw(table[:90], n=3)[1], model.draw(table[50:90], n=2, row_offset=50)[1]
    pd.testing.assert_frame_equal(part, whole[50:], rtol=1e-4)
    pd.testing.assert_frame_equal(model.impute(table[50:90]), model.impute(table[:90])[50:], rtol=1e-4)


def test_a_rule_is_checked_against_the_rows_that_training_leaves_out(monkeypatch):
    monkeypatch.setattr("vadfast.sources.training_data.most_rows", lambda _: 200)
    table = pd.concat([spans(np.random.default_rng(seed))[0] for seed in range(3)], ignore_index=True)
    assert vadfast.fit(table, **TINY).rules == ["came <= left"]
    table.loc[777] = 40, 39.9
    assert vadfast.fit(table, **TINY).rules == []


def test_draws_follow_the_data_near_a_bound_and_do_not_pile_up_on_it():
    full, _ = spans(np.random.default_rng(0))
    table = hidden(full, 0.3)
    drawn = pd.concat(vadfast.fit(table, **QUICK).draw(table, n=10)).loc[table.isna().any(axis=1)]
    stay = drawn["left"] - drawn["came"]
    assert (stay < 0.01).mean() < 0.01
    assert stay.mean() == pytest.approx(4, rel=0.15)


def test_a_named_percentage_stays_one_where_its_highest_values_are_missing():
    random = np.random.default_rng(0)
    wealth = random.normal(size=ROWS)
    table = pd.DataFrame({"wealth": wealth, "insured %": (70 + 16 * wealth + random.normal(0, 4, ROWS))})
    table.loc[table["insured %"] > 92, "insured %"] = np.nan
    model = vadfast.fit(table, **TINY)
    assert max(each["insured %"].max() for each in (model.impute(table), *model.draw(table, n=3))) <= 100


@pytest.mark.parametrize("white", [1, 255])
def test_pixels_stay_within_their_scale(white):
    random, (y, x) = np.random.default_rng(0), np.mgrid[:8, :8]
    centres = random.uniform(2, 5, (2, 400, 1, 1))
    images = white * np.exp(-((x - centres[0]) ** 2 + (y - centres[1]) ** 2) / 5)
    corners = random.integers(5, size=(2, 400, 1, 1))
    holes = (np.abs(x - corners[0] - 1.5) < 2) & (np.abs(y - corners[1] - 1.5) < 2)
    X = np.where(holes, np.nan, images).reshape(400, -1)
    model = vadfast.fit(X, **TINY)
    for filled in (model.impute(X), *model.draw(X, n=2)):
        assert 0 <= filled.min() <= filled.max() <= white


@pytest.mark.parametrize("sign", [1, -1])
def test_a_meter_never_runs_backwards(sign):
    random, steps = np.random.default_rng(0), 150
    table = pd.DataFrame({"meter": np.repeat(list("abcd"), steps), "day": np.tile(np.arange(steps), 4)})
    full = 1000 + sign * random.gamma(1.5, [[1], [3], [0.5], [2]], (4, steps)).cumsum(1).ravel()
    table["reading"] = np.where((random.random(len(full)) < 0.2) | (table["day"] // 10 == 7), np.nan, full)
    table = table.sample(frac=1, random_state=0)
    model = vadfast.fit(table, groups="meter", time="day", **QUICK)
    assert model.rules == [f"reading never {'falls' if sign > 0 else 'rises'} over time"]
    fills = [each.sort_index() for each in (model.impute(table), *model.draw(table, n=3))]
    for filled in fills:
        assert (sign * filled.groupby("meter")["reading"].diff().dropna() >= 0).all()
    line = (
        table.sort_index()
        .groupby("meter")["reading"]
        .transform(pd.Series.interpolate, limit_direction="both")
    )
    assert np.std(fills[0]["reading"] - full) < 1.25 * np.std(line - full)

    reset = (
        table.query("meter == 'a'")
        .sort_index()[:5]
        .assign(reading=1000 + sign * np.r_[9, np.nan, 1, np.nan, 2])
    )
    assert 1 <= sign * (model.impute(reset)["reading"].iloc[3] - 1000) <= 2


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_persons_many_rows_are_no_evidence_for_a_rule(is_shuffled):
    for seed in range(3):
        random = np.random.default_rng(seed)
        people = pd.DataFrame({"region": random.choice(list("NESW"), 30), "age": random.normal(50, 10, 30)})
        people["arm"], people["bmi"] = random.choice(["drug", "placebo"], 30), random.normal(27, 4, 30)
        table = people.loc[people.index.repeat(20)].assign(y=random.normal(size=ROWS))
        if is_shuffled:
            table = table.reset_index(names="person").sample(frac=1, random_state=seed)
        assert vadfast.fit(table, groups="person" if is_shuffled else None, **TINY).rules == []


def test_random_walks_that_happen_not_to_cross_have_no_order():
    for seed in range(3):
        walks = np.random.default_rng(seed).normal(size=(ROWS, 6)).cumsum(0) + 15 * np.arange(6)
        assert vadfast.fit(walks, **TINY).rules == []


def test_found_rules_that_conflict_in_a_new_row_leave_it_a_likely_fill():
    area = np.random.default_rng(0).uniform(25, 175, ROWS)
    table = pd.DataFrame(
        {"area": area, "rooms": np.ceil(area / 25), "style": np.where(area > 75, "house", "flat")}
    )
    new = pd.DataFrame({"area": [70.0], "rooms": [np.nan], "style": ["house"]})
    assert vadfast.fit(table, **QUICK).impute(new)["rooms"].item() in (3, 4)
