"""Data frames through the public interface."""

import datetime as dt
import pickle

import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from pandas.testing import assert_frame_equal

import vadfast
from vadfast.data.notices import PassthroughWarning, UnseenCategoryWarning

ROWS = 300
QUICK = {"epochs": 15, "members": 1, "effort": "fast"}
LIBRARIES = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "pyarrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
}
KINDS = {
    "user_id": "passthrough",
    "name": "passthrough",
    "colour": "category",
    "height": "number",
    "age": "integer",
    "count": "integer",
    "tall": "boolean",
    "size": "category",
    "mood": "category",
    "weight": "number",
    "seen": "date",
    "born": "date",
    "alarm": "date",
}
MODELLED = [name for name, kind in KINDS.items() if kind != "passthrough"]


def people():
    """Most columns follow one factor."""
    random = np.random.default_rng(0)
    z = random.standard_normal(ROWS)
    third, days = np.digitize(z, [-0.5, 0.5]), np.rint(100 * z).astype(int).tolist()
    return pd.DataFrame(
        {
            "user_id": np.arange(ROWS),
            "name": [f"person {i}" for i in range(ROWS)],
            "colour": pd.array(np.array(["red", "green", "blue"])[third], "string"),
            "height": (170 + 10 * z + random.standard_normal(ROWS)).astype("float32"),
            "age": random.exponential(5, ROWS).round(),
            "count": pd.array(np.rint(20 + 5 * z), "Int64"),
            "tall": pd.array(z > 0, "boolean"),
            "size": pd.Categorical.from_codes(third, ["S", "M", "L", "unused"], ordered=True),
            "mood": random.choice(["None", "Several"], ROWS, p=[0.8, 0.2]),
            "weight": pd.array(70 + 8 * z, "double[pyarrow]"),
            "seen": pd.Timestamp("2024-06-01", tz="Europe/Paris") + pd.to_timedelta(days, "h"),
            "born": [dt.date(1990, 1, 1) + dt.timedelta(each) for each in days],
            "alarm": [dt.time(6 + each, 30) for each in third],
        }
    )


TRUTH = people()
GAPS = pd.DataFrame(np.random.default_rng(1).random(TRUTH.shape) < 0.15, columns=TRUTH.columns)
GAPS["user_id"] = False
PEOPLE = TRUTH.mask(GAPS)


@pytest.fixture(scope="module", params=LIBRARIES)
def library(request):
    return request.param


@pytest.fixture(scope="module")
def convert(library):
    return LIBRARIES[library]


@pytest.fixture(scope="module")
def models():
    with pytest.warns(PassthroughWarning, match="'user_id'.*'name'.*kinds=") as caught:
        fitted = {name: vadfast.fit(convert(PEOPLE), **QUICK) for name, convert in LIBRARIES.items()}
    assert [each.filename for each in caught if each.category is PassthroughWarning] == [__file__] * 3
    return fitted


@pytest.fixture(scope="module")
def model(models, library):
    return models[library]


def rows_of(frame):
    """Python's own values, with None in the gaps."""
    table = nw.from_native(frame).to_arrow()
    return pd.DataFrame(
        {name: pd.Series(table[name].to_pylist(), dtype=object) for name in table.column_names}
    )


def types_of(frame):
    return list(
        frame.dtypes.items() if isinstance(frame, pd.DataFrame) else nw.from_native(frame).schema.items()
    )


def assert_filled(result, X):
    assert type(result) is type(X)
    assert types_of(result) == types_of(X)
    result, X = rows_of(result), rows_of(X)
    assert result[MODELLED].notna().all(axis=None)
    assert_frame_equal(result.where(X.notna(), None), X, check_exact=True)


def test_kinds_are_inferred(model):
    assert model.schema == KINDS


