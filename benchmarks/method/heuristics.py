"""The default preset's heuristics, each with the patches that turn it off."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import torch

from vadfast.data.transform_fit import choose_transform
from vadfast.regressions.stacking import weigh_corrections, weigh_latent_model


def _without_quantisation(*arguments):
    transform, quantisation = choose_transform(*arguments)
    return transform, 0 * quantisation


def _anneal_from_here(loop, epochs: int) -> None:
    loop._schedule.fall_from(loop._done or epochs)
    loop._pause = loop._schedule.epochs


def _no_weights(ops, block, held):
    return block.weights


def _without_latent_draws(ops, block, held):
    weights = weigh_latent_model(ops, block, held)
    return replace(weights, latent_draws=0 * weights.latent_draws)


def _without_shrinkage(ops, block, held):
    weights = weigh_corrections(ops, block, held)
    return replace(weights, shrinkage=0 * weights.shrinkage)


# The engine has twins of these in C++, so its reference must fill and draw in its place.
_IN_THE_ENGINE = ("bank-means", "refinement", "member-weights", "rounding")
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
    "sized-fall": {"training.schedule._SHORTEST_FALL": 1, "training.schedule._LONGEST_FALL": 1},
    "more-samples": {"model.settings.Settings.for_shorter_run": lambda self, *_: self},
}
# These act after it, so one trained model serves them all.
AFTER_TRAINING = {
    "bank-resampling": {"training.bank._CANDIDATES": 1},
    "bank-reweighting": {"training.bank._MOST_REWEIGHTED_COLUMNS": 0},
    "bank-means": {"inference.means.refinement_weight": lambda found: torch.ones_like(found.log_mass)},
    "refinement": {"inference.means.refinement_weight": lambda found: torch.zeros_like(found.log_mass)},
    "member-weights": {"inference.means.FAR_WORSE": math.inf},
    "amortisation": {"training.amortised._LEAST_ROWS": math.inf},
    "rules": {"training.finalisation.find_rules": lambda *_: ()},
    "latent-model": {"regressions.fitting.weigh_latent_model": _no_weights},
    "regressions": {"training.regressions.choose_blocks": lambda *_: []},
    "networks": {"regressions.networks._LEAST_EXAMPLES": math.inf},
    "trees": {"regressions.trees._MOST_TREES": 0},
    "shrinkage": {"regressions.fitting.weigh_corrections": _without_shrinkage},
    "bent-copies": {"regressions.features._NEARLY_STRAIGHT": 0},
    "strong-slopes": {"regressions.linear.normal._STRONG_SLOPES": 0},
    "pooled-weights": {"regressions.stacking._FEW_CELLS": math.inf},
    "rare-value-ridge": {"regressions.linear.normal._RARE_RIDGE": 0},
    "causes": {"regressions.examples._MOST_CAUSES": 0},
    "donors": {"regressions.donors._LEAST_EXAMPLES": math.inf},
    "rounding": {"regressions.rounding.FURTHEST": 0},
    "mending": {"regressions.mending._RIDGE": 1e9, "regressions.mending._PRODUCT_RIDGE": 1e9},
    "widening": {"regressions.noise._PRIOR_CELLS": math.inf},
    "latent-draws": {"regressions.fitting.weigh_latent_model": _without_latent_draws},
}
HEURISTICS = IN_TRAINING | AFTER_TRAINING


@contextlib.contextmanager
def without(name: str) -> Iterator[None]:
    """The name "none" turns nothing off."""
    with contextlib.ExitStack() as stack:
        for target, value in {} if name == "none" else HEURISTICS[name].items():
            stack.enter_context(mock.patch(f"vadfast.{target}", value))
        if name in _IN_THE_ENGINE:
            stack.enter_context(mock.patch("vadfast.interface.runner.is_covered", return_value=False))
        yield
