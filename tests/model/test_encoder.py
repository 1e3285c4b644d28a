from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import vadfast
from tests.tables import TINY, correlated, hide, rmse
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream
from vadfast.kernels.steps import DecoderAdam, Problem
from vadfast.model.likelihoods import encode
from vadfast.training.steps.encoder import EncoderSteps, _ridge

TRUTH = correlated()
X = hide(TRUTH)


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_the_encoders_gradient_is_autograds(preset, backend, device):
    member = vadfast.fit(
        X[:32], preset=preset, inference="encoder", device=device.type, **TINY
    )._ensemble.members[0]
    encoder, decoder = member.encoder, member.decoder
    x, rows = encode(member.transform, torch.tensor(X[:32], device=device)), torch.arange(32, device=device)
    ops = vadfast.kernels.backends.select(backend, device)
    size, stream = decoder.latent_dim, Stream(7)
    eps = ops.reparameterize(Latents(x.new_zeros(32, size), 0.0), None, 1, stream)[0][0]

    tracked = encoder.weights.clone().requires_grad_()
    mean, log_std = encoder(x, tracked)
    z = mean + log_std.exp() * eps
    cell_mean, cell_log_std, _ = decoder(z)
    loss = (0.5 * ((x.nan_to_num() - cell_mean) / cell_log_std.exp()) ** 2 + cell_log_std)[~x.isnan()].sum()
    if preset == "default":  # log q - log p, with q's own parameters held still
        loss += 0.5 * (z**2 - ((z - mean.detach()) / log_std.detach().exp()) ** 2).sum()
    (expected,) = torch.autograd.grad(loss / 32, tracked)

    steps = EncoderSteps(replace(member, ops=ops).steps, encoder)
    problem = Problem(decoder, x, Latents(x.new_zeros(32, size), 0.0), 1, stream)
    rule, optimizer = member.settings.latent_rule(), DecoderAdam(decoder.weights, 1e-3)
    steps.train_step(problem, rows, 32, torch.tensor([0.3]), rule, optimizer)
    found = steps._optimizer.moments[0] / (1 - optimizer.rule.betas[0])
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_it_fills_new_rows_and_is_saved_whole(preset, tmp_path):
    options = {"hidden": (32,), "latent_dim": 2, "members": 1, "epochs": 25, "batch_size": 32}
    model = vadfast.fit(X, preset=preset, inference="encoder", **options)
    truth = correlated(rows=200, seed=5)
    partial = hide(truth, seed=6)
    assert rmse(model.impute(partial), truth, partial) < 0.5  # column means give 1
    assert rmse(np.mean(model.draw(partial, n=4), 0), truth, partial) < 0.6
    assert np.abs(model.infer(X).mean - model.posteriors.mean).mean() < 0.1
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(vadfast.load(tmp_path / "model").impute(partial), model.impute(partial))


def test_the_papers_encoder_sees_a_gap_as_zero_and_takes_no_steps():
    model = vadfast.fit(X, preset="paper", inference="encoder", **TINY)
    np.testing.assert_array_equal(model.infer(X).mean, model.infer(np.nan_to_num(X)).mean)


def test_it_sees_categories_and_point_masses():
    table = pd.DataFrame(
        {"x": TRUTH[:, 0], "hinge": TRUTH[:, 0].clip(0), "sign": np.where(TRUTH[:, 0] > 1, "+", "-")}
    )
    model = vadfast.fit(table, inference="encoder", **TINY | {"epochs": 10, "members": 1})
    for shown, side in (("hinge", table["hinge"] > 0), ("sign", table["sign"] == "+")):
        filled = model.impute(table.where(np.tile(table.columns == shown, (len(table), 1))))["x"]
        assert filled[side].mean() - filled[~side].mean() > 1


@pytest.mark.parametrize("shape", [(30, 5), (5, 30)])
def test_ridge_regression_is_the_same_in_either_space(shape):
    features, targets = (
        torch.tensor(correlated(*shape, noise=1)),
        torch.tensor(correlated(shape[0], 2, seed=1)),
    )
    centred = features - features.mean(0)
    gram = centred.T @ centred
    expected = torch.linalg.solve(gram + (0.01 * gram.diag() + 1).diag(), centred.T @ targets)
    torch.testing.assert_close(_ridge(features, targets), expected.T)
