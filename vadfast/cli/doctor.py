"""`vadfast doctor`: tries each backend on this machine."""

import platform
from collections.abc import Iterator

import torch

from ..kernels.backends import NAMES, select
from ..kernels.selfcheck.ops import check_against_reference
from ..runtime import plain_torch


def diagnosis() -> Iterator[str]:
    """A line about the machine, then one for each backend."""
    gpus = torch.cuda.device_count()
    yield (
        f"Python {platform.python_version()}, torch {torch.__version__}, {platform.machine()}, "
        f"{torch.get_num_threads()} thread(s), {gpus} CUDA GPU(s)"
    )
    for name in NAMES:
        yield f"{name:<10} {_verdict(name)}"


def _verdict(name: str) -> str:
    needs_gpu = name in ("triton", "cuda")
    device = torch.device("cuda:0" if needs_gpu else "cpu")
    if needs_gpu and not torch.cuda.is_available():
        why = "torch sees none" if torch.version.cuda else "this torch was built without CUDA"
        return f"does not work: it needs a CUDA GPU, and {why}"
    try:
        with plain_torch():
            ops = select(name, device)
            check_against_reference(ops, device)
    except Exception as error:  # whatever a compiler or a driver raises is the answer
        return f"does not work: {error}"
    hardware = (
        torch.cuda.get_device_name(device) if needs_gpu else getattr(ops, "instruction_set", "pure torch")
    )
    return f"works on {device} ({hardware})"
