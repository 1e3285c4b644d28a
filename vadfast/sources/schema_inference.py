"""Decides the schema of a training table, from its cells and the `kinds` argument."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..data.arrays import to_numpy
from ..data.notices import PassthroughWarning, nothing_observed, terms, warn
from ..data.schema import KINDS, MOST_CATEGORIES, MOST_LEVELS, Column, Label, Name, Schema, listed, union
from ..data.table import Source, Table
from .measurements import refined, warn_of_sentinels, with_sentinels


class Hints(NamedTuple):
    """What the other options of `fit` say of the columns."""

    # Those that they treat as numbers, so that their codes are no categories. None stands for all.
    amounts: Container[Any] | None = ()
    texts: Sequence[Any] = ()  # in which they may name others
    bounds: Any = None  # the constant ones
    reads_values: bool = False  # whether to look for sentinels, angles and running numbers
    finds_rules: bool = False
    group: Any = None  # the outermost

    def is_amount(self, name: Name) -> bool:
        return self.amounts is None or name in self.amounts

    def is_ruled(self, name: Name) -> bool:
        """If so, the column is neither passed through nor taken for an angle."""
        return self.is_amount(name) or bool(self._texts_with(name))

    def values_of(self, name: Name) -> set[float]:
        """The numbers in the expressions that read a column."""
        texts = " ".join(self._texts_with(name)).replace("- ", "-")
        return set(map(float, re.findall(r"-?\b\d+\.?\d*", texts)))

    def _texts_with(self, name: Name) -> list[str]:
        word = re.compile(rf"(?<!\w){re.escape(str(name).strip())}(?!\w)")
        return [str(each) for each in self.texts if each is not None and word.search(str(each))]


NO_HINTS = Hints()


def with_inferred_schema(
    table: Table,
    kinds: Any = None,
    hints: Hints = NO_HINTS,
    whole: Source | None = None,
) -> Table:
    """Infers the kinds of a frame's columns, while an array's are numbers. `kinds` overrides both.

    If the table is a subsample, a key's levels are counted in the `whole` of X.
    """
    if kinds is None and not (table.named or hints.reads_values):
        return table
    given = given_kinds(table, kinds)
    found = [table.describe(place, kind) for place, kind in enumerate(given)]
    if hints.reads_values or "angle" in given:
        found = _by_values(table, found, given, hints)
    found = [_as_labels(table, place, *each, given[place], hints) for place, each in enumerate(found)]
    if whole and whole.named:
        from .keys import with_all_levels  # arrays do not load Arrow

        found = with_all_levels(found, given, table, whole)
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
    warn_of_sentinels(schema)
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
        cells = to_numpy(read.read(slice(None), slice(index, index + 1)))
        cells = cells[~np.isnan(cells)]
        codes = np.union1d(column.codes, cells.round() if column.kind == "integer" else cells)
        is_closed = column.kind == "integer" or len(codes) == len(column.codes)  # or it is no longer a scale
        grown[column.name] = replace(column, codes=tuple(codes.tolist()) if is_closed else ())
    return replace(schema, columns=tuple(grown.get(each.name, each) for each in schema.columns))


def _by_values(
    table: Table, found: list[tuple[Column, str]], given: list[str | None], hints: Hints
) -> list[tuple[Column, str]]:
    # Keys are left out, since they cost most to read.
    plain = (replace(each, kind="passthrough", categories=()) if each.is_key else each for each, _ in found)
    schema = Schema(tuple(plain), table.named)
    if not schema.numeric:
        return found
    table, found = table.under(schema), list(found)
    columns = with_sentinels(table, hints.bounds, hints.values_of) if hints.reads_values else schema.columns
    groups = None if hints.group is None else table.codes(place_of(table, hints.group, "groups"))
    for index, place in enumerate(schema.numeric):
        found[place] = columns[place], ""
        if given[place] == "angle" or (table.named and hints.reads_values):
            is_free = not hints.is_ruled(columns[place].name)
            found[place] = refined(
                table, index, columns[place], given[place], is_free, hints.finds_rules, groups
            )
    return found


def _as_labels(
    table: Table, place: int, column: Column, reason: str, kind: str | None, hints: Hints
) -> tuple[Column, str]:
    is_free = kind is None and not hints.is_amount(column.name) and not column.sentinels
    if is_free and column.kind == "integer" and column.codes:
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
