"""The start of the fit of `model.py`, from moments. It is in torch, like the normal that it rests on."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...data.ranks import ALONE
from ...data.tensors import CPU
from ...kernels.backends import select
from ...regressions.linear.normal import LEAST_RIDGE, NormalFit
from ..layout import Layout
from .calendar import Calendar
from .model import Parameters, StateModel
from .scales import Scales

MOST_FEATURES = 192
MOST_EFFECTS, _MOST_DRIFTS = 32, 24
LEAST_NOISE = 1e-4  # of a feature's variance
_LEAST_LEFT = 0.01  # of the variance along any direction, for the noise at the start
_CALENDAR_RIDGE = 5.0  # rows
_BRIEF = 0.3  # steps; the lifetime with which a passing component starts
_MOST_SLOPES, _FIRST_SLOPE = 8, 0.3  # components for random slopes; their loadings at the start, in stds


def with_slopes(model: StateModel, course: int, varying: np.ndarray) -> StateModel:
    """With loadings for so many terms, and with new components that load only on the trend."""
    if course == 1:
        return model
    lasting = model.loadings[0, np.isinf(model.lifetimes)] * varying
    spread = torch.from_numpy(lasting.T @ lasting + model.noise * np.outer(varying, varying))
    variances, directions = leading(spread, 1e-6, _MOST_SLOPES)
    added = (0, len(variances))
    loadings = np.pad(model.loadings, ((0, course - 1), added, (0, 0)))
    loadings[1, len(model.lifetimes) :] = (_FIRST_SLOPE * directions * variances.sqrt()[:, None]).numpy()
    lifetimes = np.pad(model.lifetimes, added, constant_values=math.inf)
    levels = np.pad(model.levels, added, constant_values=-1)
    return replace(model, loadings=loadings, lifetimes=lifetimes, levels=levels)


def most_shared(features: Scales, values: np.ndarray, layout: Layout) -> Scales:
    if len(features) <= MOST_FEATURES:
        return features
    x = torch.from_numpy(features.encode(values[layout.order]))
    agreement = (x[1:] * x[:-1]).nanmean(0).nan_to_num()
    return features.subset(agreement.topk(MOST_FEATURES).indices.sort().values.numpy())


def start(features: Scales, x: Tensor, terms: Tensor, layout: Layout, calendar: Calendar) -> StateModel:
    """The components are the directions in which the rows of a group, or consecutive rows, agree most."""
    used = ~x.isnan().all(1)
    x = torch.cat([x, terms[:, terms.std(0, correction=0) > 0]], dim=1)  # or the gaps would flatten the trend
    fit = NormalFit(select("auto", CPU), x, ALONE)
    normal = fit.converged(fit.start(), LEAST_RIDGE if fit.has_enough_rows else len(features) / 4)
    x = normal.given(select("auto", CPU), x[used]).mean[:, : len(features)]
    terms, layout = terms[used], layout.take(used.numpy())
    effects = torch.linalg.solve(ridged(terms.T @ terms, calendar), terms.T @ x)
    x = x - terms @ effects
    identity = torch.eye(x.shape[1]).double()
    root = torch.linalg.cholesky(x.T @ x / len(x) + LEAST_NOISE * identity)
    x = torch.linalg.solve_triangular(root, x.T, upper=False).T  # white

    loadings, levels = x[:0], []
    for level, outer in enumerate(layout.outer):
        between, chance = _between(x, torch.from_numpy(outer.members))
        most = min(MOST_EFFECTS // len(layout.outer), int(outer.members.max()))
        shares, directions = leading(between - loadings.T @ loadings, chance, most)
        loadings = torch.cat([loadings, directions * shares.clamp(max=0.999).sqrt()[:, None]])
        levels += [level - len(layout.outer)] * len(shares)
    lifetimes = x.new_full((len(loadings),), math.inf)

    if len(steps := layout.steps[np.isfinite(layout.steps)]):
        # Drift is measured against the spread within groups, which may be a small part of the whole.
        left, axes = torch.linalg.eigh(identity - loadings.T @ loadings)
        within = axes * left.clamp(min=_LEAST_LEFT).sqrt()
        white = within.inverse()
        first, second = (
            white @ (_lagged(x, layout, lag) - loadings.T @ loadings) @ white.T for lag in (1, 2)
        )
        near, directions = leading(first, 2 / math.sqrt(len(steps)), _MOST_DRIFTS)
        near, far = near.clamp(max=0.999), ((directions @ second) * directions).sum(1).clamp(min=1e-9)
        # With a share s of the variance and a correlation r at one step, these are s r and s r².
        shares = (near.square() / far).clamp(
            near + 0.1 * (1 - near) * near, near + 0.9 * (1 - near) * near.sqrt()
        )
        loadings = torch.cat([loadings, directions @ within.T * shares.sqrt()[:, None]])
        lifetimes = torch.cat([lifetimes, float(np.median(steps)) / (shares / near).log()])
        # Rows of one time may also share what the next time does not.
        between, chance = _between(x, torch.from_numpy(layout.states))
        shares, directions = leading(between - loadings.T @ loadings, 2 * chance, _MOST_DRIFTS - len(near))
        loadings = torch.cat([loadings, directions * shares.clamp(max=0.999).sqrt()[:, None]])
        lifetimes = torch.cat([lifetimes, torch.full_like(shares, _BRIEF * float(np.median(steps)))])
    left, axes = torch.linalg.eigh(identity - loadings.T @ loadings)
    noise = root @ (axes * left.clamp(min=_LEAST_LEFT)) @ axes.T @ root.T + LEAST_NOISE * identity
    places = np.array(levels + [-1] * (len(lifetimes) - len(levels)), np.int64)
    loadings = (loadings @ root.T)[None]
    parameters = Parameters(effects.numpy(), loadings.numpy(), lifetimes.numpy())
    return StateModel(features, calendar, *parameters, places, noise.numpy(), identity.numpy())


def _between(x: Tensor, members: Tensor) -> tuple[Tensor, float]:
    """The covariance of two rows of one set, and the size that chance would give it if they were white."""
    sizes = members.bincount().double()[:, None]
    sums, pairs = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, members, x), max(len(x) - len(sizes), 1)
    between = (sums.T @ (sums / sizes) - x.T @ (x / sizes[members])) / pairs
    return between, math.sqrt(2 * len(sizes)) / pairs


def leading(matrix: Tensor, chance: float, most: int) -> tuple[Tensor, Tensor]:
    """The greatest eigenvalues that exceed what `chance` would give, and their vectors as rows."""
    values, vectors = (each.flip(-1) for each in torch.linalg.eigh(matrix))
    count = min(int((values > chance).sum()), most)
    return values[:count], vectors[:, :count].T


def _lagged(x: Tensor, layout: Layout, lag: int) -> Tensor:
    """The covariance of states that are `lag` apart, from the mean of each one's rows."""
    states = torch.from_numpy(layout.states)
    sizes = states.bincount()[:, None]
    x = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, states, x) / sizes
    runs = np.isinf(layout.steps).cumsum()
    linked = torch.from_numpy(runs[lag:] == runs[:-lag])
    product = x[lag:][linked].T @ x[:-lag][linked] / max(int(linked.sum()), 1)
    return (product + product.T) / 2


def ridged(gram: Tensor, calendar: Calendar) -> Tensor:
    """Its first inputs are the terms."""
    ridge, is_cycle = gram.new_full((len(gram),), LEAST_RIDGE), torch.tensor(calendar.is_cycle)
    ridge[: len(is_cycle)][is_cycle] = _CALENDAR_RIDGE
    return gram + ridge.diag()
