"""What a large table's further rows teach, beyond those that all the regressions learn from.

Only two parts go on gaining: the effects of keys with many levels, and the trees of a rough feature.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ..data.ranks import Ranks
from .block import Block
from .examples import ExampleMaker, example_rows, make_examples
from .keys import Keys, Sums
from .stacking import HeldOutCells
from .trees import Forest, boost

_LEVEL_ROWS = 50  # in an average level; more would tell little
_LEAST_GAIN = 0.005  # of a feature's squared error, which its first trees must save
_LEAST_TREES = 10  # fewer are often found by chance
_TREE_CELLS, _MOST_GROWTH = 1 << 20, 8  # the second is of the rows, over those of the first trees
_GROWTH_PER_SHARE = 128  # of the features that are rough


class FurtherRows(Protocol):
    def __call__(self, first: int, count: int) -> Iterator[Tensor]:
        """Chunks of about `count` random rows, or of all there are, without the sample's `first` ones."""


def key_sums(maker: ExampleMaker, keys: Keys, further: FurtherRows, first: int, ranks: Ranks) -> Sums | None:
    """None if there are no rows to add."""
    if not len(keys.columns):
        return None
    sums, found = Sums(keys, maker.block.inputs), 0
    wanted = ranks.part(_LEVEL_ROWS * (len(keys.effects) - int(keys.starts[-1]))) - first
    for values in further(first, wanted):
        examples = make_examples(maker.ops, maker.block, values, None, maker.causes, maker.random)
        examples = examples.take(maker.are_useful(examples))
        sums.add(examples.cells, examples.residual)
        found += len(values)
    return sums if ranks.total(found) else None


def more_trees(
    maker: ExampleMaker, block: Block, judged: Block, held: HeldOutCells, further: FurtherRows, first: int
) -> Forest | None:
    """They are boosted on what the `block`'s keys and trees leave. `judged` lacks the `held` cells."""
    ops, ranks, size = maker.ops, held.ranks, len(block.features)
    is_rough = _are_rough(maker, judged, held) & (block.forest.starts.diff() >= _LEAST_TREES)
    # A row costs as much for one rough feature as for all.
    growth = min(_GROWTH_PER_SHARE * float(is_rough.sum() / block.is_own.sum()), _MOST_GROWTH)
    if growth < 1:
        return None
    maker = replace(maker, block=replace(maker.block, is_own=is_rough))
    wanted = ranks.part(min(_TREE_CELLS // int(is_rough.sum()), int(growth * example_rows(block.normal))))
    parts, found = [], 0
    for values in further(first, wanted):
        examples = maker.every(values)
        order, stops = maker.order(examples, torch.zeros_like(examples.value, dtype=torch.bool))
        cells, residual = examples.cells.take(order), examples.residual[order]
        left = residual - block.key_effects(cells) - block.forest(ops, cells, torch.ones_like(stops))
        parts.append((cells.feature, cells.tree_inputs(ops), left, stops))
        found += len(values)
    if min(ranks.gather(found)) == 0:
        return None
    feature, inputs, left, stops = map(torch.cat, zip(*parts, strict=True))
    parts.clear()
    # Shuffled within a feature, since `boost` takes parts of its cells, and X may be sorted.
    order = torch.from_numpy(maker.random.permutation(len(feature))).to(feature.device)
    order = order[(2 * feature + stops)[order].argsort(stable=True)]
    return boost(ops, feature[order], inputs[order], left[order], stops[order], size, maker.random, ranks)[1]


def _are_rough(maker: ExampleMaker, judged: Block, held: HeldOutCells) -> Tensor:
    """bool [features] whose held-out cells would miss their trees."""
    without = replace(judged, weights=replace(judged.weights, trees=0 * judged.weights.trees))
    own, other = (
        (held.value - each.predict(maker.ops, held.cells).mean).square() for each in (judged, without)
    )
    return held.total(other - own) > _LEAST_GAIN * held.total(other)
