"""`model.history`: the training curves, and each column's error on held-out cells."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.schema import Schema
from ..model.history import CATEGORICAL_ERRORS, CURVES, NUMERIC_ERRORS
from .initialisation.initial_model import Initialiser
from .loop import Run


def make_history(
    run: Run, origin: Initialiser, truth: Tensor, filled: Tensor, determined: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """`truth` is the held-out rows in the user's units, and `filled` the model's guess at them."""
    held_out = origin.held_out
    transform = origin.training.transform
    schema = origin.training.data.table.schema
    shown = truth.masked_fill(held_out.cells, torch.nan)
    total = held_out.ranks.sum
    plain = total(shown.nansum(0)) / total((~shown.isnan()).sum(0))
    for c, count in enumerate(schema.classes, transform.columns):
        plain[c] = total(shown[:, c][~shown[:, c].isnan()].long().bincount(minlength=count)).argmax()
    known = determined(shown)
    ours = filled.where(known.isnan(), known)

    history: dict[str, Any] = dict(
        zip(CURVES, (run.loss, list(run.checks), list(run.checks.values())), strict=True)
    )
    constant = (transform.scale == 0) & ~transform.centre.isnan()
    for guess, rmse_name, rate_name in zip((ours, plain), NUMERIC_ERRORS, CATEGORICAL_ERRORS, strict=True):
        rmse = held_out.rmse(guess - truth)[: transform.columns].masked_fill(constant, 0)
        rmse = joined_errors(rmse, schema)
        rate = held_out.rmse((guess != truth).double())[transform.columns :].square()
        for name, places, errors in (
            (rmse_name, schema.numeric, rmse),
            (rate_name, schema.categorical, rate),
        ):
            history[name] = np.full(len(schema.columns), np.nan)
            history[name][places] = errors.cpu().numpy()
        history[rmse_name][[schema.numeric[key] for key in schema.keys]] = np.nan
    return history


def joined_errors(rmse: Tensor, schema: Schema) -> Tensor:
    """[numeric columns], where an angle has in both its places the error of its point on the circle."""
    for index in schema.cosines:
        rmse[index : index + 2] = rmse[index : index + 2].norm()
    return rmse
