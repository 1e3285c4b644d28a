"""Moves a row's filled cells as little as it can, so that rules on its observed cells hold.

`Rules.applied` works forwards, from the columns that a rule reads to the one that it governs. This works
backwards: from an observed total to its missing parts, or from an answer to the condition for asking it.
"""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.transform import Transform
from .rules import Rules

_STEPS, _LONGEST_STEP, _DIFFERENCE = 12, 3.0, 1e-6  # the last two in a column's spreads
_EXACT = 1e-11  # of a cell's size
_ROUNDED = 0.02  # of a column's spread; an observed BMI is not its weight over its squared height exactly
_CANDIDATES = 256
_CELLS_AT_ONCE = 1 << 22


class Repair:
    """`raw` rows have a value in every gap, even where the question was not asked."""

    def __init__(self, rules: Rules, transform: Transform) -> None:
        self.rules, numeric, classes = rules, len(rules.schema.numeric), rules.schema.classes
        transform, codes = (
            transform.to(torch.device("cpu")),
            torch.tensor([[0] * len(classes), classes]).double(),
        )
        self._numeric, self._bounds = numeric, transform.bounds[:, :numeric]
        self._spread = torch.cat(
            [transform.spread[:numeric].nan_to_num(1).clamp(min=1e-30), torch.ones(len(classes))]
        )
        self._range = torch.cat([transform.training_range()[:, :numeric].clamp(*self._bounds), codes], dim=1)
        self._targets = [rule.target for rule in rules.rules]
        is_numeric = torch.tensor([rule.kind != "where" and rule.target < numeric for rule in rules.rules])
        self._is_equation = is_numeric & torch.tensor([rule.kind == "derived" for rule in rules.rules])
        self._is_numeric = is_numeric

    @cached_property
    def _movable(self) -> list[int]:
        read = {column for rule in self.rules.rules for column in rule.expression.columns}
        return sorted(read - set(self.rules.targets("derived")))

    def broken(self, values: Tensor) -> Tensor:
        """bool [rows, rules] where the observed cells alone break a rule."""
        excess = self.rules.excess(self.rules.determined(values), complete=False)
        spacing, size = self.rules.spacings[self._targets], values[:, self._targets].nan_to_num().abs()
        slack = (spacing / 2).where(spacing > 0, _ROUNDED * self._spread[self._targets]) * self._is_equation
        return excess.abs() > slack * (1 + 1e-9) + _EXACT * size * self._is_numeric

    def unlikely(self, raw: Tensor, gaps: Tensor, excused: Tensor) -> Tensor:
        """bool [rows] that another draw might suit better. No draw meets an equation by chance."""
        rows = self.rules.applied(raw, gaps)
        bounded = sorted(set(self.rules.targets("low", "high")) - set(self.rules.targets("derived")))
        was_clamped = ((rows[:, bounded] - raw[:, bounded]).abs() > 0).any(1)
        return was_clamped | ((self.rules.excess(rows) != 0) & ~excused & ~self._is_equation).any(1)

    def __call__(self, raw: Tensor, gaps: Tensor, excused: Tensor) -> Tensor:
        """The rows under all rules, except those that `broken` has `excused`."""
        raw, size = raw.clone(), raw.shape[1]
        for mend, copies, wanted in (
            (self._searched, _CANDIDATES, ~self._is_numeric),  # first, as it decides which cells exist
            (self._projected, len(self._movable), self._is_numeric),
            (self._searched, _CANDIDATES, ~self._is_equation),
        ):
            excess = self.rules.excess(self.rules.applied(raw, gaps))
            rows = ((excess != 0) & wanted & ~excused & self._has_gap_behind(gaps)).any(1).nonzero()[:, 0]
            for part in rows.split(max(_CELLS_AT_ONCE // (size * (copies + 1)), 1)) if len(rows) else ():
                raw[part] = mend(
                    raw[part], gaps[part], wanted & ~excused[part] & self._has_gap_behind(gaps[part])
                )
        return self.rules.applied(raw, gaps)

    def _has_gap_behind(self, gaps: Tensor) -> Tensor:
        """bool [rows, rules] where a rule reads a gap."""
        return torch.stack(
            [gaps[:, sorted(rule.expression.columns)].any(1) for rule in self.rules.rules], dim=1
        )

    def _excess(self, raw: Tensor, gaps: Tensor, rounded: bool) -> Tensor:
        """[copies, rows, rules] of `raw` [copies, rows, columns]."""
        rows, gaps = raw.flatten(0, 1).clone(), gaps.repeat(len(raw), 1)
        numbers = rows[:, : self._numeric]
        numbers.copy_(numbers.clamp(*self._bounds).where(gaps[:, : self._numeric], numbers))
        return self.rules.excess(self.rules.applied(rows, gaps, rounded)).unflatten(0, raw.shape[:2])

    def _projected(self, raw: Tensor, gaps: Tensor, active: Tensor) -> Tensor:
        """By Gauss-Newton steps. Whole numbers are then rounded one by one, and the rest make up for it."""
        columns = [column for column in self._movable if column < self._numeric]
        free, spacing = gaps[:, columns].clone(), self.rules.spacings[columns]
        while columns and free.any():
            raw = self._solved(raw, gaps, active, columns, free)
            cells, unrounded = raw[:, columns].clamp(*self._bounds[:, columns]), free & (spacing > 0)
            first = unrounded & (unrounded.cumsum(1) == 1)
            cells = ((cells / spacing).round() * spacing + 0.0).where(first, cells)
            raw[:, columns] = cells.where(free, raw[:, columns])
            free = free & ~first & first.any(1, keepdim=True)
        return raw

    def _solved(self, raw: Tensor, gaps: Tensor, active: Tensor, columns: list[int], free: Tensor) -> Tensor:
        spread, unit = self._spread[columns], self._spread[self._targets]
        nudges = raw.new_zeros(1 + len(columns), 1, raw.shape[1])
        nudges[range(1, 1 + len(columns)), 0, columns] = _DIFFERENCE * spread
        moving = free.any(1)
        for _ in range(_STEPS):
            if not len(rows := moving.nonzero()[:, 0]):
                break
            excess = self._excess(raw[rows] + nudges, gaps[rows], rounded=False) / unit
            off = excess[0] * active[rows]  # [rows, rules]
            # An inequality counts only while it is broken. It is flat on one side, so a nudge must not cross.
            counted = active[rows] & (self._is_equation | (off != 0))
            slopes = (
                ((excess[1:] - excess[0]) / _DIFFERENCE).permute(1, 2, 0)
                * free[rows, None]
                * counted[:, :, None]
            )
            step = -(
                torch.linalg.pinv(slopes, rtol=1e-5) @ (off * (1 + 1e-9 * ~self._is_equation))[:, :, None]
            )[:, :, 0]
            longest = step.abs().amax(1, keepdim=True)
            raw[rows[:, None], torch.tensor(columns)] += (
                step * spread / (longest / _LONGEST_STEP).clamp(min=1)
            )
            moving[rows] = longest[:, 0] > 1e-13
        return raw

    def _searched(self, raw: Tensor, gaps: Tensor, active: Tensor) -> Tensor:
        """Of some values from all over each column's range, the nearest that break the fewest rules."""
        columns = self._movable
        (low, high), spacing = self._range[:, columns], self.rules.spacings[columns]
        place, change = torch.from_numpy(np.random.default_rng(0).random((2, _CANDIDATES, 1, len(columns))))
        values = low.lerp(high, place)
        values = ((values / spacing).round() * spacing).where(spacing > 0, values)
        values = values.floor().where(torch.tensor(columns) >= self._numeric, values)
        # The first changes nothing, and the later ones ever more columns.
        is_changed = (change < torch.linspace(0, 1, _CANDIDATES).sqrt()[:, None, None]) & gaps[:, columns]
        candidates = raw.repeat(_CANDIDATES, 1, 1)
        candidates[:, :, columns] = values.where(is_changed & ~values.isnan(), raw[:, columns])
        faults = ((self._excess(candidates, gaps, rounded=True) != 0) & active).sum(2)
        moves = (candidates - raw)[:, :, columns] / self._spread[columns]
        distance = (
            moves.abs().clamp(max=torch.where(torch.tensor(columns) < self._numeric, math.inf, 1.0)).nansum(2)
        )
        best = distance.masked_fill(faults > faults.amin(0), math.inf).argmin(0)
        return candidates[best, torch.arange(len(raw))]
