"""The progress bar of a public call."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2

Progress = Callable[[float], None]  # takes the share of the work that is done


@contextlib.contextmanager
def progress_bar(label: str, wanted: bool | None) -> Iterator[Progress]:
    """Yields a function of the share done. With None, only long work in a terminal or notebook shows."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if wanted is None else wanted):
        yield lambda share: None
        return
    from tqdm import tqdm  # a server does not wait for it

    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(desc=label, total=1000, bar_format=layout, delay=0 if wanted else _QUIET_SECONDS) as bar:
        yield lambda share: bar.update(int(1000 * share) - bar.n)
