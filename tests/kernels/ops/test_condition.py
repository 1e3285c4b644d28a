"""condition: the reference against the textbook's formula, and every backend against the reference."""

import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.problems import condition_problem
from tests.kernels.target import call, expected, same_bits
from vadfast.kernels import interrupts
from vadfast.kernels.native.cuda import CudaOps
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.kernels.torch_ops import conditional

OP = "condition"
each_extra = pytest.mark.parametrize("extra", [None, "covariance", "factor"])


def assert_close(results, wanted, tolerance=1e-11):
    """In float64. NaN never matches."""
    for got, want in zip(results, wanted, strict=True):
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def check(target, problem, misaligned=()):
    results, seen = target.run(OP, problem, misaligned), ~problem["x"].isnan()
    assert_close(results, expected(OP, problem))
    assert same_bits(results[0][seen], problem["x"][seen])
    assert (results[1][seen] == 0).all()
    return results


def textbook(covariance, x):
    """Each `extra`'s results from the covariance S, as S[m, m] - S[m, o] inverse(S[o, o]) S[o, m]."""
    mean, variance, total, factor = x.copy(), np.zeros_like(x), np.zeros_like(covariance), []
    for row, m in enumerate(np.isnan(x)):
        slopes = np.linalg.solve(covariance[~m][:, ~m], covariance[~m][:, m]).T
        left = covariance[m][:, m] - slopes @ covariance[~m][:, m]
        mean[row, m], variance[row, m] = slopes @ x[row, ~m], left.diagonal()
        total[np.ix_(m, m)] += left
        factor.append(np.linalg.cholesky(left).T @ np.eye(len(m))[m])
    return mean, variance, {None: None, "covariance": total, "factor": np.concatenate(factor)}


@each_extra
def test_the_reference_follows_the_textbook(monkeypatch, extra):
    monkeypatch.setattr(conditional, "_CELLS_AT_ONCE", 3 * 7 * 7)  # several chunks, the last one short
    problem = condition_problem(7, [3, 0, 7, 0, 0, 0, 1, 6, 2, 5, 4], extra)
    mean, variance, extras = textbook(np.linalg.inv(problem["precision"].numpy()), problem["x"].numpy())
    wanted = [None if each is None else torch.tensor(each) for each in (mean, variance, extras[extra])]
    assert_close(expected(OP, problem), wanted)


# Either side of a vector of rows, a block of four lines, and Triton's tiles, strips and sizes of square.
SHAPES = {
    "no rows": (5, []),
    "no gaps": (5, [0] * 3),
    "one cell": (1, [1]),
    "one feature": (1, [1, 0, 0, 1, 1]),
    "all gaps": (6, [6] * 9),
    "many tiles": (4, [1, 4, 0, 2, 3] * 33),
    "shrinking and growing": (17, [9] * 8 + [2] * 8 + [16, 0, 5, 17, 4, 1, 8]),
    "few gaps in many": (67, [1, 3, 0]),
}


@each_extra
@pytest.mark.parametrize("shape", SHAPES)
def test_odd_shapes(bank_target, shape, extra):
    check(bank_target, condition_problem(*SHAPES[shape], extra))


def test_squares_of_several_strips(bank_target):
    check(bank_target, condition_problem(40, [35, 17]))


def test_the_widest_rows_and_many_rows(bank_target):
    bank_target.skip_if_interpreted()
    check(bank_target, condition_problem(768, [768, 257]))
    check(bank_target, condition_problem(9, [*range(10)] * 2000, "covariance"))


def test_misaligned_inputs(bank_target):
    check(bank_target, condition_problem(8, [3, 8, 1]), misaligned=("precision", "x"))


def test_a_nearly_singular_precision(bank_target):
    """The last feature is the sum of the first two, but for a noise that float32 could not see."""
    mixing = np.tril(np.random.default_rng(0).uniform(0.5, 1, (5, 5)))
    mixing[4] = mixing[0] + mixing[1] + [0, 0, 0, 0, 1e-5]
    unmixing = np.linalg.inv(mixing)
    truth = np.random.default_rng(1).normal(size=(32, 5)) @ mixing.T
    x = np.where(np.arange(32)[:, None] >> np.arange(5) & 1, np.nan, truth)  # every pattern of gaps
    problem = {"precision": torch.tensor(unmixing.T @ unmixing), "x": torch.tensor(x), "extra": "factor"}
    mean, variance, factor = bank_target.run(OP, problem)
    wanted = textbook(mixing @ mixing.T, x)
    assert_allclose(mean, wanted[0], atol=1e-4, equal_nan=False)
    assert_allclose(variance, wanted[1], rtol=1e-3, equal_nan=False)  # some are 1e-10
    assert_allclose(factor, wanted[2]["factor"], atol=1e-4, equal_nan=False)


