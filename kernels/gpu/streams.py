"""Runs independent jobs on CUDA streams of their own, so that a card can work on several at once."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

Job = TypeVar("Job")
Turn = TypeVar("Turn")


def on_own_streams(
    work: Callable[[Job, Turn], object], jobs: Sequence[Job], turns: Iterable[Turn], device: torch.device
) -> None:
    """Calls `work` for every job in each turn. No job may write what another reads or writes.

    A card queues only so many launches, so one job's work must not all come before the next one's. The
    streams start after what the caller's has queued, and the caller's goes on after them. The host does not
    wait.
    """
    caller = torch.cuda.current_stream(device)
    streams = [_stream(device, place) for place in range(len(jobs))]
    for stream in streams:
        stream.wait_stream(caller)
    try:
        for turn in turns:
            for job, stream in zip(jobs, streams, strict=True):
                with torch.cuda.stream(stream):
                    work(job, turn)
    finally:  # after an error too, or torch could hand out memory that a stream still writes to
        for stream in streams:
            caller.wait_stream(stream)


@functools.cache
def _stream(device: torch.device, place: int) -> torch.cuda.Stream:
    """Kept, because torch reuses freed memory only on the stream that it was allocated on."""
    return torch.cuda.Stream(device)
