"""Joined tables: what a store or an hour fixes is filled from the rows that share it."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal
from safetensors.numpy import load_file

import vadfast
from vadfast.data.notices import PassthroughWarning
from vadfast.sources import training_data

QUICK = {"effort": "fast", "epochs": 10}


def sales(rows=6000, stores=400, seed=0):
    """A store fixes its area and town, and a town and a week fix the rain. Nothing there is smooth."""
    world, random = np.random.default_rng(99), np.random.default_rng(seed)
    store, week = random.integers(stores, size=rows), random.integers(30, size=rows)
    town = world.integers(12, size=stores)[store]
    place = world.uniform(0, 100, (stores, 2))[store] + 0.2 * random.normal(size=(rows, 2))
    return pd.DataFrame(
        {
            "store": [f"store {each}" for each in store],
            "town": [f"town {each}" for each in town],
            "area": world.uniform(50, 900, stores).round(2)[store],
            "week": week.astype(float),
            "rain": world.gamma(2, 9, (12, 30)).round(2)[town, week],
            "east": place[:, 0],
            "north": place[:, 1],
        }
    )


def with_gaps(table, seed=1):
    return table.mask(np.random.default_rng(seed).random(table.shape) < 0.1)


@pytest.fixture(scope="module")
def model():
    return vadfast.fit(with_gaps(sales()), **QUICK)


@pytest.fixture(scope="module")
def rows():
    return sales(500, seed=5)


@pytest.mark.parametrize("column", ["area", "town", "rain", "store", "week"])
def test_what_the_other_cells_fix_is_filled_exactly(model, rows, column):
    partial = rows.assign(**{column: rows[column].mask(rows.index >= 0)})
    assert (model.impute(partial)[column] == rows[column]).mean() > 0.95


@pytest.mark.parametrize("column", ["area", "rain"])
def test_draws_agree_with_it(model, rows, column):
    for drawn in model.draw(rows.assign(**{column: np.nan}), n=2):
        assert (drawn[column] == rows[column]).mean() > 0.95


def test_one_group_by_feeds_another(model, rows):
    assert (model.impute(rows.assign(town=None, rain=np.nan)).rain == rows.rain).mean() > 0.9


def test_a_key_is_filled_from_noisy_cells_that_point_to_it(model, rows):
    filled = model.impute(rows.assign(store=None, area=np.nan))
    assert (filled.store == rows.store).mean() > 0.9
    assert model.schema["store"] == "key"
    assert model.history["held_out_error_rate"][0] < 0.1 < 0.9 < model.history["column_mode_error_rate"][0]


def test_a_key_that_nothing_points_to_keeps_its_gaps():
    table = with_gaps(sales(3000)[["store", "week"]].assign(x=np.random.default_rng(3).normal(size=3000)))
    model = vadfast.fit(table, **QUICK)
    for filled in (model.impute(table), *model.draw(table, n=1)):
        assert filled.store.equals(table.store)
        assert filled[["week", "x"]].notna().all().all()


@pytest.mark.parametrize("form", ["object", "category", "polars", "dicts", "csv", "parquet"])
def test_a_key_is_filled_alike_in_every_form(model, rows, form, tmp_path):
    partial = with_gaps(rows)
    wanted = model.impute(partial).store
    if form in ("csv", "parquet"):
        getattr(partial, f"to_{form}")(path := tmp_path / f"rows.{form}", index=False)
        filled = model.impute(path).to_pandas()
    elif form == "dicts":
        filled = pd.DataFrame(model.impute(partial.to_dict("records")))
    elif form == "polars":
        filled = model.impute(pl.from_pandas(partial)).to_pandas()
    else:
        filled = model.impute(partial.astype({"store": form}))
        assert filled.store.dtype == form
    assert filled.store.astype(object).fillna("").tolist() == wanted.fillna("").tolist()
    assert wanted.isna().sum() < partial.store.isna().sum() / 5


def test_an_array_can_have_a_key(rows):
    def numbers(table):
        return np.column_stack([3 * table.store.str[6:].astype(float), table.area, table.east])

    model, truth = vadfast.fit(numbers(sales()), kinds={0: "key"}, bounds=(0, 950), **QUICK), numbers(rows)
    for column in (0, 1):
        filled = model.impute(np.where(np.arange(3) == column, np.nan, truth))
        assert (filled == truth).all(1).mean() > 0.95
    np.testing.assert_array_equal(model.reconstruct(truth)[:, 0], truth[:, 0])


def test_a_row_is_filled_alike_alone_and_by_a_stored_model(model, rows, tmp_path):
    partial = with_gaps(rows)[:40]
    filled = model.impute(partial)
    model.save(tmp_path / "model")
    for stored in (vadfast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_frame_equal(stored.impute(partial), filled, check_exact=True)
    assert_frame_equal(
        pd.concat(model.impute(partial[row : row + 1]) for row in range(40)), filled, atol=1e-4
    )


def test_a_row_that_contradicts_its_level_takes_nothing_from_it():
    random = np.random.default_rng(0)
    hours = random.normal(size=(300, 3)).round(3)
    hours = np.column_stack([hours, hours[:, 1] + 0.1 * random.normal(size=300)])
    table = np.column_stack([hours.repeat(15, axis=0), random.normal(size=4500)])
    model = vadfast.fit(with_gaps(pd.DataFrame(table)).to_numpy(), **QUICK)
    # New hours, each of which shares its first reading with an old one by chance.
    new = np.column_stack([hours[:, 0], random.normal(size=(300, 2)), np.full(300, np.nan), np.zeros(300)])
    assert np.std(model.impute(new)[:, 3] - new[:, 1]) < 0.4  # the old hour's value gives 1.4


@pytest.mark.parametrize("seed", range(2))
def test_a_group_by_is_not_biased_by_gaps_that_depend_on_another_column(seed):
    random = np.random.default_rng(seed)
    site, x = random.integers(200, size=6000), random.normal(size=6000)
    y = 3 * random.normal(size=200)[site] + x + 0.3 * random.normal(size=6000)
    gaps = random.random(6000) < np.where(x > 0, 0.7, 0.1)
    table = np.column_stack([site, x, np.where(gaps, np.nan, y)])  # the site is a plain number
    errors = (vadfast.fit(table, **QUICK).impute(table)[:, 2] - y)[gaps]
    assert abs(errors.mean()) < 0.08  # the site's observed mean is 1 too low
    assert errors.std() < 0.5


def test_a_rare_event_is_not_taken_for_a_constant():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"site": random.integers(300, size=9000), "x": random.normal(size=9000)})
    table["event"] = np.where(random.random(9000) < 0.008, "yes", "no")
    drawn = pd.concat(vadfast.fit(table, **QUICK).draw(table.assign(event=None), n=4))
    has_none = (table.event == "no").groupby(table.site).transform("all")
    assert (drawn.event[has_none] == "yes").mean() > 0.004


def test_unrelated_columns_get_no_group_by():
    table = np.random.default_rng(0).integers(12, size=(5000, 6))
    assert not vadfast.fit(table.astype(float), **QUICK)._ensemble.lookups.each


def test_a_persons_own_values_are_not_stored_under_another_of_them(tmp_path):
    random = np.random.default_rng(0)
    people = pd.DataFrame(random.normal(70, 9, (400, 2)).round(4), columns=["weight", "income"])
    visits = people.loc[people.index.repeat(8)].reset_index(names="patient_id")
    visits["x"] = random.normal(size=3200)

    def stored_share(table, **options):
        vadfast.fit(table, **QUICK, **options).save(tmp_path / "model")
        cells = np.concatenate([each.ravel() for each in load_file(tmp_path / "model").values()])
        return np.isin(people.income, cells).mean()

    with pytest.warns(PassthroughWarning, match="patient_id"):
        assert stored_share(visits) < 0.01
    named = visits.assign(name=visits.patient_id.map("Person {}".format)).drop(columns="patient_id")
    assert stored_share(named, kinds={"name": "passthrough"}) < 0.01
    assert stored_share(visits.drop(columns="patient_id")) > 0.9  # so the check can see them


def test_levels_that_a_subsample_misses_are_learned(monkeypatch):
    monkeypatch.setattr(training_data, "most_rows", lambda columns: 5000)
    random = np.random.default_rng(0)
    product = random.integers(6000, size=48_000)  # most are in the subsample once or never
    effect, x = random.normal(size=6000)[product], random.normal(size=48_000)
    table = pd.DataFrame({"product": [f"p{each}" for each in product], "x": x})
    table["y"] = effect + x + 0.5 * random.normal(size=48_000)
    model = vadfast.fit(table, effort="fast")
    rows = table[:3000].assign(y=np.nan)
    assert np.std(model.impute(rows).y - (effect + x)[:3000]) < 0.3  # without the key, 1
    assert np.std(model.draw(rows, n=1)[0].y - (effect + x)[:3000]) < 0.7  # and 1.5


def test_an_update_adds_levels(model, rows):
    new = sales(3000, stores=60, seed=2)
    new = new.assign(store="new " + new.store, area=new.area + 0.005)
    updated = pickle.loads(pickle.dumps(model)).partial_fit(new)
    for table in (new, rows):
        assert (updated.impute(table.assign(area=np.nan)).area == table.area).mean() > 0.95


def test_a_row_is_not_stored_for_being_repeated():
    once = pd.DataFrame(np.random.default_rng(0).standard_normal((300, 4)).round(3), columns=[*"abcd"])
    lookups = vadfast.fit(once.loc[once.index.repeat(5)], effort="fast")._ensemble.lookups.each
    assert not any(np.isin(each.levels.values, once).mean() > 0.1 for each in lookups)


def test_a_slope_within_levels_is_not_followed_beyond_the_training_range():
    random = np.random.default_rng(0)
    level, step = np.arange(4000) % 200, random.uniform(0, 1, 4000)
    slopes, base = random.uniform(-50, 50, 200), random.uniform(0, 20, 200)
    table = pd.DataFrame({"level": level, "x": slopes[level] + step, "y": base[level] + 10 * step})
    table["y"] += 0.1 * random.standard_normal(4000)
    model = vadfast.fit(table, effort="fast")
    filled = model.impute(table.assign(y=np.nan)).y
    assert (filled - table.y).abs().mean() < 1
    assert model.impute(table.assign(y=np.nan, x=table.x + 5)).y.max() <= table.y.max()


def test_a_repeated_row_with_gaps_is_not_stored():
    once = np.random.default_rng(0).standard_normal((400, 6))
    table = pd.DataFrame(np.tile(once, (8, 1)))
    lookups = vadfast.fit(with_gaps(table), effort="fast")._ensemble.lookups.each
    assert not any(np.isin(each.levels.cells, once).any() for each in lookups)


def test_history_allows_for_a_key_that_is_filled_before_the_gap_that_it_predicts():
    def table(seed):
        rows = sales(seed=seed)[["store", "area"]]
        level = np.random.default_rng(0).normal(0, 3, 400)[rows.store.str[6:].astype(int)]
        return rows.assign(y=level + 0.3 * np.random.default_rng(seed + 9).standard_normal(len(rows)))

    model, truth = vadfast.fit(with_gaps(table(0)), **QUICK), table(1)
    shown = with_gaps(truth, 2)
    real = np.sqrt(((model.impute(shown).y - truth.y)[shown.y.isna()] ** 2).mean())
    assert model.history["held_out_rmse"][2] == pytest.approx(real, rel=0.35)
