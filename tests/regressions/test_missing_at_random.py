"""Wherever cells are missing at random, fills and draws are unbiased, whatever the pattern of gaps."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.special import expit

import vadfast

BRIEF = {"effort": "fast", "epochs": 30}


def random_covariance(random, columns):
    """Each column follows the one before it, and some of the others."""
    paths = np.tril(random.normal(0, 0.3, (columns, columns)), -2)
    paths += np.diag(random.choice([-1, 1], columns - 1) * random.uniform(0.5, 1, columns - 1), -1)
    mixing = np.linalg.inv(np.eye(columns) - paths)
    mixing /= np.linalg.norm(mixing, axis=1, keepdims=True)
    return mixing @ mixing.T


def random_gaps(random, truth, pattern):
    """The first column is complete. A cell's chance of a gap depends on an observed cell before it."""
    gaps = np.zeros(truth.shape, bool)
    for column in range(1, truth.shape[1]):
        cause = {"dropout": column - 1, "screening": 0, "scattered": random.integers(column)}[pattern]
        seen = np.where(gaps[:, cause], 0, truth[:, cause])
        gaps[:, column] = random.random(len(truth)) < expit(random.choice([-2, 2]) * seen - 1.6)
        gaps[:, column] |= gaps[:, cause] & (pattern == "dropout")
    return gaps


def true_means(table, covariance):
    """Each gap's mean given the observed cells of its row."""
    means, gaps = table.copy(), np.isnan(table)
    for lost in np.unique(gaps, axis=0):
        rows = (gaps == lost).all(1)
        slopes = np.linalg.solve(covariance[np.ix_(~lost, ~lost)], covariance[np.ix_(~lost, lost)])
        means[np.ix_(rows, lost)] = table[np.ix_(rows, ~lost)] @ slopes
    return means


@pytest.mark.parametrize("pattern", ["dropout", "screening", "scattered"])
@settings(max_examples=4, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32 - 1), columns=st.integers(3, 5))
def test_random_tables_with_random_gaps_have_no_bias(pattern, seed, columns):
    """With the true model, the sampling error of such a mean is about 0.03."""
    random = np.random.default_rng(seed)
    covariance = random_covariance(random, columns)
    truth = random.multivariate_normal(np.zeros(columns), covariance, 6000)
    table = np.where(random_gaps(random, truth, pattern), np.nan, truth)
    order = random.permutation(columns)
    table, means = table[:, order], true_means(table, covariance)[:, order]
    model, gaps = vadfast.fit(table, **BRIEF), np.isnan(table)
    for filled in (model.impute(table), np.mean(model.draw(table, n=4), axis=0)):
        bias = (filled - means).sum(0) / gaps.sum(0).clip(min=1)
        assert np.abs(bias).max() < 0.15


def test_those_who_refuse_a_filter_question_are_not_taken_to_say_no():
    random = np.random.default_rng(0)
    owns, refuses = random.random(2000) < 0.4, random.random(2000) < 0.25
    survey = pd.DataFrame({"age": random.normal(45, 12, 2000), "has_car": np.where(owns, "yes", "no")})
    survey["miles"] = np.where(owns, random.normal(8000, 2000, 2000), np.nan)
    survey.loc[refuses, ["has_car", "miles"]] = None
    shares = [(each.has_car[refuses] == "yes").mean() for each in vadfast.fit(survey, **BRIEF).draw(survey)]
    assert np.mean(shares) == pytest.approx(owns[~refuses].mean(), abs=0.05)


def slope_in(tables, x, y):
    return np.mean([np.polyfit(x(each), y(each), 1)[0] for each in tables])


def test_a_link_between_the_ends_of_a_long_questionnaire_is_kept():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.choice(list("abcdefghi"), (1200, 100))).add_prefix("q")  # 800 features
    table.insert(0, "arm", random.integers(2, size=1200))
    table["y"] = np.where(random.random(1200) < 0.4, np.nan, table.arm + random.normal(size=1200))
    drawn = vadfast.fit(table, effort="fast", epochs=3).draw(table, n=8)
    pooled, observed = (slope_in(each, lambda t: t.arm, lambda t: t.y) for each in (drawn, [table.dropna()]))
    assert pooled == pytest.approx(observed, rel=0.08)


def test_concentrations_keep_the_relation_of_their_logs():
    random = np.random.default_rng(0)
    truth = np.exp(random.normal(size=(2000, 1)) + 0.65 * random.normal(size=(2000, 4)))
    table = np.where(random.random(truth.shape) < 0.3, np.nan, truth)
    drawn = np.log(vadfast.fit(table, **BRIEF).draw(table, n=10))
    pooled, whole = (
        slope_in(each, lambda t: t[:, 0], lambda t: t[:, 1]) for each in (drawn, [np.log(truth)])
    )
    assert pooled == pytest.approx(whole, rel=0.05)


def test_a_drug_that_works_in_one_subgroup_keeps_most_of_its_effect():
    def kept(seed):
        random = np.random.default_rng(seed)
        arm, marker = random.integers(2, size=1000), random.random(1000) < 0.3
        base, noise = random.normal(size=(2, 1000))
        y = np.where(random.random(1000) < 0.4, np.nan, base / 2 + 0.8 * arm * marker + noise)
        table, seen = np.column_stack([arm, marker, base, y]), ~np.isnan(y)
        design = np.column_stack([arm * marker, arm, marker, base, np.ones(1000)])
        drawn = np.mean(vadfast.fit(table, **BRIEF).draw(table, n=10), axis=0)[:, -1]
        return [np.linalg.lstsq(design[rows], each[rows])[0][0] for each, rows in ((drawn, ...), (y, seen))]

    pooled, observed = np.mean([kept(seed) for seed in range(4)], axis=0)
    assert 0.8 < pooled / observed < 1.1


def test_draws_of_a_column_with_few_values_land_on_those():
    random = np.random.default_rng(0)
    x, doses = random.normal(size=1500), np.array([0.025, 0.05, 0.1, 0.15, 0.23, 0.3])
    dose = doses[np.digitize(x + 0.6 * random.normal(size=1500), [-1.2, -0.5, 0, 0.5, 1.2])]
    gaps = random.random(1500) < 0.3
    table = np.column_stack([x, np.where(gaps, np.nan, dose)])
    drawn = np.array(vadfast.fit(table, **BRIEF).draw(table, n=10))[:, gaps, 1]
    assert np.isin(drawn, doses).mean() > 0.99
    for value in doses:
        assert (drawn == value).mean() == pytest.approx((dose[gaps] == value).mean(), abs=0.06)
