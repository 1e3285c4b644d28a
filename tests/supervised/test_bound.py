"""The bound, its gradient and the prediction, against models whose answers are known exactly."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import vadfast
from tests.tables import correlated, hide
from vadfast.model.likelihoods import encode
from vadfast.supervised import prediction
from vadfast.supervised.objectives import Joint, Separate, Task
from vadfast.supervised.outcomes import Numbers
from vadfast.supervised.sampling import Noise

LINEAR = {"hidden": (), "noise": "column", "scale": "none", "latent_dim": 2, "members": 1, "effort": "fast"}
SLOPES, NOISE = np.array([0.7, -0.5, 0.4, 0.3]), 0.4


class LinearGaussian:
    """z, x and y are jointly Gaussian: the decoder has no hidden layer, and the predictor is a fixed line."""

    def __init__(self, inference):
        self.inference = inference
        X = hide(correlated(300, 4, noise=0.4), 0.4)
        generator = vadfast.fit(X, **LINEAR, epochs=60, inference=inference)
        line = nn.Linear(4, 2).requires_grad_(False)
        line.weight[:] = torch.from_numpy(np.stack([SLOPES, np.zeros(4)]))
        line.bias[:] = torch.tensor([0, math.log(math.expm1(NOISE - 1e-3))])
        y = np.resize([-1.0, 1.0], 300)  # already standardised
        self.estimator = vadfast.VADRegressor(
            generator=generator, predictor=line, epochs=1, use_gaps=False
        ).fit(X, y)
        self.fitted = self.estimator._fitted

        decoder, features = self.fitted.generator.members[0].decoder, self.fitted.network.features
        loadings, centre = (each.double().numpy() for each in decoder.layers(decoder.weights)[0])
        noise = decoder.column_log_std(decoder.weights).exp().numpy()
        slopes = SLOPES * features.gain.numpy()
        to_both = np.vstack([np.eye(4), slopes])
        self.mean = np.append(centre, slopes @ (centre - features.centre.numpy()))
        self.cov = to_both @ (loadings @ loadings.T + np.diag(noise**2)) @ to_both.T
        self.cov[4, 4] += NOISE**2

        rows = np.random.default_rng(5).multivariate_normal(self.mean, self.cov, 24)
        self.X, self.y = hide(rows[:, :4], 0.5), rows[:, 4]
        self.X[0], self.X[1] = np.nan, rows[1, :4]

    def task(self, copies):
        values = torch.from_numpy(np.tile(self.X, (copies, 1)))
        x, y = encode(self.fitted.generator.transform, values), torch.from_numpy(np.tile(self.y, copies))
        weights = torch.ones(len(x))
        return Task(x, y, weights, x.isnan(), self.fitted.network, self.fitted.outcome)

    def log_joint(self):
        rows = np.column_stack([self.X, self.y])
        return np.array(
            [
                stats.multivariate_normal(self.mean[seen], self.cov[seen][:, seen]).logpdf(row[seen])
                for row, seen in zip(rows, ~np.isnan(rows), strict=True)
            ]
        )

    def conditional(self):
        """The mean and std of y given each row's observed cells."""
        moments = []
        for row in self.X:
            seen = np.flatnonzero(~np.isnan(row))
            slopes = np.linalg.solve(self.cov[seen][:, seen], self.cov[seen, 4])
            variance = self.cov[4, 4] - slopes @ self.cov[seen, 4]
            moments.append((self.mean[4] + slopes @ (row - self.mean[:4])[seen], math.sqrt(variance)))
        return np.array(moments).T


@pytest.fixture(scope="module", params=["adam", "encoder"])
def known(request):
    return LinearGaussian(request.param)


def noise():
    return Noise(0, torch.device("cpu"))


@torch.no_grad()
def test_the_bound_stays_below_the_truth_and_tightens(known):
    task, gaps = known.task(copies=100), []
    for samples in (1, 4, 16, 256):
        bound = Joint(task, known.fitted.generator.members, samples)(torch.arange(2400), 0, noise())
        gap = known.log_joint() - bound.view(100, -1).numpy()  # [copies, rows]
        assert (gap.mean(0) > -4 * gap.std(0) / 10).all()
        gaps.append(gap.mean())
    assert gaps[0] > 2 * gaps[1] > 4 * gaps[2] > 8 * gaps[3] > 0
    assert np.median(gap.mean(0)) < 0.02
    # An encoder's one Gaussian can be too narrow for a row, and no share of the prior bounds its weights.
    assert gaps[3] < (0.02 if known.inference == "adam" else 0.1)


