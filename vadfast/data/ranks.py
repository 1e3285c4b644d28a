"""The processes that train one model, each on its own partition of the rows, and what passes between them."""

import atexit
import bisect
import contextlib
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from ..kernels.threads import in_parallel

Value = TypeVar("Value")

_GOLDEN = (5**0.5 - 1) / 2  # steps of this size spread evenly round a circle


class Ranks:
    """The usual case, of one process. All ranks must make the same calls in the same order.

    Attributes:
        share: This rank's part of all the rows.
        lead: The rank with the most rows, which decides what the others need not help with.
    """

    index, count, lead, share = 0, 1, 0, 1.0
    _ends: Sequence[float] = ()  # of each rank's share but the last, counted from the first

    def sum(self, values: Tensor) -> Tensor:
        return values

    def gather(self, value: Value) -> list[Value]:
        """Every rank's, in order. Tensors in it must be on the CPU."""
        return [value]

    def total(self, count: int) -> int:
        return sum(self.gather(count))

    def of_lead(self, values: Tensor) -> Tensor:
        """For values that should be equal already, but that different processors may round differently."""
        return self.of_rank(self.lead, values)

    def of_rank(self, index: int, values: Tensor) -> Tensor:
        return self.sum(values if self.index == index else torch.zeros_like(values))

    def in_turn(self, turn: int) -> int:
        """The rank whose turn it is, where each has turns in proportion to its rows."""
        return bisect.bisect(self._ends, (0.5 + turn * _GOLDEN) % 1)

    def part(self, count: int) -> int:
        """This rank's part of a sample of `count` rows from them all."""
        return math.ceil(count * self.share)

    def run(self, jobs: Iterable[Callable[[], Value]]) -> list[Value]:
        """On threads, unless there are other ranks, with which the jobs must exchange sums in one order."""
        return in_parallel(operator.call, jobs) if self.count == 1 else [job() for job in jobs]


ALONE = Ranks()


class TorchRanks(Ranks):
    """The default group of `torch.distributed`. Unless the caller has started it, torchrun's settings do."""

    def __init__(self) -> None:
        if not dist.is_initialized():
            if "RANK" not in os.environ:
                raise RuntimeError(
                    "distributed=True needs a process group: start the program with torchrun, "
                    "or call torch.distributed.init_process_group first"
                )
            gpus = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        self.index, self.count = dist.get_rank(), dist.get_world_size()
        self._gpu: torch.device | None = None

    def join(self, rows: int, device: torch.device) -> None:
        """Before all else, with the partition's rows and the device that trains on them."""
        self._gpu = device if device.type == "cuda" else None
        sizes = self.gather(rows)
        self.lead, self.share = sizes.index(max(sizes)), rows / sum(sizes)
        self._ends = [end / sum(sizes) for end in itertools.accumulate(sizes[:-1])]

    def sum(self, values: Tensor) -> Tensor:
        with self._communicating():
            # A caller's group may have only NCCL, which cannot send from the CPU.
            stays = values.is_cuda or "cpu:" in dist.get_backend_config()
            sent = values.to(values.device if stays else "cuda", copy=True).contiguous()
            dist.all_reduce(sent)
        return sent.to(values.device)

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.count
        with self._communicating():
            dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            with torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext():
                yield
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.index} has lost touch with another rank, whose own output may say why. "
                f"Start them all again; with checkpoint= they resume. torch.distributed said: {error}"
            ) from error
