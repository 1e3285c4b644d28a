"""bank_attention: the reference against a dense formula, and every backend against the reference."""

import math

import numpy as np
import pytest
import torch

from tests.kernels.problems import bank_problem
from tests.kernels.target import assert_match, expected, in_float64, same_bits
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.kernels.torch_ops import bank

OP = "bank_attention"
PER_ROW = ("queries", "tags", "uniforms")


def dense_weights(problem):
    wide = in_float64(problem)
    scores = wide["queries"] @ wide["keys"].T
    return scores.masked_fill(wide["tags"][:, None] == wide["entry_tags"], -math.inf).softmax(1)


def check(target, problem, tolerance=5e-5):
    """A pick may differ from the reference's only where its uniform is within rounding of a boundary."""
    results, wanted = target.run(OP, problem), expected(OP, problem)
    some = wanted[1] != -math.inf
    assert_match([result[some] for result in results[:3]], [want[some] for want in wanted[:3]], tolerance)
    for result, when_none in zip(results, (0, -math.inf, 1, 0), strict=True):
        assert (result[~some] == when_none).all()
    assert results[3].dtype == torch.int64
    assert results[3].shape == problem["uniforms"].shape
    weights, picked, uniforms = dense_weights(problem)[some], results[3][some], problem["uniforms"][some]
    weight, running = weights.gather(1, picked), weights.cumsum(1).gather(1, picked)
    assert (weight > 0).all()
    assert ((running - weight - tolerance <= uniforms) & (uniforms <= running + tolerance)).all()
    return results


def test_the_reference_follows_the_dense_formula(monkeypatch):
    monkeypatch.setitem(bank._SCORES_AT_ONCE, "cpu", 4 * 30)  # several chunks, the last one short
    problem = bank_problem(11, 30, 5, 3, 6)
    mean, log_mass, concentration, picked = expected(OP, problem)
    given = {name: value.numpy() for name, value in in_float64(problem).items()}
    for row in range(11):
        mass = np.exp(given["keys"] @ given["queries"][row]) * (given["entry_tags"] != given["tags"][row])
        weights = mass / mass.sum()
        assert mean[row].tolist() == pytest.approx(weights @ given["values"], rel=1e-10)
        assert log_mass[row].item() == pytest.approx(np.log(mass.sum()), rel=1e-10)
        assert concentration[row].item() == pytest.approx(weights @ weights, rel=1e-10)
        assert picked[row].tolist() == [np.argmax(weights.cumsum() > u) for u in given["uniforms"][row]]


# Either side of a panel, a tile, a chunk of entries, a depth chunk, a strip of values and a run of picks.
@pytest.mark.parametrize(
    ("rows", "entries", "features", "width", "picks"),
    [
        *[(1, 1, 1, 1, 1), (7, 63, 15, 0, 0), (33, 64, 16, 16, 0), (17, 65, 17, 0, 3), (131, 96, 3, 5, 1)],
        *[(9, 97, 33, 65, 17), (5, 300, 48, 200, 100), (3, 70, 3001, 7, 2), (2, 130, 20, 1003, 131)],
    ],
)
def test_odd_shapes(bank_target, rows, entries, features, width, picks):
    check(bank_target, bank_problem(rows, entries, features, width, picks))


def test_many_rows_and_entries(bank_target):
    bank_target.skip_if_interpreted()
    check(bank_target, bank_problem(700, 1500, 15, 9, 4))
    check(bank_target, bank_problem(3, 200_000, 15, 2, 50))


def test_no_rows(bank_target):
    results = bank_target.run(OP, bank_problem(0, 10, 15, 4, 2))
    assert [result.shape for result in results] == [(0, 4), (0,), (0,), (0, 2)]


def test_misaligned_inputs(bank_target):
    problem = bank_problem(5, 70, 16, 16, 4)
    results = bank_target.run(OP, problem, misaligned=tuple(problem))
    assert_match(results, expected(OP, problem), 5e-5)


