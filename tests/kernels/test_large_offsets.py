"""Rows whose elements lie past offsets 2^31 and 2^32, where 32-bit arithmetic would wrap."""

import math
import mmap

import pytest
import torch

from tests.kernels.problems import (
    STREAM,
    adam_problem,
    condition_problem,
    forest_problem,
    gaussian_problem,
    growing_problem,
    network_problem,
    training_problem,
)
from tests.kernels.step_problems import STEP_OPS, step_problem
from tests.kernels.target import assert_match, call, expected
from vadfast.kernels.backends import select
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream

MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value; Python names it from 3.13
BATCH = 3
either_limit = pytest.mark.parametrize("offset", [2**31, 2**32], ids=["2^31", "2^32"])


def need_gpu_memory(device, size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(device)[0] < 1.1 * size:
        pytest.skip(f"needs {size >> 30} GiB of free GPU memory")


def after_zeros(first_row, tail, device):
    """`first_row` rows of zeros, then `tail`. On the CPU, pages that are never touched cost no memory."""
    shape = (first_row + len(tail), *tail.shape[1:])
    size = math.prod(shape) * tail.itemsize
    if device.type == "cuda":
        need_gpu_memory(device, size)
        table = torch.zeros(shape, dtype=tail.dtype, device=device)
    else:
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        except OSError:
            pytest.skip(f"needs {size >> 30} GiB of address space")
        table = torch.frombuffer(memory, dtype=tail.dtype).view(shape)
    table[first_row:] = tail
    return table


@pytest.mark.parametrize("columns", [13, 32])
@either_limit
def test_masked_gaussian(target, offset, columns):
    device, first_row = target.device, offset // columns - 1  # the batch straddles the offset
    problem = gaussian_problem(2, BATCH, columns, gather=False)
    far = {name: problem[name].to(device) for name in ("mean", "log_std", "weights")}
    far |= {name: after_zeros(first_row, problem[name], device) for name in ("x", "mask")}
    results = target.ops.masked_gaussian(rows=first_row + torch.arange(BATCH, device=device), **far)
    assert_match(results, expected("masked_gaussian", problem))


@pytest.mark.parametrize("size", [7, 16])
@either_limit
def test_latent_ops(target, offset, size):
    device, first_row = target.device, offset // (6 * size) - 1
    problem = adam_problem(2, BATCH, size, gather=False, stream=Stream(STREAM.key, first_row))
    latents = Latents._over(*(after_zeros(first_row, problem[name], device) for name in ("table", "steps")))
    rows = first_row + torch.arange(BATCH, device=device)

    draw = {name: problem[name] for name in ("table", "steps", "rows", "stream")} | {"samples": 2}
    assert_match(target.ops.reparameterize(latents, rows, 2, STREAM), expected("reparameterize", draw))

    dz, weights = problem["dz"].to(device), problem["weights"].to(device)
    target.ops.latent_adam(latents, rows, dz, weights, STREAM, problem["rule"])
    assert_match([latents.table[first_row:], latents.steps[first_row:]], expected("latent_adam", problem))


@pytest.mark.parametrize("op", STEP_OPS)
@either_limit
def test_tile_kernels(cpu_target, offset, op):
    first_row = offset // 18 - 2  # a row has 18 elements, in x as in the table
    problem = step_problem(op, batch=BATCH, latents=3, columns=18, stream=Stream(STREAM.key, first_row))
    wanted = expected(op, problem)
    by_row = [name for name in ("x", "table", "steps", "row_weights") if name in problem]
    far = {name: after_zeros(first_row, problem[name], cpu_target.device) for name in by_row}
    results = call(
        cpu_target.ops, op, problem | far | {"rows": first_row + problem["rows"], "stream": STREAM}
    )
    tails = [result[first_row:] if result.numel() > first_row else result for result in results]
    assert_match(tails, wanted, 5e-5)


@either_limit
def test_condition(bank_target, offset, monkeypatch):
    """The op reads all of x, so only its factor can be this large. The kernel is handed one that is."""
    ops, device, problem = bank_target.ops, bank_target.device, condition_problem(13, [3, 4, 2])
    if ops.name == "reference":
        pytest.skip("has no kernel")
    first = offset // 13 - 4
    factor = after_zeros(first, problem["x"].new_zeros(9, 13), device)
    if ops.name == "cpu":
        run, moved = ops.call, {"factor": factor, "ends": first + problem["x"].isnan().sum(1).cumsum(0)}
        monkeypatch.setattr(ops, "call", lambda op, **given: run(op, **given | moved))
    else:
        from vadfast.kernels.triton import launching

        def launch(kernel, programs, warps, *given, run=launching.launch):
            at = kernel.arg_names.index("factor")
            run(kernel, programs, warps, *given[:at], factor, first + given[at + 1], *given[at + 2 :])

        monkeypatch.setattr(launching, "launch", launch)
    ops.condition(problem["precision"].to(device), problem["x"].to(device), "factor")
    torch.testing.assert_close(factor[first:].cpu(), expected("condition", problem)[2])


@either_limit
def test_train_networks(bank_target, offset):
    """The batch lies far into a network's examples."""
    problem, skipped = training_problem(1, [128], steps=1, steps_done=0), offset // 4 // 128
    far = {
        name: value.to(bank_target.device, copy=True)
        for name, value in problem.items()
        if name != "steps_done"
    }
    far["examples"] = after_zeros(128 * skipped, problem["examples"][0], bank_target.device)[None]
    far["counts"] += 128 * skipped
    results = call(bank_target.ops, "train_networks", far | {"steps_done": skipped})
    assert_match(results, expected("train_networks", problem))


@either_limit
def test_run_network(bank_target, offset):
    device, problem, first_row = bank_target.device, network_problem(3, BATCH, 1), offset // 7 - 1
    far = {name: problem[name].to(device) for name in ("weights", "inputs")}
    far |= {name: after_zeros(first_row, problem[name], device) for name in ("mean", "std")}
    results = bank_target.ops.run_network(rows=first_row + problem["rows"].to(device), **far)
    assert_match(results.float(), expected("run_network", problem))


@either_limit
def test_grow_trees(bank_target, offset):
    device, problem, first_cell = bank_target.device, growing_problem([40], 2), offset // 16 - 9
    far = {name: after_zeros(first_cell, problem[name], device) for name in ("inputs", "targets")}
    far |= {"ranges": first_cell + problem["ranges"].to(device), "chances": problem["chances"].to(device)}
    results = call(bank_target.ops, "grow_trees", problem | far)
    for far_part, near_part in zip(results, bank_target.run("grow_trees", problem), strict=True):
        assert torch.equal(far_part.cpu(), near_part)


@either_limit
def test_run_trees(bank_target, offset):
    device, problem, first_tree = bank_target.device, forest_problem([(17, 0, 3)], 3), offset // 7 - 1
    far = {
        name: after_zeros(first_tree, problem[name], device) for name in ("splits", "thresholds", "leaves")
    }
    far |= {name: first_tree + problem[name].to(device) for name in ("first", "stop")}
    results = call(bank_target.ops, "run_trees", far | {"inputs": problem["inputs"].to(device)})
    assert_match(results, expected("run_trees", problem))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["triton", "cuda"], indirect=True)
