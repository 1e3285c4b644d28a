"""A user's rule as a constraint, which narrows intervals forwards and then backwards through its graph.

That is HC4 (Benhamou, Goualard, Granvilliers and Puget, 1999).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import operations as op
from .constraints import Cells, Narrowed
from .expressions import TRUE, Node, apply, chain
from .operations import WHOLE, Array, Interval


@dataclass(frozen=True, eq=False)
class Formula:
    condition: Node  # that must be true
    difference: Node | None = None  # between an equation's two sides
    repeats = True

    @property
    def columns(self) -> list[int]:
        return self.condition.columns

    def broken(self, rows: Array, observed: Array) -> Array:
        holds = self.condition.evaluate(
            lambda leaf: 1.0 * observed[:, leaf.column] if leaf.is_flag else rows[:, leaf.column]
        )
        return holds == 0

    def narrowed(self, cells: Cells, observed: Callable[[int], Array]) -> Narrowed:
        has = self._forward(cells, observed)
        wanted: dict[Node, Interval] = {self.condition: (1.0, 1.0)}
        asked: dict[int, Interval] = {}
        for node in reversed(self.condition.nodes):
            low, high = wanted.get(node, WHOLE)
            # Only a side that cuts into the node's own interval goes on, so that rounding narrows nothing.
            cuts_low, cuts_high = low > has[node][0], high < has[node][1]
            if not (np.any(cuts_low) or np.any(cuts_high)):
                continue
            need = np.where(cuts_low, low, -np.inf), np.where(cuts_high, high, np.inf)
            if node.operation:
                needs = node.operation.backward(need, *(has[each] for each in node.inputs))
                for each, own in zip(node.inputs, needs, strict=True):
                    wanted[each] = _both(wanted.get(each, WHOLE), own)
            elif node.column is not None and not node.is_flag:
                asked[node.column] = _both(asked.get(node.column, WHOLE), need)
        return has[self.condition][1] < 1, asked

    def _forward(self, cells: Cells, observed: Callable[[int], Array]) -> dict[Node, Interval]:
        has: dict[Node, Interval] = {}
        for node in self.condition.nodes:
            if node.operation:
                low, high = node.operation.forward(*(has[each] for each in node.inputs))
                has[node] = np.fmax(low, -np.inf), np.fmin(high, np.inf)  # NaN says nothing
            elif node.column is None:
                has[node] = node.constant, node.constant
            else:
                has[node] = (1.0 * observed(node.column),) * 2 if node.is_flag else cells(node.column)
        return has

    @property
    def constants(self) -> list[float]:
        return [each.constant for each in self.condition.nodes if not each.inputs and each.column is None]


def _both(a: Interval, b: Interval) -> tuple[Any, Any]:
    return np.fmax(a[0], b[0]), np.fmin(a[1], b[1])


Partial = tuple[Node, Node]  # the condition under which something has a value, and that value


def with_existence(root: Node, columns: dict[int, Partial]) -> Partial:
    """The expression for the solver, whose rows have a value even in a question that was not asked.

    `columns` has those that may have no value, or that are computed from others.
    """
    done: dict[Node, Partial] = {}
    for node in root.nodes:
        if not node.operation:
            done[node] = (TRUE, node) if node.column is None else columns.get(node.column, (TRUE, node))
            continue
        exist, values = zip(*(done[each] for each in node.inputs), strict=True)
        exists = chain(op.AND, *exist)
        if exists is not TRUE and node.operation is op.CHOICE:
            exists = apply(op.AND, exist[0], Node(op.CHOICE, (values[0], *exist[1:])))
        elif exists is not TRUE and node.operation in (op.AND, op.OR):
            deciding = values if node.operation is op.OR else [Node(op.NOT, (each,)) for each in values]
            exists = chain(op.OR, exists, *(Node(op.AND, pair) for pair in zip(exist, deciding, strict=True)))
        done[node] = exists, Node(node.operation, values)
    return done[root]
