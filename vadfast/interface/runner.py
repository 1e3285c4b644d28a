"""Runs a model over a user's table, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ..checks import whole_number
from ..data.table import LEAST_CHUNK_ROWS, Chunks, Filling, Source
from ..inference.drift import DriftCheck
from ..inference.ensemble import Ensemble
from ..kernels.threads import serial_torch
from ..model.decoders import own_module
from ..rules.solver import Solver
from ..runtime import plain_torch, progress_bar
from ..sources.inputs import open_source
from ..structure.completion import Completion
from ..structure.departures import Departure
from ..structure.structure import Structure

_Plan = Callable[[Completion, Source], Filling]
_Use = Callable[[Any, Filling], Any]
_Show = Callable[[int], None]


@dataclass(frozen=True)
class Runner:
    ensemble: Ensemble
    structure: Structure
    progress: bool | None

    def open(self, X: Any, mask: Any, allow_empty: bool = False) -> Source:
        schema = self.structure.schema
        return open_source(X, mask, schema=schema, allow_empty=allow_empty).read_as(schema)

    def completion(self) -> Completion:
        return Completion(self.ensemble, self.structure, self.solver)

    @cached_property
    def solver(self) -> Solver:
        return Solver(self.structure.rules, self.ensemble.found, self.ensemble.transform)

    @contextmanager
    def working(self, on_kernels: bool = True) -> Iterator[None]:
        """`on_kernels` is for work that is nearly all in the CPU's tile kernels, where the model has them."""
        first = self.ensemble.members[0]
        has_kernels = first.ops.name == "cpu" and own_module(first.decoder) is None
        with plain_torch(), serial_torch(on_kernels and has_kernels):
            yield

    @contextmanager
    def reading(
        self, X: Any, mask: Any, label: str, on_kernels: bool = True
    ) -> Iterator[tuple[Source, _Show]]:
        """X under the model's schema, and a function that shows how many of its rows are done."""
        with self.working(on_kernels), progress_bar(label, self.progress) as show:
            # A partition of a Dask frame may have no rows, and `impute` is mapped over them all.
            source = self.open(X, mask, allow_empty=label == "impute")
            yield source, lambda done: show(done / source.rows)

    def chunks(self, source: Source, show: _Show, step: int | None = None) -> Chunks:
        for rows, values in source.chunks(LEAST_CHUNK_ROWS, self.ensemble.device, step):
            yield rows, self.structure.extended(values.to(self.ensemble.device))
            show(rows.stop)

    def impute(self, X: Any, mask: Any, use: _Use | None = None) -> Any:
        return self._fill(X, mask, "impute", Completion.mean_filling, use)

    def draw(
        self,
        X: Any,
        mask: Any,
        n: int,
        seed: int,
        offset: int,
        shift: Any,
        reference: Any,
        use: _Use | None = None,
    ) -> Any:
        n, seed = whole_number("n", n, 1), whole_number("seed", seed, 0)
        offset = whole_number("row_offset", offset, 0, 2**47)
        departure = Departure(shift, reference, self.ensemble, self.structure)
        plan = partial(Completion.draw_filling, n=n, seed=seed, offset=offset, departure=departure)
        return self._fill(X, mask, "draw", plan, use)

    def reconstruct(self, X: Any, mask: Any) -> Any:
        ensemble, structure, checked = self.ensemble, self.structure, DriftCheck(self.ensemble)
        filling = Filling(
            lambda values, _: [(0, structure.own(ensemble.reconstruct(checked(structure.extended(values)))))],
            every_cell=True,
            large_chunks=ensemble.amortised is not None,
        )
        return self._fill(X, mask, "reconstruct", lambda *_: filling, None)

    def _fill(self, X: Any, mask: Any, label: str, plan: _Plan, use: _Use | None) -> Any:
        """Returns the filled copies of X, unless there is another `use` for them."""
        with self.reading(X, mask, label) as (source, show):
            completion = self.completion()
            filling = plan(completion, source)._replace(worker=self.ensemble.device, show=show)
            result = use(source, filling) if use else list(source.filled(filling))
            completion.warn_of_broken_rules()
            return result
