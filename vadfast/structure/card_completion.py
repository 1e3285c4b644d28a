"""Completes rows under a model's found rules on a card. Those that the kernels leave go through a `Chunk`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..model.bank import no_hashes
from .chunk import Chunk
from .imputer import Draws, Imputer
from .means import means
from .structure import Structure

if TYPE_CHECKING:  # it needs Triton
    from ..inference.card.ensemble import CardEnsemble


class CardCompletion:
    """The kernels leave out every row in which a rule stays unmet, so only the host has any to count.

    Its methods add to `unmet` [rules] the rows whose fills break each.
    """

    def __init__(self, imputer: Imputer, structure: Structure, card: "CardEnsemble") -> None:
        self._imputer, self._structure, self._card = imputer, structure, card
        self._rules = card.rule_stages(imputer.solver)

    def means(self, values: Tensor, unmet: np.ndarray) -> Tensor:
        def on_host(rows: Tensor, _: Tensor | None) -> Tensor:
            chunk = Chunk(self._imputer, self._structure, rows.cpu().numpy())
            filled = means(chunk)
            unmet[:] += chunk.unmet.sum(1)
            return torch.from_numpy(filled).to(rows.device)

        return self._card.fill(values, None, on_host, rules=self._rules)

    def draws(self, values: Tensor, draws: Draws, unmet: np.ndarray) -> Iterator[tuple[int, Tensor]]:
        pairs: set[tuple[int, int]] = set()  # of a rule and a row, which counts once for all its draws

        def on_host(
            rows: Tensor, _: Tensor, numbers: range, seeds: tuple[int, int], first_row: int
        ) -> Iterator[tuple[int, Tensor]]:
            chunk = Chunk(self._imputer, self._structure, rows.cpu().numpy(), first_row=first_row)
            for number, drawn, _moved in chunk.drawn(chunk.known, None, numbers, draws.seed, ()):
                yield number, torch.from_numpy(chunk.finished(drawn, None, is_draw=True)).to(rows.device)
            pairs.update((rule, first_row + row) for rule, row in np.argwhere(chunk.unmet).tolist())

        which = draws.numbers, (draws.seed, draws.seed), draws.first_row
        yield from self._card.draws(values, no_hashes(values), *which, on_host, rules=self._rules)
        for rule, _ in pairs:
            unmet[rule] += 1
