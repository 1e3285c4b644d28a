"""From a finished run to what a model keeps: its members, its shortcut and the rows' posteriors."""

import torch
from torch import Tensor

from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from .bank import Bank, choose_rows, draw_bank, tag_rows
from .learner import Learner
from .means import trained_moments
from .member import Member
from .pages import Pages
from .shortcut import Shortcut, empty_starter, find_shortcut
from .start import Origin
from .training import Run, give_back


def make_members(run: Run, origin: Origin, ops: Ops) -> list[Member]:
    settings = run.settings

    def own_bank(index: int) -> Bank:
        problem, weights = run.learners[index].problem, run.learners[index].row_weights
        owners = choose_rows(len(problem.x), problem.decoder, weights, settings, index, origin.share)
        places = torch.from_numpy(owners).to(problem.x.device)
        return draw_bank(ops, problem, places, tag_rows(origin.training.read(owners)), settings, index)

    banks = [origin.whole_bank(*each) for each in enumerate(in_parallel(own_bank, range(len(run.learners))))]
    give_back(run, origin)
    return [
        Member(index, learner.problem.decoder, bank, origin.training.warp, settings, ops, learner.encoder)
        for index, (learner, bank) in enumerate(zip(run.learners, banks, strict=True))
    ]


def make_shortcut(run: Run, origin: Origin, members: list[Member], truth: Tensor) -> Shortcut | None:
    """The lead finds it, on its own rows. `truth` is the held-out ones."""
    ranks, problems, sent = origin.training.ranks, [learner.problem for learner in run.learners], None
    if ranks.index == ranks.lead:
        found = find_shortcut(members, problems, truth, origin.held_out.cells, tag_rows(truth))
        sent = (found.route, [each.weights.cpu() for each in found.starters]) if found else None
    sent = ranks.gather(sent)[ranks.lead]
    if sent is None:
        return None
    route, weights = sent
    starters = [empty_starter(member) for member in members[: route.members]]
    for starter, own in zip(starters, weights, strict=True):
        starter.network.weights = own.to(truth.device)
    return Shortcut(route, members, starters)


def trained_posteriors(run: Run, origin: Origin, pages: Pages | None = None) -> Tensor:
    """[2, members, rows, latents] means and stds of this rank's rows, in the input's order."""
    settings, training = run.settings, origin.training
    weigh = settings.prior and settings.samples > 1 and settings.posterior_std is None
    shape = (2, len(run.learners), training.data.rows, settings.latent_dim)
    result = pages.zeros(shape) if pages else training.x.new_empty(shape)

    def fill(learner: Learner, own: Tensor) -> None:
        each = (torch.stack(trained_moments(learner.steps, p, weigh), dim=1) for p, _ in learner.problems())
        sample = next(each)[training.placement.places()]
        pages.in_order(sample, each, own) if pages else own.copy_(sample)

    for learner, own in zip(run.learners, result.movedim(0, 2), strict=True):
        fill(learner, own)
    return result
