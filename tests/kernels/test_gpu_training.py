"""The members' streams and the default batch size, neither of which needs a GPU to be checked."""

import contextlib
from unittest import mock

import pytest
import torch

from vadfast.kernels.gpu import streams
from vadfast.kernels.gpu.batches import FULL_LAUNCH, LEAST_STEPS, gpu_batch_size

CARD = torch.device("cuda", 0)
FORK, JOIN = ["0 waits for caller", "1 waits for caller"], ["caller waits for 0", "caller waits for 1"]


class Cuda:
    """In place of `torch.cuda`. It lists what is queued on each stream."""

    def __init__(self):
        self.queued, self.made, self.current = [], 0, self._named("caller")

    def _named(self, name):
        return mock.Mock(
            label=name, wait_stream=lambda on: self.queued.append(f"{name} waits for {on.label}")
        )

    def Stream(self, device):
        self.made += 1
        return self._named(self.made - 1)

    def current_stream(self, device):
        return self.current

    def stream(self, stream):
        return mock.patch.object(self, "current", stream)

    def work(self, job, turn):
        self.queued.append(f"{job}{turn} on {self.current.label}")
        if turn is None:
            raise KeyboardInterrupt


@pytest.fixture
def cuda(monkeypatch):
    streams._stream.cache_clear()
    monkeypatch.setattr(streams, "torch", mock.Mock(cuda=Cuda()))
    yield streams.torch.cuda
    streams._stream.cache_clear()


def test_jobs_take_turns_and_keep_their_streams_from_call_to_call(cuda):
    for _ in range(2):
        streams.on_own_streams(cuda.work, "ab", [1, 2], CARD)
    assert cuda.queued == 2 * [*FORK, "a1 on 0", "b1 on 1", "a2 on 0", "b2 on 1", *JOIN]


def test_the_caller_waits_for_the_streams_after_an_interrupt(cuda):
    with contextlib.suppress(KeyboardInterrupt):
        streams.on_own_streams(cuda.work, "ab", [None], CARD)
    assert cuda.queued == [*FORK, "aNone on 0", *JOIN]


@pytest.mark.parametrize(
    ("usual", "rows", "epochs", "samples", "size"),
    [
        (128, 49_999, 10_000, 2, 128),  # a small table, however long it trains
        (1024, 1_000_000, 1, 2, 1024),  # too few steps as it is
        (256, 60_000, 58, 2, 512),
        (1024, 262_144, 56, 2, 2432),
        (1024, 10_000_000, 40, 2, 8192),
        (1024, 10_000_000, 40, 1, 16_384),
        (1024, 10_000_000, 40, 64, 1024),  # the samples fill the card
    ],
)
def test_a_batch_grows_only_while_enough_steps_are_left(usual, rows, epochs, samples, size):
    assert gpu_batch_size(usual, rows, epochs, samples) == size
    assert size == usual or rows * epochs / size >= LEAST_STEPS


def test_a_full_launch_is_that_of_the_tile_kernels():
    steps = pytest.importorskip("vadfast.kernels.triton.steps")
    assert steps.MOST_PROGRAMS * steps.LANES.value == FULL_LAUNCH
