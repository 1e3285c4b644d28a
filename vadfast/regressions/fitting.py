"""Fits the regressions of a block, one part after another, and judges each on held-out cells."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.ranks import Ranks
from ..data.schema import Schema
from ..kernels.ops import Ops
from .block import Block, linear_block
from .examples import EXAMPLE_ROWS, ExampleMaker, Examples, example_rows, find_causes, find_exact_stds
from .extrapolation import endless, fit_extrapolation
from .features import Features, widest
from .further import FurtherRows, key_sums, more_trees
from .inputs import choose_inputs
from .keys import Keys, fit_keys, keys_of
from .linear.fitting import Normals, fit_normals, update_normals
from .linear.normal import Normal, are_rare
from .networks import train_networks
from .noise import with_noise
from .stacking import HeldOutCells, weigh_corrections, weigh_latent_model
from .stage import draw_block
from .trees import boost

_SKEWED = 2.0  # a line is no guide to such a column beyond its training rows; following one cost spambase 2%


class Sample(NamedTuple):
    """Training rows in the user's units. The held-out ones come first, and both sorts are in random order."""

    schema: Schema
    values: Tensor  # [rows, columns]
    is_held: Tensor  # bool [rows, columns]
    members: int  # of the latent model
    expectation: Tensor  # the first member's, of the held-out rows
    starts: Tensor  # [columns] where each begins in an expectation
    draw_latent: Callable[[Tensor, Tensor, Tensor, int], Tensor]  # the whole rows, then as `LatentDraws`
    new_rows: Callable[[], Tensor]  # whole ones, from the latent model's prior
    further: FurtherRows
    share: float  # in an update, the new rows' share of all
    replayed: Tensor | None  # rows like those behind an earlier block, if it is to learn anew


