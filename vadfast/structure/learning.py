"""Learns a structure from the training table, and gives training the rows' contexts as further columns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.arrays import to_numpy
from ..data.ranks import ALONE
from ..data.table import Table
from ..data.tensors import CPU, TensorChunks, large_zeros, read_tensor
from ..data.transform import Transform
from ..data.transform_fit import choose_transform
from ..kernels.randomness import generator
from ..regressions.features import find_features
from ..rules.rules import read_rules
from ..rules.solver import Solver
from ..sources.array import ArrayTable
from ..sources.extended import ExtendedTable
from ..sources.training_data import TrainingData
from . import directions
from .layout import Layout
from .states.fitting import fit_states
from .states.scales import LinearFeatures, scales_of
from .states.start import MOST_FEATURES
from .structure import Run, Structure

_WORK, _LEAST_ROWS, _MOST_ROWS, _BLOCK_ROWS = 4e7, 4096, 32_768, 512  # the first is rows x features²
_MOST_LEVELS = 8
_LEAST_SURPRISES = 5  # rows that would differ from their group by chance, if the column were not constant
_TRAINING_DRAWS = 16


def check_arguments(where: Any, derived: Any, groups: Any, time: Any) -> list[Any]:
    """Before any row is read. Returns the columns of the groups."""
    for name, given in (("where", where), ("derived", derived)):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"{name} must be a dict from columns to expressions, not {given!r}")
    levels = groups if isinstance(groups, list) else [groups] * (groups is not None)
    for name, given in (*(("groups", each) for each in levels), *[("time", time)] * (time is not None)):
        if isinstance(given, bool) or not isinstance(given, str | int | np.integer | tuple):
            raise TypeError(f"{name} must be the name of one of X's columns, not a {type(given).__name__}")
    if len(levels) > _MOST_LEVELS or len({*levels}) < len(levels):
        raise ValueError(f"groups must name up to {_MOST_LEVELS} different columns, with the outermost first")
    return levels


def stated_structure(
    table: Table, where: Any, derived: Any, bounds: Any, groups: list[Any], time: Any
) -> Structure:
    schema = table.schema
    if not isinstance(time, str | None):
        time = f"`{schema.columns[schema.place(time, 'time')].name}`"
    places = tuple(schema.place(each, "groups") for each in groups)
    structure = Structure(read_rules(schema, where, derived, bounds), places, time, ((),) * len(places))
    _ = structure.clock  # refuses a wrong one
    return structure


def warn_of_broken_rules(structure: Structure, transform: Transform, data: TrainingData) -> None:
    if structure.rules:
        solver, chunks = Solver(structure.rules, (), transform.host), data.observed.chunks()
        rows = (values.cpu().numpy() for _, values in chunks)
        solver.warn(np.sum([solver.broken(each, ~np.isnan(each)).sum(1) for each in rows], axis=0))


def with_directions(structure: Structure, data: TrainingData) -> Structure:
    """Finds the numbers that never fall over time within a group, or never rise."""
    if not (clock := structure.clock):
        return structure
    schema, others = structure.schema, {*clock.node.columns, *structure.rules.targets("derived")}
    columns = [
        index
        for index in range(len(schema.numeric))
        if not (index in others or schema.column_at(index).is_key or schema.column_at(index).period)
    ]
    return replace(structure, monotone=directions.find_directions(_steps(structure, data, columns), columns))


def with_unbroken_directions(structure: Structure, data: TrainingData) -> Structure:
    if not structure.monotone:
        return structure
    counts = _steps(structure, data, [column for column, _ in structure.monotone])
    return replace(structure, monotone=directions.unbroken(structure.monotone, counts))


def _steps(structure: Structure, data: TrainingData, columns: list[int]) -> np.ndarray:
    runs = structure.runs(data.observed.under_schema())
    return directions.count_steps(((run.values, run.layout) for run in runs), columns)


def with_shared_parts(
    structure: Structure, data: TrainingData, layout: Layout, transform: Transform, seed: int
) -> tuple[Structure, Run]:
    """Finds the constant columns and fits the states. Also returns the rows that it did so on."""
    schema, random = structure.schema, generator(seed, "states")
    values = read_tensor(data.table, random.permutation(data.table.rows)[:_MOST_ROWS]).cpu()
    found = find_features(values, transform.to(CPU), schema, ALONE)
    arrays = (getattr(found, field.name).numpy() for field in fields(LinearFeatures))
    linear = LinearFeatures(*arrays).subset(~found.is_bent.numpy())
    size = min(len(linear), MOST_FEATURES)
    sample = _sample(data, layout, int(np.clip(_WORK / max(size, 1) ** 2, _LEAST_ROWS, _MOST_ROWS)), random)
    if structure.groups:
        structure = replace(structure, constant=_constant_columns(structure, data.observed))
    if not len(linear):
        return structure, sample
    features, clock = scales_of(linear, transform.host), structure.clock
    features = features.subset(~np.isin(linear.column, [*clock.node.columns] if clock else []))
    varying = ~np.isin(np.arange(len(schema.modelled)), structure.constant_columns)
    if not varying[features.linear.column].any():
        return structure, sample
    is_date = bool(clock and clock.type == "date")
    known = structure.known(sample.values, sample.layout)
    states = fit_states(features, known, sample.layout, is_date, varying, random)
    return replace(structure, states=states if states.axes.shape[1] else None), sample


def whole_layout(structure: Structure, data: TrainingData) -> Layout:
    source = data.under_schema()
    levels, offsets = structure.levels_of(source), structure.offsets_of(source)
    parts = [
        structure.layout_of(to_numpy(values), levels[:, at], offsets[at]) for at, values in source.chunks()
    ]
    times, clock = np.concatenate([(each.times, each.clock) for each in parts], axis=1)
    return Layout(levels, times, clock)


def _sample(data: TrainingData, layout: Layout, rows: int, random: np.random.Generator) -> Run:
    """Blocks of rows that are neighbours in group and time. Its `rows` are their positions."""
    blocks = np.arange(data.rows) // _BLOCK_ROWS
    wanted = np.zeros(data.rows, bool)
    wanted[layout.order] = random.permutation(blocks[-1] + 1)[blocks] < math.ceil(rows / _BLOCK_ROWS)
    values = np.concatenate([to_numpy(values)[wanted[part]] for part, values in data.under_schema().chunks()])
    return Run(np.flatnonzero(wanted), values, layout.take(wanted))


def _constant_columns(structure: Structure, data: TrainingData) -> tuple[tuple[int, ...], ...]:
    differing, surprises = np.zeros((2, len(structure.groups), len(structure.schema.modelled)))
    for _, values, layout in structure.runs(data.under_schema()):
        seen = ~np.isnan(values)
        counts = [np.unique(column[~np.isnan(column)], return_counts=True)[1] for column in values.T]
        unlike = np.array(
            [1 - ((each / max(each.sum(), 1)) ** 2).sum() for each in counts]
        )  # two random cells
        for index, level in enumerate(layout.outer):
            firsts = level.first_in_group(values)
            differing[index] += (seen & (values != firsts)).sum(0)
            groups_seen = (~np.isnan(firsts[np.unique(level.members, return_index=True)[1]])).sum(0)
            surprises[index] += (seen.sum(0) - groups_seen) * unlike
    is_constant = (differing == 0) & (surprises >= _LEAST_SURPRISES)
    is_first = is_constant & (is_constant.cumsum(0) == 1)
    return tuple(tuple(np.flatnonzero(each).tolist()) for each in is_first)


@dataclass(frozen=True)
class ExtendedData(TrainingData):
    structure: Structure
    plain: TrainingData
    context: Tensor  # [all rows of X, context columns]

    @property
    def observed(self) -> TrainingData:
        return self.plain.observed

    def chunks(self) -> TensorChunks:
        return (
            (rows, self.structure.extended(values, self.context[rows]))
            for rows, values in self.plain.chunks()
        )


def with_contexts(data: TrainingData, structure: Structure, seed: int) -> TrainingData:
    """Each row gets a draw of its context, and so the model learns what a row is like given its true one.

    The rows of a group take different draws, or a network could tell the groups apart by their noise.
    """
    if not (states := structure.states):
        return data
    random, context = generator(seed, "contexts"), large_zeros((data.rows, structure.context_columns), CPU)
    for rows, values, layout in structure.runs(data.under_schema(), copies=_TRAINING_DRAWS):
        noise = random.standard_normal((_TRAINING_DRAWS, len(values), len(states.lifetimes)), np.float32)
        drawn = states.contexts(structure.known(values, layout), layout, noise)
        context[rows] = torch.from_numpy(
            drawn[random.integers(_TRAINING_DRAWS, size=len(values)), np.arange(len(values))]
        )
    if states.is_smooth:  # so that the ensemble learns how a row's own cells bear on each other too
        context[torch.from_numpy(random.random(data.rows) < 0.5)] = math.nan
    own = context if data.positions is None else context[data.positions]
    values = structure.extended(read_tensor(data.table, slice(None)), own)
    table = ExtendedTable(values, structure.extended_schema, data.table)
    return ExtendedData(
        data.source, table, data.rows, data.positions, structure, data, context, order=data.order
    )


def extended_transform(
    transform: Transform, quantisation: Tensor, data: TrainingData, seed: int
) -> tuple[Transform, Tensor]:
    """With the context's columns after the table's own."""
    if not isinstance(data, ExtendedData):
        return transform, quantisation
    context = ArrayTable(data.context[generator(seed, "context rows").permutation(data.rows)[:_MOST_ROWS]])
    added, none = choose_transform(context, "column", False, None, generator(seed, "context transform"))
    joined = (
        torch.cat([getattr(each, field.name).cpu() for each in (transform, added)], -1)
        for field in fields(Transform)
    )
    return Transform(*joined), torch.cat([quantisation.cpu(), none])
