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
from functools import cache, cached_property
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ...data.memory import check_fits
from ...imports import importing_for
from ...kernels.host import condition, product
from ..layout import Layout
from .calendar import Calendar
from .scales import Scales

_MOST_CORRELATION = 1 - 1e-8  # between consecutive states, which keeps the precision finite
_WORK_AT_ONCE = 1 << 22
_DOUBT_DRAWS, _MOST_WEIGHT = 16, 0.7
_PART_CELLS = 1 << 25


class Parameters(NamedTuple):
    effects: np.ndarray  # [terms, features]
    # [the first few terms, components, features]; a row's are their sum, weighted by its terms
    loadings: np.ndarray
    lifetimes: np.ndarray  # [components] in the units of time


@dataclass(frozen=True, eq=False)
class StateModel:
    features: Scales
    calendar: Calendar
    effects: np.ndarray  # these three are as in `Parameters`
    loadings: np.ndarray
    lifetimes: np.ndarray
    levels: np.ndarray  # int64 [components] of the groups within which each lasts, where -1 is the innermost
    noise: np.ndarray  # [features, features] its covariance
    axes: np.ndarray  # [features, context columns]
    samples: tuple[Parameters, ...] = ()  # from their posterior

    @cached_property
    def precision(self) -> np.ndarray:
        return _inverse(self.noise)

    def sampled(self, number: int) -> "StateModel":
        """With the parameters of one draw."""
        return replace(self, **self.samples[number % len(self.samples)]._asdict()) if self.samples else self

    def shared(self, states: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """[rows, features] from each row's state and terms."""
        loadings = np.concatenate(self.loadings)  # [terms x components, features]
        weighted = terms[:, : len(self.loadings), None] * states[:, None]
        return product(weighted.reshape(len(states), len(loadings)), loadings)

    def signals(
        self,
        values: np.ndarray,
        layout: Layout,
        noise: np.ndarray | None = None,
        axes: np.ndarray | None = None,
    ) -> np.ndarray:
        """[draws, rows, features] without the rows' own noise, or on some `axes`. The mean is one draw.

        `noise` is [draws, rows, components].
        """
        size = len(self.features) if axes is None else axes.shape[1]
        result = np.empty((1 if noise is None else len(noise), len(values), size))
        for rows, part, terms, posterior in self._posteriors(values, layout):
            fixed = product(terms, self.effects)
            for draw, own in enumerate(result):  # one at a time, since a series can be long
                states = posterior.mean
                if noise is not None:
                    states = states + posterior.departure(noise[draw, rows[part.first_rows]])
                signal = fixed + self.shared(states[part.states], terms)
                own[rows] = signal if axes is None else product(signal, axes)
        return result

    def contexts(self, values: np.ndarray, layout: Layout, noise: np.ndarray | None = None) -> np.ndarray:
        """[draws, rows, context columns], as `signals`."""
        return self.signals(values, layout, noise, self.axes)

    @cached_property
    def smooth(self) -> np.ndarray:
        """bool [features] the numbers that are mostly drift, as a sensor's readings are."""
        drift = np.square(self.loadings[0, np.isfinite(self.lifetimes)]).sum(0)
        return (drift > self.noise.diagonal()) & (self.features.linear.level < 0)

    @property
    def is_smooth(self) -> bool:
        """If so, a row is mostly its context, and even the curves between its columns lie in that."""
        return 2 * int(self.smooth.sum()) > len(self.features)

    def smoothed(self, values: np.ndarray, layout: Layout, alone: np.ndarray) -> np.ndarray:
        """[rows, smooth features] this model's fills, in the user's units, blended with others.

        `alone` has the ensemble's fills of each row by itself, which know the curves. They count for more
        where the other rows leave more in doubt. Deep in a sensor's outage, that lowers the error by 14%.
        """
        features, signal = self.features, self.loadings[0].T @ self.loadings[0]
        precision = _inverse(signal + self.noise)
        result = np.empty((len(values), len(features)))
        for rows, part, terms, posterior in self._posteriors(values, layout):
            calendar, shared = product(terms, self.effects), self.shared(posterior.mean[part.states], terms)
            x = features.encode(values[rows]) - calendar
            _, variance, _ = condition(precision, x)
            # The noise goes by a state's place in its group, so that no other group has a say.
            ranks = np.arange(len(part.follows))
            ranks -= np.maximum.accumulate(ranks * ~part.follows_within[0])
            doubt = np.zeros_like(x)
            for draw in range(_DOUBT_DRAWS):
                noise = np.random.default_rng(draw).standard_normal((ranks.max() + 1, len(self.lifetimes)))
                departure = posterior.departure(noise.take(ranks, axis=0))
                doubt += self.shared(departure.take(part.states, axis=0), terms) ** 2
            share = (doubt / _DOUBT_DRAWS / np.where(variance > 0, variance, np.inf)).clip(max=1)
            weight = _MOST_WEIGHT * np.sqrt(share) * (variance == 0).any(1, keepdims=True)
            residuals, _, _ = condition(self.precision, x - shared)
            own, theirs = calendar + shared + residuals, features.encode(alone[rows])
            result[rows] = np.where(np.isnan(theirs), own, own + weight * (theirs - own))
        return features.in_user_units(result)[:, self.smooth]

    def _posteriors(
        self, values: np.ndarray, layout: Layout
    ) -> Iterator[tuple[np.ndarray, Layout, np.ndarray, "StatePosterior"]]:
        """Some whole groups at a time: their rows, layout, terms and states."""
        for rows in layout.parts(_PART_CELLS // (1 + len(self.lifetimes)) ** 2):
            part = layout.take(rows)
            terms = self.calendar.terms(part)
            yield rows, part, terms, StatePosterior(self, self.features.encode(values[rows]), terms, part)


def correlations(lifetimes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """[components, steps] of states that are `steps` apart, for finite lifetimes."""
    with np.errstate(over="ignore", under="ignore"):
        return np.exp(-steps / lifetimes[:, None]).clip(max=_MOST_CORRELATION)


class StatePosterior:
    """Given the features `x` [rows, features] and their rows' terms."""

    def __init__(self, model: StateModel, x: np.ndarray, terms: np.ndarray, layout: Layout) -> None:
        count, size = len(layout.first_rows), len(model.lifetimes)
        self.mean = np.zeros((count, size))
        if not size:
            return
        check_fits(8 * count * (size + 1) ** 2, "one series", "Pass a stretch of it at a time")
        bands, sums = _evidence(model, x, terms, layout)
        rho = layout.follows_within[model.levels].T * _MOST_CORRELATION  # of each state with the one before
        drifts = np.isfinite(model.lifetimes)
        rho[:, drifts] = correlations(model.lifetimes[drifts], layout.steps).T
        precision = 1 / ((1 - rho) * (1 + rho))  # of a state, given the one before
        bands[:, :, 0] += precision
        bands[:-1, :, 0] += (rho**2 * precision)[1:]
        bands[:-1, :, size] = -(rho * precision)[1:]
        linalg = _scipy_linalg()
        self._root = linalg.cholesky_banded(bands.reshape(-1, size + 1).T, overwrite_ab=True, lower=True)
        self.mean = linalg.cho_solve_banded((self._root, True), sums.ravel()).reshape(count, size)

    def departure(self, noise: np.ndarray) -> np.ndarray:
        """A draw less the mean, from standard normals [states, components]."""
        if not noise.size:
            return self.mean
        solved, _ = _scipy_linalg().lapack.dtbtrs(self._root, noise.reshape(-1, 1), uplo="L", trans="T")
        return solved.reshape(noise.shape)


def _evidence(
    model: StateModel, x: np.ndarray, terms: np.ndarray, layout: Layout
) -> tuple[np.ndarray, np.ndarray]:
    """What the rows add to the states' precision, and to its product with their mean.

    The first is [states, components, components + 1], where [.., k, d] is the entry d below the diagonal.
    """
    (span, size, _), count = model.loadings.shape, len(layout.first_rows)
    bands, sums = np.zeros((count, size, size + 1)), np.zeros((count, size))
    weights = product(np.concatenate(model.loadings), model.precision).T  # [features, terms x components]
    # [pairs of terms, components x components] the information in a complete row
    complete = model.loadings[:, None] @ weights.reshape(-1, span, size).swapaxes(0, 1)
    complete = complete.reshape(span**2, size**2)
    # An entry on or above the diagonal has the same flat place in a state's square as in its bands.
    upper = np.flatnonzero(np.tri(size).T)

    def weighed(cells: np.ndarray, course: np.ndarray) -> np.ndarray:
        """[cells, components], each under the loadings of its row."""
        return np.einsum("rak,ra->rk", product(cells, weights).reshape(-1, span, size), course)

    step = max(_WORK_AT_ONCE // weights.size, 1)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        residuals, course = x[rows] - product(terms[rows], model.effects), terms[rows, :span]
        completed, _, factor = condition(model.precision, residuals, "factor")
        assert factor is not None
        # A row tells as much as a complete one would, less what its gaps withhold.
        gaps = np.isnan(residuals).sum(1)
        withheld = np.zeros((len(gaps), gaps.max(), size))
        withheld[np.arange(gaps.max()) < gaps[:, None]] = weighed(factor, course.repeat(gaps, axis=0))
        pairs = (course[:, :, None] * course[:, None]).reshape(len(course), -1)
        information = product(pairs, complete)
        # Without the copy, NumPy would take a route for symmetric products that is slower on small ones.
        information -= (withheld.swapaxes(1, 2) @ withheld.copy()).reshape(information.shape)
        _add_rows(bands, layout.states[rows], upper, information.take(upper, axis=1))
        _add_rows(sums, layout.states[rows], np.arange(size), weighed(completed, course))
    return bands, sums


def _add_rows(total: np.ndarray, rows: np.ndarray, places: np.ndarray, cells: np.ndarray) -> None:
    """`cells` [rows, places] go to flat places in rows of the total. The rows may repeat."""
    flat = rows[:, None] * total[0].size + places
    np.add.at(total.reshape(-1), flat.ravel(), cells.ravel())  # which is fast on one axis only


def _inverse(covariance: np.ndarray) -> np.ndarray:
    root = np.linalg.inv(np.linalg.cholesky(covariance))
    return root.T @ root


@cache
def _scipy_linalg() -> ModuleType:
    """Other models do not wait for it, and need not have it."""
    with importing_for("a model with groups or time"):
        import scipy.linalg
    return scipy.linalg
