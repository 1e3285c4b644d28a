"""Takes out of the banks what would give a training row away."""

import hashlib
import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data.schema import Schema
from ..kernels.interrupts import stop_if_asked
from ..kernels.philox import derive_key
from ..kernels.randomness import generator
from ..model.bank import Bank, are_common, hash_rows
from ..model.member import Member

_PAIRS_AT_ONCE = 1 << 22
_COMMON_SOURCES = 8  # a row is common too if the entries of so many rows decode to it


def without_copies(
    members: list[Member], owners: tuple[Tensor, ...], values: Tensor, schema: Schema
) -> list[Bank]:
    """Drops each entry that decodes to a training row at its recorded precision, unless that row is common.

    `owners` has each member's entries' places in `values` [rows, columns].
    """
    owner, steps = torch.cat(owners), _steps(values)
    rows, entries = (_on_grid(each, values, steps) for each in (values, _decoded(members, schema)))
    # A complete row is looked up among all entries. One with gaps is suspect if its own entries match it.
    hashes = hash_rows(rows)
    is_suspect = torch.isin(hashes, hash_rows(entries))
    is_suspect[owner[~((entries - rows[owner]).abs() > 0).any(1)]] = True
    is_suspect &= ~are_common(hashes)
    kept = torch.ones_like(owner, dtype=torch.bool)
    for part in rows[is_suspect].split(max(1, _PAIRS_AT_ONCE // len(owner))):
        stop_if_asked()
        row, entry = _matches(part, entries)
        sources = ((row * len(rows) + owner[entry]).unique() // len(rows)).bincount(minlength=len(part))
        kept[entry[sources[row] < _COMMON_SOURCES]] = False
    return list(map(_some, (member.bank for member in members), kept.split([*map(len, owners)])))


def without_new_copies(
    old: list[Member], new: list[Member], values: Tensor, schema: Schema, old_rows: int
) -> list[Bank]:
    """The `old` members' banks, for the `new` decoders of an update, whose rows include `values`.

    An entry that just missed its row may hit it under the new decoder, and that row is gone. So an entry that
    now decodes to another row is moved at random, as in a smoothed bootstrap (Silverman and Young, 1987).
    """
    moved = [replace(member, bank=earlier.bank) for member, earlier in zip(new, old, strict=True)]
    steps = _steps(values)  # a few new rows may show too long a one
    steps = steps.clamp(max=1).where((values.nan_to_num() % 1 == 0).all(0), steps)
    each = [_on_grid(_decoded(members, schema), values, steps).nan_to_num_() for members in (old, moved)]
    before, after = torch.cat(each).unique(dim=0, return_inverse=True)[1].chunk(2)
    is_screened = torch.isin(after, before).split([len(member.bank.z) for member in old])
    return [_smoothed(member, kept, old_rows) for member, kept in zip(moved, is_screened, strict=True)]


def _smoothed(member: Member, kept: Tensor, rows: int) -> Bank:
    """The entries that are not `kept` get noise of Scott's bandwidth, in a way that preserves N(0, I)."""
    z = member.bank.z  # [entries, latents]
    bandwidth = rows ** (-1 / (z.shape[1] + 4))
    # The new file lacks the old entries, so its reader cannot draw this noise again and take it off.
    seed = derive_key(member.settings.seed, hashlib.sha256(z.cpu().numpy().tobytes()).hexdigest())
    noise = generator(seed, "smoothed bank", member.index).standard_normal(z.shape)
    smoothed = (z + bandwidth * torch.from_numpy(noise).to(z)) / math.hypot(1, bandwidth)
    return member.bank._replace(z=z.where(kept[:, None], smoothed.half().float()))


def _decoded(members: list[Member], schema: Schema) -> Tensor:
    """[entries, columns] in the user's units."""
    decoded = torch.cat([member.best_guess(member.expectation(member.decoded)) for member in members])
    return schema.snap(decoded, members[0].transform.bounds)


def _on_grid(cells: Tensor, values: Tensor, steps: Tensor) -> Tensor:
    """As whole numbers of `steps` from one of the `values`."""
    return ((cells - values.nanmedian(0).values) / steps).round_()


def _steps(values: Tensor) -> Tensor:
    """[columns] the precision to which each is recorded, as the least difference of two of its values."""
    differences = torch.nn.functional.pad(values.sort(dim=0).values.diff(dim=0), (0, 0, 0, 1))
    return differences.where(differences > 0, torch.inf).amin(0)


def _matches(rows: Tensor, entries: Tensor) -> Tensor:
    """[2, pairs] of a row and an entry that has its observed cells. Both hold whole numbers."""
    x, y = (each.nan_to_num(0, 0, 0).clamp_(-1e6, 1e6) for each in (rows, entries))
    distances = torch.cat([~rows.isnan(), -2 * x], dim=1) @ torch.cat([y.square(), y], dim=1).T
    return (distances == -x.square().sum(1, keepdim=True)).nonzero().T


def _some(bank: Bank, kept: Tensor) -> Bank:
    """If no entry is kept, the prior's centre takes their place."""
    if kept.any():
        return bank.take(kept)
    first = bank.take(slice(1))
    return Bank(0 * first.z, bank.log_std, 0 * first.log_weight, 0 * first.hashes)
