"""The reference against torch's own distributions, autograd and optimisers, in float64."""

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from vadfast.kernels.latent_rule import LatentRule
from vadfast.kernels.latents import Latents
from vadfast.kernels.philox import Stream
from vadfast.kernels.reference import ReferenceOps
from vadfast.kernels.torch_ops.noise import normals

OPS, STREAM = ReferenceOps(), Stream(11)
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
SAMPLES, ROWS, LATENTS, COLUMNS = 3, 6, 5, 7


@pytest.fixture
def randn():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)


@pytest.fixture
def latents(randn):
    return Latents(randn(ROWS, LATENTS), 0.3 * randn(ROWS, LATENTS))


def noise(latents, rows):
    return normals(STREAM, rows, latents.steps[rows], SAMPLES, LATENTS, torch.float64)


@pytest.mark.parametrize("explicit_mask", [False, True])
@pytest.mark.parametrize("std_shape", [(COLUMNS,), (SAMPLES, 4, COLUMNS)], ids=["per_column", "per_cell"])
def test_masked_gaussian_against_autograd(randn, std_shape, explicit_mask):
    x, mask, rows = randn(ROWS, COLUMNS), randn(ROWS, COLUMNS) > -0.5, torch.tensor([5, 0, 0, 3])
    mean, log_std = randn(SAMPLES, 4, COLUMNS).requires_grad_(), randn(*std_shape).requires_grad_()
    cotangent = randn(SAMPLES, 4)
    log_lik = (Normal(mean, log_std.exp()).log_prob(x[rows]) * mask[rows]).sum(-1)
    gradients = torch.autograd.grad(log_lik, (mean, log_std), cotangent)

    gappy = x.masked_fill(~mask, torch.nan)
    got = OPS.masked_gaussian(gappy, mask if explicit_mask else None, rows, mean, log_std, cotangent)
    assert_close(tuple(got), (log_lik, *gradients), **TIGHT)


def test_reparameterize_against_the_densities(latents):
    rows = torch.tensor([4, 1, 2])
    z, log_ratio = OPS.reparameterize(latents, rows, SAMPLES, STREAM)
    posterior = Normal(latents.mean[rows], latents.log_std[rows].exp())
    assert_close((z - posterior.mean) / posterior.stddev, noise(latents, rows), **TIGHT)
    assert_close(log_ratio, (Normal(0 * z, 1).log_prob(z) - posterior.log_prob(z)).sum(-1), **TIGHT)


@pytest.mark.parametrize("prior", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_latent_gradient_is_that_of_the_dreg_surrogate(randn, latents, weighted, prior):
    """The surrogate is -sum(w² log(p(x, z) / q(z))), with w and q's parameters held still."""
    decoder, x = randn(LATENTS, COLUMNS), randn(ROWS, COLUMNS)
    mean, log_std = (value.clone().requires_grad_() for value in (latents.mean, latents.log_std))
    z = mean + log_std.exp() * noise(latents, torch.arange(ROWS))
    log_lik = Normal((z @ decoder).tanh(), 1).log_prob(x).sum(-1)
    log_ratio = Normal(0 * z.detach(), 1).log_prob(z) - Normal(
        mean.detach(), log_std.detach().exp()
    ).log_prob(z)
    log_weight = log_lik + prior * log_ratio.sum(-1)
    weights = log_weight.detach().softmax(0) if weighted else torch.ones_like(log_lik)
    (dz,) = torch.autograd.grad(-(weights * log_lik).sum(), z, retain_graph=True)
    wanted = torch.autograd.grad(-(weights.square() * log_weight).sum(), (mean, log_std))

    # SGD at a rate of 1 moves by minus the gradient.
    OPS.latent_adam(
        latents, None, dz, weights if weighted else None, STREAM, LatentRule(1.0, prior, adam=False)
    )
    assert_close((mean - latents.mean, log_std - latents.log_std), wanted, **TIGHT)


@pytest.mark.parametrize(
    "rule",
    [
        LatentRule(0.05, prior=False),
        LatentRule(0.05, prior=False, betas=(0.5, 0.8), epsilon=0.1),
        LatentRule(0.05, prior=False, learn_std=False),
        LatentRule(0.05, prior=False, adam=False),
        LatentRule(0.05, prior=False, adam=False, clip=0.4),
    ],
    ids=["adam", "other_betas", "fixed_std", "sgd", "clipped_sgd"],
)
def test_each_row_follows_a_torch_optimiser_of_its_own(randn, latents, rule):
    """Rows are visited unevenly, so their step counts, and Adam's bias corrections, drift apart."""
    means, log_stds = (
        [row.clone().requires_grad_() for row in part] for part in (latents.mean, latents.log_std)
    )
    groups = [pair if rule.learn_std else pair[:1] for pair in zip(means, log_stds, strict=True)]
    optimisers = [
        torch.optim.Adam(group, rule.rate, rule.betas, rule.epsilon)
        if rule.adam
        else torch.optim.SGD(group, rule.rate)
        for group in groups
    ]
    for step in range(12):
        rows = torch.tensor([row for row in range(ROWS - 1) if step % (row + 1) == 0])
        dz, eps = randn(SAMPLES, len(rows), LATENTS), noise(latents, rows)
        OPS.latent_adam(latents, rows, dz, None, STREAM, rule)
        for place, row in enumerate(rows.tolist()):
            optimisers[row].zero_grad()
            (means[row] + log_stds[row].exp() * eps[:, place]).backward(dz[:, place])
            torch.nn.utils.clip_grad_value_(groups[row], rule.clip)
            optimisers[row].step()

    assert latents.steps.tolist() == [12, 6, 4, 3, 3, 0]
    assert_close((latents.mean, latents.log_std), (torch.stack(means), torch.stack(log_stds)), **TIGHT)
