"""Departures from missing at random, for sensitivity analyses: the `shift` and `reference` of `draw`."""

import math
import numbers
import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..data.host_transform import HostTransform
from ..data.schema import CATEGORICAL, NUMERIC, Finder, listed
from ..rules.expressions import Node, constant
from ..rules.parser import parse
from .chunk import Chunk, class_chances
from .imputer import Imputer
from .layout import Layout
from .structure import Structure

if TYPE_CHECKING:
    from .states.model import StateModel

_BLANK_CELLS, _MOST_BLANK_ROWS = 1 << 18, 4096  # of each arm, from which its means are taken
_SURE = 1e-3  # a chance is kept so far from 0 and 1
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def two_classes(transform: HostTransform, structure: Structure, index: int) -> np.ndarray | None:
    """The values of a column that has only two."""
    column = structure.schema.column_at(index)
    if column.kind in CATEGORICAL:
        return np.arange(2.0) if len(column.categories) == 2 else None
    return transform.censored[:, index] if transform.is_two_valued[index] and not column.period else None


class Departure:
    """For one call. An amount is in a column's own units, or in log odds if the column has two classes."""

    def __init__(self, shift: Any, reference: Any, imputer: Imputer, structure: Structure) -> None:
        self._imputer, self._structure = imputer, structure
        self._classes = {
            index: classes
            for index in range(len(structure.schema.modelled) * bool(shift or reference))
            if (classes := two_classes(imputer.transform, structure, index)) is not None
        }
        self._shifts, self._reference = self._read_shifts(shift), self._read_reference(reference)
        self._arm_means: dict[tuple[float, int], np.ndarray] = {}

    def __bool__(self) -> bool:
        return bool(self._shifts or self._reference)

    @property
    def columns(self) -> set[int]:
        """Those that it may move."""
        return {*self._shifts, *(np.flatnonzero(self._is_movable).tolist() if self._reference else ())}

    def applied(
        self,
        chunk: Chunk,
        rows: np.ndarray,
        context: np.ndarray | None,
        states: "StateModel | None",
        draw: int,
        seed: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows with their gaps moved, and which cells are thereby set."""
        amounts, is_set = np.zeros_like(rows), np.zeros(rows.shape, bool)
        if self._reference:
            amounts = self._jumps(chunk, rows, states, draw, seed)
            is_set = (amounts != 0) | (amounts != 0).any(1, keepdims=True) & self._is_movable
        for index, amount in self._shifts.items():
            own = np.nan_to_num(amount(chunk.applied(rows)), posinf=0, neginf=0)
            amounts[:, index] += own
            is_set[:, index] = True
        amounts *= np.isnan(chunk.known)
        moved, chances = rows.copy(), chunk.noise(seed, "shift", draw, rows.shape[1])
        for index in np.flatnonzero(amounts.any(0)).tolist():
            if index in self._classes:
                moved[:, index] = self._flipped(
                    chunk, rows, context, index, amounts[:, index], chances[:, index]
                )
            else:
                self._add(chunk, moved, index, amounts[:, index], chances[:, index])
        for index in self._structure.schema.cosines:
            is_set[:, index + 1] = is_set[:, index]
        for level, constant_columns in chunk.constant:
            moved[:, constant_columns] = level.first_in_group(moved[:, constant_columns])
        return moved, is_set

    def _add(
        self, chunk: Chunk, rows: np.ndarray, index: int, amount: np.ndarray, chance: np.ndarray
    ) -> None:
        """In place. A whole number is rounded at random, so that it moves by the amount on average."""
        column = self._structure.schema.column_at(index)
        if column.period:
            point = (rows[:, index] + 1j * rows[:, index + 1]) * np.exp(
                1j * math.tau * amount / column.period
            )
            rows[:, index], rows[:, index + 1] = point.real, point.imag
            return
        step = np.floor(amount / column.spacing + chance) * column.spacing if column.spacing else amount
        ends = chunk.problem.domains.ends.get(index, self._imputer.transform.bounds[:, index])
        rows[:, index] = np.where(amount != 0, (rows[:, index] + step).clip(*ends), rows[:, index])

    def _flipped(
        self,
        chunk: Chunk,
        rows: np.ndarray,
        context: np.ndarray | None,
        index: int,
        amount: np.ndarray,
        chance: np.ndarray,
    ) -> np.ndarray:
        """As few drawn cells change their class as will move the log odds of the second by the amount."""
        classes, at, cells = self._classes[index], np.flatnonzero(amount), rows[:, index].copy()
        own = None if context is None else context[at]
        found = class_chances(self._imputer, self._structure, chunk.known[at], own, index, classes)
        old = found[:, 1].clip(_SURE, 1 - _SURE)
        new, is_second = (1 + np.tanh((_logit(old) + amount[at]) / 2)) / 2, cells[at] > classes.mean()
        flips = chance[at] < np.where(is_second, (old - new) / old, (new - old) / (1 - old))
        cells[at] = classes[(is_second ^ flips).astype(int)]
        return cells

    @property
    def _is_movable(self) -> np.ndarray:
        """bool [columns] that jump. Other categories follow them."""
        schema, derived = self._structure.schema, self._structure.rules.targets("derived")
        columns = map(schema.column_at, range(len(schema.modelled)))
        flags = np.array([each.kind in NUMERIC and not each.period for each in columns])
        flags[list(self._classes)] = True
        flags[[*derived, *(self._reference or ())[:1]]] = False
        return flags

    def _jumps(
        self, chunk: Chunk, rows: np.ndarray, states: "StateModel | None", draw: int, seed: int
    ) -> np.ndarray:
        """[rows, columns] the reference arm's means less those of each row's own, in this draw.

        Added to an ordinary draw, that is jump to reference (Carpenter, Roger and Kenward, 2013).
        """
        assert self._reference
        (arm, reference), layout = self._reference, chunk.layout
        if layout and states and arm in states.features.linear.column.tolist():
            jumps = self._jumps_in_time(layout, rows, states)
        else:
            arms, which = np.unique(rows[:, arm], return_inverse=True)
            means = np.stack([self._mean_of(chunk, each, draw, seed) for each in (reference, *arms.tolist())])
            jumps = (means[0] - means[1:])[which]
        # A gap between two visits is no dropout.
        if layout and self._structure.clock:
            jumps *= layout.after_last(chunk.problem.observed)
        else:
            for visits in self._visits:
                is_observed = chunk.problem.observed[:, visits]
                jumps[:, visits] *= ~np.logical_or.accumulate(is_observed[:, ::-1], axis=1)[:, ::-1]
        return np.nan_to_num(jumps) * self._is_movable * (rows[:, arm, None] != reference)

    @cached_property
    def _visits(self) -> list[list[int]]:
        """In wide form, each set of columns whose names differ only in one number, in the order of that."""
        assert self._reference
        schema, series = self._structure.schema, defaultdict[tuple[str, str], dict[int, float]](dict)
        for name, index in schema.index_of.items():
            for number in _NUMBER.finditer(text := str(name)):
                series[text[: number.start()], text[number.end() :]][index] = float(number[0])
        # Numbers that the arm has too, as in an array, only count the columns.
        visits = (each for each in series.values() if self._reference[0] not in each)
        return [sorted(each, key=each.__getitem__) for each in visits]

    def _jumps_in_time(self, layout: Layout, rows: np.ndarray, states: "StateModel") -> np.ndarray:
        assert self._reference
        (arm, reference), features, signals = self._reference, states.features, []
        for arms in (reference, rows[:, arm]):
            blank = np.full_like(rows, math.nan)
            blank[:, arm] = arms
            signals.append(states.signals(blank, layout)[0])
        jumps, steps = np.zeros_like(rows), features.steps(rows, signals[0] - signals[1])
        for feature, index in enumerate(features.linear.column.tolist()):
            if index in self._classes:
                new, old = (features.in_user_units(each)[:, feature] for each in signals)
                if features.linear.level[feature] == 0:  # the feature is the chance of the first class
                    new, old = 1 - new, 1 - old
                jumps[:, index] = self._log_odds(new, index) - self._log_odds(old, index)
            else:
                jumps[:, index] = steps[:, feature]
        return jumps

    def _mean_of(self, chunk: Chunk, value: float, draw: int, seed: int) -> np.ndarray:
        """[columns] in an arm. All arms take the same noise, so that little is left in their differences."""
        assert self._reference
        if (value, draw) not in self._arm_means:
            columns = chunk.known.shape[1]
            blank = np.full((min(_BLANK_CELLS // columns + 64, _MOST_BLANK_ROWS), columns), math.nan)
            blank[:, self._reference[0]] = value
            arm = Chunk(self._imputer, self._structure, blank)
            [(_, drawn, _)] = arm.drawn(arm.known, None, range(draw, draw + 1), seed, ())
            cells = arm.applied(drawn)
            means = np.ma.masked_invalid(cells).mean(0).filled(math.nan)
            for index in self._classes:
                means[index] = self._log_odds(means[index], index)
            self._arm_means[value, draw] = means
        return self._arm_means[value, draw]

    def _log_odds(self, mean: np.ndarray, index: int) -> np.ndarray:
        low, high = self._classes[index].tolist()
        return _logit(np.clip((mean - low) / (high - low), _SURE, 1 - _SURE))

    def _read_reference(self, reference: Any) -> tuple[int, float] | None:
        """The arm's place in a row, and the reference's value there."""
        if reference is None:
            return None
        if not isinstance(reference, Mapping) or len(reference) != 1:
            raise TypeError(
                f"reference must name one column and its arm, as in {{'arm': 'placebo'}}, not {reference!r}"
            )
        [(name, label)], schema = reference.items(), self._structure.schema
        column = schema.columns[schema.place(name, "reference")]
        index = schema.index_of.get(column.name, -1)
        if column.kind in CATEGORICAL:
            arms, [found] = list(column.categories), column.finder([label])
        elif index in self._classes:
            arms = self._classes[index].tolist()
            found = next((each for each in arms if Finder([each])([label]) == [0]), None)
        else:
            raise ValueError(
                f"reference names column {name!r}, which has no arms; give it the kind 'category'"
            )
        if found is None:
            raise ValueError(f"reference has {label!r}, but the arms in column {name!r} are {listed(arms)}")
        return index, float(found)

    def _read_shifts(self, shift: Any) -> dict[int, Node]:
        """By place in a row, and without those that are 0."""
        if not isinstance(shift, Mapping | None):
            raise TypeError(
                f"shift must be a dict from columns to amounts, such as {{'income': -5000}}, not {shift!r}"
            )
        schema, shifts = self._structure.schema, {}
        for name, amount in (shift or {}).items():
            column = schema.columns[schema.place(name, "shift")]
            if column.kind not in NUMERIC and schema.index_of.get(column.name) not in self._classes:
                raise ValueError(
                    f"shift names column {name!r}, whose kind is {column.kind!r}; only numbers, dates and "
                    "columns with two classes can be shifted"
                )
            if (index := schema.index_of[column.name]) in self._structure.rules.targets("derived"):
                raise ValueError(
                    f"shift names column {name!r}, which is derived; shift a column that it is derived from"
                )
            if isinstance(amount, str):
                if (expression := parse(amount, schema, f"shift[{name!r}]")).type in ("text", "date"):
                    raise ValueError(f"shift[{name!r}] gives a {expression.type}, where an amount belongs")
                shifts[index] = expression.node
            elif amount := _amount(amount, name, column.kind == "date"):
                shifts[index] = constant(amount)
        return shifts


def _logit(chance: np.ndarray) -> np.ndarray:
    return np.log(chance / (1 - chance))


def _amount(amount: Any, name: Any, is_date: bool) -> float:
    if is_date and isinstance(amount, timedelta | np.timedelta64):
        amount = amount / (timedelta(seconds=1) if isinstance(amount, timedelta) else np.timedelta64(1, "s"))
    if (
        isinstance(amount, bool | np.timedelta64)
        or not isinstance(amount, numbers.Real)
        or not math.isfinite(amount)
    ):
        raise ValueError(
            f"shift of column {name!r} must be a finite number, an expression or a date's timedelta, not "
            f"{amount!r}"
        )
    return float(amount)
