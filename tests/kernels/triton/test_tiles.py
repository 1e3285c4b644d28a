"""The Triton tile kernels against the reference: on a GPU if there is one, or else in the interpreter.

These are the few cases that the interpreter has time for. conftest.py can add test_tile_kernels.py's.
"""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier, BrokenBarrierError
from unittest import mock

import numpy as np
import pytest
import torch

import vadfast
from tests.kernels.problems import STREAM
from tests.kernels.step_problems import RULE, STEP_OPS, step_problem
from tests.kernels.target import IN_PLACE, assert_match, call, expected, same_bits
from tests.kernels.test_large_offsets import after_zeros
from tests.tables import correlated, hide
from vadfast.kernels.backends import select_steps
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.selfcheck.steps import check_steps
from vadfast.kernels.steps import DecoderAdam, Problem, Steps

triton_steps = pytest.importorskip("vadfast.kernels.triton.steps")
launching = pytest.importorskip("vadfast.kernels.triton.launching")
each_op = pytest.mark.parametrize("op", STEP_OPS)
TOLERANCE = 5e-5
ONE_STEP = torch.tensor([0.7])


def small(op, **options):
    """One tile and one step, unless the options say otherwise."""
    steps = {"schedule": ONE_STEP} if op == "infer_steps" else {}
    return step_problem(op, **{"batch": 3, "batch_size": 64} | steps | options)


def mlp(device, latents, hidden, columns, noise="cell"):
    floor = torch.ones(columns, device=device)
    tensors = {"floor": floor, "limits": floor.repeat(2, 1), "weights": floor}
    return Mlp(latent_dim=latents, hidden=hidden, noise=noise, activation="silu", skip=True, **tensors)


@pytest.mark.parametrize(
    ("shape", "tiled"),
    [
        ((16, (64, 64), 32, "column"), True),  # narrow
        ((50, (100, 100), 300, "column"), True),  # paper
        ((12, (48,) * 3, 4), True),  # the smallest default
        ((48, (288,) * 3, 450), True),  # the largest
        ((48, (288,) * 3, 550), False),
        ((12, (1024, 1024), 8), False),
        ((2, (8,), 2100), False),
    ],
    ids=str,
)
def test_which_decoders_take_the_tiles(triton_target, shape, tiled):
    steps = select_steps(triton_target.ops, mlp(triton_target.device, *shape))
    assert type(steps) is (triton_steps.TritonSteps if tiled else Steps)


def test_the_self_check_passes_whatever_torchs_global_state(triton_target):
    """It has several blocks of every kind, several tiles for a program, and a ragged batch."""
    steps, device = triton_steps.TritonSteps(triton_target.ops, most_programs=2), triton_target.device
    random_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
            check_steps(steps, device)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "options",
    [
        {"noise": "column", "activation": "relu", "samples": 1, "hidden": (9, 4, 6), "classes": ()},
        {"noise": "fixed", "skip": False, "samples": 16, "latents": 1, "columns": 1, "censored": False},
        {"noise": "cell", "hidden": (), "samples": 3, "classes": (1,)},
        {"noise": "column", "columns": 0, "samples": 64, "batch": 1},
    ],
    ids=["column", "fixed", "linear", "only_categories"],
)
@each_op
def test_kinds_of_decoder(triton_target, op, options):
    triton_target.check(op, small(op, **options), tolerance=TOLERANCE)


def test_layers_wider_than_a_block(triton_target):
    problem = small("train_step", latents=2, hidden=(67, 2), columns=33, classes=())
    triton_target.check("train_step", problem, misaligned=tuple(problem), tolerance=TOLERANCE)


@pytest.mark.parametrize(
    "changes",
    [
        {"rule": replace(RULE, prior=False, learn_std=False, betas=(0.0, 0.8), epsilon=0.01)},
        {"rule": LatentRule(0.05, adam=False, clip=0.5), "moments": None, "row_weights": None},
    ],
    ids=["adam", "sgd_and_no_optimizer"],
)
def test_options(triton_target, changes):
    triton_target.check("train_step", small("train_step", classes=(), **changes), tolerance=TOLERANCE)


@pytest.mark.parametrize("op", ["train_step", "infer_steps"])
def test_more_samples_than_a_tile_holds_take_the_general_path(triton_target, op, monkeypatch):
    for name in ("masked_gaussian", "reparameterize", "latent_adam"):  # quicker than interpreting them
        monkeypatch.setattr(type(triton_target.ops), name, getattr(ReferenceOps, name))
    triton_target.check(op, small(op, samples=65), tolerance=TOLERANCE)


