"""New rows beyond the training range follow the lines that training bore out, and no others."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import vadfast

pytestmark = pytest.mark.filterwarnings("ignore::vadfast.DriftWarning")


def people(ages, seed):
    """Hours level off with age, while savings go on rising."""
    random = np.random.default_rng(seed)
    age, noise = random.uniform(*ages, 2000), random.normal(size=(2, 2000))
    hours = 40 - 25 * np.exp((16 - age) / 8) + 3 * noise[0]
    return pd.DataFrame({"age": age, "hours": hours, "savings": 2 * age + 4 * noise[1]})


@pytest.fixture(scope="module")
def young():
    return vadfast.fit(people((16, 35), 0), effort="fast")


def rmse(filled, truth):
    return np.sqrt(np.mean((filled - truth) ** 2))


def test_a_straight_line_goes_on(young):
    old = people((45, 55), 1)
    assert rmse(young.impute(old.assign(savings=np.nan)).savings, old.savings) < 6


def test_a_curve_gives_no_worse_fills_than_the_median(young):
    old = people((60, 80), 1).assign(savings=np.nan)
    filled = young.impute(old.assign(hours=np.nan)).hours
    assert rmse(filled, old.hours) < 1.2 * rmse(people((16, 35), 0).hours.median(), old.hours)


def test_two_months_do_not_make_a_trend():
    random = np.random.default_rng(0)
    month = random.integers(1, 3, 2000)
    model = vadfast.fit(np.column_stack([month, 1020 - 4 * month + random.normal(size=2000)]), effort="fast")
    assert model.impute([[7, np.nan]])[0, 1] == pytest.approx(1014, abs=2)
    inside, outside = (np.std(model.draw([[each, np.nan]], n=200), axis=0)[0, 1] for each in (2, 7))
    assert outside > 1.5 * inside


def test_a_conversion_and_a_total_stay_exact():
    random = np.random.default_rng(0)
    celsius = random.uniform(0, 100, 800)
    rest = (celsius - 50) ** 2 / 20 + 10 * random.normal(size=800)
    model = vadfast.fit(np.column_stack([celsius, 32 + 1.8 * celsius, rest, celsius + rest]), effort="fast")
    filled = model.impute([[150, np.nan, 60, np.nan]])
    assert_allclose(filled, [[150, 302, 60, 210]], atol=0.5, equal_nan=False)


def test_a_rows_results_do_not_depend_on_its_batch(young):
    rows = people((20, 60), 2)[:60].assign(hours=np.nan)
    assert_allclose(young.impute(rows)[40:], young.impute(rows[40:]), atol=1e-3, equal_nan=False)
    whole, part = young.draw(rows, n=3), young.draw(rows[40:], n=3, row_offset=40)
    assert_allclose(np.array(whole)[:, 40:], part, atol=1e-3, equal_nan=False)


def test_an_update_makes_its_rows_familiar():
    random = np.random.default_rng(0)
    month = random.integers(1, 4, 3000)
    table = np.column_stack([month, 10 * month + random.normal(size=3000)])
    model = vadfast.fit(table[month < 3], effort="fast")
    model.partial_fit(table[month == 3])
    assert model.impute([[3, np.nan]])[0, 1] == pytest.approx(30, abs=2)


def test_a_drifted_batch_is_warned_of_and_a_few_outliers_are_not(young):
    usual = people((16, 35), 3).assign(hours=np.nan)
    usual.loc[:9, "age"] = 90
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        young.impute(usual)
    for batch in (usual[:1], usual.assign(age=usual.age + 12)):
        with pytest.warns(vadfast.DriftWarning, match="far outside the training range in 'age', so"):
            young.impute(batch)
