"""Gives a fitted model its group-bys, and adds new rows to them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.identifiers import LEAST_PEOPLE
from ..data.ranks import ALONE, Ranks
from ..data.table import Table
from ..data.tensors import as_tensors
from ..inference.ensemble import Ensemble
from ..kernels.randomness import generator
from ..lookups.fitting import Rest, choose_lookups, with_rows
from ..lookups.levels import Rows
from ..lookups.lookup import Lookups
from ..model.bank import hash_rows
from ..model.history import CATEGORICAL_ERRORS, NUMERIC_ERRORS
from ..sources.training_data import TrainingData
from .validation.copies import are_copies

_JUDGED_AT_ONCE = 4096  # rows


def with_lookups(ensemble: Ensemble, data: TrainingData, seed: int, ranks: Ranks) -> Ensemble:
    """The rank with the most rows chooses them. The errors in the history take in their gain."""
    schema, history = ensemble.schema, dict(ensemble.history)
    people = _people(data.table, LEAST_PEOPLE)
    chosen, rows = None, _rows(data.table, people)
    if ranks.index == ranks.lead:
        rest = _rest(ensemble, rows.values)
        chosen = *choose_lookups(rows, rest, generator(seed, "group-bys")), rest.errors
    lookups, factors, errors = ranks.gather(chosen)[ranks.lead] or (Lookups(), np.ones(0), np.ones(0))
    keys = np.array(schema.modelled)[schema.keys]
    for name in CATEGORICAL_ERRORS:
        history[name] = history[name].copy()
        history[name][keys] = errors[schema.keys]
    for name in (NUMERIC_ERRORS[0], CATEGORICAL_ERRORS[0]):
        history[name] = history[name].copy()
        history[name][schema.modelled] *= factors
    batches = [rows] if data.positions is None else _batches(data, people)
    return replace(ensemble, history=history, lookups=with_rows(lookups, batches, _bounds(ensemble), ranks))


def with_new_rows(ensemble: Ensemble, lookups: Lookups, data: TrainingData) -> Ensemble:
    if not lookups.each:
        return ensemble
    batches = _batches(data, _people(data.table, 1))  # an update may have only a few people
    return replace(ensemble, lookups=with_rows(lookups, batches, _bounds(ensemble), ALONE))


def _batches(data: TrainingData, people: list[int]) -> Iterator[Rows]:
    return (_rows(table, people) for table in data.tables())


def _people(table: Table, least: int) -> list[int]:
    """The places in X of the columns that the model does not use, and that have at `least` so many values."""
    used, places = table.schema.match(table.names, table.named), []
    for place in range(len(table.names)):
        with contextlib.suppress(TypeError):  # such as lists
            if place not in used and table.codes(place).max() + 1 >= least:
                places.append(place)
    return places


def _rows(table: Table, people: list[int]) -> Rows:
    values = torch.cat([chunk.cpu() for _, chunk in as_tensors(table.chunks())])
    hashes = np.array([table.hashes(place) for place in people]).reshape(len(people), len(values))
    if np.isnan(hashes).any():  # a row with no identifier is a person of its own
        hashes = np.where(np.isnan(hashes), hash_rows(values).numpy() + 0.5, hashes)
    if not (is_copy := are_copies(values)).any():
        return Rows(values.numpy(), hashes)
    # A row's copies would count several times in a level, and would seem to predict the row.
    return Rows(values.numpy()[~is_copy], hashes[:, ~is_copy])


def _bounds(ensemble: Ensemble) -> np.ndarray:
    """[2, columns]."""
    bounds = np.repeat([[-np.inf], [np.inf]], len(ensemble.schema.modelled), axis=1)
    numbers = np.delete(np.arange(ensemble.transform.columns), ensemble.schema.keys)
    bounds[:, numbers] = ensemble.transform.bounds.cpu().numpy()[:, numbers]
    return bounds


def _rest(ensemble: Ensemble, values: np.ndarray) -> Rest:
    schema, history, numbers = ensemble.schema, ensemble.history, ensemble.transform.columns
    errors = np.fmax(history[NUMERIC_ERRORS[0]], history[CATEGORICAL_ERRORS[0]])[schema.modelled]
    is_class = np.arange(len(errors)) >= numbers
    for key in schema.keys:
        counts = np.bincount(values[~np.isnan(values[:, key]), key].astype(int), minlength=1)
        is_class[key], errors[key] = True, 1 - counts.max() / max(counts.sum(), 1)

    judged = replace(ensemble, members=ensemble.members[:1])  # as for the regressions, and in half the time

    def expect(whole: Tensor, shown: Tensor) -> list[np.ndarray]:
        whole, shown = whole.to(ensemble.device), ensemble.determined(shown.to(ensemble.device))
        parts = zip(shown.split(_JUDGED_AT_ONCE), hash_rows(whole).split(_JUDGED_AT_ONCE), strict=True)
        expectation = torch.cat([judged.expectation(*each) for each in parts]).cpu().numpy()
        columns = np.split(expectation, ensemble.regressions.starts.tolist()[1:], axis=1)
        for column, cells in enumerate(shown.cpu().numpy().T):  # those that a rule has filled
            known = np.flatnonzero(~np.isnan(cells))
            classes = np.arange(columns[column].shape[1])
            columns[column][known] = cells[known, None] if column < numbers else cells[known, None] == classes
        for column in range(numbers):
            columns[column] = columns[column][:, :0] if column in schema.keys else columns[column][:, 0]
        return columns

    return Rest(
        is_class,
        np.where(errors > 0, errors, np.nan),
        schema.keys,
        _bounds(ensemble),
        ensemble.solver.determines,
        expect,
    )
