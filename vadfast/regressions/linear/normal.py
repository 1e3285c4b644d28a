"""The linear part: one multivariate normal over the features, which holds every column's linear regression.

It is fitted by EM with monotone data augmentation (Liu, 1995). Features are sorted from the most observed to
the least, and a row is completed only as far as its last observed one. So a column that is seen in few rows
is regressed on just those, in one step, where plain EM would take thousands.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...data.ranks import Ranks
from ...kernels.ops import Ops
from ...kernels.threads import even_parts, in_parallel
from ...kernels.torch_ops.conditional import Conditional, Extra
from .timestamps import Prior

# A ridge is a number of made-up rows in which the features are independent. Shrinking a slope would bias
# analyses of the draws, so the usual one only keeps an exact relation invertible.
LEAST_RIDGE = 0.01
_LEAST_RIDGE_PER_ROW = 1e-7
_ROWS_PER_FEATURE = 3  # with fewer, held-out cells choose the ridge
_SAME_ERROR = 1.002  # on a tie, the lesser ridge wins: it may matter to columns with no held-out cells
_RIDGE_PER_ERROR, _LEAST_GAIN = 0.3, 0.01  # the second is the share of the error that a step must save
_MOST_STEPS, _TOLERANCE = 40, 0.05  # the latter in standard errors of a correlation
_LEAST_TIGHTENING = 0.02  # of a typical feature's variance given the others
_RARE_RIDGE, _MEDIAN_ROWS = 0.25, 1024  # the first lowers the error on caravan by 1 to 23%, by the mask
_DETERMINED = 0.05  # of a feature's variance is left, given all the others
_GROUP_SHARE = 0.85  # features share a regression while they have this much of its first one's rows
_SLOW_GROUP_SHARE, _MANY_GAPS = 0.1, 32


@dataclass(frozen=True, eq=False)
class Normal:
    mean: Tensor  # [features]
    covariance: Tensor
    counts: Tensor  # [features] the rows in which each was observed
    rows: Tensor  # [] of the sample
    ridge: Tensor  # []

    @cached_property
    def precision(self) -> Tensor:
        return precision_of(self.covariance)

    @cached_property
    def are_determined(self) -> Tensor:
        """bool [features] that the others leave little doubt about."""
        return 1 / self.precision.diagonal() < _DETERMINED * self.covariance.diagonal()

    @property
    def optimism(self) -> Tensor:
        """[features] about how much smaller fitted residuals are than new ones."""
        return (1 - (len(self.mean) / self.counts.clamp(min=1)).clamp(max=0.5)).rsqrt()

    def weighted(self, weight: float) -> "Normal":
        return replace(self, counts=weight * self.counts, rows=weight * self.rows)

    def given(self, ops: Ops, x: Tensor, extra: Extra = None) -> Conditional:
        result = ops.condition(self.precision, x - self.mean, extra)
        result.mean.add_(self.mean)
        return result

    def shrunk(self, ridge: Tensor) -> "Normal":
        """As if each feature had been seen in `ridge` more rows, in which all were independent."""
        kept = self.counts / (self.counts + ridge)
        covariance = self.covariance * kept.sqrt().outer(kept.sqrt())
        covariance.diagonal().copy_(self.covariance.diagonal())
        return replace(self, covariance=covariance, ridge=self.ridge + ridge)

    def moments(self) -> Tensor:
        """[1 + features, 1 + features] the mean of (1, x)(1, x)'."""
        first = functional.pad(self.mean, (1, 0), value=1)
        return functional.pad(self.covariance, (1, 0, 1, 0)) + first.outer(first)


class Expected(NamedTuple):
    """Rows as a normal completes them."""

    mean: Tensor  # [rows, features]
    variance: Tensor
    grams: list[Tensor]  # for each group of rows, the expected sum of (1, x)(1, x)'
    covariance: Tensor  # of the gaps, summed over the rows that have an observed cell


