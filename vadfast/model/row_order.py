"""Where the model keeps each row of the table, and the order in which an epoch visits them.

Gathering single rows from all over a large table costs a page walk for each, a quarter of an epoch's time.
So such a table is shuffled once as it is stored, and epochs then shuffle short runs of rows.
"""

import numpy as np
import torch
from torch import Tensor

_LEAST_ROWS = 50_000
_LONGEST_RUN, _RUNS_IN_A_BATCH = 32, 16


class Placement:
    """Maps the table's rows to the model's places, and back."""

    def __init__(self, rows: int, random: np.random.Generator, device: torch.device) -> None:
        self._places = self._rows = None
        if rows >= _LEAST_ROWS:
            places = random.permutation(rows)
            self._rows = np.empty_like(places)
            self._rows[places] = np.arange(rows)
            self._places = torch.from_numpy(places).to(device)

    def places(self, rows: slice = slice(None)) -> Tensor | slice:
        return rows if self._places is None else self._places[rows]

    def rows(self, places: np.ndarray) -> np.ndarray:
        return places if self._rows is None else self._rows[places]


def epoch_order(rows: int, batch_size: int, random: np.random.Generator) -> np.ndarray:
    """Every place once."""
    run = min(batch_size // _RUNS_IN_A_BATCH, _LONGEST_RUN)
    if rows < _LEAST_ROWS or run < 2:
        return random.permutation(rows)
    whole, order = rows // run * run, np.arange(rows)
    order[:whole] = order[:whole].reshape(-1, run)[random.permutation(rows // run)].ravel()
    return order
