"""The public ops, as they would be called from someone's own training loop."""

import math

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from vadfast.kernels import Latents, latent_adam, masked_gaussian, masked_gaussian_grad, reparameterize

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


@pytest.mark.parametrize("std_shape", [(7,), (2, 4, 7)], ids=["per_column", "per_cell"])
def test_gradients_by_autograd_and_in_one_pass(backend, device, randn, std_shape):
    x, mask, rows = randn(6, 7), randn(6, 7) > -0.5, torch.tensor([5, 0, 0, 3], device=device)
    mean, log_std, weights = randn(2, 4, 7).requires_grad_(), randn(*std_shape).requires_grad_(), randn(2, 4)
    wanted = (Normal(mean, log_std.exp()).log_prob(x[rows]) * mask[rows]).sum(-1)
    wanted = (wanted, *torch.autograd.grad(wanted, (mean, log_std), weights))

    options = {"mask": mask, "rows": rows, "backend": backend}
    log_lik = masked_gaussian(x, mean, log_std, **options)
    assert_close((log_lik, *torch.autograd.grad(log_lik, (mean, log_std), weights)), wanted, **CLOSE)
    assert_close(masked_gaussian_grad(x, mean, log_std, weights=weights, **options), wanted, **CLOSE)


def test_defaults_and_strided_arguments(backend, randn):
    x, mean = randn(7, 4).T, randn(7, 4, 2).permute(2, 1, 0).requires_grad_()
    x[1, 2] = torch.nan
    log_lik = masked_gaussian(x, mean, backend=backend)
    log_lik.sum().backward()  # whose cotangent has strides of 0
    error = (x - mean).detach()
    assert_close(log_lik, (-0.5 * error.square() - 0.5 * math.log(2 * math.pi)).nansum(-1), **CLOSE)
    assert_close(mean.grad, error.nan_to_num(), **CLOSE)
    assert_close(masked_gaussian_grad(x, mean, backend=backend)[1], mean.grad, **CLOSE)


def test_an_empty_batch(backend, device, randn):
    rows, log_std = torch.zeros(0, dtype=torch.int64, device=device), randn(7).requires_grad_()
    masked_gaussian(randn(4, 7), randn(2, 0, 7), log_std, rows=rows, backend=backend).sum().backward()
    assert log_std.grad.tolist() == [0] * 7
    latents = Latents(randn(4, 7), 0.0)
    z, log_ratio = reparameterize(latents, rows, samples=2, backend=backend)
    latent_adam(latents, z, rows, learning_rate=0.1, backend=backend)
    assert (z.shape, log_ratio.shape, latents.steps.tolist()) == ((2, 0, 7), (2, 0), [0] * 4)


def test_the_noise_changes_with_the_seed_and_with_a_rows_updates(backend, device, randn):
    latents, row = Latents(randn(4, 7), -1.0), torch.tensor([2], device=device)

    def draw(seed):
        return reparameterize(latents, seed=seed, backend=backend)[0][0]

    first = draw(1)
    assert torch.equal(draw(1), first)
    assert (draw(2) - first).abs().min() > 0
    latent_adam(latents, randn(1, 1, 7), row, learning_rate=0, seed=1, backend=backend)
    assert (draw(1) == first).all(1).tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    "options", [{}, {"prior": False}, {"learn_std": False}, {"betas": (0.5, 0.6)}], ids=str
)
def test_a_training_loop_follows_the_reference(backend, device, randn, options):
    x, start, decoder = randn(9, 13), randn(9, 7), 0.3 * randn(7, 13)
    x[x > 1] = torch.nan

    def train(backend, device, dtype):
        latents, data = Latents(start.to(device, dtype), -1.0), x.to(device, dtype)
        for step in range(4):
            rows = torch.arange(step % 2, 9, step + 1, device=device)
            z, log_ratio = reparameterize(latents, rows, samples=2, seed=3, backend=backend)
            log_lik = masked_gaussian(data, z.requires_grad_() @ decoder.to(z), rows=rows, backend=backend)
            weights = (log_lik.detach() + log_ratio).softmax(0)
            (dz,) = torch.autograd.grad(log_lik, z, -weights)
            latent_adam(
                latents, dz, rows, learning_rate=0.05, weights=weights, seed=3, backend=backend, **options
            )
        return latents.table.to("cpu", torch.float64)

    assert_close(train(backend, device, torch.float32), train("reference", "cpu", torch.float64), **CLOSE)


def test_the_loop_finds_a_known_posterior():
    """With x ~ N(z, 1) and z ~ N(0, 1), the posterior is N(x / 2, 1 / 2)."""
    x = torch.linspace(-2, 2, 12).view(4, 3)
    latents = Latents(torch.zeros(4, 3), -2.0)
    for _ in range(400):
        z, _ = reparameterize(latents)
        latent_adam(latents, -masked_gaussian_grad(x, z)[1], learning_rate=0.05)
    assert_close(latents.mean, x / 2, rtol=0, atol=0.01)
    assert_close(latents.log_std.exp().square(), torch.full((4, 3), 0.5), rtol=0, atol=0.01)


def test_latents_copy_their_arguments_and_offer_writable_views():
    mean = torch.ones(4, 3, requires_grad=True)
    latents = Latents(mean, torch.tensor([1.0, 2.0, 3.0]))
    latents.mean[0] = 5
    assert (len(latents), latents.table.requires_grad) == (4, False)
    assert (mean[0].tolist(), latents.mean[0].tolist()) == ([1] * 3, [5] * 3)
    assert latents.log_std.tolist() == [[1, 2, 3]] * 4