@dataclass(frozen=True, eq=False)
class BlockFit:
    """It gives two blocks, of which the second has not seen the held-out cells."""

    ops: Ops
    sample: Sample
    random: np.random.Generator
    ranks: Ranks

    def new(self, features: Features, is_own: Tensor) -> tuple[Block, Block]:
        normals = fit_normals(self.ops, features, *self._encoded(features), self.sample.new_rows, self.ranks)
        extrapolation = fit_extrapolation(features, normals.whole, self.sample.values, self.ranks)
        block = replace(self._linear(features, is_own, normals), extrapolation=extrapolation)
        return self._learned(block, normals.partial, self.sample.values)

    def updated(self, earlier: Block) -> tuple[Block, Block]:
        """The normal takes in every update. The other parts are learned anew only beside replayed rows."""
        sample, features = self.sample, earlier.features
        past = earlier.normal, earlier.observed, sample.share
        normals = update_normals(self.ops, *past, *self._encoded(features), self.ranks)
        extrapolation = earlier.extrapolation.widened(features, sample.values, self.ranks)
        if sample.replayed is not None:
            block = self._linear(features, earlier.is_own, normals)
            block = replace(
                block,
                keys=self._updated_keys(earlier, normals.whole),
                weights=earlier.weights,
                extrapolation=extrapolation,
            )
            share = min(1, example_rows(normals.whole) / (len(sample.values) + len(sample.replayed)))
            rows = [each[: math.ceil(share * len(each))] for each in (sample.values, sample.replayed)]
            return self._learned(block, normals.partial, torch.cat(rows), len(rows[0]))
        spread = earlier.donors.spread * normals.whole.optimism / earlier.normal.optimism
        block = replace(earlier, normal=normals.whole, observed=normals.observed, extrapolation=extrapolation)
        block = replace(block, keys=self._updated_keys(earlier, normals.whole))
        judged = replace(block, normal=normals.partial)
        held = self._held_out(judged, (block.weights.usual_std * spread).square())
        weights = weigh_latent_model(self.ops, judged, held)
        block = replace(block, weights=weights, donors=replace(block.donors, spread=spread))
        return block, replace(judged, weights=weights)

    def _updated_keys(self, earlier: Block, normal: Normal) -> Keys:
        if not len(earlier.keys.columns):
            return earlier.keys
        causes = find_causes(
            earlier.features.encode(self.sample.values[:EXAMPLE_ROWS]), earlier.features, self.ranks
        )
        maker = ExampleMaker(
            self.ops, replace(earlier, normal=normal), causes, normal.are_independent, self.random
        )
        keys = self._with_means(earlier.keys, earlier.features, normal)
        sums = key_sums(maker, keys, self.sample.further, 0, self.ranks)
        keys = keys.moved(earlier.normal, normal, earlier.features.owner, earlier.inputs)
        return keys.updated(sums) if sums else keys

    def _with_means(self, keys: Keys, features: Features, normal: Normal) -> Keys:
        """A mean of a rare feature would show in which level its one or two unusual rows are."""
        if not len(keys.columns):
            return keys
        x, is_held, _ = self._encoded(features)
        return keys.with_means(
            self.sample.values, x.masked_fill_(is_held | normal.are_independent, math.nan), self.ranks
        )

    def _encoded(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, their held-out cells, and which features are dates."""
        x = features.encode(self.sample.values)
        return x, self.sample.is_held[:, features.column] & ~x.isnan(), self._are_dates(features)

    def _are_dates(self, features: Features) -> Tensor:
        kinds = [self.sample.schema.columns[place].kind for place in self.sample.schema.modelled]
        is_date = torch.tensor([kind == "date" for kind in kinds], device=features.column.device)
        return is_date[features.column] & ~features.is_bent

    def _linear(self, features: Features, is_own: Tensor, normals: Normals) -> Block:
        keys = keys_of(self.sample.schema, len(features), is_own.device)
        keys = self._with_means(keys, features, normals.whole)
        is_date = self._are_dates(features)
        inputs = self.ranks.of_lead(choose_inputs(self.ops, normals.whole, features, self.sample.values))
        return linear_block(features, is_own, inputs, normals.whole, normals.observed, keys, is_date)

    def _learned(
        self, linear: Block, normal: Normal, values: Tensor, real: int | None = None
    ) -> tuple[Block, Block]:
        """`normal` lacks the held-out cells. All `values` after the first `real` are replayed."""
        features = linear.features
        causes = find_causes(features.encode(values[:EXAMPLE_ROWS][:real]), features, self.ranks)
        linear = replace(linear, turn=causes.sum(1)[features.owner])
        values = values[: self.ranks.part(example_rows(linear.normal))]
        is_held = self.sample.is_held[: len(values)][:real]
        is_held = torch.nn.functional.pad(is_held, (0, 0, 0, len(values) - len(is_held)))
        maker = ExampleMaker(
            self.ops, linear, causes, are_rare(features.encode(values), self.ranks), self.random
        )
        if causes.any():  # a first round learns from examples that need no draws, and then makes the others
            first = self._from_examples(_first_round(maker), normal, values, is_held, is_last=False)[0]
            maker = replace(maker, complete=partial(self._completed, first))
        return self._from_examples(maker, normal, values, is_held, is_last=True)

    def _completed(self, block: Block, values: Tensor) -> Tensor:
        """By the regressions alone. The block draws its partners too, from the normal."""
        weights = replace(block.weights, latent_draws=0 * block.weights.latent_draws)
        block = replace(block, weights=weights, is_own=torch.ones_like(block.is_own))
        chances = torch.from_numpy(self.random.random((1, len(values), 1 + values.shape[1]))).to(values)
        drawn = values.clone()[None]
        draw_block(self.ops, block, values, drawn, chances, ~block.is_own, [self.random])
        return drawn[0]

    def _from_examples(
        self, maker: ExampleMaker, normal: Normal, values: Tensor, is_held: Tensor, is_last: bool
    ) -> tuple[Block, Block]:
        """The first round does without further rows, the trees and the latent model's draws."""
        ops, random, ranks, features = self.ops, self.random, self.ranks, maker.block.features
        examples = maker.every(values)
        exact_std = find_exact_stds(examples, maker.block.normal, ranks)
        weights = replace(maker.block.weights, exact_std=exact_std)
        block = replace(maker.block, is_drawn=self._choose_scales(features, examples), weights=weights)
        maker, has_further = replace(maker, block=block), is_last and self.sample.replayed is None
        first = max(len(values), len(self.sample.expectation))  # of the further rows
        held = is_held[examples.cells.row, features.column[examples.cells.feature]]
        order, stops_trees = maker.order(examples, held)
        examples, held = examples.take(order), held[order]
        cells, plain = examples.cells, examples.residual

        if self.sample.replayed is None:
            fit = partial(fit_keys, block.keys, block.inputs, cells, plain)
            keys, residual = fit(torch.ones_like(held), None, ranks)
            sums = key_sums(maker, keys, self.sample.further, first, ranks) if has_further else None
            if sums:
                keys, residual = fit(torch.ones_like(held), sums, ranks)
            partial_keys, _ = fit(~held, sums, ranks)
        else:  # replayed rows are too few to show each level's effects again
            partial_keys, keys, residual = block.keys, block.keys, plain - block.key_effects(cells)
        shown, seeds = (cells.take(~held), residual[~held]), random.spawn(2)
        jobs: list[Callable[[], Any]] = [partial(train_networks, ops, *shown, len(features), seeds[0], ranks)]
        if is_last:
            cases = cells.feature, cells.tree_inputs(ops), residual, stops_trees
            jobs.append(partial(boost, ops, *cases, len(features), seeds[1], ranks))
        networks, *forests = ranks.run(jobs)
        partial_forest, forest = forests[0] if forests else (block.forest, block.forest)

        weights = replace(weights, linear_range=self._linear_range(block, examples))
        block = replace(block, keys=keys, networks=networks, forest=forest)
        judged = replace(block, normal=normal, keys=partial_keys, forest=partial_forest, weights=weights)
        held_out = self._held_out(judged, examples.mean((residual * cells.std).square(), ranks).nan_to_num(1))
        judged = replace(judged, weights=weigh_corrections(ops, judged, held_out))
        if has_further and (more := more_trees(maker, block, judged, held_out, self.sample.further, first)):
            block, judged = (replace(each, forest=each.forest.joined(more)) for each in (block, judged))
            judged = replace(judged, weights=weigh_corrections(ops, judged, held_out))
        judged = replace(judged, weights=weigh_latent_model(ops, judged, held_out))

        block = replace(block, weights=judged.weights)
        draw = partial(self.sample.draw_latent, values) if is_last else None
        return with_noise(ops, block, examples, plain - residual, judged, held_out, draw, random), judged

    def _choose_scales(self, features: Features, examples: Examples) -> Tensor:
        """[features] of a number and its bent copy, the one whose normal makes the examples likelier."""
        cells = examples.cells
        spread = examples.mean(((examples.value - cells.mean) / cells.std).square(), self.ranks).sqrt()
        log_std = examples.mean((cells.std * features.slope(examples.value, cells.feature)).log(), self.ranks)
        loss = log_std + spread.log()
        is_better = features.is_bent & (loss < loss.roll(1))
        return is_better | ~(features.is_bent | is_better.roll(-1))

    def _linear_range(self, block: Block, examples: Examples) -> Tensor:
        examples = examples.take(~examples.observed.isnan())
        cells, old = examples.cells, block.weights.linear_range
        parts = cells.mean.split(cells.feature.bincount(minlength=old.shape[1]).tolist())
        own = [torch.stack(torch.cat(each).aminmax()) for each in zip(parts, old.T, strict=True)]
        found = widest(self.ranks.gather(torch.stack(own, dim=1).cpu())).to(old)
        is_skewed = examples.mean(examples.value**3, self.ranks).abs() > _SKEWED
        return found.where(~is_skewed, endless(1, found.device))

    def _held_out(self, block: Block, noise: Tensor) -> HeldOutCells:
        features, sample = block.features, self.sample
        values, is_held = (each[: len(sample.expectation)] for each in (sample.values, sample.is_held))
        x, shown = features.encode(values), values.masked_fill(is_held, math.nan)
        cells = block.cells(self.ops, shown, is_held[:, features.column] & ~x.isnan())
        latent = features.of_expectation(sample.expectation, sample.starts, cells.row, cells.feature)
        return HeldOutCells(cells, x[cells.row, cells.feature], latent, sample.members, noise, self.ranks)


def _first_round(maker: ExampleMaker) -> ExampleMaker:
    """With keys it takes the gaps for random, since the normal alone knows nothing of the levels.

    Its draws need effects for every pattern of gaps, and columns that cause each other's show none of those.
    """
    return replace(maker, causes=maker.causes & (len(maker.block.keys.columns) == 0))
