"""Queues the stages of a fill on a card, and then waits once to learn which rows they left out."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.triton.fused.calls import PackedMlp
from ...kernels.triton.steps import TritonSteps
from ...lookups.lookup import Lookups
from ...model.member import Member
from ...regressions.stage import Regressions
from ..amortised import Amortised
from .blocks import RegressionStage
from .chunk import Chunk
from .guesses import GuessStage
from .latent import LatentStage
from .lookups import LookupStages

Fill = Callable[[Tensor, Tensor | None], Tensor]  # of rows and their hashes


class CardFill:
    """A model's tables on the card. Making them waits for it many times, so they are kept."""

    def __init__(
        self,
        members: list[Member],
        decoders: list[PackedMlp],
        amortised: Amortised | None,
        regressions: Regressions,
        lookups: Lookups,
    ) -> None:
        transform, schema = members[0].transform, regressions.schema
        starts = list(accumulate(schema.classes, initial=transform.columns))  # in an expectation
        first_classes, self._width = torch.tensor(starts, device=regressions.device), starts[-1]
        self._latent = LatentStage(members, decoders, amortised, regressions, first_classes)
        self._regressions = RegressionStage(regressions, first_classes)
        self._guesses = GuessStage(transform, regressions, first_classes)
        self._lookups = LookupStages(lookups, regressions)

    def __call__(self, values: Tensor, hashes: Tensor | None, in_torch: Fill) -> Tensor:
        """As `in_torch`, which gets the few rows that the kernels leave out.

        Those have a cell beyond the training range, or are wide and mostly empty, or diverged.
        """
        lists = self._latent.lists + self._regressions.lists + self._guesses.lists
        chunk = Chunk(self._lookups.fill(values), self._width, lists)
        self._latent.run(chunk, hashes)
        self._regressions.run(chunk)
        self._lookups.vote(chunk)
        filled, left = self._guesses.run(chunk)
        if count := int(left.length):
            rows = left.places[0, :count].sort().values.long()
            filled[rows] = in_torch(values[rows], hashes if hashes is None else hashes[rows])
        return filled


def card_fill(
    members: list[Member], amortised: Amortised | None, regressions: Regressions, lookups: Lookups
) -> CardFill | None:
    """None unless the kernels cover the model."""
    decoders = []
    for member in members:
        if not (
            member.uses_bank and member.decoder.noise == "cell" and isinstance(member.steps, TritonSteps)
        ):
            return None
        if (packed := member.steps.packed("find_modes", member.decoder)) is None:
            return None
        decoders.append(packed)
    return CardFill(members, decoders, amortised, regressions, lookups)
