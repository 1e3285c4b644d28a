"""Newton's method for a conditional logit and for a Cox model, with a ridge."""

from collections.abc import Callable

import numpy as np

_STEPS, _HALVINGS, _TOLERANCE = 30, 20, 0.01  # the last is in log-likelihood

# From coefficients to the log-likelihood, its gradient, and the information.
Objective = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def fit_logit(
    design: np.ndarray, chosen: np.ndarray, ridge: np.ndarray, start: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The estimate and its precision. `design` is [cases, choices, coefficients]."""
    cases = np.arange(len(design))
    total = design[cases, chosen].sum(0)

    def objective(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        chances = softmax(design @ coefficients)
        means = (chances[:, None] @ design)[:, 0]
        weighted = (design * np.sqrt(chances)[:, :, None]).reshape(-1, len(ridge))
        likelihood = np.log(chances[cases, chosen] + 1e-300).sum()
        return likelihood, total - means.sum(0), weighted.T @ weighted - means.T @ means

    return _maximised(objective, ridge, start)


def fit_cox(
    design: np.ndarray,
    times: np.ndarray,
    events: np.ndarray,
    ridge: np.ndarray,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Likewise, by the partial likelihood with Breslow's ties. `design` is [cases, coefficients]."""
    order = (-times).argsort(kind="stable")
    design, times, events = design[order], -times[order], events[order] > 0
    last, first = np.searchsorted(times, times, "right") - 1, np.searchsorted(times, times)

    def objective(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        scores = design @ coefficients
        risks = np.exp((scores := scores - scores.max()).clip(-600))
        at_risk = risks.cumsum()[last]
        means = ((risks[:, None] * design).cumsum(0)[last] / at_risk[:, None])[events]
        expected = risks * (events / at_risk)[::-1].cumsum()[::-1][first]  # events, of each case
        information = (design.T * expected) @ design - means.T @ means
        return (scores - np.log(at_risk))[events].sum(), (events - expected) @ design, information

    return _maximised(objective, ridge, start)


def normal_draws(
    mean: np.ndarray, precision: np.ndarray, count: int, random: "np.random.Generator"
) -> np.ndarray:
    """[count, coefficients]"""
    return (
        mean + np.linalg.solve(np.linalg.cholesky(precision).T, random.standard_normal((len(mean), count))).T
    )


def _maximised(
    objective: Objective, ridge: np.ndarray, start: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    def penalised(at: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, information = objective(at)
        return value - ridge @ at**2 / 2, gradient - ridge * at, information + np.diag(ridge)

    at = np.zeros(len(ridge)) if start is None else start
    value, gradient, precision = penalised(at)
    for _ in range(_STEPS):
        step = np.linalg.solve(precision, gradient)
        if gradient @ step < _TOLERANCE:
            break
        for _ in range(_HALVINGS):
            if (tried := penalised(at + step))[0] > value:
                break
            step /= 2
        at, (value, gradient, precision) = at + step, tried
    return at, precision
