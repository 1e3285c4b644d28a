"""All of a trained supervised model."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..data.schema import Schema
from ..data.transform import Transform
from ..inference.ensemble import Ensemble
from ..kernels.threads import serial_torch
from ..model.decoders import own_module
from ..model.likelihoods import encode
from .network import Network, Perceptron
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

    @property
    def module(self) -> nn.Module | None:
        """The trained copy of the user's own network, if there is one."""
        return None if isinstance(self.network.body, Perceptron) else self.network.body


def threads_for(generator: Ensemble | None, module: nn.Module | None) -> AbstractContextManager[None]:
    """The built-in networks' ops are too small to share among threads, so whole tiles are shared instead."""
    own_decoder = generator and own_module(generator.members[0].decoder)
    return serial_torch(module is None and own_decoder is None)


def encoded(values: Tensor, transform: Transform, generator: Ensemble | None, recipe: Recipe) -> Tensor:
    """float64 rows in the user's units, as the kernels take them, with what needs no sampling filled in."""
    values = generator.determined(values) if generator else values
    if generator is not None and recipe.method == "impute":
        # Without the regressions, so that the three ways of training share one generator.
        values = replace(generator, regressions=replace(generator.regressions, blocks=[])).fill(values)
    return encode(transform, values)
