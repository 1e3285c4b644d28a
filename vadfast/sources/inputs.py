"""Whatever a user passes as X, as a Table with a schema.

The modules for frames are imported only when one arrives, so that arrays do not wait for Arrow.
"""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from ..data import coded
from ..data.notices import PassthroughWarning, UnseenCategoryWarning, nothing_observed, terms, warn
from ..data.schema import KINDS, Column, Label, Name, Schema, listed
from ..data.stream import Stream, batch_rows
from ..data.table import FRAME_CONTAINERS, Table, check_shape, is_frame

if TYPE_CHECKING:
    from ..data.frames.frame import Source

Opened: TypeAlias = "Table | Source | Stream"


def open_input(X: Any, mask: Any) -> Opened:
    """X with its form checked, and none of its cells read."""
    if isinstance(X, str | os.PathLike):
        if mask is not None:
            raise ValueError("mask cannot go with a path; in the file, make the gaps null or NaN")
        from ..io import read_parquet

        X = read_parquet(Path(X))
    if isinstance(X, Stream):
        check_shape((X.rows, len(X.schema)))
        return X
    return _open_in_memory(X, mask)


def training_table(X: Any, mask: Any, kinds: Any) -> Table:
    """All of an array or frame, with the kinds of its columns inferred."""
    return fitted_table(_open_in_memory(X, mask), kinds)


def new_table(X: Any, mask: Any, schema: Schema) -> Table:
    """All of an array or frame, as the model that has this schema reads it."""
    return read_as(_open_in_memory(X, mask), schema)


def copy_if_empty(X: Any, schema: Schema) -> Any:
    """A copy of a frame that has the model's columns and no rows, as a partition may. Otherwise None."""
    if not is_frame(X):
        return None
    from ..data.frames.libraries import open_frame

    frame, names = open_frame("X", X)
    if len(X):
        return None
    _match(names, schema)
    return frame.replace({})


def fitted_table(opened: "Table | Source", kinds: Any) -> Table:
    """Infers the kinds of a frame's columns. An array's are numbers. `kinds` overrides both."""
    if not isinstance(opened, Table):
        from ..data.frames.frame import FrameTable

        schema = _infer(given_kinds(opened, kinds, None), True, opened.describe)
        return FrameTable(opened, schema, schema.modelled)
    if kinds is None:
        return opened
    given = given_kinds(opened, kinds, None)
    schema = _infer(given, False, lambda place, kind: coded.describe(opened, place, kind or "number"))
    return _arranged(opened, schema)


def read_as(opened: "Table | Source", schema: Schema) -> Table:
    """As the model that has this schema reads it, with a warning of categories that it does not know."""
    table = table_under(opened, schema)
    table.find_unseen()
    warn_of_unseen(table.unseen)
    return table


def table_under(opened: "Table | Source", schema: Schema) -> Table:
    places = modelled_places(opened, schema)
    if isinstance(opened, Table):
        return _arranged(copy.copy(opened), schema)
    from ..data.frames.frame import FrameTable

    return FrameTable(opened, schema, places)


def batches_of(opened: Opened, schema: Schema) -> Iterator[Table]:
    """All the rows, in tables of bounded size."""
    parts: Iterator[Table | Source]
    if isinstance(opened, Table):
        parts = map(opened.take, opened.slices(step=batch_rows(opened.columns)))
    else:
        parts = opened.sources()
    return (table_under(part, schema) for part in parts)


def modelled_places(opened: Opened, schema: Schema) -> list[int]:
    """Where the input has each modelled column."""
    if not isinstance(opened, Table):
        return _match(_names(opened), schema)
    _check_width(opened.columns, schema)
    for column in schema.columns:
        if column.kind == "date" or any(isinstance(label, str) for label in column.categories):
            raise TypeError(f"X is an array, but column {column.name!r} is not numbers; pass a data frame")
    return schema.modelled


