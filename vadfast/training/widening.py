"""Makes room in a fitted model for an update's new categories, and for values beyond the old ranges."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data.schema import Schema
from ..data.table import Table
from ..data.tensors import read_tensor
from ..data.transform import Transform
from ..inference.amortised import empty_network
from ..inference.ensemble import Ensemble
from ..kernels.decoder import Mlp
from ..model.member import Member
from ..regressions.features import credible_range
from ..regressions.widening import with_classes, with_ranges, without_evidence

_ENTRIES = 1024  # of the bank, which give the classes' shares
_WILD_SHARE = 0.05  # so many of the new cells are no errors, however far out they lie


def widened(old: Ensemble, table: Table, rows: int, is_novel: bool) -> Ensemble:
    """`table` is a sample of so many new `rows`. Its schema is the model's, with any new categories last.

    If `is_novel`, so many rows have a new category that its column's weights must be found anew.
    """
    schema, values = table.schema, read_tensor(table, slice(None)).to(old.device)
    shares = {}
    for column, (before, after) in enumerate(
        zip(old.schema.classes, schema.classes, strict=True), len(schema.numeric)
    ):
        codes = values[:, column][~values[:, column].isnan()].long()
        counts = codes.bincount(minlength=after)[before:].clamp(min=1)
        shares[column] = counts / (len(codes) + 1) * rows / (rows + old.rows)
    ends = _ends(values[:, : old.transform.columns], old.transform)
    ends[:, schema.keys] = math.nan
    transform = old.transform.widened(ends)

    members = [
        replace(_with_classes(each, schema, list(shares.values())), transform=transform)
        for each in old.members
    ]
    blocks = [
        with_ranges(with_classes(each, schema, shares), ends, transform) for each in old.regressions.blocks
    ]
    blocks = [without_evidence(each, [c for c in shares if is_novel and len(shares[c])]) for each in blocks]
    amortised = old.amortised
    if amortised:
        encoders = [empty_network(member) for member in members[: len(amortised.encoders)]]
        for encoder, earlier in zip(encoders, amortised.encoders, strict=True):
            _take_inputs(encoder.network, earlier.network, _places(old.schema, schema))
        amortised = replace(amortised, members=members, encoders=encoders)
    regressions = replace(old.regressions, blocks=blocks, schema=schema)
    return replace(old, members=members, schema=schema, regressions=regressions, amortised=amortised)


def _ends(numbers: Tensor, transform: Transform) -> Tensor:
    """[2, columns] of the cells that are not wild, and NaN for a column that has none."""
    ordered, counts = numbers.sort(0).values, (~numbers.isnan()).sum(0, keepdim=True)  # gaps come last
    tail = (_WILD_SHARE * counts).ceil().long()
    places = torch.cat([tail, counts - 1 - tail]).clamp(0, len(numbers) - 1)
    bulk = ordered.gather(0, places).where(counts > 2 * tail, math.nan)
    low, high = credible_range(transform.training_range(), transform.spread)
    cells = torch.cat([numbers.where((low <= numbers) & (numbers <= high), math.nan), bulk])
    ends = torch.stack([cells.nan_to_num(math.inf).amin(0), cells.nan_to_num(-math.inf).amax(0)])
    return ends.where(ends.isfinite() & (transform.scale > 0), math.nan)


def _places(old: Schema, new: Schema) -> list[int]:
    """Where the old numbers and classes are among the new ones."""
    starts = np.cumsum([len(new.numeric), *new.classes])[:-1]
    by_column = (range(start, start + count) for start, count in zip(starts, old.classes, strict=True))
    return [*range(len(new.numeric)), *(place for each in by_column for place in each)]


def _with_classes(member: Member, schema: Schema, shares: list[Tensor]) -> Member:
    """A new class starts as its share of the column's likeliest one."""
    old = member.decoder
    if old.classes == schema.classes or not isinstance(old, Mlp):
        return member
    *inner, (matrix, bias) = old.layers(old.weights)
    outputs = torch.cat([matrix, bias[:, None]], dim=1)
    numbers, *columns, stds = outputs.split(
        [old.columns, *old.classes, len(outputs) - old.columns - old.logits]
    )
    chances = old(member.bank.z[:_ENTRIES]).log_prob.exp().mean(0).split(list(old.classes))
    for index, (own, share, chance) in enumerate(zip(columns, shares, chances, strict=True)):
        added = own[chance.argmax()].repeat(len(share), 1)
        added[:, -1] += (share / chance.max()).log()
        columns[index] = torch.cat([own, added])
    outputs = torch.cat([numbers, *columns, stds])
    parts = (
        *(each for layer in inner for each in layer),
        outputs[:, :-1],
        outputs[:, -1],
        old.raw_stds(old.weights),
    )
    decoder = replace(old, classes=schema.classes, weights=torch.cat([each.flatten() for each in parts]))
    return replace(member, decoder=decoder)


def _take_inputs(new: Mlp, old: Mlp, places: list[int]) -> None:
    """Gives an encoder the `old` one's weights. It sees a new class as it does a gap."""
    new.weights = old.weights.new_zeros(new.size())
    flags = old.latent_dim - len(places)  # of the gaps, which come last
    inputs = torch.tensor(
        [*places, *range(new.latent_dim - flags, new.latent_dim)], device=old.weights.device
    )
    for layer, ((matrix, bias), earlier) in enumerate(
        zip(new.layers(new.weights), old.layers(old.weights), strict=True)
    ):
        bias.copy_(earlier[1])
        reads_inputs = layer == 0 or (new.skip and layer == len(new.hidden))
        hidden = matrix.shape[1] - new.latent_dim * reads_inputs
        matrix[:, :hidden] = earlier[0][:, :hidden]
        if reads_inputs:
            matrix[:, hidden + inputs] = earlier[0][:, hidden:]
