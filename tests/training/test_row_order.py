import numpy as np
import pytest
import torch

import vadfast
from vadfast.training.training_set import epoch_order


@pytest.mark.parametrize(
    ("rows", "batch_size"), [(1, 16), (999, 128), (50_001, 1), (50_001, 100), (70_007, 4096)]
)
def test_an_epoch_visits_each_row_once(rows, batch_size):
    random = np.random.default_rng(0)
    first, second = (epoch_order(rows, batch_size, random, torch.device("cpu")).numpy() for _ in range(2))
    assert np.sort(first).tolist() == list(range(rows))
    assert rows == 1 or (first != second).mean() > 0.9


def test_a_large_sorted_table_keeps_its_rows_apart():
    random = np.random.default_rng(0)
    z = np.sort(random.standard_normal(50_003))
    X = z[:, None] + 0.1 * random.standard_normal((len(z), 4))
    model = vadfast.fit(X, latent_dim=1, hidden=(8,), members=1, epochs=2, effort="fast")
    assert abs(np.corrcoef(model.posteriors.mean[0, :, 0], z)[0, 1]) > 0.99
    assert (model.history["held_out_rmse"] < 0.25).all()
