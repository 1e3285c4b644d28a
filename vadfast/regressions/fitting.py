"""Fits the regressions of each block: first without the held-out cells, which judge them, and then with."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..kernels.ops import Ops
from .block import Block, Choices
from .coefficients import CoefficientDraws, describe_rows
from .features import Features
from .neighbours import Neighbours
from .networks import Examples, Networks, idle_networks, screen, train_networks
from .normal import LEAST_RIDGE, Normal, NormalFit
from .residuals import collect_residuals
from .stacking import Stacking, Trial

_FOLDS = 8
_EXAMPLE_ROWS, _EXAMPLE_CELLS = 16_384, 1 << 19
_LEAST_NETWORK_ROWS = 100
_MOST_NEIGHBOURS = 8192  # in a larger table, searching for them would cost more than the rest
_FINAL_STEPS = 4


class Sample(NamedTuple):
    """Training rows in the user's units. The held-out ones come first, and the rest in random order."""

    values: Tensor  # [rows, columns]
    held_out: Tensor  # bool [held-out rows, columns]
    tags: Tensor  # [rows]
    latent_mean: Tensor  # the latent model's expectations of the held-out rows
    latent_draws: Tensor  # [draws, held-out rows, columns]
    starts: Tensor  # [columns] where each begins in an expectation
    table_rows: int


