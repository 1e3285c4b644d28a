"""The Triton kernels of `grow_trees` and `run_trees`, which torch_ops/trees.py defines."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..torch_ops import trees

STRIP, INF = tl.constexpr(trees.INPUT_STEP), tl.constexpr(float("inf"))  # thresholds that a pass tries


class Node(NamedTuple):
    cells: tl.tensor  # points to [count] places in the table
    count: tl.tensor
    inputs: tl.tensor  # points to [table cells, width]
    width: tl.tensor
    targets: tl.tensor  # points to [table cells, TARGETS]


@triton.jit(
    do_not_specialize=["width", "nodes", "level_nodes", "least_cells", "refines"],
    do_not_specialize_on_alignment=["inputs", "targets", "chances", "order", "next_order"],
)
def grow_level(
    inputs: tl.tensor,  # [cells, width]
    targets: tl.tensor,  # [cells, TARGETS]
    chances: tl.tensor,  # [trees, nodes, 2]
    spans: tl.tensor,  # [trees, nodes, 2] where a node's cells start in `order`, and how many they are
    order: tl.tensor,  # [the trees' cells] by node of this level
    next_order: tl.tensor,  # the same by node of the next
    splits: tl.tensor,  # [trees, nodes]
    thresholds: tl.tensor,  # [trees, nodes]
    width: tl.int64,
    nodes: tl.int64,
    level_nodes: tl.int64,  # in a tree
    least_cells: tl.int64,
    refines: tl.int32,
    TARGETS: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """A program splits one node, and gives its children their cells. It takes CELLS of them at once."""
    program = tl.program_id(0).to(tl.int64)
    tree, place = program // level_nodes, level_nodes - 1 + program % level_nodes
    at = tree * nodes + place
    start, count = tl.load(spans + 2 * at), tl.load(spans + 2 * at + 1)
    if count < 2 * least_cells:
        return
    node, lane = Node(order + start, count, inputs, width, targets), tl.arange(0, STRIP)
    one, other = _picked(node, tl.load(chances + 2 * at)), _picked(node, tl.load(chances + 2 * at + 1))

    # Until a split is found, all the cells go to the first child, which then tries again.
    best_gain, threshold = tl.full((), -1.0, tl.float32), tl.full((), INF, tl.float32)
    best, on_left = tl.zeros((), tl.int64), count
    first = tl.zeros((), tl.int64)
    while first < width:
        candidates = 0.5 * (tl.load(one + first + lane) + tl.load(other + first + lane))
        gain, which, tried, left = _best_split(node, first + lane, candidates, least_cells, TARGETS, CELLS)
        if gain > best_gain:
            best_gain, best, threshold, on_left = gain, first + which, tried, left
        first += STRIP
    if (refines != 0) & (best_gain >= 0):
        spaced = tl.load(inputs + tl.load(node.cells + lane * count // STRIP) * width + best)
        candidates, same = tl.where(lane == 0, threshold, spaced), best + tl.zeros((STRIP,), tl.int64)
        finer = _best_split(node, same, candidates, least_cells, TARGETS, CELLS)
        threshold, on_left = finer[2], finer[3]
    tl.store(splits + at, best.to(tl.uint8))
    tl.store(thresholds + at, threshold)

    if 2 * place + 1 < nodes:
        children = spans + 2 * (at + place + 1)
        tl.store(children, start)
        tl.store(children + 1, on_left)
        tl.store(children + 2, start + on_left)
        tl.store(children + 3, count - on_left)
        _partition(node, best, threshold, next_order + start, next_order + start + on_left, CELLS)


@triton.jit
def _picked(node: Node, chance: tl.tensor) -> tl.tensor:
    """Points to the inputs of one of the node's cells."""
    place = tl.minimum((chance * node.count.to(tl.float32)).to(tl.int64), node.count - 1)
    return node.inputs + tl.load(node.cells + place) * node.width


