"""The whole steps on the reference ops, against autograd and torch's optimisers in float64.

Only the noise is shared with the code under test: the model is written out again here.
"""

import math
from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, Normal

from tests.kernels.step_problems import NOISES, RULE, step_problem
from tests.kernels.target import expected, in_float64
from vadfast.kernels import steps
from vadfast.kernels.torch_ops.noise import normals

CASES = {
    **{noise: {"noise": noise} for noise in NOISES},
    "one_sample": {"samples": 1},
    "one_sample_cell": {"samples": 1, "noise": "cell"},
    "many_samples": {"samples": 9},
    "uncensored": {"censored": False},
    "no_categories": {"classes": ()},
    "only_categories": {"columns": 0, "classes": (4, 1, 2)},
    "linear": {"hidden": ()},
    "deep_relu": {"hidden": (6, 4, 9), "activation": "relu", "skip": False},
}
RULES = {
    "no_prior": {"rule": replace(RULE, prior=False)},
    "fixed_std": {"rule": replace(RULE, learn_std=False)},
    "sgd": {"rule": replace(RULE, adam=False, clip=0.5)},
    "betas": {"rule": replace(RULE, betas=(0.5, 0.8), epsilon=0.01)},
}
TRAINING = {"equal_rows": {"row_weights": None}, "no_optimizer": {"moments": None}}


def cases(options):
    return pytest.mark.parametrize("options", options.values(), ids=options)


def assert_equal(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-10)


def resume(optimizer, parameter, step, m, v):
    """Has torch's Adam keep its moments in `m` and `v`."""
    optimizer.state[parameter] = {"step": torch.tensor(float(step)), "exp_avg": m, "exp_avg_sq": v}


class Oracle:
    """One row at a time. Updates its copy of the problem in place."""

    def __init__(self, problem):
        vars(self).update(in_float64(problem))

    def decode(self, z, weights):
        layout, columns, h = self.layout, len(self.floor), z
        widths = [
            *layout["hidden"],
            columns * (2 if layout["noise"] == "cell" else 1) + sum(layout["classes"]),
        ]
        for depth, width in enumerate(widths):
            last = depth == len(widths) - 1
            if last and depth and layout["skip"]:
                h = torch.cat([h, z], dim=1)
            size = width * h.shape[1]
            h = h @ weights[:size].view(width, -1).T + weights[size : size + width]
            weights = weights[size + width :]
            if not last:
                h = h * (h.sigmoid() if layout["activation"] == "silu" else h > 0)
        mean, h, categories = h[:, :columns], h[:, columns:], []
        for count in layout["classes"]:
            categories.append(Categorical(logits=h[:, :count]))
            h = h[:, count:]
        if layout["noise"] == "fixed":
            return mean, torch.ones_like(mean), categories
        raw = h if layout["noise"] == "cell" else weights.expand_as(mean)
        return mean, self.floor + raw.exp(), categories

    def log_weights(self, row, posterior, weights, prior=True):
        """[K], with the gradient flowing through z but not through q's own parameters. Also eps and z."""
        size, index = posterior.shape[1], torch.tensor([row])
        eps = normals(self.stream, index, self.steps[index], self.samples, size, torch.float64)[:, 0]
        z = posterior[0] + posterior[1].exp() * eps
        total = z.sum(1) * 0
        means, stds, categories = self.decode(z, weights)
        numbers, codes = self.x[row].tensor_split([len(self.floor)])
        for category, code in zip(categories, codes, strict=True):
            if not code.isnan():
                total = total + category.log_prob(code)
        for mean, std, x, (low, high) in zip(means.T, stds.T, numbers, self.limits.T, strict=True):
            if x.isfinite():
                total = total + Normal(mean, std).log_prob(x)
            elif x.isinf():
                total = total + torch.special.log_ndtr((low - mean if x < 0 else mean - high) / std)
        if prior:
            q = Normal(posterior[0].detach(), posterior[1].detach().exp())
            total = total + (Normal(0, torch.ones_like(z)).log_prob(z) - q.log_prob(z)).sum(1)
        return total, eps, z

    def step_row(self, row, factor):
        """Moves the row's posterior. Returns its bound, and that bound's gradient by the weights."""
        rule, state = self.rule, self.table[row]
        posterior, weights = state[0].clone().requires_grad_(), self.weights.clone().requires_grad_()
        log_weights = self.log_weights(row, posterior, weights, rule.prior)[0]
        bound = log_weights.exp().mean().log()
        (d_weights,) = torch.autograd.grad(bound, weights, retain_graph=True)
        # The doubly reparameterised gradient: squared weights on the path derivative.
        (gradient,) = torch.autograd.grad(-log_weights.softmax(0).detach().square() @ log_weights, posterior)
        value, m, v = state[:, : 1 + rule.learn_std]
        value.grad = gradient[: 1 + rule.learn_std]
        if rule.adam:
            optimizer = torch.optim.Adam([value], rule.rate * factor, rule.betas, rule.epsilon)
            resume(optimizer, value, self.steps[row], m, v)
        else:
            optimizer = torch.optim.SGD([value], rule.rate * factor)
            torch.nn.utils.clip_grad_value_([value], rule.clip)
        optimizer.step()
        self.steps[row] += 1
        return bound.detach(), d_weights


