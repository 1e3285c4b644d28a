"""The ensemble as an `Imputer`: the engine's reference, which also runs what the engine cannot."""

import contextlib
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.arrays import Array
from ..data.batches import batch_rows
from ..data.memory import memory_of
from ..data.table import LEAST_CHUNK_ROWS, usual_chunk_rows
from ..data.tensors import CPU
from ..inference.ensemble import Ensemble
from ..kernels.backends import select
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import normal, uniform
from ..kernels.threads import serial_torch
from ..model.bank import no_hashes
from ..model.decoders import own_module
from ..rules.solver import Problem, Solver
from ..rules.truncation import Truncation
from ..runtime import plain_torch
from .card_completion import CardCompletion
from .imputer import Draws, Imputer
from .structure import Structure

# On a card, a chunk of cheap rows is sized by its memory, of which a fill then takes a tenth to a fifth.
_CARD_BYTES_PER_CELL, _LEAST_WIDTH = 512, 32
_LEAST_CARD_BYTES_PER_CELL = 160  # five times what each class of a row takes, so any chunk fits


@contextlib.contextmanager
def working(ensemble: Ensemble, on_kernels: bool = True) -> Iterator[None]:
    """`on_kernels` is for work that is nearly all in the CPU's tile kernels, where the model has them."""
    first = ensemble.members[0]
    has_kernels = first.ops.name == "cpu" and own_module(first.decoder) is None
    with plain_torch(), serial_torch(on_kernels and has_kernels):
        yield


class TorchImputer(Imputer):
    def __init__(self, ensemble: Ensemble, structure: Structure) -> None:
        self._ensemble, self._structure, self._step = (
            ensemble,
            structure,
            batch_rows(len(ensemble.schema.modelled)),
        )
        self.schema, self.transform = ensemble.schema, ensemble.transform.host
        self.solver = Solver(structure.rules, ensemble.found, self.transform)
        self.has_lookups = bool(ensemble.lookups.each)

    @property
    def is_whole(self) -> bool:
        return not self.solver or self._on_card is not None

    @cached_property
    def _on_card(self) -> CardCompletion | None:
        """None unless the model has rules, and a card's kernels can keep them all."""
        structure = self._structure
        if not self.solver or structure.rules or structure.links_rows or self._ensemble.device == CPU:
            return None
        card = self._ensemble.card_stages
        return CardCompletion(self, structure, card) if card else None

    def working(self) -> contextlib.AbstractContextManager[None]:
        return working(self._ensemble)

    def chunk_rows(self, copies: int, on_host: bool) -> int:
        """A large chunk is for rows that cost so little that a call's fixed cost would show."""
        device, is_cheap = self._ensemble.device, self._ensemble.amortised is not None and copies == 1
        usual = max(usual_chunk_rows(len(self.schema.modelled), device), LEAST_CHUNK_ROWS)
        if device == CPU:  # where each draw under rules may need a second pass, whose cost is mostly fixed
            return self._step if is_cheap or (on_host and copies > 1) else usual
        width = len(self.schema.numeric) + sum(self.schema.classes)  # of a row's expectation
        large = memory_of(device) // (_CARD_BYTES_PER_CELL * max(width, _LEAST_WIDTH))
        most = max(memory_of(device) // (_LEAST_CARD_BYTES_PER_CELL * width), LEAST_CHUNK_ROWS)
        return min(max(large, usual) if is_cheap and not on_host else usual, most)

    def placed(self, values: Array) -> Tensor:
        values = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
        return values.to(self._ensemble.device)

    def complete_means(self, values: Array, asked: np.ndarray, broken: np.ndarray) -> Array:
        return self._on_card.means(values, broken[1]) if self._on_card else self._ensemble.fill(values)

    def complete_draws(self, values: Array, draws: Draws, broken: np.ndarray) -> Iterator[tuple[int, Array]]:
        if self._on_card:
            return self._on_card.draws(values, draws, broken[1])
        return self._ensemble.draws(values, draws.numbers, draws.seed, draws.first_row)

    def fill(self, values: np.ndarray, hashes: Array | None) -> np.ndarray:
        def of_part(rows: slice) -> Tensor:
            own = None if hashes is None else self.placed(hashes[rows])
            return self._ensemble.fill(self.placed(values[rows]), own).cpu()

        return torch.cat([of_part(rows) for rows in self._parts(values)]).numpy()

    def draw_within(
        self,
        problem: Problem,
        rates: tuple[float, ...],
        given: np.ndarray,
        draws: Draws,
        whole: np.ndarray | None,
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        structure, key = self._structure, derive_key(draws.seed, "retry", draws.retry)

        def of_part(rows: slice) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
            truncation = Truncation(
                problem, structure.own(given), rows, structure.places, rates, key, draws.first_row
            )
            own = None if whole is None else self.placed(whole[rows])
            which = draws.numbers, draws.seed, draws.first_row + rows.start, own, draws.retry
            for draw, drawn in self._ensemble.draws(self.placed(given[rows]), *which, truncation.of_draws):
                yield draw, drawn.cpu().numpy(), truncation.moved(draw)

        for each in zip(*map(of_part, self._parts(given)), strict=True):
            numbers, drawn, moved = zip(*each, strict=True)
            yield numbers[0], np.concatenate(drawn), np.concatenate(moved)

    def looked_up(self, values: np.ndarray) -> np.ndarray:
        return self._ensemble.lookups.fill(torch.from_numpy(values)).numpy()

    def allowed(self, values: np.ndarray) -> np.ndarray:
        return self._ensemble.allowed(self.placed(values.copy())).cpu().numpy()

    def expectation(self, values: np.ndarray, column: int) -> np.ndarray:
        rows, start = self.placed(values.copy()), int(self._ensemble.regressions.starts[column])
        rows[:, column], own = (
            math.nan,
            slice(start, start + max(len(self.schema.column_at(column).categories), 1)),
        )
        found = [self._ensemble.expectation(each, no_hashes(each))[:, own] for each in rows.split(self._step)]
        return torch.cat(found).cpu().numpy()

    def truncated_means(
        self, values: np.ndarray, column: int, ends: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        found = self._ensemble.regressions.truncated_means(
            self.placed(values), column, *map(self.placed, (ends, shares))
        )
        return found.cpu().numpy()

    def noise(self, stream: Stream, rows: int, size: int, is_uniform: bool) -> np.ndarray:
        return (uniform if is_uniform else normal)(select("auto", CPU), stream, rows, size, CPU).numpy()

    def _parts(self, values: np.ndarray) -> list[slice]:
        return [slice(start, start + self._step) for start in range(0, len(values), self._step)]
