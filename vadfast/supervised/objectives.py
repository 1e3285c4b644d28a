"""What training maximises: the likelihood of filled rows, or the K-sample bound."""

import copy
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ..kernels.likelihood import one_hot, score
from ..kernels.threads import in_parallel
from ..model.member import Member
from .network import Network
from .outcomes import Outcome
from .proposals import proposals_for
from .sampling import Noise, Samples, complete, noise_width, pick, propose, resampled

_CHUNK_CELLS = 1 << 20
_POOL_CELLS = 1 << 26
_PROPOSED_PER_KEPT = 4
_TRAINED_SAMPLES = 2
_SAMPLES_AT_ONCE = {"cpu": 1 << 12, "cuda": 1 << 18}  # rows x K, so that memory does not grow with K


@dataclass(frozen=True, eq=False)
class Task:
    x: Tensor  # [rows, columns] as the kernels take them
    y: Tensor  # float64 [rows], NaN where there is no label
    weights: Tensor  # [rows], whose mean over the labelled rows is 1
    missing: Tensor  # bool [rows, columns] as the user gave them, since some of the gaps in `x` are filled
    network: Network
    outcome: Outcome

    def forecast(self, filled: Tensor, rows: Tensor) -> Tensor:
        return self.outcome.forecast(self.network(filled, self.missing[rows]), self.y[rows])

    def log_lik(self, filled: Tensor, rows: Tensor) -> Tensor:
        """log p(y | x) for `filled` [..., rows, columns], or 0 for a row with no label."""
        y, outputs = self.y[rows], self.network(filled, self.missing[rows])
        known = ~y.isnan()
        return self.outcome.log_lik(outputs, y.where(known, self.outcome.placeholder)) * known


