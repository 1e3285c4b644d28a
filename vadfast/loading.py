"""`load`: a saved file in, a model out."""

import os

import torch
from torch import nn

from .interface import Model
from .kernels.backends import select
from .model import saving, storage
from .model.decoders import ModuleDecoder
from .runtime import choose_device, plain_torch


def load(
    path: str | os.PathLike[str], *, device: str | torch.device = "auto", decoder: nn.Module | None = None
) -> Model:
    """Open a saved model, on the CPU unless `device` says otherwise. No code in the file is run.

    A model fitted with a `decoder` of your own needs an instance of it. The first member's weights are
    put into that instance.
    """
    with plain_torch():
        where = choose_device(device, "auto", torch.device("cpu"))
        ensemble = saving.unpack(*storage.read(path), decoder, select("auto", where), where)
        if decoder is not None and isinstance(first := ensemble.members[0].decoder, ModuleDecoder):
            decoder.load_state_dict(first.module.state_dict())
        return Model(ensemble)
