"""A GPU for machines that have none: its tensors lie on the host, but say "cuda:0" and keep CUDA's rules.

It shows a tensor on the wrong device, a sum that has no fixed order on a card, and a result that hangs on
the CPU's own rounding or signs. It says nothing of speed or streams, and serves only the calling thread.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vadfast.inference.card.ensemble import CardEnsemble
from vadfast.kernels.latents import Latents
from vadfast.kernels.native.cpu import CpuOps, CpuSteps
from vadfast.kernels.steps import DecoderAdam
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.kernels.triton import launching
from vadfast.kernels.triton import ops as triton_ops
from vadfast.kernels.triton import steps as triton_steps

CARD, HOST = torch.device("cuda", 0), torch.device("cpu")
# These take tensors of both devices.
_CROSSING = {"copy_", "_has_compatible_shallow_copy_type", "data"}
# These add with atomics.
_UNORDERED = {"bincount", "histc", "index_add", "index_reduce", "put", "scatter_add", "scatter_reduce"}
_ATOMS = (Tensor, int, float, slice, torch.dtype)

_OPS = (
    "masked_gaussian reparameterize latent_adam bank_attention condition train_networks run_network "
    "run_networks gather_inputs tree_inputs grow_trees run_trees curve_means"
)
_STEPS = "train_step infer_steps weigh_samples decode gauss_newton"
# What the stand-in replaces, and `counting` puts back.
_OWN_METHODS = [
    (owner, {name: getattr(owner, name) for name in names.split()})
    for owner, names in (
        (triton_ops.TritonOps, _OPS),
        (triton_steps.TritonSteps, _STEPS),
        (CardEnsemble, "fill draws"),
    )
]


class CardError(BaseException):
    """Not an Exception, so that no handler in the library can take it for bad input."""


def on_card(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_card")


def _mark(result):
    """The mark is on the storage, so views share it."""
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            tensor.untyped_storage().on_card = True
    return result


def _leaves(value):
    if value is None or isinstance(value, _ATOMS):  # nearly all are, and every torch call comes this way
        return [value]
    if isinstance(value, tuple | list):
        return [leaf for each in value for leaf in _leaves(each)]
    if dataclasses.is_dataclass(value) or isinstance(value, Latents | DecoderAdam):
        value = vars(value)
    return _leaves([*value.values()]) if isinstance(value, dict) else [value]


def _tensors(value):
    return [each for each in _leaves(value) if isinstance(each, Tensor)]


def _is_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class _Devices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "property")
        if name in ("to", "cpu", "cuda", "type_as"):
            return _move(name, *args, **kwargs)
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            pinned = args[0].clone() if name == "pin_memory" else func(*args, **kwargs)
            pinned.is_staged = True
            return pinned

        tensors = _tensors((args, kwargs))
        card = any(map(on_card, tensors))
        if kwargs.get("device") is not None:
            return _make(name, func, args, kwargs, card)
        if not card:
            return func(*args, **kwargs)
        if name in ("device", "is_cuda", "is_cpu"):
            return {"device": CARD, "is_cuda": True, "is_cpu": False}[name]
        _check(name, args, kwargs, tensors)
        with contextlib.nullcontext() if _has_no_sum(name) else _Arithmetic():
            result = func(*args, **kwargs)
        return result if name in _CROSSING else _mark(result)


@functools.cache
def _has_no_sum(name):
    """Most calls are pointwise or views. `_Arithmetic` has nothing to find in them, and is slow."""
    if name in ("shape", "dtype", "ndim", "T", "__len__", "__getitem__", "__bool__", "__invert__"):
        return True
    op = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(op, each) for each in op.overloads()] if hasattr(op, "overloads") else []
    return any(torch.Tag.pointwise in each.tags or each.is_view for each in overloads)


class _Arithmetic(TorchDispatchMode):
    """Sees the ops that torch's functions are made of, and those of a backward pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, result = func.overloadpacket.__name__.removesuffix("_"), func(*args, **(kwargs or {}))
        # A scan along a single axis is shared among blocks, which join in the order that they finish.
        scan = name == "cumsum" and result.dim() and result.numel() == result.shape[args[1]] > 1024
        apart = name == "scatter_add" and args[2].shape[args[1]] == 1  # no two terms meet
        if (name in _UNORDERED or scan) and not apart and result.is_floating_point():
            raise CardError(f"{name} would not repeat bit for bit")
        if name in ("mm", "mv", "bmm", "addmm", "dot") and not result.is_floating_point():
            raise CardError(f"{name} has no CUDA kernel for {result.dtype}")
        if name == "_linalg_eigh":  # each library chooses its own signs
            result[1][..., -1].neg_()
        if name == "linalg_qr":
            result[0][..., -1].neg_()
            result[1][..., -1, :].neg_()
        return result