def test_weighing_without_the_cells(triton_target):
    triton_target.check("weigh_samples", small("weigh_samples", cells=False), tolerance=TOLERANCE)


def test_extreme_cells(triton_target):
    """Deep in either tail, a std at its floor and at its cap, a certain class, and an empty row."""
    problem = small("train_step", samples=1, columns=6, censored=False)
    problem["x"][:, :4], problem["x"][problem["rows"][0]] = -math.inf, math.nan
    problem["limits"][0, :4] = torch.tensor([-40.0, -6, 6, 300])
    problem["weights"][-2:], problem["weights"][-7] = torch.tensor([-200.0, 200]), 300
    triton_target.check("train_step", problem, tolerance=TOLERANCE)


def test_columns_with_a_noise_of_one_percent(triton_target):
    """Products in plain tf32 fail this."""
    problem = small("train_step", samples=1, batch=30, censored=False, classes=(), moments=None)
    problem["floor"][:], problem["weights"][-7:], problem["table"][:, 0, 1] = 0.01, -200, -7
    decoder = Mlp(**problem["layout"], **{name: problem[name] for name in ("floor", "limits", "weights")})
    problem["x"] = 0.01 * problem["x"] + decoder(problem["table"][:, 0, 0]).mean
    results, wanted = triton_target.run("train_step", problem), expected("train_step", problem)
    assert_match(results[:2], wanted[:2], 1e-3)


@pytest.mark.parametrize(("op", "activation"), [*zip(STEP_OPS, ("relu", "silu", "relu"), strict=True)])
def test_nan_in_the_weights_reaches_the_bound(triton_target, op, activation):
    for place, cell in ((0, 0.1), (-1, -math.inf)):  # in the first layer, and a censored cell's std
        problem = small(op, activation=activation, columns=1, classes=())
        problem["x"][:], problem["weights"][place] = cell, math.nan
        assert triton_target.run(op, problem)[0].isnan().all()


@pytest.mark.parametrize("op", ["infer_steps", "weigh_samples"])
def test_a_row_alone_equals_the_row_in_a_batch_bit_for_bit(triton_target, op):
    problem = small(op, batch=30, samples=3, noise="cell", classes=(3,), stream=Stream(STREAM.key, 5, 0))
    place = 26  # in the second tile
    row = int(problem["rows"][place])
    problem["x"][row, 0], problem["x"][problem["rows"][place - 1], 1] = 0.1, 1e30  # a neighbour overflows
    together = triton_target.run(op, problem)
    own = {name: problem[name][row : row + 1] for name in ("x", "table", "steps")}
    alone = triton_target.run(op, problem | own | {"rows": torch.tensor([0])})
    indices = [place, row, row] if op == "infer_steps" else [place] * 5
    for got, want, index in zip(alone, together, indices, strict=True):
        assert got.isfinite().all()
        assert same_bits(got[0], want[index])


@each_op
def test_rows_past_32_bit_offsets(triton_target, op):
    device, first_row = triton_target.device, 2**32 // 18 - 2  # a row has 18 elements, in x as in the table
    problem = small(op, latents=3, columns=18, classes=(), stream=Stream(STREAM.key, first_row))
    wanted, far = expected(op, problem), problem | {"rows": first_row + problem["rows"], "stream": STREAM}
    for name, value in far.items():
        if name in ("x", "table", "steps", "row_weights"):
            far[name] = after_zeros(first_row, value, device)
        elif torch.is_tensor(value):
            far[name] = value.to(device)
    results = call(triton_target.ops, op, far)
    assert_match(
        [each[first_row:] if each.numel() > first_row else each for each in results], wanted, TOLERANCE
    )


def test_the_sums_of_more_programs_than_are_added_at_once(triton_target, monkeypatch):
    if triton_target.device.type == "cpu":  # a card meets the real limit in test_gpu_launch.py
        monkeypatch.setattr(triton_steps.triton_tiles, "_PARTS", triton_steps.triton.language.constexpr(2))
    problem = small("train_step", batch=3, samples=33, hidden=(), latents=1, columns=1, classes=())
    triton_target.check("train_step", problem, tolerance=TOLERANCE)


def test_the_interpreter_sees_a_missing_barrier(triton_target, monkeypatch):
    if triton_target.device.type != "cpu":
        pytest.skip("patches the interpreter")
    monkeypatch.setattr("triton.runtime.interpreter.interpreter_builder.create_barrier", lambda: None)
    with pytest.raises(Exception, match="a race"):
        triton_target.run("infer_steps", small("infer_steps"))


