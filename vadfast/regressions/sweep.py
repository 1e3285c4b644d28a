"""Draws a block's gaps one column after another, each given the observed cells and those drawn before it.

One pass is an exact draw from the model, so there is no chain to mix, even where several cells of one exact
relation are missing. The columns that the latent model draws come first. Categories and two-valued columns
are next, since a number is easier to draw given a class than the other way round.
"""

import torch
from torch import Tensor

from ..kernels.interrupts import stop_if_asked
from ..kernels.ops import Ops
from .block import Block, rows_by_feature
from .linear.coefficients import CoefficientDraws

_MOST_SURPRISE = 50  # stds; a value that breaks an exact relation must not be blown up by its tiny std


class Sweep:
    """Several draws of the rows `x` [rows, features]."""

    def __init__(self, ops: Ops, block: Block, x: Tensor, coefficients: CoefficientDraws) -> None:
        self._ops, self._block, self._coefficients, normal = ops, block, coefficients, block.normal
        self._latent, gaps = block.choices.latent_draws > 0, x.isnan()
        turn = 3 * ~self._latent + (block.features.level < 0) * (1 + (block.residuals.feature_ties < 2))
        order = turn.argsort(stable=True)
        back, precision = order.argsort(), normal.precision[order[:, None], order]
        mean, variance, factor = ops.condition(precision, (x - normal.mean).index_select(1, order), "factor")
        assert factor is not None
        self._order, self._back, self._factor, self._rows = order, back, factor, rows_by_feature(gaps)
        # Where each gap's column of the factor is.
        self._place = (gaps[:, order].flatten().cumsum(0) - 1).view(x.shape)[:, back]
        completed = mean.index_select(1, back) + normal.mean
        self._std = variance.index_select(1, back).sqrt_()
        self._whitened = coefficients.whitened(completed)
        self._mean = completed[:, :, None].repeat(1, 1, coefficients.factors.shape[1])

    def run(self, cells: Tensor, chances: Tensor) -> None:
        """Fills `cells` [draws, rows, columns], in the user's units, where the latent model has not.

        `chances` is uniform, and has the same shape.
        """
        features, latent, back = self._block.features, self._latent.tolist(), self._back.tolist()
        columns, bases = features.column.tolist(), features.base.tolist()
        for span in sorted(features.spans, key=lambda span: back[span.start]):
            stop_if_asked()
            rows, column, base = self._rows[span.start], columns[span.start], bases[span.start]
            if not len(rows):
                continue
            if not latent[span.start]:
                draw = self._number if base < 0 else self._category
                cells[:, rows, column] = draw(span, rows, chances[:, rows, column].T).T
            drawn = cells[:, rows, column].T  # [rows, draws]
            for feature in range(span.start, span.stop):
                value = drawn if base < 0 else (drawn == features.level[feature]).double()
                value = value.clamp(*features.clip[:, feature]) - features.centre[feature]
                self._observe(feature, rows, value / features.scale[feature])

    def _number(self, span: slice, rows: Tensor, chance: Tensor) -> Tensor:
        features, feature = self._block.features, span.start
        mean, std = self._predict(feature, rows)
        linear_std, support = self._std[rows, feature, None], features.support[:, feature]
        drawn = self._block.residuals.draw(feature, mean, std, linear_std, chance, support)
        return features.decode(drawn, feature)

    def _category(self, span: slice, rows: Tensor, chance: Tensor) -> Tensor:
        features = self._block.features
        means = torch.stack([self._predict(feature, rows)[0] for feature in range(span.start, span.stop)], 2)
        shares = features.decode(means, span)
        running = (shares / shares.sum(2, keepdim=True).clamp_(min=1)).cumsum(2)
        classes = torch.cat([features.level[span], features.base[span][:1]])
        return classes[(running < chance[:, :, None]).sum(2)].double()

    def _predict(self, feature: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each draw's mean and std, [rows, draws]."""
        block, choices = self._block, self._block.choices
        mean, linear_std = self._mean[rows, feature], self._std[rows, feature, None].clamp(min=1e-12)
        std = linear_std * choices.widening[feature]
        if block.networked[feature]:
            shift, factor = block.networks(self._ops, feature, self._mean, self._std, rows)
            own = slice(feature, feature + 1)
            weight = choices.network_in_draws(linear_std, own)
            in_range = block.in_range(mean, linear_std, own)
            mean = mean + in_range * weight * shift * linear_std
            std = std * factor ** (weight * in_range.masked_fill(factor > 1, 1))  # wider is always safe
        mean = mean + std * self._coefficients.shifts(feature, self._whitened[rows])
        return mean, std * self._coefficients.factors[feature]

    def _observe(self, feature: int, rows: Tensor, value: Tensor) -> None:
        """Conditions the rows' later gaps on this feature's `value` [rows, draws]."""
        factor = self._factor[self._place[rows, feature]]  # [rows, features], in the sweep's order
        surprise = (value - self._mean[rows, feature]) / factor[:, self._back[feature], None]
        row, later = factor.nonzero().unbind(1)
        gain, cells = factor[row, later], (rows[row], self._order[later])
        self._mean[cells] += gain[:, None] * surprise.clamp_(-_MOST_SURPRISE, _MOST_SURPRISE)[row]
        self._std[cells] = (self._std[cells].square() - gain.square()).clamp_(min=0).sqrt_()
        self._mean[rows, feature] = value
