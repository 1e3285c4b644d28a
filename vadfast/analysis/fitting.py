"""Fits the models of `models.py` by data augmentation, which draws the gaps and the parameters in turn.

The chain starts from the ensemble's draws. The columns that are in no analysis keep those.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from ..data.schema import CATEGORICAL
from ..rules.rules import Rules
from .designs import Terms, design_of, formula_terms, main_effects, matrix, node_of, with_others
from .formula import Formula
from .gibbs import Rows, sweep
from .logit import fit_cox, fit_logit, normal_draws
from .models import SCALES, Analysis, Array, Conditional, bins_of

_BURN_IN, _SAMPLES = 16, 48
_FEW_VALUES, _MOST_CLASSES, _BINS, _BUMPS = 12, 32, 48, 8
_LEAST_MASS, _MARGIN = 0.05, 0.2  # of the cells, for a value to have a bin; of the range, beyond its ends
_DESIGN_CELLS, _LEAST_ROWS = 3e6, 1024
_QUANTILES, _KNOTS = 201, 64
_RIDGE, _BUMP_RIDGE, _LEVEL_RIDGE = 0.1, 1.0, 0.01  # on standardised terms, for which a slope of 3 is large
_LEAST_OUTCOMES = 5


def fit_analysis(
    formulas: Sequence[Formula], rules: Rules, draws: Sequence[Rows], random: np.random.Generator
) -> Analysis:
    """`draws` are of the same training rows."""
    rows = draws[0]._replace(values=draws[0].values.copy())
    fits = _fits(formulas, rules, rows, random)
    models, drawn = (
        [each.model for each in fits],
        [each.model.column for each in fits if each.model.kind != "cox"],
    )
    others = np.setdiff1d(np.arange(rows.values.shape[1]), drawn)
    # A model that reads no gap has the same posterior throughout.
    varies = np.append(~rows.observed.all(0), np.ones(rows.values.shape[1] - rows.observed.shape[1], bool))
    is_chained = [
        varies[[*each.design.columns, *[each.column] * (not each.is_outcome)]].any() for each in models
    ]
    estimates, samples = [], []
    for step in range(_BURN_IN + _SAMPLES):
        rows.values[:, others] = draws[step % len(draws)].values[:, others]
        for fit, is_new in zip(fits, is_chained, strict=True):
            if is_new or not step:
                fit.update(rows)
        estimates.append([fit.estimate for fit in fits])
        samples.append([fit.drawn(random) for fit in fits])
        if any(is_chained):
            sweep(
                [fit.model for fit in fits],
                samples[-1],
                rows,
                random.random((len(rows.values), 2 * len(fits))),
            )
    conditionals = []
    for index, fit in enumerate(fits):
        centre, own = (np.array([each[index] for each in steps[_BURN_IN:]]) for steps in (estimates, samples))
        conditionals.append(replace(fit.model, parameters=np.vstack([centre.mean(0), own])))
    return Analysis(tuple(each.text for each in formulas), tuple(conditionals))


class _Fit:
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

    def drawn(self, random: np.random.Generator) -> Array:
        """Parameters from their posterior, given the rows of the last update."""
        raise NotImplementedError


class _Normal(_Fit):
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

    def drawn(self, random: np.random.Generator) -> Array:
        variance = self._squares / random.chisquare(self._freedom)
        return np.append(normal_draws(self._slopes, self._gram / variance, 1, random), math.log(variance) / 2)


class _Grid(_Fit):
    """The bins' logits are a smooth shape, tilted by the terms. For a normal column that is a linear regression."""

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

    def drawn(self, random: np.random.Generator) -> Array:
        return self._logits(normal_draws(self._coefficients, self._precision, 1, random)[0])

    def _logits(self, coefficients: Array) -> Array:
        shape, slopes = np.split(coefficients, [self._shapes.shape[1]])
        return np.append(self._shapes @ shape, slopes.reshape(-1, self._tilts.shape[1]) @ self._tilts.T)


