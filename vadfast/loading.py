"""`load`: a saved file in, a model or an estimator out."""

import os
from typing import TYPE_CHECKING, Any

from .imports import importing_for
from .interface import Model, unpacked
from .persistence import storage

if TYPE_CHECKING:
    import torch
    from torch import nn


def load(
    path: str | os.PathLike[str],
    *,
    device: "str | torch.device" = "auto",
    decoder: "nn.Module | None" = None,
    predictor: "nn.Module | None" = None,
) -> Model | Any:  # a type checker sees a Model, unless the result is annotated as an estimator
    """Open a saved `Model`, `VADClassifier` or `VADRegressor`, on the CPU unless `device` says otherwise.

    No code in the file is run. One that was fitted with a `decoder` or a `predictor` of your own needs an
    instance of it. The saved weights (of a decoder, the first member's) are put into that instance.

    Example:
        >>> import numpy as np, vadfast
        >>> X = np.random.default_rng(0).normal(size=(100, 3))
        >>> vadfast.fit(X, epochs=2, effort="fast").save("model.safetensors")
        >>> vadfast.load("model.safetensors").impute([[0.5, np.nan, 1.0]]).shape
        (1, 3)
    """
    arrays, info = storage.read(path)
    result: Any
    if "estimator" in info:
        with importing_for("a saved estimator"):
            from .predictors import restore
            from .runtime import plain_torch
        with plain_torch():
            result = restore(arrays, info, decoder, predictor, device)
    elif predictor is not None:
        raise ValueError(f"{path} holds a model that has no predictor; leave predictor= out")
    else:
        result = unpacked(arrays, info, decoder, "auto", device)
    if decoder is not None:
        decoder.load_state_dict(
            getattr(result, "generator_", result)._ensemble.members[0].decoder.module.state_dict()
        )
    return result


def load_generator(path: str | os.PathLike[str], *, device: "str | torch.device" = "auto") -> Model:
    """The model of the features in any saved file: a `Model`, or an estimator's generator."""
    arrays, info = storage.read(path)
    if "estimator" in info and "settings" not in info:
        raise ValueError(f"{path} holds a baseline predictor, which has no generator to fill gaps with")
    return unpacked(arrays, info, None, "auto", device)
