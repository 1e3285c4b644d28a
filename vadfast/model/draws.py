"""Random cells: multiple imputations of given rows, and whole new rows."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.philox import Stream, derive_key
from .bank import coarseness, resample
from .member import Member
from .randomness import normal, uniform

_SAMPLES = 4


def draw_cells(
    member: Member, x: Tensor, tags: Tensor, draws: range, seed: int, first_row: int, residual_std: Tensor
) -> Iterator[Tensor]:
    """For each of `draws`, float64 [rows, columns] in the user's units. Noise is keyed by draw and row.

    A model with fixed noise has not learned its spread, so it adds noise of `residual_std` [columns].
    """
    ops, (rows, columns) = member.ops, x.shape

    def stream(purpose: str, draw: int) -> Stream:
        return Stream(derive_key(seed, purpose, draw), first_row)

    def finish(mean: Tensor, log_std: Tensor, draw: int) -> Tensor:
        eps = normal(ops, stream("cells", draw), rows, columns, x.device)
        if member.decoder.noise == "fixed":
            return member.warp.bound(member.warp.inverse(mean) + residual_std * eps)
        return member.warp.draw(mean + log_std.exp() * eps)

    if not member.settings.prior:
        mean, log_std = member.decoder(member.infer_from_zero(x).mean)
        yield from (finish(mean, log_std, draw) for draw in draws)
        return
    # [rows, draws, 2]: which entry, and whether to refine it
    chance = torch.stack([uniform(ops, stream("picks", draw), rows, 2, x.device) for draw in draws], dim=1)
    attention = member.attend(x, tags, chance[:, :, 0].contiguous())
    refined = chance[:, :, 1] < coarseness(attention)[:, None]
    for i, draw in enumerate(draws):
        picked, coarse = attention.picked[:, i], refined[:, i].nonzero()[:, 0]
        mean, log_std = (part[picked] for part in member.decoded)
        if len(coarse):
            problem = member.refine(x, picked, stream("refine", draw), coarse)
            mean[coarse], log_std[coarse] = member.decoder(
                resample(ops, replace(problem, samples=_SAMPLES), coarse)
            )
        yield finish(mean, log_std, draw)


def sample_rows(members: list[Member], rows: int, seed: int, first_row: int) -> Tensor:
    """float64 [rows, columns] from the prior, with the members taking turns."""
    first = members[0]
    decoder, device = first.decoder, first.bank.z.device
    stream = Stream(derive_key(seed, "sample"), first_row)
    noise = normal(first.ops, stream, rows, decoder.latent_dim + decoder.columns, device)
    z, y = noise.split([decoder.latent_dim, decoder.columns], dim=1)
    for member in members:
        turn = slice((member.index - first_row) % len(members), None, len(members))
        if len(z[turn]):
            mean, log_std = member.generator(z[turn].contiguous())
            y[turn] = mean if decoder.noise == "fixed" else mean + log_std.exp() * y[turn]
    return first.warp.draw(y)
