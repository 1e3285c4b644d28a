"""The latent model's random cells: multiple imputations of given rows, and whole new rows."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.decoder import Decoded
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import normal, uniform
from ..model.bank import refinement_weight
from ..model.likelihoods import decode
from ..model.member import Member
from . import laplace
from .latents import resample, without_bank

SAMPLES = 8  # of which importance resampling takes one


def draw_cells(
    member: Member,
    x: Tensor,
    hashes: Tensor,
    wanted: Tensor,
    draws: range,
    seed: int,
    first_row: int,
    residual_std: Tensor,
) -> Iterator[Tensor]:
    """For each of `draws`, float64 [rows, columns] in the user's units. Noise is keyed by draw and row.

    Only the `wanted` rows, given by their places, are sure to be drawn from their own posteriors.
    A model with fixed noise has not learned its spread, so it adds noise of `residual_std` [numeric].
    """
    transform, numeric = member.transform, slice(member.transform.columns)

    def streams(purpose: str) -> list[Stream]:
        return [Stream(derive_key(seed, purpose, draw), first_row) for draw in draws]

    each = _decoded_draws(member, x, hashes, wanted, streams("picks"), streams("refine"))
    for decoded, stream in zip(each, streams("cells"), strict=True):
        eps = normal(member.ops, stream, len(x), x.shape[1], x.device)
        cells = decode(transform, member.likelihood.draw(decoded, eps))
        if member.decoder.noise == "fixed":
            cells[:, numeric] = transform.bound(
                transform.inverse(decoded.mean) + residual_std * eps[:, numeric]
            )
        yield cells


def _decoded_draws(
    member: Member,
    x: Tensor,
    hashes: Tensor,
    wanted: Tensor,
    for_picks: list[Stream],
    for_latents: list[Stream],
) -> Iterator[Decoded]:
    """The decoder at one draw of each row's latents, for each pair of streams."""
    ops, decoder = member.ops, member.decoder
    if not member.settings.uses.prior:
        problem = without_bank(member, x, member.shared_stream("infer"))
        yield from [decoder(problem.latents.mean)] * len(for_latents)
    elif member.encoder is not None:
        for stream in for_latents:
            problem = without_bank(member, x, stream)
            yield decoder(resample(ops, problem, problem.all_rows()))
    else:
        # [rows, draws, 2]: which entry to take, and whether to refine it
        chance = torch.stack([uniform(ops, stream, len(x), 2, x.device) for stream in for_picks], dim=1)
        attention = member.attend(x[wanted], hashes[wanted], chance[wanted, :, 0].contiguous())
        picks = attention.picked.new_zeros(chance.shape[:2]).index_copy_(0, wanted, attention.picked)
        refined = torch.zeros_like(picks, dtype=torch.bool)
        refined[wanted] = chance[wanted, :, 1] < refinement_weight(attention)[:, None]
        latents = member.bank.z[picks]  # [rows, draws, latents]
        for block in laplace.row_blocks(member, len(x), len(for_latents)):
            streams = [replace(stream, first_row=stream.first_row + block.start) for stream in for_latents]
            _refine(member, x[block], picks[block], refined[block], streams, latents[block])
        for picked, is_refined, z in zip(picks.T, refined.T, latents.unbind(1), strict=True):
            decoded = Decoded._make(part[picked] for part in member.decoded)
            if len(rows := is_refined.nonzero()[:, 0]):
                for part, better in zip(decoded, decoder(z[rows]), strict=True):
                    part[rows] = better
            yield decoded


def _refine(
    member: Member, x: Tensor, picks: Tensor, refined: Tensor, streams: list[Stream], latents: Tensor
) -> None:
    """Where `refined` [rows, draws] is true, draws `latents` anew about the mode that the pick leads to.

    The bank is too coarse for such a row, so its draws pick only a few entries. Each is optimised once.
    """
    if not refined.any():
        return
    entries, size = len(member.bank.z), member.decoder.latent_dim
    pairs, places = (refined.nonzero()[:, 0] * entries + picks[refined]).unique(return_inverse=True)
    mode = laplace.find_modes(member, x[pairs // entries], member.bank.z[pairs % entries])
    spread, places = laplace.covariance_root(mode), picks.masked_scatter(refined, places)
    for draw, stream in enumerate(streams):
        if not len(rows := refined[:, draw].nonzero()[:, 0]):
            continue
        noise = normal(member.ops, stream, len(x), 1 + SAMPLES * size, x.device)[rows]
        eps, own = noise[:, 1:].unflatten(1, (-1, size)), places[rows, draw]
        samples, weight = laplace.weighted_samples(member, x[rows], mode.z[own], spread[own], eps)
        chosen = (weight.cumsum(1)[:, :-1] < torch.special.ndtr(noise[:, :1])).sum(1)
        latents[rows, draw] = samples[torch.arange(len(rows), device=x.device), chosen]


def sample_rows(members: list[Member], rows: int, seed: int, first_row: int) -> Tensor:
    """float64 [rows, columns] from the prior, with the members taking turns."""
    first, stream = members[0], Stream(derive_key(seed, "sample"), first_row)
    sizes = [first.decoder.latent_dim, first.decoder.columns + len(first.decoder.classes)]
    z, x = normal(first.ops, stream, rows, sum(sizes), first.bank.z.device).split(sizes, dim=1)
    for member in members:
        turn = slice((member.index - first_row) % len(members), None, len(members))
        if len(z[turn]):
            x[turn] = member.likelihood.draw(member.generator(z[turn].contiguous()), x[turn])
    return decode(first.transform, x)
