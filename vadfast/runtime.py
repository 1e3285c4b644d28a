"""What surrounds every public call: the device, torch's modes, and the progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import torch
from tqdm import tqdm

from .kernels.gpu.precision import full_precision
from .kernels.threads import fork_safe

_CPU = torch.device("cpu")
_QUIET_SECONDS = 2

Progress = Callable[[float], None]  # takes the share of the work that is done


def choose_device(
    device: str | torch.device, backend: str = "auto", data: torch.device = _CPU
) -> torch.device:
    """By default the model goes where the data is, unless the backend runs only elsewhere."""
    if device == "auto" and data.type == "cuda" and backend != "cpu":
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


@contextlib.contextmanager
def progress_bar(label: str, wanted: bool | None) -> Iterator[Progress]:
    """Yields a function of the share done. With None, only long work in a terminal or notebook shows."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if wanted is None else wanted):
        yield lambda share: None
        return
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(desc=label, total=1000, bar_format=layout, delay=0 if wanted else _QUIET_SECONDS) as bar:
        yield lambda share: bar.update(int(1000 * share) - bar.n)
