"""`fit`: a user's table in, a trained model out."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .analysis.formula import check_analysis, read_formulas
from .data.notices import terms, warn
from .data.ranks import ALONE, Ranks, TorchRanks
from .data.table import Table
from .data.transform import Transform
from .data.transform_fit import choose_transform
from .interface import Model
from .kernels.backends import select
from .kernels.randomness import generator
from .kernels.threads import serial_torch
from .model.decoders import input_size
from .model.settings import Options
from .progress import progress_bar
from .rules.rules import split_bounds
from .runtime import choose_device, plain_torch
from .sources.schema_inference import Hints
from .sources.schema_merge import bounds_as_read, check_same_options, kinds_as_read, with_shared_schema
from .sources.training_data import training_data
from .structure import finalisation, learning
from .structure.structure import Structure
from .training.checkpoint import checked_path, layout_of, open_checkpoint, reserved
from .training.finalisation import finalise
from .training.initialisation.initial_model import LATENT_SIZES, InitialModel
from .training.limits import check_room
from .training.lookups import with_lookups
from .training.loop import train
from .training.posteriors import trained_posteriors
from .training.training_set import TrainingSet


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
    where: Mapping[Any, str] | None = None,
    derived: Mapping[Any, str] | None = None,
    find_rules: bool = True,
    groups: Any = None,
    time: Any = None,
    analysis: str | Sequence[str] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    importance_samples: int | None = None,
    learning_rate: float | None = None,
    latent_learning_rate: float | None = None,
    latent_optimizer: str = "adam",
    inference: str = "adam",
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
) -> Model:
    """Train a Variational Auto-Decoder on a table with gaps.

    An option left as None is chosen from the preset, the effort and the data.

    Args:
        X: A pandas, Polars or Arrow table, a list of dicts, a `[rows, columns]` array or tensor, or the path
            of a CSV, Parquet, Excel, Stata, SPSS, SAS or .npy file, or of a Parquet folder. It is never
            changed.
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
        kinds: `{column: kind}`, in place of the inferred "number", "integer", "category", "key",
            "boolean", "date", "angle" or "passthrough".
        bounds: `(low, high)` or `{column: (low, high)}`, for the values that the model gives. In a dict, a
            side may be an expression of other columns, as in `{"children": (0, "pregnancies")}`.
        where: `{column: condition}`, such as `{"pay": "age >= 16"}`. Elsewhere the question was not asked,
            and a gap stays a gap.
        derived: `{column: expression}`, for columns that are computed from others.
        find_rules: Whether fills and draws also keep what holds in every observed row, such as a sum or an
            order between columns. `model.rules` lists what was found.
        groups: The column that says which rows form a cluster, such as a school or a person. A list names
            nested levels, with the outermost first.
        time: The column that puts rows in order, within each group if there are groups.
        analysis: A regression formula such as `"y ~ arm * marker"`, or a list of them. Their terms survive in
            the draws.
        epochs: Exactly this many passes over all rows. Without it, training stops on a plateau, and a huge
            table is sampled.
        batch_size: Rows in a step.
        importance_samples: Samples of each row's posterior in a step.
        learning_rate: The decoder's, at its peak.
        latent_learning_rate: The posteriors', at its peak.
        latent_optimizer: "adam" or "sgd".
        inference: How training finds the rows' posteriors: by gradient ascent ("adam"), by "metropolis"
            chains, or from an "encoder", which makes the model a VAE.
        checkpoint: A file that training is saved to as it goes, and that the same call resumes from.
        distributed: X is this rank's partition, and all the ranks of `torch.distributed` train one model.

    Example:
        >>> import numpy as np, vadfast
        >>> X = np.random.default_rng(0).normal(size=(100, 3))
        >>> X[::4, 1] = np.nan
        >>> model = vadfast.fit(X, epochs=2, effort="fast")
        >>> bool(np.isnan(model.impute(X)).any())
        False
    """
    given = locals()
    options = Options(**{field.name: given[field.name] for field in fields(Options) if field.name in given})
    if decoder is not None and not isinstance(decoder, nn.Module):
        raise TypeError(f"decoder must be an instance of torch.nn.Module, not {decoder!r}")
    if decoder is not None and (hidden is not None or activation is not None):
        raise ValueError("hidden and activation describe the built-in decoder; leave them out with decoder=")
    if not isinstance(distributed, bool):
        raise TypeError(f"distributed must be True or False, not {distributed!r}")
    if inference != "adam" and (distributed or checkpoint is not None):
        raise ValueError(f"checkpoint and distributed need inference='adam', not {inference!r}")
    groups, analyses = learning.check_arguments(where, derived, groups, time), check_analysis(analysis)
    if (groups or time is not None) and (distributed or decoder is not None or preset == "paper"):
        raise ValueError("groups and time cannot go with distributed, decoder or preset='paper'")
    if analyses and (distributed or preset == "paper"):
        raise ValueError("analysis cannot go with distributed or preset='paper'")
    constant_bounds, expressions = split_bounds(bounds)
    amounts = [*(bounds or ()), *(derived or ()), time] if isinstance(bounds, Mapping | None) else None
    texts = [*expressions.values(), *(where or {}), *(where or {}).values(), *(derived or {}).values(), time]
    hints = Hints(
        amounts,
        texts + analyses,
        constant_bounds,
        options.uses.rules,
        options.finds_rules,
        next(iter(groups), None),
    )
    path = None if checkpoint is None else checked_path(checkpoint, X)
    with plain_torch(), progress_bar("fit", progress) as show, contextlib.ExitStack() as held:
        ranks = TorchRanks() if distributed else ALONE
        if path:
            held.enter_context(reserved(path, ranks.index))
        random = generator(options.seed, "working sample")
        read = partial(training_data, X, mask, kinds, random, hints=hints, groups=groups)
        data = read()
        device = choose_device(device, backend, data.table.device)
        if isinstance(ranks, TorchRanks):
            ranks.join(data.rows, device)
            others = {"kinds": kinds_as_read(kinds, data.table.schema), "decoder": layout_of(decoder)}
            check_same_options(vars(options) | others | {"checkpoint": path is not None}, ranks)
            data = with_shared_schema(data, read, ranks)
        data = data.with_substitutes(options.seed)
        table = data.table
        structure = learning.stated_structure(table, where, derived, bounds, groups, time)
        formulas, sample = read_formulas(analyses, structure.rules), None
        if distributed:
            stated = {
                "bounds": bounds_as_read(constant_bounds, table.schema),
                "rules": structure.rules.statements,
            }
            check_same_options(stated, ranks)
        if inference == "metropolis" and epochs and data.positions is not None:
            raise ValueError(
                f"inference='metropolis' keeps chains for about {table.rows:,} rows, and X has "
                f"{data.rows:,}; leave epochs out, and it trains on a sample"
            )
        ops = select(backend, device)
        options = replace(options, container=ranks.gather(table.container)[ranks.lead])
        if decoder is not None:
            options = options.with_defaults(latent_dim=latent_dim or input_size(decoder))
        sized = partial(_sized, options, ranks, device, decoder is not None)
        options, scale = sized(table)
        with serial_torch(ops.name == "cpu" and decoder is None):
            robust, random = options.uses.robust_transform, generator(options.seed, "warp")
            transform, quantisation = choose_transform(
                table,
                scale,
                robust,
                constant_bounds,
                random,
                ranks,
                ranks.gather(data.logged)[ranks.lead],
                options.finds_rules,
            )
            _warn_of_empty_columns(transform, structure)
            learning.warn_of_broken_rules(structure, transform, data)
            if options.finds_rules:
                structure = learning.with_directions(structure, data)
            if structure.links_rows:
                layout = learning.whole_layout(structure, data)
                structure, sample = learning.with_shared_parts(
                    structure, data, layout, transform, options.seed
                )
                data = replace(data, order=layout.order)
            extended = learning.with_contexts(data, structure, options.seed)
            if structure.states:
                transform, quantisation = learning.extended_transform(
                    transform, quantisation, extended, options.seed
                )
                options, _ = sized(extended.table)
            saved = open_checkpoint(path, extended, transform, options, decoder, ranks) if path else None
            training = TrainingSet(extended, transform.to(device), options.seed, ranks)
            start = InitialModel(training, quantisation.to(device), options, decoder)
            fill_gpu = device.type == "cuda" and batch_size is None and preset != "paper" and not distributed
            run = train(start, ops, show, saved, fill_gpu)
            ensemble, posteriors = finalise(run, start, ops), trained_posteriors(run, start, ops)
            if sample:
                ensemble = finalisation.with_fewer_latent_draws(ensemble, structure)
                structure = finalisation.with_chains(ensemble, structure, sample, options.seed)
                ensemble = finalisation.with_validation_errors(
                    ensemble, structure, extended, sample, options.seed
                )
            elif options.uses.regressions:
                ensemble = with_lookups(ensemble, data, options.seed, ranks)
            structure = finalisation.with_nonresponse(ensemble, structure, data, options.seed, ranks)
            structure = finalisation.with_analysis(ensemble, structure, formulas, data, sample, options.seed)
        return Model(ensemble.without_hashes(), progress=progress, structure=structure)._trained_on(
            X, mask, data, posteriors
        )


def _sized(
    options: Options, ranks: Ranks, device: torch.device, own_decoder: bool, table: Table
) -> tuple[Options, str]:
    """The options for a table, and its scaling, unless even the smallest model of it would not fit."""
    options = options.for_table(ranks.total(table.rows), table.columns, own_decoder=own_decoder)
    smallest = options.for_latents(options.latent_dim or min(table.columns, LATENT_SIZES[0]))
    check_room(table, smallest, device, own_decoder=own_decoder)
    return options, smallest.scale


def _warn_of_empty_columns(transform: Transform, structure: Structure) -> None:
    computed = set(map(structure.rules.name, structure.rules.targets("derived")))
    if empty := [
        name for name in structure.schema.numeric_names(transform.centre.isnan()) if name not in computed
    ]:
        which = f"column{'s' * (len(empty) > 1)} {', '.join(map(repr, empty))}"
        warn(f"{terms().table} has no observed cell in {which}, so the model leaves gaps there missing")
