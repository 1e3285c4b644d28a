"""Fits the model of `states.py`: a start from moments, and then stochastic EM."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.memory import CPU
from ..data.ranks import ALONE
from ..kernels.backends import select
from ..regressions.linear.normal import LEAST_RIDGE, NormalFit, are_rare
from .calendar import LINE, period_of, terms_of
from .layout import Layout
from .scales import Scales
from .states import StateModel, StatePosterior, correlations

MOST_FEATURES = 192
_MOST_EFFECTS, _MOST_DRIFTS, _MOST_CONTEXT = 32, 24, 32
_LEAST_STEPS, _MOST_STEPS, _WORK = 24, 120, 2e7  # steps x rows x features x components; half are averaged
_CALENDAR_RIDGE = 5.0  # rows
_LEAST_NOISE = 1e-4  # of a feature's variance
_LEAST_LEFT = 0.01  # of the variance along any direction, for the noise at the start
_LEAST_SIGNAL = 0.01  # of the noise's variance along a context column
_BRIEF = 0.3  # steps; the lifetime with which a passing component starts
_RESCALINGS = 2 ** torch.linspace(-1, 1, 9, dtype=torch.float64)[:, None, None]  # tried on each lifetime


def fit_states(
    features: Scales,
    values: Tensor,
    layout: Layout,
    cycles: tuple[str, ...],
    varying: Tensor,
    random: np.random.Generator,
) -> StateModel:
    """`varying` flags the columns that vary within groups. The others need no context."""
    is_rare = are_rare(features.encode(values), ALONE)
    if not is_rare.all():
        features = features.subset((~is_rare).nonzero()[:, 0])
    features = _most_shared(features, values, layout)
    x, terms = features.encode(values), terms_of(layout.times, cycles, period_of(layout.times))
    model = _start(features, x, terms, layout, cycles)
    count = int(np.clip(_WORK / max(len(x) * model.loadings.numel(), 1), _LEAST_STEPS, _MOST_STEPS))
    steps = []
    for _ in range(count if len(model.loadings) else 0):
        steps.append(model := _step(model, x, terms, layout, random))
    if late := steps[count // 2 :]:
        means: dict[str, Any] = {
            name: torch.stack([getattr(each, name) for each in late]).mean(0)
            for name in ("effects", "loadings", "lifetimes", "noise")
        }
        model = replace(model, **means)
    return replace(model, axes=_axes(model, terms, varying[features.linear.column]))


def _most_shared(features: Scales, values: Tensor, layout: Layout) -> Scales:
    if len(features) <= MOST_FEATURES:
        return features
    x = features.encode(values[layout.order])
    agreement = (x[1:] * x[:-1]).nanmean(0).nan_to_num()
    return features.subset(agreement.topk(MOST_FEATURES).indices.sort().values)


def _start(features: Scales, x: Tensor, terms: Tensor, layout: Layout, cycles: tuple[str, ...]) -> StateModel:
    """The components are the directions in which the rows of a group, or consecutive rows, agree most."""
    period, used = period_of(layout.times), ~x.isnan().all(1)
    x = torch.cat([x, terms[:, terms.std(0, correction=0) > 0]], dim=1)  # or the gaps would flatten the trend
    fit = NormalFit(select("auto", CPU), x, ALONE)
    normal = fit.converged(fit.start(), LEAST_RIDGE if fit.has_enough_rows else len(features) / 4)
    x = normal.given(select("auto", CPU), x[used]).mean[:, : len(features)]
    terms, layout = terms[used], layout.take(used.numpy())
    effects = _slopes(terms.T @ terms, terms.T @ x, terms.shape[1])
    x = x - terms @ effects
    identity = torch.eye(x.shape[1]).double()
    root = torch.linalg.cholesky(x.T @ x / len(x) + _LEAST_NOISE * identity)
    x = torch.linalg.solve_triangular(root, x.T, upper=False).T  # white

    between, chance = _between(x, layout.members)
    shares, directions = _leading(between, chance, min(_MOST_EFFECTS, int(layout.members.max())))
    loadings, lifetimes = (
        directions * shares.clamp(max=0.999).sqrt()[:, None],
        torch.full_like(shares, math.inf),
    )

    if len(steps := layout.steps[np.isfinite(layout.steps)]):
        # Drift is measured against the spread within groups, which may be a small part of the whole.
        left, axes = torch.linalg.eigh(identity - loadings.T @ loadings)
        within = axes * left.clamp(min=_LEAST_LEFT).sqrt()
        white = within.inverse()
        first, second = (
            white @ (_lagged(x, layout, lag) - loadings.T @ loadings) @ white.T for lag in (1, 2)
        )
        near, directions = _leading(first, 2 / math.sqrt(len(steps)), _MOST_DRIFTS)
        near, far = near.clamp(max=0.999), ((directions @ second) * directions).sum(1).clamp(min=1e-9)
        # With a share s of the variance and a correlation r at one step, these are s r and s r².
        shares = (near.square() / far).clamp(
            near + 0.1 * (1 - near) * near, near + 0.9 * (1 - near) * near.sqrt()
        )
        loadings = torch.cat([loadings, directions @ within.T * shares.sqrt()[:, None]])
        lifetimes = torch.cat([lifetimes, float(np.median(steps)) / (shares / near).log()])
        # Rows of one time may also share what the next time does not.
        between, chance = _between(x, layout.states)
        shares, directions = _leading(between - loadings.T @ loadings, 2 * chance, _MOST_DRIFTS - len(near))
        loadings = torch.cat([loadings, directions * shares.clamp(max=0.999).sqrt()[:, None]])
        lifetimes = torch.cat([lifetimes, torch.full_like(shares, _BRIEF * float(np.median(steps)))])
    left, axes = torch.linalg.eigh(identity - loadings.T @ loadings)
    noise = root @ (axes * left.clamp(min=_LEAST_LEFT)) @ axes.T @ root.T + _LEAST_NOISE * identity
    return StateModel(features, cycles, period, effects, loadings @ root.T, lifetimes, noise, identity)


def _between(x: Tensor, members: Tensor) -> tuple[Tensor, float]:
    """The covariance of two rows of one set, and the size that chance would give it if they were white."""
    sizes = members.bincount().double()[:, None]
    sums, pairs = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, members, x), max(len(x) - len(sizes), 1)
    between = (sums.T @ (sums / sizes) - x.T @ (x / sizes[members])) / pairs
    return between, math.sqrt(2 * len(sizes)) / pairs


def _leading(matrix: Tensor, chance: float, most: int) -> tuple[Tensor, Tensor]:
    """The greatest eigenvalues that exceed what `chance` would give, and their vectors as rows."""
    values, vectors = (each.flip(-1) for each in torch.linalg.eigh(matrix))
    count = min(int((values > chance).sum()), most)
    return values[:count], vectors[:, :count].T


def _lagged(x: Tensor, layout: Layout, lag: int) -> Tensor:
    """The covariance of states that are `lag` apart, from the mean of each one's rows."""
    sizes = layout.states.bincount()[:, None]
    x = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, layout.states, x) / sizes
    runs = np.isinf(layout.steps).cumsum()
    linked = torch.from_numpy(runs[lag:] == runs[:-lag])
    product = x[lag:][linked].T @ x[:-lag][linked] / max(int(linked.sum()), 1)
    return (product + product.T) / 2


