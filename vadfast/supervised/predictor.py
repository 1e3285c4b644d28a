"""All of a trained supervised model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.schema import Schema
from ..data.transform import Transform
from ..inference.ensemble import Ensemble
from ..model.likelihoods import encode
from .network import Network
from .outcomes import Outcome
from .recipe import Recipe


@dataclass(frozen=True, eq=False)
class Predictor:
    recipe: Recipe
    schema: Schema
    network: Network
    outcome: Outcome
    generator: Ensemble | None  # a baseline has none
    held_out_loss: list[float]

    @property
    def device(self) -> torch.device:
        return self.network.fill.device


def encoded(values: Tensor, transform: Transform, generator: Ensemble | None, recipe: Recipe) -> Tensor:
    """float64 rows in the user's units, as the kernels take them, with what needs no sampling filled in."""
    if generator is not None and recipe.method == "impute":
        # Without the regressions, so that the three ways of training share one generator.
        values = replace(generator, regressions=replace(generator.regressions, blocks=[])).fill(values)
    elif generator is not None:
        values = generator.dependencies.fill(values)
    return encode(transform, values)
