"""Metropolis-Hastings: inference against known posteriors, its diagnostics, and training by it."""

import pickle
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.special import log_ndtr, log_softmax, softmax
from scipy.stats import norm
from torch import nn

import vadfast
from tests.tables import TINY, correlated, hide, rmse
from vadfast.inference.mcmc import posterior as chain_inference
from vadfast.inference.mcmc.diagnostics import effective_size, split_r_hat
from vadfast.inference.mcmc.metropolis import Target, sample
from vadfast.inference.mcmc.mixture import fit_mixture
from vadfast.kernels.backends import select
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream
from vadfast.kernels.steps import Problem

LOADINGS = np.array([[3, 2.5, 0], [2, 2.5, 0.5], [0, 1, 2], [-2, -1.5, 1], [1, 1.5, 1.5]])
BRIEF = {"method": "metropolis", "draws": 20}
SHORT_CHAINS = pytest.mark.filterwarnings("ignore:the chains have not mixed")


def linear_rows(rows, seed):
    random = np.random.default_rng(seed)
    return hide(random.standard_normal((rows, 3)) @ LOADINGS.T + random.standard_normal((rows, 5)), 0.3, seed)


def fit_frozen(table, decoder, **options):
    options = {"epochs": 20, "effort": "fast", "noise": "fixed", "scale": "none"} | options
    return vadfast.fit(table, decoder=decoder.requires_grad_(False), **options)


def fit_linear(**options):
    decoder = nn.Linear(3, 5, bias=False)
    decoder.weight.data = torch.tensor(LOADINGS)
    return fit_frozen(linear_rows(300, 0), decoder, **options)


def closed_form(table, centre=(0, 0, 0), covariance=None):
    """Each row's posterior mean and covariance, under unit noise and a Gaussian prior."""
    prior = np.eye(3) if covariance is None else np.linalg.inv(covariance)
    covariance = np.linalg.inv(prior + np.einsum("nd,di,dj->nij", ~np.isnan(table), LOADINGS, LOADINGS))
    return np.einsum("nij,nj->ni", covariance, np.nan_to_num(table) @ LOADINGS + prior @ centre), covariance


def distance(estimate, mean, covariance):
    """The root mean square error, in posterior stds."""
    return np.sqrt(np.mean((estimate - mean) ** 2 / np.einsum("nii->ni", covariance)))


def standard_errors(posterior, mean, covariance):
    """The errors of the means and covariances, over what the effective sample sizes allow."""
    ess, variance = posterior.ess[0], np.einsum("nii->ni", covariance)
    # The variance of a product of two centred normals. Products mix no more slowly than their factors.
    spread = variance[:, :, None] * variance[:, None] + covariance**2
    return (
        (posterior.mean[0] - mean) / np.sqrt(variance / ess),
        (posterior.covariance[0] - covariance) / np.sqrt(spread / np.minimum(ess[:, :, None], ess[:, None])),
    )


def assert_within_monte_carlo_error(posterior, mean, covariance):
    assert posterior.ess.min() > 200
    for errors in standard_errors(posterior, mean, covariance):
        assert np.abs(errors).max() < 4.5
        assert 0.5 < np.sqrt(np.mean(errors**2)) < 1.5


@pytest.fixture(scope="module")
def linear():
    return fit_linear()


@pytest.fixture(scope="module")
def new_rows():
    table = linear_rows(40, 1)
    table[0] = np.nan
    return table


def test_chains_match_the_closed_form(linear, new_rows):
    mean, covariance = closed_form(new_rows)
    assert np.median(covariance[:, 0, 1] / np.sqrt(covariance[:, 0, 0] * covariance[:, 1, 1])) < -0.8
    posterior = linear.infer(new_rows, method="metropolis")
    assert_within_monte_carlo_error(posterior, mean, covariance)
    assert_allclose(posterior.std**2, np.einsum("mnii->mni", posterior.covariance), rtol=1e-5)
    assert posterior.r_hat.max() < 1.03
    assert np.abs(posterior.acceptance_rate - 0.25).max() < 0.1
    assert posterior.mixture_weights is None


