"""The model of what rows share, to arrays and JSON and back. docs/format.md describes them."""

import math
from typing import Any

import numpy as np
import torch

from ..data.tensors import CPU
from ..regressions.features import Features
from ..structure.states.calendar import Calendar, Season
from ..structure.states.model import Parameters, StateModel
from ..structure.states.scales import Scales
from .block_checks import feature_layouts
from .regressions import tensors_of
from .storage import Arrays
from .tensors import Reader, to_arrays


def pack_states(states: StateModel) -> tuple[Arrays, dict[str, Any]]:
    calendar, tensors = states.calendar, tensors_of(states.features.linear, "features.")
    tensors |= {name: getattr(states, name) for name in (*Parameters._fields, "levels", "noise", "axes")}
    tensors |= {"bends": states.features.bends, "period": torch.tensor(calendar.period, dtype=torch.float64)}
    for name, each in zip(Parameters._fields, zip(*states.samples, strict=True), strict=False):
        tensors[f"samples.{name}"] = torch.stack(each)
    return to_arrays(tensors, "states."), {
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
    take = Reader(arrays, CPU)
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
    linear = Features(**{name: take(f"states.features.{name}", *layout) for name, layout in layouts})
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
        and all(each.isfinite().all() for each in finite)
        and all((each > 0).all() for each in positive)
        and not torch.linalg.cholesky_ex(states.noise).info
    ):
        raise ValueError("its states have a number that is out of range")
    return states