class _Cox(_Fit):
    _slopes: Array | None = None

    def _update(self, x: Array, y: Array, rows: Rows, chosen: Array) -> None:
        self._x, self._times = x[:, 1:], y
        self._events = self.model.design.nodes[self.model.event].evaluate(rows.cells(chosen))
        ridge = np.full(self._x.shape[1], _RIDGE)
        self._slopes, self._precision = fit_cox(self._x, y, self._events, ridge, self._slopes)
        self.estimate = self._with_hazard(self._slopes)

    def drawn(self, random: np.random.Generator) -> Array:
        assert self._slopes is not None
        return self._with_hazard(normal_draws(self._slopes, self._precision, 1, random)[0])

    def _with_hazard(self, slopes: Array) -> Array:
        """Breslow's."""
        order = self._times.argsort(kind="stable")
        times, risks = self._times[order], np.exp((self._x[order] @ slopes).clip(-30, 30))
        hazards = (self._events[order] / risks[::-1].cumsum()[::-1][np.searchsorted(times, times)]).cumsum()
        at_knots = hazards[(np.searchsorted(times, self.model.table, "right") - 1).clip(0)]
        return np.r_[0, slopes, np.log(at_knots + 0.1 / risks.sum())]


def _fits(formulas: Sequence[Formula], rules: Rules, rows: Rows, random: np.random.Generator) -> list[_Fit]:
    """Predictors come first. An outcome's model may read earlier outcomes, so that the models have one joint."""
    terms = {each.outcome: formula_terms(each, rules, rows) for each in formulas}
    reads = {outcome: design_of(own, rules, rows).columns for outcome, own in terms.items()}
    events = {column for each in formulas if each.event for column in node_of(each.event, rules).columns}
    derived = {*rules.targets("derived")}
    plain = sorted({*range(rows.values.shape[1])} - terms.keys() - events - derived)
    predictors = sorted(set().union(*reads.values()) & {*plain})
    shuffled, fits = random.permutation(len(rows.values)), list[_Fit]()
    for column in predictors:
        own = main_effects([each for each in predictors if each != column], rules, rows)
        others = main_effects(sorted({*plain} - {*predictors}), rules, rows)
        fits += _grid(
            column, own[:_MOST_CLASSES], others + own[_MOST_CLASSES:], shuffled, rules, rows, is_outcome=False
        )
    for turn, formula in enumerate(formulas):
        others = main_effects(
            [*plain, *(each.outcome for each in formulas[:turn] if not each.event)], rules, rows
        )
        fits += _outcome(formula, terms[formula.outcome], others, shuffled, rules, rows)
    return fits


def _outcome(
    formula: Formula, terms: Terms, others: Terms, shuffled: Array, rules: Rules, rows: Rows
) -> list[_Fit]:
    column, event = formula.outcome, node_of(formula.event, rules, is_event=True) if formula.event else None
    chosen = shuffled[rows.have([column, *(event.columns if event else ())])[shuffled]]
    with np.errstate(all="ignore"):
        y = SCALES[formula.scale][0](rows.values[chosen, column])
    if len(chosen) < _LEAST_OUTCOMES or not np.isfinite(y).all():
        problem = (
            "too few observed outcomes" if np.isfinite(y).all() else f"outcomes that have no {formula.scale}"
        )
        raise ValueError(f"analysis {formula.text!r} has {problem}")
    if event:
        events = event.evaluate(rows.cells(chosen))
        is_flag = np.isin(node_of(formula.event, rules).evaluate(rows.cells(chosen)), (0, 1)).all()
        if not (is_flag and events.any()):
            raise ValueError(
                f"analysis {formula.text!r} needs a condition for the event, such as status == 2"
            )
        # The martingale residuals under no covariates are what a further column must explain.
        order = y.argsort(kind="stable")
        hazards = (events[order] / np.arange(len(y), 0, -1)).cumsum()[order.argsort()]
        design = design_of(
            with_others(terms, others, (events - hazards)[:, None], chosen, rules, rows),
            rules,
            rows,
            formula.event,
        )
        knots = np.unique(np.quantile(y, np.linspace(0, 1, _KNOTS)))
        return [_Cox(Conditional("cox", column, design, knots, y, True, event=formula.event), chosen)]
    if rules.schema.column_at(column).kind in CATEGORICAL or (
        len(np.unique(y)) <= _FEW_VALUES and not formula.scale
    ):
        return _grid(column, terms, others, chosen, rules, rows, is_outcome=True)
    design = design_of(with_others(terms, others, y[:, None], chosen, rules, rows), rules, rows)
    return [_Normal(Conditional("normal", column, design, y, y, True, formula.scale), chosen)]