@pytest.fixture
def captures(triton_target, monkeypatch):
    """Lists the graphs captured. With no GPU, a graph is the launches with their arguments as they were."""
    graphs, capture, launch = [], launching.capture, launching.launch

    def record(launches, device):
        recorded = []
        with monkeypatch.context() as patch:
            patch.setattr(launching, "launch", lambda *given, **named: recorded.append((given, named)))
            launches()
        return lambda: [launch(*given, **named) for given, named in recorded]

    def counted(launches, device):
        graphs.append((capture if device.type == "cuda" else record)(launches, device))
        return graphs[-1]

    monkeypatch.setattr(launching, "capture", counted)
    return graphs


class Run:
    """Training on one `TritonSteps`, with each call checked against the reference's own run."""

    def __init__(self, target, arguments):
        self.theirs = arguments
        ours = {
            name: each.to(target.device, copy=True)
            for name, each in arguments.items()
            if torch.is_tensor(each)
        }
        decoder = Mlp(**arguments["layout"], **{name: ours[name] for name in ("floor", "limits", "weights")})
        latents = Latents._over(ours["table"], ours["steps"])
        self.problem = Problem(decoder, ours["x"], latents, arguments["samples"], arguments["stream"])
        self.optimizer = DecoderAdam(decoder.weights, arguments["decoder_rate"])
        self.optimizer.moments, self.optimizer.steps = ours["moments"], arguments["decoder_steps"]
        self.steps, self.row_weights = select_steps(target.ops, decoder), ours["row_weights"]

    def train(self, rows, schedule, rule=RULE):
        problem, optimizer, size = self.problem, self.optimizer, self.theirs["batch_size"]
        self.theirs |= {"rows": rows, "schedule": schedule, "rule": rule}
        wanted = expected("train_step", self.theirs)
        self.theirs |= dict(
            zip(IN_PLACE["train_step"], wanted[3:], strict=True), decoder_steps=int(wanted[2])
        )
        rows = rows.to(problem.x.device)
        results = self.steps.train_step(problem, rows, size, schedule, rule, optimizer, self.row_weights)
        state = problem.latents.table, problem.latents.steps, problem.decoder.weights, optimizer.moments
        assert_match([*results, torch.tensor(optimizer.steps), *state], wanted, 1e-3)
        return results[0]


def test_a_short_run_on_one_graph_follows_the_reference_and_learns(triton_target, captures):
    shape = {"batch": 37, "noise": "cell", "latents": 3, "hidden": (6,), "columns": 4, "classes": (3,)}
    arguments = step_problem("train_step", decoder_steps=0, **shape)
    arguments["moments"][:], arguments["table"][:, 1:], arguments["steps"][:] = 0, 0, 0
    run, generator = Run(triton_target, arguments), torch.Generator().manual_seed(0)
    bounds = [
        run.train(torch.randperm(37, generator=generator), torch.tensor([1.0, 0.9]) - 0.1 * epoch)
        for epoch in range(5)
    ]
    run.train(torch.arange(3), ONE_STEP, LatentRule(0.01, adam=False))  # fewer rows, and another rule
    assert len(captures) == 1
    assert bounds[-1].mean() > bounds[0].mean() + 0.5  # and the graph has not overwritten earlier results


def test_a_graph_is_dropped_when_a_tensor_moves_or_the_rows_outgrow_it(triton_target, captures):
    run = Run(triton_target, small("train_step", batch_size=2, hidden=(), columns=2, classes=()))
    run.train(torch.arange(2), ONE_STEP)
    assert not captures  # one step is not worth it
    run.train(torch.arange(3), torch.ones(2))
    run.optimizer.moments = run.optimizer.moments.clone()
    run.train(torch.arange(3), torch.ones(2))
    assert len(captures) == 2


def test_two_threads_never_capture_at_once(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    both_capturing = Barrier(2, timeout=0.2)

    def launches():
        with contextlib.suppress(BrokenBarrierError):
            both_capturing.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(launching.capture, [launches] * 2, [torch.device("cuda", 0)] * 2))
    assert both_capturing.broken


def test_fit_never_takes_the_general_path(triton_target, only_training_interpreted, monkeypatch):
    table = torch.tensor(hide(correlated(rows=20, columns=3, noise=0.5)))
    options = {"epochs": 2, "batch_size": 32, "latent_dim": 2, "hidden": (4,), "members": 1, "effort": "fast"}
    reference = vadfast.fit(table, backend="reference", **options)
    for name in ("_step", "_weigh"):
        monkeypatch.delattr(Steps, name)
    model = vadfast.fit(table.to(triton_target.device), backend="triton", **options)
    np.testing.assert_allclose(model.history["loss"], reference.history["loss"], rtol=1e-4, equal_nan=False)
