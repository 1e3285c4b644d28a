"""The last stage on a card. `Member.best_guess` and `Ensemble.allowed` define it."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ...data.schema import Schema
from ...data.transform import Transform
from ...kernels.triton.fill import guesses as kernels
from ...kernels.triton.fill.tables import table_of
from ...kernels.triton.lists import RowList
from ...regressions.stage import Regressions
from .chunk import Chunk


class Guesses:
    def __init__(self, transform: Transform, regressions: Regressions, first_classes: Tensor) -> None:
        self.allowed, self.codes = _allowed(transform, regressions), _codes(transform, regressions.schema)
        self._constants = self.allowed, self.codes, first_classes

    def __call__(self, chunk: Chunk, answers: Tensor, filled: Tensor, left: RowList, is_drawn: bool) -> None:
        """`answers` are the rows' expectations, or one draw. `left` gets the rows that are not `filled`."""
        most_codes, numeric = self.codes.shape
        chunk.launch(
            kernels.write_guesses,
            *(chunk.values, answers, *self._constants, chunk.is_left, filled, *left),
            *(chunk.rows, chunk.columns, numeric, answers.shape[1], most_codes, int(is_drawn)),
        )


def _allowed(transform: Transform, regressions: Regressions) -> Tensor:
    schema, (least, most) = regressions.schema, transform.bounds
    spacing = least.new_tensor([schema.columns[place].spacing for place in schema.numeric])
    for_zero = transform.least_positive if regressions.blocks else torch.full_like(least, math.nan)
    for_zero = schema.snap(functional.pad(for_zero, (0, len(schema.classes))), transform.bounds)
    is_modelled = ~transform.centre.isnan()
    is_modelled[schema.keys] = False
    return table_of(kernels.Allowed(least, most, spacing, for_zero[: transform.columns], is_modelled))


def _codes(transform: Transform, schema: Schema) -> Tensor:
    """[most codes, numeric] those within each column's bounds, and then inf."""
    columns = [
        [code for code in schema.columns[place].codes or () if low <= code <= high]
        for place, (low, high) in zip(schema.numeric, transform.bounds.T.tolist(), strict=True)
    ]
    most = max(map(len, columns), default=0)
    padded = [codes + [math.inf] * (most - len(codes)) for codes in columns]
    return transform.bounds.new_tensor(padded).view(len(columns), most).T.contiguous()
