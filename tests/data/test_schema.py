"""The data layer alone, with chosen values in place of a model's."""

import datetime as dt
import itertools
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
import torch

from vadfast.data.bounds import read_bounds
from vadfast.data.notices import PassthroughWarning, UnseenCategoryWarning
from vadfast.data.schema import Schema
from vadfast.data.table import Filling
from vadfast.sources.inputs import open_source
from vadfast.sources.new_rows import new_rows
from vadfast.sources.schema_inference import with_inferred_schema

ALL = slice(None)
DAY = 86400
DATES = [dt.date(2020, 1, 1), None, dt.date(2020, 7, 1)]
MOMENTS = [dt.datetime(2020, 1, 1, 9, 30), None, dt.datetime(2020, 7, 1, 18, 5)]
TIMES = [dt.time(9, 30), None, dt.time(18, 0, 5)]
DURATIONS = [dt.timedelta(hours=1), None, dt.timedelta(milliseconds=1500)]
DECIMALS = [Decimal("1.25"), None, Decimal("2.10")]
TEXT, FLAGS, WHOLE, REAL = ["b", None, "a"], [True, None, False], [3, None, 7], [0.5, None, 2.25]

# Each has a gap between two values.
PANDAS = [
    *((REAL, dtype, "number") for dtype in ("float16", "float32", "float64", "Float32", "double[pyarrow]")),
    *((WHOLE, dtype, "integer") for dtype in ("float64", "Int64", "UInt8", "int16[pyarrow]", object)),
    *((FLAGS, dtype, "boolean") for dtype in ("boolean", "bool[pyarrow]", "category", object)),
    *((TEXT, dtype, "category") for dtype in ("str", "string", "category", object)),
    (TEXT, pd.ArrowDtype(pa.string()), "category"),
    (TEXT, pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string())), "category"),
    (TEXT, pd.CategoricalDtype(["z", "b", "a"], ordered=True), "category"),
    (WHOLE, "category", "category"),
    (MOMENTS, "category", "category"),
    (DECIMALS, object, "number"),
    (DECIMALS, pd.ArrowDtype(pa.decimal128(4, 2)), "number"),
    ([1, pd.NA, 2.5], object, "number"),
    ([True, np.nan, np.False_], object, "boolean"),
    *((DATES, dtype, "date") for dtype in (object, "date32[pyarrow]", "datetime64[s]")),
    *((MOMENTS, dtype, "date") for dtype in (object, "datetime64[ns]", "datetime64[us, Europe/Paris]")),
    (MOMENTS, "datetime64[ns, UTC+02:00]", "date"),
    ([pd.Timedelta("1h"), pd.NaT, dt.timedelta(2)], object, "date"),
    (TIMES, object, "date"),
    *((DURATIONS, dtype, "date") for dtype in (object, "timedelta64[ns]")),
]
POLARS = [
    (REAL, pl.Float32, "number"),
    (DECIMALS, pl.Decimal(5, 2), "number"),
    (WHOLE, pl.UInt8, "integer"),
    (FLAGS, pl.Boolean, "boolean"),
    *((TEXT, dtype, "category") for dtype in (pl.String, pl.Categorical, pl.Enum(["z", "b", "a"]))),
    (DATES, pl.Date, "date"),
    *((MOMENTS, dtype, "date") for dtype in (pl.Datetime("ns"), pl.Datetime("ms", "America/New_York"))),
    (TIMES, pl.Time, "date"),
    (DURATIONS, pl.Duration("ms"), "date"),
]
ARROW = [
    (REAL, pa.float32(), "number"),
    (DECIMALS, pa.decimal128(30, 2), "number"),
    (WHOLE, pa.uint64(), "integer"),
    (FLAGS, pa.bool_(), "boolean"),
    *((TEXT, dtype, "category") for dtype in (pa.string(), pa.large_string())),
    (TEXT, pa.dictionary(pa.int8(), pa.string()), "category"),
    *((DATES, dtype, "date") for dtype in (pa.date32(), pa.date64())),
    (MOMENTS, pa.timestamp("s", "Asia/Tokyo"), "date"),
    *((TIMES, dtype, "date") for dtype in (pa.time32("s"), pa.time64("us"))),
    (DURATIONS, pa.duration("us"), "date"),
]


def in_pandas(values, dtype=None):
    return pd.DataFrame({"x": pd.Series(values, dtype=dtype)})