def _move(name, tensor, *args, copy=False, **kwargs):
    if name == "to":
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    else:
        device, dtype, layout = {"cpu": HOST, "cuda": CARD}.get(name), None, None
    if args and isinstance(args[0], Tensor):
        device, dtype = CARD if on_card(args[0]) else args[0].device, args[0].dtype
    card = on_card(tensor) if device is None else _is_card(device)
    moved = tensor.to(
        HOST if card else device,
        dtype,
        copy=copy or card != on_card(tensor),
        memory_format=layout or torch.preserve_format,
    )
    return _mark(moved) if card else moved


def _make(name, func, args, kwargs, from_card):
    card = _is_card(kwargs["device"])
    if card and kwargs.get("generator") is not None:
        raise CardError(f"{name} on the card, from a generator on the host")
    result = func(*args, **kwargs | {"device": HOST} if card else kwargs)
    if name in ("as_tensor", "asarray") and card != from_card:
        result = result.clone()
    return _mark(result) if card else result


def _check(name, args, kwargs, tensors):
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise CardError("a tensor on the card cannot become a NumPy array")
    if name in _CROSSING:
        return
    if name in ("__getitem__", "__setitem__", "index_put", "index_put_"):
        # A tensor on the card takes indices from the host, and a plain slice is assigned by a copy.
        target, index, *value = args
        indices = [each for each in _tensors(index) if each.dim()]
        plain = not indices and all(
            isinstance(each, int | slice | Tensor | None) or each is ... for each in _leaves(index)
        )
        tensors = [target, *([] if on_card(target) else indices), *([] if plain else _tensors(value))]
        if not any(map(on_card, tensors)):
            return
    writes = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", "__getitem__")
    written = _tensors(kwargs.get("out")) + _tensors(args[:1] if writes else ())
    if kwargs.get("generator") is not None:
        raise CardError(f"{name} on the card, from a generator on the host")
    if not all(map(on_card, written + [each for each in tensors if each.dim()])):
        raise CardError(f"{name} got tensors on both the card and the host")


