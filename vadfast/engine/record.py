"""A saved model as the engine takes it: the same arrays, and the few that follow from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..model.history import NUMERIC_ERRORS
from ..model.route import ENCODER_ACTIVATION, ENCODER_WIDTHS
from ..persistence.migrations import Arrays
from ..persistence.saved import Saved

Record = dict[str, Any]  # of arrays, numbers, text, and lists or records of those

_TRANSFORM = "centre scale gain offset curved clip censored bounds limits furthest curves curve_ends"


def is_covered(saved: Saved) -> bool:
    """The engine has the built-in decoder, and inference from a bank."""
    settings = saved.settings
    return settings.uses.prior and settings.inference != "encoder" and not saved.info["own_decoder"]


def model_record(saved: Saved) -> Record:
    return {
        "columns": _columns(saved),
        "members": [_member(saved, index) for index in range(saved.info["settings"]["members"])],
        "amortised": saved.route and vars(saved.route) | {"encoders": _encoders(saved, saved.route.members)},
        "blocks": _blocks(saved),
        "lookups": [saved.part(f"lookup.{index}.") for index in range(saved.info["lookups"])],
    }


def ragged(parts: Sequence[Sequence[float] | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """All the numbers, and where each part begins among them."""
    return np.concatenate([np.empty(0), *parts]), np.cumsum([0, *map(len, parts)], dtype=np.int64)


def _columns(saved: Saved) -> Record:
    schema, transform = saved.schema, saved.transform
    found, errors = schema.codes_within(transform.bounds), saved.history[NUMERIC_ERRORS[0]][schema.numeric]
    codes, code_starts = ragged([found.get(index, ()) for index in range(len(schema.numeric))])
    return {name: np.ascontiguousarray(getattr(transform, name)) for name in _TRANSFORM.split()} | {
        "reach": transform.curved_reach,
        "is_two_valued": transform.is_two_valued,
        "least_positive": transform.least_positive,
        "residual_std": np.where(np.isnan(errors), transform.spread, errors),
        "classes": np.array(schema.classes, np.int32),
        "is_key": np.array([column.is_key for column in schema.row_columns]),
        "spacing": schema.spacings,
        "codes": codes,
        "code_starts": code_starts,
    }


def _member(saved: Saved, index: int) -> Record:
    settings, arrays = saved.settings, saved.part(f"{index}.")
    decoder = {
        "weights": arrays["weights"],
        "floor": saved.arrays["floor"],
        "limits": saved.transform.limits,
        "hidden": np.array(settings.hidden, np.int32),
        "classes": np.array(saved.schema.classes, np.int32),
        "latents": settings.latent_dim,
        "activation": settings.activation,
        "skip": settings.uses.linear_start and bool(settings.hidden),
        "noise": settings.noise,
    }
    return {"decoder": decoder, "z": _single(arrays["bank.z"]), "log_weight": arrays["bank.log_weight"]}


def _encoders(saved: Saved, count: int) -> list[Record]:
    """Each is a decoder whose latents are a row's features, and whose columns are the latents."""
    size = saved.settings.latent_dim
    shared = {
        "floor": np.ones(size, np.float32),
        "limits": np.repeat(np.array([[-np.inf], [np.inf]], np.float32), size, axis=1),
        "hidden": np.array(ENCODER_WIDTHS, np.int32),
        "classes": np.empty(0, np.int32),
        "latents": 2 * len(saved.schema.numeric) + sum(saved.schema.classes),
        "activation": ENCODER_ACTIVATION,
        "skip": saved.settings.uses.linear_start,
        "noise": "fixed",
    }
    return [shared | {"weights": saved.arrays[f"{index}.amortised_encoder"]} for index in range(count)]


def _blocks(saved: Saved) -> list[Record]:
    blocks = [saved.part(f"block.{index}.") for index in range(saved.info["blocks"])]
    is_done, records = np.ones(len(saved.schema.modelled), bool), []
    for block in blocks:
        is_done[block["features.column"][block["is_own"]]] = False
    for block in blocks:
        records.append(_block(block, is_done[block["features.column"]]))
        is_done[block["features.column"][block["is_own"]]] = True
    return records


def _block(block: Arrays, is_done: np.ndarray) -> Record:
    order = _sweep_order(block, is_done)
    covariance = block["normal.covariance"][np.ix_(order, order)]
    inverse_root = np.linalg.inv(np.linalg.cholesky(block["normal.covariance"]))[:, order]
    derived = {
        "features": {
            name.partition(".")[2]: each for name, each in block.items() if name.startswith("features.")
        },
        "is_done": is_done,
        "place": order.argsort().astype(np.int64),
        "normal.mean": block["normal.mean"][order],
        "normal.covariance": np.ascontiguousarray(covariance),
        "normal.precision": np.ascontiguousarray(inverse_root.T @ inverse_root),
        "keys.starts": np.append(block["keys.starts"], len(block["keys.effects"])),
        "networks.weights": _single(block["networks.weights"]),
        "forest.splits.thresholds": _half_order(block["forest.splits.thresholds"]),
        "forest.leaves": block["forest.leaves"].astype(np.float16, copy=False).view(np.uint16),
        "donors.splits.thresholds": _half_order(block["donors.splits.thresholds"]),
        "donors.nodes": block["donors.splits.inputs"].shape[1],
    }
    return {**block, **derived}


def _sweep_order(block: Arrays, is_done: np.ndarray) -> np.ndarray:
    """As in regressions/sweep.py. A column's features lie together."""
    column, is_class = (
        block["features.column"],
        (block["features.level"] >= 0) | block["features.is_two_valued"],
    )
    turn = np.where(is_done, -1, np.where(block["is_own"], block["turn"], np.iinfo(np.int64).max))
    starts = np.diff(column, prepend=-1) != 0
    first = np.flatnonzero(starts)[starts.cumsum() - 1]  # of each one's column
    latent = block["weights.latent_draws"][first]
    return np.lexsort((~block["is_drawn"], first, -latent, ~is_class[first], turn))


def _single(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32, copy=False)


def _half_order(thresholds: np.ndarray) -> np.ndarray:
    """int16 in the order of their values, which have half precision."""
    bits = thresholds.astype(np.float16, copy=False).view(np.int16)
    return np.where(bits < 0, -(bits & 0x7FFF), bits)
