"""The default preset's heuristics, each with the patches that turn it off."""

import contextlib
import math
from collections.abc import Iterator
from unittest import mock

import torch

from vadfast.data.transform_fit import choose_transform


def _without_quantisation(*arguments):
    transform, quantisation = choose_transform(*arguments)
    return transform, 0 * quantisation


def _anneal_from_here(loop, epochs: int) -> None:
    loop._schedule.fall_from(loop._done or epochs)
    loop._pause = loop._schedule.epochs


def _plain_weight(weight, relative_std):
    return weight.expand_as(relative_std)


# These change the latent model's training.
IN_TRAINING = {
    "curves": {"data.transform_fit._CURVE_PENALTY": math.inf},
    "point-masses": {"data.transform_fit._MASS_SHARE": 2},
    "quantisation-noise": {"fitting.choose_transform": _without_quantisation},
    "factor-em": {"training.initialisation.factors._EM_WORK": 0},
    "more-latents": {"training.initialisation.initial_model.LATENT_SIZES": (12,)},
    "contrasts": {"training.initialisation.linear_view._MOST_CONTRASTS": 0},
    "copies": {"training.validation.copies._MOST_SHARE": 0},
    "restart": {"training.loop._Loop._restart": _anneal_from_here},
    "more-samples": {"model.settings.Settings.for_shorter_run": lambda self, *_: self},
}
# These act after it, so one trained model serves them all.
AFTER_TRAINING = {
    "bank-resampling": {"training.bank._CANDIDATES": 1},
    "bank-reweighting": {"training.bank._MOST_REWEIGHTED_COLUMNS": 0},
    "bank-means": {"inference.means.refinement_weight": lambda found: torch.ones_like(found.log_mass)},
    "refinement": {"inference.means.refinement_weight": lambda found: torch.zeros_like(found.log_mass)},
    "member-weights": {"inference.means._FAR_WORSE": math.inf},
    "amortisation": {"training.amortised._LEAST_ROWS": math.inf},
    "dependencies": {"model.dependencies._MOST_SOURCES": 0},
    "networks": {"regressions.fitting._LEAST_NETWORK_ROWS": math.inf},
    "neighbours": {"regressions.fitting._MOST_NEIGHBOURS": 0},
    "shrunk-normal": {"regressions.stacking._LEAST_SHRINKING_GAIN": math.inf},
    "pooled-weights": {"regressions.stacking._FEW_CELLS": math.inf},
    "precision-weights": {
        f"regressions.{file}.by_precision": _plain_weight for file in ("block", "stacking")
    },
    "linear-extrapolation": {
        "regressions.block.Block.in_range": lambda self, mean, *_: torch.ones_like(mean)
    },
    "rare-value-ridge": {"regressions.linear.normal._RARE_RIDGE": 0},
    "copy-guards": {
        "regressions.linear.normal._DETERMINED": 0,
        "regressions.examples._TOGETHER": 2,
        "regressions.block.Choices._within_examples": lambda self, std, features: torch.ones_like(std),
    },
    "widening": {"regressions.calibration._PRIOR_CELLS": math.inf},
    "latent-draws": {"regressions.calibration._calibrated": lambda cells, *_: -torch.ones_like(cells.count)},
}
HEURISTICS = IN_TRAINING | AFTER_TRAINING


@contextlib.contextmanager
def without(name: str) -> Iterator[None]:
    """The name "none" turns nothing off."""
    with contextlib.ExitStack() as stack:
        for target, value in {} if name == "none" else HEURISTICS[name].items():
            stack.enter_context(mock.patch(f"vadfast.{target}", value))
        yield
