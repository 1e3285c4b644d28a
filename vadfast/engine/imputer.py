"""The engine as an `Imputer`. It is built once, never changes, and may serve several threads at a time."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..data.arrays import Array, to_numpy
from ..data.batches import batch_rows
from ..data.notices import diverged
from ..kernels.interrupts import WORK_PER_CALL, stop_if_asked
from ..kernels.native import builds
from ..kernels.philox import Stream
from ..kernels.thread_count import native_threads
from ..persistence.saved import Saved
from ..rules.solver import Problem, Solver
from ..structure.imputer import Draws, Imputer
from ..structure.structure import Structure
from .draws import draws_record
from .record import Record, model_record
from .rules import flags_of, places_of, rules_record

_module = importlib.import_module("..kernels._engine", __package__)

_TILE_CELLS = 1 << 15  # of a tile's expectations, for all its draws
_TILE_CASES = 1024  # rows times draws that a tile has at least, so that each column's gaps fill its vectors
_LEAST_TILE_ROWS = 16
_DRAWN_CELLS, _COEFFICIENTS = 1 << 23, 1 << 25  # held at once


class NativeImputer(Imputer):
    is_whole = True

    def __init__(self, saved: Saved, structure: Structure, kernels: Any = None) -> None:
        """`kernels` are by default those of this processor."""
        self.schema, self.transform, self._structure = saved.schema, saved.transform, structure
        self.solver = Solver(structure.rules, saved.found, saved.transform)
        self.has_lookups = bool(saved.info["lookups"])
        record = model_record(saved) | {"rules": rules_record(self.solver, structure)}
        self._engine = _module.Engine(
            kernels or builds.module.kernels(builds.chosen_instruction_set()), record
        )
        blocks = [saved.part(f"block.{index}.") for index in range(saved.info["blocks"])]
        # The chunks of a call all want the same draws, and so do a server's requests.
        self._draws_record = functools.lru_cache(1)(functools.partial(draws_record, blocks))
        self._most_draws = max(1, _COEFFICIENTS // max(1, sum(each["observed.mean"].size for each in blocks)))
        self._width = len(self.schema.numeric) + sum(self.schema.classes)
        self._row_work = _row_work(record, self._width)

    def working(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def chunk_rows(self, copies: int, on_host: bool) -> int:
        return batch_rows(len(self.schema.modelled) * max(1, copies // 8))

    def placed(self, values: Array) -> np.ndarray:
        return to_numpy(values)

    def complete_means(self, values: Array, asked: np.ndarray, broken: np.ndarray) -> Array:
        result, flags = np.empty_like(values), np.empty((2, len(values), broken.shape[1]), bool)
        self._call("complete_means", len(values), 1, values, asked[None], result, flags)
        if flags.any():
            broken += flags.sum(1)
        return result

    def complete_draws(self, values: Array, draws: Draws, broken: np.ndarray) -> Iterator[tuple[int, Array]]:
        flags, own = np.zeros((2, 2, len(values), broken.shape[1]), bool)
        for numbers, record in self._parts(draws, values.size):
            result = np.empty((len(numbers), *values.shape))
            self._call(
                "complete_draws", len(values), len(numbers), values, record, draws.first_row, result, own
            )
            flags |= own
            yield from zip(numbers, result, strict=True)
        broken += flags.sum(1)

    def fill(self, values: np.ndarray, hashes: Array | None) -> np.ndarray:
        return self._changed("fill", values)

    def draw_within(
        self,
        problem: Problem,
        rates: tuple[float, ...],
        given: np.ndarray,
        draws: Draws,
        whole: np.ndarray | None,
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """A finished model has forgotten its rows' hashes, and so has no use for the `whole` rows."""
        structure, ends, observed = self._structure, np.zeros((2, *given.shape)), np.zeros(given.shape, bool)
        for column, own in problem.domains.ends.items():
            ends[:, :, structure.places[column]] = own
        observed[:, structure.places] = problem.observed
        domains = {
            "ends": ends,
            "observed": observed,
            "active": np.ascontiguousarray(problem.domains.active.T),
            "free": places_of(problem.free, structure),
            "is_informed": flags_of([*problem.limits, *structure.rules.condition_columns], structure),
            "weighs": bool(rates),
        }
        for numbers, record in self._parts(draws, given.size):
            result, moved = (np.empty((len(numbers), *given.shape), dtype) for dtype in (float, bool))
            self._call(
                "draw_within",
                len(given),
                len(numbers),
                given,
                record,
                draws.first_row,
                domains,
                result,
                moved,
            )
            yield from zip(numbers, result, map(structure.own, moved), strict=True)

    def looked_up(self, values: np.ndarray) -> np.ndarray:
        return self._changed("look_up", values)

    def allowed(self, values: np.ndarray) -> np.ndarray:
        return self._changed("allow", values)

    def expectation(self, values: np.ndarray, column: int) -> np.ndarray:
        result = np.empty((len(values), max(len(self.schema.column_at(column).categories), 1)))
        self._call("expect", len(values), 1, values, column, result)
        return result

    def truncated_means(
        self, values: np.ndarray, column: int, ends: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        result = np.empty((len(values), 1))
        self._call("truncated_means", len(values), 1, values, column, ends.T, shares.T, result)
        return result[:, 0]

    def noise(self, stream: Stream, rows: int, size: int, is_uniform: bool) -> np.ndarray:
        result = np.empty((rows, size), np.float32)
        self._call("noise", rows, 1, stream.key, stream.first_row, is_uniform, result)
        return result

    def _parts(self, draws: Draws, cells: int) -> Iterator[tuple[range, Record]]:
        step = min(max(1, _DRAWN_CELLS // cells), self._most_draws, _TILE_CASES)
        for first in range(0, len(draws.numbers), step):
            numbers = draws.numbers[first : first + step]
            yield numbers, self._draws_record(numbers, draws.seed, draws.retry)

    def _changed(self, name: str, values: np.ndarray) -> np.ndarray:
        self._call(name, len(values), 1, result := values.copy())
        return result

    def _call(self, name: str, rows: int, draws: int, *arguments: Any) -> None:
        """A row's result does not depend on its tile. That takes a bounded time, so that Ctrl-C is prompt."""
        threads = native_threads()
        cases = min(max(_TILE_CELLS // self._width, _TILE_CASES), int(WORK_PER_CALL / self._row_work))
        most = max(cases // draws, _LEAST_TILE_ROWS // draws, 1)
        tiles = threads * -(-rows // (most * threads)) or 1  # as many for each thread
        try:
            tile_rows = max(-(-rows // tiles), min(most, _LEAST_TILE_ROWS))
            getattr(self._engine, name)(*arguments, (threads, tile_rows, stop_if_asked))
        except _module.Diverged:
            raise diverged() from None


def _row_work(record: Record, width: int) -> float:
    """About the multiply-adds of a row with many gaps."""
    decoders = [member["decoder"] for member in record["members"]]
    banks = sum(len(member["z"]) for member in record["members"]) * 2 * width
    modes = sum(len(each["weights"]) * (each["latents"] + 8) for each in decoders)
    return (
        banks
        + modes
        + sum(
            (len(block["place"]) / 2) ** 3 + 500 * len(block["forest.leaves"]) / 2
            for block in record["blocks"]
        )
    )
