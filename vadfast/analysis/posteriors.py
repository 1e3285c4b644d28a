"""The posterior of each kind of model's parameters, given rows that have no gaps."""

import math
from dataclasses import replace

import numpy as np

from ..data.values.normal import ndtri
from .designs import matrix
from .gibbs import Rows
from .logit import fit_cox, fit_logit, normal_draws
from .models import SCALES, Array, Conditional, bins_of

_DESIGN_CELLS, _LEAST_ROWS = 3e6, 1024
_QUANTILES = 201
_RIDGE = 0.1  # on standardised terms, for which a slope of 3 is large


class Fit:
    """Of one model, on the `chosen` rows."""

    estimate: Array

    def __init__(self, model: Conditional, chosen: Array) -> None:
        self.model, self._chosen = model, chosen

    def update(self, rows: Rows) -> None:
        x, y = matrix(self.model.design, rows, self._chosen), rows.values[self._chosen, self.model.column]
        is_defined = np.isfinite(x).all(1)  # as a log is not at 0
        self._update(x[is_defined], y[is_defined], rows, self._chosen[is_defined])

    def _update(self, x: Array, y: Array, rows: Rows, chosen: Array) -> None:
        raise NotImplementedError

    def drawn(self, random: "np.random.Generator") -> Array:
        """Parameters from their posterior, given the rows of the last update."""
        raise NotImplementedError


class NormalFit(Fit):
    def _update(self, x: Array, y: Array, rows: Rows, chosen: Array) -> None:
        y = SCALES[self.model.scale][0](y)
        self._gram = x.T @ x + np.diag(np.r_[0, np.full(x.shape[1] - 1, 1e-4)])
        self._slopes = np.linalg.solve(self._gram, x.T @ y)
        residuals, self._freedom = y - x @ self._slopes, max(len(x) - x.shape[1], 3)
        self._squares = residuals @ residuals + 1e-18 * len(y) * (y.var() or 1)
        self.estimate = np.append(self._slopes, math.log(self._squares / self._freedom) / 2)
        # The residuals' own shape, as far as so many can show it.
        shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        own = np.quantile(residuals, shares) / math.sqrt(self._squares / len(y))
        shape = own + (ndtri(shares) - own) * _QUANTILES / (_QUANTILES + 4 * len(y))
        middles = (shape[1:] + shape[:-1]) / 2
        self.model = replace(self.model, table=(shape - middles.mean()) / middles.std())

    def drawn(self, random: "np.random.Generator") -> Array:
        variance = self._squares / random.chisquare(self._freedom)
        return np.append(normal_draws(self._slopes, self._gram / variance, 1, random), math.log(variance) / 2)


class GridFit(Fit):
    """The bins' logits are a smooth shape, tilted by the terms. A normal shape makes a linear regression."""

    def __init__(self, model: Conditional, chosen: Array, shapes: Array, tilts: Array, ridge: Array) -> None:
        """`shapes` and `tilts` are [bins, some]. The `ridge` is the first one's."""
        size = shapes.shape[1] + tilts.shape[1] * len(model.design.terms)
        super().__init__(model, chosen[: max(int(_DESIGN_CELLS / (size * len(shapes))), _LEAST_ROWS)])
        self._shapes, self._tilts, self._coefficients = shapes, tilts, np.zeros(size)
        self._ridge = np.append(ridge, np.full(size - len(ridge), _RIDGE))

    def _update(self, x: Array, y: Array, rows: Rows, chosen: Array) -> None:
        tilted = (x[:, None, 1:, None] * self._tilts[:, None]).reshape(len(x), len(self._tilts), -1)
        design = np.concatenate(
            [np.broadcast_to(self._shapes, (len(x), *self._shapes.shape)), tilted], axis=2
        )
        bins = bins_of(self.model.table, y)
        self._coefficients, self._precision = fit_logit(design, bins, self._ridge, self._coefficients)
        self.estimate = self._logits(self._coefficients)

    def drawn(self, random: "np.random.Generator") -> Array:
        return self._logits(normal_draws(self._coefficients, self._precision, 1, random)[0])

    def _logits(self, coefficients: Array) -> Array:
        shape, slopes = np.split(coefficients, [self._shapes.shape[1]])
        return np.append(self._shapes @ shape, slopes.reshape(-1, self._tilts.shape[1]) @ self._tilts.T)


class CoxFit(Fit):
    _slopes: Array | None = None

    def _update(self, x: Array, y: Array, rows: Rows, chosen: Array) -> None:
        self._x, self._times = x[:, 1:], y
        self._events = self.model.design.nodes[self.model.event].evaluate(rows.cells(chosen))
        ridge = np.full(self._x.shape[1], _RIDGE)
        self._slopes, self._precision = fit_cox(self._x, y, self._events, ridge, self._slopes)
        self.estimate = self._with_hazard(self._slopes)

    def drawn(self, random: "np.random.Generator") -> Array:
        assert self._slopes is not None
        return self._with_hazard(normal_draws(self._slopes, self._precision, 1, random)[0])

    def _with_hazard(self, slopes: Array) -> Array:
        """Breslow's."""
        order = self._times.argsort(kind="stable")
        times, risks = self._times[order], np.exp((self._x[order] @ slopes).clip(-30, 30))
        hazards = (self._events[order] / risks[::-1].cumsum()[::-1][np.searchsorted(times, times)]).cumsum()
        at_knots = hazards[(np.searchsorted(times, self.model.table, "right") - 1).clip(0)]
        return np.r_[0, slopes, np.log(at_knots + 0.1 / risks.sum())]
