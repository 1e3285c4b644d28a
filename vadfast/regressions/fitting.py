"""Fits the regressions of a block: first without the held-out cells, which judge them, and then with."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from .block import Block, Choices, predict
from .calibration import calibrate
from .examples import Examples, blind_to_follow_ups, left_out_examples, make_examples
from .features import Features, widest
from .held_out import Validation
from .linear.coefficients import describe_rows
from .linear.normal import LEAST_RIDGE, NormalFit
from .linear.timestamps import Prior, prior_for
from .neighbours import Neighbours
from .networks import Networks, idle_networks, screen, train_networks
from .residuals import collect_residuals
from .stacking import stack

_EXAMPLE_ROWS, _EXAMPLE_CELLS = 16_384, 1 << 19
_LEAST_NETWORK_ROWS = 100
_MOST_NEIGHBOURS = 8192  # in a larger table, searching for them would cost more than the rest
_FINAL_STEPS = 3
_WARM_START_ROWS = 32_768


class Sample(NamedTuple):
    """Training rows in the user's units. The held-out ones come first, and the rest in random order."""

    values: Tensor  # [rows, columns]
    held_out: Tensor  # bool [held-out rows, columns]
    hashes: Tensor  # [rows]
    latent_mean: Tensor  # the latent model's expectations of the held-out rows
    latent_draws: Tensor  # [draws, held-out rows, columns]
    starts: Tensor  # [columns] where each begins in an expectation
    is_date: Tensor  # bool [columns]
    follow_ups: tuple[tuple[int, int], ...]  # a column, and one that is asked depending on it
    table_rows: int
    share: float  # in an update, the new rows' share of all
    replayed: Tensor | None  # rows like those behind an earlier block


