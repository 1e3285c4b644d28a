"""Fits the model of `model.py` by stochastic EM, and then draws its parameters."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.ranks import ALONE
from ...data.tensors import CPU
from ...kernels.backends import select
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
_RESCALINGS = 2 ** torch.linspace(-1, 1, 9, dtype=torch.float64)[:, None, None]  # tried on each lifetime


def fit_states(
    features: Scales,
    values: Tensor,
    layout: Layout,
    is_date: bool,
    varying: Tensor,
    random: np.random.Generator,
) -> StateModel:
    """`varying` flags the columns that vary within groups. The others need no context."""
    is_rare = are_rare(features.encode(values), ALONE)
    if not is_rare.all():
        features = features.subset((~is_rare).nonzero()[:, 0])
    features = straightened(most_shared(features, values, layout), values, layout)
    x, varying = features.encode(values), varying[features.linear.column]
    calendar = Calendar(period_of(layout), cycles=cycles_in(layout) if is_date else ())
    # A row that shows nothing of its own, as after dropout, would only slow EM down.
    is_used = ~x[:, varying].isnan().all(1).numpy()
    is_used[layout.first_rows[~layout.follows]] = True
    x, layout = x[is_used], layout.take(is_used)
    calendar, course = _with_course(calendar, layout, len(features))
    calendar = replace(
        calendar, seasons=find_seasons(_residuals(x[:, varying], calendar.terms(layout)), layout, is_date)
    )
    terms = calendar.terms(layout)
    model = with_slopes(start(features, x, terms, layout, calendar), course, varying)

    affordable = _WORK / max(len(x) * model.loadings[0].numel(), 1)
    count, draws = (int(np.clip(affordable, _LEAST_STEPS, most)) for most in (_MOST_STEPS, _MOST_DRAWS))
    steps = []
    for _ in range(count if len(model.lifetimes) else 0):
        steps.append(model := _step(model, x, terms, layout, random, draws=False))
    if late := steps[count // 2 :]:
        means: dict[str, Any] = {
            name: torch.stack([getattr(each, name) for each in late]).mean(0)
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


def _residuals(x: Tensor, terms: Tensor) -> np.ndarray:
    """Of each feature's own regression on the terms."""
    residuals = x.clone()
    for cells in residuals.T:
        seen = terms[~cells.isnan()]
        gram = seen.T @ seen + LEAST_RIDGE * torch.eye(terms.shape[1])
        cells -= terms @ torch.linalg.solve(gram, seen.T @ cells[~cells.isnan()])
    return residuals.numpy()


def _step(
    model: StateModel, x: Tensor, terms: Tensor, layout: Layout, random: np.random.Generator, draws: bool
) -> StateModel:
    """In EM, the states are drawn as an antithetic pair, and the gaps given those are integrated out.

    If it `draws`, it is a step of data augmentation, which draws the gaps and the parameters too.
    """
    known, course, lasting = terms.shape[1], len(model.loadings), model.lifetimes.isinf()
    posterior = StatePosterior(model, x, terms, layout)
    departure = posterior.departures(_normals(random, 1, *posterior.mean.shape))
    states = posterior.mean + (
        departure if draws else torch.cat([departure, -departure])
    )  # [copies, states, components]
    copies, own = len(states), states[:, layout.states].flatten(0, 1)
    terms = terms.repeat(copies, 1)
    inputs = torch.cat([terms, own, (terms[:, 1:course, None] * own[:, None, lasting]).flatten(1)], dim=1)
    mean = terms @ model.effects + model.shared(own, terms)
    residuals, doubt = _completed(model, x.repeat(copies, 1) - mean, random if draws else None)
    root = torch.linalg.cholesky(ridged(inputs.T @ inputs / copies, model.calendar))
    slopes = torch.cholesky_solve(inputs.T @ (mean + residuals) / copies, root)
    if draws:
        errors = _normals(random, *slopes.shape) @ torch.linalg.cholesky(model.noise).T
        slopes += torch.linalg.solve_triangular(root.T, errors, upper=True)
    residuals += mean - inputs @ slopes
    noise = (residuals.T @ residuals + doubt) / len(inputs) + LEAST_NOISE * torch.eye(x.shape[1]) / 10

    effects, loadings = slopes[:known].clone(), torch.zeros_like(model.loadings)
    loadings[0] = slopes[known : known + len(lasting)]
    loadings[1:, lasting] = slopes[known + len(lasting) :].view(course - 1, int(lasting.sum()), x.shape[1])
    # Parameter expansion (Liu, Rubin and Wu, 1998): the states' own mean and spread go into the parameters.
    for level in model.levels[lasting].unique().tolist():
        chosen, firsts = lasting & (model.levels == level), torch.from_numpy(~layout.follows_within[level])
        centre, spread = _moments(states[:, firsts][:, :, chosen].flatten(0, 1), random if draws else None)
        effects[:course] += centre @ loadings[:, chosen]
        loadings[:, chosen] = spread @ loadings[:, chosen]
    lifetimes = model.lifetimes.clone()
    if not lasting.all():
        lifetimes[~lasting], variances = _likeliest_lifetimes(
            states[:, :, ~lasting], lifetimes[~lasting], layout
        )
        loadings[0, ~lasting] *= variances.sqrt()[:, None]
    return replace(model, effects=effects, loadings=loadings, lifetimes=lifetimes, noise=noise)


