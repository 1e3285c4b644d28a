"""Makes room in a block for what an update brings: new classes, new levels of keys, and wider ranges."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data.schema import Schema
from ..data.transform import Transform
from .block import Block, Weights
from .features import MOST_CLASSES, Features
from .keys import Keys, keys_of
from .linear.coefficients import ObservedRows
from .partners import MOST_FEATURES
from .rounding import Rounding

_ABSENT = 1e-4  # the variance of a new class's indicator in the old rows, which never had it


def with_classes(block: Block, schema: Schema, shares: dict[int, Tensor]) -> Block:
    """`shares` has, for some columns, each new class's among all the rows. Its indicator starts linear.

    A class beyond a block's limits gets none, and so counts as the commonest one.
    """
    old, device = block.features, block.is_own.device
    sources, added = list[int](), list[tuple[int, int, float]]()  # place, class and share
    for span in old.spans:
        sources += range(span.start, span.stop)
        column = int(old.column[span.start])
        first = len(schema.columns[schema.modelled[column]].categories) - len(shares.get(column, ()))
        for level, share in enumerate(shares[column].tolist() if column in shares else (), first):
            if level < MOST_CLASSES and len(old) + len(added) < MOST_FEATURES:
                added.append((len(sources), level, share))
                sources.append(span.start)  # it starts with the settings of its column's first feature
    source = torch.tensor(sources, device=device)
    block = replace(block, keys=_with_levels(block.keys, schema, len(old)))
    if not added:
        return block
    places, levels, new_shares = (torch.tensor(each, device=device) for each in zip(*added, strict=True))
    is_old = torch.ones_like(source, dtype=torch.bool).index_fill_(0, places, False)
    features = old.subset(source)
    features.level[places], features.centre[places] = levels, new_shares.double()
    features.scale[places] = (new_shares * (1 - new_shares)).sqrt().double()
    return _spread_out(block, features, source, is_old)


def without_evidence(block: Block, columns: list[int]) -> Block:
    """The held-out cells that have decided those columns' weights so far no longer count."""
    is_kept = ~torch.isin(block.features.column, block.features.column.new_tensor(columns))
    return replace(block, weights=replace(block.weights, cells=block.weights.cells * is_kept))


def _spread_out(block: Block, features: Features, source: Tensor, is_old: Tensor) -> Block:
    """Each of the `features` is the block's `source`, or else a new one of the same column."""
    moved, both = is_old.nonzero()[:, 0], is_old.outer(is_old)

    def pairs(matrix: Tensor) -> Tensor:
        return matrix[source][:, source] * both

    mean = block.normal.mean[source].where(is_old, -features.centre / features.scale)
    covariance = pairs(block.normal.covariance) + (_ABSENT * ~is_old).diag()
    weights = Weights(**{name: each[..., source] for name, each in vars(block.weights).items()})
    for each in (weights.shrinkage, weights.network, weights.trees, weights.exact_std):
        each *= is_old
    keys, forest, donors, extrapolation = block.keys, block.forest, block.donors, block.extrapolation
    trees = forest.starts.diff()[source] * is_old
    own = torch.arange(len(source), device=source.device)[:, None]
    return Block(
        features,
        block.is_own[source],
        block.is_drawn[source],
        block.turn[source],
        moved[block.inputs[source]].where(is_old[:, None], own),
        replace(block.normal, mean=mean, covariance=covariance, counts=block.normal.counts[source]),
        ObservedRows(
            block.observed.mean[source][:, source].where(is_old, mean), block.observed.variance[source]
        ),
        replace(
            keys,
            means=keys.means[:, source] * is_old,
            effects=keys.effects[:, source] * is_old,
            counts=keys.counts[:, source] * is_old,
            variances=keys.variances[:, source],
            slopes=keys.slopes[:, source] * is_old[:, None],
        ),
        replace(block.networks, weights=block.networks.weights[source] * is_old[:, None]),
        replace(forest, starts=torch.nn.functional.pad(trees.cumsum(0), (1, 0))),
        weights,
        block.slopes[source] * is_old[:, None, None],
        replace(donors, firsts=donors.firsts[source], spread=donors.spread[source]),
        replace(block.rounding, counts=block.rounding.counts[source] * is_old),
        replace(extrapolation, ends=extrapolation.ends[:, source], curvature=pairs(extrapolation.curvature)),
    )


def _with_levels(old: Keys, schema: Schema, features: int) -> Keys:
    """A new level is average."""
    keys, columns = keys_of(schema, features, old.effects.device), old.columns.tolist()
    ends = [*old.starts.tolist(), len(old.effects)]
    for index, (column, start) in enumerate(zip(keys.columns.tolist(), keys.starts.tolist(), strict=True)):
        if column in columns:
            earlier = columns.index(column)
            levels = slice(*ends[earlier : earlier + 2])
            own = slice(start, start + levels.stop - levels.start)
            for name in ("means", "effects", "counts"):
                getattr(keys, name)[own] = getattr(old, name)[levels]
            keys.variances[..., index], keys.slopes[index] = old.variances[..., earlier], old.slopes[earlier]
    return keys


def with_ranges(block: Block, ends: Tensor, transform: Transform) -> Block:
    """`ends` [2, numeric columns] are those of the new rows, and `transform` has bounds that allow them."""
    old, is_number = block.features, block.features.level < 0
    if not is_number.any():
        return block
    column, is_beyond_clip = old.column * is_number, (transform.forward(ends).abs() > transform.clip).any(0)
    ends = ends[:, column].where(is_number, math.nan)
    # A point mass that new values pass is a limit no longer.
    is_passed = torch.stack([ends[0] < old.limits[0], ends[1] > old.limits[1]])
    limits = transform.bounds[:, column].where(is_passed, old.limits)
    is_moved = (limits != old.limits).any(0)
    features = replace(
        old.widened(ends, transform.spread[column]),
        limits=limits,
        is_two_valued=old.is_two_valued & ~is_moved,
    )

    # The latent model keeps its scale and its point masses, so it cannot follow.
    is_lost = is_beyond_clip[column] & is_number
    is_lost |= is_moved & transform.censored[:, column].isfinite().any(0)
    weights = replace(
        block.weights,
        latent=block.weights.latent * ~is_lost,
        latent_draws=block.weights.latent_draws * ~is_lost,
    )
    rounding = block.rounding
    kept = (~is_moved).repeat_interleave(rounding.counts)
    rounding = Rounding(rounding.counts * ~is_moved, rounding.levels[:, kept])
    return replace(block, features=features, weights=weights, rounding=rounding)
