"""The first stage on a card, which `encode` in model/likelihoods.py defines."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...data.transform import LARGEST, Transform
from ...kernels.triton.fill import encoding as kernels
from ...kernels.triton.fill.tables import table_of
from ...kernels.triton.lists import RowList
from ...regressions.stage import Regressions
from .chunk import Chunk


class Encoded(NamedTuple):
    x: Tensor  # float32 [rows, columns] in the model's units
    tallies: Tensor  # as `encode_rows` gives them
    chosen: RowList  # the rows that need the latent model


class Encoding:
    """`needs_latent` [columns] marks those whose gaps take anything from the latent model.

    A row with over `most_gaps` is left to torch.
    """

    def __init__(
        self, transform: Transform, regressions: Regressions, needs_latent: Tensor, most_gaps: int
    ) -> None:
        def padded(numbers: Tensor, for_classes: float) -> Tensor:
            return functional.pad(numbers, (0, len(regressions.schema.classes)), value=for_classes)

        table = kernels.Encoding(
            centre=padded(transform.centre, 0),
            scale=padded(transform.scale.where(transform.scale > 0, math.nan), 1),
            curved=padded(transform.curved, 0),
            gain=padded(transform.gain, 1),
            offset=padded(transform.offset, 0),
            low_mass=padded(transform.censored[0], -math.inf),
            high_mass=padded(transform.censored[1], math.inf),
            clip=padded(transform.clip.clamp(max=LARGEST), math.inf),
            needs_latent=needs_latent,
        )
        self._table, self._is_needed = table_of(table), bool(needs_latent.any())
        self._sizes = transform.columns, most_gaps

    def __call__(self, chunk: Chunk) -> Encoded | None:
        """None if no column needs the latent model. In any case, it marks the rows that are left."""
        x = chunk.values.new_empty(chunk.values.shape, dtype=torch.float32)
        tallies, chosen = x.new_empty(chunk.rows, 2), chunk.new_lists(1)
        sizes = chunk.rows, chunk.columns, *self._sizes
        chunk.launch(
            kernels.encode_rows, chunk.values, self._table, x, tallies, chunk.is_left, *chosen, *sizes
        )
        return Encoded(x, tallies, chosen) if self._is_needed else None
