"""What the bank and the encoders see of a row, by the kernel `row_features` and its tables."""

import math

import torch
from torch import Tensor

from ...kernels.decoder import Decoder
from ...kernels.triton.fill import encoding
from ...kernels.triton.fill.encoding import Feature
from ...kernels.triton.lists import RowList
from ...model.encoder import Encoder
from ...model.likelihoods import BEYOND
from .chunk import Chunk


def write_features(chunk: Chunk, x: Tensor, table: Tensor, chosen: RowList, features: Tensor) -> None:
    chunk.launch(encoding.row_features, x, table, *chosen, features, chunk.columns, table.shape[1])


def query_table(decoder: Decoder) -> Tensor:
    """As `Likelihood.queries`, where each cell has its own std."""
    numeric = range(decoder.columns)
    kinds = encoding.SQUARE, encoding.VALUE, encoding.IS_EXACT
    features = [Feature(kind.value, column, 0, 0) for kind in kinds for column in numeric]
    for limits, mass in zip(decoder.limits.tolist(), (-math.inf, math.inf), strict=True):
        censored = [column for column in numeric if math.isfinite(limits[column])]
        features += [Feature(encoding.EQUALS_LOW.value, column, mass, 0) for column in censored]
    return _table([*features, *_indicators(decoder), Feature(encoding.ONE.value, 0, 0, 0)], decoder)


def encoder_table(encoder: Encoder) -> Tensor:
    """As `Encoder.features`."""
    decoder = encoder.likelihood.decoder
    inputs = [
        Feature(encoding.CLAMPED.value, column, low - BEYOND, high + BEYOND)
        for column, (low, high) in enumerate(decoder.limits.T.tolist())
    ]
    masked = range(decoder.columns * encoder.settings.uses.encoder_mask)
    mask = [Feature(encoding.IS_GAP.value, column, 0, 0) for column in masked]
    return _table([*inputs, *_indicators(decoder), *mask], decoder)


def _indicators(decoder: Decoder) -> list[Feature]:
    return [
        Feature(encoding.EQUALS_LOW.value, column, label, 0)
        for column, classes in enumerate(decoder.classes, decoder.columns)
        for label in range(classes)
    ]


def _table(features: list[Feature], decoder: Decoder) -> Tensor:
    return torch.tensor(features, dtype=torch.float64, device=decoder.weights.device).T.contiguous()
