"""What a structure learns once the ensemble has been trained."""

import math
from dataclasses import replace

import numpy as np
import torch

from ..analysis.formula import Formula
from ..data.arrays import to_numpy
from ..data.ranks import Ranks
from ..inference.ensemble import Ensemble
from ..kernels.randomness import generator
from ..model.bank import hash_rows
from ..model.history import CATEGORICAL_ERRORS, NUMERIC_ERRORS
from ..sources.training_data import TrainingData
from ..training.history import joined_errors
from .chunk import Chunk, class_chances
from .departures import two_classes
from .draws import analysis_rows, draws, raw_draws
from .layout import Layout
from .learning import ExtendedData
from .means import means
from .nonresponse import unanswered_rates
from .states.chains import MOST_CLASSES, fit_chain
from .structure import Run, Structure
from .torch_imputer import TorchImputer

_MOST_ROWS = 32_768
_NONRESPONSE_DRAWS, _ANALYSIS_DRAWS = 4, 4
_HIDDEN_SHARE, _MOST_SCORED_ROWS, _LEAST_SCORED_CELLS = 0.1, 4096, 5


def with_fewer_latent_draws(ensemble: Ensemble, structure: Structure) -> Ensemble:
    """The latent model draws a number only by the share of its variance that its context leaves.

    It levels off at extreme contexts, as those of a trial's dropouts are, which costs 1% of an effect.
    """
    if not (states := structure.states):
        return ensemble
    shares, numbers = np.ones(len(ensemble.schema.modelled)), states.features.linear.level < 0
    shares[states.features.linear.column[numbers]] = states.noise.diagonal()[numbers].clip(max=1)
    shares[[structure.places[column] for column in structure.constant_columns]] = 1
    placed, blocks = torch.from_numpy(shares).to(ensemble.device), []
    for block in ensemble.regressions.blocks:
        weights = replace(
            block.weights, latent_draws=block.weights.latent_draws * placed[block.features.column]
        )
        blocks.append(replace(block, weights=weights))
    return replace(ensemble, regressions=replace(ensemble.regressions, blocks=blocks))


def with_validation_errors(
    ensemble: Ensemble, structure: Structure, data: TrainingData, sample: Run, seed: int
) -> Ensemble:
    """Training's held-out cells had shaped their rows' contexts, so other cells are hidden and filled."""
    part = sample.layout.order[:_MOST_SCORED_ROWS]
    values, layout, schema = sample.values[part], sample.layout.take(part), structure.schema
    hidden = (generator(seed, "scored cells").random(values.shape) < _HIDDEN_SHARE) & ~np.isnan(values)
    hidden[:, [index + 1 for index in schema.cosines]] = hidden[:, schema.cosines]
    context = data.context[np.asarray(sample.rows)[part]] if isinstance(data, ExtendedData) else None
    hashes = hash_rows(torch.from_numpy(structure.extended(values, context)))
    filled = means(_chunk(ensemble, structure, np.where(hidden, math.nan, values), layout), hashes)
    history, numeric = dict(ensemble.history), len(schema.numeric)
    errors = torch.from_numpy(np.where(hidden, filled - values, math.nan))
    enough = (~errors.isnan()).sum(0) >= _LEAST_SCORED_CELLS
    rmse = joined_errors(errors.square().nanmean(0).sqrt().where(enough, math.nan)[:numeric], schema)
    rate = errors.abs().clamp(max=1).nanmean(0).where(enough, math.nan)[numeric:]
    for name, places, found in (
        (NUMERIC_ERRORS[0], schema.numeric, rmse),
        (CATEGORICAL_ERRORS[0], schema.categorical, rate),
    ):
        history[name], old = history[name].copy(), history[name][places]
        history[name][places] = np.where(np.isnan(found.numpy() + old), old, found.numpy())
    return replace(ensemble, history=history)


def with_nonresponse(
    ensemble: Ensemble, structure: Structure, data: TrainingData, seed: int, ranks: Ranks
) -> Structure:
    if not structure.rules.optional:
        return structure
    values = to_numpy(
        data.table.read(generator(seed, "nonresponse").permutation(data.table.rows)[:_MOST_ROWS])
    )

    def draw(hidden: np.ndarray, whole: np.ndarray) -> list[np.ndarray]:
        return [
            rows
            for _, rows in draws(_chunk(ensemble, structure, hidden), _NONRESPONSE_DRAWS, seed, None, whole)
        ]

    return replace(structure, unanswered=unanswered_rates(structure.rules, values, draw, ranks))


def with_chains(ensemble: Ensemble, structure: Structure, sample: Run, seed: int) -> Structure:
    if not structure.clock:
        return structure
    known, chains = structure.known(sample.values, sample.layout), []
    imputer = TorchImputer(ensemble, structure)
    others = {*structure.constant_columns, *structure.clock.node.columns, *structure.rules.targets("derived")}
    for column in sorted({*range(known.shape[1])} - others):
        count, classes = (
            len(structure.schema.column_at(column).categories),
            two_classes(imputer.transform, structure, column),
        )
        if column >= len(structure.schema.numeric) and 1 < count <= MOST_CLASSES:
            classes = np.arange(count, dtype=float)
        if classes is not None:

            def chances(rows: np.ndarray, column: int = column, classes: np.ndarray = classes) -> np.ndarray:
                return class_chances(imputer, structure, rows, None, column, classes)

            chains.append(
                fit_chain(column, classes, known, sample.layout, chances, generator(seed, "chain", column))
            )
    return replace(structure, chains=tuple(filter(None, chains)))


def with_analysis(
    ensemble: Ensemble,
    structure: Structure,
    formulas: list[Formula],
    data: TrainingData,
    sample: Run | None,
    seed: int,
) -> Structure:
    """With groups or time it is fitted on the `sample`, and otherwise on some of the training rows."""
    if not formulas:
        return structure
    from ..analysis.fitting import fit_analysis  # other fits do not wait for SciPy

    random = generator(seed, "analysis")
    values = (
        sample.values
        if sample
        else to_numpy(data.table.read(random.permutation(data.table.rows)[:_MOST_ROWS]))
    )
    chunk = _chunk(ensemble, structure, values, sample.layout if sample else None)
    drawn = [
        analysis_rows(chunk, each.rows, each.given, each.context)
        for each in raw_draws(chunk, _ANALYSIS_DRAWS, seed)
    ]
    return replace(structure, analysis=fit_analysis(formulas, structure.rules, drawn, random))


def _chunk(
    ensemble: Ensemble, structure: Structure, values: np.ndarray, layout: Layout | None = None
) -> Chunk:
    return Chunk(TorchImputer(ensemble, structure), structure, values, layout)
