"""Small forms of the studies in benchmarks/validity/slopes.py: pooled slopes must not be biased."""

import functools

import numpy as np
import pytest

import vadfast
from benchmarks.validity import slopes


def briefly(table, seed, n):
    """The regressions carry these links, so a short run of the latent model will do."""
    return vadfast.fit(table, seed=seed, effort="fast", epochs=30).draw(table, n=n, seed=seed)


STUDIES = {
    "wide trial": (slopes.trial, 6, {"rows": 3000, "columns": 30}),
    "small trial": (slopes.trial, 30, {"rows": 500, "columns": 8}),
    "survey": (slopes.survey_trial, 6, {"people": slopes.simulate_people(3000, 16), "rows": 3000}),
    "sparse links": (slopes.sparse_links, 3, {"rows": 6000, "columns": 24}),
    "cutoff": (slopes.cutoff, 6, {"rows": 3000}),
    "few rows": (slopes.small, 60, {"rows": 100}),
    "exposure": (slopes.exposure, 6, {"rows": 4000, "columns": 12}),
}


@functools.cache
def result_of(name):
    study, repetitions, sizes = STUDIES[name]
    return slopes.run(study, repetitions, briefly, **sizes)


@pytest.mark.parametrize("name", STUDIES)
def test_a_pooled_slope_is_within_three_percent_give_or_take_its_standard_error(name):
    result = result_of(name)
    assert abs(result.ratio - 1) < 0.03 + min(result.error, 0.02)


def test_the_studies_share_no_bias():
    """This mean has a standard error of about 0.006."""
    assert np.mean([result_of(name).ratio for name in STUDIES]) == pytest.approx(1, abs=0.02)


def test_squares_and_products_keep_most_of_their_coefficients():
    """Networks that train half as long at twice the rate leave a bias of 0.29."""
    assert slopes.interactions(slopes.simulate_interactions(10_000), 1, briefly, draws=3) < 0.25
