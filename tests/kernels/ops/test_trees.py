"""grow_trees and run_trees: the reference against plain Python, and every backend against it."""

import math
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.conftest import GPU
from tests.kernels.problems import forest_problem, growing_problem
from tests.kernels.target import call, same_bits
from vadfast.kernels import interrupts
from vadfast.kernels.native import cpu
from vadfast.kernels.native.cuda import CudaOps
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.kernels.torch_ops import trees

GROW, RUN = "grow_trees", "run_trees"
SMALL = {GROW: growing_problem([40, 0, 25], 3, 2), RUN: forest_problem([(17, 0, 2), (3, 2, 3)], 3)}
each_op = pytest.mark.parametrize("op", SMALL)

GROVES = {
    "boosting": growing_problem([300, 0, 7, 8, 120], 7),
    "refined": growing_problem([300, 0, 7, 8, 120], 7, width=2 * trees.INPUT_STEP) | {"refines": True},
    "refined, with two targets": growing_problem([90, 15], 4, targets=2) | {"refines": True},
    "three targets": growing_problem([19, 20, 250], 4, targets=3, least_cells=10),
    "deep": growing_problem([150], 8, targets=2, least_cells=1),
    "widest": growing_problem([60, 30], 2, trees.MOST_TARGETS, width=trees.MOST_INPUTS),
    "one split": growing_problem([30], 1, width=2 * trees.INPUT_STEP),
    "no nodes": growing_problem([30, 5], 0),
    "no trees": growing_problem([], 3),
    "empty ranges": growing_problem([0, 0], 3),
}
FORESTS = {
    "runs of cells": forest_problem([(1, 0, 2), (16, 2, 3), (7, 3, 3), (250, 3, 6), (17, 6, 8)], 7),
    "a tree each": forest_problem([(1, tree % 11, tree % 11 + 1) for tree in range(131)], 8),
    "one first": forest_problem([(3, 0, 4), (9, 0, 1), (9, 0, 0), (1, 0, 3)], 2),
    "many trees": forest_problem([(19, 0, 150)], 1),
    "odd width": forest_problem([(19, 0, 2)], 3, width=5),
    "wide": forest_problem([(17, 0, 2)], 4, width=256),
    "no nodes": forest_problem([(17, 0, 3), (2, 3, 4)], 0),
    "no trees": forest_problem([(9, 0, 0)], 7),
    "past the last tree": forest_problem([(2, 0, 2), (9, 2, 2)], 2),
    "no cells": forest_problem([(0, 0, 2)], 2),
}


