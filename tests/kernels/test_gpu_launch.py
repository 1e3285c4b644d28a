"""Where and when the GPU backends run: on the tensors' device and torch's stream, without waiting."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.kernels.problems import PROBLEMS
from tests.kernels.step_problems import STEP_OPS, step_problem
from tests.kernels.target import assert_match, call, expected, same_bits
from vadfast.kernels.backends import select

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
either_backend = pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
each_op = pytest.mark.parametrize("op", PROBLEMS)
each_step_op = pytest.mark.parametrize("op", STEP_OPS)


def on(device, problem):
    moved = [name for name, value in problem.items() if torch.is_tensor(value) and name != "schedule"]
    return problem | {name: problem[name].to(device) for name in moved}


@either_backend
@each_op
def test_an_op_can_be_captured_in_a_graph(backend, device, op):
    """Capture fails on a wait for the device, and misses a kernel that is queued on another stream."""
    ops, problem = select(backend, device), PROBLEMS[op](2, 37, 16)
    call(ops, op, on(device, problem))  # compiles
    arguments, graph = on(device, problem), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(ops, op, arguments)
    if op != "latent_adam":
        for result in results:
            result.fill_(torch.nan)
    graph.replay()
    assert_match(results, expected(op, problem))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@either_backend
@each_op
def test_tensors_on_a_device_that_is_not_the_current_one(backend, op):
    other, problem = torch.device("cuda", 1), PROBLEMS[op](2, 37, 16)
    with torch.cuda.device(0):
        results = call(select(backend, other), op, on(other, problem))
        assert torch.cuda.current_device() == 0
    assert_match(results, expected(op, problem))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_step_op
def test_steps_on_a_device_that_is_not_the_current_one(op):
    other, problem = torch.device("cuda", 1), step_problem(op, batch_size=10)
    with torch.cuda.device(0):
        results = call(select("triton", other), op, on(other, problem))
    assert_match(results, expected(op, problem), 5e-5)


@each_step_op
def test_steps_keep_to_the_current_stream_and_never_wait(triton_target, op):
    ops, device, problem = triton_target.ops, triton_target.device, step_problem(op, batch_size=10)
    call(ops, op, on(device, problem))  # compiles, and runs the self-check
    arguments = on(device, problem)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            results = call(ops, op, arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_match(results, expected(op, problem), 5e-5)


def test_threads_train_at_once_and_each_captures_its_graphs(triton_target):
    ops, device, problem = triton_target.ops, triton_target.device, step_problem("train_step", batch_size=10)
    call(ops, "train_step", on(device, problem))  # compiles, and runs the self-check
    with ThreadPoolExecutor(4) as pool:
        each = list(pool.map(lambda _: call(ops, "train_step", on(device, problem)), range(16)))
    for results in each:
        assert_match(results, expected("train_step", problem), 5e-5)


@pytest.mark.parametrize(
    "shape",
    [
        {"latents": 12, "hidden": (96,) * 3, "columns": 20, "noise": "cell", "samples": 3},
        {"latents": 16, "hidden": (64, 64), "columns": 32, "classes": (), "samples": 1},
        {"latents": 50, "hidden": (100, 100), "columns": 300, "classes": (), "samples": 1},
    ],
    ids=["default", "narrow", "paper"],
)
@each_step_op
def test_a_full_card_matches_the_reference_and_repeats_bit_for_bit(triton_target, op, shape):
    """Races show when every program has several tiles and shares its processor."""
    problem = step_problem(op, batch=70_000, batch_size=33_000, **shape)
    results = triton_target.check(op, problem, tolerance=5e-4)
    for _ in range(3):
        assert all(map(same_bits, triton_target.run(op, problem), results))