@pytest.mark.parametrize("entries", [1, 250])
def test_rows_with_no_open_entry(bank_target, entries):
    problem = bank_problem(9, entries, 15, 70, 3)
    problem["entry_tags"][:], problem["tags"][:] = 4, torch.arange(9) % 2 + 4
    assert check(bank_target, problem)[1].isinf().tolist() == [True, False] * 4 + [True]


@pytest.mark.parametrize("left_open", [[0], [299], [130], [100, 101, 290]], ids=str)
def test_closed_entries_have_no_say_however_high_they_score(bank_target, left_open):
    problem = bank_problem(5, 300, 15, 3, 4)
    problem["tags"][:] = problem["entry_tags"][:] = -(2**31)
    problem["entry_tags"][left_open] = 2**31 - 1
    problem["keys"][problem["entry_tags"] < 0] *= 1e4
    problem["uniforms"][:, :2] = torch.tensor([0, 1 - 2**-24])
    assert set(check(bank_target, problem)[3].flatten().tolist()) <= set(left_open)


@pytest.mark.parametrize("slope", [-3.0, -0.05, 0.05, 3.0])
@pytest.mark.parametrize("level", [-500, 500])
def test_scores_that_keep_rising_or_falling_far_from_zero(bank_target, level, slope):
    problem = bank_problem(3, 260, 1, 70, 5)
    problem["queries"][:], problem["keys"][:, 0] = 1, level + slope * torch.arange(260)
    check(bank_target, problem)


def test_scores_that_are_differences_of_large_terms(bank_target):
    """Terms of 6e4 in which every product and sum is exact in float32, but not in tf32."""
    problem, generator = bank_problem(20, 150, 16, 4, 5), torch.Generator().manual_seed(0)
    large = torch.randint(1000 << 6, (150,), generator=generator) / 64
    problem["keys"] = (problem["keys"] * 8).round() / 8
    problem["queries"] = problem["queries"].round()
    problem["keys"][:, 3], problem["keys"][:, 12] = large, (torch.arange(150) % 3) / 64 - large
    problem["queries"][:, [3, 12]] = 60
    check(bank_target, problem)


def test_picks_follow_the_softmax(bank_target):
    problem, picks = bank_problem(2, 200, 15, 0, 500), 500
    problem["uniforms"][:] = (torch.randperm(picks, generator=torch.Generator().manual_seed(0)) + 0.5) / picks
    counts = torch.stack([row.bincount(minlength=200) for row in check(bank_target, problem)[3]])
    assert ((counts - picks * dense_weights(problem)).abs() < 1.05).all()  # the uniforms are evenly spaced


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from Triton's interpreter
def test_a_nan_query_spoils_only_its_own_row(bank_target):
    problem = bank_problem(5, 200, 15, 3, 2)
    clean = bank_target.run(OP, problem)
    problem["queries"][2, 7] = math.nan
    results, others = bank_target.run(OP, problem), [0, 1, 3, 4]
    assert all(same_bits(got[others], want[others]) for got, want in zip(results, clean, strict=True))
    assert all(result[2].isnan().all() for result in results[:3])
    assert ((results[3] >= 0) & (results[3] < 200)).all()


def test_a_row_alone_equals_the_row_in_a_batch(bank_target):
    problem = bank_problem(70, 130, 19, 70, 3)
    together = bank_target.run(OP, problem)
    # The others multiply with a library, which may order a sum by the batch's shape.
    exact = (bank_target.ops.name, bank_target.device.type) in [("cpu", "cpu"), ("triton", "cuda")]
    for row in (0, 13, 29, 69):
        alone = bank_target.run(OP, problem | {name: problem[name][row : row + 1] for name in PER_ROW})
        for got, want in zip(alone, together, strict=True):
            if exact:
                assert same_bits(got, want[row : row + 1])
            torch.testing.assert_close(got, want[row : row + 1], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_the_thread_count_changes_no_bit(cpu_target, threads):
    problem = bank_problem(700, 200, 15, 9, 2)
    with limit_native_threads(1):
        wanted = cpu_target.run(OP, problem)
    with limit_native_threads(threads):
        assert all(map(same_bits, cpu_target.run(OP, problem), wanted))