def given_kinds(opened: Opened, kinds: Any, schema: Schema | None) -> list[str | None]:
    """For each column of the input, the kind that a model's schema or the user gives it."""
    names = _names(opened)
    if schema is not None:
        own = dict(zip(modelled_places(opened, schema), schema.modelled, strict=True))
        return [
            schema.columns[own[place]].kind if place in own else "passthrough" for place in range(len(names))
        ]
    if not isinstance(kinds, Mapping | None):
        raise TypeError(f"kinds must be a dict from columns to kinds, such as {{{names[0]!r}: 'category'}}")
    given: list[str | None] = [None] * len(names)
    bare = Schema(tuple(Column(name, "number") for name in names if kinds), not isinstance(opened, Table))
    for name, kind in (kinds or {}).items():
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"kinds makes column {name!r} {kind!r}; choose from {listed(list(KINDS))}")
        given[bare.place(name, terms().kinds)] = kind
    return given


def warn_of_unseen(unseen: Mapping[Name, list[Label]]) -> None:
    if unseen:
        which = "; ".join(f"{listed(labels, 5)} in column {name!r}" for name, labels in unseen.items())
        warn(
            f"{terms().table} has categories that training did not: {which}. The model treats those cells "
            "as missing, and impute and draw keep them as they are",
            UnseenCategoryWarning,
        )


def blank_table(rows: int, schema: Schema, container: str, device: torch.device) -> Table:
    """A table of gaps, for the model to fill in every cell."""
    if container in FRAME_CONTAINERS:
        from ..data.frames.frame import BlankFrameTable

        return BlankFrameTable(rows, schema, container)
    return _arranged(Table.blank(rows, len(schema.columns), container, device), schema)


def _array_table(X: Any, mask: Any) -> Table:
    if is_frame(mask):
        from ..data.frames.frame import mask_array

        mask = mask_array(mask)
    return Table(X, mask)


def _arranged(table: Table, schema: Schema) -> Table:
    if len(schema.numeric) < len(schema.columns):
        return coded.CodedTable(table, schema)
    table.schema = schema
    return table


def _open_in_memory(X: Any, mask: Any) -> "Table | Source":
    if is_frame(X):
        from ..data.frames.frame import Source

        return Source(X, mask)
    return _array_table(X, mask)


def _names(opened: Opened) -> list[Name]:
    if isinstance(opened, Table):
        return list(range(opened.columns))
    return opened.schema.names if isinstance(opened, Stream) else opened.names


def _infer(
    given: list[str | None], named: bool, describe: Callable[[int, str | None], tuple[Column, str]]
) -> Schema:
    found = [describe(place, kind) for place, kind in enumerate(given)]
    schema = Schema(tuple(column for column, _ in found), named)
    cure = f"{terms().kinds_usage} overrides this"
    if not schema.modelled:
        if all(reason == "no observed cell" for _, reason in found):
            raise nothing_observed()
        why = ", ".join(
            f"{column.name!r} ({reason or 'set by ' + terms().kinds})" for column, reason in found
        )
        raise ValueError(
            f"{terms().table} has no column to model, since all are passed through: {why}. {cure}"
        )
    if why := ", ".join(f"{column.name!r} ({reason})" for column, reason in found if reason):
        warn(
            f"these columns are passed through, neither modelled nor filled: {why}. {cure}",
            PassthroughWarning,
        )
    return schema


def _match(names: list[Name], schema: Schema) -> list[int]:
    """Where a frame has each modelled column."""
    if not schema.named:
        _check_width(len(names), schema)
        return schema.modelled
    places = {name: place for place, name in enumerate(names)}
    wanted = [schema.columns[place].name for place in schema.modelled]
    # In a file, the name 0 becomes text, and a name loses its padding.
    spare = {str(name).strip(): places[name] for name in places.keys() - schema.kinds.keys()}
    places |= {
        name: spare.pop(key) for name in wanted if name not in places and (key := str(name).strip()) in spare
    }
    if lacking := [name for name in wanted if name not in places]:
        raise ValueError(
            f"{terms().table} lacks column{'s' * (len(lacking) > 1)} {listed(lacking)}, which the model was "
            "fitted on; to have a column imputed, add it with every cell missing"
        )
    return [places[name] for name in wanted]


def _check_width(columns: int, schema: Schema) -> None:
    if columns != len(schema.columns):
        raise ValueError(
            f"{terms().table} has {columns} columns, but the model was fitted on {len(schema.columns)}"
        )