class NormalFit:
    """EM on the rows `x` [rows, features], and on those behind an `earlier` normal.

    Attributes:
        is_slow: Whether the table is short, and its rows have so many gaps that few passes over them can be
            afforded. The work on a row grows with the cube of its gaps.
    """

    def __init__(
        self, ops: Ops, x: Tensor, ranks: Ranks, earlier: Normal | None = None, prior: Prior | None = None
    ) -> None:
        self._ops, self._ranks, self._earlier = ops, ranks, earlier
        seen, features = ~x.isnan(), x.shape[1]
        self._prior = prior or Prior(x.new_zeros(features), torch.eye(features).to(x))
        past = earlier.counts if earlier else x.new_zeros(features)
        self.counts, self.rows = ranks.sum(seen.sum(0)) + past, ranks.total(len(x))
        self._all_rows = x.new_tensor(self.rows) + (earlier.rows if earlier else 0)
        self._order = self.counts.argsort(descending=True, stable=True)
        self._past = past[self._order].tolist()
        self._rarity = functional.pad(0 * past if earlier else _rarity(x, ranks)[self._order], (1, 0))
        places = torch.arange(1, features + 1, dtype=torch.int16, device=x.device)
        length = (seen[:, self._order] * places).amax(1).long()  # [rows] up to the last observed feature
        reaching = ranks.sum(length.bincount(minlength=features + 1)).flip(0).cumsum(0).flip(0)[1:]
        gaps = features - float(self.counts.sum()) / self.rows  # in a row
        self.is_slow = not (earlier or self.has_enough_rows) and gaps >= _MANY_GAPS
        share = _SLOW_GROUP_SHARE if self.is_slow else _GROUP_SHARE
        support, starts = (reaching + past[self._order]).tolist(), [0]
        for feature, rows in enumerate(support):
            if rows < share * support[starts[-1]]:
                starts.append(feature)
        self._groups = [slice(*ends) for ends in zip(starts, [*starts[1:], features], strict=True)]
        self._shape, self._is_independent = x.shape, prior is None
        groups = (((each.start < length) & (length <= each.stop)).nonzero()[:, 0] for each in self._groups)
        self._parts = [
            [(rows[part], x[rows[part]]) for part in even_parts(len(rows), features, x.device)]
            for rows in groups
        ]

    @property
    def has_enough_rows(self) -> bool:
        """To learn a typical pair of features from, without shrinking."""
        return bool(self.counts.median() ** 2 / self._all_rows >= _ROWS_PER_FEATURE * len(self.counts))

    def start(self) -> Normal:
        return Normal(*self._prior, self.counts, self._all_rows, 0 * self._all_rows)

    def converged(self, normal: Normal, ridge: float, most_steps: int = _MOST_STEPS) -> Normal:
        for _ in range(most_steps):
            last, normal = normal, self.maximised(self.expected(normal), ridge)
            change = (normal.covariance - last.covariance).square().mean().sqrt()
            # A relation that is all but exact goes on tightening long after the covariance has settled.
            tightening = (normal.precision.diagonal() / last.precision.diagonal()).log().median()
            left = (change * math.sqrt(self.rows) / _TOLERANCE).maximum(tightening / _LEAST_TIGHTENING)
            if self._ranks.of_lead(left) < 1:
                break
        return normal

    def tuned(self, error: Callable[[Tensor], float]) -> Normal:
        """Lowers the ridge until the held-out `error` of the completed rows rises."""
        ridge = len(self.counts) / 2
        best = self.converged(self.start(), ridge, 5)
        least = error((found := self.expected(best)).mean)
        while (ridge := ridge / 4) > LEAST_RIDGE:
            tried = self.converged(self.maximised(found, ridge), ridge, 2)
            if not (own := error((found := self.expected(tried)).mean)) < _SAME_ERROR * least:
                break
            best, least = tried, min(least, own)
        return best

    def quickly_tuned(self, error: Callable[[Tensor], float]) -> tuple[Normal, Expected]:
        """Takes steps while the held-out `error` falls, with a ridge in proportion to its square.

        Also returns the rows as the result completes them.
        """
        size = len(self.counts)
        best = self.maximised(self.expected(self.start(), self._is_independent), ridge := size / 2)
        least = error((found := self.expected(best)).mean)
        for _ in range(_MOST_STEPS):
            ridge = max(min(ridge, _RIDGE_PER_ERROR * size * least**2), LEAST_RIDGE)
            tried = self.maximised(found, ridge)
            if not (own := error((completed := self.expected(tried)).mean)) < least:
                break
            best, found, gain, least = tried, completed, 1 - own / least, own
            if gain < _LEAST_GAIN:
                break
        return best, found

    def expected(self, normal: Normal, independent: bool = False) -> Expected:
        """The E-step, in parts that stay in cache. An `independent` standard normal needs no solving."""
        completed, size = normal.mean.expand(self._shape).clone(), 1 + len(normal.mean)
        variances = normal.covariance.diagonal().expand(self._shape).clone()

        def of_part(part: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            rows, x = part
            covariance: Tensor | None
            if independent:
                mean, variance = x.nan_to_num(), x.isnan().to(x)
                covariance = variance.sum(0).diag()
            else:
                mean, variance, covariance = normal.given(self._ops, x, "covariance")
            assert covariance is not None
            completed[rows], variances[rows], whole = mean, variance, functional.pad(mean, (1, 0), value=1)
            return torch.addmm(functional.pad(covariance, (1, 0, 1, 0)), whole.T, whole), covariance

        grams, total = [], completed.new_zeros(size - 1, size - 1)
        for parts in self._parts:
            found = in_parallel(of_part, parts)
            grams.append(sum((gram for gram, _ in found), start=total.new_zeros(size, size)))
            total = sum((covariance for _, covariance in found), start=total)
        return Expected(completed, variances, grams, total)

    def maximised(self, expected: Expected, ridge: float) -> Normal:
        """The M-step."""
        order, ridge = functional.pad(self._order + 1, (1, 0)), max(ridge, _LEAST_RIDGE_PER_ROW * self.rows)
        past = self._earlier.moments()[order][:, order] if self._earlier else 0  # with the intercept first
        gram, grams = expected.mean.new_zeros(len(order), len(order)), []
        for own in reversed(expected.grams):
            gram = gram + self._ranks.sum(own)[order][:, order]
            grams.append(gram)

        moments = torch.ones_like(gram)
        made_up = functional.pad(self._prior.covariance, (1, 0, 1, 0))[order][:, order]
        for group, gram in zip(self._groups, reversed(grams), strict=True):
            known, new = slice(1 + group.start), slice(1 + group.start, 1 + group.stop)
            gram = gram + self._past[group.stop - 1] * past + self._rarity.diag()
            slopes, noise = _regression(gram, made_up, known, new, ridge)
            moments[known, new] = moments[known, known] @ slopes
            moments[new, known] = moments[known, new].T
            moments[new, new] = slopes.T @ moments[known, new] + noise
        back = order.argsort()
        moments = self._ranks.of_lead((moments + moments.T)[back][:, back] / 2)
        mean = moments[0, 1:].clone()
        all_ridge = mean.new_tensor(ridge) + (self._earlier.ridge if self._earlier else 0)
        covariance = moments[1:, 1:] - mean.outer(mean)
        covariance.diagonal().add_(self._prior.jitter)
        return Normal(mean, covariance, self.counts, self._all_rows, all_ridge)


def precision_of(covariance: Tensor) -> Tensor:
    """As `Ops.condition` takes it."""
    return torch.cholesky_inverse(torch.linalg.cholesky(covariance)).contiguous()


def _rarity(x: Tensor, ranks: Ranks) -> Tensor:
    """[features] an added ridge: a share 1 / k of one more unusual cell, where only k differ from the rest.

    Such cells lie dozens of stds out, so a slope that rests on two of them can throw a fill as far.
    """
    usual = ranks.sum((x == x[:_MEDIAN_ROWS].nanmedian(0).values).sum(0))
    unusual = (ranks.sum((~x.isnan()).sum(0)) - usual).clamp(min=1).double()
    return _RARE_RIDGE * (usual - 1).clamp(min=0) / unusual.square()


def _regression(
    gram: Tensor, made_up: Tensor, known: slice, new: slice, ridge: float
) -> tuple[Tensor, Tensor]:
    """The slopes [known, new] with their intercept, and the residuals' covariance."""
    rows, inputs = float(gram[0, 0]), known.stop - 1
    penalty = max(ridge, _likeliest_ridge(gram, known, new)) if 1 < rows < 2 * inputs else ridge
    # A feature that is tied to a known one takes all the made-up rows, or its variance could be negative.
    unused = (penalty - ridge) * made_up[new, new] * (not made_up[known, new].any())
    gram = gram + penalty * made_up
    gram[0, 0] += 1e-12
    slopes = torch.linalg.solve(gram[known, known], gram[known, new])
    squares = gram[new, new] - gram[new, known] @ slopes - unused
    return slopes, squares / (rows + ridge)


def _likeliest_ridge(gram: Tensor, known: slice, new: slice) -> float:
    """By the marginal likelihood, for columns seen in too few rows to hold any out."""
    rows, inputs = gram[0, 0], slice(1, known.stop)
    centred = gram - gram[0].outer(gram[0]) / rows
    sizes, axes = torch.linalg.eigh(centred[inputs, inputs])
    ridges = torch.logspace(-2, 4, 25, dtype=gram.dtype, device=gram.device)[:, None]
    explained = (1 / (sizes + ridges)) @ (axes.T @ centred[inputs, new]).square()  # [ridges, new]
    left = (centred[new, new].diagonal() - explained).clamp(min=1e-9)
    loss = (rows - 1) * left.log().mean(1) + (sizes / ridges).log1p().sum(1)
    return float(ridges[loss.argmin()])
