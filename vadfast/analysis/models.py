"""The distribution of one column given the others: an analysis's outcome, or one of its predictors.

A row has its own columns and then those of its context. Any cell may have several candidates, so arrays are
[rows] or [candidates, rows].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from ..rules.expressions import Node
from .logit import softmax

Array = np.ndarray
Cells = Callable[[Node], Array]  # from a leaf of an expression to its values
CANDIDATES = 32  # of a normal outcome that another analysis has as a predictor
SCALES: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "": (np.asarray, np.asarray),
    "log": (np.log, np.exp),
    "log10": (np.log10, lambda y: 10**y),
    "log1p": (np.log1p, np.expm1),
    "sqrt": (np.sqrt, lambda y: y.clip(min=0) ** 2),
}


class Input(NamedTuple):
    """A number, or the indicator of one value."""

    source: str | int  # an expression, or a column's place
    level: float | None = None
    low: float = -math.inf  # a number is cut off at these
    high: float = math.inf


@dataclass(frozen=True, eq=False)
class Design:
    terms: tuple[tuple[Input, ...], ...]  # each is the product of its inputs
    nodes: dict[str | int, Node]  # by source
    centres: Array  # [terms]
    spreads: Array

    @cached_property
    def columns(self) -> set[int]:
        return {column for term in self.terms for each in term for column in self.nodes[each.source].columns}

    def values(self, cells: Cells) -> list[Array]:
        """Each term's, standardised."""
        sources = {source: node.evaluate(cells) for source, node in self.nodes.items()}

        def value(each: Input) -> Array:
            found = sources[each.source]
            return (
                found.clip(each.low, each.high) if each.level is None else (found == each.level) + 0 * found
            )

        products = (reduce(np.multiply, map(value, term)) for term in self.terms)
        return [
            (each - centre) / spread
            for each, centre, spread in zip(products, self.centres, self.spreads, strict=True)
        ]

    def predicted(self, cells: Cells, slopes: Array, rows: int) -> Array:
        """[..., rows, outputs] from `slopes` [1 + terms, outputs], of which the first is the intercept."""
        values = [np.ones(rows), *self.values(cells)]
        total: Array | float = 0.0
        for dimensions in (1, 2):  # the terms that have no candidates are summed once
            if chosen := [index for index, each in enumerate(values) if each.ndim == dimensions]:
                total = total + np.stack([values[index] for index in chosen], axis=-1) @ slopes[chosen]
        return np.asarray(total)


@dataclass(frozen=True, eq=False)
class Conditional:
    """It is of one of three kinds.

    A "normal" outcome has slopes, and then the log of its residuals' std. Its `table` has their quantiles.
    A "grid" has the logits of some bins, and its `table` is [2, bins], with their lows and highs.
    A "cox" model has slopes, and then the log of the cumulative hazard at the times in its `table`.
    """

    kind: str
    column: int
    design: Design
    table: Array
    parameters: Array  # [1 + samples, parameters] the estimate, and draws from the posterior
    is_outcome: bool = False
    scale: str = ""  # of a normal outcome
    event: str = ""  # of a Cox model: a source of the design, though of none of its terms

    def drawn_parameters(self, random: "np.random.Generator") -> Array:
        """From the normal with the samples' covariance, so that every draw has its own."""
        errors = self.parameters[1:] - self.parameters[1:].mean(0)
        return self.parameters[0] + random.standard_normal(len(errors)) @ errors / math.sqrt(len(errors) - 1)

    def log_likelihood(self, cells: Cells, own: Array, parameters: Array) -> Array:
        """Of the column's `own` cells [rows], up to a constant in each row."""
        predicted, rest = self._predicted(cells, parameters, len(own))
        if self.kind == "grid":
            chosen = np.eye(self.table.shape[1])[bins_of(self.table, own)]
            return np.log((softmax(predicted) * chosen).sum(-1) + 1e-300)
        if self.kind == "normal":
            return -(((SCALES[self.scale][0](own) - predicted[..., 0]) / np.exp(rest[0])) ** 2) / 2
        events = self.design.nodes[self.event].evaluate(cells)
        return events * predicted[..., 0] - np.interp(own, self.table, np.exp(rest)) * np.exp(
            predicted[..., 0]
        )

    def candidates(self, cells: Cells, parameters: Array, ends: Array, chance: Array) -> tuple[Array, Array]:
        """[candidates, rows] values within the `ends` [2, rows], and the logs of their weights."""
        predicted, rest = self._predicted(cells, parameters, len(chance))
        if self.kind == "normal":
            forward, back = SCALES[self.scale]
            shares, std = np.linspace(0, 1, len(self.table)), np.exp(rest[0])
            low, high = np.interp(
                (np.fmax(forward(ends), -np.inf) - predicted[:, 0]) / std, self.table, shares
            )
            places = low + (high - low) * (np.arange(CANDIDATES)[:, None] + chance) / CANDIDATES
            values = back(predicted[:, 0] + std * np.interp(places, shares, self.table))
            return values.clip(*ends), np.zeros_like(values)
        first, last = self.table[:, :, None]
        low, high = np.maximum(first, ends[0]), np.minimum(last, ends[1])
        inside = np.where(first < last, (high - low).clip(min=0) / (last - first), low == high)
        return low + (high - low) * chance, predicted.T + np.log(inside)

    def _predicted(self, cells: Cells, parameters: Array, rows: int) -> tuple[Array, Array]:
        size, outputs = 1 + len(self.design.terms), self.table.shape[1] if self.kind == "grid" else 1
        slopes, rest = np.split(parameters, [size * outputs])
        return self.design.predicted(cells, slopes.reshape(size, outputs), rows), rest


@dataclass(frozen=True, eq=False)
class Analysis:
    formulas: tuple[str, ...]
    conditionals: tuple[Conditional, ...]  # the predictors', and then the outcomes'


def bins_of(bins: Array, cells: Array) -> Array:
    """A bin of one value takes that from any wider bin. A cell that is in none gets the one below it."""
    points = np.flatnonzero(bins[0] == bins[1])
    wide = np.flatnonzero(bins[0] < bins[1])
    ordinary = wide if len(wide) else points
    found = ordinary[(np.searchsorted(bins[0, ordinary], cells, "right") - 1).clip(0)]
    for point in points if len(wide) else ():
        found[cells == bins[0, point]] = point
    return found