def test_gaps_are_filled_and_all_else_is_kept(model, convert):
    X = convert(PEOPLE.copy())
    result = model.impute(X)
    for each in (result, *model.draw(X, n=2)):
        assert_filled(each, X)
        assert rows_of(each).name.isna().equals(GAPS.name)
    assert_frame_equal(rows_of(X), rows_of(PEOPLE))
    result, truth = rows_of(result), rows_of(TRUTH)
    for name in ("colour", "tall", "size"):
        assert (result[name] == truth[name])[GAPS[name]].mean() > 0.7
    for name, most in (("born", dt.timedelta(40)), ("seen", dt.timedelta(hours=40))):
        assert pd.to_timedelta(result[name] - truth[name])[GAPS[name]].abs().mean() < most
    assert (result.mood[GAPS.mood] == "None").mean() > 0.7


def test_values_are_of_their_kind(model, convert):
    X = convert(PEOPLE)
    for each in map(
        rows_of, (model.impute(X), model.reconstruct(X), model.sample(ROWS), *model.draw(X, n=3))
    ):
        assert all(age >= 0 and age.is_integer() for age in each.age)
        assert set(each["size"]) <= {"S", "M", "L"}
        assert set(each.mood) <= {"None", "Several"}
        assert all(moment.minute == moment.second == 0 for moment in each.seen)
        assert {type(day) for day in each.born} == {dt.date}
        assert {type(time) for time in each.alarm} == {dt.time}


def test_reconstruct_replaces_only_modelled_cells(model, convert):
    X = convert(PEOPLE)
    result = model.reconstruct(X)
    assert types_of(result) == types_of(X)
    assert rows_of(result).name.equals(rows_of(X).name)
    assert (rows_of(result).weight != rows_of(X).weight).all()


def test_a_saved_or_pickled_model_gives_the_same_frames(model, convert, tmp_path):
    model.save(tmp_path / "model")
    X, sample = convert(PEOPLE[:20]), model.sample(5)
    assert type(sample) is type(X)
    assert types_of(sample)[1:] == types_of(X)[1:]
    assert rows_of(sample)[["user_id", "name"]].isna().all(axis=None)
    for loaded in (vadfast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert loaded.schema == KINDS
        assert_frame_equal(rows_of(loaded.impute(X)), rows_of(model.impute(X)))
        assert_frame_equal(rows_of(loaded.sample(5)), rows_of(sample))


def test_other_results_are_arrays(model, convert):
    X = convert(PEOPLE[:5])
    assert isinstance(model.infer(X).mean, np.ndarray)
    assert np.isfinite(model.log_likelihood(X)).tolist() == [True] * 5


def test_a_model_takes_any_library_s_frame(models, convert):
    X = convert(PEOPLE[:20])
    assert_filled(models["pandas"].impute(X), X)


@pytest.mark.parametrize(
    "index", [[1000, 1002, 1001], ["a", "a", "b"], pd.MultiIndex.from_tuples([(1, "x"), (1, "x"), (0, "y")])]
)
def test_the_index_is_kept(models, index):
    model = models["pandas"]
    assert_frame_equal(model.impute(PEOPLE[:3].set_axis(index)), model.impute(PEOPLE[:3]).set_axis(index))


@pytest.mark.parametrize("names", [[5, 2], [0.5, "b"], pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])])
def test_names_need_not_be_text(names):
    X = PEOPLE[["count", "colour"]].set_axis(names, axis=1)
    model = vadfast.fit(X, kinds={names[0]: "integer"}, bounds={names[0]: (0, 99)}, **QUICK | {"epochs": 1})
    result = model.impute(X.iloc[:, ::-1])
    assert result.columns.equals(X.columns[::-1])
    assert result.notna().all(axis=None)


@pytest.mark.filterwarnings("ignore:X has values far outside")
def test_a_huge_integer_is_returned_unchanged(model, convert):
    X = PEOPLE[:2].assign(count=pd.array([2**53 + 1, None], "Int64"))
    for result in (model.impute(convert(X)), *model.draw(convert(X), n=1)):
        assert rows_of(result)["count"][0] == 2**53 + 1


def test_new_rows_with_only_some_categories(model, convert):
    X = TRUTH[TRUTH.height.rank() % (ROWS - 1) == 1].sort_values("height")  # the shortest and the tallest
    X = X.assign(size=pd.Categorical(["S", None]), colour=["red", None])
    result = rows_of(model.impute(convert(X)))
    assert (list(result["size"]), list(result.colour)) == (["S", "L"], ["red", "blue"])


