"""`fit`: a user's table in, a trained model out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .data.inputs import training_table
from .data.memory import large_zeros
from .data.notices import warn
from .data.schema import Schema
from .data.table import Table
from .data.warp import Warp
from .data.warp_fit import fit_warp
from .interface import Model, Posterior
from .kernels.backends import select
from .kernels.ops import Ops
from .kernels.threads import in_parallel, serial_torch
from .model.bank import choose_rows, draw_bank, tag_rows
from .model.cells import encode
from .model.decoders import input_size
from .model.ensemble import Ensemble
from .model.held_out import HeldOut
from .model.history import make_history
from .model.lookups import find_lookups
from .model.means import trained_moments
from .model.member import Member
from .model.randomness import generator
from .model.row_order import Placement
from .model.settings import Settings
from .model.sharpening import find_sharpness
from .model.start import Start
from .model.training import Progress, give_back, train
from .runtime import choose_device, plain_torch, progress_bar


def fit(
    X: Any,
    mask: Any = None,
    *,
    preset: str = "default",
    effort: str = "balanced",
    seed: int = 0,
    device: str | torch.device = "auto",
    backend: str = "auto",
    progress: bool | None = None,
    latent_dim: int | None = None,
    hidden: tuple[int, ...] | None = None,
    activation: str | None = None,
    decoder: nn.Module | None = None,
    members: int | None = None,
    noise: str | None = None,
    posterior_std: float | None = None,
    scale: str | None = None,
    kinds: Mapping[Any, str] | None = None,
    bounds: tuple[Any, Any] | Mapping[Any, tuple[Any, Any]] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    importance_samples: int | None = None,
    learning_rate: float | None = None,
    latent_learning_rate: float | None = None,
    latent_optimizer: str = "adam",
    inference: str = "adam",
) -> Model:
    """Train a Variational Auto-Decoder on a table with gaps.

    An option left as None is chosen from the preset, the effort and the data.

    Args:
        X: A pandas, Polars or Arrow table, or a `[rows, columns]` array or tensor. It is never changed.
        mask: True where a cell is observed. Without it, NaN, None and NA mark the gaps.
        preset: "default", or "paper" for the published recipe.
        effort: "fast", "balanced" or "best".
        seed: With the backend and thread count, it fixes the model bit for bit.
        device: "auto" trains where X is.
        backend: "auto", "reference", "cpu", "triton" or "cuda". A named one runs or raises.
        progress: Whether to show a bar. With None, long work in a terminal or notebook does.
        latent_dim: The size of z.
        hidden: The widths of the decoder's hidden layers.
        activation: "relu" or "silu".
        decoder: A module from `[n, latent_dim]` to `[n, columns]`, in place of the MLP. A copy is trained.
        members: How many models are trained and averaged.
        noise: The cells' std is 1 ("fixed"), learned by "column", or predicted for each "cell".
        posterior_std: Fixes the std of every posterior.
        scale: Each "column" is scaled by itself, all by one "shared" factor, or "none".
        kinds: `{column: kind}`, in place of the inferred "number", "integer", "category", "boolean",
            "date" or "passthrough".
        bounds: `(low, high)` or `{column: (low, high)}`, for the values that the model gives.
        epochs: Exactly this many passes over all rows, in place of stopping on a plateau.
        batch_size: Rows in a step.
        importance_samples: Samples of each row's posterior in a step.
        learning_rate: The decoder's, at its peak.
        latent_learning_rate: The posteriors', at its peak.
        latent_optimizer: "adam" or "sgd".
        inference: How training finds the rows' posteriors: by gradient ascent ("adam"), by "metropolis"
            chains, or from an "encoder", which makes the model a VAE.
    """
    settings = Settings(
        preset=preset,
        effort=effort,
        seed=seed,
        latent_dim=latent_dim,
        hidden=hidden,
        activation=activation,
        members=members,
        noise=noise,
        posterior_std=posterior_std,
        scale=scale,
        epochs=epochs,
        batch_size=batch_size,
        importance_samples=importance_samples,
        learning_rate=learning_rate,
        latent_learning_rate=latent_learning_rate,
        latent_optimizer=latent_optimizer,
        inference=inference,
    )
    if decoder is not None and not isinstance(decoder, nn.Module):
        raise TypeError(f"decoder must be an instance of torch.nn.Module, not {decoder!r}")
    if decoder is not None and (hidden is not None or activation is not None):
        raise ValueError("hidden and activation describe the built-in decoder; leave them out with decoder=")
    with plain_torch(), progress_bar("fit", progress) as show:
        table = training_table(X, mask, kinds)
        where = choose_device(device, backend, table.device)
        ops = select(backend, where)
        settings = replace(settings, container=table.container)
        if decoder is not None:
            settings = settings.with_defaults(latent_dim=latent_dim or input_size(decoder))
        settings = settings.for_table(table.rows, table.columns, own_decoder=decoder is not None)
        with serial_torch(ops.name == "cpu" and decoder is None):
            random = generator(settings.seed, "warp")
            warp, grain = fit_warp(table, settings.scale, settings.prior, bounds, random)
            _warn_of_empty_columns(warp, table.schema)
            return _train(table, warp.to(where), grain.to(where), settings, decoder, ops, show, progress)


def _train(
    table: Table,
    warp: Warp,
    grain: Tensor,
    settings: Settings,
    module: nn.Module | None,
    ops: Ops,
    show: Progress,
    progress: bool | None,
) -> Model:
    schema, x = table.schema, large_zeros((table.rows, table.columns), grain.device)
    placement = Placement(table.rows, generator(settings.seed, "placement"), x.device)

    def store(rows: slice) -> None:
        x[placement.places(rows)] = encode(warp, table.read(rows).to(x.device))

    in_parallel(store, table.slices())
    held_out = HeldOut(x.clone() if settings.member_count > 1 else x, generator(settings.seed, "held out"))
    truth = table.read(placement.rows(held_out.rows.cpu().numpy())).to(x.device)
    run = train(Start(held_out, warp.limits, schema.classes, grain, settings, module), x, held_out, ops, show)
    settings = run.settings

    def finish(index: int) -> Member:
        problem = run.learners[index].problem
        owners = choose_rows(table.rows, problem.decoder, run.learners[index].row_weights, settings, index)
        tags = tag_rows(table.read(placement.rows(owners))).to(x.device)
        bank = draw_bank(ops, problem, torch.from_numpy(owners).to(x.device), tags, settings, index)
        return Member(index, problem.decoder, bank, warp, settings, ops, run.learners[index].encoder)

    members = in_parallel(finish, range(len(run.learners)))
    give_back(run, held_out)
    weigh = settings.prior and settings.samples > 1 and settings.posterior_std is None
    moments = [trained_moments(learner.steps, learner.problem, weigh) for learner in run.learners]

    ties = members[0].decoder.floor <= grain / 2
    sharpness = find_sharpness(members, truth, held_out.cells, tag_rows(truth), ties)
    in_order = (
        torch.stack([part[placement.places()] for part in each]) for each in zip(*moments, strict=True)
    )
    posteriors = Posterior(*map(table.like, in_order))
    lookups = find_lookups(table, warp.bounds, settings)
    history = make_history(run, held_out, truth, warp, schema, lookups)
    return Model(Ensemble(members, schema, history, sharpness, lookups), posteriors, progress)


def _warn_of_empty_columns(warp: Warp, schema: Schema) -> None:
    empty = [schema.columns[schema.numeric[c]].name for c in warp.centre.isnan().nonzero()[:, 0].tolist()]
    if empty:
        which = f"column{'s' * (len(empty) > 1)} {', '.join(map(repr, empty))}"
        warn(f"X has no observed cell in {which}, so the model leaves gaps there missing")
