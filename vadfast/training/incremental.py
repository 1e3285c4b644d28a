"""Carries a trained model on with new rows, which count as much as those that it has seen."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.notices import nothing_observed, warn
from ..data.ranks import ALONE
from ..data.schema import listed
from ..data.table import Table
from ..data.tensors import as_tensors, read_tensor
from ..inference.ensemble import Ensemble
from ..inference.latents import find_posteriors
from ..kernels.latents import Latents
from ..kernels.philox import derive_key
from ..kernels.randomness import generator
from ..model.bank import Bank, merge_banks
from ..model.decoders import copy_decoder
from ..model.history import CURVES
from ..model.member import Member
from ..progress import Progress
from ..sources.training_data import TrainingData
from .bank import bank_size
from .finalisation import finalise
from .initialisation.initial_model import Initialiser, InitialMember
from .lookups import with_new_rows
from .loop import train
from .posteriors import TrainedPosteriors, trained_posteriors
from .shards import Shard
from .training_set import TrainingSet
from .validation.held_out import HeldOut
from .widening import widened

_BLOCK = 4096  # rows
_MOST_REPLAYED = 16_384
_LEAST_NEW_SHARE = 0.25  # the share of new rows for which all the regressions learn anew
_LEAST_NOVEL_ROWS, _LEAST_NOVEL_SHARE = 10, 0.02  # so they do if so many of those have a new class


def carry_on(
    old: Ensemble, data: TrainingData, progress: Progress
) -> tuple[Ensemble, TrainedPosteriors | None]:
    """A new ensemble, and the new rows' posteriors if all of them were trained on. `old` is not changed."""
    first = old.members[0]
    if first.encoder is not None:
        raise ValueError("partial_fit cannot carry an encoder on; fit anew, on all the rows")
    _check_new_rows(old, data.table)
    is_novel = _is_novel(old, data.table)
    narrow, old = old, widened(old, data.table, data.rows, is_novel)
    origin = _Update(old, narrow, data, is_novel)
    run = replace(train(origin, first.ops, progress), settings=first.settings)
    new = finalise(run, origin, first.ops, old).without_hashes()
    new = with_new_rows(new, old.lookups, data)
    # A few new rows have no cells to spare, and the new errors leave out the group-bys.
    is_kept = np.isin(
        np.arange(len(old.schema.columns)), [old.schema.modelled[each] for each in old.lookups.columns]
    )
    for name in new.history.keys() - CURVES:
        new.history[name] = np.where(
            np.isnan(new.history[name]) | is_kept, old.history[name], new.history[name]
        )
    return new, trained_posteriors(run, origin, first.ops)


def _check_new_rows(old: Ensemble, table: Table) -> None:
    transform, observed = old.transform, False
    stuck = torch.zeros_like(transform.scale, dtype=torch.bool)
    for _, values in as_tensors(table.chunks()):
        observed = observed or not values.isnan().all()
        numbers = values[:, : transform.columns].to(old.device)
        stuck |= (transform.scale == 0) & (~numbers.isnan() & (numbers != transform.centre)).any(0)
    stuck[old.schema.keys] = False
    if not observed:
        raise nothing_observed()
    if names := old.schema.numeric_names(stuck):
        warn(f"the model cannot learn columns that were empty or constant in fit: {listed(names)}; fit anew")


def _is_novel(old: Ensemble, table: Table) -> bool:
    """Whether so many rows have a new class that what was learned without it must be learned anew."""
    classes = read_tensor(table, slice(None), slice(len(old.schema.numeric), None))
    count = (classes >= classes.new_tensor(old.schema.classes)).any(1).sum()
    return bool(count >= max(_LEAST_NOVEL_ROWS, _LEAST_NOVEL_SHARE * len(classes)))


class _Update(Initialiser):
    """The old decoders, and the new rows' posteriors under them."""

    def __init__(self, old: Ensemble, narrow: Ensemble, data: TrainingData, is_novel: bool) -> None:
        """`narrow` is the `old` model before it had room for the new classes, which no old row had."""
        self._narrow, self._is_novel = narrow, is_novel
        settings, self._old, self._rows = old.members[0].settings, old.members, old.rows + data.rows
        seed, self.share = derive_key(settings.seed, "update", old.rows), data.rows / self._rows
        self.training = TrainingSet(data, old.transform, seed, ALONE)
        self.held_out = HeldOut(
            self.training.x, generator(seed, "held out"), ALONE, settings.uses.validation, old.schema.cosines
        )
        # Adam would move as far for a few rows as for many.
        rate = settings.learning_rate * math.sqrt(self.share)
        self.settings = replace(
            settings, seed=seed, inference="adam", importance_samples=settings.samples, learning_rate=rate
        )
        self._x = [self.training.x if member.index else self.held_out.x for member in old.members]
        self._posteriors = list(map(self._infer, old.members))

    def most_epochs(self, weights: int) -> int:
        """Those of a fit to all the rows, so that the work is in proportion to the new ones."""
        return self.settings.most_epochs(self._rows, self.training.x.shape[1], weights)

    def members(self, count: int) -> Iterator[InitialMember]:
        for member, x, posterior in zip(self._old, self._x, self._posteriors, strict=True):
            shard = Shard(x, Latents(*posterior.unbind(1)))
            yield InitialMember(copy_decoder(member.decoder), [shard], replayed=(member, self.share))

    def replayed(self, rows: int) -> Tensor | None:
        if self.share < _LEAST_NEW_SHARE and not self._is_novel:
            return None
        count = min(math.ceil(rows * (1 / self.share - 1)), _MOST_REPLAYED)
        return self._narrow.replay(count, self.settings.seed)

    def whole_bank(self, member: int, own: Bank, earlier: list[Bank]) -> Bank:
        """Old entries make room for the new rows', and each sort weighs as much as its rows."""
        room = bank_size(self._rows, self._old[member].decoder, self.settings) - len(own.z)
        kept = earlier[member].take(slice(max(room, 1)))
        entries = len(kept.z) + len(own.z)
        parts = [
            bank._replace(log_weight=bank.log_weight.log_softmax(0) + math.log(share * entries))
            for bank, share in ((kept, 1 - self.share), (own, self.share))
        ]
        return merge_banks(parts, generator(self.settings.seed, "mixed bank"))

    def _infer(self, member: Member) -> Tensor:
        """[rows, 2, latents] means and log stds."""
        blocks = self._x[member.index].split(_BLOCK)
        return torch.cat([find_posteriors(member, x, 1).latents.table[:, 0].clone() for x in blocks])
