"""A small model in which every part of a fill is at work, and rows for it. A short fit leaves most idle."""

import dataclasses
import functools
from dataclasses import replace

import numpy as np
import torch

import vadfast
from tests.tables import correlated, hide
from vadfast.data.schema import LEAST_ROWS
from vadfast.inference.amortised import Amortised, Route, empty_network
from vadfast.kernels.ops import Ops
from vadfast.kernels.torch_ops.trees import Splits
from vadfast.lookups.levels import Design, Rows, published, summarise
from vadfast.lookups.lookup import CONSTANT_GRADES, GRADES, Lookup, Lookups
from vadfast.model.bank import no_hashes
from vadfast.model.likelihoods import Likelihood, encode
from vadfast.regressions.trees import DEPTH, Forest
from vadfast.rules.constraints import Implication, Linear

PLAIN, SKEWED, CENSORED, WHOLE, CODED, CONSTANT, TWO_VALUED, WEEK, AREA, STORE, TOWN, SIZE = range(12)
KINDS = {
    TWO_VALUED: "number",
    WHOLE: "integer",
    WEEK: "number",
    STORE: "key",
    TOWN: "category",
    SIZE: "category",
}
STORES, CODES = 40, (1.0, 2.0, 5.0, 9.0, 14.0)


def whole_rows(count, seed):
    """In the model's order. A store fixes its area and its town."""
    table, random = correlated(count, SIZE + 1, seed, noise=0.3), np.random.default_rng(seed)
    store = random.permutation(count) % STORES
    table[:, PLAIN] += np.sin(store)
    table[:, SKEWED] = np.exp(1.5 * table[:, SKEWED])
    table[:, CENSORED] = table[:, CENSORED].clip(min=0)
    table[:, WHOLE] = (9 * table[:, WHOLE]).round()
    table[:, CODED] = np.array(CODES)[np.digitize(table[:, CODED], [-1, -0.3, 0.3, 1])]
    table[:, TWO_VALUED] = np.where(table[:, TWO_VALUED] > 0, 0.5, 2.5)
    table[:, CONSTANT], table[:, WEEK] = 0.1, 0.75 * random.integers(3, size=count)
    table[:, AREA], table[:, STORE], table[:, TOWN] = np.cos(store), store, store % 4
    table[:, SIZE] = np.digitize(table[:, SIZE], [-0.5, 0.5])
    return table


@functools.cache
def busy_model():
    """On the CPU's backend."""
    table, random = whole_rows(480, 0), torch.Generator().manual_seed(0)
    options = {"epochs": 12, "hidden": (8, 8), "latent_dim": 3, "effort": "fast", "find_rules": False}
    ensemble = vadfast.fit(hide(table, 0.1), kinds=KINDS, **options)._ensemble
    members = [replace(each, bank=each.bank.take(slice(60 + 30 * each.index))) for each in ensemble.members]
    (block,) = ensemble.regressions.blocks
    columns = list(ensemble.schema.columns)
    columns[CODED] = replace(columns[CODED], codes=CODES)
    schema = replace(ensemble.schema, columns=tuple(columns))
    regressions = replace(ensemble.regressions, schema=schema, blocks=[_busy_block(block, random)])
    return replace(ensemble, members=members, schema=schema, regressions=regressions, lookups=_lookups(table))


def _implication(source, target, *clauses, excludes=False):
    return Implication([source, target], np.array(clauses, float).T, excludes)


# The busy model has not learned these, so its fills and draws often break them, and so do observed cells.
RULES = (
    Linear([SKEWED, PLAIN, CENSORED], [1, -1, -1], 1 - 1e-10, 1 + 1e-10),
    Linear([CODED, WHOLE], [1, -1], 0, np.inf),
    _implication(CODED, SIZE, (1, 1, 0, 0), (2, 2, 0, 1), (14, 14, 2, 2)),
    _implication(SIZE, CODED, (1, 1, 5, 5), excludes=True),
    _implication(TOWN, WHOLE, (1, 2, -3, 3), excludes=True),
    _implication(TWO_VALUED, TOWN, (0.5, 0.5, 1, 2), excludes=True),
)
# For `many_classes`. They leave only the last few.
LATE_CLASSES = (_implication(0, 2, (-0.5, 9, 35, 39)), _implication(1, 3, (-9, -1, 66, 69)))
# No row can meet both, but intervals show that only once one of the cells has a value.
CONTRADICTIONS = (
    _implication(SIZE, TOWN, (0, 0, 0, 0), (1, 1, 1, 2), (2, 2, 3, 3)),
    _implication(SIZE, TOWN, (0, 0, 0, 0), (1, 1, 1, 2), (2, 2, 3, 3), excludes=True),
)


