"""Random arguments for train_step, infer_steps and weigh_samples, as dictionaries like problems.py's."""

import math

import torch

from tests.kernels.problems import STREAM, posteriors
from vadfast.kernels.decoder import Mlp
from vadfast.kernels.latent_rule import LatentRule

STEP_OPS = ("train_step", "infer_steps", "weigh_samples")
NOISES = ("fixed", "column", "cell")
RULE = LatentRule(rate=0.1)


def step_problem(
    op,
    *,
    batch=37,
    samples=2,
    latents=5,
    hidden=(11,),
    columns=7,
    classes=(3, 2),
    noise="column",
    activation="silu",
    skip=True,
    censored=True,
    batch_size=20,
    **changes,
):
    """A model part of the way through training. The table has three rows that are not in `rows`."""
    generator = torch.Generator().manual_seed(4)
    layout = {"latent_dim": latents, "hidden": hidden, "noise": noise, "activation": activation, "skip": skip}
    x, limits = _table(batch + 3, columns, censored, generator)
    layout["classes"] = classes
    codes = (torch.rand(batch + 3, len(classes), generator=generator) * torch.tensor(classes)).floor()
    x = torch.cat([x, codes.masked_fill(torch.rand(codes.shape, generator=generator) < 0.3, math.nan)], dim=1)
    floor = 0.1 + 0.3 * torch.rand(columns, generator=generator)
    weights = _weights(Mlp(**layout, floor=floor, limits=limits, weights=torch.empty(0)), generator)
    problem = posteriors(batch, latents, gather=True)
    problem |= {"layout": layout, "floor": floor, "limits": limits, "weights": weights}
    problem |= {"x": x, "samples": samples, "stream": STREAM}
    if op == "weigh_samples":
        return problem | {"cells": True} | changes
    if op == "infer_steps":
        return problem | {"schedule": torch.tensor([1.0, 0.7, 0.2]), "rule": RULE} | changes
    moments = torch.rand(2, len(weights), generator=generator) + torch.tensor([[-0.5], [0.5]])
    problem |= {"batch_size": batch_size, "schedule": torch.linspace(1, 0.5, math.ceil(batch / batch_size))}
    problem |= {"rule": RULE, "row_weights": 2 * torch.rand(batch + 3, generator=generator)}
    return problem | {"moments": moments, "decoder_rate": 0.03, "decoder_steps": 40} | changes


def decoder_problem(op, samples=2, **options):
    """The arguments of `decode` or `gauss_newton`. The table has three more rows than the `batch`."""
    made = step_problem("weigh_samples", **options)
    problem = {name: made[name] for name in ("layout", "floor", "limits", "weights", "x")}
    shape = len(made["x"]), samples, made["layout"]["latent_dim"]
    z = 0.5 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return problem | (
        {"z": z} if op == "decode" else {"start": z[:, 0].contiguous(), "steps": 2, "root": True}
    )


def _table(rows, columns, censored, generator):
    """Columns take turns to be censored below, above, at both ends and at neither."""
    limits = torch.tensor([[-math.inf], [math.inf]]).repeat(1, columns)
    if censored:
        limits[0, 0::2], limits[1, 1::4], limits[1, 2::4] = -0.5, 0.3, 0.8
    x = torch.randn(rows, columns, generator=generator)
    x = x.masked_fill(x < limits[0], -math.inf).masked_fill(x > limits[1], math.inf)
    return x.masked_fill(torch.rand(x.shape, generator=generator) < 0.3, math.nan), limits


def _weights(decoder, generator):
    """Scaled so that a row's samples have comparable weights, whatever the widths."""
    weights = 0.3 * torch.randn(decoder.size(), generator=generator)
    layers = decoder.layers(weights)
    for matrix, _ in layers:
        matrix *= 4 / matrix.shape[1] ** 0.5
    layers[-1][0].div_(max(decoder.columns, 8) ** 0.5)
    return weights
