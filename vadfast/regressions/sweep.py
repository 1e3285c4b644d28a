"""Draws a block's gaps one column after another, each given the observed cells and those drawn before it.

One pass is an exact draw from the model, so there is no chain to mix, even where several cells of one exact
relation are missing. A column comes after the causes of its gaps. Among equals, categories come first, since
a number is easier to draw given a class. Then come those that take most from the latent model.
"""

import math
from collections.abc import Callable, Container
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.interrupts import stop_if_asked
from ..kernels.ops import Ops
from ..kernels.randomness import truncated_normal
from .block import Block
from .cells import Cells, add_rows
from .features import Features
from .linear.coefficients import CoefficientDraws
from .mending import mend_classes, terms_of

MOST_SURPRISE = 50  # stds; a value that breaks an exact relation must not be blown up by its tiny std
_LEAST_CHANCE = 1e-4  # of a class, since it may be the only one that the rules allow
_GOLDEN = (5**0.5 - 1) / 2  # steps of it spread evenly over 0 to 1
_CANDIDATES = 8  # for a number that its rules do not allow

# From the places of some cells, their lows and highs, and a uniform each, to [candidates, cells] other values
# and their chances. Cells are counted row by row.
Others = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Restriction(Protocol):
    """What a model's rules do to a sweep."""

    @property
    def columns(self) -> Container[int]: ...

    def __call__(self, column: int, /, rows: Tensor, drawn: Tensor, others: Others) -> tuple[Tensor, Tensor]:
        """[rows, draws] the values `drawn`, or `others` where the rules forbid those, and which stay."""


