"""From a finished run to a fitted model, and to the posteriors of the rows that it trained on."""

from dataclasses import replace

import torch
from torch import Tensor

from ..inference.ensemble import Ensemble
from ..inference.latents import WEIGHED_SAMPLES, moments
from ..kernels.ops import Ops
from ..kernels.steps import Problem
from ..kernels.threads import in_parallel
from ..model.bank import Bank, hash_rows
from ..model.dependencies import find_dependencies
from ..model.member import Member
from .amortised import fit_amortised
from .bank import choose_rows, draw_bank
from .history import make_history
from .initialisation.initial_model import Initialiser
from .loop import Run
from .regressions import fit_regressions
from .trainer import Trainer


def finalise(run: Run, origin: Initialiser, ops: Ops, old: Ensemble | None = None) -> Ensemble:
    """In an update, `old` is the model that the run carried on."""
    training, held_out, table = origin.training, origin.held_out, origin.training.data.table
    members, truth = _members(run, origin, ops), training.read(held_out.rows.cpu().numpy())
    # This comes after the bank is drawn. A row that is surprised by a cell can move to where the decoder's
    # noise is vast, and an entry from there would attract every row that the others explain poorly.
    run.trainers[0].reveal(training.x, held_out.rows[held_out.cells.any(1)])
    regressions, expectation = fit_regressions(members[0], run.prediction, origin, old)
    if old:
        dependencies = old.dependencies.confirmed_by(table, training.ranks)
    else:
        dependencies = find_dependencies(table, training.transform.bounds, run.settings, training.ranks)
    filled, rows = members[0].best_guess(expectation), training.rows + (old.rows if old else 0)
    history = make_history(run, origin, truth, filled, dependencies)
    ensemble = Ensemble(members, table.schema, history, dependencies, regressions, rows)
    ensemble = replace(ensemble, amortised=fit_amortised(ensemble, run, origin, truth, old))
    return replace(old, **vars(ensemble)) if old else ensemble


def _members(run: Run, origin: Initialiser, ops: Ops) -> list[Member]:
    settings, training = run.settings, origin.training

    def own_bank(index: int) -> Bank:
        problem = run.trainers[index].problem
        owners = choose_rows(len(problem.x), problem.decoder, settings, index, origin.share)
        places = torch.from_numpy(owners).to(problem.x.device)
        return draw_bank(ops, problem, places, hash_rows(training.read(owners)), settings, index)

    banks = [origin.whole_bank(*each) for each in enumerate(in_parallel(own_bank, range(len(run.trainers))))]
    return [
        Member(index, trainer.problem.decoder, bank, training.transform, settings, ops, trainer.encoder)
        for index, (trainer, bank) in enumerate(zip(run.trainers, banks, strict=True))
    ]


def trained_posteriors(run: Run, origin: Initialiser) -> Tensor | None:
    """[2, members, rows, latents] means and stds of this rank's rows in order, if all were trained on."""
    settings, training, shards = run.settings, origin.training, origin.shards
    if training.data.positions is not None and not shards:
        return None
    # With several samples a step, q is only a proposal, and its samples must be weighed.
    weigh = settings.uses.prior and settings.samples > 1 and settings.posterior_std is None

    def of_shard(trainer: Trainer, problem: Problem) -> Tensor:
        problem = replace(problem, samples=WEIGHED_SAMPLES)
        weighed = trainer.steps.weigh_samples(problem, problem.all_rows(), cells=False) if weigh else None
        return torch.stack(moments(problem.latents, weighed), dim=1)

    shape = (2, len(run.trainers), training.data.rows, settings.latent_dim)
    result = shards.zeros(shape) if shards else training.x.new_empty(shape)
    for trainer, own in zip(run.trainers, result.movedim(0, 2), strict=True):
        each = (of_shard(trainer, problem) for problem in trainer.problems())
        sample = next(each)[training.places]
        shards.in_order(sample, each, own) if shards else own.copy_(sample)
    return result
