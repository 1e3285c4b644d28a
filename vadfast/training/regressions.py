"""Fits the columns' regressions after a run, and weighs them against it on its held-out cells."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..inference.ensemble import Ensemble
from ..inference.means import means_from_bank
from ..kernels.decoder import Decoded
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator, normal, uniform
from ..kernels.threads import in_parallel
from ..model.bank import hash_rows, refinement_weight
from ..model.likelihoods import decode, encode
from ..model.member import Member
from ..regressions.block import Block
from ..regressions.features import Features, block_size, find_features
from ..regressions.fitting import Sample, fit_block
from ..regressions.held_out import LEAST_CELLS
from ..regressions.stage import Regressions
from .initialisation.initial_model import Initialiser

_WORK, _LEAST_ROWS = 4e8, 4096  # multiply-adds in a step of EM, which set the rows of its sample
_DRAWN_CELLS, _LEAST_DRAWS, _MOST_DRAWS = 1 << 19, 6, 64
_MOST_REPLAYED = 16_384
_LEAST_NEW_SHARE = 0.25  # the share of new rows for which the networks learn anew


def fit_regressions(
    member: Member, prediction: Decoded, origin: Initialiser, old: Ensemble | None
) -> tuple[Regressions, Tensor]:
    """Also returns the model's expectations of the held-out rows, from before it saw their held-out cells.

    `prediction` is that of the first member, which trained without them. An update carries `old` on.
    """
    training, ranks, transform = origin.training, origin.training.ranks, member.transform
    schema, device, seed = training.data.table.schema, training.x.device, origin.settings.seed
    result = Regressions([], schema, member.ops, device)
    if not member.settings.uses.regressions or (old and not old.regressions.blocks):
        return result, member.expectation(prediction)

    values, cells = training.read(_places(origin)), origin.held_out.cells
    hashes, held = hash_rows(values), slice(len(cells))
    shown = values[held].masked_fill(cells, math.nan)
    judged = bool(old or ranks.sum(cells.sum(0)).max() >= LEAST_CELLS)
    expectation, drawn = _latent_answers(member, prediction, shown, hashes[held], judged)
    replayed = None
    if old and origin.share >= _LEAST_NEW_SHARE:
        replayed = old.replay(min(math.ceil(len(values) * (1 / origin.share - 1)), _MOST_REPLAYED), seed)
        # With the gaps of new rows, so that the networks cannot tell the two apart by those.
        replayed = replayed.masked_fill(values.isnan()[np.arange(len(replayed)) % len(values)], math.nan)
    sample = Sample(
        values,
        cells,
        hashes,
        expectation.clone(),
        drawn,
        result.starts,
        result.is_date,
        training.data.follow_ups,
        training.rows,
        origin.share,
        replayed,
    )
    blocks: list[tuple[Features, Block | None]]
    if old:
        blocks = [(block.features, block) for block in old.regressions.blocks]
    else:
        blocks = [(features, None) for features in find_features(values, transform, schema, ranks)]

    def fit(index: int) -> tuple[Block, Tensor]:
        (features, earlier), random = blocks[index], generator(seed, "regressions", index)
        return fit_block(member.ops, features, sample, random, ranks, earlier)

    each = range(len(blocks))  # ranks must exchange their sums in one order
    for fitted, means in in_parallel(fit, each) if ranks.count == 1 else map(fit, each):
        fitted.features.into_expectation(means, expectation, result.starts)
        result.blocks.append(fitted)
    return result, expectation


def _places(origin: Initialiser) -> np.ndarray:
    """The held-out rows, and then as many others as there is time for."""
    training, held = origin.training, origin.held_out.rows.cpu().numpy()
    features = training.x.shape[1] + sum(training.data.table.schema.classes)
    size = min(features, block_size(features))
    blocks = math.ceil(training.x.shape[1] / size)
    rows = training.ranks.part(max(int(_WORK / blocks / (2 * size**2 + (size / 3) ** 3)), _LEAST_ROWS))
    others = np.delete(np.arange(len(training.x)), held)
    others = generator(origin.settings.seed, "regressions' sample").permutation(others)
    return np.concatenate([held, others[: max(rows - len(held), 0)]])


def _latent_answers(
    member: Member, prediction: Decoded, shown: Tensor, hashes: Tensor, judged: bool
) -> tuple[Tensor, Tensor]:
    """Expectations and draws of the held-out rows, much as `impute` and `draw` would give them.

    Where the bank is too coarse for a row, its draws come from its posterior from training.
    The draws are left missing unless they can be `judged`.
    """
    transform, (rows, columns), device = member.transform, shown.shape, shown.device
    draws = min(max(_DRAWN_CELLS // (rows * columns), _LEAST_DRAWS), _MOST_DRAWS)
    streams = [Stream(derive_key(member.settings.seed, "held-out draws", draw)) for draw in range(draws + 1)]
    each: Iterable[Decoded] = [prediction] * draws
    if member.encoder is not None:
        expectation = member.expectation(prediction)
    else:
        chances = uniform(member.ops, streams[-1], rows, draws, device)
        attention = member.attend(x := encode(transform, shown), hashes, chances, means=True)
        coarse = refinement_weight(attention)[:, None]
        expectation = means_from_bank(member, x, attention)[0]
        each = (
            Decoded._make(
                part.where(coarse > 0.5, bank[picked])
                for part, bank in zip(prediction, member.decoded, strict=True)
            )
            for picked in attention.picked.T
        )
    if not judged:
        return expectation, shown.new_full((), math.nan).expand(draws, rows, columns)
    noise = (normal(member.ops, stream, rows, columns, device) for stream in streams)
    return expectation, torch.stack([decode(transform, x) for x in map(member.likelihood.draw, each, noise)])
