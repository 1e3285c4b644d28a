"""The found rules' stages on a card. `Chunk` in structure/chunk.py defines them."""

from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn import functional

from ...kernels.philox import derive_key
from ...kernels.triton import launching
from ...kernels.triton.fill.prediction import CELL_WARPS, CELLS
from ...kernels.triton.fill.rules import solver as kernels
from ...kernels.triton.fill.rules.network import Network
from ...kernels.triton.fill.rules.state import state_lines, workspace_lines
from ...kernels.triton.fill.tables import MOST_REGISTERS
from ...kernels.triton.lists import RowList
from ...rules.solver import Solver
from .chunk import Chunk
from .lookups import LookupStages
from .network import network_of

_PROGRAMS_PER_PROCESSOR = 8  # twice what one holds


class Truncation(NamedTuple):
    """What keeps a sweep of some draws within the rules."""

    network: Network
    states: Tensor  # [draws, lines, rows]
    keys: Tensor  # int64 [draws] of their noise
    first_row: int
    rows: int  # that have states; the rest are copies

    def arguments(self, rows: slice, programs: int) -> tuple[object, ...]:
        """Those that `sweep_rows` takes, for a part of the rows."""
        states = self.states[:, :, rows]
        workspaces = _workspaces(states[0], programs)
        sizes = states.stride(0), self.first_row + rows.start, self.rows - rows.start
        return self.network, states, self.keys, workspaces, *sizes


class RuleStages:
    """The tables of a solver that has only found rules.

    Attributes:
        lines: Of a row's state.
        is_class_voted: Whether the group-bys vote on a category that the rules read.
    """

    def __init__(self, solver: Solver, lookups: LookupStages, first_classes: Tensor) -> None:
        self.network, self.lookups = network_of(solver, first_classes.device), lookups
        self.first_classes, self.numeric = first_classes, len(solver.rules.schema.numeric)
        self.lines = state_lines(len(solver.columns), len(solver.found))
        self.is_class_voted = any(column >= self.numeric for column in lookups.voted & {*solver.columns})


class Problem:
    """Some rows, and what the rules leave open in them.

    Attributes:
        known: The rows with the gaps filled that leave no doubt.
        cells: How many numbers the rows' states hold.
    """

    def __init__(self, rules: RuleStages, values: Tensor) -> None:
        self._rules, self._states = rules, values.new_empty(rules.lines, len(values))
        self.known, self.cells = values.clone(memory_format=torch.contiguous_format), self._states.numel()
        self._launch(kernels.settle_rows, self.known, self._states, *values.shape)
        if not rules.lookups.is_empty:
            self.known = rules.lookups.fill(self.known)
            self._launch(kernels.give_cells, self.known, self._states, *values.shape, 1)

    def before_votes(self, expectation: Tensor) -> Tensor:
        """A class that the rules refuse is replaced by chances that the group-bys have not changed."""
        return expectation.clone() if self._rules.is_class_voted else expectation

    def truncation(self, draws: range, seed: int, first_row: int, slots: int) -> Truncation:
        """For a chunk that has so many `slots` after these rows."""
        start = self._states.clone()
        self._launch(kernels.give_cells, self.known, start, *self.known.shape, 0)
        keys = [derive_key(derive_key(seed, "retry", 0), "truncation", draw) for draw in draws]
        bits = torch.from_numpy(np.array(keys, np.uint64).view(np.int64))
        states = functional.pad(start, (0, slots)).repeat(len(draws), 1, 1)
        sent = launching.upload(bits, start.device)
        return Truncation(self._rules.network, states, sent, first_row, len(self.known))

    def solve(self, chunk: Chunk, filled: Tensor, expectation: Tensor | None, left: RowList) -> None:
        """Moves the cells of `filled` that break a rule. `left` gets the rows in which that fails.

        A draw has no `expectation`. A fill uses the states up, so it can be solved only once.
        """
        rules, is_draw = self._rules, expectation is None
        states = self._states.clone() if is_draw else self._states
        own, chances = filled[: len(self.known)], filled if expectation is None else expectation
        self._launch(
            kernels.solve_rows,
            *(own, states, chunk.is_left, chances, self.known, chunk.values, rules.first_classes),
            *(*left, *self.known.shape, rules.numeric, chances.shape[1], int(is_draw)),
        )

    def _launch(self, kernel: object, rows: Tensor, states: Tensor, *others: object) -> None:
        most = _PROGRAMS_PER_PROCESSOR * launching.processors(rows.device)
        programs = min(triton.cdiv(len(rows), CELLS.value), most)
        arguments = self._rules.network, states, _workspaces(states, programs), *others
        launching.launch(kernel, programs, CELL_WARPS, rows, *arguments, num_stages=1, maxnreg=MOST_REGISTERS)


def _workspaces(states: Tensor, programs: int) -> Tensor:
    return states.new_empty(programs, workspace_lines(len(states)), CELLS.value)
