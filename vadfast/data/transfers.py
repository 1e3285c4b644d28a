"""Small copies to and from a GPU that join its queue, so that the host need not wait for them."""

from collections.abc import Callable

import numpy as np

from .arrays import Array, is_tensor, library_of, placed_as


def is_on_card(array: Array) -> bool:
    return is_tensor(array) and array.is_cuda


def sent_to(values: np.ndarray, other: Array) -> Array:
    """As `placed_as`. A card gets them through pinned memory."""
    if not is_on_card(other):
        return placed_as(values, other)
    return library_of(other).from_numpy(values).pin_memory().to(other.device, non_blocking=True)


def read_later(number: Array) -> Callable[[], float]:
    """For a tensor on a card. Reading it costs no wait once the host has waited for any later work."""
    cuda = library_of(number).cuda
    copy, copied = number.to("cpu", non_blocking=True), cuda.Event()
    copied.record(cuda.current_stream(number.device))

    def read() -> float:
        copied.synchronize()
        return copy.item()

    return read
