"""A predictor to named arrays and back. Its generator lies beside it, just as in a model's own file."""

from dataclasses import asdict
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from ..data.schema import Schema
from ..model.decoders import own_module
from ..persistence import ensemble as saving
from ..persistence import storage
from ..persistence.arrays import ModuleError, reading
from ..persistence.storage import Arrays
from ..persistence.tensors import Reader, check_module, to_arrays, transform_arrays
from ..runtime import choose_device, plain_torch
from .features import Flags, Inputs
from .network import Network, Perceptron, adopt, layer_shapes
from .outcomes import Classes, Numbers
from .predictor import Predictor
from .recipe import BASELINES, Recipe


@plain_torch()
def pack(predictor: Predictor) -> tuple[Arrays, dict[str, Any]]:
    network, features = predictor.network, predictor.network.features
    if predictor.generator is None:
        arrays = transform_arrays(features.transform)
        info = {"schema": predictor.schema.to_json()}
    else:
        arrays, info = saving.pack(predictor.generator)
    own = {"centre": features.centre, "gain": features.gain, **network.state_dict()}
    own |= {f"flags.{name}": array for name, array in vars(network.flags).items()}
    return arrays | to_arrays(own, "predictor."), info | {
        "predictor": {
            "recipe": asdict(predictor.recipe),
            "outcome": asdict(predictor.outcome),
            "flags": len(network.flags),
            "own_network": predictor.module is not None,
            "held_out_loss": predictor.held_out_loss,
        }
    }


@plain_torch()
def unpack(
    arrays: Arrays,
    info: dict[str, Any],
    decoder: nn.Module | None,
    module: nn.Module | None,
    backend: str,
    device: str | torch.device,
) -> Predictor:
    """`decoder` and `module` are instances of the user's own decoder and predictor, if the model has them."""
    device = choose_device(device, backend)
    take = Reader(arrays, device)
    with reading():
        about, schema = info["predictor"], Schema.from_json(info["schema"])
        recipe, columns = Recipe(**about["recipe"]), len(schema.numeric)
        saved = about["outcome"]
        outcome = (
            Classes(**saved) if "outputs" in saved else Numbers(float(saved["centre"]), float(saved["scale"]))
        )
        losses = [float(loss) for loss in about["held_out_loss"]]
        check_module("predictor", module, about["own_network"])
        if recipe.method in BASELINES and decoder is not None:
            raise ModuleError("this model is a baseline, which has no decoder; leave decoder= out")
    generator = None
    if recipe.method not in BASELINES:
        generator = saving.unpack(arrays, info, decoder, backend, device)
    with reading():
        scaling = (take(f"predictor.{name}", np.float32, columns) for name in ("centre", "gain"))
        features = Inputs(take.transform(columns), schema.classes, *scaling)
        flags = _flags(take, about["flags"], len(schema.modelled))
        if module is None:
            shapes = list(enumerate(layer_shapes(features, flags, outcome, recipe)))
            body: nn.Module = Perceptron(
                [take(f"predictor.body.matrices.{i}", np.float32, *shape) for i, shape in shapes],
                [take(f"predictor.body.biases.{i}", np.float32, shape[0]) for i, shape in shapes],
            )
        else:
            trained = take.module(module, "predictor.body.", "predictor")
            body = adopt(trained, features, outcome, recipe)
        network = Network(body, features, flags, recipe.method, outcome.outputs).requires_grad_(False)
        network.fill.copy_(take("predictor.fill", np.float32, len(network.fill)))
        network.shift.copy_(take("predictor.shift", np.float32, *network.shift.shape))
    return Predictor(recipe, schema, network, outcome, generator, losses)


def _flags(take: Reader, count: int, columns: int) -> Flags:
    chosen = take("predictor.flags.columns", np.int64, count)
    if not ((chosen >= 0) & (chosen < columns)).all():
        raise ValueError("predictor.flags.columns names a column that the model lacks")
    return Flags(chosen, *(take(f"predictor.flags.{name}", np.float32, count) for name in ("centre", "gain")))


class Pickled(NamedTuple):
    """Pickles name this class, so it keeps its name, and its fields keep their order."""

    arrays: Arrays
    info: dict[str, Any]
    decoder: nn.Module | None
    module: nn.Module | None
    backend: str
    device: str
    version: int | None = None

    @classmethod
    def of(cls, predictor: Predictor) -> Self:
        first = predictor.generator and predictor.generator.members[0]
        decoder, backend = (own_module(first.decoder), first.ops.name) if first else (None, "auto")
        return cls(
            *pack(predictor),
            decoder,
            predictor.module,
            backend,
            str(predictor.device),
            storage.FORMAT_VERSION,
        )

    def open(self) -> Predictor:
        arrays, info = storage.unpickled(self.arrays, self.info, self.version)
        return unpack(arrays, info, self.decoder, self.module, self.backend, self.device)
