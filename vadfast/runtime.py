"""What surrounds a public call that runs in torch: the device, and torch's modes."""

import contextlib
from collections.abc import Iterator

import torch

from .kernels.gpu.precision import full_precision
from .kernels.threads import fork_safe

_CPU = torch.device("cpu")


def choose_device(
    device: str | torch.device, backend: str = "auto", data: str | torch.device = _CPU
) -> torch.device:
    """By default the model goes where the data is, unless the backend runs only elsewhere."""
    if device == "auto" and torch.device(data).type == "cuda" and backend != "cpu":
        device = data
    elif device == "auto":
        device = "cuda" if backend in ("triton", "cuda") and torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}") from error
    if chosen.type == "cpu":
        return _CPU
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {str(chosen)!r} is not available; torch sees {torch.cuda.device_count()} CUDA GPUs"
        )
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Undo whatever modes the caller has torch in."""
    with (
        fork_safe(),
        full_precision(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
