"""The one place that picks a backend."""

import copy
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
# On an H100, each of Triton's kernels is as fast as its CUDA twin or faster, and it has more of them.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
_AUTOMATIC: set[Ops] = set()  # those that "auto" chose, and that may go without their tile kernels
_Fused = tuple[str, int, int, int] | None  # an op of the fused or wide kernels, and the sizes to check it at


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
            ops = _load(candidate, device)
            return _as_automatic(ops) if ops.name == "triton" else ops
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

        is_sound = functools.partial(_tiles_work, ops, decoder.weights.device)
        if fits(decoder) and is_sound():
            return TritonSteps(ops, is_sound=is_sound)
    return Steps(ops)


@functools.cache
def _as_automatic(ops: Ops) -> Ops:
    """A copy, since a call that names the backend may be using the original."""
    ops = copy.copy(ops)
    _AUTOMATIC.add(ops)
    return ops


def _tiles_work(ops: Ops, device: torch.device, fused: _Fused = None) -> bool:
    """If they do not, a backend that was named raises, and one that "auto" chose warns."""
    if ops not in _AUTOMATIC:
        _check_tiles(ops, device, fused)
    elif why := _fault_in_tiles(ops, device, fused):
        how = (
            "without its fused kernels, which is slower"
            if fused
            else "through torch, which is slower than its tile kernels"
        )
        warnings.warn(
            f"vadfast is running the decoder {how}: {why}. "
            "Please report this with the GPU and the driver's version",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True


@functools.cache
def _fault_in_tiles(ops: Ops, device: torch.device, fused: _Fused) -> str | None:
    """Remembered, or every call would check again."""
    try:
        _check_tiles(ops, device, fused)
    except torch.OutOfMemoryError:  # which says nothing of the kernels
        raise
    except Exception as error:  # a wrong result, or whatever the compiler or the driver raises
        first_line = str(error).partition("\n")[0]  # a compiler's message can quote the whole kernel
        return first_line.partition(". ")[0] or type(error).__name__  # without the advice that follows
    return None


@functools.cache
def _check_tiles(ops: Ops, device: torch.device, fused: _Fused) -> None:
    """On first use, so that nobody waits for kernels to compile that they do not call."""
    from .selfcheck import steps as selfcheck
    from .triton import ops as triton_ops
    from .triton import steps as triton_steps

    if triton_ops.INTERPRETED:  # where it would take many seconds, and there is no hardware to doubt
        return
    steps = triton_steps.TritonSteps(ops, most_programs=2)
    if fused:
        selfcheck.check_fused(steps, device, *fused)
    else:
        selfcheck.check_steps(steps, device)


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
        from .selfcheck.ops import check_against_reference

        check_against_reference(ops, device)
    return ops