def test_adam_matches_the_closed_form_mean(linear, new_rows):
    mean, covariance = closed_form(new_rows)
    posterior = linear.infer(new_rows)
    # `infer` stops early, and weighs few samples, so it is only well inside the posterior's own spread.
    assert distance(posterior.mean[0], mean, covariance) < 0.55
    assert posterior.covariance is None

    assert distance(linear.infer(new_rows, steps=400).mean[0], mean, covariance) < 0.15

    # What is left is the samples' noise, which averages out, though no diagonal Gaussian fits the posterior.
    member, x = linear._ensemble.members[0], torch.tensor(new_rows, dtype=torch.float32).repeat(16, 1)
    problem = Problem(member.decoder, x, Latents(torch.zeros(len(x), 3), -1.0), 1, Stream(0))
    member.steps.infer_steps(problem, torch.arange(len(x)), torch.linspace(1, 0, 400), LatentRule(0.1))
    assert distance(problem.latents.mean.view(16, -1, 3).mean(0).numpy(), mean, covariance) < 0.05
    with pytest.raises(ValueError, match="takes no steps"):
        linear.infer(new_rows, method="metropolis", steps=1)


def test_further_steps_with_no_prior_reach_least_squares():
    model, rows = fit_linear(preset="paper", latent_learning_rate=0.2), np.nan_to_num(linear_rows(10, 1))
    assert_allclose(model.infer(rows, steps=600).mean[0], rows @ np.linalg.pinv(LOADINGS).T, atol=0.02)


def test_a_model_with_no_prior_takes_the_gaussian_of_its_training_latents(new_rows):
    model = fit_linear(preset="paper", latent_learning_rate=0.2)
    z = model._ensemble.members[0].bank.z.double().numpy()
    assert np.abs(np.cov(z.T) - np.eye(3)).max() > 0.2
    posterior = model.infer(new_rows, method="metropolis", chains=16, draws=100)
    assert_within_monte_carlo_error(posterior, *closed_form(new_rows, z.mean(0), np.cov(z.T)))


def one_latent_problem(device):
    """An exact cell, a censored one and a category, all linear in z. Returns their posterior means too."""
    slopes, grid = np.array([1.0, 2.0, -2.0, 0.0, 2.0]), np.linspace(-6, 6, 2001)
    decoder = Mlp(
        latent_dim=1,
        noise="fixed",
        floor=torch.zeros(2, device=device),
        limits=torch.tensor([[-np.inf, -1], [np.inf, np.inf]], device=device),
        weights=torch.tensor([*slopes, *0 * slopes], dtype=torch.float32, device=device),
        classes=(3,),
        hidden=(),
        activation="relu",
        skip=False,
    )
    x = torch.tensor([[np.nan, np.nan, 2], [np.nan, -np.inf, np.nan], [1.5, -np.inf, 0]], device=device)
    classes, below = log_softmax(np.outer(slopes[2:], grid), axis=0), log_ndtr(-1 - 2 * grid)
    log_lik = np.stack([classes[2], below, norm.logpdf(1.5, grid) + below + classes[0]])
    return decoder, x, softmax(log_lik + norm.logpdf(grid), axis=1) @ grid


def test_censored_cells_and_categories_match_quadrature():
    decoder, x, mean = one_latent_problem("cpu")
    path, _ = sample(Target(select("auto", x.device), decoder, x), torch.zeros(64, 3, 1), 50, Stream(0))
    z = path[..., 0].permute(2, 1, 0).double()
    error = (z.var((1, 2)) / effective_size(z)).sqrt().numpy()
    assert error.max() < 0.03
    assert np.abs((z.mean((1, 2)).numpy() - mean) / error).max() < 4


def test_every_backend_has_the_same_target(backend, device):
    z, results = torch.linspace(-2, 2, 6).view(2, 3, 1), []
    for name, where in ((backend, device), ("reference", torch.device("cpu"))):
        decoder, x, _ = one_latent_problem(where)
        results.append(Target(select(name, where), decoder, x).log_density(z.to(where)).cpu())
    torch.testing.assert_close(*results)


