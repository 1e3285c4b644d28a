"""Random cells: multiple imputations of given rows, and whole new rows."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.decoder import Decoded
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import normal, uniform
from ..model.bank import refinement_weight, resample
from ..model.likelihoods import with_drawn_classes, with_noise
from ..model.member import Member

_SAMPLES = 4


def draw_cells(
    member: Member, x: Tensor, hashes: Tensor, draws: range, seed: int, first_row: int, residual_std: Tensor
) -> Iterator[Tensor]:
    """For each of `draws`, float64 [rows, columns] in the user's units. Noise is keyed by draw and row.

    A model with fixed noise has not learned its spread, so it adds noise of `residual_std` [numeric].
    """
    ops, (rows, columns) = member.ops, x.shape

    def stream(purpose: str, draw: int) -> Stream:
        return Stream(derive_key(seed, purpose, draw), first_row)

    def finish(decoded: Decoded, draw: int) -> Tensor:
        transform, noise = member.transform, normal(ops, stream("cells", draw), rows, columns, x.device)
        eps, for_classes = noise.tensor_split([transform.columns], dim=1)
        if member.decoder.noise == "fixed":
            numbers = transform.bound(transform.inverse(decoded.mean) + residual_std * eps)
        else:
            numbers = transform.draw(with_noise(member.decoder, decoded, eps))
        return with_drawn_classes(numbers, member.decoder, decoded.log_prob, for_classes)

    if not member.settings.prior:
        decoded = member.decoder(member.infer_without_bank(x).mean)
        yield from (finish(decoded, draw) for draw in draws)
        return
    if member.encoder is not None:
        for draw in draws:
            z = resample(ops, member.encoded(x, stream("refine", draw)), torch.arange(rows, device=x.device))
            yield finish(member.decoder(z), draw)
        return
    # [rows, draws, 2]: which entry, and whether to refine it
    chance = torch.stack([uniform(ops, stream("picks", draw), rows, 2, x.device) for draw in draws], dim=1)
    attention = member.attend(x, hashes, chance[:, :, 0].contiguous())
    refined = chance[:, :, 1] < refinement_weight(attention)[:, None]
    for i, draw in enumerate(draws):
        picked, coarse = attention.picked[:, i], refined[:, i].nonzero()[:, 0]
        decoded = Decoded._make(part[picked] for part in member.decoded)
        if len(coarse):
            problem = member.refine(x, picked, stream("refine", draw), coarse)
            z = resample(ops, replace(problem, samples=_SAMPLES), coarse)
            for part, better in zip(decoded, member.decoder(z), strict=True):
                part[coarse] = better
        yield finish(decoded, draw)


def sample_rows(members: list[Member], rows: int, seed: int, first_row: int) -> Tensor:
    """float64 [rows, columns] from the prior, with the members taking turns."""
    first = members[0]
    decoder, device = first.decoder, first.bank.z.device
    stream = Stream(derive_key(seed, "sample"), first_row)
    sizes = [decoder.latent_dim, decoder.columns, len(decoder.classes)]
    z, y, for_classes = normal(first.ops, stream, rows, sum(sizes), device).split(sizes, dim=1)
    log_prob = z.new_empty(rows, decoder.logits)
    for member in members:
        turn = slice((member.index - first_row) % len(members), None, len(members))
        if len(z[turn]):
            decoded = member.generator(z[turn].contiguous())
            y[turn], log_prob[turn] = with_noise(decoder, decoded, y[turn]), decoded.log_prob
    return with_drawn_classes(first.transform.draw(y), decoder, log_prob, for_classes)
