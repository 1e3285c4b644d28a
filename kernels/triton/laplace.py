"""The arguments, workspaces and results of the kernels that find rows' modes, whether fused or wide."""

from typing import NamedTuple

import triton
from torch import Tensor

from . import launching

JACOBIAN_CELLS = 1 << 27  # at once


class Rounds(NamedTuple):
    steps: int  # in each
    most: int
    converged: float  # a row stops once a further step is expected to gain no more nats than this


class Modes(NamedTuple):
    outputs: Tensor  # [rows, outputs]
    log_lik: Tensor  # [rows]
    log_evidence: Tensor  # [rows] by the Laplace approximation


class Normals(NamedTuple):
    """The Laplace approximations themselves."""

    modes: Tensor  # [rows, latents]
    inverse_roots: Tensor  # [rows, latents, padded latents] W, such that W' W is the covariance


def empty_workspaces(rows: Tensor, lanes: int, size: int, per_processor: int) -> Tensor:
    """[programs, size], for as many programs as the rows, the card and `JACOBIAN_CELLS` allow."""
    most = min(per_processor * launching.processors(rows.device), max(JACOBIAN_CELLS // size, 1))
    return rows.new_empty(min(triton.cdiv(len(rows), lanes), most), size)