def test_burn_in_finds_a_shape_that_the_start_missed(linear, monkeypatch):
    monkeypatch.setattr(Target, "local_root", lambda self, z: torch.eye(3).repeat(z.shape[1], 1, 1))
    posterior = linear.infer(np.zeros((1, 5)), method="metropolis", chains=16, draws=150)
    assert posterior.ess.min() > 0.2 * 16 * 150


class Fold(nn.Module):
    """Cannot tell z from -z."""

    def forward(self, z):
        return 8 * z.abs()


def test_a_density_that_is_not_finite_is_refused(linear, new_rows, monkeypatch):
    monkeypatch.setattr(Target, "log_density", lambda self, z: torch.full(z.shape[:2], torch.nan))
    with pytest.raises(ValueError, match="inference diverged"):
        linear.infer(new_rows[:2], components=2, **BRIEF)


def test_separate_modes_are_warned_of_and_fitted():
    table = 8 * np.abs(np.random.default_rng(0).standard_normal((300, 1)))
    model = fit_frozen(table, Fold(), latent_dim=1)
    with pytest.warns(UserWarning, match="not mixed in 1 of 2 rows"):
        posterior = model.infer([[13.0], [0.0]], method="metropolis", chains=16, draws=60, components=2)
    assert_allclose(np.sort(posterior.mixture_means[0, 0, :, 0]), [-1.6, 1.6], atol=0.05)
    assert_allclose(posterior.mixture_covariances[0, 0], 1 / 65, rtol=0.3)
    assert_allclose(posterior.mixture_weights[0, 0], 0.5, atol=0.2)


@pytest.mark.parametrize("apart", [[8, 0], [0, 1.5]], ids=["on the wide axis", "on the narrow axis"])
def test_em_finds_two_modes(apart):
    random = np.random.default_rng(0)
    draws = random.standard_normal((2000, 2)) * [1.5, 0.2] + np.outer(np.arange(2000) % 10 < 3, apart)
    weights, means, covariances = (each[0] for each in fit_mixture(torch.tensor(draws)[None], 2))
    assert_allclose(weights, [0.7, 0.3], atol=0.02)
    assert_allclose(means, [[0, 0], apart], atol=0.2)
    assert_allclose(covariances.diagonal(dim1=1, dim2=2).sqrt(), [[1.5, 0.2]] * 2, rtol=0.1)


@pytest.mark.parametrize("memory", [0, 0.5, 0.9])
def test_diagnostics_of_autoregressive_chains(memory):
    draws = torch.tensor(lfilter([1], [1, -memory], np.random.default_rng(0).standard_normal((20, 4, 2001))))
    assert_allclose(effective_size(draws).mean(), 8000 * (1 - memory) / (1 + memory), rtol=0.07)
    assert (split_r_hat(draws) - 1).abs().max() < 0.03


def test_diagnostics_of_chains_that_have_not_mixed():
    noise = torch.tensor(np.random.default_rng(0).standard_normal((4, 500)))
    apart, drifting = noise + 3 * torch.arange(4)[:, None], noise + torch.linspace(0, 6, 500)
    assert_allclose(split_r_hat(apart), np.sqrt(1 + 9 * 10 / 7), rtol=0.05)
    assert split_r_hat(drifting) > 1.5
    for stuck in (0 * noise, 0 * noise + torch.arange(4)[:, None]):
        assert split_r_hat(stuck) == np.inf
        assert effective_size(stuck) < 8
    assert effective_size(apart) < 8


