"""The random numbers of a chunk's rows on a card."""

from typing import NamedTuple

from torch import Tensor

from ...kernels.ops import Ops
from ...kernels.philox import Stream, derive_key
from ...kernels.randomness import normal, uniform


class Noise(NamedTuple):
    """An unfamiliar row's copy has its original's numbers. Both methods give [the chunk's rows, size]."""

    ops: Ops
    seed: int
    first_row: int
    rows: int  # without the copies
    origins: Tensor  # as in `Copies`

    def normal(self, purpose: str, draw: int, size: int) -> Tensor:
        numbers = normal(self.ops, self._stream(purpose, draw), self.rows, size, self.origins.device)
        return numbers.index_select(0, self.origins)

    def uniform(self, purpose: str, draw: int, size: int) -> Tensor:
        numbers = uniform(self.ops, self._stream(purpose, draw), self.rows, size, self.origins.device)
        return numbers.index_select(0, self.origins)

    def _stream(self, purpose: str, draw: int) -> Stream:
        return Stream(derive_key(self.seed, purpose, draw), self.first_row)