def in_polars(values, dtype=None):
    return pl.DataFrame({"x": pl.Series(values, dtype=dtype)})


def in_arrow(values, dtype=None):
    return pa.table({"x": pa.array(values, dtype)})


CASES = [
    pytest.param(make, *case, id=f"{make.__name__}-{case[1]}-{case[0][0]}")
    for make, cases in ((in_pandas, PANDAS), (in_polars, POLARS), (in_arrow, ARROW))
    for case in cases
]
each_library = pytest.mark.parametrize("make", [in_pandas, in_polars, in_arrow])


def training_table(X, mask, kinds):
    return with_inferred_schema(open_source(X, mask), kinds)


def new_table(X, mask, schema):
    return open_source(X, mask).read_as(schema)


def schema_of(X, kinds=None):
    """As a loaded model has it."""
    schema = training_table(X, None, kinds).schema
    loaded = Schema.from_json(json.loads(json.dumps(schema.to_json())))
    assert loaded == schema
    return loaded


def filling_with(value, schema, every_cell):
    value = torch.as_tensor(value, dtype=torch.float64)
    unbounded = torch.tensor([[-np.inf], [np.inf]]).expand(2, len(schema.numeric))
    return Filling(
        lambda cells, _: [(0, schema.snap(value.expand(cells.shape), unbounded))], 2048, every_cell=every_cell
    )


def filled(table, value, every_cell=False):
    return next(table.filled(filling_with(value, table.schema, every_cell)))


def made_like(table, rows, value):
    return new_rows(
        rows, table.schema, table.container, table.device, filling_with(value, table.schema, True)
    )


def cells(frame):
    column = frame["x"]
    return column.to_pylist() if isinstance(frame, pa.Table) else column.to_list()


def dtype_of(frame):
    return frame["x"].type if isinstance(frame, pa.Table) else frame["x"].dtype


@pytest.mark.parametrize(("make", "values", "dtype", "kind"), CASES)
def test_every_type_is_read_filled_and_made_anew(make, values, dtype, kind):
    X = make(values, dtype)
    schema, (first, _, last) = schema_of(X), cells(X)
    assert schema.kinds == {"x": kind}
    assert schema_of(X, schema.kinds) == schema
    table = new_table(X, None, schema)
    numbers = table.read(ALL)
    assert np.isnan(numbers)[:, 0].tolist() == [False, True, False]
    for result, expected in (
        (filled(table, numbers[2]), [first, last, last]),
        (filled(table, numbers[0], every_cell=True), [first] * 3),
        (filled(new_table(X, [[0], [0], [1]], schema), numbers[2]), [last] * 3),
        (made_like(table, 3, numbers[[0, 2, 2]]), [first, last, last]),
    ):
        assert cells(result) == expected
        assert dtype_of(result) == dtype_of(X)
    assert pd.isna(cells(X)[1])


@pytest.mark.parametrize(("make", "values", "dtype", "kind"), CASES)
def test_a_frame_with_no_rows_comes_back_as_it_is(make, values, dtype, kind):
    X = make(values, dtype)
    for empty in (X[:0], X.from_batches([], X.schema) if make is in_arrow else make([], dtype)):
        result = filled(open_source(empty, allow_empty=True).read_as(schema_of(X)), 0)
        assert (len(result), dtype_of(result)) == (0, dtype_of(empty))


@pytest.mark.parametrize(("fitted_in", "values", "dtype", "kind"), CASES)
def test_a_lone_gap_gets_the_training_type(fitted_in, values, dtype, kind):
    X = fitted_in(values, dtype)
    table = training_table(X, None, None)
    value = table.read(ALL)[2]
    for make, gap in itertools.product((in_pandas, in_polars, in_arrow), (None, np.nan)):
        result = filled(new_table(make([gap]), None, table.schema), value)
        assert new_table(result, None, table.schema).read(ALL).item() == value.item()
        # NaN is of a type that can hold numbers, so that is kept.
        if make is fitted_in and (gap is None or type(values[0]) not in (int, float, Decimal)):
            assert dtype_of(result) == dtype_of(X)


