"""The latent model's posterior means of the cells."""

import math
from functools import partial

import torch
from torch import Tensor

from ..kernels.reference import HALF_LOG_2PI
from ..kernels.threads import in_parallel
from ..kernels.torch_ops.bank import Attention
from ..model.bank import refinement_weight
from ..model.member import Member, evenly
from .laplace import find_modes, log_evidence
from .latents import predict_cells, without_bank

_PARALLEL_CELLS = 2048  # fewer do not pay for starting threads
FAR_WORSE = 8.0  # nats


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
    weight = (evidence - evidence.amax(0) + FAR_WORSE).clamp(max=0).double().softmax(0)[:, :, None]
    return member.centre + (weight * (means - member.centre)).sum(0), evidence.amin(0)


def _of_member(member: Member, x: Tensor, hashes: Tensor, queries: Tensor | None) -> tuple[Tensor, Tensor]:
    """One member's expectations, and the log evidence of each row."""
    if not member.uses_bank:
        problem = without_bank(member, x, member.shared_stream("infer"))
        decoded, evidence = predict_cells(
            member.steps, problem, problem.all_rows(), member.settings.uses.prior
        )
        means = member.expectation(decoded)
        if not member.settings.uses.prior:  # an empty row then has no posterior, and gets the training mean
            means[x.isnan().all(1)] = member.in_user_units(member.values.mean(0))
        return means, evidence

    attention = member.attend(x, hashes, evenly(x, 1), means=True, queries=queries)
    means, refined, found = means_from_bank(member, x, attention)
    exact = (x[:, : member.transform.columns].abs() < math.inf).sum(1, dtype=x.dtype)
    in_bank = attention.log_mass - math.log(len(member.bank.z)) - HALF_LOG_2PI * exact
    return means, in_bank.index_put((refined,), in_bank[refined].maximum(found))


def means_from_bank(member: Member, x: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """The expectations, refined where the bank is too coarse. Also those rows, and their log evidence."""
    means, weight = member.in_user_units(attention.mean), refinement_weight(attention)
    if not len(rows := weight.nonzero()[:, 0]):
        return means, rows, weight[:0]
    own = slice(None) if len(rows) == len(x) else rows  # which copies nothing
    mode = find_modes(member, x[own].contiguous(), member.bank.z[attention.picked[own, 0]], root=False)
    refined = member.expectation(member.decoder.split(mode.outputs))
    means[own] = means[own].lerp(refined, weight[own, None].double())
    return means, rows, log_evidence(mode)
