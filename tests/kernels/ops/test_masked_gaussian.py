"""masked_gaussian on every backend, against the reference."""

import math

import pytest
import torch

from tests.kernels.problems import gaussian_problem
from tests.kernels.target import same_bits

OP = "masked_gaussian"
either_std = pytest.mark.parametrize("per_cell", [False, True], ids=["per_column", "per_cell"])


@pytest.mark.parametrize("gradients", [False, True], ids=["forward", "gradients"])
@pytest.mark.parametrize("gather", [False, True], ids=["all_rows", "gathered"])
@pytest.mark.parametrize("mask", [False, True], ids=["nan_gaps", "mask"])
@either_std
@pytest.mark.parametrize("columns", [13, 32])
def test_every_option(target, columns, per_cell, mask, gather, gradients):
    target.check(
        OP, gaussian_problem(2, 37, columns, per_cell=per_cell, mask=mask, gather=gather, gradients=gradients)
    )


# Either side of a vector, a warp and a block, in rows and in columns.
@pytest.mark.parametrize(
    ("samples", "batch", "columns"),
    [
        *[
            (1, 1, 1),
            (3, 257, 1),
            (1, 300, 3),
            (2, 129, 4),
            (5, 65, 5),
            (1, 33, 17),
            (1, 64, 32),
            (2, 9, 100),
        ],
        *[(1, 9, 128), (2, 5, 129), (2, 3, 260), (1, 5, 784), (2, 2, 1024), (2, 3, 1025), (1, 2, 2052)],
    ],
)
@either_std
def test_odd_shapes(target, samples, batch, columns, per_cell):
    target.check(OP, gaussian_problem(samples, batch, columns, per_cell=per_cell))


@either_std
def test_tens_of_thousands_of_columns(target, per_cell):
    target.check(OP, gaussian_problem(1, 2, 30_001, per_cell=per_cell))


@pytest.mark.parametrize(("samples", "batch", "columns"), [(3000, 2, 5), (1, 40_000, 32)])
def test_many_samples_or_rows(target, samples, batch, columns):
    target.skip_if_interpreted()
    target.check(OP, gaussian_problem(samples, batch, columns))


def test_more_tiles_than_the_largest_grid(target):
    target.skip_if_interpreted()
    target.check(OP, gaussian_problem(8200, 1, 2, gradients=False))


@pytest.mark.parametrize("columns", [32, 1030])
def test_workers_that_take_several_tiles(target, columns, monkeypatch):
    if hasattr(target.ops, "parts"):
        monkeypatch.setattr(target.ops, "parts", lambda _: 2)
    target.check(OP, gaussian_problem(3, 3000 // columns + 1, columns))


@pytest.mark.parametrize("gather", [False, True], ids=["empty_table", "no_rows"])
@either_std
def test_empty_batch(target, gather, per_cell):
    log_lik, _, d_log_std = target.check(OP, gaussian_problem(2, 0, 5, per_cell=per_cell, gather=gather))
    assert log_lik.shape == (2, 0)
    assert not d_log_std.any()


@pytest.mark.parametrize("mask", [False, True], ids=["nan_gaps", "mask"])
def test_empty_rows_and_columns_give_exact_zeros(target, mask):
    problem = gaussian_problem(2, 9, 13, mask=mask, gather=False)
    gaps, gap = (problem["mask"], False) if mask else (problem["x"], torch.nan)
    gaps[4] = gaps[:, 7] = gap
    log_lik, d_mean, d_log_std = target.check(OP, problem)
    for zeros in (log_lik[:, 4], d_mean[:, 4], d_mean[..., 7], d_log_std[7]):
        assert (zeros == 0).all()


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf, 1e38])
@pytest.mark.parametrize("columns", [13, 32])
@either_std
def test_what_lies_under_the_mask_changes_no_bit(target, junk, columns, per_cell):
    problem = gaussian_problem(2, 9, columns, per_cell=per_cell, gather=False)
    problem["mask"][:, 7] = False
    clean = target.check(OP, problem)
    hidden = ~problem["mask"]
    problem["x"][hidden] = problem["mean"][:, hidden] = junk
    problem["log_std"][(slice(None), hidden) if per_cell else 7] = junk
    assert all(map(same_bits, target.run(OP, problem), clean))


def test_nan_in_an_observed_cell_reaches_its_row_and_column_alone(target):
    problem = gaussian_problem(1, 9, 13, gather=False)
    problem["x"][2, 5], problem["mask"][2, 5] = torch.nan, True
    log_lik, d_mean, d_log_std = target.run(OP, problem)
    assert log_lik.isnan().nonzero().tolist() == [[0, 2]]
    assert d_mean.isnan().nonzero().tolist() == [[0, 2, 5]]
    assert d_log_std.isnan().nonzero().tolist() == [[5]]


def test_without_a_mask_infinity_counts_as_observed(target):
    problem = gaussian_problem(1, 3, 13, mask=False, gather=False, gradients=False)
    problem["x"][1, 2] = torch.inf
    log_lik, _, _ = target.run(OP, problem)
    assert log_lik[0, 1] == -torch.inf
    assert log_lik[0, ::2].isfinite().all()


@pytest.mark.parametrize("name", ["x", "mask", "mean", "log_std"])
def test_misaligned_views(target, name):
    target.check(OP, gaussian_problem(2, 9, 32), misaligned=[name])


def test_two_runs_agree_bit_for_bit(target):
    problem = gaussian_problem(2, 20_000 if target.device.type == "cuda" else 300, 32)
    assert all(map(same_bits, target.check(OP, problem), target.run(OP, problem)))
