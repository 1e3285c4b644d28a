"""train_networks and run_network: the reference against torch's own parts, and every backend against it."""

import sys
import threading

import pytest
import torch
from torch import nn

from tests.kernels.problems import network_problem, training_problem
from tests.kernels.target import assert_match, expected, in_float64, same_bits
from vadfast.kernels import interrupts
from vadfast.kernels.native import cpu
from vadfast.kernels.native.cuda import CudaOps
from vadfast.kernels.ops import Ops
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.kernels.torch_ops.networks import design, network_size

TRAIN, RUN = "train_networks", "run_network"
SMALL = {TRAIN: training_problem(3, [150], steps=1), RUN: network_problem(3, 9, 2)}
each_op = pytest.mark.parametrize("op", SMALL)


def check(target, op, problem, misaligned=()):
    results = target.run(op, problem, misaligned)
    if op == RUN:  # float64, to float32's precision
        assert all(result.dtype == torch.float64 for result in results)
    assert_match([result.float() for result in results], expected(op, problem))
    return results


def module_of(weights, inputs):
    """torch's own layers, which keep each matrix as [out, in]."""
    first, second, last = nn.Linear(2 * inputs, 32), nn.Linear(32, 32), nn.Linear(32, 2)
    module = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last).double()
    views = in_our_order([parameter.data for parameter in module.parameters()])
    for view, part in zip(views, weights.split([view.numel() for view in views]), strict=True):
        view.copy_(part.view(view.shape))
    return module


def in_our_order(parameters):
    w1, b1, w2, *others = parameters
    return [w1.T, b1, w2.T, *others]


def flat(parameters):
    return torch.cat([each.detach().flatten() for each in in_our_order(parameters)])


def loss_of(module, batch):
    """Each output has its own loss. Neither limit on the second one stops its gradient."""
    (shift, log_factor), (residual, std) = module(batch[:, :-2]).T, batch[:, -2:].T
    error = std * shift - residual
    log_factor = log_factor + (log_factor.clamp(-3, 3) - log_factor).detach()
    spread = std * log_factor.exp()
    distance = error.abs().maximum(0.05 * std).minimum(4 * spread).detach()
    return (error.square() / 2 + 0.3 * (0.8 * log_factor + distance / spread)).mean()


