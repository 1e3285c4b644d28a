"""Moves a row's filled cells as little as it can, so that rules on its observed cells hold.

`Rules.applied` works forwards, from the columns that a rule reads to the one that it governs. This works
backwards: from an observed total to its missing parts, or from an answer to the condition for asking it.
"""

import math
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ..data.transform import Transform
from ..model.bank import hash_rows
from .rules import Rules

_STEPS, _LONGEST_STEP, _DIFFERENCE = 12, 3.0, 1e-6  # the last two in a column's spreads
_SETTLED = 1e-8  # spreads; what such a step leaves is a millionth of it, or less
_EXACT = 1e-11  # of a cell's size
_ROUNDED = 0.02  # of a column's spread; an observed BMI is not its weight over its squared height exactly
_CANDIDATES = 256
_MOVES = (2 ** torch.arange(-9, 3.5, 0.5).double()[:, None] * torch.tensor([1, -1])).flatten()  # in spreads
_DESCENTS, _LEAST_GAIN = 40, 0.999
_PRIORITY = 1e3  # of a condition over a bound, and of a bound over an equation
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
        self._is_numeric, self._half_steps = is_numeric, rules.spacings[self._targets] * (0.5 + 1e-9)

    @cached_property
    def _movable(self) -> list[int]:
        read = {column for rule in self.rules.rules for column in rule.expression.columns}
        return sorted(read - set(self.rules.targets("derived")))

    @cached_property
    def _reads(self) -> Tensor:
        """bool [rules, movable columns], directly or through the rules of other columns."""
        behind, reads = torch.eye(len(self._spread), dtype=torch.bool), []
        for rule in self.rules.rules:
            reads.append(behind[sorted(rule.expression.columns)].any(0))
            behind[rule.target] |= reads[-1]
        return torch.stack(reads)[:, self._movable]

    def broken(self, values: Tensor) -> Tensor:
        """bool [rows, rules] where the observed cells alone break a rule."""
        excess = self.rules.excess(self.rules.determined(values), complete=False)
        slack = self._half_steps.where(self._half_steps > 0, _ROUNDED * self._spread[self._targets])
        size = values[:, self._targets].nan_to_num().abs()
        return excess.abs() > slack * self._is_equation + _EXACT * size * self._is_numeric

    def unlikely(self, raw: Tensor, gaps: Tensor, excused: Tensor) -> Tensor:
        """bool [rows] that another draw might suit better. No draw meets an observed total by chance."""
        rows = self.rules.applied(raw, gaps)
        bounded = sorted(set(self.rules.targets("low", "high")) - set(self.rules.targets("derived")))
        was_clamped = ((rows[:, bounded] - raw[:, bounded]).abs() > 0).any(1)
        by_chance = ~self._is_equation | gaps[:, self._targets]
        return was_clamped | (self._is_off(raw, gaps) & ~excused & by_chance).any(1)

    def __call__(self, raw: Tensor, gaps: Tensor, excused: Tensor, held: Tensor | None = None) -> Tensor:
        """The rows under all rules, except those that `broken` has `excused`.

        The gaps that are `held` keep their values, unless the rules cannot be met otherwise.
        """
        if held is not None and held.any():
            rows = self(raw, gaps & ~held, excused)
            stuck = (self.broken(rows) & ~excused).any(1) & held.any(1)
            rows[stuck] = self(raw[stuck], gaps[stuck], excused[stuck])
            return rows
        raw, movable = raw.clone(), int(gaps[:, self._movable].sum(1).max()) if len(raw) else 0
        open_rules = ~excused & (gaps[:, self._movable].double() @ self._reads.T.double() > 0)
        for mend, copies, wanted in (
            (self._searched, _CANDIDATES, ~self._is_numeric),  # first, as it decides which cells exist
            (self._projected, movable + len(self._targets), self._is_numeric),
            (partial(self._descended, crossing=True), movable * len(_MOVES), self._is_numeric),
            (self._projected, movable + len(self._targets), self._is_numeric),
            (self._descended, movable * len(_MOVES), self._is_numeric),
            (self._searched, _CANDIDATES, ~self._is_equation),
        ):
            rows = (self._is_off(raw, gaps) & wanted & open_rules).any(1).nonzero()[:, 0]
            step = max(_CELLS_AT_ONCE // (raw.shape[1] * (copies + 1)), 1)
            for part in rows.split(step) if len(rows) else ():
                raw[part] = mend(raw[part], gaps[part], wanted & open_rules[part])
        return self.rules.applied(raw, gaps)

    def _is_off(self, raw: Tensor, gaps: Tensor) -> Tensor:
        """bool [rows, rules]"""
        return self._excess(raw[None], gaps, rounded=True)[0] != 0

    def _excess(self, raw: Tensor, gaps: Tensor, rounded: bool) -> Tensor:
        """[copies, rows, rules] of `raw` [copies, rows, columns]."""
        rows, gaps = raw.flatten(0, 1).clone(), gaps.repeat(len(raw), 1)
        numbers = rows[:, : self._numeric]
        numbers.copy_(numbers.clamp(*self._bounds).where(gaps[:, : self._numeric], numbers))
        excess = self.rules.excess(rows := self.rules.applied(rows, gaps, rounded))
        if rounded:  # an observed cell must be met exactly, and a computed one only as it is rounded
            exact = _EXACT * rows[:, self._targets].abs().nan_to_num()
            slack = exact * ~gaps[:, self._targets] + self._half_steps * gaps[:, self._targets]
            excess = excess.where(excess.abs() > slack * self._is_equation, 0)
        return excess.unflatten(0, raw.shape[:2])

    def _projected(self, raw: Tensor, gaps: Tensor, active: Tensor) -> Tensor:
        """By Gauss-Newton steps. Whole numbers are then rounded one by one, and the rest make up for it."""
        columns = [column for column in self._movable if column < self._numeric]
        reads = active[:, :, None] & self._reads[:, : len(columns)]  # [rows, rules, columns]
        free, spacing = gaps[:, columns] & reads.any(1), self.rules.spacings[columns]
        while free.any():
            raw = self._solved(raw, gaps, active, torch.tensor(columns), free)
            cells, unrounded = raw[:, columns].clamp(*self._bounds[:, columns]), free & (spacing > 0)
            waiting = reads & unrounded[:, None]
            first = unrounded & ~(waiting & (waiting.cumsum(2) > 1)).any(1)  # in each rule that reads it
            cells = ((cells / spacing).round() * spacing + 0.0).where(first, cells)
            raw[:, columns] = cells.where(free, raw[:, columns])
            free = free & ~first & first.any(1, keepdim=True)
        return raw

    def _solved(self, raw: Tensor, gaps: Tensor, active: Tensor, columns: Tensor, free: Tensor) -> Tensor:
        unit, moving = self._spread[self._targets], free.any(1)
        free, order = free.sort(dim=1, descending=True, stable=True)  # so that only a row's own are nudged
        for _ in range(_STEPS):
            if not len(rows := moving.nonzero()[:, 0]):
                break
            most = int(free[rows].sum(1).max())
            own, nudged = columns[order[rows, :most]], raw[rows].repeat(1 + most, 1, 1)
            at_top = raw[rows[:, None], own] == self._bounds[1, own]  # beyond which all is flat
            nudges, spread = _DIFFERENCE * (1 - 2 * at_top.double()), self._spread[own]
            nudged[torch.arange(1, 1 + most), torch.arange(len(rows))[:, None], own] += nudges * spread
            excess = self._excess(nudged, gaps[rows], rounded=False) / unit
            off = excess[0] * active[rows]  # [rows, rules]
            # An inequality counts only while it is broken. It is flat on one side, so a nudge must not cross.
            is_exact = self._is_equation & ~gaps[rows][:, self._targets]  # else only a bound can break it
            counted = active[rows] & (is_exact | (off != 0))
            slopes = (excess[1:] - excess[0]).permute(1, 2, 0) / nudges[:, None]
            slopes = slopes * free[rows, None, :most] * counted[:, :, None]
            wanted = -off * (1 + 1e-9 * ~is_exact)
            step = (torch.linalg.pinv(slopes, rtol=1e-5) @ wanted[:, :, None])[:, :, 0] * free[rows, :most]
            longest = step.abs().amax(1, keepdim=True)
            raw[rows[:, None], own] += step * spread / (longest / _LONGEST_STEP).clamp(min=1)
            moving[rows] = longest[:, 0] > _SETTLED
        return raw

    def _descended(self, raw: Tensor, gaps: Tensor, active: Tensor, crossing: bool = False) -> Tensor:
        """By the best move of one cell at a time, which suits sums of classes, and formulas with steps.

        With `crossing` there is one move, and to overshoot counts as a gain: it leaves a flat stretch.
        """
        columns, moving = torch.tensor(self._movable), torch.ones(len(raw), dtype=torch.bool)
        weights = torch.where(self._is_equation, 1, _PRIORITY).where(self._is_numeric, _PRIORITY**2)
        weights = weights / self._spread[self._targets].where(self._is_numeric, 1)
        counted = active | ~self._is_numeric  # a move must not break a condition that holds
        # Of equal moves, each row prefers another column's, or the first part of a total would take them all.
        turns = (hash_rows(raw.masked_fill(gaps, math.nan))[:, None] + columns) % len(columns)
        for _ in range(1 if crossing else _DESCENTS):
            excess = self._excess(raw[None], gaps, rounded=True)[0] * counted
            behind = ((excess != 0) & active).double() @ self._reads.double() > 0
            rows, which = (behind & gaps[:, columns] & moving[:, None]).nonzero().unbind(1)
            if not len(rows):
                break
            column, tried = columns[which], raw[rows].repeat(len(_MOVES), 1, 1)  # [moves, cells, columns]
            tried[:, range(len(rows)), column], distance = self._moved(raw[rows, column], column)
            after = self._excess(tried, gaps[rows], rounded=True) * counted[rows]
            if crossing:
                after = after.abs().minimum(excess[rows].abs() / 2).where(after * excess[rows] < 0, after)
            cost = after.abs() @ weights
            least = (excess.abs() @ weights * _LEAST_GAIN).scatter_reduce_(0, rows, cost.amin(0), "amin")
            distance = distance * (1 + 1e-6 * turns[rows, which])
            distance, move = distance.where(cost <= least[rows] * (1 + 1e-9), math.inf).min(0)
            nearest = torch.full_like(least, math.inf).scatter_reduce_(0, rows, distance, "amin")
            moving = nearest.isfinite()
            chosen = ((distance == nearest[rows]) & moving[rows]).nonzero()[:, 0]
            raw[rows[chosen]] = tried[move[chosen], chosen]
        return raw

    def _moved(self, cells: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """[moves, cells] other values for them, and how far those are."""
        spread, spacing = self._spread[columns], self.rules.spacings[columns]
        steps = _MOVES[:, None] * spread
        steps = ((steps.abs() / spacing).ceil() * spacing).copysign(steps).where(spacing > 0, steps)
        low, high = torch.nn.functional.pad(self._bounds, (0, len(self._spread) - self._numeric))[:, columns]
        numbers, is_number = (cells + steps).clamp(low, high), columns < self._numeric
        classes = (cells + torch.arange(1, 1 + len(_MOVES))[:, None]) % self._range[1, columns]
        values = numbers.where(is_number, classes)
        return values, (values - cells).abs() / spread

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
