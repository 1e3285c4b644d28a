"""Whatever a user passes as X, as a Table with a schema.

The modules for frames are imported only when one arrives, so that arrays do not wait for Arrow.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import coded
from .notices import PassthroughWarning, UnseenCategoryWarning, warn
from .schema import KINDS, Column, Name, Schema, listed
from .table import FRAME_CONTAINERS, Table, is_frame


def training_table(X: Any, mask: Any, kinds: Any) -> Table:
    """Infers the kinds of a frame's columns. An array's are numbers. `kinds` overrides both."""
    if is_frame(X):
        from .frame import FrameTable, Source

        source = Source(X, mask)
        schema = _infer(source.names, True, kinds, source.describe)
        return FrameTable(source, schema, schema.modelled)
    table = _array_table(X, mask)
    if kinds is None:
        return table
    names: list[Name] = list(range(table.columns))
    schema = _infer(names, False, kinds, lambda place, kind: coded.describe(table, place, kind or "number"))
    return _arranged(table, schema)


def new_table(X: Any, mask: Any, schema: Schema) -> Table:
    """X as the model that has this schema reads it."""
    table: Table
    if is_frame(X):
        from .frame import FrameTable, Source

        source = Source(X, mask)
        table = FrameTable(source, schema, _match(source.names, schema))
    else:
        table = _array_table(X, mask)
        _check_width(table.columns, schema)
        for column in schema.columns:
            if column.kind == "date" or any(isinstance(label, str) for label in column.categories):
                raise TypeError(
                    f"X is an array, but column {column.name!r} is not numbers; pass a data frame"
                )
        table = _arranged(table, schema)
        if isinstance(table, coded.CodedTable):
            table.find_unseen()
    if table.unseen:
        which = "; ".join(f"{listed(labels, 5)} in column {name!r}" for name, labels in table.unseen.items())
        warn(
            f"X has categories that training did not: {which}. The model treats those cells as missing, "
            "and impute and draw keep them as they are",
            UnseenCategoryWarning,
        )
    return table


def blank_table(rows: int, schema: Schema, container: str, device: torch.device) -> Table:
    """A table of gaps, for the model to fill in every cell."""
    if container in FRAME_CONTAINERS:
        from .frame import BlankFrameTable

        return BlankFrameTable(rows, schema, container)
    return _arranged(Table.blank(rows, len(schema.columns), container, device), schema)


def _array_table(X: Any, mask: Any) -> Table:
    if is_frame(mask):
        from .frame import mask_array

        mask = mask_array(mask)
    return Table(X, mask)


def _arranged(table: Table, schema: Schema) -> Table:
    if len(schema.numeric) < len(schema.columns):
        return coded.CodedTable(table, schema)
    table.schema = schema
    return table


def _infer(
    names: list[Name], named: bool, kinds: Any, describe: Callable[[int, str | None], tuple[Column, str]]
) -> Schema:
    if not isinstance(kinds, Mapping | None):
        raise TypeError(f"kinds must be a dict from columns to kinds, such as {{{names[0]!r}: 'category'}}")
    bare, given = Schema(tuple(Column(name, "number") for name in names), named), {}
    for name, kind in (kinds or {}).items():
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"kinds makes column {name!r} {kind!r}; choose from {listed(list(KINDS))}")
        given[bare.place(name, "kinds")] = kind
    found = [describe(place, given.get(place)) for place in range(len(names))]
    schema = Schema(tuple(column for column, _ in found), named)
    if not schema.modelled:
        if all(reason == "no observed cell" for _, reason in found):
            raise ValueError("X has no observed cell. If you gave a mask, it must be true where one is")
        why = ", ".join(f"{column.name!r} ({reason or 'set by kinds'})" for column, reason in found)
        raise ValueError(
            f"X has no column to model, since all are passed through: {why}. kinds= overrides this"
        )
    if why := ", ".join(f"{column.name!r} ({reason})" for column, reason in found if reason):
        warn(
            f"these columns are passed through, neither modelled nor filled: {why}. kinds= overrides this",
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
            f"X lacks column{'s' * (len(lacking) > 1)} {listed(lacking)}, which the model was fitted on; "
            "to have a column imputed, add it with every cell missing"
        )
    return [places[name] for name in wanted]


def _check_width(columns: int, schema: Schema) -> None:
    if columns != len(schema.columns):
        raise ValueError(f"X has {columns} columns, but the model was fitted on {len(schema.columns)}")
