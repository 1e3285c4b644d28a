"""Brings rows under all of a model's rules: the user's, the found ones, and the limits of single cells.

Each gap gets an interval from the row's observed cells. The gaps then take values one after another, and each
value narrows the intervals of the rest. A row is *raw* while it has a value in every gap, even where the
question was not asked.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..data.host_transform import HostTransform
from ..data.notices import terms, warn
from ..data.schema import CATEGORICAL, Schema
from .constraints import Constraint, Found
from .domains import Axis, Domains, Network
from .operations import Array
from .rules import Rules
from .search import Proposal, choose, inside
from .text import found_text

CellLimits = Mapping[int, Array]  # by column, [2, rows] the lows and highs of its gaps
ClassChances = Callable[[int, Array], Array]  # from a column and some rows to [classes, rows]


def in_rows(rule: Found, schema: Schema) -> Found:
    """A model keeps a found rule by its columns' places in the table. This has their places in a row."""
    return replace(rule, columns=[schema.index_of[schema.columns[place].name] for place in rule.columns])


class Leeway(NamedTuple):
    allows_rounding: bool = False  # between an observed cell and its formula
    only_stated: bool = False  # without the found rules, and without the bounds and levels that were inferred


# What is given up in turn, in a row that cannot meet the user's rules otherwise.
_LEEWAYS = Leeway(True), Leeway(False, only_stated=True), Leeway(True, only_stated=True)


class Solver:
    """The constraints are the user's, and then the `found` ones. `kept` has those by their places in X."""

    def __init__(self, rules: Rules, found: Sequence[Found], transform: HostTransform) -> None:
        self.rules, schema, derived = rules, rules.schema, set(rules.targets("derived"))
        # A derived cell follows its formula, so nothing else can move it.
        kept = [each for each in found if derived.isdisjoint(in_rows(each, schema).columns)]
        self.found, self.kept = [in_rows(each, schema) for each in kept], kept
        spreads = transform.spread[: len(schema.numeric)]
        self._spreads = np.append(np.where(spreads > 0, spreads, 1), np.ones(len(schema.classes)))
        self._bounds, self._is_natural = transform.bounds, transform.is_natural > 0
        self._networks: dict[Leeway, Network] = {}

    @cached_property
    def twins(self) -> list[list[int]]:
        """The found rules that are between the same columns. They give way together."""
        groups = defaultdict(list)
        for index, rule in enumerate(self.found, len(self.rules.rules)):
            groups[frozenset(rule.columns)].append(index)
        return [each for each in groups.values() if len(each) > 1]

    def __bool__(self) -> bool:
        return bool(self.rules or self.found)

    def network(self, leeway: Leeway, limited: Sequence[int] = ()) -> Network:
        if leeway not in self._networks:
            constraints: list[Constraint] = [*self.rules.formulas(self._spreads, leeway.allows_rounding)]
            constraints += () if leeway.only_stated else self.found
            columns = sorted({column for each in constraints for column in each.columns})
            self._networks[leeway] = Network(constraints, {c: self._axis(c, leeway) for c in columns})
        network = self._networks[leeway]
        added = {column: self._axis(column, leeway) for column in limited if column not in network.axes}
        return Network(network.constraints, {**network.axes, **added}) if added else network

    @cached_property
    def columns(self) -> list[int]:
        """All that the constraints read."""
        return list(self.network(Leeway()).axes)

    def free(self, network: Network) -> list[int]:
        """The columns whose gaps are chosen, in order. The widest is last, to take up what a total lacks."""
        columns, numeric = network.axes.keys() - self.rules.targets("derived"), len(self.rules.schema.numeric)
        return sorted(columns, key=lambda column: (column < numeric, network.axes[column].spread, column))

    def broken(self, rows: Array, observed: Array, allows_rounding: bool = True) -> Array:
        """bool [constraints, rows]"""
        constraints, rows = self.network(Leeway(allows_rounding)).constraints, np.asfortranarray(rows)
        result = np.empty((len(constraints), len(rows)), bool)
        for flags, constraint in zip(result, constraints, strict=True):
            flags[:] = constraint.broken(rows, observed)
        return result

    def determined(self, values: Array) -> Array:
        """The rows with the gaps filled that their observed cells leave one value."""
        return Problem(self, values).known if self else values

    def determines(self, values: Array) -> Array:
        """bool [rows, columns] the cells that one found rule would fill, if each were the gap."""
        result = np.zeros(values.shape, bool)
        for rule in self.found:
            for column, flags in rule.determines(values).items():
                result[:, column] |= flags
        return result

    def warn(self, kept: Array, unmet: Array | None = None) -> None:
        """Both are [constraints] counts of rows: whose observed cells break it, and whose fills do."""
        if found := self._counted(kept[: len(self.rules.rules)]):  # a found rule gives way to those
            warn(f"observed cells of {terms().table} break rules, and are kept: {found}")
        if unmet is not None and (found := self._counted(unmet)):
            warn(f"no fills were found that meet all the rules in some rows of {terms().table}: {found}")

    def _counted(self, counts: Array) -> str:
        stated, parts = self.rules.rules, []
        for index in np.flatnonzero(counts).tolist():
            if index < len(stated):
                title = self.rules.title(stated[index])
            else:
                title = f"the found rule [{found_text(self.kept[index - len(stated)], self.rules.schema)}]"
            parts.append(f"{counts[index]:,} break{'s' * int(counts[index] == 1)} {title}")
        return "; ".join(parts)

    def _axis(self, index: int, leeway: Leeway) -> Axis:
        column = self.rules.schema.column_at(index)
        if column.kind in CATEGORICAL:
            return Axis(0, len(column.categories) - 1, spacing=1)
        is_dropped = self._is_natural[:, index] & leeway.only_stated
        low, high = np.where(is_dropped, [-np.inf, np.inf], self._bounds[:, index])
        levels = np.array([code for code in column.codes if low <= code <= high and not leeway.only_stated])
        if len(levels):
            return Axis(levels[0], levels[-1], self._spreads[index], levels=levels)
        return Axis(low, high, self._spreads[index], column.spacing)