def _as_kernel(run):
    """All of a kernel's tensors must be on the card, but for a schedule, which must not."""
    signature = inspect.signature(run)

    def launch(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if any(on_card(each) == (name == "schedule") for each in _tensors(value)):
                raise CardError(f"{run.__name__} got {name} on the wrong device")
        with torch._C.DisableTorchFunction():
            return _mark(run(*args, **kwargs))

    return launch


class _Stream:
    """All work is done as it is queued, so there is nothing to wait for."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class _Event:
    def record(self, stream):
        pass

    def synchronize(self):
        pass


@contextlib.contextmanager
def stand_in_gpu(launched=None):
    """The triton backend runs on the CPU's kernels. Torch takes the place of a `CardEnsemble`.

    Given a set `launched`, Triton's own methods run first, but for the kernels, whose names go into the set.
    """
    streams = SimpleNamespace(current=_Stream())
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device_of": contextlib.nullcontext,
        "device": contextlib.nullcontext,
        "Stream": _Stream,
        "Event": _Event,
        "current_stream": lambda device=None: streams.current,
        "stream": lambda stream: mock.patch.object(streams, "current", stream),
        "synchronize": lambda device=None: None,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda: True,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_name": lambda device=None: "a stand-in",
        "get_device_properties": lambda device: SimpleNamespace(
            total_memory=80 << 30, multi_processor_count=132
        ),
    }

    @_as_kernel
    def launch(kernel, *arguments, **options):
        if launched is not None:
            launched.add(kernel.fn.__name__)

    ops = CpuOps("portable")  # which rounds otherwise than the usual build, as a card would
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(launching, launch=launch, capture=lambda launches, device: launches),
        _borrow(triton_ops.TritonOps, ops, _OPS, launched is not None),
        _borrow(triton_steps.TritonSteps, CpuSteps(ops), _STEPS, launched is not None),
        mock.patch.multiple(CardEnsemble, fill=_in_torch, draws=_in_torch),
        limit_native_threads(1),
        _Devices(),
    ):
        yield CARD


def _in_torch(self, *arguments, rules=None):
    *given, in_torch = arguments
    return in_torch(*given)


def _borrow(target, source, names, own_first):
    def borrowed(name):
        own, kernel = getattr(target, name), _as_kernel(getattr(source, name))

        def method(self, *args, **kwargs):
            if own_first:  # on a copy of the optimizer, which counts its steps
                spare = [copy.copy(each) if isinstance(each, DecoderAdam) else each for each in args]
                if not all(map(on_card, _tensors(own(self, *spare, **kwargs)))):
                    raise CardError(f"{name} gave a result on the host")
            return kernel(*args, **kwargs)

        return method

    return mock.patch.multiple(target, **{name: borrowed(name) for name in names.split()})


@dataclasses.dataclass
class Counts:
    """By name, in their order."""

    launches: list[str] = dataclasses.field(default_factory=list)  # of Triton's kernels, and of torch's
    waits: list[str] = dataclasses.field(default_factory=list)


class _CountedCalls(TorchFunctionMode):
    """Finds the copies between the devices, which wait unless they go through pinned memory."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, tensors = func.__name__, _tensors((args, kwargs))
        device = (kwargs or {}).get("device")
        is_queued = any(map(on_card, tensors)) or (device is not None and _is_card(device))
        with _CountedOps(self.counts) if is_queued else contextlib.nullcontext():
            result = func(*args, **(kwargs or {}))
        if (kwargs or {}).get("non_blocking") and getattr(args[0], "is_staged", False):
            return result
        if name in ("to", "cpu") and on_card(args[0]) and not on_card(result):
            self.counts.waits += [name] * (not (kwargs or {}).get("non_blocking"))
            return result
        places = {on_card(each) for each in tensors + _tensors(result) if each.dim()}
        is_read = name in ("tolist", "numpy") and True in places
        is_made = name in ("tensor", "as_tensor", "new_tensor") and on_card(result)
        is_written = is_made and not (name == "as_tensor" and tensors and on_card(tensors[0]))
        if len(places) == 2 or is_read or is_written:
            self.counts.waits.append(name)
        return result


class _CountedOps(TorchDispatchMode):
    """An op waits if the host needs its result, or its result's shape."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.counts.waits.append(name)
        elif not (func.is_view or "empty" in name):
            self.counts.launches.append(name)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def counting():
    """Within `stand_in_gpu`, counts what a real card would be given. No Triton kernel runs."""
    counts = Counts()

    @_as_kernel
    def launch(kernel, programs, *arguments, **options):
        counts.launches += [kernel.fn.__name__] * bool(programs)

    class Event:
        """It has happened already if the host has waited since it was recorded."""

        def record(self, stream):
            self.waits = len(counts.waits)

        def synchronize(self):
            counts.waits += ["synchronize"] * (len(counts.waits) == self.waits)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.cuda, "Event", Event))
        for owner, methods in [*_OWN_METHODS, (launching, {"launch": launch})]:
            stack.enter_context(mock.patch.multiple(owner, **methods))
        stack.enter_context(_CountedCalls(counts))
        yield counts
