"""A quicker way to the cells' means, for models of large tables.

From a bank entry, a row can need hundreds of steps. A small network, taught by the training rows' posteriors,
guesses a start from which a few dozen do. `fit` keeps this only where held-out cells show it to be as
accurate, and a row unlike those that it was checked on goes the usual way.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..checks import whole_number
from ..data.schema import Schema
from ..kernels.backends import select_steps
from ..kernels.latents import POINT, STILL, LatentRule, Latents
from ..kernels.philox import Stream
from ..kernels.randomness import generator
from ..kernels.steps import DecoderAdam, Problem
from ..kernels.threads import in_parallel
from ..model.bank import refinement_weight
from ..model.decoders import Columns
from ..model.encoder import Encoder, empty_encoder, new_encoder
from ..model.likelihoods import Prediction, encode, expected
from ..model.member import Member, falling
from ..model.settings import Settings
from .means import ensemble_expectations, ensemble_means, in_user_units, rows_of

LEAST_ROWS = 65_536
LEAST_CHECKED_ROWS = 1024
_MOST_INPUTS = 2000  # two for each number and one for each class; with more, the network is no longer small
_WIDTHS = (128, 128)
_LESSONS, _LESSON_ROWS, _BATCH, _RATE = 128, 8192, 256, 8e-3
_MOST_HIDDEN = 0.3  # of a row's observed cells, in a lesson
_RATES = (0.05, 0.15)
_AS_GOOD = 1.01
_UNUSUAL = 0.002  # the share of checked rows that sets each limit
_BLOCK = 2048  # rows


@dataclass(frozen=True)
class Route:
    members: int  # how many take part
    entries: int  # of each one's bank, which still serves a row that many entries explain
    steps: int
    rate: float
    least_cells: float = 0  # observed in a row
    least_fit: float = -1e30  # their mean log-likelihood at the end

    def __post_init__(self) -> None:
        """It may come from a file."""
        for name, least, most in (("members", 1, 2), ("entries", 0, 2**20), ("steps", 1, 1000)):
            whole_number(name, getattr(self, name), least, most)
        if not (0 < self.rate <= 1 and abs(self.least_cells) <= 1e30 and abs(self.least_fit) <= 1e30):
            raise ValueError(f"{self} is out of range")


@dataclass(frozen=True, eq=False)
class Shortcut:
    route: Route
    members: list[Member]
    starters: list[Encoder]  # for the first members

    def __post_init__(self) -> None:
        if len(self.starters) != self.route.members:
            raise ValueError("the shortcut needs more members than there are")

    def expectations(self, x: Tensor, hashes: Tensor) -> Tensor:
        """As `ensemble_expectations`."""
        rows, fit = self.attempt(x, hashes)
        usual = (fit >= self.route.least_fit) & (_cells(x) >= self.route.least_cells)
        for odd in (~usual).nonzero()[:, 0].split(_block(x)) if not usual.all() else ():
            rows[odd] = ensemble_expectations(self.members, x[odd], hashes[odd])
        return rows

    def attempt(self, x: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """Every row's expectation, and how well the worst member fits its observed cells."""
        taking_part = self._taking_part

        def block(rows: slice) -> tuple[Tensor, Tensor]:
            found = [self._expect(member, starter, x[rows], hashes[rows]) for member, starter in taking_part]
            means, log_liks = map(torch.stack, zip(*found, strict=True))
            origin = self.members[0].origin  # so that a constant stays exact
            return origin + (means - origin).mean(0), log_liks.amin(0)

        step = _block(x)
        blocks = in_parallel(block, [slice(start, start + step) for start in range(0, len(x), step)])
        rows, log_lik = map(torch.cat, zip(*blocks, strict=True))
        return rows, log_lik / _cells(x).clamp(min=1)

    @cached_property
    def _taking_part(self) -> list[tuple[Member, Encoder]]:
        smaller = (replace(each, bank=each.bank.first(max(self.route.entries, 1))) for each in self.members)
        return list(zip(smaller, self.starters, strict=False))

    def _expect(self, member: Member, starter: Encoder, x: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor]:
        """The steps have no noise and no prior: the start and their small number hold the row in place."""
        rows, factors = torch.arange(len(x), device=x.device), falling(self.route.steps)
        problem = Problem(member.decoder, x, Latents(_guess(member, starter, x), POINT), 1, Stream(0, 0, 0))
        rule = LatentRule(self.route.rate, prior=False, learn_std=False, betas=(0.7, 0.9))
        member.steps.infer_steps(problem, rows, factors, rule)
        log_lik = member.steps.infer_steps(problem, rows, factors[:1], STILL)
        means = expected(
            member.transform, member.decoder, Prediction.of(member.decoder(problem.latents.mean))
        )
        if self.route.entries:
            attention = member.attend(x, hashes, x.new_empty(len(x), 0), means=True)
            means = in_user_units(member, attention.mean).lerp(
                means, refinement_weight(attention)[:, None].double()
            )
        return means, log_lik


