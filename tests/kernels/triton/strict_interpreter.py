"""Makes Triton's interpreter show two things that it hides: tensor cores' rounding, and a missing barrier."""

import contextlib
from unittest import mock

import numpy as np
from triton.runtime.interpreter import TensorHandle, interpreter_builder


class Accesses:
    """Takes any element to be any thread's.

    So between two barriers a program may touch what it writes only once, unless it loads a block and stores
    that same block. Within a launch, no program may touch what another writes.
    """

    def __init__(self):
        self.launch()

    def launch(self, *_):
        self.others_read, self.others_wrote, self.own_read, self.own_wrote = set(), set(), set(), set()
        self.barrier()

    def program(self, *_):
        self.others_read |= self.own_read
        self.others_wrote |= self.own_wrote
        self.own_read, self.own_wrote = set(), set()
        self.barrier()

    def barrier(self):
        self.loads, self.wrote = [], set()

    def load(self, pointers, mask, *_):
        touched = self._touch(pointers, mask)
        self.loads.append((pointers.data, touched))
        if pointers.get_element_ty().primitive_bitwidth < 64:  # the plan is read whole, but not all used
            self.own_read |= touched
            assert touched.isdisjoint(self.others_wrote), "a race: reads what another program writes"

    def store(self, pointers, _, mask, *__):
        touched = self._touch(pointers, mask)
        for block, read in self.loads:
            assert touched.isdisjoint(read) or np.array_equal(block, pointers.data), "a race: overwrites"
        assert touched.isdisjoint(self.others_read), "a race: writes what another program reads"
        assert touched.isdisjoint(self.others_wrote), "a race: writes what another program writes"
        self.wrote |= touched
        self.own_wrote |= touched

    def add(self, _, pointers, values, mask, *__):
        """Two additions would be in no order, which only a count may ignore."""
        if pointers.get_element_ty().is_floating():
            self.store(pointers, values, mask)

    def _touch(self, pointers, mask):
        touched = set(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].tolist())
        assert touched.isdisjoint(self.wrote), "a race: no barrier since the write"
        return touched


def in_tf32(values):
    """A tensor core ignores the last 13 bits."""
    cut = (np.ascontiguousarray(values).view(np.uint32) & 0xFFFFE000).view(np.float32)
    return np.where(np.isnan(values), values, cut)


def dot(a, b, total, precision, _):
    """Every element adds its terms in one order, as on tensor cores. BLAS does not promise that."""
    a, b = map({"IEEE": np.asarray, "TF32": in_tf32}[precision.name], (a.data, b.data))
    with np.errstate(all="ignore"):  # a row that is on no list holds whatever its memory did
        return TensorHandle(total.data + (a.T[:, :, None] * b[:, None]).sum(0), total.dtype.scalar)


@contextlib.contextmanager
def strict_interpreter():
    accesses = Accesses()
    watchers = {
        "set_grid_dim": accesses.launch,
        "set_grid_idx": accesses.program,
        "create_barrier": accesses.barrier,
        "create_masked_load": accesses.load,
        "create_masked_store": accesses.store,
        "create_atomic_rmw": accesses.add,
    }

    def watched(name):
        original = getattr(interpreter_builder, name)
        return lambda *arguments: (watchers[name](*arguments), original(*arguments))[1]

    with mock.patch.multiple(
        interpreter_builder, create_dot=dot, **{name: watched(name) for name in watchers}
    ):
        yield
