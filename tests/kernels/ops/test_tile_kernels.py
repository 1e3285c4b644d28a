"""train_step, infer_steps and weigh_samples in each CPU build, against the reference."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.problems import STREAM
from tests.kernels.step_problems import NOISES, RULE, STEP_OPS, step_problem
from tests.kernels.target import IN_PLACE, assert_match, expected, same_bits
from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.philox import Stream
from vadfast.kernels.thread_count import limit_native_threads

each_op = pytest.mark.parametrize("op", STEP_OPS)
moving_ops = pytest.mark.parametrize("op", ["train_step", "infer_steps"])
each_noise = pytest.mark.parametrize("noise", NOISES)
TOLERANCE = 5e-5  # rounding passes through a softmax over the samples, then several steps


def check(target, op, problem, tolerance=TOLERANCE):
    return target.check(op, problem, tolerance=tolerance)


def changed(op, results):
    """The inputs that `op` changes in place, by name."""
    return dict(zip(IN_PLACE[op], results[-len(IN_PLACE[op]) :], strict=True))


@pytest.mark.parametrize("hidden", [(), (13,), (7, 25), (5, 1, 14)], ids=len)
@each_noise
@each_op
def test_every_kind_of_decoder(cpu_target, op, noise, hidden):
    for activation, skip in itertools.product(("relu", "silu"), (False, True)):
        check(cpu_target, op, step_problem(op, noise=noise, hidden=hidden, activation=activation, skip=skip))


# Either side of a vector, a panel, a register block and a tile; then past every build's depth chunk (512
# at most) and run of blocks (384 at most), in each of the three places that a width can be.
@pytest.mark.parametrize(
    ("batch", "samples", "latents", "hidden", "columns"),
    [
        *[(1, 1, 1, (1,), 1), (3, 1, 2, (6,), 3), (16, 3, 4, (12,), 4), (17, 1, 8, (16, 8), 16)],
        *[(31, 5, 9, (17,), 15), (33, 2, 16, (32, 33), 17), (129, 1, 17, (24,), 33), (260, 4, 3, (9,), 8)],
        *[(21, 1, 3, (517, 530), 5), (21, 2, 4, (8,), 531), (21, 1, 523, (8,), 6)],
    ],
    ids=str,
)
@pytest.mark.parametrize(("noise", "activation"), [("column", "relu"), ("cell", "silu")])
@each_op
def test_odd_shapes(cpu_target, op, noise, activation, batch, samples, latents, hidden, columns):
    shape = {"batch": batch, "samples": samples, "latents": latents, "hidden": hidden, "columns": columns}
    problem = step_problem(op, noise=noise, activation=activation, batch_size=200, **shape)
    # A log weight of some hundreds is known to 1e-4, and so is the weight.
    check(cpu_target, op, problem, 5e-4 if columns > 500 else TOLERANCE)


@pytest.mark.parametrize(
    ("columns", "classes"), [(7, ()), (0, (2,)), (0, (1, 5, 2)), (3, (2,) * 19), (1, (530, 3))], ids=str
)
@each_noise
@each_op
def test_categorical_columns(cpu_target, op, noise, columns, classes):
    check(cpu_target, op, step_problem(op, noise=noise, columns=columns, classes=classes))


@pytest.mark.parametrize("logit", [-300.0, 300.0, math.nan])
@each_op
def test_a_class_that_is_certain_or_impossible_or_not_a_number(cpu_target, op, logit):
    problem = step_problem(op, noise="fixed", samples=1)
    problem["weights"][-1], problem["x"][:, -1] = logit, torch.arange(40) % 2
    if math.isnan(logit):
        assert cpu_target.run(op, problem)[0].isnan().all()
    else:
        check(cpu_target, op, problem)


@pytest.mark.parametrize(
    ("batch", "batch_size"), [(5, 1), (64, 32), (65, 32), (50, 7), (300, 170), (9, 1000)]
)
def test_ragged_batches(cpu_target, batch, batch_size):
    check(cpu_target, "train_step", step_problem("train_step", batch=batch, batch_size=batch_size))


@pytest.mark.parametrize("samples", [17, 300])
@each_op
def test_many_samples(cpu_target, op, samples):
    check(cpu_target, op, step_problem(op, batch=19, samples=samples))


@pytest.mark.parametrize(
    "rule",
    [
        replace(RULE, prior=False),
        replace(RULE, learn_std=False),
        replace(RULE, betas=(0.0, 0.8), epsilon=0.01),
        LatentRule(0.05, adam=False, clip=0.5),
        LatentRule(0.05, adam=False, prior=False, learn_std=False),
    ],
    ids=["no_prior", "fixed_std", "betas", "clipped_sgd", "plain_sgd"],
)
@pytest.mark.parametrize("samples", [1, 3])
@moving_ops
def test_rules(cpu_target, op, samples, rule):
    check(cpu_target, op, step_problem(op, samples=samples, rule=rule))


def test_without_an_optimizer_the_weights_stay(cpu_target):
    problem = step_problem("train_step", moments=None, row_weights=None)
    assert same_bits(
        changed("train_step", check(cpu_target, "train_step", problem))["weights"], problem["weights"]
    )


def test_rows_of_no_weight_move_only_themselves(cpu_target):
    problem = step_problem("train_step", moments=None, row_weights=torch.zeros(40))
    results = check(cpu_target, "train_step", problem)
    assert (results[1] == 0).all()
    unweighted = cpu_target.run("train_step", problem | {"row_weights": None})
    assert same_bits(changed("train_step", results)["table"], changed("train_step", unweighted)["table"])


def test_weighing_without_the_cells(cpu_target):
    assert check(cpu_target, "weigh_samples", step_problem("weigh_samples", cells=False))[3] is None


@each_noise
@each_op
def test_empty_rows_and_columns(cpu_target, op, noise):
    problem = step_problem(op, noise=noise)
    problem["x"][::3] = problem["x"][:, 2] = math.nan
    check(cpu_target, op, problem)
    problem["x"][:] = math.nan
    check(cpu_target, op, problem)


@pytest.mark.parametrize("depth", [-300, -40, -6, -2, 0, 2, 6, 15, 300])
@pytest.mark.parametrize("side", [-1, 1])
@each_noise
def test_censored_cells_deep_in_either_tail(cpu_target, noise, side, depth):
    """The limit lies `depth` to the likely side of the mean, so a negative depth is all but impossible."""
    problem = step_problem("train_step", noise=noise, columns=2, samples=1, batch_size=37, censored=False)
    problem["x"][:, 0], problem["limits"][int(side > 0), 0] = side * math.inf, -side * depth
    check(cpu_target, "train_step", problem)


@pytest.mark.parametrize("raw", [-200.0, 19.0, 200.0])
@pytest.mark.parametrize("noise", ["column", "cell"])
@each_op
def test_a_std_at_its_floor_or_its_cap(cpu_target, op, noise, raw):
    problem = step_problem(op, noise=noise, samples=1)
    problem["weights"][-2] = raw
    check(cpu_target, op, problem)


@each_op
def test_samples_of_vanishing_weight(cpu_target, op):
    problem = step_problem(op, samples=5, noise="fixed", censored=False)
    problem["x"][:, :7] *= 100
    check(cpu_target, op, problem, 2e-2)  # log weights near 3e4 are known to about 4e-3


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
@each_op
def test_threads_agree_with_the_reference_and_repeat_bit_for_bit(cpu_target, op, threads):
    problem = step_problem(op, batch=403, batch_size=200)  # the last batch leaves threads with no rows
    with limit_native_threads(threads):
        results = check(cpu_target, op, problem)
        for _ in range(2):
            assert all(map(same_bits, cpu_target.run(op, problem), results))
    if op != "train_step":  # whose sum over rows is cut by thread
        with limit_native_threads(1):
            assert all(map(same_bits, cpu_target.run(op, problem), results))


@moving_ops
def test_other_rows_are_neither_read_nor_written(cpu_target, op):
    problem = step_problem(op)
    wanted, others = (
        expected(op, problem),
        torch.ones(40, dtype=torch.bool).index_fill(0, problem["rows"], False),
    )
    problem["table"][others], problem["x"][others] = math.nan, 1e30
    results = cpu_target.run(op, problem)
    assert_match(results[:1], wanted[:1], TOLERANCE)
    for name in ("table", "steps"):
        assert same_bits(changed(op, results)[name][others], problem[name][others])


@each_op
def test_misaligned_inputs(cpu_target, op):
    problem = step_problem(op, latents=16, columns=16, hidden=(32,))
    cpu_target.check(op, problem, misaligned=tuple(problem), tolerance=TOLERANCE)


@pytest.mark.parametrize("samples", [1, 6])
@each_noise
@pytest.mark.parametrize("op", ["infer_steps", "weigh_samples"])
def test_a_row_alone_equals_the_row_in_a_batch_bit_for_bit(cpu_target, op, noise, samples):
    problem = step_problem(op, batch=150, noise=noise, samples=samples, stream=Stream(STREAM.key, 5, 0))
    together = cpu_target.run(op, problem)
    for place in (0, 5, 9, 18, 31, 130, 149):  # in either half of a panel, for every build
        row = int(problem["rows"][place])
        own = {name: problem[name][row : row + 1] for name in ("x", "table", "steps")}
        alone = cpu_target.run(op, problem | own | {"rows": torch.tensor([0])})
        indices = [place, row, row] if op == "infer_steps" else [place] * 5
        for got, want, index in zip(alone, together, indices, strict=True):
            assert same_bits(got[0], want[index])


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("activation", ["relu", "silu"])
@each_noise
@each_op
def test_nan_in_the_weights_reaches_the_bound(cpu_target, op, noise, activation, samples):
    """This is how training sees that it has diverged, so no max, exp or log may swallow a NaN."""
    problem = step_problem(op, noise=noise, activation=activation, samples=samples, columns=3, classes=())
    problem["x"][:] = math.nan
    problem["x"][:, 2] = torch.tensor([0.1, -math.inf, math.inf, 0.2]).repeat(10)
    for place in (0, -1):  # in the first layer; and the last column's std, or with fixed noise its bias
        weights = problem["weights"].clone()
        weights[place] = math.nan
        assert cpu_target.run(op, problem | {"weights": weights})[0].isnan().all()


@pytest.mark.parametrize(
    "options",
    [
        {"noise": "cell", "samples": 3},
        {
            "noise": "fixed",
            "samples": 1,
            "skip": False,
            "rule": LatentRule(0.05, prior=False, learn_std=False),
        },
    ],
    ids=["full", "paper"],
)
def test_a_short_run_from_the_start_follows_the_reference_and_learns(cpu_target, options):
    ours = step_problem("train_step", batch=90, batch_size=32, decoder_steps=0, decoder_rate=0.01, **options)
    ours["moments"][:], ours["table"][:, 1:], ours["steps"][:] = 0, 0, 0
    theirs, bounds, generator = dict(ours), [], torch.Generator().manual_seed(0)
    for _ in range(12):
        ours["rows"] = theirs["rows"] = ours["rows"][torch.randperm(90, generator=generator)]
        results, wanted = cpu_target.run("train_step", ours), expected("train_step", theirs)
        assert_match(results, wanted, 1e-3)
        for problem, state in ((ours, results), (theirs, wanted)):
            problem |= changed("train_step", state) | {"decoder_steps": int(state[2])}
        bounds.append(results[0].mean())
    assert ours["decoder_steps"] == 36
    assert bounds[-1] > bounds[0] + 0.5
