"""Inference, densities and samples, against Gaussians with known answers."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal
from torch import nn

import vadfast
from tests.tables import QUICK, correlated, hide
from vadfast.training import posteriors

LOADINGS = np.array([[1.0, 0.0], [0.8, 0.5], [0.0, 1.2], [-0.6, 0.7], [0.5, 0.5]])
COVARIANCE = LOADINGS @ LOADINGS.T + np.eye(5)


def gaussian_rows(rows, seed):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(5), COVARIANCE, rows)


def exact_log_density(table, covariance):
    seen = ~np.isnan(table)
    return np.array(
        [
            multivariate_normal.logpdf(x[s], cov=covariance[np.ix_(s, s)]) if s.any() else 0
            for x, s in zip(table, seen, strict=True)
        ]
    )


@pytest.fixture(scope="module")
def known():
    """A model that is exactly N(0, COVARIANCE): a frozen linear decoder with unit noise."""
    decoder = nn.Linear(2, 5, bias=False).requires_grad_(False)
    decoder.weight[:] = torch.tensor(LOADINGS)
    table = hide(gaussian_rows(2000, 0))
    return vadfast.fit(table, decoder=decoder, noise="fixed", scale="none", epochs=30), table


def test_posteriors_match_the_closed_form(known):
    model, training = known
    new = hide(gaussian_rows(200, 1))
    for table, posterior, off in ((training, model.posteriors, 0.35), (new, model.infer(new), 1e-3)):
        seen = ~np.isnan(table)
        covariance = np.linalg.inv(np.eye(2) + np.einsum("nd,di,dj->nij", seen, LOADINGS, LOADINGS))
        mean = np.einsum("nij,nj->ni", covariance, np.nan_to_num(table) @ LOADINGS)
        std = np.sqrt(np.einsum("nii->ni", covariance))
        assert np.sqrt(np.mean(((posterior.mean[0] - mean) / std) ** 2)) < off
        assert abs(np.mean(posterior.std[0] / std) - 1) < min(off, 0.15)


def test_log_likelihood_matches_the_closed_form(known):
    table = hide(gaussian_rows(200, 1), rate=0.5)
    assert_allclose(known[0].log_likelihood(table), exact_log_density(table, COVARIANCE), atol=0.15)


def test_log_likelihood_and_samples_are_in_the_users_units():
    units = np.array([1e-3, 1, 50, 1, 7])
    table, new = (hide(gaussian_rows(rows, seed)) * units for rows, seed in ((4000, 0), (300, 1)))
    model = vadfast.fit(table, effort="fast")
    errors = model.log_likelihood(new) - exact_log_density(new, COVARIANCE * np.outer(units, units))
    assert abs(errors.mean()) < 0.08
    assert errors.std() < 0.3
    assert_allclose(np.cov((model.sample(20_000) / units).T), COVARIANCE, atol=0.25)


def test_a_transformed_density_with_a_point_mass_sums_to_one():
    generator = np.random.default_rng(0)
    column = np.where(generator.random(2000) < 0.3, 0, generator.lognormal(size=2000))
    model = vadfast.fit(column[:, None], **QUICK)
    grid = np.geomspace(1e-6, 1e3, 800)
    mass = np.exp(model.log_likelihood([[0.0]])[0])
    assert abs(mass - 0.3) < 0.05
    assert abs(mass + np.trapezoid(np.exp(model.log_likelihood(grid[:, None])), grid) - 1) < 0.05


def test_a_model_with_no_prior_samples_and_scores_like_its_data():
    truth = 3 * correlated(rows=800)
    model = vadfast.fit(hide(truth), preset="paper", epochs=100, latent_dim=2)
    assert_allclose(np.corrcoef(model.sample(5000).T), np.corrcoef(truth.T), atol=0.15)
    shuffled = np.random.default_rng(0).permuted(truth[:100], axis=0)
    assert model.log_likelihood(truth[:100]).mean() > model.log_likelihood(shuffled).mean() + 5
    assert_allclose(model.infer(truth[:5]).std, np.exp(-7), rtol=1e-5)


def test_reconstruct_denoises_observed_cells():
    clean, noisy = correlated(800, 20, noise=0), correlated(800, 20, noise=0.3)
    assert np.std(vadfast.fit(noisy, **QUICK).reconstruct(noisy) - clean) < 0.2


def test_results_come_in_the_inputs_container():
    table = torch.tensor(hide(correlated(100)), dtype=torch.bfloat16)
    model = vadfast.fit(table, epochs=2)
    assert (
        model.sample(3).dtype
        == model.impute(table).dtype
        == model.draw(table, n=1)[0].dtype
        == torch.bfloat16
    )
    assert all(
        isinstance(each, torch.Tensor) for each in (model.posteriors.mean, model.log_likelihood(table))
    )
    assert isinstance(model.infer(table.float().numpy()).std, np.ndarray)
    assert torch.equal(model.sample(9, seed=1)[:4], model.sample(4, seed=1))
    assert not torch.equal(model.sample(4, seed=1), model.sample(4, seed=2))


def test_training_posteriors_wait_until_they_are_read_and_do_not_need_the_table(monkeypatch):
    table, calls, moments = hide(correlated(100)), [], posteriors.moments
    monkeypatch.setattr(posteriors, "moments", lambda *each: calls.append(1) or moments(*each))
    model, twin = (vadfast.fit(table, epochs=2) for _ in range(2))
    assert not calls
    expected, table[:] = twin.posteriors.mean, 0
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).posteriors.mean, expected)
    assert model.posteriors is model.posteriors
    assert len(calls) == 4  # once for each member of each
