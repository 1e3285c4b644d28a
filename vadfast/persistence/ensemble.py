"""Members to named arrays and back. The kernels trust shapes, so every one is checked on the way in."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..checks import whole_number
from ..data.schema import Schema
from ..data.transform import Transform
from ..inference.amortised import Amortised, Route, empty_network
from ..inference.ensemble import Ensemble
from ..kernels.decoder import Decoder
from ..kernels.ops import Ops
from ..model.bank import Bank
from ..model.decoders import Columns, ModuleDecoder, adopt_module, empty_mlp
from ..model.dependencies import Dependencies
from ..model.encoder import empty_encoder
from ..model.member import Member
from ..model.settings import Settings
from ..regressions.stage import Regressions
from ..training.history import CATEGORICAL_ERRORS, CURVES, NUMERIC_ERRORS
from .legacy import CalibratedEnsemble, upgraded
from .recorded_types import with_usable_types
from .regressions import block_sizes, block_tensors, read_block
from .storage import Arrays
from .validation import check_history, check_member

_PAIRS = ("reach", "censored", "bounds")  # the transform's [2, columns] fields
_BANK = ("bank.z", "bank.log_std", "bank.log_weight", "bank.tags")
_ERRORS = NUMERIC_ERRORS + CATEGORICAL_ERRORS


def _transform_key(field: str) -> str:
    return f"warp.{'fence' if field == 'clip' else field}"


def transform_tensors(transform: Transform) -> dict[str, Tensor]:
    return {_transform_key(field.name): getattr(transform, field.name) for field in fields(Transform)}


def to_arrays(tensors: dict[str, Tensor]) -> Arrays:
    return {name: np.array(value.cpu().numpy(), order="C") for name, value in tensors.items()}


@dataclass(frozen=True)
class Reader:
    """Gives an array as a tensor, if it has the type and shape that are asked for."""

    arrays: Arrays
    device: torch.device

    def __call__(self, name: str, dtype: type, *shape: int) -> Tensor:
        array = self.arrays[name]
        if array.dtype != dtype or array.shape != shape:
            raise ValueError(
                f"{name} is {array.dtype} {array.shape}, where {np.dtype(dtype)} {shape} belongs"
            )
        if dtype is np.float32 and not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")
        return torch.tensor(array, device=self.device)

    def transform(self, columns: int) -> Transform:
        shapes = {
            field.name: (2, columns) if field.name in _PAIRS else (columns,) for field in fields(Transform)
        }
        return Transform(
            **{name: self(_transform_key(name), np.float64, *shape) for name, shape in shapes.items()}
        )


def pack(ensemble: Ensemble) -> tuple[Arrays, dict[str, Any]]:
    first = ensemble.members[0]
    tensors = transform_tensors(first.transform) | {
        "floor": first.decoder.floor,
        "lookups": ensemble.dependencies.rules,
    }
    if isinstance(ensemble, CalibratedEnsemble):
        tensors["sharpness"] = ensemble.calibration
    for member in ensemble.members:
        decoder = member.decoder
        own = dict(zip(_BANK, member.bank, strict=True))
        if isinstance(decoder, ModuleDecoder):
            own |= {f"module.{name}": value for name, value in decoder.module.state_dict().items()}
            own["raw_std"] = decoder.raw_stds(decoder.weights)
        else:
            own["weights"] = decoder.weights
        if member.encoder is not None:
            own["encoder"] = member.encoder.weights
        tensors |= {f"{member.index}.{name}": value for name, value in own.items()}
    for index, encoder in enumerate(ensemble.amortised.encoders if ensemble.amortised else ()):
        tensors[f"{index}.starter"] = encoder.weights
    for index, block in enumerate(ensemble.regressions.blocks):
        tensors |= {f"block.{index}.{name}": value for name, value in block_tensors(block).items()}
    arrays = to_arrays(tensors)
    arrays |= {f"history.{name}": np.array(ensemble.history[name]) for name in (*CURVES, *_ERRORS)}
    return arrays, {
        "settings": asdict(first.settings),
        "schema": ensemble.schema.to_json(),
        "own_decoder": isinstance(first.decoder, ModuleDecoder),
        "rows": ensemble.rows,
        "shortcut": ensemble.amortised and asdict(ensemble.amortised.route),
        "blocks": list(map(block_sizes, ensemble.regressions.blocks)),
    }


def unpack(
    arrays: Arrays, info: dict[str, Any], module: nn.Module | None, ops: Ops, device: torch.device
) -> Ensemble:
    def read_member(index: int) -> Member:
        decoder: Decoder
        if module is None:
            decoder = empty_mlp(settings, layout)
            decoder.weights = take(f"{index}.weights", np.float32, decoder.size())
        else:
            raw_std = take(f"{index}.raw_std", np.float32, columns * (settings.noise == "column"))
            decoder = adopt_module(
                filled(module, arrays, f"{index}.module.", "decoder"), settings, layout, raw_std
            )
        entries = max(1, len(arrays[f"{index}.bank.tags"]))
        z, log_std = (
            take(f"{index}.bank.{name}", np.float32, entries, settings.latent_dim)
            for name in ("z", "log_std")
        )
        log_weight = take(f"{index}.bank.log_weight", np.float32, entries)
        bank = Bank(z, log_std, log_weight, take(f"{index}.bank.tags", np.int32, entries))
        encoder = empty_encoder(settings, decoder) if settings.inference == "encoder" else None
        if encoder is not None:
            encoder.network.weights = take(f"{index}.encoder", np.float32, encoder.network.size())
        return Member(index, decoder, bank, transform, settings, ops, encoder)

    def read_amortised(route: Route) -> Amortised:
        encoders = [empty_network(member) for member in members[: route.members]]
        for index, encoder in enumerate(encoders):
            encoder.network.weights = take(f"{index}.starter", np.float32, encoder.network.size())
        return Amortised(route, members, encoders)

    with reading():
        if info["own_decoder"] and module is None:
            raise ModuleError(
                "this model was fitted with a decoder of your own; pass an instance as decoder="
            )
        if not info["own_decoder"] and module is not None:
            raise ModuleError("this model has the built-in decoder; leave decoder= out")
        arrays, info = upgraded(arrays, info)
        take = Reader(arrays, device)
        settings, schema = Settings(**info["settings"]), Schema.from_json(info["schema"])
        schema = with_usable_types(schema, settings.container)
        columns, width = len(schema.numeric), len(schema.columns)
        transform = take.transform(columns)
        layout = Columns(take("floor", np.float32, columns), transform.limits, schema.classes)
        history: dict[str, Any] = {name: arrays[f"history.{name}"].tolist() for name in CURVES}
        history |= {name: take(f"history.{name}", np.float64, width).cpu().numpy() for name in _ERRORS}
        members = [read_member(index) for index in range(info["settings"]["members"])]
        check_history(history)
        for member in members:
            check_member(member)
        dependencies = Dependencies(take("lookups", np.float64, len(arrays["lookups"]), 5))
        dependencies.check(columns, schema.classes)
        rows = whole_number("rows", info["rows"], 1, 2**53)
        amortised = read_amortised(Route(**info["shortcut"])) if info["shortcut"] else None
        blocks = [read_block(take, f"block.{i}.", sizes, schema) for i, sizes in enumerate(info["blocks"])]
        parts = (
            members,
            schema,
            history,
            dependencies,
            Regressions(blocks, schema, ops, device),
            rows,
            amortised,
        )
        if (
            "sharpness" in arrays
            and (calibration := take("sharpness", np.float64, 2, columns))[0].lt(1).any()
        ):
            return CalibratedEnsemble(*parts, calibration=calibration)
        return Ensemble(*parts)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Whatever fails on a file's contents means that it is damaged."""
    try:
        yield
    except ModuleError:
        raise
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"the saved model is damaged: {error!r}") from error


class ModuleError(ValueError):
    """The file is sound, but the module passed with it does not suit it."""


def filled(module: nn.Module, arrays: Arrays, prefix: str, argument: str) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise ModuleError(f"{argument} must be an instance of torch.nn.Module, not {module!r}")
    module = copy.deepcopy(module).float()
    state = {
        name.removeprefix(prefix): torch.tensor(array)
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ModuleError(
            f"{argument} is not like the one that the model was fitted with: {error}"
        ) from error
    return module
