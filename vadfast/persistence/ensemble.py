"""A fitted model to the arrays and JSON of its file, and back. docs/format.md describes them."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..inference.amortised import Amortised, empty_network
from ..inference.ensemble import Ensemble
from ..kernels.backends import select
from ..kernels.decoder import Decoder
from ..lookups.lookup import Lookups
from ..model.bank import Bank, unowned
from ..model.decoders import Columns, ModuleDecoder, adopt_module, empty_mlp
from ..model.encoder import Encoder, empty_encoder
from ..model.history import CURVES, ERRORS
from ..model.member import Member
from ..model.route import Route
from ..model.settings import Settings
from ..regressions.stage import Regressions
from ..runtime import choose_device, plain_torch
from .arrays import NARROWED, narrowed, reading
from .lookups import lookup_arrays, read_lookup
from .regressions import read_block, tensors_of
from .rules import pack_found
from .saved import Saved, parsed, read_saved
from .storage import Arrays
from .tensors import Reader, check_module, to_arrays, transform_arrays

_BANK = ("bank.z", "bank.log_std", "bank.log_weight")


@plain_torch()
def pack(ensemble: Ensemble) -> tuple[Arrays, dict[str, Any]]:
    first, amortised, blocks = ensemble.members[0], ensemble.amortised, ensemble.regressions.blocks
    tensors = {"floor": first.decoder.floor}
    for index, encoder in enumerate(amortised.encoders if amortised else ()):
        tensors[f"{index}.amortised_encoder"] = encoder.weights
    arrays = to_arrays(tensors) | transform_arrays(first.transform)
    arrays |= {f"history.{name}": np.array(ensemble.history[name]) for name in (*CURVES, *ERRORS)}
    for member in ensemble.members:
        arrays |= to_arrays(_member_tensors(member), f"{member.index}.")
    for index, block in enumerate(blocks):
        arrays |= to_arrays(tensors_of(block), f"block.{index}.")
    for index, lookup in enumerate(ensemble.lookups.each):
        arrays |= lookup_arrays(lookup, f"lookup.{index}.")
    clauses, found = pack_found(ensemble.found)
    arrays["clauses"] = clauses
    arrays |= {name: narrowed(array) for name, array in arrays.items() if name.endswith(NARROWED)}
    return arrays, {
        "settings": asdict(first.settings),
        "schema": ensemble.schema.to_json(),
        "own_decoder": isinstance(first.decoder, ModuleDecoder),
        "rows": ensemble.rows,
        "amortised": amortised and asdict(amortised.route),
        "blocks": len(blocks),
        "found": found,
        "lookups": len(ensemble.lookups.each),
    }


def _member_tensors(member: Member) -> dict[str, Tensor]:
    decoder, tensors = member.decoder, dict(zip(_BANK, member.bank[:3], strict=True))
    if member.encoder is not None:
        tensors["encoder"] = member.encoder.weights
    if isinstance(decoder, ModuleDecoder):
        return (
            tensors
            | decoder.module.state_dict(prefix="module.")
            | {"raw_std": decoder.raw_stds(decoder.weights)}
        )
    return tensors | {"weights": decoder.weights}


def saved_of(ensemble: Ensemble) -> Saved:
    return parsed(*pack(ensemble), ensemble.schema)


def unpack(
    arrays: Arrays, info: dict[str, Any], module: nn.Module | None, backend: str, device: str | torch.device
) -> Ensemble:
    return ensemble_of(read_saved(arrays, info), module, backend, device)


@plain_torch()
def ensemble_of(saved: Saved, module: nn.Module | None, backend: str, device: str | torch.device) -> Ensemble:
    """`module` is an instance of the user's own decoder, if the model has one."""
    device, schema, settings, info = choose_device(device, backend), saved.schema, saved.settings, saved.info
    ops, take = select(backend, device), Reader(saved.arrays, device)
    with reading():
        check_module("decoder", module, info["own_decoder"])
        transform = take.transform(len(schema.numeric))
        layout = Columns(take("floor", np.float32, transform.columns), transform.limits, schema.classes)
        members = []
        for index in range(info["settings"]["members"]):
            decoder, bank, encoder = _member(take, index, settings, layout, module)
            members.append(Member(index, decoder, bank, transform, settings, ops, encoder))
    blocks = [read_block(saved.part(f"block.{index}."), device) for index in range(info["blocks"])]
    lookups = Lookups(tuple(read_lookup(saved.part(f"lookup.{index}.")) for index in range(info["lookups"])))
    regressions, amortised = (
        Regressions(blocks, schema, ops, device),
        _amortised(take, saved.route, members) if saved.route else None,
    )
    return Ensemble(
        members, schema, saved.history, saved.found, regressions, info["rows"], amortised, lookups
    )


def _member(
    take: Reader, index: int, settings: Settings, layout: Columns, module: nn.Module | None
) -> tuple[Decoder, Bank, Encoder | None]:
    decoder: Decoder
    if module is None:
        decoder = empty_mlp(settings, layout)
        decoder.weights = take(f"{index}.weights", np.float32, decoder.size())
    else:
        raw_std = take(f"{index}.raw_std", np.float32, len(layout.floor) * (settings.noise == "column"))
        decoder = adopt_module(take.module(module, f"{index}.module.", "decoder"), settings, layout, raw_std)
    entries = max(1, len(take.arrays[f"{index}.bank.z"]))
    z = take(f"{index}.bank.z", np.float32, entries, settings.latent_dim)
    log_std = take(f"{index}.bank.log_std", np.float32, settings.latent_dim)
    log_weight = take(f"{index}.bank.log_weight", np.float32, entries)
    bank = Bank(z, log_std, log_weight, unowned(z))
    encoder = empty_encoder(settings, decoder) if settings.inference == "encoder" else None
    if encoder is not None:
        encoder.network.weights = take(f"{index}.encoder", np.float32, encoder.network.size())
    return decoder, bank, encoder


def _amortised(take: Reader, route: Route, members: list[Member]) -> Amortised:
    encoders = [empty_network(member) for member in members[: route.members]]
    for index, encoder in enumerate(encoders):
        encoder.network.weights = take(f"{index}.amortised_encoder", np.float32, encoder.network.size())
    return Amortised(route, members, encoders)
