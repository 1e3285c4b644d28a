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
from ...data.schema import LEAST_ROWS
from ...kernels.ops import Ops
from ...kernels.threads import even_parts, in_parallel
from ...kernels.torch_ops.conditional import Conditional, Extra
from ..selection import forward_selection
from .sparse_rows import condition_on_few
from .timestamps import Prior

# A ridge is a number of made-up rows in which the features are independent. Shrinking a slope would bias
# analyses of the draws, so the usual one only keeps an exact relation invertible.
LEAST_RIDGE = 0.01
_LEAST_RIDGE_PER_ROW = 1e-7
_ROWS_PER_FEATURE = 3  # with fewer, held-out cells choose the ridge
_RIDGE_PER_ERROR, _LEAST_GAIN = 0.3, 0.01  # the second is the share of the error that a step must save
MOST_STEPS, _TOLERANCE = 40, 0.05  # the latter in standard errors of a correlation
_WORK = 4e10  # rows times the cube of their gaps, over all the steps
_START_NOISE = 0.01
_LEAST_TIGHTENING = 0.02  # of a typical feature's variance given the others
_RARE_RIDGE, _MEDIAN_ROWS = 0.25, 1024  # the first lowers the error on caravan by 1 to 23%, by the mask
_DETERMINED = 0.05  # of a feature's variance is left, given all the others
_GROUP_SHARE = 0.85  # features share a regression while they have this much of its first one's rows
_STRONG_SLOPES, _LEAST_LEFT = 4, 0.05  # for each feature, and the share of its variance that they must leave
WIDE, SPARSE = 96, 0.75  # the features, and the share of gaps, from which `condition_on_few` is the faster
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

    @property
    def slope_variance(self) -> Tensor:
        """[features] what the error of the slopes adds to a prediction's, over the residuals' variance."""
        return len(self.mean) / (self.counts + self.ridge).clamp(min=1)

    @property
    def are_independent(self) -> Tensor:
        return (self.covariance != 0).sum(1) == 1

    def with_independent(self, features: Tensor) -> "Normal":
        """The `features` [features] keep only their own variances."""
        kept = (~features).outer(~features) | torch.eye(len(features)).to(features)
        return replace(self, covariance=self.covariance * kept)

    def weighted(self, weight: float) -> "Normal":
        return replace(self, counts=weight * self.counts, rows=weight * self.rows)

    def given(self, ops: Ops, x: Tensor, extra: Extra = None) -> Conditional:
        x, size = x - self.mean, len(self.mean)
        is_sparse = x.isnan().sum(1) > SPARSE * size if size >= WIDE and extra != "factor" else None
        if is_sparse is None or not is_sparse.any():
            result = ops.condition(self.precision, x, extra)
        else:
            result = ops.condition(self.precision, x.masked_fill(is_sparse[:, None], 0), extra)
            few = condition_on_few(ops, self.covariance.contiguous(), x[is_sparse], extra is not None)
            result.mean[is_sparse], result.variance[is_sparse] = few.mean, few.variance
            if result.extra is not None and few.extra is not None:
                result.extra.add_(few.extra)
        result.mean.add_(self.mean)
        return result

    def moments(self) -> Tensor:
        """[1 + features, 1 + features] the mean of (1, x)(1, x)'."""
        first = functional.pad(self.mean, (1, 0), value=1)
        return functional.pad(self.covariance, (1, 0, 1, 0)) + first.outer(first)


class Expected(NamedTuple):
    """Rows as a normal completes them."""

    mean: Tensor  # [rows, features]
    grams: list[Tensor]  # for each group of rows, the expected sum of (1, x)(1, x)'


