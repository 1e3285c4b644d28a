"""Fits the model of `model.py`: a start from moments, stochastic EM, and then draws of its parameters."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.memory import CPU
from ...data.ranks import ALONE
from ...kernels.backends import select
from ...regressions.linear.normal import LEAST_RIDGE, NormalFit, are_rare
from ..layout import Layout
from .calendar import LINE, Calendar, cycles_in, knots_in, period_of
from .model import Parameters, StateModel, StatePosterior, correlations
from .scales import Scales, straightened
from .seasons import find_seasons

MOST_FEATURES = 192
_MOST_EFFECTS, _MOST_DRIFTS, _MOST_CONTEXT = 32, 24, 32
_LEAST_STEPS, _MOST_STEPS, _WORK = 24, 120, 2e7  # steps x rows x features x components; half are averaged
_CALENDAR_RIDGE = 5.0  # rows
_LEAST_NOISE = 1e-4  # of a feature's variance
_LEAST_LEFT = 0.01  # of the variance along any direction, for the noise at the start
_LEAST_SIGNAL = 0.01  # of the noise's variance along a context column
_BRIEF = 0.3  # steps; the lifetime with which a passing component starts
_MOST_KNOTS, _GROUPS_PER_KNOT, _ROWS_PER_SLOPE = 6, 10, 10
_MOST_SLOPES, _FIRST_SLOPE = 8, 0.3  # components for random slopes; their loadings at the start, in stds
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
    features = straightened(_most_shared(features, values, layout), values, layout)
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
    model = _with_slopes(_start(features, x, terms, layout, calendar), course, varying)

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
    """With knots where there are groups enough, and the number of terms in which a group has its own course."""
    groups = int(layout.members.max()) + 1
    if groups < 3 or not layout.usual_step < np.inf:
        return calendar, 1
    room = len(layout.times) // (_ROWS_PER_SLOPE * min(2 * features, _MOST_EFFECTS)) - LINE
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


def _with_slopes(model: StateModel, course: int, varying: Tensor) -> StateModel:
    """With loadings for so many terms, and with new components that load only on the trend."""
    if course == 1:
        return model
    lasting = model.loadings[0, model.lifetimes.isinf()] * varying
    variances, directions = _leading(
        lasting.T @ lasting + model.noise * varying.outer(varying), 1e-6, _MOST_SLOPES
    )
    loadings = torch.nn.functional.pad(model.loadings, (0, 0, 0, len(variances), 0, course - 1))
    loadings[1, len(model.lifetimes) :] = _FIRST_SLOPE * directions * variances.sqrt()[:, None]
    lifetimes = torch.cat([model.lifetimes, torch.full_like(variances, math.inf)])
    levels = torch.nn.functional.pad(model.levels, (0, len(variances)), value=-1)
    return replace(model, loadings=loadings, lifetimes=lifetimes, levels=levels)


def _most_shared(features: Scales, values: Tensor, layout: Layout) -> Scales:
    if len(features) <= MOST_FEATURES:
        return features
    x = features.encode(values[layout.order])
    agreement = (x[1:] * x[:-1]).nanmean(0).nan_to_num()
    return features.subset(agreement.topk(MOST_FEATURES).indices.sort().values)


def _start(features: Scales, x: Tensor, terms: Tensor, layout: Layout, calendar: Calendar) -> StateModel:
    """The components are the directions in which the rows of a group, or consecutive rows, agree most."""
    used = ~x.isnan().all(1)
    x = torch.cat([x, terms[:, terms.std(0, correction=0) > 0]], dim=1)  # or the gaps would flatten the trend
    fit = NormalFit(select("auto", CPU), x, ALONE)
    normal = fit.converged(fit.start(), LEAST_RIDGE if fit.has_enough_rows else len(features) / 4)
    x = normal.given(select("auto", CPU), x[used]).mean[:, : len(features)]
    terms, layout = terms[used], layout.take(used.numpy())
    effects = torch.linalg.solve(_ridged(terms.T @ terms, calendar), terms.T @ x)
    x = x - terms @ effects
    identity = torch.eye(x.shape[1]).double()
    root = torch.linalg.cholesky(x.T @ x / len(x) + _LEAST_NOISE * identity)
    x = torch.linalg.solve_triangular(root, x.T, upper=False).T  # white

    loadings, levels = x[:0], []
    for level, outer in enumerate(layout.outer):
        between, chance = _between(x, outer.members)
        most = min(_MOST_EFFECTS // len(layout.outer), int(outer.members.max()))
        shares, directions = _leading(between - loadings.T @ loadings, chance, most)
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
    places = torch.tensor(levels + [-1] * (len(lifetimes) - len(levels)), dtype=torch.int64)
    return StateModel(
        features, calendar, effects, (loadings @ root.T)[None], lifetimes, places, noise, identity
    )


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
    root = torch.linalg.cholesky(_ridged(inputs.T @ inputs / copies, model.calendar))
    slopes = torch.cholesky_solve(inputs.T @ (mean + residuals) / copies, root)
    if draws:
        errors = _normals(random, *slopes.shape) @ torch.linalg.cholesky(model.noise).T
        slopes += torch.linalg.solve_triangular(root.T, errors, upper=True)
    residuals += mean - inputs @ slopes
    noise = (residuals.T @ residuals + doubt) / len(inputs) + _LEAST_NOISE * torch.eye(x.shape[1]) / 10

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


def _ridged(gram: Tensor, calendar: Calendar) -> Tensor:
    """Its first inputs are the terms."""
    ridge, is_cycle = gram.new_full((len(gram),), LEAST_RIDGE), torch.tensor(calendar.is_cycle)
    ridge[: len(is_cycle)][is_cycle] = _CALENDAR_RIDGE
    return gram + ridge.diag()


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
    sizes, axes = _leading(signal * scale.outer(scale), _LEAST_SIGNAL, _MOST_CONTEXT)
    return (axes * scale).T / sizes.sqrt()
