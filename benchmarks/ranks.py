"""The error of ranks that share the rows, beside that of one process. Run it under torchrun."""

import os
import time

import numpy as np

import vadfast

from .shapes import SHAPES, make_table
from .tables import hide, score

_ROWS, _NEW_ROWS = 20_000, 5_000


def main() -> None:
    """Shards are uneven, and unlike each other: the rows are sorted, and rank r has r + 1 parts of them."""
    truth = make_table(SHAPES["narrow"], "cpu", _ROWS + _NEW_ROWS, missing=0).double().numpy()
    partial, rank, ranks = hide(truth), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    table, parts = partial[truth[:_ROWS, 0].argsort()], np.arange(1, ranks + 1).cumsum()
    partition = np.split(table, _ROWS * parts[:-1] // parts[-1])[rank]
    for name, X in {f"{ranks} ranks": partition, "one process": table}.items():
        start = time.perf_counter()
        model = vadfast.fit(X, distributed=X is partition, progress=False)
        seconds = time.perf_counter() - start
        if rank:
            return
        error = score(model.impute(partial[_ROWS:]), truth[_ROWS:], partial[_ROWS:])
        print(f"{name}: error {error:.4f} on new rows, fitted in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
