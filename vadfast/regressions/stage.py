"""All of a model's regressions, and their answers for rows in the user's units."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..data.schema import Schema
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.randomness import generator, uniform
from ..kernels.threads import even_parts, in_parallel
from .block import Block
from .features import expectation_starts
from .linear.coefficients import CoefficientDraws
from .sweep import Sweep

_SWEEP_CELLS = {"cpu": 1 << 22, "cuda": 1 << 26}  # at once


@dataclass(frozen=True, eq=False)
class Regressions:
    blocks: list[Block]  # none for the paper's recipe, and in files of formats 1 to 3
    schema: Schema
    ops: Ops
    device: torch.device

    @cached_property
    def latent_means(self) -> Tensor:
        """bool [columns] whose means need the latent model."""
        return self._by_column([block.choices.latent > 0 for block in self.blocks])

    @cached_property
    def latent_draws(self) -> Tensor:
        """bool [columns] that the latent model draws."""
        return self._by_column([block.choices.latent_draws > 0 for block in self.blocks])

    @cached_property
    def starts(self) -> Tensor:
        return expectation_starts(self.schema, self.device)

    @cached_property
    def is_date(self) -> Tensor:
        """bool [columns]"""
        kinds = (self.schema.columns[place].kind for place in self.schema.modelled)
        return torch.tensor([kind == "date" for kind in kinds], device=self.device)

    def blend(self, values: Tensor, hashes: Tensor, expectation: Tensor) -> None:
        """Turns the latent model's `expectation` of the rows into the whole model's, in their gaps."""
        for block in self.blocks:
            features = block.features

            def fill(rows: slice, block: Block = block) -> Tensor:
                latent = block.features.from_expectation(expectation[rows], self.starts)
                latent.nan_to_num_()  # where it has no weight, it was not computed
                return block.means(
                    self.ops, block.features.encode(values[rows]), hashes[rows], latent, self.is_date
                )

            parts = even_parts(len(values), len(features), self.device)
            features.into_expectation(torch.cat(in_parallel(fill, parts)), expectation, self.starts)

    def sweep(
        self, values: Tensor, cells: Tensor, draws: range, seed: int, noise_seed: int, first_row: int
    ) -> None:
        """Completes `cells` [draws, rows, columns], which hold the latent model's draws of its columns."""
        rows, columns = values.shape
        streams = [Stream(derive_key(noise_seed, "sweep", draw), first_row) for draw in draws]
        chances = torch.stack([uniform(self.ops, stream, rows, columns, self.device) for stream in streams])
        for index, block in enumerate(self.blocks):
            if (block.choices.latent_draws > 0).all():
                continue
            randoms = [generator(seed, f"coefficients {index}", draw) for draw in draws]
            coefficients = CoefficientDraws(block.normal, block.observed, randoms)
            x, size = block.features.encode(values), len(block.features)

            def run(
                rows: slice, block: Block = block, x: Tensor = x, own: CoefficientDraws = coefficients
            ) -> None:
                Sweep(self.ops, block, x[rows], own).run(cells[:, rows], chances[:, rows])

            gaps = int(x.isnan().sum()) // len(x)
            in_parallel(run, _parts(len(x), _SWEEP_CELLS[self.device.type] // (size * (len(draws) + gaps))))

    def _by_column(self, flags: list[Tensor]) -> Tensor:
        """True for the columns that are in no block."""
        result = torch.ones(len(self.schema.modelled), dtype=torch.bool, device=self.device)
        for block, own in zip(self.blocks, flags, strict=True):
            result[block.features.column] = own
        return result


def _parts(rows: int, most: int) -> list[slice]:
    """Of even size, and two at least unless the rows are few, so that threads can share them."""
    count = max(-(-rows // max(most, 1)), 2 if rows >= 512 else 1)
    return [slice(rows * part // count, rows * (part + 1) // count) for part in range(count)]