def amortised(ensemble, route):
    """With encoders that are not trained, so their rows need several rounds."""
    encoders, random = [empty_network(each) for each in ensemble.members], torch.Generator().manual_seed(0)
    for encoder in encoders:
        encoder.network.weights = 0.1 * torch.randn(encoder.network.size(), generator=random)
    return replace(ensemble, amortised=Amortised(route, ensemble.members, encoders[: route.members]))


def with_unusual_rows(ensemble, rows):
    """Of rows like these, some then have too few cells for amortised inference, or fit too badly."""
    _, fit, cells = ensemble.amortised.attempt(encode(ensemble.transform, rows), no_hashes(rows))
    limits = {"least_cells": cells.quantile(0.1), "least_fit": fit.quantile(0.2, interpolation="midpoint")}
    route = replace(ensemble.amortised.route, **{name: float(value) for name, value in limits.items()})
    return replace(ensemble, amortised=replace(ensemble.amortised, route=route))


ROUTES = {"one member": Route(members=1, entries=0), "two with banks": Route(members=2, entries=40)}


def _busy_block(block, random):
    def uniform(*shape):
        return torch.rand(shape, generator=random)

    features, trees = len(block.features), torch.arange(len(block.features)) % 4 * 2
    splits = Splits(
        (32 * uniform(trees.sum(), 2**DEPTH - 1)).byte(), 2 * uniform(trees.sum(), 2**DEPTH - 1) - 1
    )
    starts = torch.nn.functional.pad(trees.cumsum(0), (1, 0))
    shares = {name: uniform(features).double() / 2 for name in ("shrinkage", "network", "trees")}
    shares["network"][::3] = 0
    latent = uniform(SIZE + 1).double().index_fill_(0, torch.tensor([WHOLE, AREA]), 0)[block.features.column]
    slopes = (uniform(*block.slopes.shape) - 0.5) / 16
    slopes[block.features.is_class, -1, 1] *= 48  # so that the latent model's classes are often changed
    keys = replace(
        block.keys,
        means=2 * uniform(*block.keys.means.shape) - 1,
        effects=uniform(*block.keys.effects.shape) - 0.5,
        counts=LEAST_ROWS * (3 * uniform(*block.keys.counts.shape)).floor(),  # no model keeps fewer
        variances=uniform(*block.keys.variances.shape),
        slopes=(uniform(*block.keys.slopes.shape) - 0.5) / 8,
    )
    return replace(
        block,
        keys=keys,
        slopes=slopes,
        networks=replace(block.networks, weights=(uniform(*block.networks.weights.shape) - 0.5) / 2),
        forest=Forest(splits, (uniform(trees.sum(), 2**DEPTH) - 0.5) / 4, starts),
        weights=replace(
            block.weights,
            latent=latent,
            latent_draws=latent**0.25,
            most_std=0.5 + uniform(features).double(),
            **shares,
        ),
    )


def _lookups(table):
    """Each votes on all its columns. The first also has exact targets, and only one source."""
    by_store = _lookup(table, [STORE], [AREA, TOWN, PLAIN], [WHOLE], [-1])
    by_store.is_exact[:2, :CONSTANT_GRADES] = True
    return Lookups((by_store, _lookup(table, [WEEK, STORE], [PLAIN, SIZE], [CENSORED, TOWN], [-1, 2])))


def _lookup(table, sources, targets, inputs, classes):
    random, sources, targets = np.random.default_rng(len(sources)), np.array(sources), np.array(targets)
    slopes = random.normal(0, 0.1, (len(targets), len(inputs))) * (targets == PLAIN)[:, None]
    described = targets, targets >= STORE, np.full(len(targets), 0.6)
    grouped = sources >= STORE, np.full(len(sources), 0.8)
    adjusted = np.array(inputs), np.array(classes), np.full(len(inputs), 1.5), slopes
    design = Design(sources, *described, *grouped, *adjusted, np.array([PLAIN]))
    levels = summarise(design, Rows(table, np.empty((0, len(table)))))
    bounds = np.tile([[-np.inf], [np.inf]], table.shape[1])
    levels = published(design, levels, bounds, np.zeros(len(targets), bool))
    odds = random.random((len(design.columns), GRADES))
    odds[:, -1] = 0  # of a level with too few cells
    return Lookup(design, levels, np.zeros((len(targets), GRADES), bool), odds)


