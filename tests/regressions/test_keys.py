"""Categories with many levels, such as sites, predict the other columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import vadfast
from tests.tables import TINY

pytestmark = pytest.mark.filterwarnings("ignore:these columns are passed through")


def clinics(count, name="site", rows=3000):
    """The table, and the mean of each row's score. A site's effect and the noise have a std of 1 and 0.5."""
    random = np.random.default_rng(count)
    site, x = random.integers(count, size=rows), random.normal(size=rows)
    mean = x + random.normal(size=count)[site]
    score = np.where(random.random(rows) < 0.3, np.nan, mean + 0.5 * random.normal(size=rows))
    return pd.DataFrame({name: [f"clinic {each}" for each in site], "x": x, "score": score}), mean


def error(filled, table, mean):
    return np.sqrt(np.mean((filled.score - mean)[table.score.isna()] ** 2))


@pytest.fixture(scope="module")
def fitted():
    table, mean = clinics(150)
    return vadfast.fit(table, **TINY), table, mean


@pytest.mark.parametrize("count", [64, 65, 100, 101, 250])
def test_no_number_of_levels_switches_a_site_off(count):
    table, mean = clinics(count)
    model = vadfast.fit(table, effort="fast")
    assert error(model.impute(table), table, mean) < 0.3
    drawn = np.array([each.score - mean for each in model.draw(table, n=5)])[:, table.score.isna()]
    assert 0.48 < drawn.std() < 0.65


def test_a_saved_model_knows_the_site_of_a_row_alone(fitted, tmp_path):
    model, table, _ = fitted
    model.save(tmp_path / "model")
    loaded, rows = vadfast.load(tmp_path / "model"), table[table.score.isna()][:5]
    alone = [loaded.impute({"site": row.site, "x": row.x})["score"] for row in rows.itertuples()]
    assert_allclose(alone, model.impute(rows).score, atol=1e-5, equal_nan=False)


def test_an_unseen_site_or_none_at_all_is_average(fitted, tmp_path):
    model, table, _ = fitted
    rows = pd.DataFrame({"x": [-1.0, 1.0], "score": np.nan})
    filled = model.impute(rows)
    assert_allclose(
        filled.score,
        np.polyval(np.polyfit(*table.dropna().to_numpy()[:, 1:].astype(float).T, 1), [-1, 1]),
        atol=0.2,
    )
    assert_frame_equal(model.impute(rows.assign(site="new")), filled.assign(site="new"), atol=1e-6)
    rows.to_parquet(tmp_path / "rows.parquet")
    assert_allclose(
        model.impute(tmp_path / "rows.parquet")["score"], filled.score, atol=1e-6, equal_nan=False
    )


def test_a_file_is_filled_as_its_frame_is(fitted, tmp_path):
    _, table, mean = fitted
    table.to_csv(tmp_path / "rows.csv", index=False)
    filled = vadfast.fit(tmp_path / "rows.csv", **TINY).impute(tmp_path / "rows.csv").to_pandas()
    assert error(filled, table, mean) < 0.3
    assert filled.site.tolist() == table.site.tolist()


def sites_with_effects(seed):
    random = np.random.default_rng(seed)
    site = random.integers(120, size=2400)
    return random, pd.DataFrame({"site": [f"site {each}" for each in site]}), random.normal(size=120)[site]


def within_sites(table):
    return table[["x", "y"]] - table.groupby("site").transform("mean")


def slope_within_sites(tables):
    within = pd.concat(map(within_sites, tables))
    return np.polyfit(within.x, within.y, 1)[0]


@pytest.mark.parametrize("gaps", ["in y", "in both", "in one or the other"])
@pytest.mark.parametrize("related", ["between sites", "within sites"])
def test_draws_keep_the_slope_within_sites(related, gaps):
    """The slopes within sites are 0 and 0.8, and over all the rows they are 0.8 and 0.16."""
    random, table, effect = sites_with_effects(0)
    x, y = 0.5 * random.normal(size=(2, 2400))
    other = random.normal(size=120)[pd.factorize(table.site)[0]]
    table["x"], table["y"] = effect + x, y + (effect if related == "between sites" else other + 0.8 * x)
    lacks_x, lacks_y = random.random((2, 2400)) < [[0.4 * (gaps != "in y")], [0.4]]
    if gaps == "in one or the other":  # so that each column predicts the other's gaps
        lacks_y = ~lacks_x & (random.logistic(size=2400) < table.x)
    holed = table.assign(x=table.x.mask(lacks_x), y=table.y.mask(lacks_y))
    drawn = vadfast.fit(holed, effort="fast").draw(holed, n=5)
    most = 0.15 if gaps == "in one or the other" else 0.1  # there, six seeds are off by up to 0.11
    assert abs(slope_within_sites(drawn) - slope_within_sites([table])) < most
    assert within_sites(drawn[0]).y.std() == pytest.approx(within_sites(table).y.std(), rel=0.1)


def test_sites_that_seldom_answer_are_not_taken_for_those_that_do():
    """The observed cells' mean is 0.6 too low."""
    random, table, effect = sites_with_effects(1)
    truth = effect + 0.5 * random.normal(size=2400)
    table["x"] = random.normal(size=2400)
    table["y"] = np.where(random.logistic(size=2400) < 2 * effect, np.nan, truth)
    drawn = vadfast.fit(table, effort="fast").draw(table, n=5)
    assert pd.concat(drawn).y.mean() == pytest.approx(truth.mean(), abs=0.1)


def test_an_update_with_some_sites_keeps_the_others():
    table, mean = clinics(150)
    model, is_early = vadfast.fit(table, effort="fast"), table.site < "clinic 3"
    model.partial_fit(table[is_early])
    assert error(model.impute(table[~is_early]), table[~is_early], mean[~is_early]) < 0.3


@pytest.mark.parametrize("name", ["patient_id", "Patient name"])
def test_a_column_that_names_people_is_not_stored(name, tmp_path):
    table, mean = clinics(150, name)
    model = vadfast.fit(table, **TINY)
    model.save(tmp_path / "model")
    assert b"clinic" not in (tmp_path / "model").read_bytes()
    assert error(model.impute(table), table, mean) > 0.8


def test_a_level_of_under_three_rows_is_not_stored(tmp_path):
    table, _ = clinics(150)
    table.loc[:1, "site"] = "Dr Rare's practice"
    vadfast.fit(table, **TINY).save(tmp_path / "model")
    assert b"Rare" not in (tmp_path / "model").read_bytes()


@pytest.mark.parametrize("seed", range(2))
def test_updates_with_new_sites_do_not_spoil_the_old_sites_effects(seed):
    def rows(count, first, sites, turn):
        world, random = np.random.default_rng(seed), np.random.default_rng([seed, turn])
        site, x = first + random.integers(sites, size=count), random.normal(size=count)
        effect, *traits = world.normal(size=(4, 300))[:, site]
        y = 3 * effect + x + 0.3 * random.normal(size=count)
        table = pd.DataFrame(np.array(traits).T + 0.1 * random.normal(size=(count, 3))).add_prefix("trait")
        return table.assign(site=[f"site {each}" for each in site], x=x, y=y)

    def error():
        return (model.draw(old.assign(y=np.nan), n=1)[0].y - old.y).std()

    model, old = vadfast.fit(rows(2000, 0, 150, 1), effort="fast"), rows(2000, 0, 150, 2)
    before = error()
    for turn in range(3):
        model.partial_fit(rows(400, 150 + 20 * turn, 20, 3 + turn))
    assert error() < 1.15 * before