class Sweep:
    """Several draws of the rows `values`, which are in the user's units.

    `is_done` [features] marks those of other blocks that have been drawn already.
    """

    def __init__(
        self,
        ops: Ops,
        block: Block,
        values: Tensor,
        is_done: Tensor,
        coefficients: CoefficientDraws,
        seeds: Tensor,  # int64 [draws] of the errors in the keys' effects
    ) -> None:
        self._ops, self._block, self._coefficients, self._seeds = ops, block, coefficients, seeds
        features, normal, x = block.features, block.normal, block.features.encode(values)
        turn = torch.where(block.is_own, block.turn, 2 * len(features)).masked_fill(is_done, -1)
        self._is_done, order = is_done, torch.arange(len(features), device=x.device)
        for key in (~block.is_drawn, features.owner, -block.weights.latent_draws, ~features.is_class, turn):
            order = order[key[order].argsort(stable=True)]
        back = order.argsort()
        self._back, self._inputs = back.tolist(), back[block.inputs]
        precision, x = normal.precision[order[:, None], order], (x - normal.mean).index_select(1, order)
        # From here on, the features of a row are in the sweep's order.
        mean, self._variance, factor = ops.condition(precision, x, "factor")
        assert factor is not None
        gaps = x.isnan()
        self._factor, self._rows = factor, gaps.T.nonzero()[:, 1].contiguous().split(gaps.sum(0).tolist())
        self._place = (gaps.flatten().cumsum(0) - 1).view(x.shape)  # of each gap's column of the factor
        mean += normal.mean[order]
        self._whitened = coefficients.whitened(mean.index_select(1, back))
        self._mean = mean[:, None].repeat(1, len(seeds), 1)  # [rows, draws, features]

    def run(self, cells: Tensor, chances: Tensor, restrict: Restriction | None, places: Tensor) -> None:
        """Completes `cells` [draws, rows, columns], whose gaps hold any draws of the latent model.

        `chances` is uniform, and has one more column, which decides between the two for the whole row.
        `restrict` knows the rows by their `places`.
        """
        block, features, back = self._block, self._block.features, self._back
        columns, is_own, is_done = features.column.tolist(), block.is_own.tolist(), self._is_done.tolist()
        levels = block.keys.levels_of(cells).transpose(0, 1)  # [rows, draws, keys]
        mixing = chances[:, :, -1].T.clone()
        for span in sorted(features.spans, key=lambda span: back[span.start]):
            stop_if_asked()
            rows, column = self._rows[back[span.start]], columns[span.start]
            if not len(rows) or not (is_own[span.start] or is_done[span.start]):
                continue
            in_order = sorted(range(span.start, span.stop), key=back.__getitem__)
            drawn = cells[:, rows, column].T
            if is_own[span.start]:
                draw = self._class if features.is_class[span.start] else self._number
                chance = chances[:, rows, column].T
                drawn, is_latent, others = draw(in_order, rows, levels[rows], chance, drawn, mixing[rows])
                if restrict and column in restrict.columns:
                    drawn, is_kept = restrict(column, places[rows], drawn, others)
                    is_latent &= is_kept
                # The latent model's later cells know nothing of one that it did not draw.
                mixing[rows] = mixing[rows].where(is_latent, 1)
                cells[:, rows, column] = drawn.T
            for feature in in_order:
                self._observe(feature, rows, features.encode_one(drawn, feature))

    def _number(
        self, span: list[int], rows: Tensor, levels: Tensor, chance: Tensor, latent: Tensor, mixing: Tensor
    ) -> tuple[Tensor, Tensor, Others]:
        block, features, feature = self._block, self._block.features, span[0]
        cells = self._cells(feature, rows, levels)
        mean, std, share, mending = self._predict(feature, rows, cells)
        drawn = mean + std * block.donors.draw(self._ops, cells, chance.flatten().double()).view_as(chance)
        latent = features.encode_one(latent, feature) + mending
        # A draw that misses by more than any training cell did comes from a stray entry of the bank.
        is_latent = (mixing < share) & ((latent - mean).abs() <= block.donors.reach[feature] * std)
        drawn = latent.where(is_latent, drawn)
        linear_std = cells.std.view_as(drawn) * features.slope(drawn, feature)
        decoded = features.decode(drawn, feature).contiguous()

        def others(at: Tensor, low: Tensor, high: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
            """Further donors' values, or where none of those will do, the normal's between the bounds."""
            steps, centre, unit = (
                torch.arange(_CANDIDATES).to(offset)[:, None],
                mean.flatten()[at],
                std.flatten()[at],
            )
            chances = ((offset + steps * _GOLDEN) % 1).flatten()
            residuals = block.donors.draw(self._ops, cells.take(at.repeat(_CANDIDATES)), chances)
            given = features.decode(centre + unit * residuals.view(_CANDIDATES, -1), feature)
            normal = truncated(features, feature, centre, unit, low, high, (steps + offset) / _CANDIDATES)
            values = block.rounding(feature, torch.cat([given, normal]), linear_std.flatten()[at])
            return values, torch.cat([torch.ones_like(given), torch.full_like(normal, _LEAST_CHANCE)])

        return block.rounding(feature, decoded, linear_std), is_latent, others

    def _class(
        self, span: list[int], rows: Tensor, levels: Tensor, chance: Tensor, latent: Tensor, mixing: Tensor
    ) -> tuple[Tensor, Tensor, Others]:
        features = self._block.features
        each = (self._predict(feature, rows, self._cells(feature, rows, levels)) for feature in span)
        mean, _, share, mending = (torch.stack(part, dim=2) for part in zip(*each, strict=True))
        (low, high), classes = features.support[:, span], features.classes_of(span)
        chances = ((mean - low) / (high - low)).clamp_(0, 1)  # [rows, draws, classes less one]
        chances /= chances.sum(2, keepdim=True).clamp_(min=1)
        chances = torch.cat([chances, 1 - chances.sum(2, keepdim=True)], dim=2)
        regression = chances  # a latent draw is one class, and knows of no second choice
        if (is_latent := mixing < share.mean(2)).any():
            mended = mend_classes(latent[:, :, None] == classes, chances, mending / (high - low))
            chances = mended.where(is_latent[:, :, None], chances)
        drawn = classes[(chances.cumsum(2)[:, :, :-1] < chance[:, :, None]).sum(2)]

        def others(at: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
            return classes[:, None].expand(-1, len(at)), regression.flatten(0, 1)[at].T.clamp(
                min=_LEAST_CHANCE
            )

        return drawn, is_latent & (drawn == latent), others

    def _predict(self, feature: int, rows: Tensor, cells: Cells) -> tuple[Tensor, ...]:
        """Each is [rows, draws]: `Predicted` under each draw's parameters, and a latent draw's shift."""
        block, shape = self._block, (len(rows), self._mean.shape[1])
        mean, std, share = (each.view(shape) for each in block.predict(self._ops, cells, drawing=True))
        std, levels = std * block.donors.spread[feature], cells.levels.unflatten(0, shape)
        error = cells.std.view(shape) * block.keys.errors(levels, feature, self._seeds)
        error += std * self._coefficients.shifts(feature, self._whitened.index_select(0, rows))
        own, latent = (terms_of(cells, mean.flatten()) @ block.slopes[feature]).T.unflatten(1, shape)
        mean = mean + cells.std.view(shape) * own
        return mean + error, std * self._coefficients.factors[feature], share, latent + error

    def _cells(self, feature: int, rows: Tensor, levels: Tensor) -> Cells:
        """One for each row and draw."""
        (_, draws, size), inputs = self._mean.shape, self._inputs[feature]
        starts = (rows[:, None] * draws + torch.arange(draws, device=rows.device)).flatten() * size
        means = self._mean.take(starts[:, None] + inputs).float()
        stds = self._variance.take(rows[:, None] * size + inputs).clamp_(min=0).sqrt_().float()
        row, place = rows.repeat_interleave(draws), self._back[feature]
        mean, std = self._mean.take(starts + place), self._variance[row, place].clamp_(min=1e-24).sqrt_()
        own = torch.full_like(row, feature)
        return Cells(own, row, mean, std, means, stds.repeat_interleave(draws, 0), levels.flatten(0, 1))

    def _observe(self, feature: int, rows: Tensor, value: Tensor) -> None:
        """Conditions the rows' later gaps on this feature's `value` [rows, draws]."""
        place = self._back[feature]
        gains = self._factor.index_select(0, self._place[rows, place])  # [rows, features]
        surprise = (value - self._mean[rows, :, place]) / gains[:, place, None]
        surprise.clamp_(-MOST_SURPRISE, MOST_SURPRISE)
        add_rows(self._mean, rows, gains[:, None] * surprise[:, :, None])
        add_rows(self._variance, rows, gains.square_().neg_())
        self._mean[rows, :, place], self._variance[rows, place] = value, 0


def truncated(
    features: Features, feature: int, mean: Tensor, std: Tensor, low: Tensor, high: Tensor, shares: Tensor
) -> Tensor:
    """Quantiles of a number's normal distribution between `low` and `high`, all in the user's units."""
    ends = (features.standardised(torch.stack([low, high]), feature) - mean) / std
    # A point mass stands for all of the normal that lies beyond it.
    limits, masses = features.limits[:, feature], features.bend.new_tensor([[-math.inf], [math.inf]])
    ends = masses.where(torch.stack([low <= limits[0], high >= limits[1]]), ends)
    values = features.decode(mean + std * truncated_normal(ends[0], ends[1], shares), feature)
    return values.clamp(low, high).contiguous()
