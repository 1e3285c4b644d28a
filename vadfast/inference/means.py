"""The latent model's posterior means of the cells."""

import torch
from torch import Tensor

from ..model.bank import refinement_weight
from ..model.member import Member, evenly
from .latents import from_entries, predict_cells, uses_bank, without_bank


def expectations(members: list[Member], x: Tensor, hashes: Tensor) -> Tensor:
    """The rows' expectations, which model/likelihoods.py defines."""
    return average(members[0], [_of_member(member, x, hashes) for member in members])


def average(member: Member, expectations: list[Tensor]) -> Tensor:
    return member.origin + (torch.stack(expectations) - member.origin).mean(0)


def _of_member(member: Member, x: Tensor, hashes: Tensor) -> Tensor:
    stream, prior = member.shared_stream("infer"), member.settings.uses.prior
    if not uses_bank(member):
        problem = without_bank(member, x, stream)
        means = member.expectation(predict_cells(member.steps, problem, problem.all_rows(), prior))
        # With no prior, an empty row has no posterior. It gets the mean of the training rows.
        empty = x.isnan().all(1, keepdim=True)
        return means if prior else member.in_user_units(member.values.mean(0)).where(empty, means)

    attention = member.attend(x, hashes, evenly(x, 1), means=True)
    means, weight = member.in_user_units(attention.mean), refinement_weight(attention)
    if len(rows := weight.nonzero()[:, 0]):
        problem = from_entries(member, x[rows], attention.picked[rows, 0], stream)
        refined = member.expectation(predict_cells(member.steps, problem, problem.all_rows(), prior))
        means[rows] = means[rows].lerp(refined, weight[rows, None].double())
    return means
