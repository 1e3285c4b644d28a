"""One step from each format to the next, on a model's arrays and JSON. docs/format.md has the last of them.

The rest of vadfast knows only today's format.
"""

import itertools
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


_NUMERIC = ("number", "integer", "date")
_INHERITED = 0.6  # of a dropped part's weight goes to the latent model, which saves 1 to 2% of the error
_NAMES_IN_5 = {
    r"warp\.fence": "transform.clip",
    r"warp\.(\w+)": r"transform.\1",
    r"(\d+)\.starter": r"\1.amortised_encoder",
}


def _from_4(arrays: Arrays, info: Info) -> None:
    """Format 4 had other names, and settings for refinement by Adam. It also held the hashes of rows."""
    for old, new in _NAMES_IN_5.items():
        for name in [name for name in arrays if re.fullmatch(old, name)]:
            arrays[re.sub(old, new, name)] = arrays.pop(name)
    for name in [name for name in arrays if re.fullmatch(r"sharpness|\d+\.bank\.tags", name)]:
        del arrays[name]
    for name in [name for name in arrays if name.endswith("bank.log_std")]:  # it had one for each entry
        arrays[name] = arrays[name].mean(0, np.float32)
    if "transform.bounds" in arrays:  # any of which may be the user's own
        arrays["transform.is_natural"] = np.zeros_like(arrays["transform.bounds"])
    if "structure" in info:
        _add_levels(arrays, info)
    if "settings" in info:
        info["settings"] = _without(info["settings"], "refinement")
        _add_found_rules(arrays, info)
        route = info.pop("shortcut")
        info["amortised"] = route and _without(route, "steps", "rate")
        info["blocks"], info["lookups"] = len(info["blocks"]), 0
        for index in range(info["blocks"]):
            _keep_the_normal(arrays, f"block.{index}.", info["schema"]["columns"])
    if "predictor" in info and "flags" not in info["predictor"]:
        _add_no_flags(arrays, info)


def _add_found_rules(arrays: Arrays, info: Info) -> None:
    """From the functional dependencies, which went by places in a row, and from the orders of timestamps."""
    kinds, structure = [each["kind"] for each in info["schema"]["columns"]], info.get("structure")
    own = len(kinds) - (structure["states"]["context"] if structure and structure["states"] else 0)
    places = [
        place
        for group in (_NUMERIC, ("category", "boolean"))
        for place, kind in enumerate(kinds)
        if kind in group
    ]
    clauses, info["found"] = [], []
    for pair, rows in itertools.groupby(arrays.pop("lookups").tolist(), lambda row: row[:2]):
        if max(columns := [places[int(index)] for index in pair]) < own:  # a context is not a user's column
            added = [[low, high, value, value] for _, _, low, high, value in rows]
            info["found"].append({"columns": columns, "clauses": len(added), "excludes": False})
            clauses += added
    arrays["clauses"] = np.array(clauses, float).reshape(-1, 4)
    if structure:
        orders = [rule[1:] for rule in structure["rules"] if rule[0] == "after"]
        info["found"] += [{"columns": pair, "signs": [1, -1], "low": 0, "high": None} for pair in orders]
        stated = [rule for rule in structure["rules"] if rule[0] != "after"]
        info["structure"] = structure | {"rules": stated}


def _add_levels(arrays: Arrays, info: Info) -> None:
    """There was one level of groups, all with the same course and the same parameters in every draw."""
    structure, has_groups = info["structure"], info["structure"]["groups"] is not None
    states = structure["states"] and structure["states"] | {
        "course": 1,
        "samples": 0,
        "knots": [],
        "seasons": [],
    }
    levels = {name: [structure[name]] * has_groups for name in ("groups", "constant")}
    info["structure"] = (
        structure | levels | {"monotone": [], "chains": [], "states": states, "analysis": None}
    )
    if states:
        arrays["states.loadings"] = arrays["states.loadings"][None]
        arrays["states.levels"] = np.full(states["components"], -1, np.int64)
        _add_no_bends(arrays, "states.features.")


def _add_no_flags(arrays: Arrays, info: Info) -> None:
    predictor = info["predictor"]
    info["predictor"] = predictor | {"flags": 0, "recipe": predictor["recipe"] | {"use_gaps": False}}
    outputs = predictor["outcome"].get("outputs", 2)  # a number has a mean and a std
    arrays["predictor.flags.columns"] = np.empty(0, np.int64)
    arrays["predictor.flags.centre"] = arrays["predictor.flags.gain"] = np.empty(0, np.float32)
    arrays["predictor.shift"] = np.empty((0, outputs), np.float32)


def _add_no_bends(arrays: Arrays, prefix: str) -> None:
    size = len(arrays[f"{prefix}column"])
    arrays[f"{prefix}bend"], arrays[f"{prefix}is_two_valued"] = np.zeros((2, size)), np.zeros(size, bool)


