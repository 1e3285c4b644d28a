"""reparameterize and latent_adam on every backend, against the reference."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.problems import PROBLEMS, RULE, adam_problem, reparameterize_problem
from tests.kernels.target import assert_match, expected, same_bits
from vadfast.kernels.latent_rule import MAX_LATENTS, LatentRule
from vadfast.kernels.philox import Stream

either_op = pytest.mark.parametrize("op", ["reparameterize", "latent_adam"])
either_width = pytest.mark.parametrize("size", [7, 16])  # without vector accesses, and with


# Either side of a Philox block, a warp and a GPU block, in rows and in latents.
@pytest.mark.parametrize(
    ("samples", "batch", "size"),
    [
        *[(1, 1, 1), (2, 257, 1), (1, 130, 3), (3, 17, 4), (5, 33, 5), (1, 65, 16), (2, 17, 17), (1, 9, 50)],
        *[(1, 9, 128), (2, 3, 129), (1, 3, 260), (1, 2, 1027), (1, 2, MAX_LATENTS)],
    ],
)
@either_op
def test_odd_shapes(target, op, samples, batch, size):
    target.check(op, PROBLEMS[op](samples, batch, size))


@pytest.mark.parametrize(("samples", "batch", "size"), [(2000, 2, 5), (1, 20_000, 16)])
@either_op
def test_many_samples_or_rows(target, op, samples, batch, size):
    target.skip_if_interpreted()
    target.check(op, PROBLEMS[op](samples, batch, size))


@either_width
@either_op
def test_whole_table(target, op, size):
    target.check(op, PROBLEMS[op](2, 37, size, gather=False))


@pytest.mark.parametrize("gather", [False, True], ids=["empty_table", "no_rows"])
@either_op
def test_empty_batch(target, op, gather):
    target.check(op, PROBLEMS[op](2, 0, 5, gather=gather))


@pytest.mark.parametrize(
    "stream",
    [
        *(Stream(key) for key in (0, 1, 2**31, 2**32 + 1, 2**63, 0xF00DFACE8BADF00D, 2**64 - 1)),
        *(Stream(7, first_row) for first_row in (1, 2**31 - 3, 2**31 + 3, 2**32 - 3, 2**40 + 5, 2**48 - 13)),
        *(Stream(7, 5, row_stride) for row_stride in (0, 16, 2**30, 2**31 + 1, 2**33 + 1)),
    ],
    ids=lambda stream: f"{stream.key:x}-{stream.first_row:x}-{stream.row_stride:x}",
)
@either_op
def test_streams(target, op, stream):
    target.check(op, PROBLEMS[op](1, 9, 7, stream=stream))


@either_op
def test_large_step_counts(target, op):
    problem = PROBLEMS[op](1, 8, 7, gather=False)
    problem["steps"] = torch.tensor([0, 49, 50, 1000, 10**5, 2**24 + 1, 2**30, 2**31 - 2], dtype=torch.int32)
    target.check(op, problem)


@pytest.mark.parametrize(
    ("op", "name"), [("reparameterize", "table"), ("latent_adam", "table"), ("latent_adam", "dz")]
)
def test_misaligned_views(target, op, name):
    target.check(op, PROBLEMS[op](1, 9, 16), misaligned=[name])


@either_op
def test_two_runs_agree_bit_for_bit(target, op):
    problem = PROBLEMS[op](2, 20_000 if target.device.type == "cuda" else 70, 16)
    assert all(map(same_bits, target.check(op, problem), target.run(op, problem)))


def test_a_row_draws_the_same_in_any_batch(target):
    problem = reparameterize_problem(2, 37, 7, gather=False)
    rows = torch.tensor([36, 2, 2, 17])  # repeats are allowed here
    whole, some = (
        target.check("reparameterize", problem),
        target.run("reparameterize", problem | {"rows": rows}),
    )
    assert_match(some, [value[:, rows].double() for value in whole])


@pytest.mark.parametrize("adam", [False, True], ids=["sgd", "adam"])
@pytest.mark.parametrize("learn_std", [False, True], ids=["fixed_std", "learned_std"])
@pytest.mark.parametrize("prior", [False, True], ids=["no_prior", "prior"])
@pytest.mark.parametrize("weights", [False, True], ids=["ones", "weights"])
@either_width
def test_every_rule_moves_what_it_should_and_no_more(target, size, weights, prior, learn_std, adam):
    problem = adam_problem(2, 9, size, weights=weights, rule=LatentRule(0.3, prior, learn_std, adam))
    table, steps = target.check("latent_adam", problem)
    moved = torch.zeros_like(table, dtype=torch.bool)
    moved[problem["rows"], : 3 if adam else 1, : 2 if learn_std else 1] = True
    assert same_bits(table[~moved], problem["table"][~moved])
    assert torch.equal(steps - problem["steps"], moved[:, 0, 0, 0].int())


@pytest.mark.parametrize(
    "change",
    [
        {"rate": 0.0},
        {"rate": 1},
        {"betas": (0.5, 0.7)},
        {"betas": (0.99, 0.9999)},
        {"epsilon": 2.0},
        {"clip": 0.1},  # which Adam ignores
        {"clip": 0.1, "adam": False},
    ],
    ids=str,
)
def test_the_numbers_of_a_rule(target, change):
    target.check("latent_adam", adam_problem(2, 9, 7, rule=replace(RULE, **change)))


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 1 - 1e-8)])  # the last is 1 in float32
def test_first_steps_from_zero_moments(target, betas):
    problem = adam_problem(1, 9, 7, weights=False, rule=LatentRule(0.05, betas=betas))
    problem["table"][:, 1:], problem["steps"][:] = 0, 0
    for _ in range(4):
        problem["table"], problem["steps"] = target.check("latent_adam", problem)


def test_a_row_without_weight_or_momentum_stays_put(target):
    problem = adam_problem(2, 9, 7, gather=False)
    problem["table"][3, 1:] = problem["weights"][:, 3] = 0
    table, _ = target.check("latent_adam", problem)
    assert torch.equal(table[3], problem["table"][3])


@pytest.mark.parametrize("rule", [RULE, LatentRule(0.3, adam=False, clip=1.0)], ids=["adam", "clipped_sgd"])
def test_a_nan_gradient_shows_in_its_own_latent_alone(target, rule):
    problem = adam_problem(2, 9, 7, gather=False, rule=rule)
    problem["dz"][1, 4, 2] = torch.nan
    table, _ = target.run("latent_adam", problem)
    assert table[:, 0].isnan().nonzero().tolist() == [[4, 0, 2], [4, 1, 2]]
    assert torch.equal(table.isnan(), expected("latent_adam", problem)[0].isnan())


def test_without_the_prior_a_vanishing_std_is_harmless(target):
    problem = adam_problem(1, 9, 7, rule=LatentRule(0.3, prior=False, learn_std=False))
    problem["table"][:, 0, 1] = -200  # 1 / std overflows
    table, _ = target.run("latent_adam", problem)
    assert_match([table[:, :, 0]], [expected("latent_adam", problem)[0][:, :, 0]])