@pytest.mark.parametrize(
    ("X", "value", "expected"),
    [
        (in_pandas(WHOLE, "UInt8"), 300, 255),
        (in_polars(WHOLE, pl.UInt8), -4, 0),
        (in_arrow(WHOLE, pa.int64()), 1e30, 2**63 - 1024),
        (in_arrow(REAL, pa.float32()), 1e300, float(np.finfo("float32").max)),
        (in_arrow(DECIMALS, pa.decimal128(3, 2)), 12.0, Decimal("9.99")),
        (in_pandas(DECIMALS, object), 1234.567, Decimal("1234.57")),
        (in_polars(TIMES), 2 * DAY, dt.time(23, 59, 59)),
        (in_arrow(DATES), 1e15, dt.date.max),
        (in_pandas(DATES, "datetime64[ns]"), 1e15, pd.Timestamp("2261-07-15")),
    ],
)
def test_fills_saturate(X, value, expected):
    assert cells(filled(training_table(X, None, None), value))[1] == expected


@each_library
def test_integers_widen_to_hold_the_fill_of_a_number_column(make):
    X = make(WHOLE, "Int64" if make is in_pandas else None)
    assert cells(filled(new_table(X, None, schema_of(make(REAL))), 1.5)) == [3, 1.5, 7]


@each_library
@pytest.mark.parametrize(
    ("trained", "kind", "new", "value", "expected"),
    [
        (["1", "2", "3+"] * 2, "category", [1, None], 2, ["1", "3+"]),
        ([1, 2, 3], "category", [1.0, None], 2, [1, 3]),
        ([0, 1, 2], "category", [True, None], 2, [1, 2]),
        ([0, 1, 1], "boolean", [1, None], 0, [1, 0]),
        (["1.50", " 2"], "number", ["1.50", None], 2.5, ["1.50", "2.5"]),
        (["01234", "04321"], "category", ["04321", None], 0, ["04321", "01234"]),
        (TIMES, "category", TIMES, 0, [TIMES[0], TIMES[0], TIMES[2]]),
    ],
)
def test_labels_and_numbers_are_matched_across_types(make, trained, kind, new, value, expected):
    table = new_table(make(new), None, schema_of(make(trained), {"x": kind}))
    assert cells(filled(table, value)) == expected


def test_objects_that_arrow_cannot_hold_are_filled_with_their_like():
    for X in (in_pandas([1, None, "a", "a", 1]), pd.DataFrame({"x": pd.cut([1, np.nan, 5, 5], [0, 2, 9])})):
        table = training_table(X, None, None)
        result = filled(table, table.read(ALL)[0])
        assert cells(result)[1] == cells(X)[0]
        assert dtype_of(result) == dtype_of(X)


def test_a_category_type_gains_what_it_lacks_in_the_training_order():
    sizes = ["S", "M", "L"]
    schema = schema_of(in_pandas(sizes, pd.CategoricalDtype(sizes, ordered=True)))
    X = in_pandas(["L", None], pd.CategoricalDtype(["L"], ordered=True))
    assert dtype_of(filled(new_table(X, None, schema), 2)) == dtype_of(X)
    assert dtype_of(filled(new_table(X, None, schema), 0)) == pd.CategoricalDtype(sizes, ordered=True)
    result = filled(new_table(in_polars(["L", None], pl.Enum(["L"])), None, schema), 0)
    assert (cells(result), dtype_of(result)) == (["L", "S"], pl.Enum(sizes))


def test_a_wide_result_is_the_user_s_to_change():
    X = pd.DataFrame(np.full((2, 150), 0.5))
    X.iloc[0, 1:] = np.nan
    result = filled(training_table(X, None, None), 1)
    result["new"] = 1  # pandas warns here if the frame is fragmented
    assert not np.shares_memory(result[0].to_numpy(), X[0].to_numpy())
    assert X.iloc[0, 1:].isna().all()


def test_arrow_chunks_views_and_metadata():
    parts = [pa.array(part).dictionary_encode(null_encoding="encode") for part in (["a", None], ["b", "a"])]
    X = pa.table({"x": pa.chunked_array(parts), "y": pa.array(["u", None, "v", "u"], pa.string_view())})
    X = X.replace_schema_metadata({"source": "test"})
    result = filled(training_table(X, None, None), 1)
    assert result.to_pydict() == {"x": ["a", "b", "b", "a"], "y": ["u", "v", "v", "u"]}
    assert result.schema.equals(X.schema, check_metadata=True)