def test_an_unseen_category_is_kept_and_read_as_a_gap(model, convert):
    X = PEOPLE[:10].assign(colour=["pink"] + ["red"] * 9, height=np.nan)
    with pytest.warns(UnseenCategoryWarning, match="'pink' in column 'colour'") as caught:
        result, [drawn] = model.impute(convert(X)), model.draw(convert(X), n=1)
    assert [each.filename for each in caught if each.category is UnseenCategoryWarning] == [__file__] * 2
    assert rows_of(result).colour[0] == rows_of(drawn).colour[0] == "pink"
    assert rows_of(result).height.equals(rows_of(model.impute(convert(X.replace("pink", None)))).height)


def test_columns_are_matched_by_name(model, convert):
    X = PEOPLE[:20][MODELLED[::-1]].assign(extra=np.nan)
    result = rows_of(model.impute(convert(X)))
    assert list(result) == list(X)
    assert result.extra.isna().all()
    assert_frame_equal(result[MODELLED], rows_of(model.impute(convert(PEOPLE[:20])))[MODELLED])


def test_one_row_of_nothing(model, convert):
    result = rows_of(model.impute(convert(pd.DataFrame({name: [None] for name in MODELLED}))))
    assert list(map(type, result.iloc[0])) == list(map(type, rows_of(convert(TRUTH))[MODELLED].iloc[0]))


def test_a_mask_may_be_a_frame_or_an_array(model, convert):
    expected = rows_of(model.impute(convert(PEOPLE[:20])))[MODELLED]
    observed = ~GAPS[:20]
    for mask in (observed.to_numpy(), torch.tensor(observed.to_numpy()), convert(observed.iloc[:, ::-1])):
        assert_frame_equal(rows_of(model.impute(convert(TRUTH[:20]), mask))[MODELLED], expected)
    with pytest.raises(ValueError, match="flipped"):
        vadfast.fit(convert(PEOPLE), convert(GAPS))


def test_bad_frames_are_refused(model, convert):
    with pytest.raises(ValueError, match="lacks column 'age'"):
        model.impute(convert(PEOPLE.drop(columns="age")))
    with pytest.raises(ValueError, match="inf at row 1, column 'age'"):
        model.impute(convert(PEOPLE[:2].assign(age=[1, np.inf])))
    with pytest.raises(ValueError, match="'age' must hold numbers, but row 1 is 'old'"):
        model.impute(convert(PEOPLE[:2].assign(age=["1", "old"])))
    with pytest.raises(TypeError, match="'born' holds"):
        model.impute(convert(PEOPLE[:2].assign(born=1.0)))
    with pytest.raises(ValueError, match="at least one row"):
        model.draw(convert(PEOPLE[:0]))
    assert model.impute(convert(PEOPLE[:0])).equals(convert(PEOPLE[:0]))
    with pytest.raises(ValueError, match="lacks column 'age'"):
        model.impute(convert(PEOPLE[:0].drop(columns="age")))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "more than one column named 'a'"),
        (pa.table([[1], [2]], names=["a", "a"]), ValueError, "more than one column named 'a'"),
        (pd.Series([1.0]), TypeError, "to_frame"),
        (pl.Series([1.0]), TypeError, "to_frame"),
        (np.array([["a", "b"]]), TypeError, "data frame"),
        (np.array([["a", 1]], object), TypeError, "data frame"),
        (PEOPLE[["user_id", "name"]], ValueError, "no column to model.*'user_id'.*'name'"),
    ],
)
def test_what_cannot_be_fitted(X, error, message):
    with pytest.raises(error, match=message):
        vadfast.fit(X)


def test_free_text_is_passed_through_and_thousands_of_categories_are_a_key(convert):
    rows = np.arange(6000)
    X = pd.DataFrame({"x": np.sin(rows), "town": [f"town {i % 2000}" for i in rows]})
    X["note"] = [f"a remark on row {i}" if i % 2 else None for i in rows]
    with pytest.warns(PassthroughWarning, match="'note'"):
        model = vadfast.fit(convert(X), **QUICK | {"epochs": 1})
    assert model.schema["town"] == "key"
    assert_frame_equal(rows_of(model.impute(convert(X[:9]))), rows_of(X[:9]))


