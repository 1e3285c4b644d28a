"""What rows share: a linear Gaussian model with random effects for groups, and states that drift in time.

    features of a row = terms in time @ effects + its state @ loadings + noise

Each component of the state is a standard normal process with correlation exp(-time apart / lifetime). One
with an infinite lifetime is a group's random effect. Its loadings change with time, so a group has a course
of its own, which may depend on its other columns. The states' posterior has a banded precision, so
means and exact joint draws take one Cholesky factorisation (Rue, 2001).

The part of a row that is not noise is its *context*. The rest of the model takes that as further columns.
Rows are independent given their contexts, so it can still work on one row at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.memory import check_fits
from ...data.tensors import CPU
from ...kernels.backends import select
from ...kernels.interrupts import stop_if_asked
from ...regressions.linear.normal import precision_of
from ...runtime import plain_torch
from ..layout import Layout
from .calendar import Calendar
from .scales import Scales

_MOST_CORRELATION = 1 - 1e-8  # between consecutive states, which keeps the precision finite
_CELLS_AT_ONCE = 1 << 22
_DOUBT_DRAWS, _MOST_WEIGHT = 16, 0.7
_PART_CELLS = 1 << 25


class Parameters(NamedTuple):
    effects: Tensor  # [terms, features]
    loadings: (
        Tensor  # [the first few terms, components, features]; a row's are their sum, weighted by its terms
    )
    lifetimes: Tensor  # [components] in the units of time


@dataclass(frozen=True, eq=False)
class StateModel:
    features: Scales
    calendar: Calendar
    effects: Tensor  # these three are as in `Parameters`
    loadings: Tensor
    lifetimes: Tensor
    levels: Tensor  # int64 [components] of the groups within which each lasts, where -1 is the innermost
    noise: Tensor  # [features, features] its covariance
    axes: Tensor  # [features, context columns]
    samples: tuple[Parameters, ...] = ()  # from their posterior

    @cached_property
    def precision(self) -> Tensor:
        return precision_of(self.noise)

    def sampled(self, number: int) -> "StateModel":
        """With the parameters of one draw."""
        return replace(self, **self.samples[number % len(self.samples)]._asdict()) if self.samples else self

    def shared(self, states: Tensor, terms: Tensor) -> Tensor:
        """[rows, features] from each row's state and terms."""
        weighted = terms[:, : len(self.loadings), None] * states[:, None]
        return weighted.flatten(1) @ self.loadings.flatten(0, 1)

    @plain_torch()
    def signals(
        self, values: np.ndarray, layout: Layout, noise: np.ndarray | None = None, axes: Tensor | None = None
    ) -> np.ndarray:
        """[draws, rows, features] without the rows' own noise, or on some `axes`. The mean is one draw.

        `noise` is [draws, rows, components].
        """
        size = len(self.features) if axes is None else axes.shape[1]
        result = self.noise.new_empty(1 if noise is None else len(noise), len(values), size)
        for rows, part, terms, posterior in self._posteriors(values, layout):
            fixed = terms @ self.effects
            for draw, own in enumerate(result):  # one at a time, since a series can be long
                states = posterior.mean
                if noise is not None:
                    states = (
                        states
                        + posterior.departures(torch.from_numpy(noise[draw, rows[part.first_rows]][None]))[0]
                    )
                signal = fixed + self.shared(states[part.states], terms)
                own[rows] = signal if axes is None else signal @ axes
        return result.numpy()

    def contexts(self, values: np.ndarray, layout: Layout, noise: np.ndarray | None = None) -> np.ndarray:
        """[draws, rows, context columns], as `signals`."""
        return self.signals(values, layout, noise, self.axes)

    @cached_property
    def smooth(self) -> Tensor:
        """bool [features] the numbers that are mostly drift, as a sensor's readings are."""
        drift = self.loadings[0, self.lifetimes.isfinite()].square().sum(0)
        return (drift > self.noise.diagonal()) & (self.features.linear.level < 0)

    @property
    def is_smooth(self) -> bool:
        """If so, a row is mostly its context, and even the curves between its columns lie in that."""
        return 2 * int(self.smooth.sum()) > len(self.features)

    @plain_torch()
    def smoothed(self, values: np.ndarray, layout: Layout, alone: np.ndarray) -> np.ndarray:
        """[rows, smooth features] this model's fills, in the user's units, blended with others.

        `alone` has the ensemble's fills of each row by itself, which know the curves. They count for more
        where the other rows leave more in doubt. Deep in a sensor's outage, that lowers the error by 14%.
        """
        features, ops, signal = self.features, select("auto", CPU), self.loadings[0].T @ self.loadings[0]
        precision = precision_of(signal + self.noise)
        result = self.noise.new_empty(len(values), len(features))
        for rows, part, terms, posterior in self._posteriors(values, layout):
            calendar, shared = terms @ self.effects, self.shared(posterior.mean[part.states], terms)
            x = features.encode(torch.from_numpy(values[rows])) - calendar
            variance = ops.condition(precision, x, None).variance
            # The noise goes by a state's place in its group, so that no other group has a say.
            ranks = np.arange(len(part.follows))
            ranks -= np.maximum.accumulate(ranks * ~part.follows_within[0])
            doubt = torch.zeros_like(x)
            for draw in range(_DOUBT_DRAWS):
                noise = np.random.default_rng(draw).standard_normal((ranks.max() + 1, len(self.lifetimes)))
                departure = posterior.departures(torch.from_numpy(noise[None, ranks]))[0]
                doubt += self.shared(departure[part.states], terms).square_() / _DOUBT_DRAWS
            share = (doubt / variance).clamp_(max=1).where(variance > 0, 0)
            weight = _MOST_WEIGHT * share.sqrt_() * (variance == 0).any(1, keepdim=True)
            own, theirs = (
                calendar + shared + ops.condition(self.precision, x - shared, None).mean,
                features.encode(torch.from_numpy(alone[rows])),
            )
            result[rows] = own.lerp(theirs, weight).where(~theirs.isnan(), own)
        return features.decode(result)[:, self.smooth].numpy()

    def _posteriors(
        self, values: np.ndarray, layout: Layout
    ) -> Iterator[tuple[np.ndarray, Layout, Tensor, "StatePosterior"]]:
        """Some whole groups at a time: their rows, layout, terms and states."""
        for rows in layout.parts(_PART_CELLS // (1 + len(self.lifetimes)) ** 2):
            part = layout.take(rows)
            terms = self.calendar.terms(part)
            yield (
                rows,
                part,
                terms,
                StatePosterior(self, self.features.encode(torch.from_numpy(values[rows])), terms, part),
            )


def correlations(lifetimes: Tensor, levels: Tensor, layout: Layout) -> Tensor:
    """[..., states, components] of each state with the one before."""
    steps, follows = (
        torch.from_numpy(layout.steps)[:, None],
        torch.from_numpy(layout.follows_within)[levels].T,
    )
    drifting = (-steps / lifetimes).exp()
    return follows.double().where(lifetimes.isinf(), drifting).clamp(max=_MOST_CORRELATION)


class StatePosterior:
    """Given the features `x` [rows, features] and their rows' terms."""

    def __init__(self, model: StateModel, x: Tensor, terms: Tensor, layout: Layout) -> None:
        from scipy.linalg import cho_solve_banded, cholesky_banded  # other models do not wait for SciPy

        residuals, course = x - terms @ model.effects, terms[:, : len(model.loadings)]
        count, size = len(layout.first_rows), len(model.lifetimes)
        self.mean = residuals.new_zeros(count, size)
        if not size:
            return
        check_fits(8 * count * (size + 1) ** 2, "one series", "Pass a stretch of it at a time")
        bands = residuals.new_zeros(count, size, size + 1)  # [.., k, d] is the entry d below the diagonal
        weights, ops = model.precision @ model.loadings.flatten(0, 1).T, select("auto", CPU)
        # [pairs of terms, components x components] the information in a complete row
        complete = (
            torch.einsum("akf,fbl->abkl", model.loadings, weights.unflatten(1, (-1, size)))
            .flatten(0, 1)
            .flatten(1)
        )

        def weighed(cells: Tensor, rows: Tensor) -> Tensor:
            """[cells, components], each under the loadings of its row."""
            return ((cells @ weights).unflatten(1, (-1, size)) * course[rows, :, None]).sum(1)

        states = torch.from_numpy(layout.states)
        below = torch.arange(size)[:, None] + torch.arange(size + 1)
        for rows in torch.arange(len(residuals)).split(max(_CELLS_AT_ONCE // weights.numel(), 1)):
            stop_if_asked()
            gaps = residuals[rows].isnan()
            completed, _, factor = ops.condition(model.precision, residuals[rows], "factor")
            assert factor is not None
            # A row tells as much as a complete one would, less what its gaps withhold.
            withheld = weights.new_zeros(len(rows), int(gaps.sum(1).max()), size)
            withheld[gaps.nonzero()[:, 0], (gaps.cumsum(1) - 1)[gaps]] = weighed(
                factor, rows[gaps.nonzero()[:, 0]]
            )
            pairs = (course[rows, :, None] * course[rows, None]).flatten(1)
            information = (pairs @ complete).unflatten(1, (size, size)) - withheld.mT @ withheld
            own = information.gather(2, below.clamp(max=size - 1).expand(len(rows), -1, -1)) * (below < size)
            bands.index_add_(0, states[rows], own)
            self.mean.index_add_(0, states[rows], weighed(completed, rows))
        rho = correlations(model.lifetimes, model.levels, layout)
        precision = 1 / ((1 - rho) * (1 + rho))  # of a state, given the one before
        bands[:, :, 0] += precision
        bands[:-1, :, 0] += (rho.square() * precision)[1:]
        bands[:-1, :, size] = -(rho * precision)[1:]
        self._root = cholesky_banded(bands.flatten(0, 1).numpy().T, overwrite_ab=True, lower=True)
        self.mean = torch.from_numpy(cho_solve_banded((self._root, True), self.mean.flatten().numpy())).view(
            count, size
        )

    def departures(self, noise: Tensor) -> Tensor:
        """Draws less the mean, from standard normals [draws, states, components]."""
        from scipy.linalg import lapack

        if not noise.numel():
            return noise.double()
        solved, _ = lapack.dtbtrs(self._root, noise.flatten(1).double().numpy().T, uplo="L", trans="T")
        return torch.from_numpy(np.ascontiguousarray(solved.T)).view(noise.shape)
