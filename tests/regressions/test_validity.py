"""Small forms of the studies in benchmarks/validity.py: pooled slopes must not be biased."""

import pytest

import vadfast
from benchmarks import validity


def briefly(table, seed, n):
    """The regressions carry these links, so a short run of the latent model will do."""
    return vadfast.fit(table, seed=seed, effort="fast", epochs=30).draw(table, n=n, seed=seed)


@pytest.mark.parametrize(
    ("study", "repetitions", "sizes", "within"),
    [
        (validity.trial, 6, {"columns": 40}, 0.1),
        (validity.survey_trial, 6, {"people": validity.simulate_people()}, 0.1),
        (validity.sparse_links, 2, {"rows": 1500, "columns": 50}, 0.15),
        (validity.cutoff, 2, {}, 0.06),
        (validity.exposure, 3, {}, 0.09),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_pooled_slope_is_unbiased(study, repetitions, sizes, within):
    assert validity.run(study, repetitions, briefly, **sizes).ratio == pytest.approx(1, abs=within)


def test_squares_and_products_keep_most_of_their_coefficients():
    """The latent model alone leaves a bias of 0.42."""
    assert validity.interactions(validity.simulate_interactions(4000), 1, briefly, draws=5) < 0.37
