"""The three ops in CUDA C++ (csrc/cuda). The module exists only where nvcc was found at build time."""

import importlib

import torch
from torch import Tensor

from ..ops import Ops
from ..reference import ReferenceOps
from ..torch_ops.conditional import Conditional, Extra
from ..torch_ops.networks import NetworkData
from ..torch_ops.trees import Splits
from .base import NativeOps


class CudaOps(NativeOps):
    name = "cuda"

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

    def condition(self, precision: Tensor, x: Tensor, extra: Extra = None) -> Conditional:
        return _lender(x.device).condition(precision, x, extra)

    def train_networks(self, state: Tensor, data: NetworkData, rates: Tensor, steps_done: int) -> None:
        _lender(state.device).train_networks(state, data, rates, steps_done)

    def run_network(self, weights: Tensor, inputs: Tensor, mean: Tensor, std: Tensor, rows: Tensor) -> Tensor:
        return _lender(mean.device).run_network(weights, inputs, mean, std, rows)

    def run_trees(
        self, splits: Splits, leaves: Tensor, inputs: Tensor, first: Tensor, stop: Tensor
    ) -> Tensor:
        return _lender(inputs.device).run_trees(splits, leaves, inputs, first, stop)

    def parts(self, batch: int) -> int:
        # A part is a block: enough to fill a card, and several waves once the partial sums are cheap
        # beside the batch. The card has no say, so the order of the sum is the same on all of them.
        return max(min(batch, 1024), min(batch // 256, 8192))


def _lender(device: torch.device) -> Ops:
    """For the ops that have no CUDA source: Triton's kernels, or torch where those do not run."""
    try:
        from ..triton.ops import TritonOps
    except ImportError:
        return ReferenceOps()
    ops = TritonOps()
    return ops if ops.runs_on(device) else ReferenceOps()
