"""Fits the model of `model.py` by stochastic EM, and then draws its parameters.

Sums over the rows are taken in torch, whose threads `fit` can keep idle. Those of NumPy's BLAS would spin.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...data.ranks import ALONE
from ...kernels.host import condition, product
from ...regressions.linear.normal import LEAST_RIDGE, are_rare
from ..layout import Layout
from .calendar import LINE, Calendar, cycles_in, knots_in, period_of
from .model import Parameters, StateModel, StatePosterior, correlations
from .scales import Scales, straightened
from .seasons import find_seasons
from .start import LEAST_NOISE, MOST_EFFECTS, leading, most_shared, ridged, start, with_slopes

_MOST_CONTEXT = 32
_LEAST_STEPS, _MOST_STEPS, _WORK = 24, 120, 2e7  # steps x rows x features x components; half are averaged
_LEAST_SIGNAL = 0.01  # of the noise's variance along a context column
_MOST_KNOTS, _GROUPS_PER_KNOT, _ROWS_PER_SLOPE = 6, 10, 10
_MOST_DRAWS, _MOST_SAMPLES = 256, 32  # steps of data augmentation, and those that are kept
_RESCALINGS = 2 ** np.linspace(-1, 1, 9)[:, None]  # tried on each lifetime


def fit_states(
    features: Scales,
    values: np.ndarray,
    layout: Layout,
    is_date: bool,
    varying: np.ndarray,
    random: np.random.Generator,
) -> StateModel:
    """`varying` flags the columns that vary within groups. The others need no context."""
    is_rare = are_rare(torch.from_numpy(features.encode(values)), ALONE).numpy()
    if not is_rare.all():
        features = features.subset(~is_rare)
    features = straightened(most_shared(features, values, layout), values, layout)
    x, varying = features.encode(values), varying[features.linear.column]
    calendar = Calendar(period_of(layout), cycles=cycles_in(layout) if is_date else ())
    # A row that shows nothing of its own, as after dropout, would only slow EM down.
    is_used = ~np.isnan(x[:, varying]).all(1)
    is_used[layout.first_rows[~layout.follows]] = True
    x, layout = x[is_used], layout.take(is_used)
    calendar, course = _with_course(calendar, layout, len(features))
    calendar = replace(
        calendar, seasons=find_seasons(_residuals(x[:, varying], calendar.terms(layout)), layout, is_date)
    )
    terms = calendar.terms(layout)
    model = start(features, torch.from_numpy(x), torch.from_numpy(terms), layout, calendar)
    model = with_slopes(model, course, varying)

    affordable = _WORK / max(len(x) * model.loadings[0].size, 1)
    count, draws = (int(np.clip(affordable, _LEAST_STEPS, most)) for most in (_MOST_STEPS, _MOST_DRAWS))
    steps = []
    for _ in range(count if len(model.lifetimes) else 0):
        steps.append(model := _step(model, x, terms, layout, random, draws=False))
    if late := steps[count // 2 :]:
        means: dict[str, Any] = {
            name: np.mean([getattr(each, name) for each in late], axis=0)
            for name in (*Parameters._fields, "noise")
        }
        model = replace(model, **means)
    samples, drawn = [], model
    for _ in range(draws):
        drawn = _step(drawn, x, terms, layout, random, draws=True)
        samples.append(Parameters(drawn.effects, drawn.loadings, drawn.lifetimes))
    kept = tuple(samples[:: -math.ceil(draws / _MOST_SAMPLES)])
    return replace(model, axes=_axes(model, terms, varying), samples=kept)


def _with_course(calendar: Calendar, layout: Layout, features: int) -> tuple[Calendar, int]:
    """With knots if there are groups enough, and the number of terms in which a group has its own course."""
    groups = int(layout.members.max()) + 1
    if groups < 3 or not layout.usual_step < np.inf:
        return calendar, 1
    room = len(layout.times) // (_ROWS_PER_SLOPE * min(2 * features, MOST_EFFECTS)) - LINE
    knots = knots_in(layout, max(min(_MOST_KNOTS, groups // _GROUPS_PER_KNOT, room), 0))
    return replace(calendar, knots=knots), LINE + len(knots)


def _residuals(x: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Of each feature's own regression on the terms."""
    residuals, inputs = torch.tensor(x), torch.from_numpy(terms)
    for cells in residuals.T:
        seen = inputs[~cells.isnan()]
        gram = seen.T @ seen + LEAST_RIDGE * torch.eye(terms.shape[1])
        cells -= inputs @ torch.linalg.solve(gram, seen.T @ cells[~cells.isnan()])
    return residuals.numpy()


