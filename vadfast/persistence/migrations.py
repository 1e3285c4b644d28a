"""One step from each format to the next, on a model's arrays and JSON. docs/format.md has the last of them.

The rest of vadfast knows only today's format.
"""

import re
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Info = dict[str, Any]

FORMAT_VERSION = 5


def migrated(arrays: Arrays, info: Info, version: int | None) -> tuple[Arrays, Info]:
    """In today's format. `version` is None for a pickle of formats 1 to 4, which did not state theirs."""
    arrays, info = dict(arrays), dict(info)
    for step in _STEPS[(version or _version_of(info)) - 1 :]:
        step(arrays, info)
    return arrays, info


def check_not_newer(version: float, what: object) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version:g}, newer than {FORMAT_VERSION}; upgrade vadfast to open it"
        )


def _version_of(info: Info) -> int:
    if "blocks" in info:
        return 4
    if "rows" in info or "predictor" in info:
        return 3
    return 2 if "schema" in info else 1


def _from_1(arrays: Arrays, info: Info) -> None:
    """Format 1 had only plain numbers. Its first files also lack the spreads and the bank's weights."""
    columns = len(arrays["floor"])
    info["schema"] = {"named": False, "columns": [{"name": i, "kind": "number"} for i in range(columns)]}
    arrays.setdefault("warp.spread", arrays["warp.scale"] / arrays["warp.gain"])
    for member in range(info["settings"]["members"]):
        entries = len(arrays[f"{member}.bank.tags"])
        arrays.setdefault(f"{member}.bank.log_weight", np.zeros(entries, np.float32))
    arrays["history.held_out_error_rate"] = np.full(columns, np.nan)
    arrays["history.column_mode_error_rate"] = np.full(columns, np.nan)


def _from_2(arrays: Arrays, info: Info) -> None:
    """Format 2 had no encoders, and did not count the rows. Its first files have no dependencies."""
    arrays.setdefault("lookups", np.empty((0, 5)))
    info["settings"] = info["settings"] | {"inference": "adam"}
    info["shortcut"] = None
    info["rows"] = len(np.unique(arrays["0.bank.tags"]))  # which is right up to the bank's size


def _from_3(arrays: Arrays, info: Info) -> None:
    """Format 3 had no regressions."""
    if "settings" in info:  # a baseline predictor has no generator
        info["blocks"] = []


_NAMES_IN_5 = {
    r"warp\.fence": "transform.clip",
    r"warp\.(\w+)": r"transform.\1",
    r"lookups": "dependencies",
    r"(\d+)\.bank\.tags": r"\1.bank.hashes",
    r"(\d+)\.starter": r"\1.amortised_encoder",
}


def _from_4(arrays: Arrays, info: Info) -> None:
    """Format 4 had other names, and settings for refinement by Adam. Its layout also changed twice."""
    for old, new in _NAMES_IN_5.items():
        for name in [name for name in arrays if re.fullmatch(old, name)]:
            arrays[re.sub(old, new, name)] = arrays.pop(name)
    arrays.pop("sharpness", None)  # it narrowed the draws of a model without regressions
    if "settings" in info:
        info["settings"] = _without(info["settings"], "refinement")
        route = info.pop("shortcut")
        info["amortised"] = route and _without(route, "steps", "rate")
    if "predictor" in info and "flags" not in info["predictor"]:
        _add_no_flags(arrays, info)
    for name in [name for name in arrays if name.endswith(".residuals.donors")]:
        _unpad_donors(arrays, name.removesuffix("donors"))


def _add_no_flags(arrays: Arrays, info: Info) -> None:
    predictor = info["predictor"]
    info["predictor"] = predictor | {"flags": 0, "recipe": predictor["recipe"] | {"use_gaps": False}}
    outputs = predictor["outcome"].get("outputs", 2)  # a number has a mean and a std
    arrays["predictor.flags.columns"] = np.empty(0, np.int64)
    arrays["predictor.flags.centre"] = arrays["predictor.flags.gain"] = np.empty(0, np.float32)
    arrays["predictor.shift"] = np.empty((0, outputs), np.float32)


def _unpad_donors(arrays: Arrays, prefix: str) -> None:
    padded = arrays.pop(f"{prefix}donors").transpose(1, 0, 2)  # [3, pools, most donors]
    in_use = np.arange(padded.shape[2]) < arrays[f"{prefix}counts"][:, None]
    donors = np.ascontiguousarray(padded[:, in_use])
    arrays[f"{prefix}predictions"], arrays[f"{prefix}values"] = donors[:2], donors[2]


def _without(entries: Info, *names: str) -> Info:
    return {name: value for name, value in dict(entries).items() if name not in names}


_STEPS = (_from_1, _from_2, _from_3, _from_4)