def test_batches_of_more_than_2_to_the_31_elements(backend, device):
    """Every page of these is touched, which only a GPU does in good time."""
    ops, samples, width = select(backend, device), 64, 32
    batch = 2**31 // (samples * width) + BATCH
    need_gpu_memory(device, 20 << 30)
    first_row = batch - BATCH

    def at_end(tail):  # [samples, BATCH, ...] to [samples, batch, ...]
        whole = tail.new_zeros(samples, batch, *tail.shape[2:], device=device)
        whole[:, first_row:] = tail
        return whole

    problem = gaussian_problem(samples, BATCH, width, gather=False)
    x, mask = (after_zeros(first_row, problem[name], device) for name in ("x", "mask"))
    log_lik, d_mean, d_log_std = ops.masked_gaussian(
        x, mask, None, at_end(problem["mean"]), problem["log_std"].to(device), at_end(problem["weights"])
    )
    assert_match(
        [log_lik[:, first_row:], d_mean[:, first_row:], d_log_std], expected("masked_gaussian", problem)
    )
    del d_mean

    problem = adam_problem(samples, BATCH, width, gather=False, stream=Stream(STREAM.key, first_row))
    latents = Latents._over(*(after_zeros(first_row, problem[name], device) for name in ("table", "steps")))
    draw = {name: problem[name] for name in ("table", "steps", "rows", "stream")} | {"samples": samples}
    drawn = [value[:, first_row:].cpu() for value in ops.reparameterize(latents, None, samples, STREAM)]
    assert_match(drawn, expected("reparameterize", draw))
    ops.latent_adam(latents, None, at_end(problem["dz"]), at_end(problem["weights"]), STREAM, problem["rule"])
    assert_match([latents.table[first_row:], latents.steps[first_row:]], expected("latent_adam", problem))
