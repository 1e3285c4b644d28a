"""What completing rows needs of a fitted model. The engine offers it, and so does the ensemble in torch."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ..data.arrays import Array
from ..data.host_transform import HostTransform
from ..data.schema import Schema
from ..kernels.philox import Stream
from ..rules.solver import Problem, Solver


class Draws(NamedTuple):
    """Which draws are wanted of rows that begin at position `first_row`."""

    numbers: range
    seed: int
    first_row: int
    retry: int = 0  # each has new noise, and the same coefficients


class Imputer(Protocol):
    """Rows are float64 in the user's units, with the context's columns."""

    schema: Schema
    transform: HostTransform
    solver: Solver
    has_lookups: bool

    @property
    def is_whole(self) -> bool:
        """Whether `complete_means` and `complete_draws` keep the rules too."""

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Around any of the calls below."""

    def chunk_rows(self, copies: int, on_host: bool) -> int:
        """For so many copies of each. `on_host` is for rows that go through a `Chunk`."""

    def placed(self, values: Array) -> Array:
        """Where the next two methods take them."""

    def complete_means(self, values: Array, asked: np.ndarray, broken: np.ndarray) -> Array:
        """Rows that stand alone, with at least the columns filled that are `asked`, bool [columns].

        It counts in `broken` [2, constraints] the rows whose observed cells, and whose fills, break each.
        The first count may leave out the found rules, which give way to observed cells with no warning.
        """

    def complete_draws(self, values: Array, draws: Draws, broken: np.ndarray) -> Iterator[tuple[int, Array]]:
        """Likewise each draw's number and rows."""

    def fill(self, values: np.ndarray, hashes: Array | None) -> np.ndarray:
        """As `Ensemble.fill`."""

    def draw_within(
        self,
        problem: Problem,
        rates: tuple[float, ...],
        given: np.ndarray,
        draws: Draws,
        whole: np.ndarray | None,
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """As `Ensemble.draws` under a `Truncation`, and with the problem's cells that this had to move."""

    def looked_up(self, values: np.ndarray) -> np.ndarray:
        """With the gaps filled that the group-bys determine."""

    def allowed(self, values: np.ndarray) -> np.ndarray:
        """With each cell at a value that its column can have."""

    def expectation(self, values: np.ndarray, column: int) -> np.ndarray:
        """[rows, 1 or classes] of one column, given the others."""

    def truncated_means(
        self, values: np.ndarray, column: int, ends: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """As `Regressions.truncated_means`."""

    def noise(self, stream: Stream, rows: int, size: int, is_uniform: bool) -> np.ndarray:
        """float32 [rows, size] as `normal` or `uniform` in kernels/randomness.py."""
