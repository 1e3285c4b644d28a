"""The three ops in CUDA C++ (csrc/cuda). The module exists only where nvcc was found at build time."""

import importlib

import torch
from torch import Tensor

from .conditional import Conditional, Extra
from .native import NativeOps
from .ops import Ops


class CudaOps(NativeOps):
    name = "cuda"

    def __init__(self) -> None:
        self.module = importlib.import_module("._cuda", __package__)

    def runs_on(self, device: torch.device) -> bool:
        if device.type != "cuda" or not torch.cuda.is_available():
            return False
        return self.module.supports(torch.cuda.current_device() if device.index is None else device.index)

    def launch(self, op: str, device: torch.device, **arguments: object) -> None:
        with torch.cuda.device(device):  # puts the caller's current device back afterwards
            queue = torch.cuda.current_stream(device).cuda_stream
            getattr(self.module, op)(device=device.index, queue=queue, **arguments)

    def condition(self, precision: Tensor, x: Tensor, extra: Extra = None) -> Conditional:
        """There is no CUDA source for this. It borrows Triton's kernel, and runs through torch without it."""
        lender = _triton()
        if lender is None or not lender.runs_on(x.device):
            return super().condition(precision, x, extra)
        return lender.condition(precision, x, extra)

    def parts(self, batch: int) -> int:
        # A part is a block: enough to fill a card, and several waves once the partial sums are cheap
        # beside the batch. The card has no say, so the order of the sum is the same on all of them.
        return max(min(batch, 1024), min(batch // 256, 8192))


def _triton() -> Ops | None:
    try:
        from .triton_ops import TritonOps
    except ImportError:
        return None
    return TritonOps()
