"""A model's rules, groups and time, and how they turn a source into runs of rows that belong together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..analysis.models import Analysis
from ..data.arrays import Array, library_of, placed_as, to_numpy
from ..data.batches import batch_rows
from ..data.memory import check_fits
from ..data.schema import Column, Schema
from ..data.table import Source
from ..rules.parser import Expression, parse
from ..rules.rules import Rules
from .layout import Layout, runs_of_whole_groups
from .monotone import Direction
from .states.chains import Chain
from .states.model import StateModel

_WORKING_COPIES = 8  # of a run's rows, while it is filled


class Run(NamedTuple):
    """Consecutive rows of X that hold whole groups."""

    rows: Any  # a slice of X
    values: np.ndarray
    layout: Layout


@dataclass(frozen=True, eq=False)
class Structure:
    """The ensemble has the columns of `rules.schema`, and after their numbers those of the context.

    Attributes:
        groups: The places of the columns that name a row's groups, with the outermost first.
        time: The expression for a row's time.
        constant: For each level, the places in a row of the columns that never vary within its groups, and do
            vary within those of the level before.
        unanswered: For each of `rules.optional`, the rate of `nonresponse.py`.
        monotone: The columns that never fall over time, or never rise.
        chains: Those of the categories that last.
    """

    rules: Rules
    groups: tuple[int, ...] = ()
    time: str | None = None
    constant: tuple[tuple[int, ...], ...] = ()
    states: StateModel | None = None
    unanswered: tuple[float, ...] = ()
    monotone: tuple[Direction, ...] = ()
    chains: tuple[Chain, ...] = ()
    analysis: Analysis | None = None

    @property
    def schema(self) -> Schema:
        return self.rules.schema

    @property
    def links_rows(self) -> bool:
        return bool(self.groups) or self.time is not None

    @cached_property
    def constant_columns(self) -> list[int]:
        return sorted(column for columns in self.constant for column in columns)

    @property
    def context_columns(self) -> int:
        return self.states.axes.shape[1] if self.states else 0

    @cached_property
    def clock(self) -> Expression | None:
        clock = None if self.time is None else parse(self.time, self.schema, "time")
        if clock and (clock.type in ("text", "condition") or not clock.node.columns):
            raise ValueError(
                f"time must be a column of dates or numbers, and {self.time!r} is not; convert it"
            )
        return clock

    @cached_property
    def extended_schema(self) -> Schema:
        schema = self.schema
        places = range(len(schema.columns), len(schema.columns) + self.context_columns)
        stem = "context" + "_" * max(len(str(name)) for name in schema.kinds)  # longer than any of X's names
        added = (Column(f"{stem}{place}" if schema.named else place, "number") for place in places)
        return replace(schema, columns=(*schema.columns, *added))

    @cached_property
    def places(self) -> list[int]:
        """Of a row's own columns in the ensemble's rows."""
        numeric = len(self.schema.numeric)
        return [
            index + self.context_columns * (index >= numeric) for index in range(len(self.schema.modelled))
        ]

    def extended(self, values: Array, context: Array | None = None) -> Array:
        """Rows as the ensemble takes them. With no `context`, each stands alone."""
        if not self.context_columns:
            return values
        numeric, shape = len(self.schema.numeric), (len(values), self.context_columns)
        context = placed_as(np.full(shape, math.nan) if context is None else context, values)
        return library_of(values).hstack([values[:, :numeric], context, values[:, numeric:]])

    def own(self, values: Array) -> Array:
        """The inverse of `extended`."""
        if not self.context_columns:
            return values
        numeric = len(self.schema.numeric)
        return library_of(values).hstack([values[:, :numeric], values[:, numeric + self.context_columns :]])

    def levels_of(self, source: Source) -> np.ndarray:
        """As `Layout.levels`. A row whose group is missing has one of its own."""
        levels = [np.zeros(source.rows, np.int64)]
        for place in self.groups:
            codes = source.codes(self.schema.locate(place, source.names, source.named))
            codes = np.where(codes < 0, codes.max() + (codes < 0).cumsum(), codes)
            # Class 1 of one school is not class 1 of another.
            levels.append(
                np.unique(levels[-1] * (codes.max() + 1) + codes, return_inverse=True)[1]
                if len(levels) > 1
                else codes
            )
        return np.stack(levels[bool(self.groups) :])

    def offsets_of(self, source: Source) -> np.ndarray:
        """[rows] the seconds by which the clock is ahead of true instants."""
        zoned = [
            i
            for i in (self.clock.node.columns if self.clock else ())
            if "tz=" in self.schema.column_at(i).storage
        ]
        if len(zoned) != 1 or not self.clock or self.clock.type != "date":
            return np.zeros(source.rows)
        place = self.schema.locate(self.schema.modelled[zoned[0]], source.names, source.named)
        return np.concatenate(
            [batch.clock_offsets(place, self.schema.column_at(zoned[0])) for batch in source.batches()]
        )

    def layout_of(self, values: np.ndarray, levels: np.ndarray, offsets: np.ndarray) -> Layout:
        clock = self.clock.node(values) if self.clock else np.zeros(len(values))
        clock = np.where(np.isfinite(clock), clock, np.nan)
        return Layout(levels, clock - offsets, clock)

    def runs(self, source: Source, copies: int = 0) -> Iterator[Run]:
        """All of a source that is under the schema. Room is checked for so many more `copies` of a run."""
        levels, offsets, columns = self.levels_of(source), self.offsets_of(source), len(self.schema.modelled)
        runs = runs_of_whole_groups(levels[0], batch_rows(columns))
        longest = max(rows.stop - rows.start for rows in runs)
        what, cure = (
            "the series, which is held whole,",
            "Pass a stretch of time at a time, or name its groups",
        )
        if self.groups:
            what = f"a run of {longest:,} rows, in which groups overlap,"
            cure = (
                f"Sort the rows by {self.schema.columns[self.groups[0]].name!r}, to be read a group at a time"
            )
        check_fits(8 * longest * (columns + self.context_columns) * (_WORKING_COPIES + copies), what, cure)
        chunks, held = source.chunks(), np.empty((0, columns))
        for rows in runs:
            parts, count = [held], rows.stop - rows.start
            while sum(map(len, parts)) < count:
                parts.append(to_numpy(next(chunks)[1]))
            values, held = np.split(np.concatenate(parts), [count])
            yield Run(rows, values, self.layout_of(values, levels[:, rows], offsets[rows]))

    def known(self, values: np.ndarray, layout: Layout | None) -> np.ndarray:
        """The rows with the gaps filled that their groups and rules leave no doubt about."""
        if self.constant_columns and layout:
            values = self.rules.determined(values).copy()  # what one row gives holds for its group
            for columns, level in zip(self.constant, layout.outer, strict=True):
                cells = values[:, list(columns)]
                values[:, list(columns)] = with_gaps_from(cells, level.first_in_group(cells))
        return self.rules.determined(values)


def with_gaps_from(cells: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(cells), others, cells)
