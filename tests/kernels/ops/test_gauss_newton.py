"""gauss_newton and decode: the reference against the maths, and each CPU build against the reference."""

import math

import pytest
import torch

from tests.kernels.step_problems import NOISES, step_problem
from vadfast.kernels.backends import select, select_steps
from vadfast.kernels.decoder import Decoder, Mlp
from vadfast.kernels.likelihood import score
from vadfast.kernels.thread_count import limit_native_threads

REFERENCE = select("reference", torch.device("cpu"))


def problem(**options):
    """A decoder, rows and their starts."""
    made = step_problem("weigh_samples", **options)
    decoder = Mlp(**made["layout"], **{name: made[name] for name in ("floor", "limits", "weights")})
    shape = (len(made["x"]), decoder.latent_dim)
    return decoder, made["x"], 0.5 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def run(ops, decoder, x, start, steps=2):
    return select_steps(ops, decoder).gauss_newton(decoder, x, start, steps, root=True)


def log_lik(decoder, x, z):
    return score(REFERENCE, decoder, x, torch.arange(len(x)), decoder(z[None]), None).log_lik[0]


def test_one_step_finds_a_linear_decoders_exact_posterior():
    decoder, x, start = problem(hidden=(), classes=(), censored=False)
    [(matrix, bias)] = decoder.layers(decoder.weights)
    weighted = matrix.T * (~x.isnan() * (-2 * decoder.column_log_std(decoder.weights)).exp())[:, None]
    precision = weighted @ matrix + torch.eye(decoder.latent_dim)
    mean = torch.linalg.solve(precision, (weighted @ (x - bias).nan_to_num()[:, :, None])[:, :, 0])
    mode = run(REFERENCE, decoder, x, start, steps=1)
    torch.testing.assert_close(mode.z, mean, atol=1e-5, rtol=0)
    torch.testing.assert_close(mode.root @ mode.root.mT, precision, atol=1e-5, rtol=0)
    torch.testing.assert_close(mode.log_lik, log_lik(decoder, x, mean))
    torch.testing.assert_close(mode.log_det, precision.logdet())
    assert mode.left.max() < 1e-8


def test_with_a_linear_decoder_the_curvature_is_the_hessian_for_censored_cells_and_categories_too():
    decoder, x, start = problem(hidden=())
    root, shifts = run(REFERENCE, decoder, x, start).root, 0.1 * torch.eye(decoder.latent_dim)
    for axis, shift in enumerate(shifts):
        left, middle, right = (log_lik(decoder, x, start + k * shift) for k in (-1, 0, 1))
        expected = 1 + (2 * middle - left - right) / 0.1**2
        torch.testing.assert_close(root[:, axis].square().sum(1), expected, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_the_jacobians_agree_with_autograd(activation):
    decoder, _, z = problem(hidden=(9, 6), noise="cell", activation=activation)
    located = decoder.columns + decoder.logits
    with torch.enable_grad():
        exact = torch.autograd.functional.jacobian(
            lambda z: decoder.network(z, decoder.weights).sum(0)[:located], z
        ).permute(1, 2, 0)
    torch.testing.assert_close(decoder.jacobian(z), exact)
    assert (Decoder.jacobian(decoder, z) - exact).abs().median() < 0.01 * exact.abs().median()


def test_steps_that_overshoot_are_undone():
    decoder, x, start = problem(hidden=(16, 16), batch=200)
    decoder.weights[: -decoder.columns] *= 4

    def log_joint(steps):
        mode = run(REFERENCE, decoder, x, start, steps)
        return mode.log_lik - 0.5 * mode.z.square().sum(1)

    gains = torch.stack([log_joint(steps) for steps in range(5)]).diff(dim=0)
    assert (gains >= 0).all()
    assert ((gains[0] == 0) & (gains[1:].sum(0) > 0)).any()


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(
    "options",
    [
        {"hidden": ()},
        {"hidden": (7, 25), "activation": "relu"},
        {"hidden": (5, 1, 14), "skip": False},
        {"batch": 0, "latents": 1, "columns": 1, "classes": ()},
        {"batch": 130, "latents": 17, "columns": 33},
        {"columns": 0, "classes": (1, 5, 2)},
        {"hidden": (530,), "latents": 3, "classes": (530, 3)},
    ],
    ids=str,
)
def test_each_build_matches_the_reference(cpu_target, noise, options):
    arguments = problem(noise=noise, **options)
    for found, wanted in zip(*(run(ops, *arguments) for ops in (cpu_target.ops, REFERENCE)), strict=True):
        # A step that gains nothing but rounding may be kept by one and undone by the other.
        torch.testing.assert_close(found, wanted, atol=4e-3, rtol=1e-3)


@pytest.mark.parametrize(("latents", "activation"), [(1, "silu"), (12, "relu"), (35, "silu")])
def test_a_row_depends_on_neither_its_neighbours_nor_the_threads(cpu_target, latents, activation):
    decoder, x, start = problem(batch=200, noise="cell", latents=latents, activation=activation)
    x[8, 0], start[9, 0] = 1e15, math.nan
    with limit_native_threads(3):
        whole = run(cpu_target.ops, decoder, x, start)
    alone = run(cpu_target.ops, decoder, x[10:11], start[10:11])
    assert all(torch.equal(all_rows[10:11], one) for all_rows, one in zip(whole, alone, strict=True))
    assert whole.log_lik[9].isnan()


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("samples", [1, 3, 37])
def test_decode_gives_the_outputs_or_their_log_likelihoods(cpu_target, noise, samples):
    decoder, x, start = problem(noise=noise, hidden=(9, 20))
    z = start[:, None] + torch.linspace(0, 1, samples)[:, None]
    for ops in (cpu_target.ops, REFERENCE):
        steps = select_steps(ops, decoder)
        outputs = decoder.network(z.flatten(0, 1), decoder.weights).unflatten(0, z.shape[:2])
        torch.testing.assert_close(steps.decode(decoder, z), outputs)
        each = torch.stack([log_lik(decoder, x, own) for own in z.unbind(1)], dim=1)
        torch.testing.assert_close(steps.decode(decoder, z, x), each, atol=1e-4, rtol=1e-5)