def test_dates_are_read_by_the_training_zone_s_clock():
    midnights = pd.DataFrame({"x": pd.to_datetime(DATES).tz_localize("Europe/Paris")})
    table = training_table(midnights, None, None)
    assert table.schema.columns[0].step == DAY
    summer = table.read(ALL)[2]
    for other in (midnights.x.dt.tz_convert("Asia/Tokyo").dt.as_unit("ns"), midnights.x.dt.tz_localize(None)):
        result = filled(new_table(other.to_frame(), None, table.schema), summer + 0.4 * DAY)
        assert result.x[1] == other[2]
        assert result.x.dtype == other.dtype
    assert cells(filled(new_table(in_arrow(DATES), None, table.schema), summer))[1] == DATES[2]


@each_library
def test_an_empty_column_stays_missing(make):
    X = make([np.nan, np.nan])
    assert np.isnan(cells(filled(training_table(X, None, None), np.nan))).all()
    hidden = new_table(make([1, 2]), [[0], [1]], schema_of(X))
    assert pd.isna(cells(filled(hidden, np.nan))).tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "values", "reason"),
    [
        *(
            (name, range(200), "identifier")
            for name in ("ID", "PassengerId", "user_id", "userID", "Unnamed: 0")
        ),
        ("name", [f"person {i}" for i in range(200)], "200 different values in 200 cells"),
        ("patient_id", [f"p{i % 101}" for i in range(1000)], "identifier"),
        ("town", pd.Categorical(range(200)), "no value is in 3 rows"),
        ("age", [str(i % 9) for i in range(199)] + ["ten"], "row 199 is 'ten'"),
        ("age", [str(i % 40) if i % 3 else "?" for i in range(200)], r"row 0 is '\?'"),
        ("age", [1.5, 2.5] * 99 + [3, "ten"], "row 199 is 'ten'"),
        ("zip", [f"{i:05}" for i in range(200)], "numbers held as text"),
        ("day", pd.date_range("2020", periods=200).astype(str), "dates held as text"),
        ("note", [None] * 200, "no observed cell"),
        *(("blob", [each] * 200, "not numbers") for each in ([1], {"a": 1}, b"a", 1j, object())),
        ("month", pd.period_range("2020", periods=200, freq="M"), "not numbers"),
    ],
)
def test_what_is_passed_through(name, values, reason):
    X = pd.DataFrame({name: values}).assign(x=0.5)
    with pytest.warns(PassthroughWarning, match=f"'{name}' .*{reason}.*kinds=") as caught:
        table = training_table(X, None, None)
    assert [each.filename for each in caught] == [__file__]
    pd.testing.assert_frame_equal(filled(table, 0.5, every_cell=True), X)
    assert schema_of(X, table.schema.kinds).kinds == table.schema.kinds
    assert made_like(table, 2, 0.5)[name].isna().all()
    with pytest.raises(ValueError, match=f"no column to model.*{reason}|X has {reason}"):
        training_table(X[[name]], None, None)


def test_polars_types_that_are_passed_through():
    X = pl.DataFrame({"x": [0.5], "list": [[1]], "struct": [{"a": 1}], "bytes": [b"a"], "null": [None]})
    X = X.with_columns(wide=pl.lit(1, pl.Int128))
    with pytest.warns(PassthroughWarning):
        table = training_table(X, None, None)
    assert table.schema.modelled == [0]
    polars.testing.assert_frame_equal(filled(table, 0.5, every_cell=True), X)
    assert made_like(table, 2, 0.5).columns == X.columns


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        *((name, [1, 2, 3], "integer") for name in ("paid", "valid", "PAID", "Idle", "kids")),
        ("id", [0.5, 1.5], "number"),
        ("colour", ["red", "green", "blue", "red", "red"], "category"),
        ("children", ["0", "1", "2", "3+"] * 10, "category"),
        ("town", [f"town {i % 100}" for i in range(1000)], "category"),
        ("town", [f"town {i % 101}" for i in range(1000)], "key"),
    ],
)
def test_what_is_modelled(name, values, kind):
    assert schema_of(pd.DataFrame({name: values, "x": 0.5})).kinds[name] == kind


