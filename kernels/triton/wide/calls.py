"""The buffers and grids of the wide kernels. No call waits for the device."""

import torch
from torch import Tensor

from ...decoder import Mlp
from .. import launching
from ..fused.packing import padded_latents
from ..laplace import Modes, Normals, Rounds, empty_workspaces
from ..lists import RowList
from ..mlp import WARPS
from ..plan import LANES, Call, shape_of, write_plan
from . import modes
from .workspace import round_features

_PROGRAMS_PER_PROCESSOR = 2  # their registers leave room for no more


class WideMlp:
    """It has the methods of `PackedMlp` that a whole fill or draw needs."""

    def __init__(self, decoder: Mlp) -> None:
        self.decoder, self._shape = decoder, shape_of(decoder, 1)
        self.padded_latents = padded_latents(decoder)
        unused = Call._make([0] * len(Call._fields))
        plan = torch.tensor(write_plan(unused, self._shape, decoder), device="cpu")
        tensors = decoder.floor, decoder.limits, decoder.weights
        self._network = (
            *(each.contiguous() for each in tensors),
            launching.upload(plan, decoder.weights.device),
        )

    def decode(self, z: Tensor, x: Tensor | None, outputs: Tensor | None, log_lik: Tensor | None) -> None:
        samples = 1 if x is None else len(z) // max(len(x), 1)
        # The kernel leaves an absent tensor alone, so any other can stand in for it.
        rows, *results = (z if each is None else each for each in (x, outputs, log_lik))
        workspaces = _workspaces(z, self._shape.features)
        launching.launch(
            modes.decode_wide,
            len(workspaces),
            WARPS,
            z,
            *(rows, *self._network, workspaces, *results, len(z), samples, self.decoder.outputs),
            *(int(outputs is not None), int(log_lik is not None)),
            num_stages=1,
        )

    def find_modes(
        self,
        x: Tensor,
        starts: Tensor,
        picked: Tensor | None,
        chosen: RowList,
        rounds: Rounds,
        found: Modes,
        normals: Normals | None = None,
    ) -> None:
        workspaces = _workspaces(x, features := round_features(self._shape))
        picks = x.new_empty(1, dtype=torch.int64) if picked is None else picked
        launching.launch(
            modes.find_wide_modes,
            len(workspaces),
            WARPS,
            *(x, starts, picks, *chosen, *self._network, workspaces, *found, *(normals or (x, x))),
            *(features, self.padded_latents, int(picked is not None), int(normals is not None), *rounds),
            num_stages=1,
        )


def _workspaces(rows: Tensor, features: int) -> Tensor:
    return empty_workspaces(rows, LANES.value, features * LANES.value, _PROGRAMS_PER_PROCESSOR)
