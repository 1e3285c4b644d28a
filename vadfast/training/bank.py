"""Draws a member's bank from its training rows' posteriors."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..inference.latents import resample
from ..kernels.decoder import Decoder
from ..kernels.latents import Latents
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator
from ..kernels.steps import Problem
from ..kernels.torch_ops.bank import Attention, Entries
from ..model.bank import Bank, refinement_weight
from ..model.likelihoods import Likelihood
from ..model.settings import Settings

_MOST_CELLS = 190_000  # numbers and classes; a wide table gets a small bank, which only finds starting points
_LEAST_ENTRIES, _MOST_ENTRIES_PER_ROW = 64, 64
_MOST_HALF = torch.finfo(torch.float16).max
_CANDIDATES = 4  # for each entry, since with K > 1 a posterior is only a proposal
_MOST_REWEIGHTED_COLUMNS = 12  # with more, few rows are explained by the entries of others


def bank_size(rows: int, decoder: Decoder, settings: Settings) -> int:
    whole = settings.level.entries * settings.level.members  # more members share the same number
    entries = min(
        whole // max(settings.member_count, settings.level.members),
        _MOST_CELLS // (decoder.columns + decoder.logits),
        _MOST_ENTRIES_PER_ROW * rows,
    )
    return max(entries, _LEAST_ENTRIES)


def choose_rows(rows: int, decoder: Decoder, settings: Settings, member: int, share: float = 1) -> np.ndarray:
    """The row behind each entry of these rows' `share` of the bank. All rows get about as many."""
    entries = math.ceil(bank_size(round(rows / share), decoder, settings) * share)
    return generator(settings.seed, "bank", member).permutation(rows)[np.arange(entries) * rows // entries]


def draw_bank(
    ops: Ops, problem: Problem, owners: Tensor, hashes: Tensor, settings: Settings, member: int
) -> Bank:
    latents = Latents(problem.latents.mean[owners], problem.latents.log_std[owners])
    copies = replace(
        problem,
        x=problem.x[owners],
        latents=latents,
        samples=1 if problem.samples == 1 else _CANDIDATES,
        stream=Stream(derive_key(settings.seed, "entries", member)),
    )
    z = resample(ops, copies, copies.all_rows()) if settings.uses.prior else latents.mean
    if settings.uses.prior:  # half precision halves the model's file, and is far finer than any posterior
        z = z.clamp(-_MOST_HALF, _MOST_HALF).half().float()
    narrow = settings.uses.prior and problem.x.shape[1] <= _MOST_REWEIGHTED_COLUMNS
    log_weight = _reweight(ops, problem, z, owners) if narrow else z.new_zeros(len(z))
    return Bank(z.contiguous(), latents.log_std.mean(0), log_weight, hashes)


def _reweight(ops: Ops, problem: Problem, z: Tensor, owners: Tensor) -> Tensor:
    """One EM step on the entries' weights: each row hands its share to other rows' entries that explain it.

    A row with gaps can leave entries where no whole row lies, such as between two modes. They lose weight.
    """
    decoder, likelihood = problem.decoder, Likelihood(problem.decoder)
    rows, owner, share = owners.unique(return_inverse=True, return_counts=True)
    entry_keys = likelihood.keys(decoder(z), z.new_zeros(len(z)))
    asked, row_hashes = likelihood.queries(problem.x[rows]), torch.arange(len(rows), device=z.device).int()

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
