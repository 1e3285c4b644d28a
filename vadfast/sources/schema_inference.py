"""Decides the schema of a training table, from its cells and the `kinds` argument."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.notices import PassthroughWarning, nothing_observed, terms, warn
from ..data.schema import KINDS, MOST_CATEGORIES, MOST_LEVELS, Column, Label, Schema, listed, union
from ..data.table import Source, Table


def with_inferred_schema(
    table: Table, kinds: Any = None, amounts: Container[Any] = (), whole: Source | None = None
) -> Table:
    """Infers the kinds of a frame's columns, while an array's are numbers. `kinds` overrides both.

    The codes of a column that is named in `amounts` are not taken for categories. If the table is a
    subsample, a key's levels are counted in the `whole` of X.
    """
    if kinds is None and not table.named:
        return table
    found = [_described(table, place, kind, amounts) for place, kind in enumerate(given_kinds(table, kinds))]
    if whole and whole.named:
        from .keys import with_all_levels  # arrays do not load Arrow

        found = with_all_levels(found, given_kinds(table, kinds), table, whole)
    schema = Schema(tuple(column for column, _ in found), table.named)
    cure = f"{terms().kinds_usage} overrides this"
    if len(schema.modelled) == len(schema.keys):
        if all(reason == "no observed cell" for _, reason in found):
            raise nothing_observed()
        reasons = (
            "a key" if column.is_key else reason or f"set by {terms().kinds}" for column, reason in found
        )
        why = ", ".join(
            f"{column.name!r} ({each})" for column, each in zip(schema.columns, reasons, strict=True)
        )
        raise ValueError(
            f"{terms().table} has no column to model, since all are passed through: {why}. {cure}"
        )
    if why := ", ".join(f"{column.name!r} ({reason})" for column, reason in found if reason):
        warn(
            f"these columns are passed through, and not filled: {why}. {cure}",
            PassthroughWarning,
        )
    if blank := [column.name for column in schema.columns if any(map(_is_blank, column.categories))]:
        warn(f"empty text counts as a category in {listed(blank)}; {terms().mark_gap} if it is a gap")
    return table.under(schema)


def with_new_categories(schema: Schema, table: Table, whole: Source | None) -> Schema:
    """They come after the old ones, as far as there is room."""
    read = table.under(schema)  # which refuses a column of the wrong type
    matched = {
        place: each
        for place, each in schema.match(table.names, table.named).items()
        if each.kind in ("category", "key")
    }
    found = {place: table.describe(place, column.kind) for place, column in matched.items()}
    if whole and whole.named:
        from .keys import counted_in  # arrays do not load Arrow

        found |= counted_in(whole, {place: found[place][0] for place, each in matched.items() if each.is_key})
    grown = {}
    for place, column in matched.items():
        labels = found[place][0].categories
        if new := [label for label, code in zip(labels, column.finder(labels), strict=True) if code is None]:
            categories = union([*column.categories, *new])[
                : MOST_LEVELS if column.is_key else MOST_CATEGORIES
            ]
            levels = union([*column.levels, *new]) if column.levels else ()
            grown[column.name] = replace(column, categories=categories, levels=levels)
    for column in (each for each in schema.columns if each.codes):  # the only values that it may be given
        index = schema.index_of[column.name]
        cells = read.read(slice(None), slice(index, index + 1)).cpu().numpy()
        codes = np.union1d(column.codes, cells[~np.isnan(cells)].round())
        grown[column.name] = replace(column, codes=tuple(codes.tolist()))
    return replace(schema, columns=tuple(grown.get(each.name, each) for each in schema.columns))


def _described(table: Table, place: int, kind: str | None, amounts: Container[Any]) -> tuple[Column, str]:
    column, reason = table.describe(place, kind)
    if kind is None and column.codes and column.name not in amounts:
        from ..data.frames.kinds import holds_labels  # only frames have codes, and arrays do not load Arrow

        if holds_labels(column):
            return table.describe(place, "category")
    return column, reason


def _is_blank(label: Label) -> bool:
    return isinstance(label, str) and not label.strip()


def given_kinds(source: Source, kinds: Any) -> list[str | None]:
    """Reads the `kinds` argument. Each column of X gets its kind, or None if that is to be inferred."""
    names = source.names
    if not isinstance(kinds, Mapping | None):
        raise TypeError(f"kinds must be a dict from columns to kinds, such as {{{names[0]!r}: 'category'}}")
    given: list[str | None] = [None] * len(names)
    if not kinds:
        return given
    bare = _bare_schema(source)
    for name, kind in kinds.items():
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(f"kinds makes column {name!r} {kind!r}; choose from {listed(list(KINDS))}")
        given[bare.place(name, terms().kinds)] = kind
    return given


def place_of(source: Source, name: Any, argument: str) -> int:
    return _bare_schema(source).place(name, argument)


def _bare_schema(source: Source) -> Schema:
    return Schema(tuple(Column(name, "number") for name in source.names), source.named)
