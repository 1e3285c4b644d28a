"""On a card, the checks of a chunk share the model's wait, and still raise and warn as on the host."""

import warnings

import pytest
import torch

import vadfast
from tests.conftest import GPU
from tests.tables import correlated, hide
from tests.test_gpu import a_gpu

JOBS = {
    "impute": lambda model, *table: model.impute(*table),
    "draw": lambda model, *table: model.draw(*table, n=2),
}
X = torch.tensor(hide(correlated(96, 4, noise=0.3)), dtype=torch.float32)


def fitted(x):
    return vadfast.fit(x, epochs=2, hidden=(8,), latent_dim=2, effort="fast", find_rules=False)


@pytest.mark.skipif(GPU, reason="the stand-in is not used")
def test_a_whole_call_waits_once():
    from tests.stand_in_gpu import counting

    with a_gpu() as gpu:
        model = fitted(x := X.to(gpu))
        for job in JOBS.values():
            with counting():  # the first call makes the model's tables
                job(model, x)
            for mask in (None, x == x):
                with counting() as counts:
                    job(model, x, mask)
                assert len(counts.waits) == 1, counts.waits


def test_bad_cells_and_drift_are_reported(monkeypatch):
    monkeypatch.setattr("vadfast.structure.torch_imputer.TorchImputer.chunk_rows", lambda *_, **__: 48)
    with a_gpu() as gpu:
        model = fitted(x := X.to(gpu))
        drifted, mask = x.clone(), x == x
        drifted[48:, 1] += 100
        infinite, flipped = drifted.clone(), mask.clone()
        infinite[60, 2], flipped[int(X[:, 3].isnan().nonzero()[-1]), 3] = -torch.inf, True
        for job in JOBS.values():
            with pytest.warns(vadfast.DriftWarning, match="range in 1,"):
                job(model, drifted)
            with warnings.catch_warnings(action="error"):
                with pytest.raises(ValueError, match="is -inf at row 60, column 2"):
                    job(model, infinite)
                with pytest.raises(ValueError, match=r"X is NaN at row \d+, column 3, where mask is true"):
                    job(model, x, flipped)