def moved(value, ops, device):
    """A model, or any part of one, on another backend."""
    if isinstance(value, Ops | torch.device):
        return ops if isinstance(value, Ops) else device
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, Likelihood):
        return Likelihood(moved(value.decoder, ops, device))
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value))
        return replace(value, **{name: moved(getattr(value, name), ops, device) for name in fields})
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(moved(each, ops, device) for each in value)
    return value


def _shaped(table, **options):
    sizes = {"epochs": 10, "hidden": (8, 8), "latent_dim": 2, "effort": "fast", "find_rules": False}
    return vadfast.fit(table, **sizes | options)._ensemble, torch.tensor(table[:30])


def _with_blocks(change):
    model, rows = _shaped(hide(correlated(300, 5, noise=0.3)), members=1)
    blocks = change(*model.regressions.blocks)
    return replace(model, regressions=replace(model.regressions, blocks=blocks)), rows


def without_the_latent_model(block):
    zeros = torch.zeros_like(block.weights.latent)
    return [replace(block, weights=replace(block.weights, latent=zeros, latent_draws=zeros))]


def _halves(block):
    is_first = torch.arange(len(block.features)) < 2
    return [replace(block, is_own=is_first), replace(block, is_own=~is_first)]


def _empty_columns():
    table = hide(correlated(300, 5, noise=0.3))
    table[:, 1], table[20:, 2] = np.nan, np.nan
    return _shaped(table, members=3)


def _only_categories():
    table = np.digitize(correlated(300, 5, noise=0.3), [-0.5, 0.5]).astype(float)
    table[:, 4] = np.arange(300) % 32
    return _shaped(hide(table), kinds=dict.fromkeys(range(5), "category"))


def many_classes():
    """One category has features in the regressions, and the other is a key there."""
    table = correlated(1200, 4, noise=0.3)
    ranks = table.argsort(0).argsort(0) / len(table)
    table[:, 2:] = np.floor(ranks[:, 2:] * [40, 70])
    model, rows = _shaped(hide(table), kinds={2: "category", 3: "category"}, members=1)
    assert model.members[0].decoder.classes == (40, 70)
    (block,) = model.regressions.blocks
    half = torch.full_like(block.weights.latent, 0.5)
    block = replace(block, weights=replace(block.weights, latent=half, latent_draws=half))
    return replace(model, regressions=replace(model.regressions, blocks=[block])), rows


def _wide_by_its_classes():
    """A row that lacks both categories lacks most of its features, but few of its cells."""
    table = correlated(1200, 4, noise=0.3)
    table[:, 2:] = table[:, 2:].argsort(0).argsort(0) * 50 // len(table)
    model, rows = _shaped(hide(table), kinds={2: "category", 3: "category"}, members=1)
    rows[:, :2], rows[:, 2:] = torch.tensor(table[:30, :2]), np.nan
    return model, rows[:3]


def most_latents():
    return _shaped(hide(correlated(300, 50, noise=0.3), 0.05), latent_dim=48, members=1)


def _wide():
    """Its encoder has too many inputs for the fused kernel. One row is half empty, and one mostly."""
    model, rows = _shaped(hide(correlated(600, 100, noise=0.3), 0.1), members=1)
    rows[1, 10:], rows[2, 50:] = np.nan, np.nan
    return amortised(model, Route(members=1, entries=0)), rows[:12]


# Each gives a model and some rows.
SHAPES = {
    "no blocks": lambda: _with_blocks(lambda block: []),
    "two blocks": lambda: _with_blocks(_halves),
    "no latent model": lambda: _with_blocks(without_the_latent_model),
    "empty columns": _empty_columns,
    "only categories": _only_categories,
    "wide": _wide,
    "wide by its classes": _wide_by_its_classes,
    "most latents": most_latents,
    "many classes": many_classes,
    "wide decoder": lambda: _shaped(hide(correlated(300, 12, noise=0.3)), hidden=(70, 66), latent_dim=9),
}
