"""The columns' likelihoods, against the kernels' definition of the score."""

import pytest
import torch

from tests.kernels.step_problems import step_problem
from tests.kernels.target import in_float64
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.likelihood import score
from vadfast.kernels.reference import HALF_LOG_2PI, ReferenceOps
from vadfast.model.likelihoods import Likelihood


def mixed(noise):
    """A decoder of exact, censored and categorical columns, some rows for it, and some latents."""
    problem = in_float64(step_problem("weigh_samples", noise=noise))
    decoder = Mlp(**problem["layout"], **{name: problem[name] for name in ("floor", "limits", "weights")})
    assert decoder.censors
    assert decoder.classes
    return decoder, problem["x"], problem["table"][:9, 0, 0]


@pytest.mark.parametrize("noise", ["fixed", "column", "cell"])
def test_the_banks_product_is_the_log_likelihood(noise):
    decoder, x, z = mixed(noise)
    decoded, likelihood = decoder(z[:, None].expand(-1, len(x), -1)), Likelihood(decoder)
    wanted = score(ReferenceOps(), decoder, x, torch.arange(len(x)), decoded, None).log_lik
    product = likelihood.keys(decoder(z), z.new_zeros(9)) @ likelihood.queries(x).T
    torch.testing.assert_close(product - HALF_LOG_2PI * x[:, :7].isfinite().sum(1).double(), wanted)


def test_classes_and_point_masses_are_drawn_as_often_as_they_are_scored():
    decoder, x, z = mixed("cell")
    decoded, likelihood = decoder(z[:1].expand(20_000, -1)), Likelihood(decoder)
    eps = torch.randn(20_000, x.shape[1], generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    drawn = likelihood.draw(decoded, eps)
    discrete = drawn.isinf() | (torch.arange(x.shape[1]) >= decoder.columns)
    assert drawn.isinf().any()
    scored = likelihood.score(drawn, decoded).exp()
    for column in discrete.any(0).nonzero()[:, 0]:
        for value in drawn[discrete[:, column], column].unique():
            same = drawn[:, column] == value
            assert abs(same.double().mean() - scored[same, column][0]) < 0.02