def test_kinds_and_bounds_override():
    X, first = PEOPLE[["name", "count", "age", "height", "born"]], dt.date(1990, 1, 1)
    kinds = {"name": "passthrough", "count": "number", "age": "category"}
    model = vadfast.fit(X, kinds=kinds, bounds={"height": (165, 175), "born": (first, None)}, **QUICK)
    assert model.schema == kinds | {"height": "number", "born": "date"}
    [drawn] = model.draw(X, n=1)
    assert drawn["count"].dtype == "Float64"
    assert set(drawn.age) == set(X.age.dropna())
    assert drawn.height[GAPS.height].between(165, 175).all()
    assert drawn.born[GAPS.born].min() >= first


def test_a_table_of_only_categories():
    X = PEOPLE[["colour", "size", "tall"]].assign(constant=PEOPLE.mood.where(GAPS.mood, "same"))
    model = vadfast.fit(X, **QUICK)
    for result in (model.impute(X), *model.draw(X, n=1), model.sample(5)):
        assert result.notna().all(axis=None)
        assert set(result.constant) == {"same"}


def test_an_empty_column_is_named_and_left_missing():
    X = PEOPLE[["height", "colour"]].assign(lost=np.nan)
    with pytest.warns(UserWarning, match="no observed cell in column '?lost"):
        model = vadfast.fit(X, **QUICK | {"epochs": 1})
    assert model.impute(X).isna().sum().to_dict() == {"height": 0, "colour": 0, "lost": ROWS}


def test_arrays_and_frames_stand_in_for_each_other_by_position():
    frame = PEOPLE[["height", "count"]].astype(float)
    array = frame.to_numpy()
    for X in (frame, array):
        model = vadfast.fit(X, **QUICK | {"epochs": 1})
        np.testing.assert_array_equal(model.impute(frame).to_numpy(), model.impute(array))


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_arrays_take_kinds(make):
    columns = [PEOPLE.colour.map({"red": 10, "green": 20, "blue": 5}), PEOPLE.height, PEOPLE["count"]]
    X = make(pd.concat(columns, axis=1).astype(float).to_numpy())
    model = vadfast.fit(X, kinds={0: "category", 2: "integer"}, **QUICK)
    for result in (model.impute(X), *model.draw(X, n=1), model.sample(ROWS)):
        assert type(result) is type(X)
        assert set(result[:, 0].tolist()) == {5, 10, 20}
        assert (result[:, 2] % 1 == 0).all()


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ([1, 2], ["1.0", "2.0"]),
        (["1.0", "2.0"], [1, 2]),
        ([False, True], ["FALSE", "TRUE"]),
        (["False", "True"], [False, True]),
        (["a", "b"], [" a", " b"]),
        (["1", "1.0"], ["1", "1.0"]),
    ],
)
@pytest.mark.parametrize("dtype", [None, "category"])
def test_categories_match_in_another_spelling_and_are_filled_in_it(trained, given, dtype):
    x = np.tile([-1.0, 1.0], 50) + np.linspace(0, 0.1, 100)
    model = vadfast.fit(pd.DataFrame({"x": x, "c": trained * 50}), kinds={"c": "category"}, **QUICK)
    whole = pd.DataFrame({"x": x[:4], "c": pd.Series(given * 2).convert_dtypes()})
    whole = whole.astype({"c": dtype}) if dtype else whole
    assert_frame_equal(model.impute(whole.assign(c=whole.c.mask(whole.index > 1))), whole)


@pytest.mark.parametrize(("value", "subtype"), [(7, int), (False, bool)])
def test_a_gap_among_sparse_integers_or_booleans_is_filled(value, subtype):
    column = pd.arrays.SparseArray([value, np.nan] * 10, dtype=pd.SparseDtype(subtype, np.nan))
    frame = pd.DataFrame({"x": np.linspace(0, 1, 20), "sparse": column})
    filled = vadfast.fit(frame, **QUICK).impute(frame)
    assert filled["sparse"].tolist() == [value] * 20
    assert filled.dtypes.equals(frame.dtypes)
