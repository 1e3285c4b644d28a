"""Tables with few rows and many gaps in each, over which the regressions can afford few passes."""

import numpy as np
import pytest

import vadfast
from tests.tables import TINY, coverage, hide, rmse


def short_table():
    random = np.random.default_rng(0)
    return random.normal(size=(150, 30)) @ random.normal(size=(30, 140)) / 30**0.5 + 0.3 * random.normal(
        size=(150, 140)
    )


def test_a_short_table_is_filled_near_its_noise_and_its_draws_cover():
    truth = short_table()
    table = hide(truth)
    model = vadfast.fit(table, effort="fast")
    assert rmse(model.impute(table), truth, table) < 0.5
    assert 0.86 < coverage(model.draw(table, n=39), truth, table) < 0.95


def kept_share(columns, seed):
    """Of a treatment's effect, in the draws for people who are alike but for it."""
    random = np.random.default_rng(seed)
    x, arm = random.normal(size=(300, columns)), random.integers(2, size=300)
    y = np.where(random.random(300) < 0.4, np.nan, 1.5 * arm + random.normal(size=300))
    table, seen = np.column_stack([x, arm, y]), ~np.isnan(y)
    pairs = np.column_stack([np.tile(random.permuted(x[:100], axis=0), (2, 1)), np.arange(200) // 100])
    drawn = np.mean(
        vadfast.fit(table, **TINY).draw(np.pad(pairs, ((0, 0), (0, 1)), constant_values=np.nan)), 0
    )
    return (drawn[100:, -1] - drawn[:100, -1]).mean() / np.polyfit(arm[seen], y[seen], 1)[0]


@pytest.mark.parametrize("columns", [100, 250])
def test_a_strong_effect_is_not_shrunk_with_the_noise(columns):
    assert np.mean([kept_share(columns, seed) for seed in range(4)]) == pytest.approx(1, abs=0.12)
