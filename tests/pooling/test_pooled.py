"""The methods of `Pooled`."""

import copy
import pickle
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import vadfast

ESTIMATES = pd.DataFrame({"a": [1.0, 1.4, 0.9, 1.1], "b": [2.0, 2.2, 2.7, 1.9]})
COVARIANCES = [np.array([[0.5, 0.2], [0.2, 0.8]])] * 4
FIELDS = ["estimate", "std_error", "df", "low", "high", "fmi"]


@pytest.fixture
def pooled():
    return vadfast.pool(ESTIMATES, COVARIANCES, df=50)


def test_vars_has_only_the_fields_and_a_copy_can_still_test(pooled):
    for each in (pooled, pickle.loads(pickle.dumps(pooled)), copy.deepcopy(pooled)):
        assert each.test(["a", "b"]) == pooled.test(["a", "b"])
        pd.testing.assert_frame_equal(pd.DataFrame(vars(each)), pooled.to_frame()[FIELDS])


def test_one_that_was_constructed_has_all_but_the_test(pooled):
    made = pickle.loads(pickle.dumps(vadfast.Pooled(*vars(pooled).values())))
    pd.testing.assert_frame_equal(made.to_frame(), pooled.to_frame().assign(mc_error=np.nan))
    with pytest.raises(ValueError, match="call pool"):
        made.test(["a"])


def test_the_monte_carlo_error_is_how_far_the_estimate_moves_with_other_draws():
    runs = [vadfast.pool(each, [1.0] * 20) for each in np.random.default_rng(0).normal(size=(400, 20))]
    errors = [each.to_frame()["mc_error"].item() for each in runs]
    assert np.mean(errors) == pytest.approx(np.std([each.estimate for each in runs]), rel=0.12)


def test_the_p_value_is_the_level_at_which_the_interval_touches_0():
    p_value = vadfast.pool([1.0, 2.0, 3.0], [0.5, 1.0, 1.5]).p_value
    assert isinstance(p_value, float)
    pooled = vadfast.pool([1.0, 2.0, 3.0], [0.5, 1.0, 1.5], level=1 - p_value)
    assert pooled.to_frame()["low"].tolist() == pytest.approx([0], abs=1e-8)


@pytest.mark.parametrize("m", [2, 3, 4])
def test_with_few_tables_the_test_of_one_term_is_its_t_test(m):
    pooled = vadfast.pool(ESTIMATES[:m], [[0.5, 0.8]] * m, df=30)
    assert_allclose([pooled.test("b").df[1], pooled.test("b").p_value], [pooled.df["b"], pooled.p_value["b"]])


@pytest.mark.parametrize("df", [1, 3, 5, 7, 10, 100])
def test_the_test_has_fewer_degrees_of_freedom_than_complete_data(df):
    assert 0 < vadfast.pool(ESTIMATES, COVARIANCES, df=df).test(["a", "b"]).df[1] < df


def test_the_test_does_not_depend_on_names_or_units(pooled):
    units = np.array([1e-9, 1e9])
    scaled = vadfast.pool(ESTIMATES.to_numpy() * units, np.array(COVARIANCES) * np.outer(units, units), df=50)
    assert_allclose(scaled.test(np.array([1, 0])).p_value, pooled.test(["a", "b"]).p_value)


def test_a_multinomial_term_is_tested_in_every_equation():
    x, z, noise = np.random.default_rng(0).standard_normal((3, 100))
    fit = smf.mnlogit("y ~ x + z", pd.DataFrame({"x": x, "z": z, "y": np.digitize(x + noise, [-1, 1])}))
    fit = fit.fit(disp=0)
    pooled, slopes = vadfast.pool([fit, fit]), fit.params.loc["x"].to_numpy()
    covariance = fit.cov_params().to_numpy()[np.ix_([1, 4], [1, 4])]
    assert_allclose(pooled.test(["x"]).statistic, slopes @ np.linalg.solve(covariance, slopes) / 2)
    assert_allclose(pooled.test([("z", 1)]).statistic, fit.tvalues.loc["z", 1] ** 2)
    assert pooled.to_frame().loc[("z", 0), "estimate"] == fit.params.loc["z", 0]


@pytest.mark.parametrize(
    ("variances", "terms", "error", "message"),
    [
        (COVARIANCES, ["a", "c"], ValueError, "no term 'c'; the terms are 'a', 'b'"),
        (COVARIANCES, [], ValueError, "at least one"),
        (COVARIANCES, ["a", "a"], ValueError, "twice"),
        (COVARIANCES, [True, False], TypeError, "names or positions"),
        (np.ones((4, 2)), ["a", "b"], ValueError, "needs the terms' covariances"),
        (np.ones((4, 2, 2)), ["a", "b"], ValueError, "singular"),
    ],
)
def test_a_test_that_cannot_be_made_says_why(variances, terms, error, message):
    with pytest.raises(error, match=message):
        vadfast.pool(ESTIMATES, variances).test(terms)


def test_polars_estimates_need_pandas_only_for_to_frame(pooled, monkeypatch):
    estimates, expected = pl.from_pandas(ESTIMATES), pooled.p_value.tolist()
    monkeypatch.setitem(sys.modules, "pandas", None)
    found = vadfast.pool(estimates, COVARIANCES, df=50)
    assert_allclose(found.p_value, expected)
    assert_allclose(found.test(["b"]).statistic, pooled.test(["b"]).statistic)
    with pytest.raises(ImportError, match="pip install pandas"):
        found.to_frame()
