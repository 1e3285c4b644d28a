"""From a finished run to what a model keeps: its members, its shortcut and the rows' posteriors."""

import torch
from torch import Tensor

from ..inference.amortised import Shortcut, empty_starter, find_shortcut
from ..inference.means import trained_moments
from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from ..model.bank import Bank, choose_rows, draw_bank, hash_rows
from ..model.member import Member
from .initialisation.initial_model import Initialiser
from .loop import Run, give_back
from .shards import Shards
from .trainer import Trainer


def make_members(run: Run, origin: Initialiser, ops: Ops) -> list[Member]:
    settings = run.settings

    def own_bank(index: int) -> Bank:
        problem, weights = run.trainers[index].problem, run.trainers[index].row_weights
        owners = choose_rows(len(problem.x), problem.decoder, weights, settings, index, origin.share)
        places = torch.from_numpy(owners).to(problem.x.device)
        return draw_bank(ops, problem, places, hash_rows(origin.training.read(owners)), settings, index)

    banks = [origin.whole_bank(*each) for each in enumerate(in_parallel(own_bank, range(len(run.trainers))))]
    give_back(run, origin)
    return [
        Member(
            index, trainer.problem.decoder, bank, origin.training.transform, settings, ops, trainer.encoder
        )
        for index, (trainer, bank) in enumerate(zip(run.trainers, banks, strict=True))
    ]


def make_shortcut(run: Run, origin: Initialiser, members: list[Member], truth: Tensor) -> Shortcut | None:
    """The lead finds it, on its own rows. `truth` is the held-out ones."""
    ranks, problems, sent = origin.training.ranks, [trainer.problem for trainer in run.trainers], None
    if ranks.index == ranks.lead:
        found = find_shortcut(members, problems, truth, origin.held_out.cells, hash_rows(truth))
        sent = (found.route, [each.weights.cpu() for each in found.starters]) if found else None
    sent = ranks.gather(sent)[ranks.lead]
    if sent is None:
        return None
    route, weights = sent
    starters = [empty_starter(member) for member in members[: route.members]]
    for starter, own in zip(starters, weights, strict=True):
        starter.network.weights = own.to(truth.device)
    return Shortcut(route, members, starters)


def trained_posteriors(run: Run, origin: Initialiser, shards: Shards | None = None) -> Tensor:
    """[2, members, rows, latents] means and stds of this rank's rows, in the input's order."""
    settings, training = run.settings, origin.training
    weigh = settings.prior and settings.samples > 1 and settings.posterior_std is None
    shape = (2, len(run.trainers), training.data.rows, settings.latent_dim)
    result = shards.zeros(shape) if shards else training.x.new_empty(shape)

    def fill(trainer: Trainer, own: Tensor) -> None:
        each = (torch.stack(trained_moments(trainer.steps, p, weigh), dim=1) for p, _ in trainer.problems())
        sample = next(each)[training.placement.places()]
        shards.in_order(sample, each, own) if shards else own.copy_(sample)

    for trainer, own in zip(run.trainers, result.movedim(0, 2), strict=True):
        fill(trainer, own)
    return result