def _step(
    model: StateModel, x: Tensor, terms: Tensor, layout: Layout, random: np.random.Generator
) -> StateModel:
    """States are drawn, as an antithetic pair. The gaps given those are integrated out."""
    ops, known = select("auto", CPU), terms.shape[1]
    posterior = StatePosterior(model, x - terms @ model.effects, layout)
    departure = posterior.departures(torch.from_numpy(random.standard_normal((1, *posterior.mean.shape))))
    states = posterior.mean + torch.cat([departure, -departure])  # [2, states, components]
    inputs = torch.cat([terms.repeat(2, 1), states[:, layout.states].flatten(0, 1)], dim=1)
    mean = inputs @ torch.cat([model.effects, model.loadings])
    residuals, _, doubt = ops.condition(model.precision, x.repeat(2, 1) - mean, "covariance")
    assert doubt is not None
    slopes = _slopes(inputs.T @ inputs / 2, inputs.T @ (mean + residuals) / 2, known)
    residuals += mean - inputs @ slopes
    noise = (residuals.T @ residuals + doubt) / len(inputs) + _LEAST_NOISE * torch.eye(x.shape[1]) / 10

    # Parameter expansion (Liu, Rubin and Wu, 1998): the states' own mean and spread go into the parameters.
    effects, loadings, lasting = slopes[:known].clone(), slopes[known:].clone(), model.lifetimes.isinf()
    if lasting.any():
        own = states[:, torch.from_numpy(~layout.follows)][:, :, lasting].flatten(0, 1)
        effects[0] += own.mean(0) @ loadings[lasting]
        sizes, axes = torch.linalg.eigh(torch.atleast_2d(own.T.cov()))
        loadings[lasting] = (axes * sizes.clamp(min=1e-6).sqrt()) @ axes.T @ loadings[lasting]
    lifetimes = model.lifetimes.clone()
    if not lasting.all():
        lifetimes[~lasting], variances = _likeliest_lifetimes(
            states[:, :, ~lasting], lifetimes[~lasting], layout
        )
        loadings[~lasting] *= variances.sqrt()[:, None]
    return replace(model, effects=effects, loadings=loadings, lifetimes=lifetimes, noise=noise)


def _slopes(gram: Tensor, products: Tensor, terms: int) -> Tensor:
    ridge = gram.new_full((len(gram),), LEAST_RIDGE)
    ridge[LINE:terms] = _CALENDAR_RIDGE
    return torch.linalg.solve(gram + ridge.diag(), products)


def _likeliest_lifetimes(states: Tensor, lifetimes: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Also the components' variances under them."""
    tried = lifetimes * _RESCALINGS  # [tries, 1, components]
    rho = correlations(tried, layout)  # [tries, states, components]
    left = (1 - rho) * (1 + rho)
    variances = torch.stack(
        [(each - rho * each.roll(1, 0)).square_().div_(left).mean(1) for each in states]
    ).mean(0)
    best = (variances.log() + left.log().mean(1)).argmin(0, keepdim=True)
    return tried[:, 0].gather(0, best)[0], variances.gather(0, best)[0]


def _axes(model: StateModel, terms: Tensor, wanted: Tensor) -> Tensor:
    """The principal axes of the context of the `wanted` features, each measured against its noise."""
    calendar = (terms - terms.mean(0)) @ model.effects
    signal = model.loadings.T @ model.loadings + calendar.T @ calendar / len(terms)
    scale = wanted / model.noise.diagonal().sqrt()
    sizes, axes = _leading(signal * scale.outer(scale), _LEAST_SIGNAL, _MOST_CONTEXT)
    return (axes * scale).T / sizes.sqrt()
