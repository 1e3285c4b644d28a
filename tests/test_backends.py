"""A short whole run on each backend, against the reference on the CPU."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import vadfast
from tests.tables import correlated, hide


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_whole_run_matches_the_reference(backend, device, preset, request):
    if preset == "paper":  # it differs only in training
        request.getfixturevalue("only_training_interpreted")
    truth = correlated(rows=30, columns=4, noise=0.5)
    truth[:, 0] = truth[:, 0].clip(min=0)  # a point mass
    table = torch.tensor(hide(truth))
    options = {"preset": preset, "epochs": 3, "batch_size": 16, "latent_dim": 2, "hidden": (8,), "members": 1}
    expected = vadfast.fit(table, backend="reference", **options)
    model = vadfast.fit(table.to(device), backend=backend, **options)
    assert model.backend == backend

    def check(ours, theirs, tolerance):
        assert ours.device == device
        assert_allclose(ours.cpu(), theirs, atol=tolerance, equal_nan=False)

    assert_allclose(model.history["loss"], expected.history["loss"], rtol=1e-4, equal_nan=False)
    check(model.sample(4), expected.sample(4), 1e-3)
    # The paper's inference takes hundreds of steps, too many to interpret.
    if preset == "default" or backend != "triton" or device.type == "cuda":
        check(model.posteriors.mean, expected.posteriors.mean, 1e-3)
    if preset == "default":
        check(model.impute(table[:6].to(device)), expected.impute(table[:6]), 1e-2)
        assert np.isfinite(model.impute(table[:2].numpy())).all()
        assert np.isfinite(model.draw(table[:6].numpy(), n=1)).all()
