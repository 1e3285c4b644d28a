"""The latent model's posterior means of the cells."""

import math

import torch
from torch import Tensor

from ..kernels.reference import HALF_LOG_2PI
from ..kernels.steps import Problem
from ..model.bank import refinement_weight
from ..model.member import Member, evenly
from .latents import from_entries, predict_cells, uses_bank, weigh_starts, without_bank

_RETRIES = 6
_LONG_RISE = _FAR_WORSE = 8.0  # nats


def expectations(members: list[Member], x: Tensor, hashes: Tensor) -> Tensor:
    """The rows' expectations, which model/likelihoods.py defines."""
    return average(members[0], [_of_member(member, x, hashes) for member in members])[0]


def average(member: Member, results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Of the members' expectations and log evidence. Also returns the least evidence.

    Members count alike, but for one that explains a row far worse than the best: it is in a local optimum.
    """
    means, evidence = map(torch.stack, zip(*results, strict=True))
    weight = (evidence - evidence.amax(0) + _FAR_WORSE).clamp(max=0).double().softmax(0)[:, :, None]
    return member.centre + (weight * (means - member.centre)).sum(0), evidence.amin(0)


def _of_member(member: Member, x: Tensor, hashes: Tensor) -> tuple[Tensor, Tensor]:
    """One member's expectations, and the log evidence of each row."""
    if not uses_bank(member):
        means, evidence = _predict(member, without_bank(member, x, member.shared_stream("infer")))
        if not member.settings.uses.prior:  # an empty row then has no posterior, and gets the training mean
            means[x.isnan().all(1)] = member.in_user_units(member.values.mean(0))
        return means, evidence

    attention = member.attend(x, hashes, evenly(x, 1), means=True)
    means, weight = member.in_user_units(attention.mean), refinement_weight(attention)
    exact = x[:, : member.transform.columns].isfinite().sum(1)
    in_bank = attention.log_mass - math.log(len(member.bank.z)) - HALF_LOG_2PI * exact
    evidence = in_bank.clone()
    if len(rows := weight.nonzero()[:, 0]):
        refined, found = _refine(member, x[rows], attention.picked[rows])
        means[rows] = means[rows].lerp(refined, weight[rows, None].double())
        evidence[rows] = evidence[rows].maximum(found)

    # A row that rose a long way from its entry may have stopped in a local optimum. It tries again from
    # entries picked at a higher temperature, and keeps the better answer.
    rise = evidence - in_bank
    if len(rows := (rise > _LONG_RISE + 3 * (~x.isnan()).sum(1)).nonzero()[:, 0]):
        temperature = (rise[rows] / 3).clamp(max=1e6).log2().round().exp2()  # so coarse that rounding is lost
        retried, found = _refine(
            member, x[rows], member.pick_evenly(x[rows], hashes[rows], _RETRIES, temperature)
        )
        means[rows] = means[rows].lerp(retried, (found - evidence[rows] - 1).sigmoid()[:, None].double())
        evidence[rows] = evidence[rows].maximum(found)
    return means, evidence


def _refine(member: Member, x: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
    """Optimises each row from each of its `picked` entries, [rows, starts]."""
    starts, stream = picked.shape[1], member.shared_stream("infer")
    problem = from_entries(member, x.repeat_interleave(starts, 0), picked.flatten(), stream)
    means, evidence = _predict(member, problem)
    departures = weigh_starts(evidence.double(), starts) * (means - member.centre).unflatten(0, picked.shape)
    return member.centre + departures.sum(1), evidence.view(picked.shape).amax(1)


def _predict(member: Member, problem: Problem) -> tuple[Tensor, Tensor]:
    decoded, evidence = predict_cells(member.steps, problem, problem.all_rows(), member.settings.uses.prior)
    return member.expectation(decoded), evidence
