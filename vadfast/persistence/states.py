"""The model of what rows share, to arrays and JSON and back. docs/format.md describes them."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from ..structure.states.calendar import Calendar, Season
from ..structure.states.model import Parameters, StateModel
from ..structure.states.scales import LinearFeatures, Scales
from .arrays import Checker
from .block_checks import feature_layouts
from .storage import Arrays


def pack_states(states: StateModel) -> tuple[Arrays, dict[str, Any]]:
    calendar = states.calendar
    own = {f"features.{name}": each for name, each in asdict(states.features.linear).items()}
    own |= {name: getattr(states, name) for name in (*Parameters._fields, "levels", "noise", "axes")}
    own |= {"bends": states.features.bends, "period": np.array(calendar.period, np.float64)}
    for name, each in zip(Parameters._fields, zip(*states.samples, strict=True), strict=False):
        own[f"samples.{name}"] = np.stack(each)
    return {f"states.{name}": np.array(each, order="C") for name, each in own.items()}, {
        "features": len(states.features),
        "components": len(states.lifetimes),
        "course": len(states.loadings),
        "context": states.axes.shape[1],
        "samples": len(states.samples),
        "knots": list(calendar.knots),
        "cycles": list(calendar.cycles),
        "seasons": list(map(list, calendar.seasons)),
    }


def read_states(
    arrays: Arrays,
    features: int,
    components: int,
    course: int,
    context: int,
    samples: int,
    knots: list[float],
    cycles: list[str],
    seasons: list[Any],
) -> StateModel:
    def take(name: str, dtype: type, *shape: int) -> np.ndarray:
        return Checker(arrays)(name, dtype, *shape).copy()

    first, last = take("states.period", np.float64, 2).tolist()
    found = tuple(
        Season(float(length), int(harmonics), bool(is_local)) for length, harmonics, is_local in seasons
    )
    if not all(0 < each.length < math.inf and 0 < each.harmonics < 100 for each in found):
        raise ValueError("its states have a season that is out of range")
    calendar = Calendar((first, last), tuple(map(float, knots)), tuple(cycles), found)
    shapes = (len(calendar.is_cycle), features), (course, components, features), (components,)
    own = {
        name: take(f"states.{name}", np.float64, *shape)
        for name, shape in zip(Parameters._fields, shapes, strict=True)
    }
    drawn = [
        take(f"states.samples.{name}", np.float64, samples, *each.shape)
        for name, each in own.items()
        if samples
    ]
    layouts = feature_layouts(features).items()
    linear = LinearFeatures(**{name: take(f"states.features.{name}", *layout) for name, layout in layouts})
    bends = take("states.bends", np.float64, 4, features)
    states = StateModel(
        Scales(linear, bends),
        calendar,
        **own,
        levels=take("states.levels", np.int64, components),
        noise=take("states.noise", np.float64, features, features),
        axes=take("states.axes", np.float64, features, context),
        samples=tuple(map(Parameters._make, zip(*drawn, strict=True))),
    )
    finite = [states.effects, states.loadings, *drawn[:2], states.noise, states.axes, linear.centre, bends]
    positive = [states.lifetimes, *drawn[2:], linear.scale, -states.levels]
    if not (
        len(linear) == features
        and 0 < course <= len(calendar.is_cycle)
        and np.isfinite([first, last, *calendar.knots]).all()
        and all(np.isfinite(each).all() for each in finite)
        and all((each > 0).all() for each in positive)
        and not linear.bend[1].any()
        and _is_positive_definite(states.noise)
    ):
        raise ValueError("its states have a number that is out of range")
    return states


def _is_positive_definite(matrix: np.ndarray) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