def _keep_the_normal(arrays: Arrays, prefix: str, columns: list[Info]) -> None:
    """A block keeps its normal and the latent model's weights.

    Its networks had learned from which cells were missing. Its neighbours and donors were training cells.
    """
    dropped = re.compile(rf"{re.escape(prefix)}(networks|residuals|neighbours|choices)")
    gone = list(filter(dropped.match, arrays))
    old = {name.removeprefix(prefix): arrays.pop(name) for name in gone}
    _add_no_bends(arrays, f"{prefix}features.")
    size, is_number = len(old["choices.cells"]), arrays[f"{prefix}features.level"] < 0
    numeric = sum(each["kind"] in _NUMERIC for each in columns)
    counts = [len(each["categories"]) for each in columns if "categories" in each]
    keys = {column: 1 + count for column, count in enumerate(counts, numeric) if count > 64}
    keys = dict(sorted(keys.items(), key=lambda key: key[1]))
    ends, endless = np.cumsum([0, *keys.values()]), np.array([[-np.inf], [np.inf]])
    lost = np.maximum(old["choices.network"], old["choices.neighbours"])
    levels = _levels_of_donors(old, arrays[f"{prefix}features.centre"], arrays[f"{prefix}features.scale"])
    new = {
        "features.is_two_valued": is_number & (old["residuals.ties"][:size] == 2),
        "is_own": np.ones(size, bool),
        "is_drawn": np.ones(size, bool),
        "turn": np.zeros(size, np.int64),
        "inputs": np.arange(size)[:, None].repeat(16, axis=1),
        "keys.columns": np.array([*keys], np.int64),
        "keys.starts": ends[:-1],
        "keys.means": np.zeros((ends[-1], size), np.float32),
        "keys.effects": np.zeros((ends[-1], size), np.float32),
        "keys.counts": np.zeros((ends[-1], size), np.float32),
        "keys.variances": np.eye(3, 1, dtype=np.float32)[:, :, None] * np.ones((size, len(keys)), np.float32),
        "keys.slopes": np.zeros((len(keys), size, 32), np.float32),
        "networks.weights": np.zeros((size, 2178), np.float32),
        "forest.splits.inputs": np.zeros((0, 63), np.uint8),
        "forest.splits.thresholds": np.zeros((0, 63), np.float32),
        "forest.leaves": np.zeros((0, 64), np.float32),
        "forest.starts": np.zeros(size + 1, np.int64),
        "weights.shrinkage": np.zeros(size),
        "weights.network": np.zeros(size),
        "weights.trees": np.zeros(size),
        "weights.latent": 1 - (1 - old["choices.latent"]) * (1 - _INHERITED * lost),
        "weights.latent_draws": (old["choices.latent_draws"] > 0).astype(float),
        "weights.cells": old["choices.cells"],
        "weights.usual_std": old["choices.usual_std"],
        "weights.exact_std": np.zeros(size),
        "weights.most_std": np.full(size, np.inf),
        "weights.linear_range": np.where(old["choices.curved"] > 0, endless, old["choices.linear_range"]),
        "slopes": np.zeros((size, 33, 2), np.float32),
        "donors.firsts": np.zeros(size, np.int64),
        "donors.splits.inputs": np.zeros((4, 0), np.uint8),
        "donors.splits.thresholds": np.zeros((4, 0), np.float32),
        "donors.counts": np.zeros((4, 1), np.int16),
        "donors.residuals": np.zeros(0, np.int8),
        "donors.spread": old["choices.widening"],
        "rounding.counts": np.array([each.shape[1] for each in levels], np.int64),
        "rounding.levels": np.hstack(levels),
        "extrapolation.ends": endless.repeat(size, axis=1),
        "extrapolation.curvature": np.zeros((size, size), np.float32),
    }
    arrays |= {prefix + name: array for name, array in new.items()}


def _levels_of_donors(old: Arrays, centre: np.ndarray, scale: np.ndarray) -> list[np.ndarray]:
    """For each feature, [3, levels]: its values if it has few, each with the interval nearest to it."""
    counts = old["residuals.counts"]
    if "residuals.donors" in old:  # the earlier layout, [pools, 3, most donors]
        pools = [pool[2, :count] for pool, count in zip(old["residuals.donors"], counts, strict=True)]
    else:
        pools = np.split(old["residuals.values"], counts.cumsum()[:-1])
    levels = []
    for feature, pool in enumerate(pools[: len(centre)]):
        values, times = np.unique(pool * scale[feature] + centre[feature], return_counts=True)
        has_few = (
            old["residuals.ties"][feature] == 1 and len(values) <= 256 and 20 * sum(times == 1) <= len(pool)
        )
        edges = np.concatenate([values[:1], (values[1:] + values[:-1]) / 2, values[-1:]])
        levels.append(np.stack([values, edges[:-1], edges[1:]]) if has_few else np.empty((3, 0)))
    return levels


def _without(entries: Info, *names: str) -> Info:
    return {name: value for name, value in dict(entries).items() if name not in names}


_STEPS = (_from_1, _from_2, _from_3, _from_4)