class BlockFit:
    """
    Attributes:
        block: The result.
        held_out_means: [held-out rows, features] as it fills them, from before it saw their held-out cells.
    """

    def __init__(self, ops: Ops, features: Features, sample: Sample, random: np.random.Generator, ranks: Ranks, earlier: Block | None = None, replayed: Tensor | None = None) -> None:
        """An `earlier` block is carried on. Its networks learn anew only beside `replayed` rows of its own."""
        self._ops, self._features, self._random, self._ranks = ops, features, random, ranks
        x, held = features.encode(sample.values), slice(len(sample.held_out))
        cells, shown = sample.held_out[:, features.column], x.clone()
        shown[held].masked_fill_(cells, math.nan)
        self._trial = trial = Trial(
            shown[held],
            x[held].masked_fill(~cells, math.nan),
            sample.tags[held],
            features.from_expectation(sample.latent_mean, sample.starts),
            features.encode(sample.latent_draws.flatten(0, 1)).unflatten(0, (len(sample.latent_draws), -1)),
        )
        past = earlier.normal if earlier else None
        fit = NormalFit(ops, shown, ranks, past)
        if fit.has_enough_rows or past:
            normal = fit.converged(fit.start(), float(past.ridge) if past and not fit.has_enough_rows else LEAST_RIDGE)
        else:
            normal = fit.tuned(self._error)

        rows = ranks.part(min(_EXAMPLE_ROWS, max(_EXAMPLE_CELLS // len(features), 1)))
        curved = fit.has_enough_rows and float(fit.counts.max()) >= _LEAST_NETWORK_ROWS
        taught = shown[:rows] if replayed is None else _mixed(shown, features.encode(replayed), rows)
        inputs = ranks.of_lead(screen(normal, features))
        relearn = earlier is None or replayed is not None
        examples = self._examples(normal, taught, inputs if relearn or not earlier else earlier.networks.inputs)
        if earlier and not relearn:
            networks = earlier.networks
        elif curved:
            networks = train_networks(inputs, examples, int(random.integers(2**62)), ranks)
        else:
            networks = idle_networks(inputs)

        linear, std = examples.mean[:, :, 0], examples.std[:, :, 0]
        seen = ~examples.target.isnan()
        outputs = [networks(feature, examples.mean[feature], examples.std[feature]) for feature in range(len(features))] if curved else [(0 * each, 1 + 0 * each) for each in linear]
        shift, factor = map(torch.stack, zip(*outputs, strict=True))
        noise = ranks.sum((examples.target.T - features.limit((linear + shift * std).T)).square().nansum(0)) / ranks.sum(seen.sum(1)).clamp(min=1)
        ends = torch.stack([linear.where(seen, math.inf).amin(1), linear.where(seen, -math.inf).amax(1)])
        lows, highs = torch.stack([*ranks.gather(ends.cpu()), *([earlier.choices.linear_range.cpu()] if earlier else [])]).unbind(1)
        linear_range = torch.stack([lows.amin(0), highs.amax(0)]).nan_to_num(0, 0, 0).to(x.device)

        whole = NormalFit(ops, x, ranks, past).converged(normal, float(normal.ridge), _FINAL_STEPS if fit.has_enough_rows else 2)
        observed = describe_rows(whole, whole.given(ops, x).mean, ~x.isnan(), ranks)
        if earlier:
            observed = earlier.observed.joined(observed, 1 - earlier.normal.counts / whole.counts)
        near = slice(None if ranks.count == 1 and sample.table_rows <= _MOST_NEIGHBOURS else 0)
        zeros = torch.zeros_like(noise)
        fitted = (len(features) / normal.counts.clamp(min=1)).clamp(max=0.5)  # the share of a residual's variance
        choices = earlier.choices if earlier else Choices(zeros, zeros, zeros, zeros, zeros + 1, zeros, linear_range, zeros, (1 - fitted).rsqrt())
        neighbours = earlier.neighbours if earlier else Neighbours(shown[near], sample.tags[near], zeros.new_zeros(()))
        block = Block(features, normal, observed, networks, None, neighbours, replace(choices, linear_range=linear_range))

        stacking = Stacking(ops, block, trial, ranks, earlier is not None)
        network = stacking.network_weights(noise)
        weight = network[:, None]
        residuals = earlier.residuals if earlier and not relearn else collect_residuals(features.limit((linear + weight * shift * std).T).T, std * factor**weight, examples.target, features.support, ranks)
        block = replace(stacking.for_means(network, noise), residuals=residuals)
        draws = len(sample.latent_draws)
        coefficients = CoefficientDraws(normal, observed, random.spawn(draws))
        chances = (torch.from_numpy(random.random((len(trial.shown), 1))) + torch.arange(draws)).to(x) / draws
        chances = torch.from_numpy(random.random((len(trial.shown), draws))).to(x)
        block = replace(block, choices=stacking.for_draws(block, coefficients, chances))
        self.held_out_means = block.means(ops, trial.shown, trial.tags, trial.latent_mean)
        if len(block.neighbours.x) and not earlier:
            block = replace(block, neighbours=replace(block.neighbours, x=x))
        self.block = replace(block, normal=whole)

    def _error(self, normal: Normal) -> float:
        """The columns' mean RMSE on held-out cells, or NaN if there are none."""
        squares = (self._features.limit(normal.given(self._ops, self._trial.shown).mean) - self._trial.truth).square()
        total, count = self._ranks.sum(torch.stack([squares.nansum(0), (~squares.isnan()).sum(0)]))
        return float((total / count).sqrt().nanmean())

    def _examples(self, normal: Normal, x: Tensor, inputs: Tensor) -> Examples:
        """Each cell is hidden once, with a few others. A fill made with it in view would give it away."""
        features, columns = self._features, len(self._features.spans)
        order = self._random.permuted(np.broadcast_to(np.arange(columns) % _FOLDS, (len(x), columns)), axis=1)
        folds = torch.from_numpy(order).to(x.device)[:, features.owner]
        mean, std = x.new_zeros(2, len(features), len(x), inputs.shape[1])
        for fold in range(min(_FOLDS, columns)):
            hidden = folds == fold
            given = normal.given(self._ops, x.masked_fill(hidden, math.nan))
            row, feature = hidden.nonzero().unbind(1)
            cells = row[:, None], inputs[feature]
            mean[feature, row], std[feature, row] = given.mean[cells], given.variance[cells].sqrt()
        return Examples(x.T, mean, std, features.support.T)


def _mixed(new: Tensor, old: Tensor, rows: int) -> Tensor:
    """At most `rows` of both, in their present proportion."""
    share = min(1, rows / (len(new) + len(old)))
    return torch.cat([each[: math.ceil(share * len(each))] for each in (new, old)])
