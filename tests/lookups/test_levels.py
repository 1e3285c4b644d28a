"""A group-by's table, against pandas, however its rows are batched."""

import numpy as np
import pandas as pd
import pytest

from vadfast.lookups.distinct import Distinct
from vadfast.lookups.levels import Design, Rows, merged, published, summarise

ENDLESS = np.repeat([[-np.inf], [np.inf]], 4, axis=1)


def design(slope=0.0):
    """By column 0: the mean of column 1, adjusted for column 3, and the commonest class of column 2."""
    targets = np.array([1, 2]), np.array([False, True]), np.array([2.0, 0.5])
    inputs = np.array([3]), np.array([-1]), np.array([np.inf]), np.array([[slope], [0.0]])
    return Design(np.array([0]), *targets, np.array([False]), np.ones(1), *inputs, np.array([1, 2, 3]))


def table(seed, gaps=0.2):
    random = np.random.default_rng(seed)
    level, x = random.integers(40, size=2000), random.normal(size=2000)
    kind = np.where(random.random(2000) < 0.9, level % 3, 3)
    values = np.column_stack([level / 7, 1e9 + level + 3 * x, kind, x])
    return np.where(random.random(values.shape) < gaps, np.nan, values)


def in_batches(design, values, batches):
    levels = merged(
        design,
        [summarise(design, Rows(part, np.empty((0, len(part))))) for part in np.array_split(values, batches)],
    )
    return levels.take(levels.cells[0].argsort())


@pytest.mark.parametrize("batches", [1, 7, 600])
@pytest.mark.parametrize("seed", range(3))
def test_levels_have_the_moments_that_pandas_finds(seed, batches):
    values = table(seed)
    levels, groups = in_batches(design(), values, batches), pd.DataFrame(values).groupby(0)
    np.testing.assert_array_equal(levels.rows, groups.size())
    np.testing.assert_array_equal(levels.counts, groups[[1, 2]].count().T)
    np.testing.assert_allclose(levels.values[0], groups[1].mean(), rtol=0, atol=1e-5)
    np.testing.assert_allclose(4 * levels.variances[0], groups[1].var(ddof=0), rtol=1e-5)
    np.testing.assert_array_equal(levels.values[1], np.arange(40) % 3)


@pytest.mark.parametrize("batches", [1, 7, 100])
def test_a_mean_is_of_all_the_levels_rows_and_not_only_of_those_that_show_it(batches):
    whole = table(0, gaps=0)
    values = whole.copy()
    values[whole[:, 3] > 0.5, 1] = np.nan
    levels = in_batches(design(slope=3), values, batches)
    np.testing.assert_allclose(levels.values[0], pd.DataFrame(whole).groupby(0)[1].mean(), rtol=0, atol=1e-5)


def test_a_constant_is_kept_bit_for_bit():
    values = table(0)
    values[:, 1] = np.sqrt(values[:, 0]) + 0 * values[:, 1]
    levels = published(design(slope=3), in_batches(design(slope=3), values, 5), ENDLESS, np.zeros(2, bool))
    np.testing.assert_array_equal(levels.values[0], np.sqrt(levels.cells[0]))
    assert len(levels.hashes) == 40
    assert not levels.variances[0].any()


@pytest.mark.parametrize(
    ("cells", "people", "is_constant", "kept"),
    [
        ([1, 2, 3], None, False, [2]),
        ([1, 2], None, False, []),
        ([1, 1], None, True, []),
        ([1, 2, np.nan], None, True, []),
        ([1, np.nan, np.nan], None, False, []),
        ([1, np.nan, np.nan], None, True, [1]),
        ([1, 2, 3, 2], [0, 0, 1, 1], False, []),
        ([1, 2, 3, 2], [0, 0, 1, 2], False, [2]),
    ],
)
def test_nothing_is_published_of_under_three_rows_or_people(cells, people, is_constant, kept):
    values = np.full((len(cells), 4), np.nan)
    values[:, 0], values[:, 1], values[:2, 3] = 5, cells, (77, 78)
    people = np.array(people or [], float).reshape(-1, len(cells))
    levels = merged(
        design(), [summarise(design(), Rows(values[[i]], people[:, [i]])) for i in range(len(cells))]
    )
    levels = published(design(), levels, ENDLESS, np.full(2, is_constant))
    assert levels.values[0].tolist() == kept
    assert np.isnan(levels.centres).all()


def test_copies_count_as_one_row_whatever_their_gaps_and_batches():
    values = np.tile([5.0, 1, 2, 77], (9, 1))
    values[np.arange(9), 1 + np.arange(9) % 3] = np.nan
    levels = published(design(), in_batches(design(), values, 4), ENDLESS, np.ones(2, bool))
    assert not len(levels.hashes)


@pytest.mark.parametrize("seed", range(5))
def test_distinct_values_are_counted_exactly_up_to_three_in_two_steps(seed):
    random = np.random.default_rng(seed)
    cells, part = random.choice([1, 2, 3, 4, np.nan], 600), random.integers(400, size=600)
    found = Distinct.of_rows(cells[None]).merged(part, 400).merged(np.arange(400) // 2, 200)
    wanted = pd.Series(cells).groupby(part // 2).nunique().reindex(range(200), fill_value=0)
    np.testing.assert_array_equal(found.counts[0], wanted.clip(upper=3))