class Objective(ABC):
    """A generator's members take turns."""

    members = 1
    samples = 1  # for each row

    def __init__(self, task: Task) -> None:
        self.task = task

    def parameters(self, member: int) -> list[Tensor]:
        """What is trained beside the network."""
        return []

    def using(self, network: Network) -> Self:
        """For another network, with the same proposals, which take long to make."""
        other = copy.copy(self)
        other.task = replace(self.task, network=network)
        return other

    def __call__(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        """[rows] to be raised, times the rows' weights."""
        return self.task.weights[rows] * self.log_lik(rows, member, noise)

    def chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(max(1, _SAMPLES_AT_ONCE[rows.device.type] // self.samples))

    def losses(self, batches: list[Tensor], first_step: int, noise: Noise) -> Iterator[Iterable[Tensor]]:
        """For each of a few steps in turn, the parts of its batch's loss, computed as they are asked for."""
        for step, batch in enumerate(batches, first_step):
            member = step % self.members
            yield (-self(rows, member, noise).sum() / len(batch) for rows in self.chunks(batch))

    @abstractmethod
    def log_lik(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        """[rows] log p(y | observed cells)."""

    @abstractmethod
    def forecast(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        """[rows, n] the outcome's forecast, averaged over the gaps. The rows are labelled."""


class Filled(Objective):
    """For rows that were imputed once, or whose gaps the network fills."""

    def log_lik(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        return self.task.log_lik(self.task.x[rows], rows)

    def forecast(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        return self.task.forecast(self.task.x[rows], rows)


class Separate(Objective):
    """The bound with a frozen generator, less log p(observed cells), which is then a constant.

    The weights do not change either. So each row's latents are proposed once and resampled by weight into
    a pool, from which a step takes K with equal weights, and draws their cells afresh.
    """

    def __init__(self, task: Task, members: list[Member], samples: int, noise: Noise) -> None:
        super().__init__(task)
        self.members, self.samples, self._members = len(members), samples, members
        self._open = task.network.features.gaps(task.x).any(1)
        self._place = self._open.cumsum(0) - 1  # in the pools
        x = task.x[self._open]
        room = _POOL_CELLS // (max(len(x), 1) * len(members) * members[0].decoder.latent_dim)
        kept = max(min(max(2 * samples, 32 // len(members)), room), 1)
        jobs = [partial(_pool, member, x, kept, noise.apart()) for member in members if len(x)]
        self._pools = in_parallel(operator.call, jobs)

    def log_lik(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        task, is_open = self.task, self._open[rows]
        if 2 * is_open.sum() > len(rows):  # then one pass of the network is quicker than two
            return task.log_lik(self._filled(rows, member, noise), rows).logsumexp(0) - math.log(self.samples)
        result, whole, rows = task.x.new_zeros(len(rows)), rows[~is_open], rows[is_open]
        result[~is_open] = task.log_lik(task.x[whole], whole)
        if len(rows):
            filled = self._completed(rows, member, noise)
            result[is_open] = task.log_lik(filled, rows).logsumexp(0) - math.log(self.samples)
        return result

    def losses(self, batches: list[Tensor], first_step: int, noise: Noise) -> Iterator[Iterable[Tensor]]:
        """As in stochastic EM, for several steps at once.

        The bound's gradient is a mean over the samples, weighted by how likely each makes the label. A few
        that are picked by those weights give the same gradient on average, for a small part of the work.
        """
        if self.samples <= _TRAINED_SAMPLES or not self._pools:
            yield from super().losses(batches, first_step, noise)
            return

        @torch.no_grad()
        def picked(turn: int, own: Noise) -> tuple[Tensor, ...]:
            member, own_batches, parts = (first_step + turn) % self.members, batches[turn :: self.members], []
            for rows in self.chunks(torch.cat(own_batches)):
                filled = self._completed(rows, member, own)
                chosen = pick(self.task.log_lik(filled, rows).T, _spaced(_TRAINED_SAMPLES, len(rows), own))
                parts.append(filled[chosen.T, torch.arange(len(rows), device=rows.device)])
            return torch.cat(parts, dim=1).split(list(map(len, own_batches)), dim=1)

        jobs = [partial(picked, turn, noise.apart()) for turn in range(min(self.members, len(batches)))]
        found = in_parallel(operator.call, jobs)
        for step, rows in enumerate(batches):
            filled = found[step % self.members][step // self.members]
            yield [-(self.task.weights[rows] * self.task.log_lik(filled, rows)).mean()]

    def forecast(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        return self.task.forecast(self._filled(rows, member, noise), rows).mean(0)

    def _filled(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        if not self._pools:
            return self.task.x[rows].repeat(self.samples, 1, 1)
        return self._completed(rows, member, noise)

    def _completed(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        """[K, rows, columns]. A whole row borrows another's latents, and keeps all its own cells."""
        task, pool, generator = self.task, self._pools[member], self._members[member]
        picked = (_spaced(self.samples, len(rows), noise).T * len(pool)).long() % len(pool)
        decoded = generator.generate(pool[picked, self._place[rows]])
        cells = noise.normal(self.samples, len(rows), task.x.shape[1])
        return complete(generator, task.network.features, task.x[rows], decoded, cells)


def _pool(member: Member, x: Tensor, kept: int, noise: Noise) -> Tensor:
    """[kept, rows, latents] by systematic resampling."""
    proposals, proposed = proposals_for(member, x), _PROPOSED_PER_KEPT * kept
    pool = x.new_empty(kept, len(x), member.decoder.latent_dim)
    step = max(1, _CHUNK_CELLS // (proposed * max(member.decoder.outputs, 128)))
    for rows in torch.arange(len(x), device=x.device).split(step):
        eps = noise.normal(proposed, len(rows), 1 + pool.shape[2])
        pool[:, rows] = resampled(member, proposals(rows), x[rows], eps, _spaced(kept, len(rows), noise))[0]
    return pool


def _spaced(count: int, rows: int, noise: Noise) -> Tensor:
    """[rows, count] points across 0 to 1, evenly spaced from a random start."""
    start = noise.uniform(rows, 1)
    return (start + torch.arange(count, device=start.device)) / count


class Joint(Objective):
    """The whole bound, whose gradient also trains the `members`' decoders and encoders in place."""

    def __init__(self, task: Task, members: list[Member], samples: int) -> None:
        super().__init__(task)
        self.members, self.samples, self._members = len(members), samples, members
        self.proposals = [proposals_for(member, task.x) for member in members]
        self._weights = [member.decoder.weights.detach().requires_grad_() for member in members]

    def parameters(self, member: int) -> list[Tensor]:
        return [self._weights[member], *self.proposals[member].parameters]

    def __call__(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        decoder, ops = self._members[member].decoder, self._members[member].ops
        (_, decoded, log_weight), filled, log_lik = self._draw(rows, member, noise, self.samples)
        terms, weights = log_weight + log_lik, self.task.weights[rows]

        # Two gradients are not on autograd's tape. The sum of `pull` has them, and its value is not used.
        gradient = score(
            ops, decoder, self.task.x, rows, decoded, weights * terms.detach().softmax(0)
        ).gradient
        assert gradient is not None
        parts = [(slope * part).sum() for slope, part in zip(gradient, decoded, strict=True)]
        pull = torch.stack(parts).sum() / len(rows)
        if decoder.classes:
            gaps = self.task.x[rows, decoder.columns :].isnan()
            codes = filled[..., decoder.columns :].detach().masked_fill(~gaps, math.nan)
            chosen = one_hot(codes.flatten(0, 1), decoder.classes).view_as(decoded.log_prob)
            signal = weights * _learning_signal(log_weight.detach(), log_lik.detach())
            pull = pull + (signal * (chosen * decoded.log_prob).sum(-1)).sum(0)
        return weights * (terms.logsumexp(0) - math.log(self.samples)) + (pull - pull.detach())

    def log_lik(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        samples, _, log_lik = self._draw(rows, member, noise, 2 * self.samples)
        return (samples.log_weight.log_softmax(0) + log_lik).logsumexp(0)

    def forecast(self, rows: Tensor, member: int, noise: Noise) -> Tensor:
        samples, filled, _ = self._draw(rows, member, noise, self.samples)
        return (samples.log_weight.softmax(0)[..., None] * self.task.forecast(filled, rows)).sum(0)

    def _draw(self, rows: Tensor, member: int, noise: Noise, count: int) -> tuple[Samples, Tensor, Tensor]:
        """Also returns the completed rows, and log p(y | x) for each."""
        generator, proposals, x = self._members[member], self.proposals[member], self.task.x[rows]
        proposals.catch_up(rows, 1)
        eps = noise.normal(count, len(rows), noise_width(generator))
        samples = propose(generator, proposals(rows), x, eps, self._weights[member])
        filled = complete(generator, self.task.network.features, x, samples.decoded, eps)
        return samples, filled, self.task.log_lik(filled, rows)


def _learning_signal(log_weight: Tensor, log_lik: Tensor) -> Tensor:
    """[K, rows] for the score-function gradient of drawn categories.

    It is the bound, less what the bound would be if that sample's label were as likely as the others' are
    on average. This baseline does not depend on the sample's categories, so it adds no bias.
    """
    terms = (log_weight + log_lik).double()
    total = terms.logsumexp(0)
    others = (log_lik.sum(0) - log_lik) / max(len(log_lik) - 1, 1)
    rest = (1 - (terms - total).exp()).clamp(min=0).log()
    return -torch.logaddexp(rest, log_weight + others - total).to(log_lik.dtype)
