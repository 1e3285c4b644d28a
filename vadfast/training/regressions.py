"""Fits the columns' regressions after a run, and lets its held-out cells weigh them against the pilot."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..inference.means import in_user_units
from ..kernels.decoder import Decoded
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator, normal, uniform
from ..model.bank import hash_rows, refinement_weight
from ..model.likelihoods import Prediction, encode, expected, with_drawn_classes
from ..model.member import Member
from ..regressions.block import Block
from ..regressions.features import MOST_FEATURES, Features, find_features
from ..regressions.fitting import Sample, fit_block
from ..regressions.stage import Regressions
from .initialisation.initial_model import Initialiser

_WORK, _LEAST_ROWS = 4e8, 4096  # multiply-adds in a step of EM, which set the rows of its sample
_DRAWN_CELLS, _LEAST_DRAWS, _MOST_DRAWS = 1 << 20, 6, 64
_BANK_CELLS, _LEAST_ENTRIES = 1 << 17, 1024  # a wide table's bank is too coarse to be worth reading whole
_MOST_REPLAYED = 16_384
_LEAST_NEWS = 0.25  # the share of new rows for which the networks learn anew


def fit_regressions(
    pilot: Member,
    prediction: Prediction,
    origin: Initialiser,
    earlier: Regressions | None = None,
    replay: Callable[[int], Tensor] | None = None,
) -> tuple[Regressions, Tensor]:
    """Also the model's expectations of the held-out rows, from before it saw their held-out cells.

    `prediction` is the pilot's of those rows. `replay` makes so many rows like those behind `earlier`.
    """
    training, ranks, transform = origin.training, origin.training.ranks, pilot.transform
    schema, device, seed = training.data.table.schema, training.x.device, origin.settings.seed
    expectation = expected(transform, pilot.decoder, prediction)
    if not pilot.settings.prior or (earlier and not earlier.blocks):
        return Regressions([], schema, pilot.ops, device), expectation

    values, cells = training.read(_places(origin)), origin.held_out.cells
    hashes, held = hash_rows(values), slice(len(cells))
    shown = values[held].masked_fill(cells, math.nan)
    expectation, drawn = _latent_answers(pilot, prediction, expectation, shown, hashes[held])
    result = Regressions([], schema, pilot.ops, device)
    replayed = None
    if replay and origin.share >= _LEAST_NEWS:
        old = replay(min(math.ceil(len(values) * (1 / origin.share - 1)), _MOST_REPLAYED))
        # With the gaps of new rows, so that the networks cannot tell the two apart by those.
        replayed = old.masked_fill(
            values.isnan()[torch.arange(len(old), device=device) % len(values)], math.nan
        )
    sample = Sample(
        values,
        cells,
        hashes,
        expectation.clone(),
        drawn,
        result.starts,
        training.rows,
        origin.share,
        replayed,
    )
    blocks: list[tuple[Features, Block | None]]
    if earlier:
        blocks = [(block.features, block) for block in earlier.blocks]
    else:
        blocks = [(features, None) for features in find_features(values, transform, schema, ranks)]
    for index, (features, block) in enumerate(blocks):
        random = generator(seed, "regressions", index)
        fitted, means = fit_block(pilot.ops, features, sample, random, ranks, block)
        features.into_expectation(means, expectation, result.starts)
        result.blocks.append(fitted)
    return result, expectation


def _places(origin: Initialiser) -> np.ndarray:
    """The held-out rows, and then as many others as there is time for."""
    training, held = origin.training, origin.held_out.rows.cpu().numpy()
    size = min(training.x.shape[1] + sum(training.data.table.schema.classes), MOST_FEATURES)
    blocks = math.ceil(training.x.shape[1] / MOST_FEATURES)
    rows = training.ranks.part(max(int(_WORK / blocks / (2 * size**2 + (size / 3) ** 3)), _LEAST_ROWS))
    others = np.delete(np.arange(len(training.x)), held)
    others = generator(origin.settings.seed, "regressions' sample").permutation(others)
    return np.concatenate([held, others[: max(rows - len(held), 0)]])


def _latent_answers(
    pilot: Member, prediction: Prediction, expectation: Tensor, shown: Tensor, hashes: Tensor
) -> tuple[Tensor, Tensor]:
    """Expectations and draws of the held-out rows, much as `impute` and `draw` would give them.

    Where the bank is too coarse for a row, its posterior from training stands in for refining it anew.
    """
    transform, (rows, columns), device = pilot.transform, shown.shape, shown.device
    draws = min(max(_DRAWN_CELLS // (rows * columns), _LEAST_DRAWS), _MOST_DRAWS)
    streams = [Stream(derive_key(pilot.settings.seed, "held-out draws", draw)) for draw in range(draws + 1)]
    own = Decoded(prediction.mean, prediction.std.log(), prediction.probabilities.log())
    each = [own] * draws
    if pilot.encoder is None:
        chances = uniform(pilot.ops, streams[-1], rows, draws, device)
        pilot = replace(pilot, bank=pilot.bank.first(max(_BANK_CELLS // columns, _LEAST_ENTRIES)))
        attention = pilot.attend(encode(transform, shown), hashes, chances, means=True)
        coarse = refinement_weight(attention)[:, None]
        expectation = in_user_units(pilot, attention.mean).lerp(expectation, coarse.double())
        each = [
            Decoded._make(
                part.where(coarse > 0.5, bank[picked]) for part, bank in zip(own, pilot.decoded, strict=True)
            )
            for picked in attention.picked.T
        ]
    drawn = []
    for decoded, stream in zip(each, streams, strict=False):
        eps, for_classes = normal(pilot.ops, stream, rows, columns, device).tensor_split(
            [transform.columns], dim=1
        )
        numbers = transform.draw(decoded.mean + decoded.log_std.exp() * eps)
        drawn.append(with_drawn_classes(numbers, pilot.decoder, decoded.log_prob, for_classes))
    return expectation, torch.stack(drawn)
