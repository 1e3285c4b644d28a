"""An expression is a graph of operations on the cells of a row. Each node is evaluated once.

Rows are float64 `[rows, modelled columns]`. A date is its seconds, and a text is a number that stands for it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from . import operations as op
from .operations import Array, Operation


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation on its inputs, or else a leaf: a column's cell, or a constant."""

    operation: Operation | None = None
    inputs: tuple["Node", ...] = ()
    column: int | None = None
    is_flag: bool = False  # of a leaf that is 1 where its column's cell was observed
    constant: Any = None  # a number, or the table of an operation that is `by_class`

    @cached_property
    def nodes(self) -> list["Node"]:
        """All that it needs, each after its inputs, and itself last."""
        done: dict[Node, None] = {}
        stack = [self]
        while stack:
            if waiting := [each for each in stack[-1].inputs if each not in done]:
                stack += waiting
            else:
                done[stack.pop()] = None
        return list(done)

    @cached_property
    def columns(self) -> list[int]:
        return sorted({each.column for each in self.nodes if each.column is not None})

    def __call__(self, rows: Array) -> Array:
        """[rows]. A gap makes a value NaN, unless the rest decides it."""
        return self.evaluate(lambda leaf: rows[:, leaf.column]) + np.zeros(len(rows))

    def evaluate(self, cells: Callable[["Node"], Array]) -> Array:
        values: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                if node.operation:
                    values[node] = node.operation.value(*(values[each] for each in node.inputs))
                else:
                    values[node] = node.constant if node.column is None else cells(node)
        return values[self]


def constant(value: float) -> Node:
    return Node(constant=np.float64(value))


TRUE = constant(1)


def table(entries: Array, classes: Node) -> Node:
    return Node(op.by_class(entries), (classes,), constant=entries)


def apply(operation: Operation, *inputs: Node) -> Node:
    """What depends on one category alone becomes a table, so the solver knows exactly which classes suit."""
    if operation is op.AND and TRUE in inputs:
        return inputs[inputs[0] is TRUE]
    categories = {each.inputs[0].column: each.inputs[0] for each in inputs if each.inputs}
    if any(each.constant is None for each in inputs) or len(categories) > 1:
        return Node(operation, inputs)
    with np.errstate(all="ignore"):
        folded = operation.value(*(each.constant for each in inputs))
    return table(folded, *categories.values()) if categories else constant(float(folded))


def chain(operation: Operation, *inputs: Node) -> Node:
    return reduce(lambda left, right: apply(operation, left, right), inputs)


def at_most(a: Node, b: Node) -> Node:
    return apply(op.NOT, apply(op.LESS, b, a))


def rounded(x: Node, spacing: float, how: Operation = op.ROUND) -> Node:
    if not spacing:
        return x
    return apply(op.MULTIPLY, apply(how, apply(op.DIVIDE, x, constant(spacing))), constant(spacing))
