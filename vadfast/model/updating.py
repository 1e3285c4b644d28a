"""Carries a trained model on with new rows.

The old rows are gone, but the bank remembers them. Its entries are decoded to rows again and trained on
beside the new ones, weighted by the number of rows that they stand for.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import ALONE
from ..data.training_data import TrainingData
from ..kernels.latents import Latents
from ..kernels.philox import Stream, derive_key
from .cells import encode, with_drawn_classes
from .decoders import copy_decoder
from .ensemble import Ensemble
from .finishing import make_members, make_shortcut, trained_posteriors
from .held_out import HeldOut
from .history import CURVES, make_history
from .member import Member
from .pages import Page
from .randomness import generator, normal
from .shortcut import LEAST_CHECKED_ROWS, is_worth_trying
from .start import MemberStart, Origin
from .training import Progress, train
from .training_set import TrainingSet

_ENTRIES_PER_ROW = 4  # at most, for each old row
_LEAST_EPOCHS = 5
_BLOCK = 4096  # rows


def carry_on(old: Ensemble, data: TrainingData, progress: Progress) -> tuple[Ensemble, Tensor | None]:
    """A new ensemble, and the new rows' posteriors if all of them were trained on. `old` is not changed."""
    origin, first = _Memory(old, data), old.members[0]
    run = train(origin, first.ops, progress)
    run = replace(run, settings=first.settings)
    members, held_out = make_members(run, origin, first.ops), origin.held_out
    truth = origin.training.read(held_out.rows.cpu().numpy())
    lookups, rows = old.lookups.borne_out(data.table, ALONE), old.rows + data.rows
    history = make_history(run, held_out, truth, old.warp, old.schema, lookups)
    for name, errors in history.items():
        if name not in CURVES:  # a few new rows have no cells to spare
            history[name] = np.where(np.isnan(errors), old.history[name], errors)

    shortcut = old.shortcut and replace(old.shortcut, members=members)  # few rows move the decoder little
    if is_worth_trying(first.settings, rows, data.table.columns) and len(truth) >= LEAST_CHECKED_ROWS:
        shortcut = make_shortcut(run, origin, members, truth)
    posteriors = trained_posteriors(run, origin) if data.positions is None else None
    return Ensemble(members, old.schema, history, old.sharpness, lookups, rows, shortcut), posteriors


class _Memory(Origin):
    """Each member's rows are the new ones, then those that it recalls."""

    def __init__(self, old: Ensemble, data: TrainingData) -> None:
        settings, self._members = old.members[0].settings, old.members
        seed = derive_key(settings.seed, "update", old.rows)
        self.training = TrainingSet(data, old.warp, seed, ALONE)
        new, share = len(self.training.x), data.rows / (data.rows + old.rows)
        self._recalled = min(_ENTRIES_PER_ROW * old.rows, *(len(member.bank.z) for member in old.members))
        self.settings = replace(
            settings,
            seed=seed,
            inference="adam" if settings.inference == "metropolis" else settings.inference,
            importance_samples=settings.samples,
            learning_rate=settings.learning_rate * math.sqrt(share),  # little news should move it little
        )
        self._entries, self._x, self._weights = [], [], []
        for member in old.members:
            entries = len(member.bank.z)
            chosen = generator(seed, "recall", member.index).choice(entries, self._recalled, replace=False)
            self._entries.append(torch.from_numpy(chosen).to(old.device))
            self._x.append(torch.cat([self.training.x, _recall(member, self._entries[-1], seed)]))
            recalled = member.bank.log_weight[self._entries[-1]].softmax(0) * (1 - share)
            self._weights.append(
                torch.cat([recalled.new_full([new], share / new), recalled]) * len(self._x[-1])
            )
        self.held_out = HeldOut(self._x[0][:new], generator(seed, "held out"), ALONE)
        self._posteriors = [
            self._infer(member, x[:new]) for member, x in zip(old.members, self._x, strict=True)
        ]

    def members(self, count: int) -> Iterator[MemberStart]:
        for index, member in enumerate(self._members):
            entries, (mean, log_std) = self._entries[index], self._posteriors[index]
            bank, encoder = member.bank, member.encoder
            latents = Latents(torch.cat([mean, bank.z[entries]]), torch.cat([log_std, bank.log_std[entries]]))
            page = Page(self._x[index], latents, self._weights[index])
            encoder = encoder and replace(
                encoder, network=copy_decoder(encoder.network), settings=self.settings
            )
            yield MemberStart(copy_decoder(member.decoder), [page], encoder)

    def most_epochs(self, weights: int) -> int:
        """As many row visits as a fit to the new rows alone would get."""
        new = len(self.training.x)
        return max(super().most_epochs(weights) * new // (new + self._recalled), _LEAST_EPOCHS)

    def tags(self, member: int, places: np.ndarray) -> Tensor:
        """A recalled row keeps the tag of the row that it came from."""
        new, chosen = len(self.training.x), torch.from_numpy(places).to(self.training.x.device)
        recalled = self._members[member].bank.tags[self._entries[member][(chosen - new).clamp(min=0)]]
        return super().tags(member, places.clip(max=new - 1)).where(chosen < new, recalled)

    def _infer(self, member: Member, x: Tensor) -> tuple[Tensor, Tensor]:
        found = []
        for start in range(0, len(x), _BLOCK):
            block = x[start : start + _BLOCK]
            if member.encoder is not None or not member.settings.prior:
                latents = member.infer_without_bank(block)
            else:
                tags = super().tags(member.index, np.arange(start, start + len(block)))
                picked = member.pick_evenly(block, tags, 1)[:, 0]
                latents = member.refine(block, picked, member.shared_stream("infer")).latents
            found.append(latents.table[:, 0])
        mean, log_std = torch.cat(found).unbind(1)
        return mean, log_std


def _recall(member: Member, entries: Tensor, seed: int) -> Tensor:
    """Rows drawn from the decoder at those entries, as the kernels take them."""
    decoder, warp = member.decoder, member.warp
    mean, log_std, log_prob = decoder(member.bank.z[entries])
    stream = Stream(derive_key(seed, "recalled cells", member.index))
    noise = normal(member.ops, stream, len(entries), warp.columns + len(decoder.classes), entries.device)
    eps, for_classes = noise.tensor_split([warp.columns], dim=1)
    y = mean if decoder.noise == "fixed" else mean + log_std.exp() * eps
    return encode(warp, with_drawn_classes(warp.draw(y), decoder, log_prob, for_classes))
