"""`pool` and `Pooled.test` agree with R.

The numbers are from mice 3.19.0, mitml 0.4.5 and R 4.5.3. `vadfast.stack(*drawn(5))` was written as a CSV,
read by `as.mids`, and analysed by `lm`, `glm` and `coxph`, then by `summary(pool(...))` and `D1`.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import vadfast

LEVELS = ["f[T.b]", "f[T.c]"]
MODELS = {
    "lm": lambda table: smf.ols("y ~ f + x", table).fit(),
    "glm": lambda table: smf.logit("yes ~ f + x", table).fit(disp=0),
    "coxph": lambda table: smf.phreg("time ~ f + x", table, status=table["event"]).fit(),
}


def drawn(m):
    """A table and m completions of it. They use no random numbers, which another NumPy might change."""
    row, letters = np.arange(90), np.array(list("abc"))
    X = pd.DataFrame({"x": np.sin(row), "f": letters[row * row // 7 % 3], "time": 1.0 + row * 37 % 91})
    X["event"] = (row % 5 < 2) * 1
    X["y"] = X["x"] + (X["f"] == "b") + 1.5 * np.cos(row * row)
    X["yes"] = (X["y"] > 0.3) * 1
    no_x, no_f = row % 4 == 0, row % 7 == 0
    tables = [
        X.assign(
            x=X["x"] + no_x * np.cos(row * (i + 2)), f=X["f"].mask(no_f, letters[row * (i + 1) // 5 % 3])
        )
        for i in range(m)
    ]
    return X.assign(x=X["x"].mask(no_x), f=X["f"].mask(no_f)), tables


@cache
def fits(model):
    return [MODELS[model](table) for table in drawn(5)[1]]


@pytest.mark.parametrize(
    ("model", "term", "expected"),
    [
        ("lm", "f[T.b]", [0.72511466, 0.44628918, 22.346343, -0.19960144, 1.6498308, 0.38176412, 0.11823532]),
        ("lm", "x", [0.78612668, 0.17712377, 34.497101, 0.42635883, 1.1458945, 0.27326457, 8.8501673e-05]),
        ("glm", "x", [0.79082926, 0.33372874, 40.662428, 0.11668043, 1.4649781, 0.23440956, 0.022633442]),
        ("coxph", "x", [-0.1235955, 0.21391575, 29.10836, -0.56103158, 0.31384062, 0.10847708, 0.56785808]),
    ],
)
def test_pool(model, term, expected):
    frame = vadfast.pool(fits(model)).to_frame()
    assert list(frame) == ["estimate", "std_error", "df", "low", "high", "fmi", "p_value", "mc_error"]
    assert_allclose(frame.loc[term][:-1], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "m", "df", "terms", "expected"),
    [
        ("lm", 5, None, LEVELS, [1.5354786, 2, 30.245815, 0.23167211]),
        ("lm", 5, None, [*LEVELS, "x"], [7.298091, 3, 46.356377, 4.1599054e-04]),
        ("lm", 5, None, ["x"], [19.698419, 1, 4, 0.011348953]),
        ("lm", 4, None, LEVELS, [1.3081017, 2, 16.313389, 0.29723602]),
        ("lm", 3, None, LEVELS, [1.1159077, 2, 4, 0.41199394]),
        ("lm", 5, 20, LEVELS, [1.5354786, 2, 11.078358, 0.25787348]),
        ("lm", 5, 7, LEVELS, [1.5354786, 2, 4.0000033, 0.32000994]),
        ("glm", 5, None, LEVELS, [1.5112674, 2, 43.454009, 0.23199846]),
        ("coxph", 5, None, LEVELS, [0.22845361, 2, 17.455289, 0.79810525]),
        # These two are from mitml's `testModels` without `df.com`.
        ("lm", 5, np.inf, LEVELS, [1.5354786, 2, 53.801458, 0.22464009]),
        ("lm", 5, np.inf, ["x"], [19.698419, 1, 74.112735, 3.1041299e-05]),
    ],
)
def test_d1(model, m, df, terms, expected):
    result = vadfast.pool(fits(model)[:m], df=df).test(terms)
    assert_allclose([result.statistic, *result.df, result.p_value], expected, rtol=1e-5)
