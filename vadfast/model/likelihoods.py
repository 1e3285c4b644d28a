"""A row as the model holds it: the numeric columns, then each categorical column's class number.

Its *expectation* is wider: the numeric columns' means in the user's units, then every class's probability.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.transform import Transform
from ..kernels.decoder import Decoded, Decoder


class Prediction(NamedTuple):
    """What the model believes of some rows' cells, in its own units."""

    mean: Tensor  # [rows, numeric columns]
    std: Tensor
    probabilities: Tensor  # [rows, logits]

    @classmethod
    def of(cls, decoded: Decoded) -> "Prediction":
        return cls(decoded.mean, decoded.log_std.exp().expand_as(decoded.mean), decoded.log_prob.exp())


def encode(transform: Transform, values: Tensor, clipped: bool = True) -> Tensor:
    """float64 rows in the user's units, to the float32 that the kernels take."""
    numbers, codes = values.tensor_split([transform.columns], dim=1)
    return _joined(transform.encode(numbers, clipped), codes)


def expected(transform: Transform, decoder: Decoder, prediction: Prediction) -> Tensor:
    """The rows' expectations, in float64. Fixed noise is a choice of loss, not a spread."""
    mean, std, probabilities = prediction
    return _joined(
        transform.inverse(mean) if decoder.noise == "fixed" else transform.mean(mean, std), probabilities
    )


def best_guess(decoder: Decoder, expectation: Tensor) -> Tensor:
    """Rows with each number at its mean and each category at its likeliest class. NaN carries through."""
    numbers, *columns = expectation.split([decoder.columns, *decoder.classes], dim=1)
    return _joined(numbers, *(p.argmax(1, keepdim=True) + 0 * p.sum(1, keepdim=True) for p in columns))


def with_noise(decoder: Decoder, decoded: Decoded, eps: Tensor) -> Tensor:
    """The numeric cells that standard normals `eps` draw, in the model's units."""
    # Fixed noise is a choice of loss, not a spread.
    return decoded.mean if decoder.noise == "fixed" else decoded.mean + decoded.log_std.exp() * eps


def with_drawn_classes(numbers: Tensor, decoder: Decoder, log_prob: Tensor, eps: Tensor) -> Tensor:
    """Completes rows with classes chosen by standard normals `eps` [rows, categorical columns]."""
    _, *columns = log_prob.exp().split([0, *decoder.classes], dim=1)
    chance = torch.special.ndtr(eps)
    codes = [
        (p.cumsum(1)[:, :-1] < chance[:, c, None]).sum(1, keepdim=True) + 0 * p.sum(1, keepdim=True)
        for c, p in enumerate(columns)
    ]
    return _joined(numbers, *codes)


def _joined(first: Tensor, *others: Tensor) -> Tensor:
    filled = [each.to(first.dtype) for each in others if each.shape[1]]
    return torch.cat([first, *filled], dim=1) if filled else first
