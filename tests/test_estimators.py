import inspect
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import estimator_checks

import vadfast
from tests.tables import QUICK, TINY, correlated, hide, rmse
from vadfast import VADClassifier, VADImputer, VADRegressor

ESTIMATORS = [VADImputer(**TINY, members=1, add_indicator=True)]


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    "check",
    [
        "dataframe_column_names_consistency",
        "get_feature_names_out_error",
        "transformer_get_feature_names_out",
        "transformer_get_feature_names_out_pandas",
        "set_output_transform",
        "set_output_transform_pandas",
        "global_set_output_transform_polars",
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_the_checks_that_scikit_learn_keeps_for_its_own_estimators(estimator, check):
    getattr(estimator_checks, f"check_{check}")(type(estimator).__name__, estimator)


def test_scikit_learn_is_imported_only_for_an_estimator_and_torchs_compiler_never():
    script = """if True:
        import sys, vadfast
        assert "VADImputer" in dir(vadfast) and not hasattr(vadfast, "VADNothing")
        assert vadfast.kernels.Latents and vadfast.masks.at_random
        for name in ("Model", "Pooled", "Posterior", "fit", "load", "pool"):
            assert getattr(vadfast, name).__name__ == name
        assert "sklearn" not in sys.modules
        assert vadfast.VADImputer().effort == "balanced"
        vadfast.VADRegressor(generator="zero", hidden=(2,)).fit([[x] for x in range(10)], range(10))
        assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture(scope="module")
def people():
    """A complete frame whose columns follow one factor, and a copy with gaps in all but the last."""
    random = np.random.default_rng(0)
    z = random.standard_normal(240)
    whole = pd.DataFrame(
        {
            "height": (170 + 10 * z + random.standard_normal(240)).astype("float32"),
            "shoe": pd.array(np.round(42 + 3 * z).astype(int), "Int64"),
            "size": pd.Categorical(np.array(["S", "M", "L"])[np.digitize(z, [-0.5, 0.5])], ["S", "M", "L"]),
            "team": pd.array(np.where(z > 0, "tall", "short"), "string"),
            "ducks": pd.array(z > 0.3, "boolean"),
            "weight": 70 + 8 * z + random.standard_normal(240),
        },
        index=np.arange(240)[::-1] // 2,
    )
    gaps = random.random(whole.shape) < [0.15] * 5 + [0]
    return whole, whole.mask(gaps)


@pytest.fixture(scope="module")
def fitted(people):
    return VADImputer(**QUICK, add_indicator=True).fit(people[1])


def with_output(imputer, library):
    return pickle.loads(pickle.dumps(imputer)).set_output(transform=library)


def test_it_gives_what_fit_gives():
    truth = correlated()
    X = hide(truth)
    filled = VADImputer(**QUICK, random_state=3).fit_transform(X)
    np.testing.assert_array_equal(filled, vadfast.fit(X, **QUICK, seed=3).impute(X))
    assert rmse(filled, truth, X) < 0.4


def test_its_defaults_are_those_of_fit():
    options = VADImputer().get_params()
    del options["missing_values"], options["add_indicator"]
    options["seed"] = options.pop("random_state")
    assert options == {name: inspect.signature(vadfast.fit).parameters[name].default for name in options}


def test_random_state_leaves_the_global_one_alone():
    X, before = hide(correlated(40)), pickle.dumps(np.random.get_state())  # noqa: NPY002
    states = (None, None, np.random.RandomState(1), np.random.RandomState(1))
    a, b, c, d = (VADImputer(**TINY, random_state=state).fit_transform(X) for state in states)
    assert not np.array_equal(a, b)
    assert np.array_equal(c, d)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize(
    "option", [{"random_state": -1}, {"missing_values": [1, 2]}, {"add_indicator": "no"}, {"effort": "some"}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        VADImputer(**option).fit(correlated(20))


def test_pandas_output_keeps_the_index_and_dtypes(people, fitted):
    whole, X = people
    result = with_output(fitted, "pandas").transform(X)
    flags = X.isna().iloc[:, :5].add_prefix("missingindicator_")
    assert list(result) == [*X, *flags] == list(fitted.get_feature_names_out())
    assert list(fitted.feature_names_in_) == list(X)
    pd.testing.assert_frame_equal(result[list(flags)], flags)
    pd.testing.assert_frame_equal(result[list(X)], fitted.model_.impute(X))
    pd.testing.assert_frame_equal(result[list(X)].mask(X.isna().to_numpy()), X)
    assert (result["team"] == whole["team"])[X["team"].isna()].mean() > 0.85


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("library", ["default", "pandas", "polars"])
def test_any_frame_gives_any_output(people, fitted, convert, library):
    X = people[1].reset_index(drop=True)
    expected = fitted.model_.impute(X)
    with sklearn.config_context(transform_output=library):
        result = fitted.transform(convert(X))
    assert type(result) is {"default": np.ndarray, "pandas": pd.DataFrame, "polars": pl.DataFrame}[library]
    if library == "default":
        assert result[:, :6].tolist() == expected.to_numpy().tolist()
    else:
        assert [result[name].to_list() for name in X] == [expected[name].to_list() for name in X]
        assert str(result["height"].dtype).lower() == "float32"


def columns_of(result):
    if isinstance(result, np.ndarray):
        return result.T.tolist()
    return [result[name].to_list() for name in result.columns]


def as_library(library, columns):
    return {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}[library](columns)


@pytest.mark.parametrize("source", ["pandas", "polars", "arrow"])
def test_an_indicator_never_takes_the_name_of_another_column(source):
    names, values = ["a", "a_", "missingindicator_a"], hide(correlated(30, 3))
    X = as_library(source, dict(zip(names, values.T, strict=True)))
    imputer = VADImputer(**TINY, members=1, add_indicator=True).fit(X)
    flags = ["missingindicator_a__", "missingindicator_a_", "missingindicator_missingindicator_a"]
    assert imputer.get_feature_names_out().tolist() == names + flags
    expected = np.hstack([imputer.model_.impute(values), np.isnan(values)])
    for library in ("default", "pandas", "polars"):
        result = imputer.set_output(transform=library).transform(X)
        assert columns_of(result) == expected.T.tolist()
        assert library == "default" or list(result.columns) == names + flags


def test_indicators_of_names_that_are_passed_in_are_unique():
    imputer = VADImputer(**TINY, members=1, add_indicator=True).fit(hide(correlated(30, 3)))
    flags = imputer.get_feature_names_out([1, "1", "missingindicator_1"])[3:].tolist()
    assert flags == ["missingindicator_1_", "missingindicator_1__", "missingindicator_missingindicator_1"]


@pytest.mark.filterwarnings("ignore:these columns are passed through")
def test_an_arrow_table_keeps_its_names_whatever_pandas_noted_of_them():
    frame = pd.DataFrame(hide(correlated(30, 2)), index=np.arange(30.0) ** 2)
    frame[2] = pd.array([1, 2, None] * 10, "Int64")
    X = pa.Table.from_pandas(frame)
    imputer = VADImputer(**TINY, members=1, add_indicator=True).set_output(transform="pandas")
    result = imputer.fit_transform(X)
    assert list(result) == [*X.column_names, *(f"missingindicator_{place}" for place in range(3))]
    assert result["__index_level_0__"].tolist() == frame.index.tolist()
    assert result["2"].dtype == "Int64"


def odd_names(source):
    """Columns whose names Polars takes for patterns or replaces, and the same under plain names."""
    numbers = hide(correlated(30, 3))
    columns = [*numbers.T, ["u", None, "v"] * 10, [True, False, None] * 10, [1, None, 3, 4, 2] * 6]
    names = ["", "column_0", "z", "^z$", "*", "^.*$"]
    return [as_library(source, dict(zip(each, columns, strict=True))) for each in (names, "abcdef")]


@pytest.mark.parametrize("source", ["pandas", "polars", "arrow"])
def test_a_name_is_never_a_pattern_to_the_imputer(source):
    X, plain = odd_names(source)
    imputer = VADImputer(**TINY, members=1, add_indicator=True)
    expected = columns_of(clone(imputer).fit_transform(plain))
    imputer.fit(X)
    for library in ("default", "pandas", "polars"):
        result = imputer.set_output(transform=library).transform(X)
        assert columns_of(result) == expected
        assert library == "default" or list(result.columns)[:6] == ["", "column_0", "z", "^z$", "*", "^.*$"]


@pytest.mark.parametrize(
    ("kind", "labels"), [(VADClassifier, ["p", "q", None]), (VADRegressor, [1, 5, None])]
)
def test_a_name_is_never_a_pattern_to_a_predictor(kind, labels):
    X, plain = odd_names("polars")
    estimator = kind(generator_options={**TINY, "members": 1}, hidden=(4,), epochs=1, prediction_samples=8)
    expected = clone(estimator).fit(plain, labels * 10).predict(plain)
    assert estimator.fit(X, pl.Series("^y$", labels * 10)).predict(X).tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore:these columns are passed through")
def test_polars_output_takes_the_types_that_only_pandas_has():
    X = pd.DataFrame(
        {
            "sparse": pd.arrays.SparseArray(hide(correlated(20))[:, 0]),
            "counts": pd.arrays.SparseArray([0, 3] * 10),
            "mixed": [1, "a", None, "a"] * 5,
            "complex": [1j, np.nan] * 10,
            "period": pd.period_range("2000", periods=20, freq="M"),
            "interval": pd.interval_range(0, 20),
        }
    )
    imputer = VADImputer(**TINY, members=1).set_output(transform="polars").fit(X)
    result, expected = imputer.transform(X), imputer.model_.impute(X)
    assert result.dtypes[:4] == [pl.Float64, pl.Int64, pl.Object, pl.Object]
    for name in ("sparse", "counts", "mixed"):
        assert result[name].to_list() == expected[name].to_list()
    assert result["complex"].to_list() == [1j, None] * 10
    assert result["period", "interval"].equals(pl.from_pandas(X[["period", "interval"]]))


def test_a_path_is_read_as_its_frame(people, fitted, tmp_path):
    X = people[1].reset_index(drop=True)
    X.to_parquet(tmp_path / "people.parquet")
    assert fitted.transform(tmp_path / "people.parquet").tolist() == fitted.transform(X).tolist()
    X[:0].to_parquet(tmp_path / "empty.parquet")
    with pytest.raises(ValueError, match="at least one row"):
        VADImputer().fit(tmp_path / "empty.parquet")


def test_a_frame_of_numbers_gives_a_float_array(people):
    X = people[1][["height", "shoe", "ducks"]]
    result = VADImputer(**TINY).fit_transform(X)
    assert result.dtype == np.float64
    assert np.array_equal(result[:, 1], result[:, 1].round())
    assert set(result[:, 2]) == {0, 1}


def test_an_object_array_is_read_as_the_frame_that_it_was(people):
    whole, X = people
    imputer = VADImputer(**QUICK, kinds={-5: "number"}, bounds={0: (160, 180)}).fit(X.to_numpy())
    kinds = ["number", "number", "category", "category", "boolean", "number"]
    assert list(imputer.model_.schema.values()) == kinds
    result, gaps = imputer.transform(X.to_numpy()), X.isna().to_numpy()
    assert result[~gaps].tolist() == X.to_numpy()[~gaps].tolist()
    assert (result[:, 2] == whole["size"].to_numpy())[gaps[:, 2]].mean() > 0.8
    assert (result[gaps[:, 0], 0].min(), result[gaps[:, 0], 0].max()) == pytest.approx((160, 180), abs=0.5)
    assert imputer.transform([[None, None, None, None, None, 90.0]])[0, 2:5].tolist() == ["L", "tall", True]
    unnamed = pd.DataFrame(X.to_numpy())
    assert imputer.transform(unnamed)[:, 2].tolist() == result[:, 2].tolist()


@pytest.mark.parametrize(("gap", "marker"), [(np.nan, np.nan), ("?", "?"), ("", "")])
def test_an_array_of_text(gap, marker):
    X = np.array([["a", "x"], ["b", "y"]] * 40 + [["a", gap], [gap, "y"]])
    result = VADImputer(**QUICK, missing_values=marker).fit_transform(X)
    assert result[-2:].tolist() == [["a", "x"], ["b", "y"]]


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame, lambda X: X.astype(object), np.ma.array])
def test_missing_values_marks_gaps_beside_nan(convert):
    X = hide(correlated(60))
    marked = np.where(np.isnan(X) & (np.arange(6) < 3), -200, X)
    result = VADImputer(**TINY, missing_values=-200, add_indicator=True).fit_transform(convert(marked))
    np.testing.assert_array_equal(result[:, :6], VADImputer(**TINY).fit_transform(X))
    np.testing.assert_array_equal(result[:, 6:], np.isnan(X))


def test_a_marker_does_not_become_a_category_or_change_a_dtype():
    X = pd.DataFrame({"n": [1, 2, 2, 1, 0] * 8, "c": ["a", "b", "0", "a", "b"] * 8, "b": [True, False] * 20})
    result = VADImputer(**TINY, missing_values=0).set_output(transform="pandas").fit_transform(X)
    assert (set(result["c"]), result["n"][:4].tolist()) == ({"a", "b"}, [1, 2, 2, 1])
    assert result.dtypes.equals(X.dtypes)
    assert result["b"].equals(X["b"])


@pytest.mark.parametrize("marker", [None, pd.NA, np.float32("nan")])
def test_a_masked_array_and_every_spelling_of_nan(marker):
    X = hide(correlated(30))
    masked = np.ma.array(np.nan_to_num(X, nan=9), mask=np.isnan(X))
    result = VADImputer(**TINY, missing_values=marker).fit_transform(masked)
    np.testing.assert_array_equal(result, VADImputer(**TINY).fit_transform(X))


def test_an_empty_column_is_filled_with_0():
    X = hide(correlated(40))
    X[:, 2] = np.nan
    with pytest.warns(UserWarning, match="in column 2, so VADImputer fills gaps there with 0"):
        imputer = VADImputer(**TINY, add_indicator=True).fit(X)
    assert np.isnan(X[:, 2]).all()
    X[0, 2] = 5
    result = imputer.transform(X)
    assert result[:, 2].tolist() == [5] + [0] * 39
    assert result[:, 8].tolist() == [0] + [1] * 39


def test_an_empty_column_of_any_type_is_filled_with_its_0():
    zeros = {"float64": 0, "Int8": 0, "boolean": False, "string": "0", "object": 0}
    zeros["datetime64[s]"] = pd.Timestamp(0)
    X = pd.DataFrame({dtype: pd.Series([None] * 20, dtype=dtype) for dtype in zeros})
    with pytest.warns(UserWarning, match="no observed cell in columns 'float64', 'Int8'"):
        result = VADImputer(**TINY).set_output(transform="pandas").fit_transform(X)
    assert result.to_dict("list") == {dtype: [zero] * 20 for dtype, zero in zeros.items()}
    assert result.dtypes.equals(X.dtypes)


def test_a_column_of_objects_that_was_empty_may_hold_text_later():
    with pytest.warns(UserWarning, match="no observed cell in column 'x0'"):
        imputer = VADImputer(**TINY).fit([[None, 1.5], [None, 2.5]])
    with pytest.warns(UserWarning, match="categories that training did not"):
        assert imputer.transform([["a", 1.5], [None, 2.5]]).tolist() == [["a", 1.5], ["0", 2.5]]


def test_an_array_of_dates_and_gaps_that_are_passed_through():
    X = np.array([["2021-01-01", "NaT"], ["NaT", "2020-05-05"]] * 5, "datetime64[D]")
    result = VADImputer(**TINY, kinds={1: "passthrough"}).fit_transform(X)
    assert list(map(str, result[:2].flat)) == ["2021-01-01", "nan", "2021-01-01", "2020-05-05"]


def test_a_grid_search_in_two_processes_with_an_encoder_after_it(people):
    X, y = people[1].drop(columns="weight"), people[0]["weight"]
    encode = make_column_transformer(
        (OneHotEncoder(), make_column_selector(dtype_include=["category", "string"])), remainder="passthrough"
    )
    pipeline = make_pipeline(VADImputer(**QUICK).set_output(transform="pandas"), encode, Ridge())
    search = GridSearchCV(pipeline, {"vadimputer__latent_dim": [1, 2]}, cv=2, n_jobs=2, error_score="raise")
    assert search.fit(X, y).cv_results_["mean_test_score"].min() > 0.9
    assert search.best_estimator_[1].transformers_[0][1].categories_[0].tolist() == ["L", "M", "S"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pd.DataFrame.to_numpy])
def test_inside_a_column_transformer(people, convert):
    labels = make_pipeline(VADImputer(**TINY), OneHotEncoder(sparse_output=False))
    columns = make_column_transformer((VADImputer(**TINY), [0, 1]), (labels, [2, 3]))
    result = clone(columns).fit_transform(convert(people[1]))
    assert result.shape == (240, 7)
    assert np.isfinite(result).all()
    assert (result[:, 2:].sum(1) == 2).all()