@triton.jit
def _best_split(
    node: Node,
    chosen: tl.tensor,  # [STRIP] inputs
    candidates: tl.tensor,  # [STRIP] thresholds on them
    least_cells: tl.tensor,
    TARGETS: tl.constexpr,
    CELLS: tl.constexpr,
) -> tl.tuple:
    """Of the first that gains most: its gain or -1, its place, its threshold and its cells on the left."""
    counts, lefts, totals = tl.zeros((CELLS, STRIP), tl.int32), (), ()
    for _ in tl.static_range(TARGETS):
        lefts += (tl.zeros((CELLS, STRIP), tl.float32),)  # type: ignore[assignment]
        totals += (tl.zeros((CELLS, 1), tl.float32),)  # type: ignore[assignment]
    done = tl.zeros((), tl.int64)
    while done < node.count:
        place = done + tl.arange(0, CELLS)[:, None]
        exists = place < node.count
        cell = tl.load(node.cells + place, exists, 0)
        value = tl.load(node.inputs + cell * node.width + chosen[None, :], exists, INF)
        is_left = exists & (value <= candidates[None, :])
        counts += is_left.to(tl.int32)
        more_lefts, more_totals = (), ()
        for i in tl.static_range(TARGETS):
            target = tl.load(node.targets + cell * TARGETS + i, exists, 0.0)
            more_lefts += (lefts[i] + tl.where(is_left, target, 0.0),)  # type: ignore[assignment]
            more_totals += (totals[i] + target,)  # type: ignore[assignment]
        lefts, totals = more_lefts, more_totals
        done += CELLS

    on_left, count = tl.sum(counts, 0).to(tl.int64), node.count.to(tl.float32)
    left, gain = on_left.to(tl.float32), tl.zeros((STRIP,), tl.float32)
    for i in tl.static_range(TARGETS):
        excess = tl.sum(lefts[i], 0) - tl.div_rn(tl.sum(totals[i]) * left, count)
        gain += tl.div_rn(excess * excess, tl.maximum(left * (count - left), 1.0))
    gain = tl.where((tl.minimum(on_left, node.count - on_left) >= least_cells) & (gain == gain), gain, -1.0)
    which = tl.argmax(gain, 0)
    is_best = tl.arange(0, STRIP) == which
    return (
        tl.max(gain),
        which,
        tl.max(tl.where(is_best, candidates, -INF)),
        tl.sum(tl.where(is_best, on_left, 0)),
    )


@triton.jit
def _partition(
    node: Node,
    chosen: tl.tensor,
    threshold: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    CELLS: tl.constexpr,
) -> None:
    """Writes the node's cells to `left` and `right`, keeping their order on each side."""
    done, lane = tl.zeros((), tl.int64), tl.arange(0, CELLS)
    while done < node.count:
        exists = done + lane < node.count
        cell = tl.load(node.cells + done + lane, exists, 0)
        is_right = exists & (tl.load(node.inputs + cell * node.width + chosen, exists, 0.0) > threshold)
        rights = tl.cumsum(is_right.to(tl.int32), 0)  # up to each cell, and with it
        tl.store(tl.where(is_right, right + rights - 1, left + lane - rights), cell, exists)
        left, right = left + CELLS - tl.max(rights), right + tl.max(rights)
        done += CELLS


@triton.jit(
    do_not_specialize=["cells", "cell_stride", "input_stride", "nodes"],
    do_not_specialize_on_alignment=["splits", "thresholds", "leaves", "inputs", "first", "stop"],
)
def run_trees(
    splits: tl.tensor,  # [trees, nodes]
    thresholds: tl.tensor,  # [trees, nodes]
    leaves: tl.tensor,  # [trees, nodes + 1]
    inputs: tl.tensor,  # [cells, width]
    first: tl.tensor,  # [cells]
    stop: tl.tensor,  # [cells]
    sums: tl.tensor,  # [cells]
    cells: tl.int64,
    cell_stride: tl.int64,  # of the inputs, as is the next
    input_stride: tl.int64,
    nodes: tl.int32,
    CELLS: tl.constexpr,
) -> None:
    """A program takes CELLS cells, and each goes through its own trees in their order."""
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    exists = cell < cells
    tree, end = tl.load(first + cell, exists, 0), tl.load(stop + cell, exists, 0)
    row, total = inputs + cell * cell_stride, tl.zeros((CELLS,), tl.float32)
    turns = tl.max(end - tree)
    while turns > 0:
        active, node = tree < end, tl.zeros((CELLS,), tl.int32)
        own_splits, own_thresholds = splits + tree * nodes, thresholds + tree * nodes
        below = nodes
        while below > 0:
            value = tl.load(
                row + tl.load(own_splits + node, active, 0).to(tl.int64) * input_stride, active, 0.0
            )
            node = 2 * node + 1 + (value > tl.load(own_thresholds + node, active, 0.0)).to(tl.int32)
            below //= 2
        total += tl.load(leaves + tree * (nodes + 1) + node - nodes, active, 0.0)
        tree += 1
        turns -= 1
    tl.store(sums + cell, total, exists)