def _grid(
    column: int, terms: Terms, others: Terms, chosen: Array, rules: Rules, rows: Rows, is_outcome: bool
) -> list[_Fit]:
    """None for a column with one value or very many classes, whose gaps stay as the ensemble drew them."""
    cells, is_category = rows.values[chosen, column], rules.schema.column_at(column).kind in CATEGORICAL
    seen = cells[rows.observed[chosen, column]]
    values, counts = np.unique(seen, return_counts=True)
    if len(values) < 2 or (is_category and len(values) > _MOST_CLASSES):
        return []
    if is_category or len(values) <= _FEW_VALUES:
        bins, shapes = np.stack([values, values]), np.eye(len(values))
        ridge = np.full(len(values), _LEVEL_RIDGE)
        tilts = shapes[:, 1:] if is_category else ((values - seen.mean()) / seen.std())[:, None]
    else:
        bins, shapes, tilts, ridge = _smooth_bins(cells, values[counts >= _LEAST_MASS * len(seen) + 3])
    targets = tilts[bins_of(bins, cells)]
    design = design_of(with_others(terms, others, targets, chosen, rules, rows), rules, rows)
    return [_Grid(Conditional("grid", column, design, bins, bins, is_outcome), chosen, shapes, tilts, ridge)]


def _smooth_bins(cells: Array, masses: Array) -> tuple[Array, Array, Array, Array]:
    """Bins that are even on a scale on which the column is about symmetric, and one for each common value."""
    rest = cells[~np.isin(cells, masses)]
    rest = rest if np.ptp(rest) else cells
    low, middle, high = np.quantile(rest, [0.05, 0.5, 0.95])
    spread, skew = (high - low) or np.ptp(rest), (high + low - 2 * middle) / ((high - low) or np.inf)
    # The centre of the asinh moves to the short end as the skew grows, so that the curve becomes a logarithm.
    centre, unit = middle, spread
    if abs(skew) > 0.15:
        centre = rest.min() if skew > 0 else rest.max()
        near = min(high - middle, middle - low)
        unit = max(near**2 / (abs(skew) * spread), 1e-3 * spread) / 2
    scores = np.arcsinh((rest - centre) / unit)
    margin = _MARGIN * np.ptp(scores)
    edges = np.linspace(scores.min() - margin, scores.max() + margin, _BINS + 1)
    ends = centre + unit * np.sinh(edges)
    if cells.min() >= 0:  # so that a log stays defined
        ends = ends.clip(min=rest.min() / 2 if ends[0] <= 0 else ends[0])
    wide = np.flatnonzero(ends[1:] > ends[:-1])
    bins = np.hstack([np.stack([ends[wide], ends[wide + 1]]), np.stack([masses, masses])])
    score = (np.arcsinh((bins.mean(0) - centre) / unit) - scores.mean()) / scores.std()
    is_wide = (bins[0] < bins[1])[:, None]
    peaks = (np.linspace(scores.min(), scores.max(), _BUMPS) - scores.mean()) / scores.std()
    bumps = np.exp(-(((score[:, None] - peaks) / (peaks[1] - peaks[0])) ** 2) / 2)
    # Beyond the cells a tail goes on, unless their absence there shows an end.
    bumps = np.c_[bumps, bins[1] < rest.min(), bins[0] > rest.max()]
    own = np.eye(len(score))[:, len(wide) :]
    shapes = np.hstack([np.c_[score, score**2, bumps] * is_wide, own])
    ridge = np.r_[
        _LEVEL_RIDGE, _LEVEL_RIDGE, np.full(_BUMPS + 2, _BUMP_RIDGE), np.full(len(masses), _LEVEL_RIDGE)
    ]
    return bins, shapes, score[:, None], ridge
