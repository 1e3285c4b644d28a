"""Chooses a model for each column of the analyses, with its terms and its bins."""

from collections.abc import Sequence

import numpy as np

from ..data.schema import CATEGORICAL
from ..rules.rules import Rules
from .designs import Terms, design_of, formula_terms, main_effects, node_of, with_others
from .formula import Formula
from .gibbs import Rows
from .models import SCALES, Array, Conditional, bins_of
from .posteriors import CoxFit, Fit, GridFit, NormalFit

_FEW_VALUES, _MOST_CLASSES, _BINS, _BUMPS = 12, 32, 48, 8
_LEAST_MASS, _MARGIN = 0.05, 0.2  # of the cells, for a value to have a bin; of the range, beyond its ends
_KNOTS = 64  # of a cumulative hazard
_BUMP_RIDGE, _LEVEL_RIDGE = 1.0, 0.01  # on the logits of the bins
_LEAST_OUTCOMES = 5


def choose_fits(
    formulas: Sequence[Formula], rules: Rules, rows: Rows, random: np.random.Generator
) -> list[Fit]:
    """Predictors come first. An outcome's model may read earlier outcomes, so that they have one joint."""
    terms = {each.outcome: formula_terms(each, rules, rows) for each in formulas}
    reads = {outcome: design_of(own, rules, rows).columns for outcome, own in terms.items()}
    events = {column for each in formulas if each.event for column in node_of(each.event, rules).columns}
    derived = {*rules.targets("derived")}
    plain = sorted({*range(rows.values.shape[1])} - terms.keys() - events - derived)
    predictors = sorted(set().union(*reads.values()) & {*plain})
    shuffled, fits = random.permutation(len(rows.values)), list[Fit]()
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
) -> list[Fit]:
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
        return [CoxFit(Conditional("cox", column, design, knots, y, True, event=formula.event), chosen)]
    if rules.schema.column_at(column).kind in CATEGORICAL or (
        len(np.unique(y)) <= _FEW_VALUES and not formula.scale
    ):
        return _grid(column, terms, others, chosen, rules, rows, is_outcome=True)
    design = design_of(with_others(terms, others, y[:, None], chosen, rules, rows), rules, rows)
    return [NormalFit(Conditional("normal", column, design, y, y, True, formula.scale), chosen)]


def _grid(
    column: int, terms: Terms, others: Terms, chosen: Array, rules: Rules, rows: Rows, is_outcome: bool
) -> list[Fit]:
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
    return [
        GridFit(Conditional("grid", column, design, bins, bins, is_outcome), chosen, shapes, tilts, ridge)
    ]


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
