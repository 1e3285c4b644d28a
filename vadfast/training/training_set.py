"""The rows that training holds on the device, and the order in which an epoch visits them.

Gathering single rows from all over a large table costs a page walk for each, a quarter of an epoch's time.
So such a table is shuffled once as it is stored, and epochs then shuffle short runs of rows.
"""

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.tensors import large_zeros, read_tensor
from ..data.transform import Transform
from ..kernels.randomness import generator
from ..kernels.threads import in_parallel
from ..model.likelihoods import encode
from ..sources.training_data import TrainingData

_LARGE_ROWS = 50_000
_LONGEST_RUN, _RUNS_IN_A_BATCH = 32, 16


class TrainingSet:
    """The training data in the model's units. Nothing changes it once it is made.

    Attributes:
        x: The table or its subsample, as the kernels take it.
        places: Where each row of that table is in `x`.
        rows: The number in all ranks' whole inputs.
    """

    def __init__(self, data: TrainingData, transform: Transform, seed: int, ranks: Ranks) -> None:
        self.data, self.transform, self.ranks, self.rows = data, transform, ranks, ranks.total(data.rows)
        table, device, places = data.table, transform.centre.device, np.arange(data.table.rows)
        if table.rows >= _LARGE_ROWS:
            generator(seed, "placement").shuffle(places)
        self.places, self._owners = torch.from_numpy(places).to(device), places.argsort()
        self.x = large_zeros((table.rows, table.columns), device)

        def store(rows: slice) -> None:
            self.x[self.places[rows]] = encode(transform, read_tensor(table, rows).to(device))

        in_parallel(store, table.slices(worker=device))

    def read(self, places: np.ndarray) -> Tensor:
        """float64 rows in the user's units."""
        return read_tensor(self.data.table, self._owners[places]).to(self.x.device)


def epoch_order(rows: int, batch_size: int, random: np.random.Generator, device: torch.device) -> Tensor:
    """Every place once, in the same order on any device. A GPU is sent only the order of the runs."""
    run = 1 if rows < _LARGE_ROWS else min(max(batch_size // _RUNS_IN_A_BATCH, 1), _LONGEST_RUN)
    starts = run * np.append(random.permutation(rows // run), rows // run)  # the last run is cut short
    if device.type == "cpu":  # by NumPy, since torch's threads would go on spinning beside the kernels'
        return torch.from_numpy((starts[:, None] + np.arange(run)).ravel()[:rows])
    sent = torch.from_numpy(starts).pin_memory().to(device, non_blocking=True)
    return (sent[:, None] + torch.arange(run, device=device)).flatten()[:rows]