def _step(
    model: StateModel,
    x: np.ndarray,
    terms: np.ndarray,
    layout: Layout,
    random: np.random.Generator,
    draws: bool,
) -> StateModel:
    """In EM, the states are drawn as an antithetic pair, and the gaps given those are integrated out.

    If it `draws`, it is a step of data augmentation, which draws the gaps and the parameters too.
    """
    known, course, lasting = terms.shape[1], len(model.loadings), np.isinf(model.lifetimes)
    posterior = StatePosterior(model, x, terms, layout)
    departure = posterior.departure(random.standard_normal(posterior.mean.shape))
    signs = [1] if draws else [1, -1]
    states = np.stack([posterior.mean + sign * departure for sign in signs])  # [copies, states, components]
    copies, own = len(states), np.concatenate(states.take(layout.states, axis=1))
    x, terms = np.tile(x, (copies, 1)), np.tile(terms, (copies, 1))
    inputs = np.hstack([terms, own, *(term[:, None] * own[:, lasting] for term in terms.T[1:course])])
    mean = product(terms, model.effects) + model.shared(own, terms)
    residuals, doubt = _completed(model, x - mean, random if draws else None)
    slopes, squares = _regression(model, inputs, mean + residuals, copies, random if draws else None)
    noise = (squares + doubt) / len(inputs) + LEAST_NOISE * np.eye(x.shape[1]) / 10

    effects, loadings = slopes[:known].copy(), np.zeros(model.loadings.shape)
    loadings[0] = slopes[known : known + len(lasting)]
    loadings[1:, lasting] = slopes[known + len(lasting) :].reshape(course - 1, lasting.sum(), x.shape[1])
    # Parameter expansion (Liu, Rubin and Wu, 1998): the states' own mean and spread go into the parameters.
    for level in np.unique(model.levels[lasting]):
        chosen, firsts = lasting & (model.levels == level), ~layout.follows_within[level]
        centre, spread = _moments(np.concatenate(states[:, firsts][:, :, chosen]), random if draws else None)
        effects[:course] += centre @ loadings[:, chosen]
        loadings[:, chosen] = spread @ loadings[:, chosen]
    lifetimes = model.lifetimes.copy()
    if not lasting.all():
        lifetimes[~lasting], variances = _likeliest_lifetimes(
            states[:, :, ~lasting], lifetimes[~lasting], layout
        )
        loadings[0, ~lasting] *= np.sqrt(variances)[:, None]
    return replace(model, effects=effects, loadings=loadings, lifetimes=lifetimes, noise=noise)


def _completed(
    model: StateModel, residuals: np.ndarray, random: np.random.Generator | None
) -> tuple[np.ndarray, np.ndarray | float]:
    """With the gaps' means and the sum of their covariances, or else with draws."""
    completed, _, extra = condition(model.precision, residuals, "factor" if random else "covariance")
    assert extra is not None
    if not random:
        return completed, extra
    extra *= random.standard_normal((len(extra), 1))
    rows = np.isnan(residuals).nonzero()[0]
    torch.from_numpy(completed).index_add_(0, torch.from_numpy(rows), torch.from_numpy(extra))
    return completed, 0.0


def _regression(
    model: StateModel, inputs: np.ndarray, x: np.ndarray, copies: int, random: np.random.Generator | None
) -> tuple[np.ndarray, np.ndarray]:
    """The slopes [inputs, features] or a draw of them, and the sum of the residuals' outer products."""
    design, targets = torch.from_numpy(inputs), torch.from_numpy(x)
    root = torch.linalg.cholesky(ridged(design.T @ design / copies, model.calendar))
    slopes = torch.cholesky_solve(design.T @ targets / copies, root)
    if random:
        noise_root = torch.linalg.cholesky(torch.from_numpy(model.noise))
        errors = torch.from_numpy(random.standard_normal(slopes.shape)) @ noise_root.T
        slopes += torch.linalg.solve_triangular(root.T, errors, upper=True)
    residuals = targets - design @ slopes
    return slopes.numpy(), (residuals.T @ residuals).numpy()


def _moments(effects: np.ndarray, random: np.random.Generator | None) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance's root of `effects` [groups, components], or a draw of those."""
    (groups, size), centre = effects.shape, effects.mean(0)
    centred = torch.from_numpy(effects - centre)
    root = _root(centred.T @ centred / max(groups - 1, 1))
    if not random:
        return centre, root.numpy()
    # Inverse Wishart, whose mean would be infinite with too few degrees of freedom.
    freedom = max(groups - 1, size + 2)
    factor = np.tril(random.standard_normal((size, size)), -1)
    np.fill_diagonal(factor, np.sqrt(random.chisquare(freedom - np.arange(size))))
    drawn = _root(freedom * root @ torch.cholesky_inverse(torch.from_numpy(factor)) @ root).numpy()
    return centre + drawn @ random.standard_normal(size) / math.sqrt(groups), drawn


def _root(covariance: torch.Tensor) -> torch.Tensor:
    sizes, axes = torch.linalg.eigh(covariance)
    return (axes * sizes.clamp(min=1e-6).sqrt()) @ axes.T


def _likeliest_lifetimes(
    states: np.ndarray, lifetimes: np.ndarray, layout: Layout
) -> tuple[np.ndarray, np.ndarray]:
    """Also the components' variances under them."""
    tried = lifetimes * _RESCALINGS  # [tries, components]
    states = np.ascontiguousarray(states.swapaxes(1, 2))  # NumPy is fast along the last axis only
    before = np.roll(states, 1, axis=2)
    variances, losses = np.empty((2, *tried.shape))
    for index, each in enumerate(tried):
        rho = correlations(each, layout.steps)  # [components, states]
        left = (1 - rho) * (1 + rho)
        variances[index] = ((states - rho * before) ** 2 / left).mean(2).mean(0)
        losses[index] = np.log(variances[index]) + np.log(left).mean(1)
    best = losses.argmin(0), np.arange(len(lifetimes))
    return tried[best], variances[best]


def _axes(model: StateModel, terms: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The principal axes of the context of the `wanted` features, each measured against its noise."""
    calendar = torch.from_numpy(product(terms - terms.mean(0), model.effects))
    course, loadings = torch.from_numpy(terms[:, : len(model.loadings)]), torch.from_numpy(model.loadings)
    shared = torch.einsum("ab,akf,bkg->fg", course.T @ course, loadings, loadings)
    signal = (shared + calendar.T @ calendar) / len(terms)
    scale = torch.from_numpy(wanted / np.sqrt(model.noise.diagonal()))
    sizes, axes = leading(signal * scale.outer(scale), _LEAST_SIGNAL, _MOST_CONTEXT)
    return ((axes * scale).T / sizes.sqrt()).numpy()
