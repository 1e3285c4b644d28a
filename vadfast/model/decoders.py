"""New decoders: the built-in MLP, and a user's own module."""

import copy
import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..data.ranks import Ranks
from ..kernels.decoder import Decoder, Mlp
from .settings import Settings

SomeDecoder = TypeVar("SomeDecoder", bound=Decoder)


class Columns(NamedTuple):
    """The fields of a `Decoder` that the table sets."""

    floor: Tensor
    limits: Tensor
    classes: tuple[int, ...]


class Linear(NamedTuple):
    """A decoder of the means, then the logits, that is linear in z."""

    weights: Tensor  # [means + logits, latents]
    biases: Tensor
    log_std: Tensor  # [numeric columns]


def empty_mlp(settings: Settings, columns: Columns) -> Mlp:
    """An MLP whose weights are still to be set."""
    return Mlp(
        latent_dim=settings.latent_dim,
        noise=settings.noise,
        **columns._asdict(),
        weights=columns.floor.new_empty(0),
        hidden=settings.hidden,
        activation=settings.activation,
        skip=settings.uses.linear_start,
    )


def new_mlp(settings: Settings, columns: Columns, start: Linear, random: np.random.Generator) -> Mlp:
    mlp = empty_mlp(settings, columns)
    start_weights(mlp, start, random)
    return mlp


def start_weights(mlp: Mlp, start: Linear, random: np.random.Generator) -> None:
    """With a skip, the MLP starts as exactly the linear model; without, as random weights about its mean."""
    mlp.weights = mlp.floor.new_zeros(mlp.size())
    *inner, (last, last_bias) = mlp.layers(mlp.weights)

    def fill(target: Tensor, half_width: float) -> None:
        target.copy_(torch.from_numpy(random.uniform(-half_width, half_width, target.shape)))

    for matrix, bias in inner:
        fill(matrix, math.sqrt(6 / matrix.shape[1]))
        fill(bias, 0.5 if mlp.skip else 0.05)
    placed = len(start.biases)
    if mlp.skip:
        last[:placed, -mlp.latent_dim :] = start.weights
    else:
        fill(last[:placed], math.sqrt(1 / last.shape[1]))
    last_bias[:placed] = start.biases
    if mlp.noise != "fixed":
        (last_bias[placed:] if mlp.noise == "cell" else mlp.raw_stds(mlp.weights)).copy_(start.log_std)


@dataclass(kw_only=True, eq=False)
class ModuleDecoder(Decoder):
    """A private copy of a user's module, whose trainable parameters are views of `weights`."""

    module: nn.Module
    shapes: dict[str, torch.Size]

    def network(self, z: Tensor, weights: Tensor) -> Tensor:
        if weights is self.weights:
            return self.module(z)
        return torch.func.functional_call(self.module, self.views(weights), (z,))

    def tie(self) -> None:
        for name, view in self.views(self.weights).items():
            self.module.get_parameter(name).data = view

    def views(self, weights: Tensor) -> dict[str, Tensor]:
        sizes = [shape.numel() for shape in self.shapes.values()]
        pieces = weights[: sum(sizes)].split(sizes)
        return {
            name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }


def copy_decoder(decoder: SomeDecoder) -> SomeDecoder:
    """With weights of its own."""
    own = replace(decoder, weights=decoder.weights.clone())
    if isinstance(own, ModuleDecoder):
        own.module = copy.deepcopy(own.module)
        own.tie()
    return own


def own_module(decoder: Decoder) -> nn.Module | None:
    return decoder.module if isinstance(decoder, ModuleDecoder) else None


def take_leads(decoder: Decoder, ranks: Ranks) -> None:
    """Gives every rank the lead's weights, and whatever else a user's module holds."""
    own = decoder.module.state_dict().values() if isinstance(decoder, ModuleDecoder) else ()
    for value in (decoder.weights, *own) if ranks.count > 1 else ():
        value.copy_(ranks.of_lead(value.double()))


def input_size(module: nn.Module) -> int:
    for layer in module.modules():
        if isinstance(layer, nn.Linear) and layer.in_features:
            return layer.in_features
    raise ValueError("pass latent_dim, the size of the decoder's input")


def adopt_module(module: nn.Module, settings: Settings, columns: Columns, raw_std: Tensor) -> ModuleDecoder:
    """Evaluation mode throughout: dropout or batch statistics would tie a row's result to its batch."""
    module = copy.deepcopy(module).to(raw_std.device, torch.float32).eval()
    trained = {name: value for name, value in module.named_parameters() if value.requires_grad}
    module.requires_grad_(False)
    pieces = [value.detach().flatten() for value in trained.values()]
    decoder = ModuleDecoder(
        latent_dim=settings.latent_dim,
        noise=settings.noise,
        **columns._asdict(),
        weights=torch.cat([*pieces, raw_std if settings.noise == "column" else raw_std[:0]]),
        module=module,
        shapes={name: value.shape for name, value in trained.items()},
    )
    decoder.tie()
    wanted = f"decoder must map [n, {decoder.latent_dim}] (latent_dim) to [n, {decoder.outputs}]"
    parts = ["a mean for each numeric column"] + ["a logit for each category"] * bool(columns.classes)
    wanted += f" ({', then '.join(parts + ['the log stds'] * (settings.noise == 'cell'))})"
    check_widths(module, decoder.latent_dim, decoder.outputs, raw_std, wanted)
    return decoder


def check_widths(module: nn.Module, inputs: int, outputs: int, like: Tensor, wanted: str) -> None:
    """Tries a user's module on rows of `like`'s type and device. An error starts with `wanted`."""
    try:
        out: Any = module(like.new_zeros(3, inputs))
    except RuntimeError as error:
        raise ValueError(f"{wanted}, but it raised: {error}") from error
    if not isinstance(out, Tensor) or out.shape != (3, outputs):
        raise ValueError(f"{wanted}, but for n = 3 it gave {getattr(out, 'shape', type(out).__name__)}")


@dataclass(kw_only=True, eq=False)
class Whitened(Decoder):
    """`inner` seen through z = centre + root @ u, so that a fitted Gaussian over z becomes N(0, I) over u."""

    inner: Decoder
    centre: Tensor  # [latents]
    root: Tensor  # [latents, latents]

    def network(self, z: Tensor, weights: Tensor) -> Tensor:
        return self.inner.network(torch.addmm(self.centre, z, self.root.T), weights)


def whiten(decoder: Decoder, z: Tensor) -> Whitened:
    """Give a model with no prior the Gaussian that fits its training latents `z`."""
    centred = z.double() - z.double().mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(z))
    root = (axes * variances.clamp(min=0).sqrt() @ axes.T).float()  # symmetric, so it has no sign to choose
    shared = {field.name: getattr(decoder, field.name) for field in fields(Decoder)}
    return Whitened(**shared, inner=decoder, centre=z.mean(0), root=root)