@SHORT_CHAINS
def test_a_result_depends_on_the_seed_and_its_own_row_alone(linear, new_rows, monkeypatch):
    state = torch.get_rng_state()
    first, again, other = (linear.infer(new_rows[:6], seed=seed, **BRIEF) for seed in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert_array_equal(first.covariance, again.covariance)
    assert (first.mean != other.mean).all()
    monkeypatch.setitem(chain_inference._CHUNK_BYTES, "cpu", 1)  # a row at a time
    alone = linear.infer(new_rows[[4, 2]], seed=1, **BRIEF)
    assert_allclose(alone.mean, first.mean[:, [4, 2]], atol=1e-3, equal_nan=False)


@SHORT_CHAINS
def test_results_have_their_shapes_and_the_inputs_container():
    table = torch.tensor(hide(correlated(60)))
    model = vadfast.fit(table, latent_dim=3, members=2, **TINY)
    posterior = model.infer(table[:5].nan_to_num(), ~table[:5].isnan(), components=4, **BRIEF)
    shapes = [(3,), (3,), (3, 3), (), (3,), (3,), (4,), (4, 3), (4, 3, 3)]
    for field, shape in zip(fields(posterior), shapes, strict=True):
        assert getattr(posterior, field.name).shape == (2, 5, *shape)
        assert getattr(posterior, field.name).isfinite().all()
    mixed = (posterior.mixture_weights[..., None] * posterior.mixture_means).sum(2)
    torch.testing.assert_close(mixed, posterior.mean)


def test_a_posterior_pickled_with_only_two_fields_loads():
    old = vadfast.Posterior.__new__(vadfast.Posterior)
    vars(old).update(mean=1, std=2)
    assert repr(pickle.loads(pickle.dumps(old))) == repr(vadfast.Posterior(1, 2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "gibbs"}, ValueError, "method must be 'adam' or 'metropolis'"),
        ({"method": "adam", "seed": 0}, ValueError, "takes no seed; pass method='metropolis'"),
        ({"chains": 0}, ValueError, "chains must be at least 1"),
        ({"draws": 3}, ValueError, "draws must be at least 4"),
        ({"draws": 1e3}, TypeError, "draws must be a whole number"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"components": 2001}, ValueError, "components must be from 1 to 2000"),
        ({"draws": 10**13}, MemoryError, "sampling one row needs .* GB.* Lower chains, draws"),
    ],
)
def test_bad_options_are_refused(linear, new_rows, options, error, message):
    with pytest.raises(error, match=message):
        linear.infer(new_rows, **{"method": "metropolis"} | options)


def test_a_result_too_large_for_memory_is_refused_at_once(linear):
    with pytest.raises(MemoryError, match="a few rows at a time"):
        linear.infer(np.broadcast_to(0.0, (10**13, 5)), method="metropolis")


@pytest.mark.parametrize(
    ("options", "unit"),
    [({"members": 2, "epochs": 8, "latent_dim": 3}, 1), ({"preset": "paper", "epochs": 25}, 0.5)],
    ids=["default with row weights", "paper on a scale that unit noise would drown"],
)
def test_training_by_chains_is_near_training_by_adam(options, unit):
    truth = unit * correlated(300)
    table = hide(truth)
    options = options | {"effort": "fast", "hidden": (32,), "batch_size": 75, "learning_rate": 0.02}
    by_chains, by_adam = (vadfast.fit(table, inference=each, **options) for each in ("metropolis", "adam"))
    error = rmse(by_chains.impute(table), truth, table)
    assert error < 0.3 * rmse(np.broadcast_to(np.nanmean(table, 0), table.shape), truth, table)
    assert error < 1.25 * rmse(by_adam.impute(table), truth, table)
    loss = by_chains.history["loss"]
    assert loss[-1] < loss[1] < loss[0] < np.inf


def test_training_keeps_the_gaussians_of_its_draws():
    model = fit_linear(inference="metropolis", importance_samples=16, batch_size=300)
    mean, covariance = closed_form(linear_rows(300, 0))
    assert distance(model.posteriors.mean[0], mean, covariance) < 0.45
    assert 0.8 < np.mean(model.posteriors.std[0] / np.sqrt(np.einsum("nii->ni", covariance))) < 1.2


@SHORT_CHAINS
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_model_with_categories_repeats_and_survives_saving(preset, tmp_path):
    numbers = correlated(60, 3)
    frame = pd.DataFrame(hide(numbers)).assign(sign=np.where(numbers[:, 0] > 0, "up", "down"))
    model, again = (
        vadfast.fit(frame, preset=preset, inference="metropolis", members=1, **TINY) for _ in "12"
    )
    assert model.history["loss"] == again.history["loss"]
    model.save(tmp_path / "model")
    ours, loaded = (each.infer(frame[:3], **BRIEF) for each in (model, vadfast.load(tmp_path / "model")))
    assert_allclose(ours.covariance, loaded.covariance, rtol=0, equal_nan=False)
