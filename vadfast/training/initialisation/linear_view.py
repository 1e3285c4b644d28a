"""The table as the linear start sees it: plain numbers for censored cells and contrasts of classes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ...data.ranks import Ranks

_MOST_CONTRASTS = 32  # for one column; its rarer classes wait for the decoder
_CONTRAST_NOISE = 0.04  # so that a rare class, once standardised, does not take a factor for itself
_PRIOR_ROWS = 5  # shrinks a rare class's centre toward 0


class LinearView:
    """Fitted to `sample`, some rows as the kernels take them."""

    def __init__(self, sample: Tensor, limits: Tensor, classes: tuple[int, ...], ranks: Ranks) -> None:
        self.columns, self._limits, self._total = limits.shape[1], limits, ranks.sum
        self._codes = sample[:, self.columns :].T
        self._counts = [
            ranks.sum(codes[~codes.isnan()].long().bincount(minlength=count)).float()
            for codes, count in zip(self._codes, classes, strict=True)
        ]
        self._contrasts = [_contrasts(counts) for counts in self._counts]
        self.features = self.columns + sum(each.shape[1] for each in self._contrasts)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, features], with NaN in the gaps."""
        numbers = x[:, : self.columns].clamp(*self._limits)  # a censored cell lies at its limit
        if not self._contrasts:
            return numbers
        codes = x[:, self.columns :].nan_to_num(-1).long().T
        return torch.cat([numbers, *(each[c] for each, c in zip(self._contrasts, codes, strict=True))], dim=1)

    def unseen_variance(self) -> Tensor:
        """[features] added to the variances that the view shows."""
        return functional.pad(
            self._limits.new_zeros(self.columns), (0, self.features - self.columns), value=_CONTRAST_NOISE
        )

    def discriminants(self, z: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        """Logits linear in z, from the sample's posteriors: weights [logits, latents] and biases [logits].

        They are exact if each class's latents are Gaussian, with one covariance for a column's classes.
        """
        weights, biases, total = [z[:0]], [z[:0, 0]], self._total
        blur = (total((2 * log_std).exp().sum(0)) / total(z.new_tensor(len(z))) + 0.1).diag()
        for codes, counts in zip(self._codes, self._counts, strict=True):
            member = (codes[:, None] == torch.arange(len(counts), device=z.device)).float()  # [rows, classes]
            seen = member.sum(1, keepdim=True)
            overall = total((seen * z).sum(0)) / (counts.sum() + _PRIOR_ROWS)
            centres = total(member.T @ (z - overall)) / (counts[:, None] + _PRIOR_ROWS)
            within = (z - overall - member @ centres) * seen
            weight = torch.linalg.solve(total(within.T @ within) / (counts.sum() + 1) + blur, centres.T).T
            weights.append(weight)
            biases.append((counts + 0.5).log() - (weight * (overall + centres / 2)).sum(1))
        return torch.cat(weights), torch.cat(biases)


def _contrasts(counts: Tensor) -> Tensor:
    """[classes + 1, contrasts], whose last row, for a gap, is NaN. Each sets a class against all rarer ones.

    Unlike one-hot columns these are uncorrelated, so no factor is spent on a column's own classes.
    """
    order = counts.argsort(descending=True, stable=True)
    ranked, count = counts[order] + 0.5, min(max(len(counts) - 1, 1), _MOST_CONTRASTS)
    share = (ranked / ranked.flip(0).cumsum(0).flip(0))[:count]  # of each class, among it and the rarer
    rank, step = order.argsort()[:, None], torch.arange(count, device=counts.device)
    table = 2 * ((rank == step).float() - share * (rank >= step))  # an even split has variance 1
    return torch.cat([table, table.new_full((1, count), math.nan)])