@torch.no_grad()
def test_a_frozen_generators_pool_gives_the_same_bound_less_the_evidence(known):
    task, truth = known.task(copies=20), stats.norm(*known.conditional()).logpdf(known.y)
    bounds = [
        Separate(task, known.fitted.generator.members, samples, noise())(torch.arange(480), 0, noise())
        for samples in (1, 8, 128)
    ]
    gaps = [truth.mean() - float(bound.mean()) for bound in bounds]
    assert gaps[0] > 2 * gaps[1] > 0
    assert abs(gaps[2]) < 0.02
    assert bounds[0][1] == pytest.approx(truth[1], abs=1e-4)  # a whole row needs no sampling


def test_the_prediction_converges_to_the_exact_one(known):
    errors = []
    for samples in (16, 256, 16384):
        known.estimator.set_params(prediction_samples=samples)
        found = np.array(known.estimator.predict(known.X, return_std=True))
        errors.append(np.abs(found - known.conditional()).max())
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.02


def test_the_quantiles_converge_too(known):
    levels = np.array([0.01, 0.3, 0.9])
    found = known.estimator.set_params(prediction_samples=8192).predict_quantiles(known.X, levels)
    assert np.abs(found - stats.norm(*known.conditional()).ppf(levels[:, None]).T).max() < 0.05


def test_quantiles_are_those_of_the_mixture_even_if_batches_are_drawn_again(monkeypatch):
    means, weights = torch.tensor([-3.0, 0.0, 5.0]), torch.tensor([0.2, 0.1, 0.7])
    out = torch.stack([means, torch.zeros(3)], dim=1)[:, None]  # [samples, rows, outputs]
    batches = list(zip((weights.log() + 500)[:, None].split(1), out.split(1), strict=True))
    parts = stats.norm(10 + 2 * means.numpy(), 2 * (math.log(2) + 1e-3))
    truth = [optimize.brentq(lambda y, p=p: parts.cdf(y) @ weights.numpy() - p, -50, 50) for p in (0.1, 0.6)]
    monkeypatch.setattr(prediction, "_KEPT_BATCHES", 2)
    found = prediction.quantiles(Numbers(10, 2), [partial(iter, batches)], [0.1, 0.6])
    assert found[0].tolist() == pytest.approx(truth, abs=1e-3)


def test_no_pass_of_the_network_grows_with_k(known):
    sizes = []
    hook = known.fitted.network.body.register_forward_hook(lambda _, given, out: sizes.append(len(out)))
    known.estimator.set_params(prediction_samples=50_000).predict(known.X[:1])
    hook.remove()
    assert sum(sizes) >= 50_000
    assert max(sizes) <= 4096


def test_the_joint_gradient_is_that_of_the_exact_likelihood():
    """One latent, a number and a category: p(y, observed) is a sum over classes and a small quadrature."""
    random = np.random.default_rng(0)
    z = random.standard_normal(200)
    X = np.column_stack([z + 0.7 * random.standard_normal(200), np.digitize(z, [-0.5, 0.5])])
    X[::3, 1] = random.integers(3, size=67)  # or the number's sign would settle the class
    generator = vadfast.fit(X, **LINEAR | {"latent_dim": 1}, kinds={1: "category"}, epochs=3)
    line = nn.Linear(4, 2).requires_grad_(False)
    line.weight[:], line.bias[:] = torch.tensor([[0, 0, 0, 0], [1, 2, -1, -2]]), 0
    fitted = (
        vadfast.VADClassifier(generator=generator, predictor=line, epochs=1, use_gaps=False)
        .fit(X, z > 0)
        ._fitted
    )
    (member,), network = fitted.generator.members, fitted.network

    x = torch.tensor([[0.5, math.nan], [math.nan, 2], [math.nan, math.nan]])
    copies, shares = x.repeat(600, 1), torch.tensor([1.5, 1.0, 0.5])
    y = torch.ones(1800).double()
    task = Task(copies, y, shares.repeat(600), copies.isnan(), network, fitted.outcome)
    objective = Joint(task, [member], 64)
    (weights,) = objective.parameters(0)
    (found,) = torch.autograd.grad(objective(torch.arange(1800), 0, noise()).sum() / 600, weights)

    nodes, masses = (torch.tensor(each).float() for each in np.polynomial.hermite_e.hermegauss(40))
    mean, log_std, log_prob = member.decoder(nodes[:, None], weights)

    def label(numbers):
        """[..., classes] p(y = 1 | number, class)."""
        rows = torch.stack(torch.broadcast_tensors(numbers[..., None], torch.arange(3.0)), dim=-1)
        return network(rows, rows.isnan()).softmax(-1)[..., 1]

    seen = torch.distributions.Normal(mean, log_std.exp()).log_prob(x[0, 0]).exp() * label(x[0, :1])
    unseen = masses @ label(mean + log_std.exp() * nodes)  # [nodes, classes]
    first, second, third = (masses @ (log_prob.exp() * each) for each in (seen, unseen, unseen))
    (exact,) = torch.autograd.grad(shares @ torch.stack([first.sum(), second[2], third.sum()]).log(), weights)
    assert exact.abs().max() > 0.5
    assert (found - exact).abs().max() < 0.04
