import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import vadfast

ESTIMATES, VARIANCES = [1.0, 2.0, 3.0], [0.5, 1.0, 1.5]


def test_rubins_rules_by_hand():
    # within 1, between 1, so total = 1 + 4/3, and the gaps' share of it is 4/7
    pooled = vadfast.pool(ESTIMATES, VARIANCES, level=0.9)
    df = 2 * (7 / 4) ** 2
    assert_allclose([pooled.estimate, pooled.std_error**2, pooled.df], [2, 7 / 3, df])
    assert_allclose([pooled.low, pooled.high], stats.t.interval(0.9, df, 2, np.sqrt(7 / 3)))
    assert_allclose(pooled.fmi, (4 / 3 + 2 / (df + 3)) / (4 / 3 + 1))


def test_barnard_rubin_degrees_of_freedom():
    large, observed = 2 * (7 / 4) ** 2, 11 / 13 * 10 * 3 / 7
    assert_allclose(vadfast.pool(ESTIMATES, VARIANCES, df=10).df, large * observed / (large + observed))


def test_equal_estimates_give_the_complete_data_interval():
    pooled = vadfast.pool([2.0] * 5, [4.0] * 5)
    assert (pooled.df, pooled.fmi) == (np.inf, 0)
    assert_allclose(pooled.high, 2 + 2 * stats.norm.ppf(0.975))
    assert vadfast.pool([2.0] * 5, [0.0] * 5).low == 2


def test_vectors_and_covariance_matrices_are_pooled_by_element():
    estimates, variances = np.column_stack([ESTIMATES, [5, 5, 6]]), np.column_stack([VARIANCES, [1, 1, 1]])
    expected = [vadfast.pool(estimates[:, i], variances[:, i]).low for i in range(2)]
    assert_allclose(vadfast.pool(estimates, variances).low, expected, equal_nan=False)
    assert_allclose(
        vadfast.pool(estimates, [np.diag(v) + 0.1 - 0.1 * np.eye(2) for v in variances]).low, expected
    )


def regression(seed, formula="y ~ x"):
    x, noise = np.random.default_rng(seed).standard_normal((2, 40))
    return smf.ols(formula, pd.DataFrame({"x": x, "y": x + noise})).fit()


def test_statsmodels_results_keep_their_names():
    results = [regression(seed) for seed in range(4)]
    pooled = vadfast.pool(results)
    expected = vadfast.pool([r.params["x"] for r in results], [r.bse["x"] ** 2 for r in results], df=38)
    assert list(pooled.estimate.index) == ["Intercept", "x"]
    assert_allclose([pooled.low["x"], pooled.df["x"]], [expected.low, expected.df], equal_nan=False)
    with pytest.raises(ValueError, match="different terms"):
        vadfast.pool([*results, regression(0, "y ~ I(x**2)")])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_frame_has_a_row_for_each_table(convert):
    # It is square, so a transposed reading would not fail by its shape.
    estimates = pd.DataFrame({"a": ESTIMATES, "*": [10, 20, 60], "c": [0, 0, 3]}, index=[7, 1, 2])
    pooled = vadfast.pool(convert(estimates), convert(estimates * 0 + 1))
    assert pooled.estimate.to_dict() == {"a": 2, "*": 30, "c": 1}
    assert_allclose(pooled.std_error["a"] ** 2, 7 / 3)
    with pytest.raises(ValueError, match="different terms"):
        vadfast.pool(convert(estimates), convert(estimates[["c", "*", "a"]]))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_columns_of_each_tables_frame_are_checked(convert):
    one, swapped = convert({"a": [1, 3], "b": [4, 2]}), convert({"b": [4, 2], "a": [1, 3]})
    assert list(vadfast.pool([one, one], [one, one]).estimate) == ["a", "b"]
    with pytest.raises(ValueError, match="different terms"):
        vadfast.pool([one, swapped], [one, one])


@pytest.mark.parametrize("convert", [pd.Series, pl.Series, pa.array, iter])
def test_a_column_has_a_number_for_each_table(convert):
    assert vadfast.pool(convert(ESTIMATES), convert(VARIANCES)).low == vadfast.pool(ESTIMATES, VARIANCES).low


@pytest.mark.parametrize("noise", [0, 3e-16])
def test_a_slope_of_0_with_no_error_is_refused(noise):
    estimates = pd.DataFrame({"x": ESTIMATES, "f[T.b]": [4, noise, 5]})
    with pytest.raises(ValueError, match=r"table 1, term 'f\[T.b\]'"):
        vadfast.pool(estimates, estimates**2)


def test_a_share_of_0_and_a_term_of_tiny_scale_are_pooled():
    assert_allclose(vadfast.pool([0, 0.01, 0.02], [0, 1e-4, 2e-4]).estimate, 0.01)
    pooled = vadfast.pool([[1, 1e-20, 0], [2, 3e-20, 0]], [[1, 1e-40, 0]] * 2)
    assert_allclose(pooled.estimate, [1.5, 2e-20, 0])


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([1.0], [1.0]), {}, ValueError, "at least 2"),
        ((ESTIMATES,), {}, TypeError, "pass variances"),
        ((dict(enumerate(ESTIMATES)), VARIANCES), {}, TypeError, r"list\(estimates.values"),
        ((ESTIMATES, dict(enumerate(VARIANCES))), {}, TypeError, r"list\(variances.values"),
        ((set(ESTIMATES), VARIANCES), {}, TypeError, "is a set"),
        ((pl.LazyFrame({"a": ESTIMATES}), VARIANCES), {}, TypeError, "collect"),
        ((ESTIMATES, [1.0, 1.0]), {}, ValueError, "shape"),
        ((ESTIMATES, [1.0, -1.0, 1.0]), {}, ValueError, "negative"),
        (([1.0, np.nan, 2.0], VARIANCES), {}, ValueError, "table 1"),
        ((ESTIMATES, VARIANCES), {"level": 95}, ValueError, "level"),
        ((ESTIMATES, VARIANCES), {"df": 0}, ValueError, "df"),
    ],
)
def test_bad_input_is_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        vadfast.pool(*arguments, **options)
