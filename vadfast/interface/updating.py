"""What `Model.partial_fit` does, and the reading of rows as training reads them."""

from dataclasses import replace
from typing import Any

from ..inference.ensemble import Ensemble
from ..kernels.philox import derive_key
from ..kernels.randomness import generator
from ..model.decoders import own_module
from ..model.history import ERRORS
from ..progress import progress_bar
from ..runtime import plain_torch
from ..sources.training_data import TrainingData, training_data
from ..structure.learning import with_contexts, with_unbroken_directions
from ..structure.structure import Structure
from ..structure.torch_imputer import working
from ..training.incremental import carry_on
from ..training.posteriors import TrainedPosteriors
from .runner import Runner


@plain_torch()
def read_rows(runner: Runner, X: Any, mask: Any, adds_categories: bool = False) -> TrainingData:
    random = generator(runner.model.settings.seed, "working sample")
    return training_data(X, mask, None, random, runner.structure.schema, adds_categories=adds_categories)


def updated(
    runner: Runner, X: Any, mask: Any
) -> tuple[Ensemble, Structure, TrainingData, TrainedPosteriors | None]:
    old, structure = runner.ensemble, runner.structure
    with working(old), progress_bar("partial_fit", runner.progress) as show:
        data = read_rows(runner, X, mask, adds_categories=own_module(old.members[0].decoder) is None)
        structure = replace(structure, rules=replace(structure.rules, schema=data.table.schema))
        seed = derive_key(old.settings.seed, "update", old.rows)
        structure, data = with_unbroken_directions(structure, data), data.with_substitutes(seed)
        ensemble, posteriors = carry_on(old, with_contexts(data, structure, seed), show)
        if structure.links_rows:  # training's own errors do not allow for doubt about the context
            ensemble.history.update({name: old.history[name] for name in ERRORS})
    return ensemble, structure, data, posteriors