def with_extremes(problem):
    """Rescales the log factors so that some pass each limit, which also makes large surprises."""
    if "state" in problem:
        designs = [
            own[:count, :-2] for own, count in zip(problem["examples"], problem["counts"], strict=True)
        ]
        networks = zip(problem["state"][:, 0], designs, strict=True)
    else:
        cells = problem["rows"][:, None], problem["inputs"]
        networks = [(problem["weights"], design(problem["mean"][cells][:, :, 0], problem["std"][cells]))]
    for weights, seen in networks:
        low, high = module_of(weights, seen.shape[1] // 2)(seen.double())[:, 1].detach().aminmax()
        weights[-34:-2] *= 10 / (high - low)
        weights[-1] = (weights[-1] - low) * 10 / (high - low) - 5
    return problem


def test_the_reference_trains_as_autograd_and_torchs_adam_do():
    counts, steps = [300, 50], 4
    problem = in_float64(training_problem(3, counts, steps, steps_done=0))
    problem["state"][:, 1:] = 0
    problem["state"][:, 0, :32] /= 100  # an input for the lasso to drop
    with_extremes(problem)["lasso"] *= 5
    rate, step = problem["rates"][:, 1], torch.arange(1.0, steps + 1, dtype=torch.float64)
    root = (1 - 0.99**step).sqrt()
    problem["rates"][:, 0] = rate * root / (1 - 0.9**step)
    results = torch.stack(expected(TRAIN, problem), dim=1)
    for network, count in enumerate(counts):
        module = module_of(problem["state"][network, 0], 3)
        log_factors = module(problem["examples"][network, :count, :-2])[:, 1]
        assert 0 < (log_factors.abs() > 3).sum() < count
        adam = torch.optim.Adam(module.parameters(), betas=(0.9, 0.99))
        for t in range(steps):
            adam.param_groups[0].update(lr=float(rate[t]), eps=1e-8 / float(root[t]))  # ours is not corrected
            adam.zero_grad()
            batch = problem["examples"][network, torch.arange(128 * t, 128 * t + 128) % count]
            loss_of(module, batch).backward()
            adam.step()
            fans = module[0].weight.data
            norm = fans.norm(dim=0)
            fans *= (norm - rate[t] * problem["lasso"][network]).clamp(min=0) / norm
        assert 0 < (fans.norm(dim=0) == 0).sum() < 6
        parts = [
            (each, adam.state[each]["exp_avg"], adam.state[each]["exp_avg_sq"])
            for each in module.parameters()
        ]
        wanted = torch.stack([flat(part) for part in zip(*parts, strict=True)])
        torch.testing.assert_close(results[network], wanted, rtol=1e-9, atol=1e-12)


def test_the_reference_runs_as_torchs_layers_do():
    problem = with_extremes(network_problem(4, 30, 3))
    module, (shifts, factors) = module_of(problem["weights"], 4), expected(RUN, problem)
    assert 0 < (factors.log().abs() > 2.999).sum() < factors.numel()
    for i, row in enumerate(problem["rows"]):
        for draw in range(3):
            mean, std = problem["mean"][row, problem["inputs"], draw], problem["std"][row, problem["inputs"]]
            shift, log_factor = module(torch.cat([4 * mean / (4 + mean.abs()), 2 * std])).detach()
            torch.testing.assert_close(shifts[i, draw], shift)
            torch.testing.assert_close(factors[i, draw], log_factor.clamp(-3, 3).exp())


# Inputs, counts, steps, and the steps done before.
TRAININGS = {
    "one input and one example": (1, [1], 1),
    "no steps": (2, [9], 0),
    "no examples": (2, [0, 0]),
    "counts around a batch": (11, [127, 0, 128, 129], 1),
    "several epochs": (4, [200], 4, 0),
    "the widest in Triton": (16, [300], 1, 2**31 + 1),
    "wider": (17, [40], 1),
}
# Inputs, rows and draws, either side of a vector, a block of rows, a strip of inputs and a batch.
RUNS = {
    "no rows": (3, 0, 2),
    "no draws": (3, 2, 0),
    "one cell": (1, 1, 1),
    "a batch and one": (11, 129, 1),
    "rows across batches": (16, 23, 7),
    "a row of several batches": (2, 1, 259),
    "several strips": (37, 5, 3),
}


@pytest.mark.parametrize("shape", TRAININGS)
def test_training_on_odd_shapes(bank_target, shape):
    problem = training_problem(*TRAININGS[shape])
    state, idle = torch.stack(check(bank_target, TRAIN, problem), dim=1), problem["counts"] == 0
    assert same_bits(state[idle], problem["state"][idle])


@pytest.mark.parametrize("shape", RUNS)
def test_running_on_odd_shapes(bank_target, shape):
    check(bank_target, RUN, network_problem(*RUNS[shape]))


def test_the_most_networks_and_many_cells(bank_target):
    bank_target.skip_if_interpreted()
    problem = training_problem(11, [3] * 768, steps=1)
    # Among so many units, a few are within rounding of their kink. So all the networks get the same weights.
    problem["state"][1:, 0], problem["examples"][1:] = problem["state"][0, 0], problem["examples"][0]
    check(bank_target, TRAIN, problem)
    check(bank_target, RUN, network_problem(11, 4000, 5))


@each_op
def test_misaligned_inputs(bank_target, op):
    check(bank_target, op, SMALL[op], misaligned=SMALL[op])


def test_training_at_its_limits(bank_target):
    problem = training_problem(3, [100], steps=2)
    problem["examples"][0, ::7, -1] = 0  # stds
    problem["examples"][0, ::14, -2] = 0  # and their errors
    problem["examples"][0, :, 0] = problem["state"][0, :, :32] = 0  # no gradient, moments or norm
    problem["state"][0, :2, 32:64] /= 100  # an input for the lasso to drop
    weights, *_ = check(bank_target, TRAIN, with_extremes(problem))
    assert not weights[0, :64].any()
    assert weights[0, 64:].all()


def test_running_at_its_limits(bank_target):
    problem = with_extremes(network_problem(4, 30, 3))
    problem["mean"][::3] *= 1e300  # beyond float32
    check(bank_target, RUN, problem)


def test_training_in_several_calls_or_alone_gives_the_same_bits(bank_target):
    problem = training_problem(2, [70, 200], steps=3)
    together = torch.stack(bank_target.run(TRAIN, problem), dim=1)[1:]
    alone = {name: problem[name][1:] for name in ("state", "examples", "counts", "lasso")}
    for start, stop in ((0, 1), (1, 3)):
        steps = {"rates": problem["rates"][start:stop], "steps_done": problem["steps_done"] + start}
        alone["state"] = torch.stack(bank_target.run(TRAIN, alone | steps), dim=1)
    torch.testing.assert_close(alone["state"], together)
    # The reference multiplies with a library, which may order a sum by the batch's shape.
    assert bank_target.ops.name == "reference" or same_bits(alone["state"], together)


def assert_rows_are_independent(target):
    problem = network_problem(11, 47, 3)
    together = torch.stack(check(target, RUN, problem))
    for rows in (slice(0, 1), slice(42, 43), slice(5, 47)):
        alone = torch.stack(target.run(RUN, problem | {"rows": problem["rows"][rows]}))
        assert same_bits(alone, together[:, rows])


def test_a_row_alone_equals_the_row_in_a_batch(cpu_target):
    assert_rows_are_independent(cpu_target)


def test_a_row_alone_equals_the_row_in_a_batch_in_triton(triton_target):
    assert_rows_are_independent(triton_target)


def test_nan_spoils_its_own_cell_or_network_and_no_other(bank_target):
    problem = network_problem(3, 9, 2) | {"rows": torch.arange(9)}
    wanted = torch.stack(bank_target.run(RUN, problem))
    problem["mean"][4, problem["inputs"][1], 1] = wanted[:, 4, 1] = torch.nan
    results = torch.stack(bank_target.run(RUN, problem))
    torch.testing.assert_close(results, wanted, rtol=0, atol=0, equal_nan=True)

    problem = training_problem(1, [5, 5], steps=1)
    wanted = expected(TRAIN, problem)[0]
    problem["examples"][0, :, 0] = torch.nan
    weights = bank_target.run(TRAIN, problem)[0]
    assert weights[0, -2].isnan()  # the shift's bias
    assert_match([weights[1]], [wanted[1]])


@each_op
@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_and_calls_change_no_bit(cpu_target, monkeypatch, threads, op):
    problem = training_problem(5, [9, 0, 300, 128], steps=3) if op == TRAIN else network_problem(5, 301, 5)
    with limit_native_threads(1):
        wanted = check(cpu_target, op, problem)
    calls, call = [], cpu_target.ops.call
    monkeypatch.setattr(cpu_target.ops, "call", lambda op, **given: calls.append(given) or call(op, **given))
    monkeypatch.setattr(cpu, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(interrupts, "WORK_PER_CALL", 3e5)
    with limit_native_threads(threads):
        assert all(map(same_bits, cpu_target.run(op, problem), wanted))
    assert len(calls) > 1
    assert calls[0]["threads"] > 1


@each_op
def test_a_worker_that_is_not_wanted_stops(triton_target, op):
    stop = threading.Event()
    stop.set()
    with interrupts.stopped_by(stop), pytest.raises(interrupts.Stopped):
        triton_target.run(op, SMALL[op])


def test_tritons_training_has_no_race_and_no_tf32(triton_target):
    check(triton_target, TRAIN, training_problem(2, [130, 3], steps=1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_op
def test_a_full_card_repeats_bit_for_bit(triton_target, op):
    problem = training_problem(11, [300] * 768, 100) if op == TRAIN else network_problem(11, 100_000, 5)
    results = triton_target.run(op, problem)
    assert all(result.isfinite().all() for result in results)
    for _ in range(3):
        assert all(map(same_bits, triton_target.run(op, problem), results))


@each_op
def test_the_cuda_backend_borrows_tritons_kernels_where_it_can(triton_target, monkeypatch, op):
    wanted = triton_target.run(op, SMALL[op])
    triton_target.ops = CudaOps.__new__(CudaOps)  # its module has no part in this
    assert all(map(same_bits, check(triton_target, op, SMALL[op]), wanted))
    monkeypatch.setitem(sys.modules, "vadfast.kernels.triton.ops", None)
    assert not all(map(same_bits, check(triton_target, op, SMALL[op]), wanted))


def assert_many_networks_give_what_each_gives_alone(target, dtype):
    random, ops = torch.Generator().manual_seed(0), target.ops
    weights = 0.3 * torch.randn(4, network_size(3), generator=random)
    inputs, rows = torch.randint(6, (4, 3), generator=random), torch.randint(50, (300,), generator=random)
    mean, std = torch.rand(2, 50, 6, generator=random, dtype=dtype)
    networks = torch.tensor([0] + [2] * 170 + [3] * 129)
    arguments = [each.to(target.device) for each in (weights, inputs, mean[:, :, None], std, rows, networks)]
    assert torch.equal(ops.run_networks(*arguments), Ops.run_networks(ops, *arguments))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_many_networks_in_one_call(cpu_target, dtype):
    assert_many_networks_give_what_each_gives_alone(cpu_target, dtype)


def test_many_networks_in_one_launch(triton_target):
    assert_many_networks_give_what_each_gives_alone(triton_target, torch.float32)