@cases(CASES | RULES | TRAINING)
def test_train_step(options):
    problem = step_problem("train_step", batch=8, batch_size=3, **options)
    oracle, bounds, count = Oracle(problem), [], problem["decoder_steps"]
    for batch, factor in zip(oracle.rows.split(3), oracle.schedule.tolist(), strict=True):
        gradient = torch.zeros_like(oracle.weights)
        for row in batch.tolist():
            bound, d_weights = oracle.step_row(row, factor)
            bounds.append(bound)
            gradient -= (
                d_weights * (1 if oracle.row_weights is None else oracle.row_weights[row]) / len(batch)
            )
        if oracle.moments is not None:
            optimizer = torch.optim.Adam([oracle.weights], oracle.decoder_rate * factor)
            resume(optimizer, oracle.weights, count, *oracle.moments)
            oracle.weights.grad, count = gradient, count + 1
            optimizer.step()
    wanted = [torch.stack(bounds), gradient, torch.tensor(count)]
    assert_equal(
        expected("train_step", problem), [*wanted, oracle.table, oracle.steps, oracle.weights, oracle.moments]
    )


@pytest.fixture
def small_chunks(monkeypatch):
    """Two rows at a time for two samples."""
    monkeypatch.setitem(steps._CHUNK_CELLS, "cpu", 4 * 64)


@cases(CASES | RULES)
@pytest.mark.usefixtures("small_chunks")
def test_infer_steps(options):
    problem = step_problem("infer_steps", batch=5, **options)
    oracle = Oracle(problem)
    bounds = [[oracle.step_row(row, f)[0] for f in oracle.schedule.tolist()] for row in oracle.rows.tolist()]
    assert_equal(expected("infer_steps", problem), [torch.tensor(bounds).mean(1), oracle.table, oracle.steps])


@cases(CASES)
@pytest.mark.usefixtures("small_chunks")
def test_weigh_samples(options):
    problem = step_problem("weigh_samples", batch=5, **options)
    oracle, results = Oracle(problem), expected("weigh_samples", problem)
    for place, row in enumerate(oracle.rows.tolist()):
        log_weights, eps, z = oracle.log_weights(row, oracle.table[row, 0], oracle.weights)
        w, (mean, std, categories) = log_weights.softmax(0), oracle.decode(z, oracle.weights)
        moments = torch.stack([w @ eps, w @ eps**2]), torch.stack([w @ mean, w @ (mean**2 + std**2)])
        probabilities = torch.cat([w[:0], *(w @ category.probs for category in categories)])
        wanted = [log_weights.exp().mean().log(), w @ w, *moments, probabilities]
        assert_equal([result[place] for result in results], wanted)


def test_the_evidence_of_a_linear_decoder_tends_to_its_closed_form():
    options = {"hidden": (), "latents": 2, "noise": "fixed", "censored": False, "classes": ()}
    problem = step_problem("weigh_samples", batch=4, samples=20_000, **options)
    problem["table"][:] = 0  # q is the prior
    oracle = Oracle(problem)
    matrix, bias = oracle.weights[:14].view(7, 2), oracle.weights[14:]
    for x, evidence in zip(oracle.x[oracle.rows], expected("weigh_samples", problem)[0], strict=True):
        seen = ~x.isnan()
        covariance = matrix[seen] @ matrix[seen].T + torch.eye(int(seen.sum()))
        exact = torch.distributions.MultivariateNormal(bias[seen], covariance).log_prob(x[seen])
        assert math.isclose(evidence, exact, abs_tol=0.03)
