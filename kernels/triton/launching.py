"""Launches Triton kernels, at once or through a CUDA graph."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


def launch(kernel: Any, programs: int, warps: int, first: Tensor, *others: object, **options: int) -> None:
    if programs:
        # Triton launches on the current device, whatever the tensors'.
        with torch.cuda.device_of(first):
            kernel[(programs,)](first, *others, num_warps=warps, **options)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """From the host through pinned memory, so that the copy joins the card's queue and does not wait."""
    values = values.contiguous()
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def processors(device: torch.device) -> int:
    """The interpreter counts as one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def capture(launches: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Records the launches without running them. `torch.cuda.graph` would first wait for the device."""
    if device.type != "cuda":
        return launches
    # torch deals streams out of a pool for each priority, and members train on the default one's. On a stream
    # from that pool, the graph could take in the launches of a fit on another thread.
    with _CAPTURING, torch.cuda.stream(torch.cuda.Stream(device, priority=-1)):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launches()
        finally:
            graph.capture_end()
    return graph.replay
