"""From a finished run to a fitted model."""

from dataclasses import replace

import numpy as np
import torch

from ..inference.ensemble import Ensemble
from ..kernels.ops import Ops
from ..kernels.threads import in_parallel
from ..model.bank import Bank, hash_rows
from ..model.member import Member
from .amortised import fit_amortised
from .bank import bank_size, choose_rows, draw_bank
from .history import make_history
from .initialisation.initial_model import Initialiser
from .loop import Run
from .privacy import without_copies, without_new_copies
from .regressions import fit_regressions
from .rules import find_rules, still_true


def finalise(run: Run, origin: Initialiser, ops: Ops, old: Ensemble | None = None) -> Ensemble:
    """In an update, `old` is the model that the run carried on."""
    training, held_out, table = origin.training, origin.held_out, origin.training.data.table
    members, truth = _members(run, origin, ops, old), training.read(held_out.rows.cpu().numpy())
    regressions, expectation = fit_regressions(members, run.prediction, origin, old)
    found = still_true(old.found, training.data, training.ranks) if old else ()
    if not old and run.settings.finds_rules:
        found = find_rules(training.data, regressions, run.settings.seed, training.ranks)
    filled, rows = members[0].best_guess(expectation), training.rows + (old.rows if old else 0)
    ensemble = Ensemble(members, table.schema, {}, found, regressions, rows)
    ensemble = replace(ensemble, history=make_history(run, origin, truth, filled, ensemble.determined))
    return replace(ensemble, amortised=fit_amortised(ensemble, run, origin, truth, old))


def _members(run: Run, origin: Initialiser, ops: Ops, old: Ensemble | None) -> list[Member]:
    settings, training = run.settings, origin.training
    problems, device = [trainer.problem for trainer in run.trainers], training.x.device
    owners = [
        choose_rows(len(each.x), each.decoder, settings, i, origin.share) for i, each in enumerate(problems)
    ]
    rows, places = np.unique(np.concatenate(owners), return_inverse=True)
    values, own_places = training.read(rows), torch.from_numpy(places).to(device).split([*map(len, owners)])
    hashes = hash_rows(values)

    def member(index: int) -> Member:
        problem, own = problems[index], torch.from_numpy(owners[index]).to(device)
        bank = draw_bank(ops, problem, own, hashes[own_places[index]], settings, index)
        return Member(
            index, problem.decoder, bank, training.transform, settings, ops, run.trainers[index].encoder
        )

    members = in_parallel(member, range(len(problems)))
    banks, schema = [each.bank for each in members], training.data.table.schema
    earlier = [each.bank for each in old.members] if old else []
    has_copies = False
    if settings.uses.regressions:  # the paper's recipe has nothing added
        banks = without_copies(members, own_places, values, schema)
        if old and (has_copies := _has_copies(old, banks, owners)):
            earlier = without_new_copies(old.members, members, values, schema, old.rows)
    banks = [origin.whole_bank(index, bank, earlier) for index, bank in enumerate(banks)]
    if has_copies:  # the banks stay short, so that the next update knows it too
        banks = [bank.take(slice(max(len(bank.z) - 1, 1))) for bank in banks]
    return [replace(each, bank=bank) for each, bank in zip(members, banks, strict=True)]


def _has_copies(old: Ensemble, banks: list[Bank], owners: list[np.ndarray]) -> bool:
    """Whether entries ever decode to rows of this table: some were dropped, then or now."""
    sizes = [bank_size(old.rows, each.decoder, each.settings) for each in old.members]
    kept = [each.bank for each in old.members] + banks
    return any(len(bank.z) < size for bank, size in zip(kept, [*sizes, *map(len, owners)], strict=True))
