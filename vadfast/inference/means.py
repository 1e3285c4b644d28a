"""The latent model's posterior means of the cells."""

import math
from functools import partial

import torch
from torch import Tensor

from ..kernels.reference import HALF_LOG_2PI
from ..kernels.steps import Problem
from ..kernels.threads import in_parallel
from ..kernels.torch_ops.bank import Attention
from ..model.bank import refinement_weight
from ..model.member import Member, evenly
from .laplace import find_modes, log_evidence
from .latents import from_entries, predict_cells, weigh_starts, without_bank

_PARALLEL_CELLS = 2048  # fewer do not pay for starting threads
_RETRIES = 6
_LONG_RISE = _FAR_WORSE = 8.0  # nats


def expectations(members: list[Member], x: Tensor, hashes: Tensor) -> Tensor:
    """The rows' expectations, which model/likelihoods.py defines."""
    first = members[0]
    shared = first.uses_bank and first.decoder.noise != "column"  # whose stds are in the queries
    each = partial(_of_member, x=x, hashes=hashes, queries=first.likelihood.queries(x) if shared else None)
    results = in_parallel(each, members) if x.numel() >= _PARALLEL_CELLS else list(map(each, members))
    return average(first, results)[0]


def average(member: Member, results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Of the members' expectations and log evidence. Also returns the least evidence.

    Members count alike, but for one that explains a row far worse than the best: it is in a local optimum.
    """
    if len(results) == 1:
        return results[0]
    means, evidence = map(torch.stack, zip(*results, strict=True))
    weight = (evidence - evidence.amax(0) + _FAR_WORSE).clamp(max=0).double().softmax(0)[:, :, None]
    return member.centre + (weight * (means - member.centre)).sum(0), evidence.amin(0)


def _of_member(member: Member, x: Tensor, hashes: Tensor, queries: Tensor | None) -> tuple[Tensor, Tensor]:
    """One member's expectations, and the log evidence of each row."""
    if not member.uses_bank:
        means, evidence = _predict(member, without_bank(member, x, member.shared_stream("infer")))
        if not member.settings.uses.prior:  # an empty row then has no posterior, and gets the training mean
            means[x.isnan().all(1)] = member.in_user_units(member.values.mean(0))
        return means, evidence

    attention = member.attend(x, hashes, evenly(x, 1), means=True, queries=queries)
    means, refined, found = means_from_bank(member, x, attention)
    exact = (x[:, : member.transform.columns].abs() < math.inf).sum(1, dtype=x.dtype)
    in_bank = attention.log_mass - math.log(len(member.bank.z)) - HALF_LOG_2PI * exact
    evidence = in_bank.index_put((refined,), in_bank[refined].maximum(found))
    if member.refines_by_laplace:  # for which retries gained under 1% on tables with little noise
        return means, evidence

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


def means_from_bank(member: Member, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """The expectations, refined where the bank is too coarse. Also those rows, and their log evidence."""
    means, weight = member.in_user_units(attention.mean), refinement_weight(attention)
    if not len(rows := weight.nonzero()[:, 0]):
        return means, rows, weight[:0]
    own = slice(None) if len(rows) == len(x) else rows  # which copies nothing
    refined, found = _refine(member, x[own], attention.picked[own, :1])
    means[own] = means[own].lerp(refined, weight[own, None].double())
    return means, rows, found


def _refine(member: Member, x: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
    """Optimises each row from each of its `picked` entries, [rows, starts]."""
    x = x.repeat_interleave(starts, 0) if (starts := picked.shape[1]) > 1 else x.contiguous()
    if member.refines_by_laplace:
        mode = find_modes(member, x, member.bank.z[picked.flatten()], root=False)
        means, evidence = member.expectation(member.decoder.split(mode.outputs)), log_evidence(mode)
    else:
        means, evidence = _predict(
            member, from_entries(member, x, picked.flatten(), member.shared_stream("infer"))
        )
    if starts == 1:
        return means, evidence
    departures = weigh_starts(evidence.double(), starts) * (means - member.centre).unflatten(0, picked.shape)
    return member.centre + departures.sum(1), evidence.view(picked.shape).amax(1)


def _predict(member: Member, problem: Problem) -> tuple[Tensor, Tensor]:
    decoded, evidence = predict_cells(member.steps, problem, problem.all_rows(), member.settings.uses.prior)
    return member.expectation(decoded), evidence
