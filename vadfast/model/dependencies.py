"""Functional dependencies: columns that another determines, such as a code and its label.

A smooth decoder learns such a relation only roughly, and would fill in contradictions. So where one holds
without exception in training, and one of its two columns is categorical, it is kept as a table.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.table import Table
from ..kernels.randomness import generator
from .settings import Settings

_WORK, _LEAST_SAMPLE, _MOST_SAMPLE = 5e7, 256, 32_768  # cells compared; rows
_LEAST_CLASS_ROWS, _LEAST_TELLING_ROWS = 5, 20
_MOST_SOURCES = 3  # for one column


@dataclass(frozen=True, eq=False)
class Dependencies:
    """Each rule is (source, target, low, high, value): a source in low..high gives the target that value.

    The rules of a pair of columns lie together, in order of `low`. The best-supported pair is first.
    """

    rules: Tensor  # float64 [rules, 5]

    @cached_property
    def _pairs(self) -> list[tuple[int, int, Tensor]]:
        if not len(self.rules):
            return []
        pairs, counts = self.rules[:, :2].long().unique_consecutive(dim=0, return_counts=True)
        tables = self.rules[:, 2:].split(counts.tolist())
        return [(*pair, table.T.contiguous()) for pair, table in zip(pairs.tolist(), tables, strict=True)]

    def fill(self, values: Tensor) -> Tensor:
        """float64 rows, with the gaps filled that their observed cells determine."""
        if not self._pairs:
            return values
        values, has_gaps = values.clone(), values.isnan().any(0).tolist()
        for source, target, table in self._pairs:
            if has_gaps[target]:
                cells = values[:, target]
                cells.copy_(_look_up(values[:, source], table).where(cells.isnan(), cells))
        return values

    def determines(self, values: Tensor) -> Tensor:
        """bool [rows, columns] the cells that `fill` would fill, if each were the gap."""
        result = torch.zeros_like(values, dtype=torch.bool)
        for source, target, table in self._pairs:
            result[:, target] |= ~_look_up(values[:, source], table).isnan()
        return result

    def agree(self, drawn: Tensor, known: Tensor) -> Tensor:
        """Rows with their `known` cells, and the drawn ones brought into line with each other."""
        free = known.isnan()
        drawn = drawn.where(free, known)
        for source, target, table in reversed(self._pairs):
            determined = _look_up(drawn[:, source], table)
            drawn[:, target] = determined.where(free[:, target] & ~determined.isnan(), drawn[:, target])
        return drawn

    def confirmed_by(self, table: Table, ranks: Ranks) -> "Dependencies":
        """Without the rules that a row of any rank's table breaks."""
        broken = self.rules.new_zeros(len(self.rules))
        for _, values in table.chunks() if len(self.rules) else ():
            values, first = values.to(broken.device), 0
            for source, target, rules in self._pairs:
                numbered = torch.stack([*rules[:2], first + torch.arange(rules.shape[1]).to(rules)])
                rule = _look_up(values[:, source], numbered)
                applies = ~(rule.isnan() | values[:, target].isnan())
                rule, first = rule[applies].long(), first + rules.shape[1]
                broken[rule[self.rules[rule, 4] != values[applies, target]]] = 1
        return Dependencies(self.rules[ranks.sum(broken) == 0])


def find_dependencies(table: Table, bounds: Tensor, settings: Settings, ranks: Ranks) -> Dependencies:
    """No rule gives a value outside `bounds` [2, numeric columns]. The paper's recipe has none at all."""
    found, categorical = [], len(table.schema.categorical)
    if categorical and settings.uses.dependencies:
        size = min(max(int(_WORK / (table.columns * categorical)), _LEAST_SAMPLE), _MOST_SAMPLE, table.rows)
        sample = table.read(
            np.sort(generator(settings.seed, "lookups").choice(table.rows, size, replace=False))
        )
        found = sorted(_relations(sample.cpu().numpy(), bounds.cpu().numpy()), key=lambda each: -each[0])
    sources, kept = np.zeros(table.columns, int), [np.empty((0, 5))]
    for _, rules in found:
        target = int(rules[0, 1])
        sources[target] += 1
        if sources[target] <= _MOST_SOURCES:
            kept.append(rules[rules[:, 2].argsort()])
    dependencies = Dependencies(
        torch.from_numpy(ranks.gather(np.concatenate(kept))[ranks.lead]).to(bounds.device)
    )
    return dependencies if ranks.count == 1 else dependencies.confirmed_by(table, ranks)


def _relations(x: np.ndarray, bounds: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each relation's rules, and the number of rows that bear it out."""
    numeric = bounds.shape[1]
    least, most = np.hstack([bounds, np.repeat([[0], [np.inf]], x.shape[1] - numeric, axis=1)])
    for c in range(numeric, x.shape[1]):
        rows = x[np.argsort(x[:, c], kind="stable")[: np.count_nonzero(~np.isnan(x[:, c]))]]
        codes, starts = np.unique(rows[:, c], return_index=True)
        if len(codes) < 2:
            continue
        # [classes, columns] each class's range in every column, and the rows that show it
        low, high = np.fmin.reduceat(rows, starts), np.fmax.reduceat(rows, starts)
        count = np.add.reduceat(~np.isnan(rows), starts, dtype=int)
        enough = count >= _LEAST_CLASS_ROWS
        single, apart = enough & (low == high) & (least <= low) & (low <= most), enough & _apart(low, high)
        for a in np.flatnonzero((single | apart).sum(0) > 1).tolist():
            candidates = [(single[:, a], (c, a, codes, codes, low[:, a]))] * (a != c)
            candidates += [(apart[:, a], (a, c, low[:, a], high[:, a], codes))] * (a < numeric)
            for holds, fields in candidates:
                rules, support = np.stack(np.broadcast_arrays(*fields), axis=1)[holds], count[holds, a]
                # Rows with the target's commonest value tell little: they may agree by chance.
                by_value = np.bincount(np.unique(rules[:, 4], return_inverse=True)[1], support, minlength=1)
                telling, uncovered = support.sum() - by_value.max(), count[~holds, a].sum()
                if telling >= max(_LEAST_TELLING_ROWS, 2 * uncovered):
                    yield int(support.sum()), rules


def _apart(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """[classes, columns] whether a class's range touches no other's. An empty one is NaN, and last."""
    order = low.argsort(0)
    low, high = np.take_along_axis(low, order, 0), np.take_along_axis(high, order, 0)
    touches = np.pad(low[1:] <= np.fmax.accumulate(high)[:-1], ((1, 1), (0, 0)))
    return np.take_along_axis(~(touches[:-1] | touches[1:]), order.argsort(0), 0)


def _look_up(source: Tensor, table: Tensor) -> Tensor:
    """NaN where no rule applies."""
    low, high, value = table
    rule = (torch.searchsorted(low, source.contiguous(), right=True) - 1).clamp_(min=0)
    return value[rule].where((low[rule] <= source) & (source <= high[rule]), torch.nan)