def fit_block(
    ops: Ops,
    features: Features,
    sample: Sample,
    random: np.random.Generator,
    ranks: Ranks,
    earlier: Block | None,
) -> tuple[Block, Tensor]:
    """Also its means of the held-out rows, from before it saw their held-out cells.

    An `earlier` block is carried on. Its networks and residuals are learned anew only beside replayed rows.
    """
    x, past, weight = features.encode(sample.values), None, 1.0
    if earlier:  # the two samples must weigh as the rows that they were taken from do
        weight = len(x) * (1 / sample.share - 1) / earlier.normal.rows.item()
        past = earlier.normal.weighted(weight)
    shown, validation = _hold_out(x, features, sample, ranks, earlier)
    prior = _prior(x, features, sample.is_date, ranks, earlier)
    fit = NormalFit(ops, shown, ranks, past, prior)
    completed, error = None, partial(_error, validation)
    if past:
        normal = fit.converged(past, 0)  # whose moments have its ridge in them
    elif fit.has_enough_rows:
        start = fit.start()
        if fit.rows >= _WARM_START_ROWS:  # most of the steps can be taken on an eighth of the rows
            start = NormalFit(ops, shown[-len(shown) // 8 :], ranks, None, prior).converged(
                start, LEAST_RIDGE
            )
        normal = fit.converged(start, LEAST_RIDGE)
    elif fit.is_slow:
        normal, completed = fit.quickly_tuned(error)
    else:
        normal = fit.tuned(error)
    final, ridge = NormalFit(ops, x, ranks, past, prior), 0 if past else normal.ridge.item()
    last = final.expected(final.converged(normal, ridge, 0 if completed else _FINAL_STEPS - 1))
    whole = final.maximised(last, ridge)
    observed = describe_rows(whole, last.mean, ~x.isnan(), ranks)

    kept = earlier if sample.replayed is None else None
    rows = ranks.part(min(_EXAMPLE_ROWS, _EXAMPLE_CELLS // len(features)))
    seen = shown[:rows] if sample.replayed is None else _mixed(shown, features.encode(sample.replayed), rows)
    inputs = kept.networks.inputs if kept else ranks.of_lead(screen(normal, features, sample.follow_ups))
    if completed:
        examples = left_out_examples(features, normal, shown, completed, ranks)
    else:
        make = partial(make_examples, ops, features, normal, inputs=inputs, random=random)
        examples = blind_to_follow_ups(make, features, seen, sample.follow_ups)
    networks = kept.networks if kept else _networks(ops, fit, inputs, examples, random, ranks)
    linear, std = examples.mean[:, :, 0], examples.std[:, :, 0]
    shift, factor = networks.of_examples(ops, examples)
    noise = examples.mean_squared_error(linear + shift * std, ranks)

    linear_range = examples.linear_range(ranks)
    if earlier and past:
        observed = earlier.observed.joined(observed, 1 - past.counts / whole.counts)
        whole = whole.weighted(1 / max(weight, 1))  # no more rows than were really sampled
        choices = replace(
            earlier.choices,
            linear_range=widest([linear_range, earlier.choices.linear_range]),
            widening=earlier.choices.widening * whole.optimism / earlier.normal.optimism,
        )
        neighbours = earlier.neighbours
    else:
        # Rows never leave their rank, so they cannot be another's neighbours.
        near = slice(None if ranks.count == 1 and sample.table_rows <= _MOST_NEIGHBOURS else 0)
        choices = Choices.undecided(normal, linear_range)
        neighbours = Neighbours(shown[near], sample.hashes[near], x.new_zeros(()))

    if not kept:
        choices = replace(choices, most_std=examples.most_std(ranks))
    held = slice(len(validation.shown))
    given = (
        (completed.mean[held], completed.variance[held]) if completed else normal.given(ops, shown[held])[:2]
    )
    predicted = predict(ops, networks, *given, validation.cells)
    choices, neighbours, means = stack(
        ops, validation, normal, predicted, neighbours, choices, noise, bool(completed)
    )
    used = choices.network_in_draws(std.T).T
    mean, std = examples.limit(linear + used * shift * std), std * factor**used
    residuals = kept.residuals if kept else collect_residuals(mean, std, examples, normal, ranks)
    block = Block(features, normal, observed, networks, residuals, neighbours, choices)
    block = replace(block, choices=calibrate(validation, predicted, block, random))

    if not completed or len(neighbours.x):
        means = block.means(ops, validation.shown, validation.hashes, validation.latent_mean, sample.is_date)
    if len(neighbours.x) and not earlier:
        neighbours = replace(neighbours, x=x.float().double())  # so a file holds a cell in four bytes
    return replace(block, normal=whole, neighbours=neighbours), means


def _prior(
    x: Tensor, features: Features, is_date: Tensor, ranks: Ranks, earlier: Block | None
) -> Prior | None:
    dates = is_date[features.column]
    if dates.sum() < 2:
        return None
    if earlier:  # the new rows may be too few to show how close the timestamps are
        identity = torch.eye(len(features)).to(x)
        return Prior(earlier.normal.mean, earlier.normal.covariance.where(dates.outer(dates), identity))
    return Prior(*map(ranks.of_lead, prior_for(x, features, is_date)))


def _hold_out(
    x: Tensor, features: Features, sample: Sample, ranks: Ranks, earlier: Block | None
) -> tuple[Tensor, Validation]:
    """Also all of `x` without the held-out cells."""
    cells, shown, held = sample.held_out[:, features.column], x.clone(), slice(len(sample.held_out))
    return shown, Validation(
        features,
        shown[held].masked_fill_(cells, math.nan),
        x[held].masked_fill(~cells, math.nan),
        sample.hashes[held],
        features.from_expectation(sample.latent_mean, sample.starts),
        features.encode(sample.latent_draws).nan_to_num_(),
        earlier.choices.cells if earlier else torch.zeros_like(features.scale),
        ranks,
    )


def _error(validation: Validation, completed: Tensor) -> float:
    """The columns' mean RMSE on held-out cells, or NaN if there are none."""
    mean = validation.features.limit(completed[: len(validation.shown)])
    return float((validation.squared_error(mean) / validation.count).sqrt().nanmean())


def _networks(
    ops: Ops, fit: NormalFit, inputs: Tensor, examples: Examples, random: np.random.Generator, ranks: Ranks
) -> Networks:
    if fit.has_enough_rows and fit.counts.max() >= _LEAST_NETWORK_ROWS:
        return train_networks(ops, inputs, examples, random, ranks)
    return idle_networks(inputs)


def _mixed(new: Tensor, old: Tensor, rows: int) -> Tensor:
    """At most `rows` of both, in their present proportion."""
    share = min(1, rows / (len(new) + len(old)))
    return torch.cat([each[: math.ceil(share * len(each))] for each in (new, old)])
