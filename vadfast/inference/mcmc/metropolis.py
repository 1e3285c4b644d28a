"""Random-walk Metropolis-Hastings over many rows at once, under the prior N(0, I)."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.decoder import Decoder
from ...kernels.likelihood import score
from ...kernels.ops import Ops
from ...kernels.philox import Stream
from ...kernels.randomness import normal

_BEST_ACCEPTANCE = 0.25  # near the best rate for a Gaussian with three or more latents
_NUDGE = 0.01  # of the finite differences, in the prior's stds
_WINDOW_ENDS = (0.15, 0.3, 0.5, 0.85)  # shares of the burn-in. After the last, only the scale adapts.
_EFFECTIVE_SHARE = 0.2  # roughly, of thinned draws while the proposal is still being found


@dataclass(frozen=True, eq=False)
class Target:
    """Each row's posterior, in proportion to p(x | z)^(1 / temperature) N(z; 0, I)."""

    ops: Ops
    decoder: Decoder
    x: Tensor  # [rows, columns], as `Problem.x`
    temperature: Tensor | float = 1.0

    def log_density(self, z: Tensor) -> Tensor:
        """[chains, rows, latents] to [chains, rows], up to a constant."""
        rows = torch.arange(len(self.x), device=z.device)
        log_lik = score(self.ops, self.decoder, self.x, rows, self.decoder(z), None).log_lik
        return (log_lik / self.temperature).sub_(z.square().sum(-1), alpha=0.5)

    def local_root(self, z: Tensor) -> Tensor:
        """[rows, latents, latents] a root of the covariance that the curvature at `z` implies.

        The precision is I plus the Fisher information, averaged over z's chains. That is exact for a linear
        decoder, and elsewhere a shape to start from. Censored cells count as gaps.
        """
        decoder, eye = self.decoder, torch.eye(z.shape[-1], dtype=z.dtype, device=z.device)
        numbers, codes = self.x.tensor_split([decoder.columns], dim=1)
        here, near = decoder(z), decoder(z + _NUDGE * eye[:, None, None])  # near: [latents, chains, rows, .]
        changes = [(near.mean - here.mean) * (-here.log_std).exp() * numbers.isfinite()]
        if decoder.noise == "cell":
            changes.append(math.sqrt(2) * (near.log_std - here.log_std) * numbers.isfinite())
        if decoder.classes:
            seen = (~codes.isnan()).repeat_interleave(torch.tensor(decoder.classes, device=z.device), dim=1)
            changes.append((near.log_prob - here.log_prob) * (0.5 * here.log_prob).exp() * seen)
        slopes = torch.cat(changes, dim=-1).permute(2, 0, 1, 3).flatten(2).double() / _NUDGE
        precision = eye + slopes @ slopes.mT / (len(z) * self.temperature)
        return torch.linalg.solve_triangular(cholesky(precision).mT, eye.double(), upper=True).to(z.dtype)


class Chains:
    """Proposes z + exp(log_scale) root @ eps, which is symmetric, so only the target's ratio decides."""

    def __init__(self, target: Target, z: Tensor, root: Tensor, log_scale: Tensor) -> None:
        self.target = target
        self.z = z  # [chains, rows, latents]
        self.root = root  # [rows, latents, latents]
        self.log_scale = log_scale  # [rows]
        self.log_density = target.log_density(z).nan_to_num(-math.inf, neginf=-math.inf)

    def advance(self, noise: Tensor) -> Tensor:
        """Takes standard normals [steps, chains, rows or 1, latents + 1]. Returns [rows] acceptance rates."""
        moves = torch.einsum(
            "rij,scrj->scri", self.root * self.log_scale.exp()[:, None, None], noise[..., 1:]
        )
        log_uniforms, accepted = torch.special.log_ndtr(noise[..., 0]), []
        for move, log_uniform in zip(moves.contiguous(), log_uniforms, strict=True):
            proposal = self.z + move
            log_density = self.target.log_density(proposal)
            accept = log_density - self.log_density > log_uniform  # false for NaN
            self.z = proposal.where(accept[..., None], self.z)
            self.log_density = log_density.where(accept, self.log_density)
            accepted.append(accept)
        return torch.stack(accepted).sum((0, 1)).to(self.z.dtype) / (len(noise) * len(self.z))

    def tune(self, acceptance: Tensor, gain: float) -> None:
        self.log_scale = self.log_scale + gain * (acceptance - _BEST_ACCEPTANCE)

    def reshape(self, draws: Tensor) -> None:
        """Move the shape towards that of `draws` [draws, chains, rows, latents], as far as they can tell.

        Each chain is centred by itself: the way between two modes is no direction to step in.
        """
        centred = (draws - draws.mean(0)).flatten(0, 1).transpose(0, 1).double()  # [rows, draws, latents]
        count, size = centred.shape[1:]
        root = self.root.double() * (self.log_scale - best_log_scale(size)).exp()[:, None, None]
        trust = count / (count + 2 * size / _EFFECTIVE_SHARE)
        self.root = cholesky((root @ root.mT).lerp(centred.mT @ centred / count, trust)).to(draws.dtype)
        self.log_scale = torch.full_like(self.log_scale, best_log_scale(size))


def best_log_scale(latents: int) -> float:
    """For a Gaussian target and a proposal of its own shape."""
    return math.log(2.38 / math.sqrt(latents))


def thinning(latents: int) -> int:
    """Steps from one draw to the next. A random walk forgets its place in some 3 steps a latent."""
    return min(max(latents, 4), 64)


def cholesky(matrices: Tensor) -> Tensor:
    """Of float64 matrices that rounding may have left singular. NaN carries through."""
    padding = torch.diag_embed(1e-10 * matrices.diagonal(dim1=-2, dim2=-1) + 1e-30)
    return torch.linalg.cholesky_ex(matrices + padding).L


def sample(target: Target, centres: Tensor, draws: int, stream: Stream) -> tuple[Tensor, Tensor]:
    """Runs a chain from near each of `centres` [chains, rows, latents]. All rows see the same noise.

    Returns [draws, chains, rows, latents], and [rows] acceptance rates. A burn-in half as long comes first.
    """
    count, rows, size = centres.shape
    steps, burn_in = thinning(size), max(draws // 2, 20)

    def noise(block: int) -> Tensor:
        place = replace(stream, first_row=block * steps)
        return normal(target.ops, place, steps, count * (size + 1), centres.device).view(steps, count, 1, -1)

    # Twice as wide as the posterior seems, so that R-hat can tell whether the chains forget their starts.
    root = target.local_root(centres)
    starts = centres + 2 * (root @ noise(0)[0, ..., 1:, None])[..., 0]
    chains = Chains(target, starts, root, centres.new_full((rows,), best_log_scale(size)))
    path = centres.new_empty(max(draws, burn_in), count, rows, size)

    ends, first = [round(share * burn_in) for share in _WINDOW_ENDS], 0
    for done in range(1, burn_in + 1):
        chains.tune(chains.advance(noise(done)), gain=2 / math.sqrt(done - first))
        path[done - 1] = chains.z
        if done in ends:
            if first:  # the first window holds the way in from the starts
                chains.reshape(path[first:done])
            first = done

    # From here the proposal is fixed, so each chain leaves the posterior exactly invariant.
    acceptance = centres.new_zeros(rows)
    for draw in range(draws):
        acceptance += chains.advance(noise(1 + burn_in + draw))
        path[draw] = chains.z
    lost = ~chains.log_density.isfinite().all(0)
    return path[:draws], (acceptance / draws).masked_fill(lost, math.nan)