def check(target, op, problem, misaligned=()):
    """The sums are exact or in a fixed order, so each backend has the reference's bits."""
    results = target.run(op, problem, misaligned)
    for got, want in zip(results, call(ReferenceOps(), op, problem), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    return results


def squared_error(targets):
    """Exactly, for whole numbers."""
    return sum(int(each @ each) - Fraction(int(each.sum()) ** 2, len(each)) for each in targets.T)


def assert_best_splits(splits, thresholds, inputs, targets, chances, least_cells, refines, node=0):
    """Follows the tree that was grown, since rounding may pick either of two inputs that save as much."""
    if node >= len(splits):
        return

    def saving(is_left):
        if least_cells <= is_left.sum() <= len(inputs) - least_cells:
            return float(
                squared_error(targets) - squared_error(targets[is_left]) - squared_error(targets[~is_left])
            )
        return -1

    saved = [-1]
    if len(inputs):
        one, other = (inputs[int(chance * np.float32(len(inputs)))] for chance in chances[node])
        candidates = (one + other) / 2
        saved = [saving(is_left) for is_left in (inputs <= candidates).T]
    if max(saved) >= 0:
        assert saved[splits[node]] == pytest.approx(max(saved), rel=1e-4, abs=1e-4)
        own = inputs[:, splits[node]]
        tried = [candidates[splits[node]], *(own[i * len(own) // 16] for i in range(1, 16) if refines)]
        assert thresholds[node] in tried
        best = max(saving(own <= each) for each in tried)
        assert saving(own <= thresholds[node]) == pytest.approx(best, rel=1e-4, abs=1e-4)
    else:
        assert (splits[node], thresholds[node]) == (0, math.inf)
    is_right = inputs[:, splits[node]] > thresholds[node]
    for child, own in ((2 * node + 1, ~is_right), (2 * node + 2, is_right)):
        assert_best_splits(
            splits, thresholds, inputs[own], targets[own], chances, least_cells, refines, child
        )


def leaf_of(splits, thresholds, row, node=0):
    if node >= len(splits):
        return node - len(splits)
    return leaf_of(splits, thresholds, row, 2 * node + (2 if row[splits[node]] > thresholds[node] else 1))


@pytest.mark.parametrize("name", [name for name in GROVES if name != "no trees"])
def test_the_reference_keeps_the_split_that_saves_the_most_squared_error(name):
    problem = GROVES[name]
    splits, thresholds = call(ReferenceOps(), GROW, problem)
    assert (splits.dtype, thresholds.dtype) == (torch.uint8, torch.float32)
    assert splits.shape == thresholds.shape == problem["chances"].shape[:2]
    for tree, (first, stop) in enumerate(problem["ranges"].tolist()):
        own = (problem[part][first:stop].numpy() for part in ("inputs", "targets"))
        chances, least_cells = problem["chances"][tree].numpy(), problem["least_cells"]
        assert_best_splits(
            splits[tree].tolist(), thresholds[tree].tolist(), *own, chances, least_cells, problem["refines"]
        )


@pytest.mark.parametrize("name", FORESTS)
def test_the_reference_sums_the_leaves_of_a_plain_walk(name):
    splits, thresholds, leaves, inputs, first, stop = (part.tolist() for part in FORESTS[name].values())
    wanted = [
        sum(leaves[tree][leaf_of(splits[tree], thresholds[tree], row)] for tree in range(*own))
        for row, *own in zip(inputs, first, stop, strict=True)
    ]
    assert call(ReferenceOps(), RUN, FORESTS[name])[0].tolist() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("name", GROVES)
def test_growing_matches_the_reference(bank_target, name):
    check(bank_target, GROW, GROVES[name])


@pytest.mark.parametrize("name", FORESTS)
def test_running_matches_the_reference(bank_target, name):
    check(bank_target, RUN, FORESTS[name])


@each_op
def test_no_tensor_needs_to_be_aligned(bank_target, op):
    check(bank_target, op, SMALL[op], misaligned=SMALL[op])


def test_of_inputs_that_tie_the_first_is_kept_and_a_constant_never(bank_target):
    problem = growing_problem([40], 1) | {"chances": torch.tensor([[[0, 1 - 2**-24]]])}
    problem["inputs"][:] = 1
    assert check(bank_target, GROW, problem)[1].isinf().all()
    problem["inputs"][:, [5, 6, 13]] = torch.arange(42.0)[:, None]
    splits, thresholds = check(bank_target, GROW, problem)
    assert (splits.item(), thresholds.item()) == (5, 20.5)  # between the range's first cell and its last


def test_a_node_that_stays_whole_lets_its_first_child_try(bank_target):
    problem = growing_problem([40], 2) | {"chances": torch.tensor([[[0, 0], [0.5, 0.5], [0.5, 0.5]]])}
    problem["inputs"][:] = torch.arange(42.0)[:, None]
    assert check(bank_target, GROW, problem)[1].tolist() == [[math.inf, 21, math.inf]]


def test_a_nan_target_leaves_its_own_tree_whole_and_no_other(bank_target):
    problem = growing_problem([40, 40], 3)
    problem["inputs"][:, 0] = 1  # so that the first NaN among the gains is not input 0's
    wanted = bank_target.run(GROW, problem)
    problem["targets"][9], wanted[0][0], wanted[1][0] = torch.nan, 0, torch.inf
    assert all(map(same_bits, bank_target.run(GROW, problem), wanted))


def test_only_an_input_above_the_threshold_goes_to_the_second_child(bank_target):
    problem = forest_problem([(20, 0, 1), (20, 1, 2)], 1, width=1)
    problem["thresholds"], problem["leaves"] = torch.tensor([[1], [math.inf]]), torch.eye(2)[[1, 1]]
    problem["inputs"] = torch.tensor([-math.inf, 1, math.nan, 1 + 2**-23, math.inf] * 8)[:, None]
    assert bank_target.run(RUN, problem)[0].tolist() == [0, 0, 0, 1, 1] * 4 + [0] * 20


def test_a_tree_alone_equals_the_tree_among_others(bank_target):
    """The ranges overlap and are out of order, and the sums round."""
    problem = growing_problem([90, 0, 0], 4) | {"ranges": torch.tensor([[30, 92], [0, 92], [10, 50]])}
    problem["targets"] /= 7
    together = bank_target.run(GROW, problem)
    for own in (slice(0, 1), slice(2, 3)):
        alone = bank_target.run(GROW, problem | {name: problem[name][own] for name in ("ranges", "chances")})
        assert all(same_bits(part, whole[own]) for part, whole in zip(alone, together, strict=True))


def test_a_cell_alone_equals_the_cell_in_a_batch(bank_target):
    problem = forest_problem([(20, 0, 3), (1, 1, 2), (12, 2, 7)], 3)
    (together,) = bank_target.run(RUN, problem)
    for own in (slice(0, 1), slice(20, 21), slice(15, 30)):
        cells = {name: problem[name][own] for name in ("inputs", "first", "stop")}
        assert same_bits(bank_target.run(RUN, problem | cells)[0], together[own])


@each_op
@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_and_calls_change_no_bit(cpu_target, monkeypatch, threads, op):
    if op == GROW:
        problem = growing_problem([200, 0, 90, 300] * 3, 5, targets=2)
        problem["targets"] /= 7
    else:
        problem = forest_problem([(1001, 0, 3), (5, 3, 4), (3003, 4, 6)], 4)
    with limit_native_threads(1):
        wanted = cpu_target.run(op, problem)
    calls, call = [], cpu_target.ops.call
    monkeypatch.setattr(cpu_target.ops, "call", lambda op, **given: calls.append(given) or call(op, **given))
    monkeypatch.setattr(cpu, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(interrupts, "WORK_PER_CALL", 1e5)
    with limit_native_threads(threads):
        assert all(map(same_bits, cpu_target.run(op, problem), wanted))
    assert len(calls) > 1
    assert calls[0]["threads"] > 1


def test_torchs_threads_change_no_split_of_the_reference():
    """Every input parts the cells alike, so any difference between their sums would pick another."""
    problem, threads = growing_problem([20_000], 3), torch.get_num_threads()
    problem["inputs"][:] = problem["inputs"][:, :1].clone()
    problem["targets"] /= 7
    torch.set_num_threads(3)
    try:
        splits, thresholds = call(ReferenceOps(), GROW, problem)
    finally:
        torch.set_num_threads(threads)
    assert thresholds.isfinite().any()
    assert not splits.any()


@pytest.mark.parametrize(
    ("op", "problem", "words"),
    [
        (GROW, growing_problem([9], 1, width=trees.INPUT_STEP + 1), "numbers of inputs"),
        (GROW, growing_problem([9], 1, width=trees.MOST_INPUTS + trees.INPUT_STEP), "numbers of inputs"),
        (GROW, growing_problem([9], 1, targets=0), "and targets"),
        (GROW, growing_problem([9], 1, targets=trees.MOST_TARGETS + 1), "and targets"),
        (GROW, growing_problem([0], 1, least_cells=0), "least_cells"),
        (GROW, SMALL[GROW] | {"ranges": torch.tensor([[0, 2**31]] * 3)}, "fewer than"),
        (GROW, SMALL[GROW] | {"chances": torch.zeros(3, 4, 2)}, "nodes"),
        (RUN, SMALL[RUN] | {"splits": torch.zeros(3, 4, dtype=torch.uint8)}, "nodes"),
    ],
)
def test_the_cpu_refuses_sizes_that_its_kernels_cannot_take(op, problem, words):
    with pytest.raises(ValueError, match=words):
        call(cpu.CpuOps(), op, problem)


@each_op
def test_a_worker_that_is_not_wanted_stops(bank_target, op):
    stop = threading.Event()
    stop.set()
    with interrupts.stopped_by(stop), pytest.raises(interrupts.Stopped):
        bank_target.run(op, SMALL[op])


@each_op
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_default_dtype_changes_no_bit(bank_target, op, dtype):
    wanted = bank_target.run(op, SMALL[op])
    torch.set_default_dtype(dtype)
    try:
        results = bank_target.run(op, SMALL[op])
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(same_bits, results, wanted))


@pytest.mark.skipif(GPU, reason="the other tests run on the real card")
@pytest.mark.parametrize("backend_name", ["reference", "triton"])
@pytest.mark.parametrize(
    ("op", "problem"), [*SMALL.items(), (GROW, GROVES["empty ranges"]), (RUN, FORESTS["no trees"])]
)
def test_on_a_simulated_card(backend_name, op, problem):
    pytest.importorskip("triton")
    from tests.stand_in_gpu import stand_in_gpu
    from vadfast.kernels.triton.ops import TritonOps

    ops = TritonOps() if backend_name == "triton" else ReferenceOps()
    with stand_in_gpu(set()) as card:
        moved = {name: each.to(card) if torch.is_tensor(each) else each for name, each in problem.items()}
        results = call(ops, op, moved)
        assert all(result.device == card for result in results)
        results = [result.cpu() for result in results]
    assert all(map(same_bits, results, call(ReferenceOps(), op, problem)))


def test_tritons_programs_do_not_race(triton_target):
    check(triton_target, RUN, forest_problem([(130, 0, 2)], 2))


def test_the_cuda_backend_borrows_tritons_kernel_where_it_can(triton_target, monkeypatch):
    from vadfast.kernels.triton import launching

    launches, launch = [], launching.launch
    monkeypatch.setattr(launching, "launch", lambda *given: launches.append(given) or launch(*given))
    triton_target.ops = CudaOps.__new__(CudaOps)  # its module has no part in this
    check(triton_target, RUN, SMALL[RUN])
    assert len(launches) == 1
    monkeypatch.setitem(sys.modules, "vadfast.kernels.triton.ops", None)
    check(triton_target, RUN, SMALL[RUN])
    assert len(launches) == 1