def empty_starter(member: Member) -> Encoder:
    return empty_encoder(*_layout(member))


def is_worth_trying(settings: Settings, rows: int, schema: Schema) -> bool:
    """It takes some seconds, which a run of given epochs should not spend unasked."""
    plain = settings.prior and settings.inference != "encoder" and settings.effort != "best"
    inputs = 2 * len(schema.numeric) + sum(schema.classes)
    return plain and settings.epochs is None and rows >= LEAST_ROWS and inputs <= _MOST_INPUTS


def find_shortcut(
    members: list[Member], problems: list[Problem], truth: Tensor, cells: Tensor, hashes: Tensor
) -> Shortcut | None:
    """The quickest route that fills the hidden `cells` of `truth` as well as the usual way does, if any."""
    transform = members[0].transform
    x, starters = encode(transform, truth.masked_fill(cells, math.nan)), list[Encoder]()

    def error(rows: Tensor) -> float:
        """The columns' root mean squares in the model's units, averaged."""
        numbers = (
            transform.forward(rows[:, : transform.columns]) - transform.forward(truth[:, : transform.columns])
        ).clamp(-4, 4)
        apart = torch.cat([numbers, (rows != truth)[:, transform.columns :]], dim=1)
        return float(apart.square().where(cells, math.nan).nanmean(0).sqrt().nanmean())

    goal = _AS_GOOD * error(ensemble_means(members, x, hashes))
    for count, entries, steps in _ladder(len(members)):
        starters += in_parallel(lambda i: _teach(members[i], problems[i]), range(len(starters), count))
        tried = [Shortcut(Route(count, entries, steps, rate), members, starters[:count]) for rate in _RATES]
        attempts = [shortcut.attempt(x, hashes) for shortcut in tried]
        errors = [error(rows_of(members[0], means)) for means, _ in attempts]
        best = int(np.nan_to_num(errors, nan=math.inf).argmin())
        least_cells, least_fit = (float(each.quantile(_UNUSUAL)) for each in (_cells(x), attempts[best][1]))
        if errors[best] <= goal and abs(least_fit) <= 1e30:
            route = replace(tried[best].route, least_cells=least_cells, least_fit=least_fit)
            return replace(tried[best], route=route)
    return None


def _ladder(members: int) -> Iterator[tuple[int, int, int]]:
    """Members, entries and steps, the cheapest first."""
    both = min(members, 2)
    yield from dict.fromkeys([(1, 0, 24), (1, 4096, 24), (both, 4096, 24), (both, 8192, 48)])


def _teach(member: Member, trained: Problem) -> Encoder:
    """Least squares from rows, with yet more cells hidden, to their posteriors' means.

    The tile kernels do it, with the network as a decoder and the rows' features as latents that stay still.
    """
    random, x = generator(member.settings.seed, "starter", member.index), trained.x
    starter = new_encoder(*_layout(member), x, trained.latents, random)
    steps, optimizer = select_steps(member.ops, starter.network), DecoderAdam(starter.weights, _RATE)
    everyone = torch.arange(_LESSON_ROWS, device=x.device)
    factors = torch.linspace(1, 0, _LESSONS * _LESSON_ROWS // _BATCH, dtype=torch.float32, device="cpu")
    for own in factors.chunk(_LESSONS):
        rows = torch.from_numpy(random.integers(len(x), size=_LESSON_ROWS)).to(x.device)
        chance = random.random((_LESSON_ROWS, 1 + x.shape[1]), dtype=np.float32)
        hidden = torch.from_numpy(chance[:, 1:] < _MOST_HIDDEN * chance[:, :1]).to(x.device)
        features = Latents(starter.features(x[rows].masked_fill_(hidden, math.nan)), POINT)
        lesson = Problem(starter.network, trained.latents.mean[rows], features, 1, Stream(0, 0, 0))
        steps.train_step(lesson, everyone, _BATCH, own, STILL, optimizer)
    return starter


def _guess(member: Member, starter: Encoder, x: Tensor) -> Tensor:
    """On the tile kernels too, where a row's rounding does not depend on its neighbours."""
    targets, features = x.new_zeros(len(x), member.decoder.latent_dim), Latents(starter.features(x), POINT)
    problem = Problem(starter.network, targets, features, 1, Stream(0, 0, 0))
    rows = torch.arange(len(x), device=x.device)
    cells = select_steps(member.ops, starter.network).weigh_samples(problem, rows, cells=True).cells
    assert cells is not None
    return cells[:, 0]


def _layout(member: Member) -> tuple[Settings, Columns]:
    """With a fixed std, an encoder gives only means."""
    settings = replace(member.settings, hidden=_WIDTHS, activation="silu", posterior_std=1.0)
    return settings, Columns.of(member.decoder)


def _block(x: Tensor) -> int:
    return len(x) if x.is_cuda else _BLOCK


def _cells(x: Tensor) -> Tensor:
    return (~x.isnan()).sum(1).float()