class NormalFit:
    """EM on the rows `x` [rows, features], and on those behind an `earlier` normal.

    Attributes:
        is_slow: Whether the table is short, and its rows have so many gaps that few passes over them can be
            afforded. The work on a row grows with the cube of its gaps.
        affordable_steps: How many passes there is time for.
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
        self.affordable_steps = int(min(_WORK / max(self.rows * gaps**3, 1), MOST_STEPS))
        share = _SLOW_GROUP_SHARE if self.is_slow else _GROUP_SHARE
        support, starts = (reaching + past[self._order]).tolist(), [0]
        for feature, rows in enumerate(support):
            if rows < share * support[starts[-1]]:
                starts.append(feature)
        self._groups = [slice(*ends) for ends in zip(starts, [*starts[1:], features], strict=True)]
        self._shape = x.shape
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

    def start_like(self, drawn: Tensor) -> Normal:
        """The normal of the whole rows that another model has `drawn`."""
        drawn = drawn.nan_to_num()
        covariance = drawn.T.cov().view_as(self._prior.covariance) + _START_NOISE * self._prior.covariance
        mean, covariance = map(self._ranks.of_lead, (drawn.mean(0), covariance))
        return replace(self.start(), mean=mean, covariance=covariance)

    def converged(
        self,
        normal: Normal,
        ridge: float,
        most_steps: int = MOST_STEPS,
        error: Callable[[Tensor], float] | None = None,
    ) -> Normal:
        """With the held-out `error` of the fills, steps beyond the affordable ones must lower it."""
        least = math.inf
        for step in range(1, 1 + most_steps):
            last, normal = normal, self.maximised(found := self.expected(normal), ridge)
            if error:
                before, least = least, error(found.mean)
                if step >= self.affordable_steps and not least < (1 - _LEAST_GAIN) * before:
                    break
            change = (normal.covariance - last.covariance).square().mean().sqrt()
            # A relation that is all but exact goes on tightening long after the covariance has settled.
            tightening = (normal.precision.diagonal() / last.precision.diagonal()).log().median()
            left = (change * math.sqrt(self.rows) / _TOLERANCE).maximum(tightening / _LEAST_TIGHTENING)
            if self._ranks.of_lead(left) < 1:
                break
        return normal

    def tuned(self, start: Normal, error: Callable[[Tensor], float]) -> Normal:
        """Takes steps while the held-out `error` of the fills falls. The ridge follows its square."""
        size = len(self.counts)
        best = self.maximised(self.expected(start), ridge := size / 2)
        least = error((found := self.expected(best)).mean)
        for _ in range(MOST_STEPS):
            ridge = max(min(ridge, _RIDGE_PER_ERROR * size * least**2), LEAST_RIDGE)
            tried = self.maximised(found, ridge)
            if not (own := error((found := self.expected(tried)).mean)) < least:
                break
            best, gain, least = tried, 1 - own / least, own
            if gain < _LEAST_GAIN:
                break
        return best

    def expected(self, normal: Normal) -> Expected:
        """The E-step, in parts that stay in cache."""
        completed, size = normal.mean.expand(self._shape).clone(), 1 + len(normal.mean)

        def of_part(part: tuple[Tensor, Tensor]) -> Tensor:
            rows, x = part
            mean, _, covariance = normal.given(self._ops, x, "covariance")
            assert covariance is not None
            completed[rows], whole = mean, functional.pad(mean, (1, 0), value=1)
            return torch.addmm(functional.pad(covariance, (1, 0, 1, 0)), whole.T, whole)

        zeros = completed.new_zeros(size, size)
        return Expected(completed, [sum(in_parallel(of_part, parts), start=zeros) for parts in self._parts])

    def maximised(self, expected: Expected, ridge: float) -> Normal:
        """The M-step."""
        order, ridge = functional.pad(self._order + 1, (1, 0)), max(ridge, _LEAST_RIDGE_PER_ROW * self.rows)
        past = self._earlier.moments()[order][:, order] if self._earlier else 0  # with the intercept first
        gram, grams = expected.mean.new_zeros(len(order), len(order)), []
        for own in reversed(expected.grams):
            gram = gram + self._ranks.sum(own)[order][:, order]
            grams.append(gram)

        moments, counts = torch.ones_like(gram), self.counts[self._order]
        together = counts.outer(counts) / self._all_rows  # the rows that show both of a pair
        made_up = functional.pad(self._prior.covariance, (1, 0, 1, 0))[order][:, order]
        for group, gram in zip(self._groups, reversed(grams), strict=True):
            known, new = slice(1 + group.start), slice(1 + group.start, 1 + group.stop)
            gram = gram + self._past[group.stop - 1] * past + self._rarity.diag()
            slopes, noise = _regression(gram, made_up, known, new, ridge, together[group, : group.stop])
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
    usual, unusual = _usual_and_not(x, ranks)
    return _RARE_RIDGE * (usual - 1).clamp(min=0) / unusual.clamp(min=1).double().square()


def are_rare(x: Tensor, ranks: Ranks) -> Tensor:
    """bool [features] in which so few rows stand out that a covariance with it would give them away."""
    return _usual_and_not(x, ranks)[1] < LEAST_ROWS


def _usual_and_not(x: Tensor, ranks: Ranks) -> tuple[Tensor, Tensor]:
    """[features] counts of the cells that equal the median, and of the other observed ones."""
    usual = ranks.sum((x == x[:_MEDIAN_ROWS].nanmedian(0).values).sum(0))
    return usual, ranks.sum((~x.isnan()).sum(0)) - usual


def _regression(
    gram: Tensor, made_up: Tensor, known: slice, new: slice, ridge: float, together: Tensor
) -> tuple[Tensor, Tensor]:
    """The slopes [known, new] with their intercept, and the residuals' covariance.

    A ridge beyond the least shrinks towards the strong slopes, so that those are not lost with the noise.
    """
    rows, gram = float(gram[0, 0]), gram[: new.stop, : new.stop]
    least, is_short = (
        min(ridge, max(LEAST_RIDGE, _LEAST_RIDGE_PER_ROW * rows)),
        1 < rows < 2 * (known.stop - 1),
    )
    total = gram + least * made_up[: new.stop, : new.stop]
    total[0, 0] += 1e-12
    if is_short or ridge > 2 * least:
        strong, noise = _strong_slopes(gram, new, together)
        penalty = (max(ridge, _likeliest_ridge(gram, known, new, strong)) if is_short else ridge) - least
        total.diagonal()[1 : known.stop] += penalty
        total[known, new] += penalty * strong
        total[new, new] += penalty * strong.T @ strong + (ridge - least) * noise
    slopes = torch.linalg.solve(total[known, known], total[known, new])
    return slopes, (total[new, new] - total[known, new].T @ slopes) / (rows + ridge)


def _strong_slopes(gram: Tensor, new: slice, together: Tensor) -> tuple[Tensor, Tensor]:
    """As `_regression`, for a sparse model in which each new feature depends on a few of those before it."""
    rows, own = gram[0, 0].clamp(min=1), slice(new.start - 1, None)
    covariance = ((gram - gram[0].outer(gram[0]) / rows) / rows)[1:, 1:]
    cross, variance = covariance[own], covariance.diagonal()[own]
    sparse = forward_selection(covariance, cross, variance, together.tril(own.start - 1), _STRONG_SLOPES, 0)
    left = (1 - (sparse * cross).sum(1) / variance.clamp(min=1e-9)).clamp(_LEAST_LEFT, 1)
    identity = torch.eye(len(sparse)).to(gram)
    paths = torch.linalg.solve_triangular(identity - sparse[:, own], identity, upper=False)  # [new, new]
    return functional.pad((paths @ sparse[:, : own.start]).T, (0, 0, 1, 0)), paths * left @ paths.T


def _likeliest_ridge(gram: Tensor, known: slice, new: slice, strong: Tensor) -> float:
    """By the marginal likelihood of what the `strong` slopes leave, for columns with few rows."""
    rows, inputs = gram[0, 0], slice(1, known.stop)
    centred = gram - gram[0].outer(gram[0]) / rows
    cross = centred[known, new] - centred[known, known] @ strong
    squares = centred[new, new].diagonal() - (strong * (centred[known, new] + cross)).sum(0)
    sizes, axes = torch.linalg.eigh(centred[inputs, inputs])
    ridges = torch.logspace(-2, 4, 25, dtype=gram.dtype, device=gram.device)[:, None]
    explained = (1 / (sizes + ridges)) @ (axes.T @ cross[inputs]).square()  # [ridges, new]
    left = (squares - explained).clamp(min=1e-9)
    loss = (rows - 1) * left.log().mean(1) + (sizes / ridges).log1p().sum(1)
    return float(ridges[loss.argmin()])
