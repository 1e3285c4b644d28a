"""Runs a model over a user's table, a chunk of rows at a time."""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..checks import whole_number
from ..data.schema import Name
from ..data.table import Filling, Source
from ..engine.record import is_covered
from ..imports import importing_for
from ..persistence.saved import Saved
from ..progress import progress_bar
from ..sources.dicts import PlainDicts
from ..sources.inputs import is_stream, open_source
from ..structure.completion import Completion
from ..structure.departures import Departure
from ..structure.imputer import Imputer
from ..structure.structure import Structure

if TYPE_CHECKING:
    from ..inference.ensemble import Ensemble

Plan = Callable[[Completion, Source], Filling]
Use = Callable[[Any, Filling], Any]


@dataclass(frozen=True)
class Runner:
    """Its `model` is a saved one only if the engine can run that. Either form is made on demand."""

    model: "Ensemble | Saved"
    structure: Structure
    progress: bool | None

    @cached_property
    def ensemble(self) -> "Ensemble":
        if not isinstance(self.model, Saved):
            return self.model
        with importing_for("this method"):
            from ..persistence.ensemble import ensemble_of
        return ensemble_of(self.model, None, "cpu", "cpu")

    def saved(self) -> Saved:
        if isinstance(self.model, Saved):
            return self.model
        from ..persistence.ensemble import saved_of

        return saved_of(self.model)

    @property
    def backend(self) -> str:
        return "cpu" if isinstance(self.model, Saved) else self.model.members[0].ops.name

    @cached_property
    def imputer(self) -> Imputer:
        if self.backend == "cpu" and is_covered(saved := self.saved()):
            from ..engine.imputer import NativeImputer  # whose module may not have been built

            return NativeImputer(saved, self.structure)
        from ..structure.torch_imputer import TorchImputer

        return TorchImputer(self.ensemble, self.structure)

    def open(self, X: Any, mask: Any, allow_empty: bool = False) -> Source:
        schema = self.structure.schema
        return open_source(X, mask, schema=schema, allow_empty=allow_empty).read_as(schema)

    def completion(self) -> Completion:
        return Completion(self.imputer, self.structure, self.model.settings.uses.drift_warning)

    def impute(self, X: Any, mask: Any, use: Use | None = None, columns: Any = None) -> Any:
        plan = partial(Completion.mean_filling, columns=self._names_of(columns))
        if use is None and mask is None and not self.structure.links_rows and is_stream(X):
            from .streaming import filled_stream

            return [filled_stream(X, self, plan)]
        return self.fill(X, mask, "impute", plan, use)

    def draw(
        self,
        X: Any,
        mask: Any,
        n: int,
        seed: int,
        offset: int,
        shift: Any,
        reference: Any,
        use: Use | None = None,
    ) -> Any:
        n, seed = whole_number("n", n, 1), whole_number("seed", seed, 0)
        offset = whole_number("row_offset", offset, 0, 2**47)
        departure = Departure(shift, reference, self.imputer, self.structure)
        plan = partial(Completion.draw_filling, n=n, seed=seed, offset=offset, departure=departure)
        return self.fill(X, mask, "draw", plan, use)

    def fill(self, X: Any, mask: Any, label: str, plan: Plan, use: Use | None = None) -> Any:
        """Returns the filled copies of X, unless there is another `use` for them."""
        with self.imputer.working(), progress_bar(label, self.progress) as show:
            is_plain = (
                use is None and mask is None and label != "reconstruct" and not self.structure.links_rows
            )
            dicts = PlainDicts.of(X, self.structure.schema) if is_plain else None
            # A partition of a Dask frame may have no rows, and `impute` is mapped over them all.
            source, completion = dicts or self.open(X, mask, allow_empty=label == "impute"), self.completion()
            filling = completion.off_markers(source, plan(completion, source))
            filling = filling._replace(show=lambda done: show(done / source.rows))
            result = use(source, filling) if use else list(source.filled(filling))
            completion.warn_of_broken_rules()
            return result

    def _names_of(self, columns: Any) -> frozenset[Name] | None:
        if columns is None:
            return None
        schema, names = self.structure.schema, set()
        for key in columns if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]:
            column = schema.columns[schema.place(key, "columns")]
            if column.kind == "passthrough":
                raise ValueError(
                    f"columns names {column.name!r}, which the model passes through and cannot fill"
                )
            names.add(column.name)
        return frozenset(names)


def has_engine() -> bool:
    return importlib.util.find_spec("..kernels._engine", __package__) is not None