@pytest.mark.parametrize(
    ("kinds", "error", "message"),
    [
        ({"z": "number"}, ValueError, "column 'z', but X has only 'x', 'text'"),
        ({"x": "float"}, ValueError, "'float'; choose from 'number'"),
        (["x"], TypeError, "must be a dict"),
        ({"text": "boolean"}, ValueError, "holds 'a'; use 'category'"),
        ({"text": "number"}, ValueError, "'text' must hold numbers, but row 0 is 'a'"),
        ({"text": "date"}, TypeError, "convert it to dates"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bad_kinds(kinds, error, message):
    with pytest.raises(error, match=message):
        training_table(pd.DataFrame({"x": range(10_001), "text": "a"}), None, kinds)


def test_a_category_with_too_many_classes_is_a_key():
    X = pd.DataFrame({"x": np.arange(10_001).repeat(3), "y": 0.5})
    assert schema_of(X, {"x": "category"}).kinds["x"] == "key"


def test_what_lies_under_a_false_mask_is_never_read():
    X = pd.DataFrame({"x": [1, np.inf, 3], "y": [1.5, "junk", 2], "z": ["a", "b", "a"]})
    mask = pd.DataFrame({"z": [1, 0, 1], "y": [1, 0, 1], "x": [1, 0, 1]})
    schema = training_table(X, mask, None).schema
    assert (list(schema.kinds.values()), schema.classes) == (["integer", "number", "category"], (1,))


@pytest.mark.parametrize("make", [np.array, torch.tensor, np.ma.masked_invalid])
def test_arrays_with_kinds(make):
    kinds = {0: "category", 2: "passthrough", -1: "integer"}
    schema = schema_of(make(np.array([[7, 0.5, 1, 2], [5, 1.5, np.nan, 4]])), kinds)
    assert (schema.modelled, schema.classes) == ([1, 3, 0], (2,))
    X = make(np.array([[9, np.nan, np.nan, np.nan], [np.nan, 1.5, 3, 4]]))
    with pytest.warns(UnseenCategoryWarning, match="9 in column 0"):
        table = new_table(X, None, schema)
    np.testing.assert_equal(np.asarray(table.read(ALL)), [[np.nan] * 3, [1.5, 4, np.nan]])
    result = filled(table, [0.25, 2.6, 1])
    assert type(result) is type(X)
    np.testing.assert_equal(np.asarray(result), [[9, 0.25, np.nan, 3], [7, 1.5, 3, 4]])
    np.testing.assert_equal(np.asarray(made_like(table, 1, [0.25, 2.6, 0])), [[5, 0.25, np.nan, 3]])


def test_na_in_an_object_array_is_a_gap():
    table = training_table(np.array([[1, pd.NA], [None, 2.5]]), None, None)
    np.testing.assert_equal(table.read(ALL), [[1, np.nan], [np.nan, 2.5]])


def test_bounds():
    schema = schema_of(pd.DataFrame({"c": TEXT, "n": WHOLE, "x": REAL, "d": DATES}))
    np.testing.assert_equal(read_bounds((0.5, 9.5), schema), [[1, 0.5, np.nan], [9, 9.5, np.nan]])
    for low in (dt.date(1970, 1, 3), pd.Timestamp("1970-01-02 10:00"), np.datetime64("1970-01-03")):
        np.testing.assert_equal(read_bounds({"d": (low, None)}, schema)[:, 2], [2 * DAY, np.nan])
    for bounds, message in (
        ({"c": (0, 1)}, "'c', whose kind is 'category'"),
        ({"n": (0.2, 0.8)}, "'n' leave no value"),
        ({"d": (0, 1)}, "'d' must be"),
        ({1: (0, 1)}, "names column 1"),
    ):
        with pytest.raises(ValueError, match=message):
            read_bounds(bounds, schema)


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "text"},
        {"kind": "date", "categories": []},
        {"kind": "boolean"},
        {"name": None},
        {"name": "y"},
        {"categories": []},
        {"categories": ["a", "a"]},
        {"categories": ["a", 2]},
        {"categories": [["a"]]},
        {"step": "1"},
        {"colour": 1},
    ],
)
def test_a_damaged_schema_is_refused(change):
    obj = schema_of(pd.DataFrame({"x": TEXT, "y": REAL})).to_json()
    obj["columns"][0].update(change)
    with pytest.raises((ValueError, TypeError)):
        Schema.from_json(obj)


def test_arrays_import_no_library_of_frames():
    script = (
        "import sys, vadfast;"
        "vadfast.fit([[1, 2], [3, 4]], kinds={0: 'category'}, epochs=1).impute([[1, None]]);"
        "assert not {'duckdb', 'narwhals', 'pandas', 'polars', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
