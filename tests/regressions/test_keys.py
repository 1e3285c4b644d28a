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


def test_a_column_named_as_an_identifier_is_not_stored(tmp_path):
    table, mean = clinics(150, "patient_id")
    model = vadfast.fit(table, **TINY)
    model.save(tmp_path / "model")
    assert b"clinic" not in (tmp_path / "model").read_bytes()
    assert error(model.impute(table), table, mean) > 0.8


def test_a_level_of_under_three_rows_is_not_stored(tmp_path):
    table, _ = clinics(150)
    table.loc[:1, "site"] = "Dr Rare's practice"
    vadfast.fit(table, **TINY).save(tmp_path / "model")
    assert b"Rare" not in (tmp_path / "model").read_bytes()