@dataclass(frozen=True, eq=False)
class Problem:
    """Some rows with their gaps, and what the rules leave open in them."""

    solver: Solver
    values: Array
    limits: CellLimits = field(default_factory=dict)
    leeway: Leeway = field(default_factory=Leeway)
    waived: Array | None = None  # bool [constraints, rows] the found rules that need not hold

    @cached_property
    def observed(self) -> Array:
        return np.asfortranarray(~np.isnan(self.values))

    @cached_property
    def excused(self) -> Array:
        """bool [constraints, rows] where the observed cells alone break it."""
        return self.solver.broken(self.values, self.observed)

    @cached_property
    def domains(self) -> Domains:
        network, ends = self.solver.network(self.leeway, list(self.limits)), {}
        for column, axis in network.axes.items():
            own = np.repeat([[axis.low], [axis.high]], len(self.values), axis=1).astype(float)
            if (limits := self.limits.get(column)) is not None:  # which win over a bound that they contradict
                both = np.stack(axis.inward(np.maximum(own[0], limits[0]), np.minimum(own[1], limits[1])))
                own = np.where(both[0] <= both[1], both, limits)
            ends[column] = np.where(self.observed[:, column], self.values[:, column], own)
        is_off = self.excused if self.waived is None else self.excused | self.waived
        domains = Domains(network, ends, self.observed, ~is_off[: len(network.constraints)])
        domains.settle()
        for twins in self.solver.twins if not self.leeway.only_stated else ():
            domains.active[twins] = domains.active[twins].all(0)
        return domains

    @cached_property
    def free(self) -> list[int]:
        return self.solver.free(self.domains.network)

    @property
    def known(self) -> Array:
        """The rows with the gaps filled that have one value left."""
        rules = self.solver.rules
        known = self.domains.determined(self.values, self.free)
        return np.where(np.isnan(known), rules.determined(known), known) if rules else known

    def found_ranges(self, columns: set[int]) -> Array:
        """bool [constraints, rows] the found rules by which an observed cell bounds a gap of `columns`."""
        flags = np.zeros_like(self.excused)
        for own, rule in zip(flags[len(self.solver.rules.rules) :], self.solver.found, strict=True):
            for column in (each for each in columns.intersection(rule.columns) if not rule.can_fix(each)):
                own |= ~self.observed[:, column] & self.observed[:, rule.columns].any(1)
        return flags

    def give(self, rows: Array, domains: Domains | None = None) -> None:
        """Fixes the gaps that have a value in `rows`, in each row where the rules allow all of those."""
        domains = domains or self.domains
        cells = {}
        for column in self.free:
            low, high = domains.ends[column]
            if (is_new := (low < high) & ~np.isnan(rows[:, column])).any():
                cells[column] = np.where(is_new, rows[:, column], np.nan)
        if cells:
            cases = np.flatnonzero(~np.isnan([*cells.values()]).all(0))
            domains.fix(cases, {column: each[cases] for column, each in cells.items()})

    def share(self, columns: Sequence[int], groups: Array) -> None:
        """Gives each group's rows the interval that suits them all, in these columns, where there is one."""
        for column in self.domains.ends.keys() & columns:
            ends, shared = self.domains.ends[column], np.full((2, groups.max() + 1), [[-np.inf], [np.inf]])
            np.maximum.at(shared[0], groups, ends[0])
            np.minimum.at(shared[1], groups, ends[1])
            np.copyto(ends, shared[:, groups], where=(shared[0] <= shared[1])[groups])

    def unmet(self, raw: Array, allows_rounding: bool = True, rows: Array | slice = slice(None)) -> Array:
        """bool [constraints, rows] that `raw` breaks, although the observed cells do not."""
        return self.solver.broken(raw[rows], self.observed[rows], allows_rounding) & self._binds[:, rows]

    @cached_property
    def _binds(self) -> Array:
        """bool [constraints, rows]. A found rule gives way to the observed cells and the other rules."""
        stated = len(self.solver.rules.rules)
        return np.concatenate([~self.excused[:stated], self.domains.active[stated:]])

    @np.errstate(all="ignore")
    def solved(self, raw: Array, chances: ClassChances, is_draw: bool, held: Sequence[int] = ()) -> Array:
        """The raw rows with as few cells moved as will meet the rules. Those that are `held` move last."""
        raw = raw.copy()
        for column, (low, high) in self.limits.items():
            gaps, axis = np.flatnonzero(~self.observed[:, column]), self.domains.network.axes[column]
            at = gaps[(raw[gaps, column] < low[gaps]) | (raw[gaps, column] > high[gaps])]
            ends = self.domains.ends[column][:, at]
            raw[at, column] = axis.nearest(_moved(axis, raw[at, column], is_draw, *ends)).clip(*ends)
        unmet = self.unmet(raw, allows_rounding=False)
        if not len(rows := np.flatnonzero(unmet.any(0))):
            return raw
        order = sorted(self.free, key=lambda column: column not in held)
        move = partial(self._moved_rows, raw, chances, is_draw)
        stated, active = len(self.solver.rules.rules), self.domains.active
        for turns, is_local in ((order, True), (order, False), (order[::-1], False)):
            if len(own := rows[(unmet[:, rows] & active[:, rows]).any(0)]):
                domains = self.domains.take(own)
                if is_local:
                    self._keep_bystanders(domains, raw[own], unmet[:, own])
                unmet[:, own] = move(own, domains, turns, unmet[:, own], allows_rounding=False)
        rows = rows[unmet[:stated, rows].any(0)]
        for leeway in _LEEWAYS:
            if not len(rows):
                break
            unmet = self.unmet(raw, rows=rows)
            is_left = unmet[:stated].any(0)
            if len(rows := rows[is_left]):
                limits = {column: each[:, rows] for column, each in self.limits.items()}
                problem = Problem(self.solver, self.values[rows], limits, leeway)
                turns = [column for column in order if column in problem.domains.ends]
                move(rows, problem.domains, turns, unmet[:, is_left], allows_rounding=True)
        return raw

    def _keep_bystanders(self, domains: Domains, raw: Array, unmet: Array) -> None:
        """Fixes at once the cells that no broken rule reads, in the rows where that leaves a way out."""
        cells = np.where(domains.observed, np.nan, raw)
        for index in np.flatnonzero(unmet.any(1)).tolist():
            cells[np.ix_(unmet[index], domains.network.constraints[index].columns)] = np.nan
        domains.fix(np.arange(len(raw)), {column: cells[:, column] for column in self.free})

    def _moved_rows(
        self,
        raw: Array,
        chances: ClassChances,
        is_draw: bool,
        rows: Array,
        domains: Domains,
        order: list[int],
        unmet: Array,
        allows_rounding: bool,
    ) -> Array:
        """Changes those `rows` of `raw` in which that breaks fewer rules. Returns what is still unmet."""
        new, numeric = raw[rows], len(self.solver.rules.schema.numeric)
        for column in order:
            low, high = domains.ends[column]
            cases = np.flatnonzero(~domains.observed[:, column] & ((low != high) | (low != new[:, column])))
            if len(cases):
                axis, cells = domains.network.axes[column], new[cases, column]
                if column < numeric:
                    others = partial(_other_number, axis, cells, is_draw)
                else:
                    others = partial(_other_classes, partial(chances, column), rows[cases])
                new[cases, column] = choose(domains, column, cases, Proposal(cells, others))
        after = self.solver.broken(new, domains.observed, allows_rounding) & self._binds[:, rows]
        costs = np.where(np.arange(len(after)) < len(self.solver.rules.rules), len(after), 1)
        is_better = costs @ after < costs @ unmet
        raw[rows[is_better]] = new[is_better]
        return np.where(is_better, after, unmet)


def _moved(axis: Axis, cells: Array, is_draw: bool, low: Array, high: Array) -> Array:
    """A fill goes to the nearest end of its interval. A draw is reflected there, so that none pile up."""
    nearest = inside(axis, cells, low, high)
    if not is_draw:
        return nearest
    room = np.minimum(high - low, axis.spread)
    return inside(
        axis, nearest + np.fmod(nearest - cells, np.where(room > 0, room, 1)) * (room > 0), low, high
    )


def _other_number(
    axis: Axis, cells: Array, is_draw: bool, at: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    return _moved(axis, cells[at], is_draw, low, high)[None], np.ones((1, len(at)))


def _other_classes(
    chances: Callable[[Array], Array], rows: Array, at: Array, *_: Array
) -> tuple[Array, Array]:
    weights = chances(rows[at]).clip(min=1e-9)
    return np.arange(len(weights))[:, None] + np.zeros(len(at)), weights
