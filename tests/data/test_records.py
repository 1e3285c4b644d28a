"""Dicts as rows, and the quick way for a few rows, which must give what the usual way gives."""

import copy
import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import vadfast
from tests.tables import TINY, correlated
from vadfast.data.frames import objects
from vadfast.data.notices import UnseenCategoryWarning

Z = correlated(rows=120, columns=7)
WHOLE = pd.DataFrame(
    {
        "size": Z[:, 0],
        "count": (3 * Z[:, 1]).round(),
        "side": np.where(Z[:, 2] > 0, "left", "right"),
        "band": pd.cut(Z[:, 3], 3, labels=["low", "middle", "high"]),
        "paid": pd.array(Z[:, 4] > 0, "boolean"),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta((30 * Z[:, 5]).round(), "D"),
        "small": Z[:, 6].astype(np.float32),
    }
)
FRAME = WHOLE.mask(np.random.default_rng(0).random(WHOLE.shape) < 0.3)
RECORDS = pa.Table.from_pandas(FRAME).to_pylist()


@pytest.fixture(scope="module")
def model():
    return vadfast.fit(FRAME, **TINY)


@pytest.mark.parametrize("rows", [slice(0, 1), slice(5, 6), slice(10, 40)], ids=str)
@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame.copy, pd.DataFrame.convert_dtypes, lambda x: x.astype(object), pl.from_pandas, pa.table],
    ids=["pandas", "nullable", "objects", "polars", "arrow"],
)
def test_a_few_rows_get_what_the_usual_way_gives(model, convert, rows, monkeypatch):
    few = convert(FRAME.iloc[rows])
    quick = model.impute(few)
    monkeypatch.setattr(objects, "MOST_ROWS", 0)
    if isinstance(few, pd.DataFrame):
        pd.testing.assert_frame_equal(quick, model.impute(few), check_exact=True)
    else:
        assert quick.equals(usual := model.impute(few))
        assert quick.schema == usual.schema


@pytest.mark.parametrize("rows", [20, 120])
def test_dicts_get_a_frames_fills_and_are_not_changed(model, rows):
    given = copy.deepcopy(RECORDS[:rows])
    filled = model.impute(given)
    assert given == RECORDS[:rows]
    wanted = pa.Table.from_pandas(model.impute(FRAME[:rows])).to_pylist()
    assert filled == [row | {"small": pytest.approx(row["small"], rel=1e-6)} for row in wanted]
    assert model.impute(given[7]) == filled[7]


def test_an_absent_key_is_a_gap_and_an_unknown_one_passes_through(model):
    row = {"request": [1, 2], "size": 0.25, "side": None, "count": float("nan")}
    filled = model.impute(row)
    assert set(filled) == {*row, *FRAME}
    assert (filled["request"], filled["size"]) == ([1, 2], 0.25)
    kinds = {"count": int, "side": str, "band": str, "paid": bool, "small": float, "day": datetime.datetime}
    assert all(isinstance(filled[name], kind) for name, kind in kinds.items())
    assert json.loads(json.dumps(filled | {"day": None}))["count"] == filled["count"]
    assert set(model.impute({})) == set(FRAME)


def test_quoted_numbers_are_read_and_come_back_as_they_were(model):
    filled = model.impute([{"size": "0.25"}, {"size": 0.25}])
    assert filled[0] == filled[1] | {"size": "0.25"}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("size", [1, np.float16(1.5), Decimal("0.25"), True, Decimal("NaN"), np.float32("nan")]),
        ("paid", [True, 0, 1.0, np.False_]),
        ("day", [datetime.date(2024, 1, 2), datetime.datetime(2024, 1, 2, 20), np.datetime64("2024-01-09")]),
        (
            "day",
            [np.datetime64("NaT", "s"), pd.NaT, pd.Timestamp("2024-01-03"), datetime.datetime(2024, 1, 5)],
        ),
    ],
)
@pytest.mark.parametrize("most_rows", [0, 64])
def test_a_cell_is_read_alike_whatever_types_the_other_rows_hold(model, name, cells, most_rows, monkeypatch):
    monkeypatch.setattr(objects, "MOST_ROWS", most_rows)
    rows = [{name: cell} for cell in cells]
    assert model.impute(rows) == list(map(model.impute, rows))


def test_one_row_of_large_codes_beside_floats_is_not_rounded():
    codes = np.arange(90) % 3
    frame = pd.DataFrame({"code": 2**60 + codes, "value": np.where(np.arange(90) < 3, np.nan, 10.0 * codes)})
    model = vadfast.fit(frame, kinds={"code": "category"}, **TINY)
    pd.testing.assert_frame_equal(model.impute(frame[2:3]), model.impute(frame)[2:3])


def test_a_mask_cannot_go_with_dicts(model):
    with pytest.raises(ValueError, match="mask cannot go with dicts"):
        model.impute([{"size": 1.0}], [[True]])


def test_the_other_methods_take_dicts(model):
    assert len({each["size"] for each in model.draw({"side": "left"}, n=3)}) == 3
    np.testing.assert_array_equal(model.log_likelihood(RECORDS[:5]), model.log_likelihood(FRAME[:5]))
    assert model.reconstruct(RECORDS[0]).keys() == RECORDS[0].keys()
    assert vadfast.fit(RECORDS, **TINY).schema == model.schema


def test_a_misspelled_key_or_an_unseen_category_gets_a_warning(model):
    with pytest.warns(UserWarning, match="the key 'Size', which the model ignores. It fills 'size'"):
        model.impute({"Size": 1.0, "side": "left"})
    with pytest.warns(UnseenCategoryWarning, match="'up' in column 'side'"):
        assert model.impute({"side": "up"})["side"] == "up"


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"size": [1.0, 2.0], "side": ["left", None]}, TypeError, "a dict is one row"),
        ([{"size": 1.0}, [1.0]], TypeError, "also holds a list"),
        ({"other": 1.0}, ValueError, "none of the model's columns"),
        ({"size": "large"}, ValueError, "must hold numbers, but row 0 is 'large'"),
        ({"size": float("inf")}, ValueError, "is inf at row 0, column 'size'"),
        (
            [{"day": pd.Timestamp(0)}, {"day": pd.Timestamp(0, tz="UTC")}],
            ValueError,
            "with a zone and without",
        ),
        ({"size": 1.0, "day": "2024-01-05"}, TypeError, "column 'day' holds string"),
    ],
)
def test_bad_dicts_are_refused(model, given, error, message):
    with pytest.raises(error, match=message):
        model.impute(given)


def test_a_model_of_an_array_has_no_names_to_match():
    with pytest.raises(TypeError, match="fitted on an array"):
        vadfast.fit(Z, **TINY).impute({0: 1.0})
