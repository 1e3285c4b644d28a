"""Columns that are not what their type suggests."""

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.tables import TINY
from vadfast.data.schema import Column, Schema
from vadfast.data.values.codes import find_codes
from vadfast.sources.schema_merge import merge_schemas

ROWS = 300
POSTCODES = np.random.default_rng(0).choice(np.arange(10_000, 99_999), 250)


def table(name, values):
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"x": random.normal(size=ROWS), name: random.choice(values, ROWS).astype(float)})
    frame.loc[::5, name] = np.nan
    return frame


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("region", [11, 21, 35, 52, 91], "category"),
        ("answer", [1, 2, 3, 4, 5, 45], "category"),
        ("band", [2500, 7500, 15000, 40000], "integer"),
        ("dose", [10, 20, 30], "integer"),
        ("area", POSTCODES[:40], "integer"),
        ("ZipCode", POSTCODES[:40], "category"),
        ("zip_population", POSTCODES[:40], "integer"),
        ("lines_of_code", POSTCODES[:40], "integer"),
        ("postcode", POSTCODES, "integer"),
    ],
)
def test_codes_are_filled_only_with_values_that_occur(tmp_path, name, values, kind):
    frame = table(name, values)
    vadfast.fit(frame, **TINY).save(tmp_path / "model")
    model = vadfast.load(tmp_path / "model")
    assert model.schema[name] == kind
    for result in (model.impute(frame), *model.draw(frame, n=3), model.sample(50)):
        assert set(result[name]) <= set(frame[name].dropna())


def test_codes_keep_to_their_bounds():
    frame = table("region", [11, 21, 35, 52, 91])
    model = vadfast.fit(frame, bounds={"region": (22, 80)}, **TINY)
    assert set(pd.concat(model.draw(frame, n=3))["region"][frame["region"].isna()]) == {35, 52}


@pytest.mark.parametrize("rows", [40, 400, 40_000])
def test_counts_and_amounts_are_not_codes(rows):
    random = np.random.default_rng(0)
    for values in (
        random.integers(18, 90, rows),
        random.poisson(3, rows),
        random.lognormal(2, 1, rows).round(),
        random.normal(50_000, 20_000, rows).round(),
        1000 * random.integers(10, 60, rows),
        random.integers(1, 10**5, rows) * (random.random(rows) < 0.08),
    ):
        assert find_codes(values.astype(float), ["x"]) == ()


def test_ranks_agree_where_only_some_see_codes():
    codes, plain = Column("a", "category", (1, 40)), Column("a", "integer")
    assert merge_schemas([Schema((codes,), True), Schema((plain,), True)]).columns == (plain,)


def test_the_zero_that_pandas_reads_from_sas_is_whole():
    frame = table("children", [5.397605346934028e-79, 1, 2, 3])
    filled = vadfast.fit(frame, **TINY).impute(frame)["children"]
    assert set(filled[frame["children"].isna()]) <= {0, 1, 2, 3}
    assert filled[frame["children"].notna()].equals(frame["children"].dropna())


@pytest.mark.parametrize("blank", ["", "  "])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_empty_text_is_not_a_category_in_silence(blank, dtype):
    frame = pd.DataFrame({"x": [1.5, 2.5] * 6, "town": pd.Series(["Bonn", "Rome", blank] * 4, dtype=dtype)})
    with pytest.warns(UserWarning, match="empty text counts as a category in 'town'"):
        vadfast.fit(frame, **TINY)
