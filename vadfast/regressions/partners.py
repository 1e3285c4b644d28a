"""Cuts a very wide table into blocks, since the work on a row grows with the cube of its gaps.

Related columns share a block, wherever they lie in the table. Each block also borrows its columns' closest
*partners* from the other blocks, as predictors. A column with no partner is left to the latent model, which
pools relations that are too weak to show in any one pair, as in a table of ratings.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.interrupts import stop_if_asked
from .features import MOST_CLASSES, Features
from .linear.pairs import Pairs

MOST_FEATURES = 768  # in a block
_LEAST_FEATURES = 256
_PARTNERS = 8  # of each feature
_PAIRS_AT_ONCE, _WORK, _LEAST_ROWS = 1 << 21, 1e11, 512


def block_size(features: int) -> int:
    """The most in a block. Several blocks are smaller, so that they take about the work of one full one."""
    if features <= MOST_FEATURES:
        return MOST_FEATURES
    return max(MOST_FEATURES**2 // (features + MOST_FEATURES), _LEAST_FEATURES)


def choose_blocks(
    features: Features, values: Tensor, has_keys: bool, ranks: Ranks
) -> list[tuple[Features, Tensor]]:
    """Each block's features, and which of them are its own. With keys, every column has effects to learn."""
    if len(features) <= MOST_FEATURES:
        return [(features, torch.ones_like(features.is_bent))] if len(features) else []
    owner = features.owner.cpu().numpy()
    pairs = owner[ranks.gather(_related_pairs(features, values, ranks))[ranks.lead]]
    related = np.unique(owner if has_keys else pairs)
    features = features.subset(torch.from_numpy(np.isin(owner, related)).to(values.device))
    if len(features) <= MOST_FEATURES:
        return choose_blocks(features, values, has_keys, ranks)
    owner, pairs, size = features.owner.cpu().numpy(), related.searchsorted(pairs), block_size(len(features))
    sizes = np.bincount(owner)
    order = _related_order(pairs, len(sizes))
    blocks = math.ceil(len(features) / max(size // 2 - min(sizes.max(), MOST_CLASSES) + 1, 1))
    block_of = ((sizes[order].cumsum() - 1) * blocks // len(features))[order.argsort()]
    result = []
    for block in np.unique(block_of):
        is_own = block_of == block
        leaving = pairs[is_own[pairs].sum(1) == 1]
        partners = np.array([*dict.fromkeys(leaving[~is_own[leaving]].tolist())], np.int64)
        is_kept = is_own.copy()
        is_kept[partners[sizes[partners].cumsum() <= size - sizes[is_own].sum()]] = True
        kept, own = (torch.from_numpy(each[owner]).to(values.device) for each in (is_kept, is_own))
        result.append((features.subset(kept), own[kept]))
    return result


def _related_pairs(features: Features, values: Tensor, ranks: Ranks) -> np.ndarray:
    """[pairs, 2] features whose correlation is beyond chance: each one's best partner, then its second..."""
    size = len(features)
    rows = ranks.part(max(int(_WORK / size**2), _LEAST_ROWS))
    pairs, found = Pairs(features.encode(values[:rows]), ranks), []
    for part in torch.arange(size, device=values.device).split(max(1, _PAIRS_AT_ONCE // size)):
        stop_if_asked()
        squares = pairs.correlations(part)[1]
        squares.masked_fill_(features.owner[part, None] == features.owner, 0)
        found.append(squares.topk(min(_PARTNERS, size)))
    strength, partner = (torch.cat(each).cpu().numpy() for each in zip(*found, strict=True))
    feature, turn = (strength > 2 * math.log(size)).nonzero()
    order = np.lexsort((-strength[feature, turn], turn))
    return np.stack([feature, partner[feature, turn]], axis=1)[order]


def _related_order(pairs: np.ndarray, columns: int) -> np.ndarray:
    """Single linkage: each pair in turn joins the runs of columns that its two are in."""
    runs = {column: [column] for column in range(columns)}
    run_of = list(range(columns))
    for pair in pairs.tolist():
        short, long = sorted((run_of[each] for each in pair), key=lambda run: len(runs[run]))
        if short != long:
            for column in runs[short]:
                run_of[column] = long
            runs[long] += runs.pop(short)
    return np.concatenate(list(runs.values()))