@pytest.mark.parametrize(
    ("mean", "error", "message"),
    [
        ([[1.0]], TypeError, "floating-point torch tensor"),
        (torch.ones(2, 2, dtype=torch.int64), TypeError, "floating-point torch tensor"),
        (torch.ones(3), ValueError, r"\[rows, latents\]"),
        (torch.ones(3, 0), ValueError, "1 to 4096 latents"),
        (torch.ones(1, 4097), ValueError, "1 to 4096 latents"),
    ],
)
def test_bad_latents(mean, error, message):
    with pytest.raises(error, match=message):
        Latents(mean, 0.0)


BAD_ROWS = [
    ({"rows": [0, 1, 2, 3]}, TypeError, "rows must be a dense torch tensor, not list"),
    ({"rows": torch.arange(4).int()}, TypeError, "rows must be torch.int64"),
    ({"rows": torch.arange(4).view(2, 2)}, ValueError, r"rows must have shape \[4\]"),
    ({"rows": torch.arange(4) + 1}, ValueError, r"rows must lie in 0\.\.3, but holds 4"),
    ({"rows": torch.arange(4) - 1}, ValueError, r"rows must lie in 0\.\.3, but holds -1"),
    ({"backend": "fast"}, ValueError, "backend must be one of"),
]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *BAD_ROWS,
        ({"x": torch.ones(4, 3).numpy()}, TypeError, "x must be a dense torch tensor, not ndarray"),
        ({"x": torch.ones(4, 3).to_sparse()}, TypeError, "x must be a dense torch tensor"),
        ({"x": torch.ones(4, 3).double()}, TypeError, "x is torch.float64; pass float32"),
        ({"x": torch.ones(4, 3).long(), "backend": "reference"}, TypeError, "x is torch.int64"),
        ({"x": torch.ones(4)}, ValueError, r"x must be \[rows, columns\]"),
        ({"x": torch.ones(4, 0)}, ValueError, "at least one column"),
        ({"mean": torch.ones(4, 3)}, ValueError, "mean must have three axes"),
        ({"mean": torch.ones(0, 4, 3)}, ValueError, "K >= 1"),
        ({"mean": torch.ones(2, 5, 3)}, ValueError, r"mean must have shape \[2, 4, 3\], not \[2, 5, 3\]"),
        (
            {"mean": torch.ones(2, 4, 3).half()},
            TypeError,
            "mean must be torch.float32 on cpu, not torch.float16",
        ),
        ({"mean": torch.ones(2, 4, 3, device="meta")}, TypeError, "on cpu, not torch.float32 on meta"),
        ({"log_std": 0.0}, TypeError, "log_std must be a dense torch tensor, not float"),
        ({"log_std": torch.ones(4)}, ValueError, r"log_std must have shape \[3\]"),
        ({"log_std": torch.ones(4, 3)}, ValueError, r"log_std must have shape \[2, 4, 3\]"),
        ({"mask": torch.ones(4, 3)}, TypeError, "mask must be torch.bool"),
        ({"mask": torch.ones(3, 4).bool()}, ValueError, r"mask must have shape \[4, 3\]"),
    ],
)
@pytest.mark.parametrize("op", [masked_gaussian, masked_gaussian_grad])
def test_bad_likelihood_arguments(op, change, error, message):
    with pytest.raises(error, match=message):
        op(**{"x": torch.ones(4, 3), "mean": torch.ones(2, 4, 3)} | change)


def test_bad_weights_and_gradients_that_do_not_exist():
    x, mean = torch.ones(4, 3), torch.ones(2, 4, 3, requires_grad=True)
    with pytest.raises(ValueError, match=r"weights must have shape \[2, 4\]"):
        masked_gaussian_grad(x, mean, weights=torch.ones(4))
    with pytest.raises(ValueError, match="no gradient for x"):
        masked_gaussian(x.clone().requires_grad_(), mean)
    (gradient,) = torch.autograd.grad(masked_gaussian(x, mean).square().sum(), mean, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *BAD_ROWS,
        ({"latents": torch.ones(4, 3)}, TypeError, "latents must be a vadfast.kernels.Latents, not Tensor"),
        ({"latents": Latents(torch.ones(4, 3).double(), 0.0)}, TypeError, "latents is torch.float64"),
        ({"samples": 0}, ValueError, "samples must be at least 1"),
        ({"samples": 1.5}, TypeError, "integer"),
        ({"seed": 1.5}, TypeError, "integer"),
    ],
)
def test_bad_reparameterize_arguments(change, error, message):
    with pytest.raises(error, match=message):
        reparameterize(**{"latents": Latents(torch.ones(4, 3), 0.0)} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *BAD_ROWS,
        ({"rows": torch.tensor([0, 1, 1, 2])}, ValueError, "must be distinct"),
        ({"dz": torch.ones(4, 3)}, ValueError, "dz must have three axes"),
        ({"dz": torch.ones(2, 4, 2)}, ValueError, r"dz must have shape \[2, 4, 3\]"),
        ({"weights": torch.ones(1, 4)}, ValueError, r"weights must have shape \[2, 4\]"),
        *[
            ({"learning_rate": rate}, ValueError, "finite and not negative")
            for rate in (-1, math.inf, math.nan)
        ],
        *[({"betas": betas}, ValueError, "betas must be two") for betas in ((0.9,), (0, 0.9), (0.9, 1))],
    ],
)
def test_a_bad_update_is_refused_and_changes_nothing(change, error, message):
    latents = Latents(torch.ones(4, 3), 0.0)
    before = latents.table.clone()
    with pytest.raises(error, match=message):
        latent_adam(**{"latents": latents, "dz": torch.ones(2, 4, 3), "learning_rate": 0.1} | change)
    assert torch.equal(latents.table, before)
    assert not latents.steps.any()
