"""The one place that picks a backend."""

import functools
import importlib
import warnings

import torch

from .decoder import Decoder, Mlp
from .ops import Ops
from .steps import Steps

# Each module is imported on first use.
_CLASSES = {
    "reference": ("reference", "ReferenceOps"),
    "cpu": ("native.cpu", "CpuOps"),
    "triton": ("triton.ops", "TritonOps"),
    "cuda": ("native.cuda", "CudaOps"),
}
NAMES = tuple(_CLASSES)
# Triton comes first because it also has the bank kernel.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}


class UnavailableError(RuntimeError):
    """A backend is not installed, or does not run on the device."""


def check_backend(name: str) -> None:
    if name not in ("auto", *NAMES):
        raise ValueError(f"backend must be one of {('auto', *NAMES)}, not {name!r}")


def select(name: str, device: torch.device) -> Ops:
    """The ops of backend `name` for tensors on `device`. Only "auto" falls back, and it warns."""
    check_backend(name)
    if name != "auto":
        return _load(name, device)
    reasons = []
    for candidate in _PREFERRED.get(device.type, ()):
        try:
            return _load(candidate, device)
        except UnavailableError as error:
            reasons.append(str(error))
    why = "; ".join(reasons) or f"there are no kernels for {device.type}"
    warnings.warn(f"vadfast is using its slow pure-torch backend: {why}", RuntimeWarning, stacklevel=3)
    return _load("reference", device)


def select_steps(ops: Ops, decoder: Decoder) -> Steps:
    """The tile kernels where they cover this backend and decoder, otherwise the general path."""
    if ops.name == "cpu" and isinstance(decoder, Mlp):
        from .native.cpu import CpuOps, CpuSteps

        assert isinstance(ops, CpuOps)
        return CpuSteps(ops)
    if ops.name == "triton" and isinstance(decoder, Mlp):
        from .triton.steps import TritonSteps, fits

        if fits(decoder):
            _check_tiles(ops, decoder.weights.device)
            return TritonSteps(ops)
    return Steps(ops)


@functools.cache
def _check_tiles(ops: Ops, device: torch.device) -> None:
    """On first use, so that those who call only the public ops never wait for the tile kernels to compile."""
    from . import selfcheck
    from .triton import ops as triton_ops
    from .triton import steps as triton_steps

    if not triton_ops.INTERPRETED:  # where it would take many seconds, and there is no hardware to doubt
        selfcheck.check_steps(triton_steps.TritonSteps(ops, most_programs=2), device)


@functools.cache
def _load(name: str, device: torch.device) -> Ops:
    module, class_name = _CLASSES[name]
    try:
        ops: Ops = getattr(importlib.import_module(f".{module}", __package__), class_name)()
    except ImportError as error:
        raise UnavailableError(f"the {name} backend is not installed ({error})") from error
    if not ops.runs_on(device):
        raise UnavailableError(f"the {name} backend does not run on device {str(device)!r}")
    if name in _PREFERRED["cuda"]:
        from .selfcheck import check_against_reference

        check_against_reference(ops, device)
    return ops
