import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import vadfast
from tests.tables import TINY

X = pd.DataFrame(
    {
        "*": [1.5, np.nan, 2.5] * 4,
        "count": pd.array([2**53 + 1, 2, None] * 4, "Int64"),
        "group": pd.Categorical([None, "a", "b"] * 4),
    },
    index=list("abcabcabcabc"),
)


@pytest.fixture(scope="module")
def model():
    return vadfast.fit(X, **TINY, members=1)


def to_arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def cells(table):
    return (to_arrow(table) if isinstance(table, pd.DataFrame) else pa.table(table)).to_pydict()


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, to_arrow])
@pytest.mark.parametrize("original", [X, X.assign(group=None), X.assign(group=np.nan)])
def test_the_original_comes_first_then_each_draw(model, convert, original):
    original = convert(original)
    tables = model.draw(original, n=2)
    long = vadfast.stack(original, tables)
    assert type(long) is type(original)
    expected = {".imp": [0] * 12 + [1] * 12 + [2] * 12, ".id": [*range(1, 13)] * 3}
    expected |= {name: [cell for each in (original, *tables) for cell in cells(each)[name]] for name in X}
    assert list(cells(long).items()) == list(expected.items())


def test_an_arrow_table_of_views_with_an_empty_column_of_dates():
    day = np.datetime64("2020-01-01") + np.arange(12)
    whole = pl.from_pandas(X).with_columns(day=pl.Series(day))
    original = whole.with_columns(day=np.nan).to_arrow(compat_level=pl.CompatLevel.newest())
    long = vadfast.stack(original, vadfast.fit(whole, **TINY, members=1).draw(original, n=1))
    assert long["group"][:12].to_pylist() == whole["group"].to_list()
    assert (long["day"].type, long["day"].null_count) == (pa.date32(), 12)


def test_pandas_keeps_its_index_and_dtypes(model):
    long = vadfast.stack(X, model.draw(X, n=2))
    pd.testing.assert_frame_equal(long[long[".imp"] == 0].drop(columns=[".imp", ".id"]), X)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda x: np.ma.masked_invalid(np.array(x))])
def test_arrays_give_a_pandas_frame(convert):
    long = vadfast.stack(convert([[1.0, np.nan]]), [convert([[1.0, 2.0]])])
    assert cells(long) == {".imp": [0, 1], ".id": [1, 1], "x0": [1, 1], "x1": [None, 2]}


def test_gaps_that_only_a_mask_marked_get_a_warning(model):
    coded = X.fillna({"*": -200})
    with pytest.warns(UserWarning, match=r"observed cells of '\*', and"):
        vadfast.stack(coded, model.draw(coded, X.notna(), n=2))


@pytest.mark.parametrize(
    ("original", "tables", "error", "message"),
    [
        (X, X, TypeError, "must be a list"),
        (X, [], ValueError, "empty"),
        (X, [X, X[:5]], ValueError, r"tables\[1\] has 5 rows"),
        (X, [X[::-1]], ValueError, "another index"),
        (X, [X[["count"]]], ValueError, "has the columns 'count'"),
        (X, [pl.from_pandas(X)], TypeError, "is a polars frame"),
        (X.rename(columns={"count": ".id"}), [X], ValueError, "already has a column named '.id'"),
        ("survey.parquet", [X], TypeError, "is a path"),
        (np.ones((3, 2)), np.ones((3, 2)), ValueError, "1-D"),
    ],
)
def test_bad_input_is_named(original, tables, error, message):
    with pytest.raises(error, match=message):
        vadfast.stack(original, tables)
