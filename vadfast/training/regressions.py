"""Fits the columns' regressions after a run, and weighs them against it on its held-out cells."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..inference.draws import draw_cells, sample_rows
from ..inference.ensemble import Ensemble
from ..inference.means import expectations
from ..kernels.decoder import Decoded
from ..kernels.randomness import generator
from ..model.bank import are_common, hash_rows, no_hashes
from ..model.likelihoods import encode
from ..model.member import Member
from ..regressions.block import Block
from ..regressions.features import MOST_CLASSES, find_features
from ..regressions.fitting import BlockFit, Sample
from ..regressions.partners import block_size, choose_blocks
from ..regressions.stage import Regressions, blend_block
from .initialisation.initial_model import Initialiser

_WORK, _LEAST_ROWS = 4e8, 4096  # multiply-adds in a step of EM, which set the rows of its sample
_LEAST_DRAWS, _DRAWN_CELLS = 2, 32  # latent draws of each example, and cells drawn for a narrow table's row
_NEW_ROWS = 4096
_CHUNK_CELLS, _LEAST_CHUNK_ROWS = 1 << 17, 1024


def fit_regressions(
    members: list[Member], prediction: Decoded, origin: Initialiser, old: Ensemble | None
) -> tuple[Regressions, Tensor]:
    """Also returns the model's expectations of the held-out rows, from before it saw their held-out cells.

    `prediction` is that of the first member, which trained without them. An update carries `old` on.
    """
    training, ranks, member = origin.training, origin.training.ranks, members[0]
    transform = member.transform
    schema, seed = training.data.table.schema, origin.settings.seed
    result = Regressions([], schema, member.ops, training.x.device)
    if not member.settings.uses.regressions or (old and not old.regressions.blocks):
        return result, member.expectation(prediction)

    order = generator(seed, "held-out rows' order").permutation(len(origin.held_out.rows))
    places = _places(origin, order)
    values, cells = training.read(places[: _sample_size(origin)]), origin.held_out.cells[order]
    is_held = torch.nn.functional.pad(cells, (0, 0, 0, len(values) - len(cells)))
    shown = values[: len(cells)].masked_fill(cells, math.nan)
    expectation = expectations([member], encode(transform, shown), no_hashes(shown))

    def draw_latent(whole: Tensor, rows: Tensor, own_places: Tensor, turn: int) -> Tensor:
        x, hashes = encode(transform, rows), _own_hashes(whole)[own_places]
        wanted = torch.arange(len(rows), device=rows.device)
        own = members[turn % len(members)]  # as in real draws, since each member has errors of its own
        draws = range(max(_LEAST_DRAWS, _DRAWN_CELLS // rows.shape[1]))
        return torch.stack([*draw_cells(own, x, hashes, wanted, draws, seed, 0, transform.spread)])

    if (replayed := origin.replayed(len(values))) is not None:
        # With the gaps of new rows, so that no part can tell the two apart by those.
        replayed = replayed.masked_fill(values.isnan()[np.arange(len(replayed)) % len(values)], math.nan)
    further = partial(_further_rows, origin, places)
    latent = (
        len(members),
        expectation.clone(),
        result.starts,
        draw_latent,
        partial(sample_rows, [member], _NEW_ROWS, seed, 0),
    )
    sample = Sample(schema, values, is_held, *latent, further, origin.share, replayed)
    earlier = old.regressions.blocks if old else []
    has_keys = bool(schema.keys) or max(schema.classes, default=0) > MOST_CLASSES
    blocks = (
        [] if old else choose_blocks(find_features(values, transform, schema, ranks), values, has_keys, ranks)
    )

    def fit(index: int) -> Block:
        fitting = BlockFit(member.ops, sample, generator(seed, "regressions", index), ranks)
        block, without_held_out = fitting.updated(earlier[index]) if old else fitting.new(*blocks[index])
        blend_block(member.ops, without_held_out, shown, expectation, result.starts)
        return block

    result.blocks.extend(ranks.run(partial(fit, index) for index in range(len(blocks or earlier))))
    return result, expectation[order.argsort()]


def _own_hashes(values: Tensor) -> Tensor:
    """None for a common row. Leaving out the entries of all its copies would make its draws avoid it."""
    hashes = hash_rows(values)
    return no_hashes(values).where(are_common(hashes), hashes)


def _places(origin: Initialiser, order: np.ndarray) -> np.ndarray:
    """The held-out rows in that `order`, and then the others in a random one."""
    held = origin.held_out.rows.cpu().numpy()
    others = np.delete(np.arange(len(origin.training.x)), held)
    return np.concatenate(
        [held[order], generator(origin.settings.seed, "regressions' sample").permutation(others)]
    )


def _sample_size(origin: Initialiser) -> int:
    """The held-out rows, and as many others as there is time for."""
    training = origin.training
    classes = training.data.table.schema.classes
    features = training.x.shape[1] + sum(count for count in classes if count <= MOST_CLASSES)
    size = min(features, block_size(features))
    blocks = math.ceil(training.x.shape[1] / size)
    rows = training.ranks.part(max(int(_WORK / blocks / (2 * size**2 + (size / 3) ** 3)), _LEAST_ROWS))
    return max(rows, len(origin.held_out.rows))


def _further_rows(origin: Initialiser, places: np.ndarray, first: int, count: int) -> Iterator[Tensor]:
    """See `FurtherRows`. Beyond a subsample, they come from X itself."""
    training, data = origin.training, origin.training.data
    own = places[first:][: max(count, 0)]
    step = max(_CHUNK_CELLS // data.table.columns, _LEAST_CHUNK_ROWS)
    yield from (training.read(own[start : start + step]) for start in range(0, len(own), step))
    if data.positions is None or count <= len(own):
        return
    chances = generator(origin.settings.seed, "further rows").random(data.rows, np.float32)
    is_wanted = chances < (count - len(own)) / (data.rows - len(data.positions))
    is_wanted[data.positions] = False
    for rows, values in data.chunks():
        if is_wanted[rows].any():
            yield values[torch.from_numpy(is_wanted[rows]).to(values.device)].to(training.x.device)
