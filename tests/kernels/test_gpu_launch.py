"""Where and when the GPU backends run: on the tensors' device and torch's stream, without waiting."""

import pytest
import torch

from tests.kernels.problems import PROBLEMS
from tests.kernels.target import assert_match, call, expected
from vadfast.kernels.backends import select

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True),
    pytest.mark.parametrize("op", PROBLEMS),
]


def on(device, problem):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in problem.items()}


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
def test_tensors_on_a_device_that_is_not_the_current_one(backend, op):
    other, problem = torch.device("cuda", 1), PROBLEMS[op](2, 37, 16)
    with torch.cuda.device(0):
        results = call(select(backend, other), op, on(other, problem))
        assert torch.cuda.current_device() == 0
    assert_match(results, expected(op, problem))