def _normals(random: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(random.standard_normal(shape))


def _completed(
    model: StateModel, residuals: Tensor, random: np.random.Generator | None
) -> tuple[Tensor, Tensor | float]:
    """With the gaps' means and the sum of their covariances, or else with draws."""
    completed, _, extra = select("auto", CPU).condition(
        model.precision, residuals, "factor" if random else "covariance"
    )
    assert extra is not None
    if not random:
        return completed, extra
    return completed.index_add_(
        0, residuals.isnan().nonzero()[:, 0], extra * _normals(random, len(extra), 1)
    ), 0.0


def _moments(effects: Tensor, random: np.random.Generator | None) -> tuple[Tensor, Tensor]:
    """The mean and the covariance's root of `effects` [groups, components], or a draw of those."""
    (groups, size), centre = effects.shape, effects.mean(0)
    root = _root((effects - centre).T @ (effects - centre) / max(groups - 1, 1))
    if not random:
        return centre, root
    # Inverse Wishart, whose mean would be infinite with too few degrees of freedom.
    freedom = max(groups - 1, size + 2)
    factor = (
        _normals(random, size, size).tril(-1)
        + torch.from_numpy(random.chisquare(freedom - np.arange(size))).sqrt().diag()
    )
    root = _root(freedom * root @ torch.cholesky_inverse(factor) @ root)
    return centre + root @ _normals(random, size) / math.sqrt(groups), root


def _root(covariance: Tensor) -> Tensor:
    sizes, axes = torch.linalg.eigh(covariance)
    return (axes * sizes.clamp(min=1e-6).sqrt()) @ axes.T


def _likeliest_lifetimes(states: Tensor, lifetimes: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Also the components' variances under them."""
    tried = lifetimes * _RESCALINGS  # [tries, 1, components]
    rho = correlations(tried, torch.full((len(lifetimes),), -1), layout)  # [tries, states, components]
    left = (1 - rho) * (1 + rho)
    variances = torch.stack(
        [(each - rho * each.roll(1, 0)).square_().div_(left).mean(1) for each in states]
    ).mean(0)
    best = (variances.log() + left.log().mean(1)).argmin(0, keepdim=True)
    return tried[:, 0].gather(0, best)[0], variances.gather(0, best)[0]


def _axes(model: StateModel, terms: Tensor, wanted: Tensor) -> Tensor:
    """The principal axes of the context of the `wanted` features, each measured against its noise."""
    calendar = (terms - terms.mean(0)) @ model.effects
    course = terms[:, : len(model.loadings)]
    shared = torch.einsum("ab,akf,bkg->fg", course.T @ course, model.loadings, model.loadings)
    signal = (shared + calendar.T @ calendar) / len(terms)
    scale = wanted / model.noise.diagonal().sqrt()
    sizes, axes = leading(signal * scale.outer(scale), _LEAST_SIGNAL, _MOST_CONTEXT)
    return (axes * scale).T / sizes.sqrt()
