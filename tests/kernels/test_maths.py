"""The per-element maths that the C++ and CUDA kernels share, as scalars on the host."""

import math
from ctypes import c_bool, c_float, c_uint32, c_uint64

import pytest
import torch

from tests.kernels.host.build import load_maths_probe
from tests.kernels.test_philox import KNOWN_ANSWERS
from vadfast.kernels.philox import Stream
from vadfast.kernels.torch_ops.noise import normals


@pytest.fixture(scope="module")
def maths(tmp_path_factory):
    library = load_maths_probe(tmp_path_factory.mktemp("maths"))
    library.probe_log_ratio_term.restype = library.probe_one_minus_exp.restype = c_float
    return library


def floats(*values):
    return map(c_float, values)


def variables(*values):
    return (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values)


def close_to(*values):
    return pytest.approx([float(torch.as_tensor(value).detach()) for value in values], rel=2e-5, abs=2e-6)


@pytest.mark.parametrize(("counter", "key", "output"), KNOWN_ANSWERS)
def test_philox(maths, counter, key, output):
    words = (c_uint32 * 4)(*counter)
    maths.probe_philox(words, c_uint64(key))
    assert list(words) == output


@pytest.mark.parametrize(
    ("key", "stream", "block", "step", "sample"),
    [(0, 0, 0, 0, 0), (2**64 - 5, 2**47 + 9, 1023, 2**31 - 1, 3)],
)
def test_normals(maths, key, stream, block, step, sample):
    eps = (c_float * 4)()
    maths.probe_normals(c_uint64(key), c_uint64(stream), *map(c_uint32, (block, step, sample)), eps)
    wanted = normals(
        Stream(key), torch.tensor([stream]), torch.tensor([step]), sample + 1, 4096, torch.float64
    )
    assert list(eps) == close_to(*wanted[sample, 0, 4 * block : 4 * block + 4])


@pytest.mark.parametrize("values", [(0.0, 0.0, 0.0), (1.5, -0.25, -3.0), (-1e4, 7.0, 9.0)])
def test_an_observed_cell(maths, values):
    cell = (c_float * 3)()
    maths.probe_gaussian_cell(c_bool(True), *floats(*values), cell)
    x, mean, log_std = variables(*values)
    log_lik = torch.distributions.Normal(mean, log_std.exp()).log_prob(x)
    assert list(cell) == close_to(log_lik, *torch.autograd.grad(log_lik, (mean, log_std)))


@pytest.mark.parametrize("junk", [math.nan, math.inf, 1e38])
def test_a_gap(maths, junk):
    cell = (c_float * 3)(1, 1, 1)
    maths.probe_gaussian_cell(c_bool(False), *floats(junk, -junk, -junk), cell)
    assert list(cell) == [0, 0, 0]


@pytest.mark.parametrize("prior", [False, True])
def test_a_samples_log_ratio_and_gradient(maths, prior):
    dz, weight, eps = 0.7, 0.4, -1.3
    mean, log_std = variables(0.5, -0.6)
    std = log_std.exp()
    z = mean + std * eps
    log_q = torch.distributions.Normal(mean.detach(), std.detach()).log_prob(z)
    log_ratio = torch.distributions.Normal(0, 1).log_prob(z) - log_q
    assert [maths.probe_log_ratio_term(*floats(z.item(), eps, log_std.item()))] == close_to(log_ratio)

    gradient = (c_float * 2)(1, 2)
    maths.probe_add_sample_gradient(
        c_bool(prior), *floats(dz, weight, eps, mean.item(), std.item()), gradient
    )
    d_mean, d_log_std = torch.autograd.grad(weight * dz * z - prior * weight**2 * log_ratio, (mean, log_std))
    assert list(gradient) == close_to(1 + d_mean, 2 + d_log_std)


@pytest.mark.parametrize("x", [0.0, -1e-12, -1e-3, -0.0499, -0.0501, -1.0, -200.0, -math.inf])
def test_one_minus_exp_does_not_cancel(maths, x):
    assert maths.probe_one_minus_exp(c_float(x)) == pytest.approx(-math.expm1(x), rel=2e-6, abs=0)


@pytest.mark.parametrize("adam", [False, True], ids=["clipped_sgd", "adam"])
def test_descend_follows_torchs_optimisers(maths, adam):
    state, (value,) = (c_float * 3)(5, 0, 0), variables(5.0)
    optimiser = (torch.optim.Adam if adam else torch.optim.SGD)([value], lr=0.1)
    for step in range(1, 100):
        gradient = 2 * math.sin(step)
        maths.probe_descend(c_bool(adam), *floats(0.1, 1.5, step, gradient), state)
        value.grad = torch.tensor(gradient if adam else max(-1.5, min(gradient, 1.5)), dtype=torch.float64)
        optimiser.step()
        assert state[:1] == close_to(value)
    assert adam or state[1:] == [0, 0]
