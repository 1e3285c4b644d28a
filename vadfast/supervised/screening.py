"""Score tests for the columns whose gaps say something about the label that a predictor has missed.

If the gaps are uninformative, the label's residual r has mean 0 whatever is missing. So has S = Σ a r, for
any a that is made of the observed cells and the mask. Here a is a centred indicator, alone or times a second
input. The variance of S is taken as Σ a² (r² + 2 v) / 3, where v is the variance that the predictor expects
of r. With a rare class, r² alone is too small where no row has it, and v alone where one row does.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .features import Inputs
from .objectives import Task

# The level bounds the chance of a needless second training. It is 100 over the rows, between these limits,
# since a network half learns a small table's rows by heart, which hides the gaps' effect from the tests. A
# limit of 0.5 cost 0.03 of log-loss on 120 rows whose gaps meant nothing.
_LEVEL_ROWS, _LEAST_LEVEL, _MOST_LEVEL = 100, 0.05, 0.25
_MAIN_SHARE = 0.8  # of that level; the interactions have the rest
_COUNT_SHARE = 0.1  # a stricter level for the number of gaps, which flags every column
_FALSE_DISCOVERY_RATE = 0.2  # a needless flag costs little once there is a second training
_MOST_PRODUCTS = 1 << 33  # rows x indicators x partners x residuals, which bounds the time
_MOST_CELLS = 1 << 24  # rows or indicators, x partners, which bounds the memory
_LEAST_ROWS = 200  # fewer could not show an interaction


class _Terms(NamedTuple):
    """Each is [residuals, rows, 1], and includes the rows' weights."""

    score: Tensor  # r
    spread: Tensor  # (r² + 2 v) / 3
    slack: Tensor  # the slope of r on a that is put down to the predictor's own error


def informative(task: Task, rows: Tensor, residual: Tensor, variance: Tensor) -> tuple[Tensor, float]:
    """bool [columns], and the evidence: the log of the factor by which the least p-value passed the level.

    The `rows` are labelled and shuffled, and the other two are [rows, residuals].
    """
    missing, weights = task.missing[rows], task.weights[rows, None]
    varies = missing.any(0) & ~missing.all(0)
    centred = missing[:, varies].float()  # [rows, indicators]
    centred -= (weights * centred).sum(0) / weights.sum()
    spread = weights.square() * (residual.square() + 2 * variance) / 3
    slack = weights * variance.sqrt() * variance.new_tensor(task.outcome.tolerance)
    terms = _Terms(*(each.T[..., None] for each in (weights * residual, spread, slack)))
    ones, level = torch.ones_like(weights), min(max(_LEVEL_ROWS / len(rows), _LEAST_LEVEL), _MOST_LEVEL)

    alone = _p_values(centred, ones, terms)[:, 0]
    paired = _interactions(task, rows, centred, varies.nonzero()[:, 0], terms)
    p = (alone / _MAIN_SHARE).minimum(paired / (1 - _MAIN_SHARE))  # weighted Bonferroni
    found, least = torch.zeros_like(varies), float(p.min()) * len(p)
    if least < level:
        found[varies] = _discoveries(p, max(level, _FALSE_DISCOVERY_RATE))
    # Many gaps may each say too little to be found, and yet their number says much.
    count = centred[:, ~found[varies]].sum(1, keepdim=True)
    count /= 2 * count.std().clamp(min=0.5)  # no more spread than an indicator has
    if (together := float(_p_values(count, ones, terms)) / _COUNT_SHARE) < level:
        found, least = varies, min(least, together)
    return found, math.log(level / least) if least else math.inf


def _interactions(task: Task, rows: Tensor, centred: Tensor, columns: Tensor, terms: _Terms) -> Tensor:
    """[indicators] p-values, for the best partner among the inputs, the numbers' sizes and the other gaps."""
    features = task.network.features
    owners = torch.cat([_owners(features, columns), columns])  # [partners] their columns
    affordable = min(_MOST_PRODUCTS // (len(columns) * len(terms.score)), _MOST_CELLS) // len(owners)
    if affordable < max(min(len(rows), _LEAST_ROWS), len(columns)):
        return centred.new_ones(len(columns), dtype=torch.float64)
    inputs, centred = features(task.x[rows[:affordable]]), centred[:affordable]
    partners = torch.cat([inputs, inputs[:, : features.transform.columns].abs(), centred], dim=1)
    p = _p_values(centred, partners - partners.mean(0), _Terms(*(each[:, :affordable] for each in terms)))
    # A column's own value is 0 in its gaps, so that product would only test the fit of the value.
    return p.masked_fill(columns[:, None] == owners, 1).amin(1) * len(owners)


def _owners(features: Inputs, like: Tensor) -> Tensor:
    """The column of each input, and then that of each number again."""
    numeric = range(features.transform.columns)
    levels = [len(numeric) + place for place, count in enumerate(features.classes) for _ in range(count)]
    return like.new_tensor([*numeric, *levels, *numeric])


def _p_values(centred: Tensor, partners: Tensor, terms: _Terms) -> Tensor:
    """float64 [indicators, partners], two-sided, for the largest of the residuals' statistics."""
    largest, squares = centred.new_zeros(centred.shape[1], partners.shape[1]), partners.square()
    for score, spread, slack in zip(*terms, strict=True):
        variance, allowed = ((centred.square() * each).T @ squares for each in (spread, slack))
        excess = ((centred * score).T @ partners).abs() - allowed
        largest = largest.maximum(excess / variance.clamp(min=1e-12).sqrt())
    return torch.special.erfc(largest.double() / math.sqrt(2)) * len(terms.score)


def _discoveries(p: Tensor, rate: float) -> Tensor:
    """bool like `p`, by Benjamini and Hochberg's step-up rule."""
    ordered = p.sort().values
    limits = torch.arange(1, len(p) + 1, dtype=p.dtype, device=p.device) * rate / len(p)
    return p <= ordered[ordered <= limits].max()
