"""From a finished run to a fitted model."""

from dataclasses import replace

import torch

from ..inference.ensemble import Ensemble
from ..kernels.ops import Ops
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


def finalise(run: Run, origin: Initialiser, ops: Ops, old: Ensemble | None = None) -> Ensemble:
    """In an update, `old` is the model that the run carried on."""
    training, held_out, table = origin.training, origin.held_out, origin.training.data.table
    members, truth = _members(run, origin, ops), training.read(held_out.rows.cpu().numpy())
    regressions, expectation = fit_regressions(members[0], run.prediction, origin, old)
    if old:
        dependencies = old.dependencies.confirmed_by(table, training.ranks)
    else:
        dependencies = find_dependencies(table, training.transform.bounds, run.settings, training.ranks)
    filled, rows = members[0].best_guess(expectation), training.rows + (old.rows if old else 0)
    history = make_history(run, origin, truth, filled, dependencies)
    ensemble = Ensemble(members, table.schema, history, dependencies, regressions, rows)
    return replace(ensemble, amortised=fit_amortised(ensemble, run, origin, truth, old))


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
