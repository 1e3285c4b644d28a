"""The latent model's stage of a draw on a card. inference/draws.py defines it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.transform import Transform
from ...kernels.torch_ops.quadrature import Curves
from ...kernels.triton.fill import latent_draws as kernels
from ...kernels.triton.fill.tables import table_of
from ...kernels.triton.laplace import Modes, Normals, Rounds
from ...kernels.triton.lists import RowList
from ..draws import SAMPLES
from ..laplace import CONVERGED, MOST_ROUNDS, STEPS
from .chunk import Chunk
from .encoding import Encoded
from .features import query_table, write_features
from .members import CardMember
from .noise import Noise


class _Picks(NamedTuple):
    """Of one draw. Each is [rows]."""

    entry: Tensor
    chance: Tensor  # a uniform, which decides whether to refine it
    log_mass: Tensor
    concentration: Tensor


class LatentDraws:
    def __init__(self, members: list[CardMember], keys: list[int], first_classes: Tensor) -> None:
        first = members[0].member
        self._members, self._queries = members, query_table(first.decoder)
        self._constants = _inverse(first.transform, keys), first_classes

    def __call__(
        self, chunk: Chunk, rows: Encoded, hashes: Tensor, cells: Tensor, draws: range, noise: Noise
    ) -> None:
        """Fills the chosen rows' gaps in `cells` [draws, rows, columns], with the members taking turns."""
        queries, turn = rows.x.new_empty(chunk.rows, self._queries.shape[1]), len(self._members)
        write_features(chunk, rows.x, self._queries, rows.chosen, queries)
        for first in draws[:turn]:
            own, member = range(first, draws.stop, turn), self._members[first % turn]
            chances = [noise.uniform("picks", draw, 2) for draw in own]
            for draw, picks in zip(own, _pick(member, queries, hashes, rows.chosen, chances), strict=True):
                latents = member.member.decoder.latent_dim
                z = _draw_latents(
                    member, chunk, rows, picks, noise.normal("refine", draw, 1 + SAMPLES * latents)
                )
                normals = noise.normal("cells", draw, chunk.columns)
                self._draw_cells(member, chunk, rows.chosen, z, normals, cells[draw - draws.start])

    def _draw_cells(
        self, member: CardMember, chunk: Chunk, chosen: RowList, z: Tensor, noise: Tensor, cells: Tensor
    ) -> None:
        decoder = member.member.decoder
        member.decoder.decode(z, None, outputs := z.new_empty(chunk.rows, decoder.outputs), None)
        chunk.launch(
            kernels.draw_cells,
            *(outputs, decoder.floor.contiguous(), noise, *self._constants, *chosen, cells),
            *(chunk.columns, decoder.columns, decoder.columns + decoder.logits),
        )


def _pick(
    member: CardMember, queries: Tensor, hashes: Tensor, chosen: RowList, chances: list[Tensor]
) -> list[_Picks]:
    """For each draw's `chances`, which are two uniforms for each row."""
    rows = len(queries)
    log_mass, concentration = queries.new_empty(rows), queries.new_empty(rows)
    scales = queries.new_empty(rows, 2)
    member.bank.attend(queries, hashes, queries.new_empty(rows, 0), log_mass, concentration, scales, chosen)
    picked = queries.new_empty(rows, len(chances), dtype=torch.int64)
    uniforms = torch.stack([each[:, 0] for each in chances], dim=1)
    member.bank.pick(queries, hashes, scales, uniforms, picked, chosen)
    entries = picked.T.contiguous()
    return [
        _Picks(entry, each[:, 1], log_mass, concentration)
        for entry, each in zip(entries, chances, strict=True)
    ]


def _draw_latents(member: CardMember, chunk: Chunk, rows: Encoded, picks: _Picks, noise: Tensor) -> Tensor:
    """[rows, latents], set in the chosen rows. `noise` is as `sample_about_modes` takes it."""
    x, count, decoder = rows.x, chunk.rows, member.member.decoder
    latents, padded = decoder.latent_dim, member.decoder.padded_latents
    bank = member.member.bank.z.contiguous()
    is_refined, refined = x.new_empty(count, dtype=torch.int32), chunk.new_lists(1)
    attention = picks.log_mass, picks.concentration, picks.chance
    chunk.launch(
        kernels.choose_redrawn, *attention, *rows.chosen, is_refined, *refined, picks.chance.stride(0)
    )

    found = Modes(x.new_empty(count, decoder.outputs), x.new_empty(count), x.new_empty(count))
    normals = Normals(x.new_empty(count, latents), x.new_empty(count, latents, padded))
    rounds = Rounds(STEPS, MOST_ROUNDS, CONVERGED)
    member.decoder.find_modes(x, bank, picks.entry, refined, rounds, found, normals)

    samples, z = x.new_empty(count * SAMPLES, latents), x.new_empty(count, latents)
    log_ratios, log_lik = x.new_empty(len(samples)), x.new_empty(len(samples))
    sizes = latents, SAMPLES, padded
    chunk.launch(kernels.sample_about_modes, *normals, noise, *refined, samples, log_ratios, *sizes)
    member.decoder.decode(samples, x, None, log_lik)
    weighed = samples, log_ratios, log_lik, noise
    chunk.launch(kernels.choose_latents, is_refined, picks.entry, bank, *weighed, *rows.chosen, z, *sizes)
    return z


def _inverse(transform: Transform, keys: list[int]) -> Tensor:
    curves, (least, most) = Curves._make(transform._curves[0]), transform._curves[1]
    centre = transform.centre.clone()
    centre[keys] = math.nan
    table = kernels.Inverse(
        low_limit=transform.limits[0],
        high_limit=transform.limits[1],
        least_y=curves.furthest[0],
        most_y=curves.furthest[1],
        offset=transform.offset,
        gain=transform.gain,
        least_reach=curves.reach[0],
        most_reach=curves.reach[1],
        scale=transform.scale,
        centre=centre,
        least=least,
        most=most,
        middle=transform.censored.mean(0).where(transform.is_two_valued, math.nan),
    )
    return table_of(table)
