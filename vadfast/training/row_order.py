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


def epoch_order(rows: int, batch_size: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """Every place once, in the same order on any device. A GPU is sent only the order of the runs."""
    run = 1 if rows < _LEAST_ROWS else min(max(batch_size // _RUNS_IN_A_BATCH, 1), _LONGEST_RUN)
    starts = run * np.append(random.permutation(rows // run), rows // run)  # the last run is cut short
    if device.type == "cpu":  # by NumPy, since torch's threads would go on spinning beside the kernels'
        return torch.from_numpy((starts[:, None] + np.arange(run)).ravel()[:rows])
    sent = torch.from_numpy(starts).pin_memory().to(device, non_blocking=True)
    return (sent[:, None] + torch.arange(run, device=device)).flatten()[:rows]
