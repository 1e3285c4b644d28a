"""The outputs, buffers and grids of the fused kernels. No call waits for the device."""

from typing import Any

import torch
import triton
from torch import Tensor

from ...decoder import Mlp
from ...gauss_newton import Mode, empty_mode
from .. import launching
from ..laplace import JACOBIAN_CELLS, Modes, Normals, Rounds, empty_workspaces
from ..lists import RowList
from ..products import PART
from . import mlp, modes, newton
from .packing import HEAD, packing_of

WARPS = 2  # each takes 16 rows of a tile through all the layers, so no activation passes between them
_PROGRAMS_PER_PROCESSOR = 4  # of `find_modes`, whose registers leave room for no more


class PackedMlp:
    """A copy of a decoder's weights as they are now, in the form that the fused kernels take."""

    def __init__(self, decoder: Mlp) -> None:
        self.decoder, self.packing = decoder, packing_of(decoder)
        self.padded_latents = self.packing.padded.latents
        size, part = len(self.packing.sources), torch.bfloat16 if PART.value.is_bf16() else torch.float32
        packed = decoder.weights.new_empty(4, size, dtype=part)
        arguments = (decoder.weights.contiguous(), self.packing.sources, packed, size)
        launching.launch(mlp.pack_weights, triton.cdiv(size, mlp.PACK_BLOCK.value), WARPS, *arguments)
        self._noise = decoder.floor.contiguous(), decoder.limits.contiguous()
        self._network = packed, self.packing.layout

    def decode(self, z: Tensor, x: Tensor | None, outputs: Tensor | None, log_lik: Tensor | None) -> None:
        """Fills what is given, for `z` [pairs, latents], of which each row of `x` has as many."""
        samples = 1 if x is None else len(z) // max(len(x), 1)
        # The kernel leaves an absent tensor alone, so any other can stand in for it.
        rows, *results = (z if each is None else each for each in (x, outputs, log_lik))
        wanted = int(outputs is not None), int(log_lik is not None)
        self._over_tiles(
            newton.decode_tiles, z, rows, *self._noise, *self._network, *results, len(z), samples, *wanted
        )

    def gauss_newton(self, x: Tensor, start: Tensor, steps: int, root: bool) -> Mode:
        rows, latents = start.shape
        mode = empty_mode(self.decoder, x, root)
        size = max(JACOBIAN_CELLS // (latents * self.packing.located_heads * HEAD.value), 1)
        for part in (slice(first, first + size) for first in range(0, rows, size)):
            self._round(
                x[part], start[part], steps, Mode._make(each if each is None else each[part] for each in mode)
            )
        self.decode(mode.z, x, mode.outputs, mode.log_lik)
        return mode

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
        """Fills `found` for the chosen rows. Each starts from its own line of `starts`, or the `picked` one.

        The decoder must have a std for each cell.
        """
        padded, heads = self.packing.padded, self.packing.located_heads
        size = modes.workspace_size(padded.latents, heads)
        workspaces = empty_workspaces(x, mlp.LANES.value, size, _PROGRAMS_PER_PROCESSOR)
        # The kernel leaves an absent tensor alone, so any other of its type can stand in for it.
        picks = x.new_empty(1, dtype=torch.int64) if picked is None else picked
        launching.launch(
            modes.find_modes,
            len(workspaces),
            WARPS,
            *(x, starts, picks, *chosen, *self._noise, *self._network, workspaces, *found),
            *(normals or (x, x)),
            *(size, int(picked is not None), int(normals is not None), *rounds, *padded),
            num_stages=1,
        )

    def _round(self, x: Tensor, start: Tensor, steps: int, mode: Mode) -> None:
        """Fills `mode`, but for its log-likelihood. Its outputs are left at those of the start."""
        (rows, latents), padded, decoder = start.shape, self.packing.padded, self.decoder
        jacobian = x.new_empty(rows, latents, self.packing.located_heads, HEAD.value)
        self._over_tiles(newton.differentiate, start, *self._network, mode.outputs, jacobian, rows)

        inverse_root = x.new_empty(rows, latents, padded.latents)
        raw_stds = decoder.raw_stds(decoder.weights) if decoder.noise == "column" else x
        given = (jacobian, mode.outputs, x, *self._noise, raw_stds, self.packing.layout)
        factors = (inverse_root, x if mode.root is None else mode.root, mode.log_det)
        # One warp, which then reduces the row's square with no barrier.
        launching.launch(
            newton.factorise,
            rows,
            1,
            *given,
            *factors,
            int(mode.root is not None),
            padded.latents,
            num_stages=1,
        )

        results = (mode.outputs, inverse_root, mode.z, mode.left)
        self._over_tiles(newton.take_steps, start, x, *self._noise, *self._network, *results, rows, steps)

    def _over_tiles(self, kernel: Any, z: Tensor, *others: object) -> None:
        tiles = triton.cdiv(len(z), mlp.LANES.value)
        launching.launch(kernel, tiles, WARPS, z, *others, *self.packing.padded, num_stages=1)
