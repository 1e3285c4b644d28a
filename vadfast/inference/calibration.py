"""Narrows the latent model's draws in files of formats 1 to 3, which have no regressions.

Training leaves every std above a floor, so a column that the others all but determine would get intervals
several times too wide. Small departures of a draw from the posterior mean are shrunk, and large ones stay.

A sharpness is float64 [2, numeric columns]: the factor, and the departure (in the model's units) that
gets half the shrinking.
"""

import torch
from torch import Tensor

from ..data.transform import Transform


def sharpen(drawn: Tensor, mean: Tensor, sharpness: Tensor, transform: Transform) -> Tensor:
    """`drawn` and `mean` are [rows, columns] in the user's units."""
    (factor, reach), numbers, mean = sharpness, drawn[:, : transform.columns], mean[:, : transform.columns]
    departure = numbers - mean
    narrowed = mean + departure * (1 - (1 - factor) / (1 + (departure * transform.slope(mean) / reach) ** 6))
    return torch.cat([narrowed.where(factor < 1, numbers), drawn[:, transform.columns :]], dim=1)
