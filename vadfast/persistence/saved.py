"""A model as one flat record of arrays, which is what its file holds. docs/format.md describes them.

The engine and the ensemble are both built from it. Their kernels trust its shapes, so those are checked here.
"""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..checks import whole_number
from ..data.host_transform import PAIRS, HostTransform
from ..data.schema import Schema
from ..model.history import CURVES, ERRORS
from ..model.route import ENCODER_WIDTHS, Route
from ..model.settings import Settings
from ..rules.constraints import Found
from .arrays import Checker, reading
from .block_checks import check_block
from .lookup_checks import check_lookup
from .migrations import Arrays, Info
from .recorded_types import with_usable_types
from .rules import read_found

# A bank is decoded whole, so a small file could ask for any amount of memory. No fit reaches either of these.
_MOST_DECODED_CELLS, _SMALL_BANK = 1 << 29, 1024


@dataclass(frozen=True, eq=False)
class Saved:
    arrays: Arrays
    info: Info
    settings: Settings
    schema: Schema  # with the context's columns
    transform: HostTransform
    found: tuple[Found, ...]
    history: dict[str, Any]
    route: Route | None

    def part(self, prefix: str) -> Arrays:
        return {
            name.removeprefix(prefix): each for name, each in self.arrays.items() if name.startswith(prefix)
        }


def parsed(arrays: Arrays, info: Info, schema: Schema) -> Saved:
    """For the arrays of a model that is in hand. Those of a file go through `read_saved`."""
    take, columns = Checker(arrays), len(schema.numeric)
    shapes = {each.name: (2, columns) if each.name in PAIRS else (columns,) for each in fields(HostTransform)}
    transform = HostTransform(
        *(take(f"transform.{name}", np.float64, *shape) for name, shape in shapes.items())
    )
    history: dict[str, Any] = {name: arrays[f"history.{name}"].tolist() for name in CURVES}
    history |= {name: take(f"history.{name}", np.float64, len(schema.columns)).copy() for name in ERRORS}
    found, route = read_found(info["found"], arrays["clauses"], schema), info["amortised"]
    settings = Settings(**info["settings"])
    return Saved(arrays, info, settings, schema, transform, found, history, Route(**route) if route else None)


def read_saved(arrays: Arrays, info: Info) -> Saved:
    with reading():
        container = Settings(**info["settings"]).container
        saved = parsed(arrays, info, with_usable_types(Schema.from_json(info["schema"]), container))
        whole_number("rows", info["rows"], 1, 2**53)
        _check_history(saved.history)
        _check_members(saved)
        for index in range(info["blocks"]):
            check_block(saved.part(f"block.{index}."), saved.schema)
        for index in range(info["lookups"]):
            check_lookup(saved.part(f"lookup.{index}."), saved.schema)
        return saved


def _check_members(saved: Saved) -> None:
    """A user's own decoder and an encoder are checked as they are built."""
    take, settings, schema = Checker(saved.arrays), saved.settings, saved.schema
    columns, latents, skip = len(schema.numeric), settings.latent_dim, settings.uses.linear_start
    outputs = columns * (2 if settings.noise == "cell" else 1) + sum(schema.classes)
    widest = max([outputs, *(() if saved.info["own_decoder"] else settings.hidden)])
    take("floor", np.float32, columns)
    for index in range(saved.info["settings"]["members"]):
        if not saved.info["own_decoder"]:
            size = _mlp_size(latents, settings.hidden, outputs, skip) + columns * (settings.noise == "column")
            take(f"{index}.weights", np.float32, size)
        entries = max(1, len(saved.arrays[f"{index}.bank.z"]))
        take(f"{index}.bank.z", np.float32, entries, latents)
        take(f"{index}.bank.log_std", np.float32, latents)
        take(f"{index}.bank.log_weight", np.float32, entries)
        if entries > max(_SMALL_BANK, _MOST_DECODED_CELLS // widest):
            raise ValueError(f"a bank of {entries:,} entries is too large for a decoder {widest:,} wide")
    if saved.route and saved.route.members > settings.member_count:
        raise ValueError("amortised inference needs more members than there are")
    inputs = columns * (2 if settings.uses.encoder_mask else 1) + sum(schema.classes)
    for index in range(saved.route.members if saved.route else 0):
        take(f"{index}.amortised_encoder", np.float32, _mlp_size(inputs, ENCODER_WIDTHS, latents, skip))


def _mlp_size(inputs: int, hidden: tuple[int, ...], outputs: int, skip: bool) -> int:
    layers = zip([inputs, *hidden], [*hidden, outputs], strict=True)
    return sum((before + 1) * after for before, after in layers) + inputs * outputs * bool(skip and hidden)


def _check_history(history: dict[str, Any]) -> None:
    for name, values in history.items():
        if np.ndim(values) != 1 or np.asarray(values).dtype.kind not in "if":
            raise ValueError(f"the history's {name} is not a list of numbers")
    epochs = np.array(history["held_out_epoch"], float)
    if len(epochs) != len(history["held_out_loss"]) or not ((epochs >= 0) & (epochs < 2**31)).all():
        raise ValueError("the history's held-out losses do not each have an epoch")
