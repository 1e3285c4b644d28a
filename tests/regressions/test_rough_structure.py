"""Steps and schedules, wherever they lie in a table, and rows that are mostly empty."""

import numpy as np
import pytest
import torch

import vadfast
from vadfast.kernels.reference import ReferenceOps
from vadfast.regressions import examples
from vadfast.regressions.linear.normal import Normal


def tariffs(rows, columns, seed):
    """The last column is a schedule of the one before it, with which it has no correlation."""
    random = np.random.default_rng(seed)
    table, hour = random.normal(size=(rows, columns)), random.uniform(-12, 12, rows)
    table[:, -2] = hour
    table[:, -1] = (
        np.array([1, -1, 2, 0, -2, 1, -1, 0])[(np.abs(hour) / 1.5).astype(int)] + 0.1 * table[:, -1]
    )
    return table


def error(model, columns):
    truth = tariffs(2000, columns, 9)
    filled = model.impute(np.where(np.arange(columns) == columns - 1, np.nan, truth))
    return np.std(filled[:, -1] - truth[:, -1]) / truth[:, -1].std()


def test_a_schedule_is_found_among_many_columns():
    assert error(vadfast.fit(tariffs(4000, 40, 0), effort="fast", epochs=2), 40) < 0.5


@pytest.mark.parametrize("seed", range(2))
def test_the_trees_gain_from_rows_beyond_the_examples(seed, monkeypatch):
    monkeypatch.setattr(examples, "EXAMPLE_ROWS", 1000)
    few, many = (vadfast.fit(tariffs(rows, 12, seed), effort="fast", epochs=1) for rows in (1000, 12_000))
    assert error(many, 12) < 0.8 * error(few, 12)


@pytest.mark.parametrize("extra", [None, "covariance"])
def test_mostly_empty_rows_get_what_the_op_gives(extra):
    random, ops = np.random.default_rng(0), ReferenceOps()
    root = torch.from_numpy(random.normal(size=(100, 120)))
    ones = torch.ones(100, dtype=torch.float64)
    normal = Normal(root[:, 0], root @ root.T / 120, ones, ones[0], ones[0])
    seen = random.random((12, 100)) < np.linspace(0, 0.5, 12)[:, None]
    x = torch.from_numpy(np.where(seen, random.normal(size=seen.shape), np.nan))
    found, wanted = normal.given(ops, x, extra), ops.condition(normal.precision, x - normal.mean, extra)
    torch.testing.assert_close(found, wanted._replace(mean=wanted.mean + normal.mean))
