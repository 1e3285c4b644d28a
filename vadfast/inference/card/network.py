"""A solver's found rules, as the tables that the kernels read."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from ...kernels.triton.fill.rules.network import MOST_POWER, Network
from ...rules.constraints import Found, Linear
from ...rules.solver import Leeway, Solver


def network_of(solver: Solver, device: torch.device) -> Network:
    """The solver must have no stated rules."""

    def whole(*parts: ArrayLike) -> torch.Tensor:
        return real(*parts).int()

    def real(*parts: ArrayLike) -> torch.Tensor:
        joined = np.concatenate([np.ravel(part) for part in parts])
        return torch.tensor(joined, dtype=torch.float64, device=device)

    def starts(lists: Sequence[ArrayLike]) -> torch.Tensor:
        return whole(0, np.cumsum([np.size(each) for each in lists]))

    network, rules = solver.network(Leeway()), solver.found
    places = solver.free(network)
    columns = np.full(len(solver.rules.schema.modelled), -1)
    columns[places] = np.arange(len(places))

    axes = [network.axes[place] for place in places]
    levels = [() if axis.levels is None else axis.levels for axis in axes]
    readers = [network.readers[place] for place in places]
    constants = [_constants([rules[index] for index in each]) for each in readers]
    terms = [columns[rule.columns] for rule in rules]
    clauses = [np.empty((4, 0)) if isinstance(rule, Linear) else rule.clauses for rule in rules]
    source_lows, source_highs, target_lows, target_highs = np.hstack(clauses)
    # The first of some twins follows any of the others, and then they all follow it.
    twins = [(other, first) for first, *others in solver.twins for other in others]
    twins += [(first, other) for other, first in twins]
    return Network(
        sizes=whole(len(places), len(rules), len(twins)),
        places=whole(places),
        columns=whole(columns),
        axes=real([(axis.low, axis.high, axis.spread, axis.spacing) for axis in axes]),
        level_starts=starts(levels),
        levels=real(*levels),
        reader_starts=starts(readers),
        readers=whole(*readers),
        constant_starts=starts(constants),
        constants=real(*constants),
        term_starts=starts(terms),
        terms=whole(*terms),
        signs=real(*(rule.signs if isinstance(rule, Linear) else (0, 0) for rule in rules)),
        limits=real([(rule.low, rule.high) if isinstance(rule, Linear) else (0, 0) for rule in rules]),
        clause_starts=starts([each[0] for each in clauses]),
        source_lows=real(source_lows),
        source_highs=real(source_highs),
        target_lows=real(target_lows),
        target_highs=real(target_highs),
        excludes=whole([not isinstance(rule, Linear) and rule.excludes for rule in rules]),
        repeats=whole([rule.repeats for rule in rules]),
        twins=whole(twins),
        powers=real(10.0 ** np.arange(-MOST_POWER.value, MOST_POWER.value + 1)),
    )


def _constants(rules: list[Found]) -> np.ndarray:
    constants = np.unique([value for rule in rules for value in rule.constants])
    return constants[np.isfinite(constants)]
