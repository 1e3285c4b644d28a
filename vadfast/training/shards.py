"""The rows outside the subsample, for training that must visit every row.

They lie in shards of bounded size: on the device if there is room, else in the host's memory, else on disk.
Where they lie changes no result.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..data.memory import check_disk, is_roomy
from ..data.tensors import CPU, large_zeros
from ..data.transform import Transform
from ..kernels.latents import Latents
from ..kernels.randomness import generator
from ..kernels.steps import Problem
from ..model.likelihoods import encode
from ..model.settings import Settings
from ..sources.training_data import TrainingData

_SHARD_BYTES = 1 << 28  # of cells and one member's posteriors
_LEAST_BATCHES = 64  # in a shard, since a GPU records its graph anew for each
_BLOCK = 1 << 20  # rows


@dataclass(frozen=True, eq=False)
class Shard:
    """Some rows, with one member's posteriors for them."""

    x: Tensor
    latents: Latents

    @contextlib.contextmanager
    def beside(self, problem: Problem) -> Iterator[Problem]:
        """`problem` on these rows, on its device. What the block does to the posteriors is kept."""
        device, own = problem.x.device, self.latents
        moved = Latents._over(own.table.to(device), own.steps.to(device))
        yield replace(problem, x=self.x.to(device), latents=moved)
        if moved.table is not own.table:
            own.table.copy_(moved.table)
            own.steps.copy_(moved.steps)


def posterior_bytes(settings: Settings) -> int:
    """Of one member for one row: a mean and std with Adam's moments, and a step count."""
    return 24 * settings.latent_dim + 4


class Shards:
    """Rows are dealt out to the shards in turn, which writes each from end to end. Each is then shuffled.

    Attributes:
        x: Each shard's rows, as the kernels take them.
    """

    def __init__(self, data: TrainingData, transform: Transform, settings: Settings) -> None:
        assert data.positions is not None
        device, columns = transform.centre.device, data.table.columns
        self._sample, self._seed, self._rows = data.positions, settings.seed, data.rows - len(data.positions)
        most = max(
            _SHARD_BYTES // (4 * columns + posterior_bytes(settings)), _LEAST_BATCHES * settings.batch_size
        )
        count = math.ceil(self._rows / most)
        sizes = self._rows // count + (np.arange(count) < self._rows % count)
        self._starts = np.append(0, sizes.cumsum())

        # The last term is the means and stds that `fit` hands back.
        each = 4 * columns + settings.member_count * (posterior_bytes(settings) + 8 * settings.latent_dim)
        self._home = device if is_roomy(self._rows * each, device) else CPU
        self._on_disk = not is_roomy(self._rows * each, self._home)
        if self._on_disk:
            check_disk(self._rows * each)
        whole = self.zeros((self._rows, columns))
        for rows, values in data.chunks():
            others, places = self._dealt(rows)
            whole[places] = encode(transform, values.to(device)).to(self._home)[others]
        self.x = whole.split(sizes.tolist())
        for index, shard in enumerate(self.x):
            _shuffle(shard, self._order(index))

    def zeros(self, shape: tuple[int, ...], dtype: type = np.float32) -> Tensor:
        return large_zeros(shape, self._home, dtype, self._on_disk)

    def in_order(self, sample: Tensor, shards: Iterator[Tensor], result: Tensor) -> None:
        """Puts a value for each row of the sample and of each shard into `result`, in the input's order."""
        dealt = self.zeros((self._rows, *result.shape[1:]))
        for index, (values, shard) in enumerate(
            zip(shards, dealt.split([len(x) for x in self.x]), strict=True)
        ):
            shard[self._order(index)] = values.to(self._home)
        for start in range(0, len(result), _BLOCK):
            rows = slice(start, min(start + _BLOCK, len(result)))
            others, places = self._dealt(rows)
            result[rows][others] = dealt[places]
            own = slice(*np.searchsorted(self._sample, [rows.start, rows.stop]))
            result[torch.from_numpy(self._sample[own])] = sample[own].to(self._home)

    def _dealt(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Which of the input's `rows` are outside the sample, and their places before the shuffle."""
        before, after = np.searchsorted(self._sample, [rows.start, rows.stop])
        others = np.delete(np.arange(rows.stop - rows.start), self._sample[before:after] - rows.start)
        count = len(self._starts) - 1
        turn, seat = np.divmod(np.arange(len(others)) + rows.start - before, count)
        # Each whole turn starts at another shard, or a periodic table would give a shard rows of one sort.
        first = (turn * 0x9E3779B1 >> 16) * (turn < self._rows // count)
        return torch.from_numpy(others), torch.from_numpy(self._starts[(seat + first) % count] + turn)

    def _order(self, index: int) -> Tensor:
        rows = int(self._starts[index + 1] - self._starts[index])
        return torch.from_numpy(generator(self._seed, "page", index).permutation(rows))


def _shuffle(shard: Tensor, order: Tensor) -> None:
    """A block at a time, so that Ctrl-C stays prompt."""
    old, ends = shard.clone(), [*range(0, len(shard), _BLOCK), len(shard)]
    for start, stop in itertools.pairwise(ends):
        torch.index_select(old, 0, order[start:stop].to(shard.device), out=shard[start:stop])