def test_a_row_alone_equals_the_row_in_a_batch(bank_target):
    counts = [3, 18, 0, 1, 7, 4, 12, 2, 5, 3]
    problem = condition_problem(19, counts)
    mean, variance, factor = bank_target.run(OP, problem)
    for row in (0, 3, 4, 9):
        alone = bank_target.run(OP, problem | {"x": problem["x"][row : row + 1]})
        together = mean[row : row + 1], variance[row : row + 1], factor.split(counts)[row]
        assert_close(alone, together)
        # The reference multiplies with a library, which may order a sum by the batch's shape.
        assert bank_target.ops.name == "reference" or all(map(same_bits, alone, together))


def test_an_infinite_cell_spoils_only_its_own_row(bank_target):
    problem = condition_problem(5, [2, 3, 1, 4, 2] * 4)
    clean, others = bank_target.run(OP, problem), torch.arange(20) != 2
    gaps = problem["x"][2].isnan()
    problem["x"][2, ~gaps] = torch.inf
    mean, *spreads = bank_target.run(OP, problem)
    assert not mean[2, gaps].isfinite().any()
    assert_close([mean[others], *spreads], [clean[0][others], *clean[1:]], tolerance=0)


@pytest.mark.parametrize("extra", ["covariance", "factor"])
@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_and_calls_change_only_the_order_of_the_sum(cpu_target, monkeypatch, threads, extra):
    monkeypatch.setattr("vadfast.kernels.native.conditional._WORK_PER_THREAD", 1)
    problem = condition_problem(11, [*range(12)] * 9, extra)
    with limit_native_threads(1):
        wanted = check(cpu_target, problem)
    monkeypatch.setattr(interrupts, "WORK_PER_CALL", 1)
    with limit_native_threads(threads):
        results, again = check(cpu_target, problem), cpu_target.run(OP, problem)
    exact = 2 if extra == "covariance" else 3
    assert all(map(same_bits, results[:exact], wanted[:exact]))
    assert all(map(same_bits, results, again))


class Largest(TorchDispatchMode):
    """The most float64 elements in any tensor that torch makes."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.dtype == torch.float64:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("extra", [None, "covariance"])
def test_memory_does_not_grow_as_rows_times_features_squared(bank_target, monkeypatch, extra):
    problem = condition_problem(4, [4] * 12, extra)
    monkeypatch.setattr(conditional, "_CELLS_AT_ONCE", 16)
    if bank_target.ops.name in ("triton", "cuda"):
        monkeypatch.setattr("vadfast.kernels.triton.ops.CONDITION_CELLS", 48)
    given = {name: problem[name].to(bank_target.device) for name in ("precision", "x")}
    with Largest() as largest:
        call(bank_target.ops, OP, problem | given)
    assert largest.elements == problem["x"].numel()


@each_extra
def test_triton_has_no_race_however_the_rows_are_cut(triton_target, monkeypatch, extra):
    monkeypatch.setattr("vadfast.kernels.triton.ops.CONDITION_TILE", 32)  # two rows, or two lines of one
    monkeypatch.setattr("vadfast.kernels.triton.ops.CONDITION_CELLS", 72)
    check(triton_target, condition_problem(6, [3, 5, 1, 0, 2, 3, 1], extra))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("features", "repeats"), [(20, 3000), (300, 4)])
def test_a_full_card_matches_the_reference_and_repeats_bit_for_bit(triton_target, features, repeats):
    problem = condition_problem(features, [*range(features + 1)] * repeats, "covariance")
    results = check(triton_target, problem)
    for _ in range(3):
        assert all(map(same_bits, triton_target.run(OP, problem), results))


def test_the_cuda_backend_borrows_tritons_kernel_where_it_can(triton_target, monkeypatch):
    problem, ops = condition_problem(6, [4, 2, 3]), CudaOps.__new__(CudaOps)  # its module has no part in this
    wanted = triton_target.run(OP, problem)
    triton_target.ops = ops
    assert all(map(same_bits, triton_target.run(OP, problem), wanted))
    monkeypatch.setitem(sys.modules, "vadfast.kernels.triton.ops", None)
    assert not all(map(same_bits, check(triton_target, problem), wanted))
