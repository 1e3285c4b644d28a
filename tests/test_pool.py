import numpy as np
import pandas as pd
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


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([1.0], [1.0]), {}, ValueError, "at least 2"),
        ((ESTIMATES,), {}, TypeError, "pass variances"),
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
