"""Draws of a column with few values."""

import numpy as np
import pandas as pd
import pytest

import vadfast


def drawn_over_observed(seed, rows=6000):
    """The shares of the five answers of a scale, of which the top one is a tenth."""
    random = np.random.default_rng(seed)
    z = 0.7 * (random.normal(size=(rows, 1)) + random.normal(size=(rows, 4)))
    table = (
        pd.DataFrame(z[:, 1:])
        .add_prefix("x")
        .assign(answer=np.digitize(z[:, 0], [-1.2, -0.3, 0.6, 1.3]) + 1.0)
    )
    table.loc[random.random(rows) < 0.3, "answer"] = np.nan
    answered = table.dropna()
    drawn = pd.concat(vadfast.fit(table, effort="fast").draw(answered.assign(answer=np.nan), n=5))
    return drawn.answer.value_counts(normalize=True) / answered.answer.value_counts(normalize=True)


def test_the_ends_of_a_scale_are_drawn_as_often_as_they_were_observed():
    """With intervals from one latent draw of a few rows, the ends came out at 1.1 and 0.9."""
    ratios = (drawn_over_observed(0) + drawn_over_observed(1)) / 2
    assert ratios.to_numpy() == pytest.approx(np.ones(5), abs=0.07)
