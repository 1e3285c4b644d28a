"""The rows that training holds on the device, as the kernels take them."""

import numpy as np
from torch import Tensor

from ..data.memory import large_zeros
from ..data.ranks import Ranks
from ..data.transform import Transform
from ..kernels.randomness import generator
from ..kernels.threads import in_parallel
from ..model.likelihoods import encode
from ..sources.training_data import TrainingData
from .row_order import Placement


class TrainingSet:
    """
    Attributes:
        x: The table, or its working sample, with each row at its place.
        rows: Of all ranks' whole inputs.
    """

    def __init__(self, data: TrainingData, transform: Transform, seed: int, ranks: Ranks) -> None:
        self.data, self.transform, self.ranks, self.rows = data, transform, ranks, ranks.total(data.rows)
        table, device = data.table, transform.centre.device
        self.x = large_zeros((table.rows, table.columns), device)
        self.placement = Placement(table.rows, generator(seed, "placement"), device)

        def store(rows: slice) -> None:
            self.x[self.placement.places(rows)] = encode(transform, table.read(rows).to(device))

        in_parallel(store, table.slices(worker=device))

    def read(self, places: np.ndarray) -> Tensor:
        """float64 rows in the user's units."""
        return self.data.table.read(self.placement.rows(places)).to(self.x.device)
