"""The three ops in CUDA C++ (csrc/cuda). The module exists only where nvcc was found at build time."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ..ops import Ops
from ..reference import ReferenceOps
from .base import NativeOps


def _borrowed(op: str) -> Callable[..., Any]:
    """An op that has no CUDA source: Triton's kernel, or torch where that does not run."""

    def run(self: Ops, *arguments: Any, **named: Any) -> Any:
        tensor = next(each for each in (*arguments, *named.values()) if isinstance(each, torch.Tensor))
        return getattr(_lender(tensor.device), op)(*arguments, **named)

    return run


class CudaOps(NativeOps):
    name = "cuda"

    condition = _borrowed("condition")
    train_networks = _borrowed("train_networks")
    run_network = _borrowed("run_network")
    run_networks = _borrowed("run_networks")
    gather_inputs = _borrowed("gather_inputs")
    tree_inputs = _borrowed("tree_inputs")
    grow_trees = _borrowed("grow_trees")
    run_trees = _borrowed("run_trees")
    curve_means = _borrowed("curve_means")

    def __init__(self) -> None:
        self.module = importlib.import_module(".._cuda", __package__)

    def runs_on(self, device: torch.device) -> bool:
        if device.type != "cuda" or not torch.cuda.is_available():
            return False
        return self.module.supports(torch.cuda.current_device() if device.index is None else device.index)

    def launch(self, op: str, device: torch.device, **arguments: object) -> None:
        with torch.cuda.device(device):  # puts the caller's current device back afterwards
            queue = torch.cuda.current_stream(device).cuda_stream
            getattr(self.module, op)(device=device.index, queue=queue, **arguments)

    def parts(self, batch: int) -> int:
        # A part is a block: enough to fill a card, and several waves once the partial sums are cheap
        # beside the batch. The card has no say, so the order of the sum is the same on all of them.
        return max(min(batch, 1024), min(batch // 256, 8192))


def _lender(device: torch.device) -> Ops:
    try:
        from ..triton.ops import TritonOps
    except ImportError:
        return ReferenceOps()
    ops = TritonOps()
    return ops if ops.runs_on(device) else ReferenceOps()
