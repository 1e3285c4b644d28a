"""`grow_trees` and `run_trees` in pure torch: extremely randomised trees (Geurts, Ernst and Wehenkel, 2006).

A tree is complete, and is stored as a heap: node n has the children 2n + 1 and 2n + 2. A cell goes to the
second if its input exceeds the node's threshold. A node that is not split has an infinite threshold.

To split a node, two of its cells are picked at random, and each input gets the threshold halfway between
them. The input whose threshold saves the most squared error is kept, or the first of several that tie.
A node stays whole if no threshold leaves `least_cells` on each side, and its first child then tries again.

If the tree `refines`, the chosen input then tries 15 more thresholds: its values in cells that are evenly
spaced in the node. That finds a sharp step, which random thresholds only approach.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..interrupts import stop_if_asked

INPUT_STEP, MOST_INPUTS, MOST_TARGETS = 16, 64, 4  # the inputs are a multiple of the first


class Splits(NamedTuple):
    """Each is [trees, nodes], where nodes = 2^depth - 1."""

    inputs: Tensor  # uint8
    thresholds: Tensor  # float32


def no_splits(trees: int, nodes: int, device: torch.device) -> Splits:
    inputs = torch.zeros(trees, nodes, dtype=torch.uint8, device=device)
    return Splits(inputs, torch.full((trees, nodes), math.inf, dtype=torch.float32, device=device))


def grow_trees(
    inputs: Tensor, targets: Tensor, ranges: Tensor, chances: Tensor, least_cells: int, refines: bool
) -> Splits:
    """A level of all the trees at a time."""
    (trees, nodes, _), device, sizes = chances.shape, inputs.device, ranges[:, 1] - ranges[:, 0]
    result = no_splits(trees, nodes, device)
    tree = torch.arange(trees, device=device).repeat_interleave(sizes)
    if not len(tree):
        return result
    cells = torch.arange(len(tree), device=device) + (ranges[:, 1] - sizes.cumsum(0))[tree]
    inputs, targets, node = inputs[cells], targets[cells], torch.zeros_like(tree)
    for depth in range(nodes.bit_length()):
        stop_if_asked()
        level = slice(2**depth - 1, 2 ** (depth + 1) - 1)
        group = tree * 2**depth + node - level.start  # a node of this level, among those of all trees
        best, threshold = _best_splits(
            inputs, targets, group, chances[:, level].flatten(0, 1), least_cells, refines
        )
        result.inputs[:, level], result.thresholds[:, level] = best.view(trees, -1), threshold.view(trees, -1)
        node = 2 * node + 1 + (inputs.gather(1, best[group, None])[:, 0] > threshold[group])
    return result


def _best_splits(
    inputs: Tensor, targets: Tensor, group: Tensor, chances: Tensor, least_cells: int, refines: bool
) -> tuple[Tensor, Tensor]:
    """[groups] the input and the threshold."""
    count, order = group.bincount(minlength=len(chances))[:, None], group.argsort(stable=True)

    def cells_at(places: Tensor) -> Tensor:
        return order[(places.minimum(count - 1) + count.cumsum(0) - count).clamp(min=0)]

    candidates = 0.5 * inputs[cells_at((chances * count).long())].sum(1)  # [groups, inputs]
    gain, best = _gains(inputs <= candidates[group], targets, group, count, least_cells).max(1)
    threshold = candidates.gather(1, best[:, None])
    if refines:
        own = inputs.gather(1, best[group, None])  # [cells, 1]
        spaced = torch.arange(1, INPUT_STEP, device=group.device) * count // INPUT_STEP
        candidates = torch.cat([threshold, own[cells_at(spaced), 0]], dim=1)
        finer = _gains(own <= candidates[group], targets, group, count, least_cells).argmax(1)
        threshold = candidates.gather(1, finer[:, None])
    return best, threshold[:, 0].where(gain >= 0, math.inf)


def _gains(is_left: Tensor, targets: Tensor, group: Tensor, count: Tensor, least_cells: int) -> Tensor:
    """[groups, splits] from `is_left` [cells, splits], and -1 where a side would have too few cells."""

    def sums(values: Tensor) -> Tensor:
        # Each of these two adds in a fixed order on only one kind of device.
        zeros = values.new_zeros(len(count), values.shape[1])
        if values.is_cpu:
            return zeros.index_add_(0, group, values)
        return zeros.index_put_((group,), values, accumulate=True)

    is_left = is_left.to(targets)
    on_left = sums(is_left)
    on_right, gain = count - on_left, torch.zeros_like(on_left)
    for target in targets.split(1, dim=1):
        excess = sums(is_left * target) - sums(target) * on_left / count
        gain += excess.square() / (on_left * on_right)
    return gain.where((on_left.minimum(on_right) >= least_cells) & ~gain.isnan(), -1)


def run_trees(splits: Splits, leaves: Tensor, inputs: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    """Each cell's first tree, then each one's second, and so on."""
    total, nodes = leaves.new_zeros(len(inputs)), splits.inputs.shape[1]
    for turn in range(int((stop - first).max()) if len(inputs) else 0):
        stop_if_asked()
        tree, node = (first + turn).clamp(max=len(leaves) - 1), torch.zeros_like(first)
        for _ in range(nodes.bit_length()):
            value = inputs.gather(1, splits.inputs[tree, node, None].long())[:, 0]
            node = 2 * node + 1 + (value > splits.thresholds[tree, node])
        total += leaves[tree, node - nodes].where(first + turn < stop, 0)
    return total
