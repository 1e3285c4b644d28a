"""The bank: latents drawn from the training rows' posteriors, which any row can be scored against at once."""

import math
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from ..kernels.decoder import Decoded, Decoder
from ..kernels.latents import Latents
from ..kernels.likelihood import one_hot, score
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator, uniform
from ..kernels.reference.bank import Attention, Entries
from ..kernels.steps import Problem
from .settings import Settings

_MOST_KEY_CELLS = 3_000_000  # a wide table gets a small bank: there it only finds starting points
_LEAST_ENTRIES, _MOST_ENTRIES_PER_ROW = 512, 64
_MOST_REWEIGHTED_COLUMNS = 12  # with more, few rows are explained by the entries of others
_CHUNK_CELLS = 1 << 21


@dataclass(frozen=True, eq=False)
class Bank:
    z: Tensor  # [entries, latents]
    log_std: Tensor  # [entries, latents] of the q that each came from
    log_weight: Tensor  # [entries] each one's share of the mixture, over an equal share
    hashes: Tensor  # int32 [entries] of the row that each came from

    def parts(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def first(self, entries: int) -> "Bank":
        """The entries are in a random order, so these are a smaller bank."""
        return Bank(*(part[:entries] for part in self.parts()))

    def to(self, device: torch.device) -> "Bank":
        return Bank(*(part.to(device) for part in self.parts()))


def mixed(banks: list[Bank], random: np.random.Generator) -> Bank:
    joined = [torch.cat(each) for each in zip(*(bank.parts() for bank in banks), strict=True)]
    order = torch.from_numpy(random.permutation(len(joined[0]))).to(joined[0].device)
    return Bank(*(part[order] for part in joined))


def bank_size(rows: int, decoder: Decoder, settings: Settings) -> int:
    whole = settings.level.entries * settings.level.members  # more members share the same number
    entries = min(
        whole // max(settings.members, settings.level.members),
        _MOST_KEY_CELLS // (3 * decoder.columns + decoder.logits),
        _MOST_ENTRIES_PER_ROW * rows,
    )
    return max(entries, _LEAST_ENTRIES)


def hash_rows(x: Tensor) -> Tensor:
    """A 31-bit hash of each float64 row, by which a training row knows its own entries."""
    bits = (x + 0.0).nan_to_num_(math.inf).view(torch.int64)  # one pattern for gaps, and one for zeros
    odd = torch.arange(1, 2 * x.shape[1], 2, device=x.device) * 0x2545F4914F6CDD1D  # products wrap
    mixed = (bits ^ (bits >> 32)).mul_(odd)
    return ((mixed ^ (mixed >> 29)).mul_(odd).sum(1) >> 32 & 0x7FFFFFFF).int()


def choose_rows(
    rows: int, decoder: Decoder, row_weights: Tensor | None, settings: Settings, member: int, share: float = 1
) -> np.ndarray:
    """The row behind each entry of these rows' `share`, by systematic sampling on the weights."""
    entries = math.ceil(bank_size(round(rows / share), decoder, settings) * share)
    random = generator(settings.seed, "bank", member)
    order = random.permutation(rows)
    mass = np.cumsum(np.ones(rows) if row_weights is None else row_weights.cpu().numpy()[order], dtype=float)
    points = (np.arange(entries) + random.random()) / entries * mass[-1]
    return order[np.searchsorted(mass, points).clip(max=rows - 1)]


def draw_bank(
    ops: Ops, problem: Problem, owners: Tensor, hashes: Tensor, settings: Settings, member: int
) -> Bank:
    latents = Latents(problem.latents.mean[owners], problem.latents.log_std[owners])
    copies = replace(
        problem,
        x=problem.x[owners],
        latents=latents,
        samples=1 if problem.samples == 1 else 4,  # with K > 1, q is only a proposal
        stream=Stream(derive_key(settings.seed, "entries", member)),
    )
    z = (
        resample(ops, copies, torch.arange(len(owners), device=owners.device))
        if settings.prior
        else latents.mean
    )
    narrow = settings.prior and problem.x.shape[1] <= _MOST_REWEIGHTED_COLUMNS
    log_weight = _reweight(ops, problem, z, owners) if narrow else z.new_zeros(len(z))
    return Bank(z.contiguous(), latents.log_std.contiguous(), log_weight, hashes)


def _reweight(ops: Ops, problem: Problem, z: Tensor, owners: Tensor) -> Tensor:
    """One EM step on the entries' weights: each row hands its share to other rows' entries that explain it.

    A row with gaps can leave entries where no whole row lies, such as between two modes. They lose weight.
    """
    decoder = problem.decoder
    rows, owner, share = owners.unique(return_inverse=True, return_counts=True)
    entry_keys = keys(decoder(z), z.new_zeros(len(z)), decoder)
    asked, row_hashes = queries(problem.x[rows], decoder), torch.arange(len(rows), device=z.device).int()

    def attend(keys: Tensor, key_hashes: Tensor, queries: Tensor, query_hashes: Tensor) -> Attention:
        entries = Entries(keys, z.new_empty(len(keys), 0), key_hashes)
        return ops.bank_attention(entries, queries, query_hashes, z.new_empty(len(queries), 0))

    attention = attend(entry_keys, owner.int(), asked, row_hashes)
    kept = refinement_weight(attention)  # a row that the others explain poorly keeps its own entries
    # The same scores, summed over rows instead. The last feature carries each row's share over its total.
    asked[:, -1] = ((share * (1 - kept)).log() - attention.log_mass).where(kept < 1, -1e30)
    entry_keys[:, -1] = 1
    received = attend(asked, row_hashes, entry_keys, owner.int()).log_mass.exp()
    return (received + kept[owner]).clamp(1e-4, len(z)).log()


def resample(ops: Ops, problem: Problem, rows: Tensor) -> Tensor:
    """One of each row's K samples, chosen by its importance weight: nearly a draw from the true posterior."""
    decoder, parts = problem.decoder, []
    stream = replace(problem.stream, key=derive_key(problem.stream.key, "resampling"))
    chance = uniform(ops, stream, len(problem.x), 1, rows.device)[:, 0]
    for batch in rows.split(max(1, _CHUNK_CELLS // (problem.samples * max(decoder.outputs, 256)))):
        z, log_weight = ops.reparameterize(problem.latents, batch, problem.samples, problem.stream)
        if problem.samples > 1:
            log_weight += score(ops, decoder, problem.x, batch, decoder(z), None).log_lik
        chosen = (log_weight.softmax(0).cumsum(0)[:-1] < chance[batch]).sum(0)
        parts.append(z[chosen, torch.arange(len(batch), device=batch.device)])
    return torch.cat(parts)


def queries(x: Tensor, decoder: Decoder) -> Tensor:
    """[rows, features], such that queries @ keys.T is a row's log-likelihood plus an entry's log weight."""
    x, codes = x.tensor_split([decoder.columns], dim=1)
    exact, (low, high) = x.isfinite(), decoder.limits.isfinite()
    y = x.where(exact, 0)
    squares = y.square()
    if decoder.noise != "cell":  # all entries have the same stds, so these terms need only one feature
        squares = (squares * (-2 * decoder.column_log_std(decoder.weights)).exp()).sum(1, keepdim=True)
    beyond = [x[:, low] == -math.inf, x[:, high] == math.inf]
    return torch.cat(
        [squares, y, exact, *beyond, one_hot(codes, decoder.classes), x.new_ones(len(x), 1)], dim=1
    )


def keys(decoded: Decoded, log_weight: Tensor, decoder: Decoder) -> Tensor:
    """[entries, features]."""
    mean, log_std, log_prob = decoded
    inverse_std, limits = (-log_std).exp().expand_as(mean), decoder.limits
    precision, (low, high) = inverse_std.square(), limits.isfinite()
    by_squares = precision if decoder.noise == "cell" else mean.new_ones(len(mean), 1)
    gaussian = [-0.5 * by_squares, precision * mean, -0.5 * precision * mean.square() - log_std]
    beyond = [((limits[0] - mean) * inverse_std)[:, low], ((mean - limits[1]) * inverse_std)[:, high]]
    return torch.cat([*gaussian, *map(torch.special.log_ndtr, beyond), log_prob, log_weight[:, None]], dim=1)


def refinement_weight(attention: Attention) -> Tensor:
    """[rows] how far to trust refinement over the bank: 0 from an effective 30 entries up, and 1 at one."""
    share = attention.concentration / (attention.concentration + 0.1)
    low, high = 0.25, 1 / 1.1
    return ((share - low) / (high - low)).clamp(0, 1).where(attention.log_mass > -math.inf, 1)
