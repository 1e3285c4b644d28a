"""The baseline for `Model.infer`: Adam on the same model, in plain torch."""

import torch
from torch import Tensor

import vadfast
from vadfast.inference.latents import WEIGHED_SAMPLES, count_starts
from vadfast.inference.optimiser import LatentOptimiser
from vadfast.kernels.latents import Latents
from vadfast.kernels.steps import Problem
from vadfast.model.likelihoods import encode
from vadfast.model.member import evenly

from .eager import log_likelihood


class EagerInference:
    """Starts from the bank, optimises, then weighs samples.

    It is spared the checks and the transform, and each row takes the mean number of steps that Adam needs
    on our kernels, so that the posteriors stay in dense tensors.
    """

    def __init__(self, model: vadfast.Model, table: Tensor) -> None:
        (self.member,) = model._ensemble.members
        self.x, self.starts = encode(self.member.transform, table.double()), count_starts(self.member)
        member, x = self.member, self.x[:512]
        picked, samples = self._pick(x), 1 if member.wide else min(member.settings.samples, 2)
        latents = Latents(member.bank.z[picked], member.bank.log_std)
        x = x.repeat_interleave(self.starts, 0)
        problem = Problem(member.decoder, x, latents, samples, member.shared_stream("infer"))
        LatentOptimiser(member.steps, problem).converge()
        self.steps = int(latents.steps.float().mean())

    def run(self, batch_size: int) -> Tensor:
        """The posterior means."""
        return torch.cat([self._infer(x) for x in self.x.split(batch_size)])

    def _pick(self, x: Tensor) -> Tensor:
        weights = (self.member.likelihood.queries(x) @ self.member.keys.T).softmax(1).cumsum_(1)
        return torch.searchsorted(weights, evenly(x, self.starts)).flatten()

    def _infer(self, x: Tensor) -> Tensor:
        bank, decoder, picked = self.member.bank, self.member.decoder, self._pick(x)
        x = x.repeat_interleave(self.starts, 0)
        x, seen = x.nan_to_num(), (~x.isnan()).float()
        mean, log_std = bank.z[picked], bank.log_std.repeat(len(picked), 1)
        optimizer = torch.optim.Adam([mean, log_std], 0.05, betas=(0.7, 0.9), fused=True)
        for _ in range(self.steps):
            eps, std = torch.randn_like(mean), log_std.exp()
            z = torch.addcmul(mean, std, eps).requires_grad_()
            (dz,) = torch.autograd.grad(log_likelihood(x, seen, *decoder(z)[:2]).sum(), z)
            mean.grad = z.detach() - dz - eps / std
            log_std.grad = mean.grad * eps * std
            optimizer.step()
        eps = torch.randn(WEIGHED_SAMPLES, 1, mean.shape[1], device=x.device)
        z = torch.addcmul(mean, log_std.exp(), eps)  # [samples, rows x starts, latents]
        log_weight = log_likelihood(x, seen, *decoder(z)[:2]) + (0.5 * (eps**2 - z**2) + log_std).sum(-1)
        means = (log_weight.softmax(0)[..., None] * z).sum(0).unflatten(0, (-1, self.starts))
        return ((0.5 * log_weight.logsumexp(0)).view(-1, self.starts, 1).softmax(1) * means).sum(1)
