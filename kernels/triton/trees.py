"""The Triton kernel of `run_trees`, which torch_ops/trees.py defines."""

import triton
import triton.language as tl


@triton.jit(
    do_not_specialize=["cells", "width", "nodes"],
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
    width: tl.int64,
    nodes: tl.int64,
    CELLS: tl.constexpr,
) -> None:
    """A program takes CELLS cells, and each goes through its own trees in their order."""
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    exists = cell < cells
    tree, end = tl.load(first + cell, exists, 0), tl.load(stop + cell, exists, 0)
    row, total = inputs + cell * width, tl.zeros((CELLS,), tl.float32)
    turns = tl.max(end - tree)
    while turns > 0:
        active, node = tree < end, tl.zeros((CELLS,), tl.int64)
        below = nodes
        while below > 0:
            at = tree * nodes + node
            value = tl.load(row + tl.load(splits + at, active, 0).to(tl.int64), active, 0.0)
            node = 2 * node + 1 + (value > tl.load(thresholds + at, active, 0.0)).to(tl.int64)
            below //= 2
        total += tl.load(leaves + tree * (nodes + 1) + node - nodes, active, 0.0)
        tree += 1
        turns -= 1
    tl.store(sums + cell, total, exists)
