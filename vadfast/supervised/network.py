"""The predictor's network: the built-in MLP or a user's module, and how it is shown the gaps."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..kernels.randomness import generator
from ..model.decoders import check_widths
from .features import Flags, Inputs
from .outcomes import Outcome
from .recipe import Recipe


class Network(nn.Module):
    def __init__(self, body: nn.Module, features: Inputs, flags: Flags, method: str, outputs: int) -> None:
        super().__init__()
        self.body, self.features, self.flags, self.method = body, features, flags, method
        learns = method in ("learnable", "channels")
        # The values that a baseline learns for the gaps.
        self.fill = nn.Parameter(features.centre.new_zeros(features.width * learns), learns)
        # What each flag adds to the outputs. A user's module has no input for flags, so it gets only this.
        self.shift = nn.Parameter(features.centre.new_zeros(len(flags), outputs), len(flags) > 0)

    def forward(self, x: Tensor, missing: Tensor) -> Tensor:
        """[..., rows, columns] to [..., rows, outputs]. Only a baseline's rows have gaps, and are 2-D.

        `missing` is bool [rows, columns], true where a cell was a gap before it was filled.
        """
        inputs = self.features(x)
        if self.method == "learnable":
            inputs = inputs + self.fill * self.features.gaps(x)
        elif self.method == "channels":
            inputs = torch.cat([inputs, self.fill.expand_as(inputs), ~self.features.gaps(x)], dim=1)
        flags = self.flags(missing) if self.flags else None
        if flags is not None and isinstance(self.body, Perceptron):
            inputs = torch.cat([inputs, flags.expand(*x.shape[:-1], -1)], dim=-1)
        outputs = self.body(inputs.flatten(0, -2)).unflatten(0, x.shape[:-1])
        return outputs if flags is None else outputs + flags @ self.shift


class Perceptron(nn.Module):
    """Takes its weights ready-made, since torch's layers would draw theirs from the global random state."""

    def __init__(self, matrices: list[Tensor], biases: list[Tensor]) -> None:
        super().__init__()
        self.matrices, self.biases = nn.ParameterList(matrices), nn.ParameterList(biases)

    def forward(self, h: Tensor) -> Tensor:
        *inner, last = zip(self.matrices, self.biases, strict=True)
        for layer in inner:
            h = functional.silu(functional.linear(h, *layer))
        return functional.linear(h, *last)


def input_width(features: Inputs, recipe: Recipe) -> int:
    return features.width * (3 if recipe.method == "channels" else 1)


def layer_shapes(features: Inputs, flags: Flags, outcome: Outcome, recipe: Recipe) -> list[tuple[int, int]]:
    """Of the perceptron's matrices: (outputs, inputs)."""
    widths = [input_width(features, recipe) + len(flags), *recipe.hidden, outcome.outputs]
    return list(zip(widths[1:], widths, strict=False))


def new_perceptron(
    features: Inputs, flags: Flags, outcome: Outcome, recipe: Recipe, start: Tensor
) -> Perceptron:
    """Random hidden layers, under a last one that gives every row the outputs `start`."""
    random, like = generator(recipe.seed, "predictor"), features.centre
    *inner, last = layer_shapes(features, flags, outcome, recipe)

    def uniform(half_width: float, *shape: int) -> Tensor:
        return torch.from_numpy(random.uniform(-half_width, half_width, shape)).to(like)

    matrices = [uniform(math.sqrt(3 / inputs), outputs, inputs) for outputs, inputs in inner]
    biases = [uniform(0.5, outputs) for outputs, _ in inner]
    return Perceptron([*matrices, like.new_zeros(last)], [*biases, start.to(like, copy=True)])


def adopt(module: nn.Module, features: Inputs, outcome: Outcome, recipe: Recipe) -> nn.Module:
    """A copy in evaluation mode: dropout or batch statistics would tie a row's result to its batch."""
    inputs, like = input_width(features, recipe), features.centre
    body = copy.deepcopy(module).to(like.device, torch.float32).eval()
    wanted = f"predictor must map [n, {inputs}] to [n, {outcome.outputs}] ({outcome.meaning})"
    check_widths(body, inputs, outcome.outputs, like, wanted)
    return body
