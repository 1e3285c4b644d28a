"""The public ops: they check their arguments, since the kernels behind them trust every shape and index."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .backends import select
from .latent_rule import LatentRule
from .latents import Latents
from .ops import Ops
from .philox import Stream, derive_key


def masked_gaussian(
    x: Tensor,
    mean: Tensor,
    log_std: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    rows: Tensor | None = None,
    backend: str = "auto",
    check_rows: bool = True,
) -> Tensor:
    """The `[K, batch]` Gaussian log-likelihoods of each row's observed cells.

    `x` is `[table rows, columns]`, and `rows` picks the batch from it (all rows by default). `mask` is true
    where a cell is observed; without it, NaN marks the gaps. `mean` is `[K, batch, columns]`, and `log_std`
    has that shape or `[columns]` (zeros by default). The result is differentiable in those two.

    `check_rows=False` skips the check of the indices, which on a GPU waits for the device.

    >>> import torch
    >>> from vadfast.kernels import masked_gaussian
    >>> x = torch.tensor([[0.0, torch.nan], [0.0, 1.0]])
    >>> masked_gaussian(x, mean=torch.zeros(1, 2, 2))  # The gap adds nothing to the first row.
    tensor([[-0.9189, -2.3379]])
    """
    ops, arguments = _likelihood_arguments(x, mask, rows, mean, log_std, backend, check_rows)
    return _MaskedGaussian.apply(ops, *arguments)


@torch.no_grad()
def masked_gaussian_grad(
    x: Tensor,
    mean: Tensor,
    log_std: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
    rows: Tensor | None = None,
    backend: str = "auto",
    check_rows: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """`masked_gaussian`, and the gradients of `sum(weights * result)` by `mean` and `log_std`, in one pass.

    `weights` is `[K, batch]`, ones by default.

    >>> import torch
    >>> from vadfast.kernels import masked_gaussian_grad
    >>> x = torch.tensor([[2.0, torch.nan]])
    >>> log_lik, d_mean, d_log_std = masked_gaussian_grad(x, mean=torch.zeros(1, 1, 2))
    >>> d_mean.tolist(), d_log_std.tolist()  # The gap has no gradient.
    ([[[2.0, 0.0]]], [3.0, 0.0])
    """
    ops, arguments = _likelihood_arguments(x, mask, rows, mean, log_std, backend, check_rows)
    weights = mean.new_ones(mean.shape[:2]) if weights is None else weights
    log_lik, d_mean, d_log_std = ops.masked_gaussian(*arguments, _like("weights", weights, x, mean.shape[:2]))
    assert d_mean is not None
    assert d_log_std is not None
    return log_lik, d_mean, d_log_std


@torch.no_grad()
def reparameterize(
    latents: Latents,
    rows: Tensor | None = None,
    *,
    samples: int = 1,
    seed: int = 0,
    backend: str = "auto",
    check_rows: bool = True,
) -> tuple[Tensor, Tensor]:
    """Draw `z = mean + std * eps` as `[samples, batch, latents]`, with `log N(z; 0, I) - log q(z)` beside it.

    eps is a function of the seed, the row and how often `latent_adam` has updated that row.

    >>> import torch
    >>> from vadfast.kernels import Latents, reparameterize
    >>> latents = Latents(torch.zeros(100, 2), log_std=-1.0)
    >>> z, log_ratio = reparameterize(latents, rows=torch.tensor([5, 7, 9]), samples=4)
    >>> z.shape, log_ratio.shape
    (torch.Size([4, 3, 2]), torch.Size([4, 3]))
    """
    ops = _latent_ops(latents, backend)
    if operator.index(samples) < 1:
        raise ValueError(f"samples must be at least 1, not {samples}")
    return ops.reparameterize(latents, _rows(rows, latents.table, check_rows), int(samples), _stream(seed))


@torch.no_grad()
def latent_adam(
    latents: Latents,
    dz: Tensor,
    rows: Tensor | None = None,
    *,
    learning_rate: float,
    weights: Tensor | None = None,
    seed: int = 0,
    prior: bool = True,
    learn_std: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    backend: str = "auto",
    check_rows: bool = True,
) -> None:
    """Take one Adam step on the posteriors of `rows`, which must be distinct, in place.

    `dz` is the gradient of `-sum(weights * log_lik)` by the `z` that `reparameterize` gave for these rows and
    this seed. `weights` are the `[K, batch]` importance weights, ones by default. With `prior`, the loss
    gains `log q(z) - log N(z; 0, I)`.

    >>> import torch
    >>> from vadfast.kernels import Latents, latent_adam, reparameterize
    >>> latents, rows = Latents(torch.zeros(3, 1), log_std=-3.0), torch.tensor([0, 2])
    >>> z, _ = reparameterize(latents, rows)
    >>> dz = z - 5  # The gradient of (z - 5)² / 2.
    >>> latent_adam(latents, dz, rows, learning_rate=0.1, prior=False)
    >>> latents.mean.flatten()
    tensor([0.1000, 0.0000, 0.1000])
    """
    ops = _latent_ops(latents, backend)
    table = latents.table
    rows = _rows(rows, table, check_rows)
    if check_rows and rows is not None and len(rows.unique()) != len(rows):
        raise ValueError("rows holds a row twice; the rows of one update must be distinct")
    if not 0 <= learning_rate < math.inf:
        raise ValueError(f"learning_rate must be finite and not negative, not {learning_rate}")
    if len(betas) != 2 or not all(0 < beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers above 0 and below 1, not {betas}")
    shape = (_samples("dz", dz), len(table if rows is None else rows))
    dz = _like("dz", dz, table, (*shape, table.shape[-1]))
    weights = None if weights is None else _like("weights", weights, table, shape)
    rule = LatentRule(float(learning_rate), bool(prior), bool(learn_std), betas=(betas[0], betas[1]))
    ops.latent_adam(latents, rows, dz, weights, _stream(seed), rule)


class _MaskedGaussian(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, *arguments: Any) -> Tensor:
        ctx.ops = ops
        ctx.save_for_backward(*arguments)
        x, mask, rows, mean, log_std = arguments
        return ops.masked_gaussian(x, mask, rows, mean, log_std, None).log_lik

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        _, d_mean, d_log_std = ctx.ops.masked_gaussian(*ctx.saved_tensors, weights.contiguous())
        return None, None, None, None, d_mean, d_log_std


def _likelihood_arguments(
    x: Tensor,
    mask: Tensor | None,
    rows: Tensor | None,
    mean: Tensor,
    log_std: Tensor | None,
    backend: str,
    check_rows: bool,
) -> tuple[Ops, tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor]]:
    ops = _ops("x", x, backend)
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(f"x must be [rows, columns] with at least one column, not {list(x.shape)}")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("masked_gaussian has no gradient for x; pass x.detach()")
    rows = _rows(rows, x, check_rows)
    mask = None if mask is None else _like("mask", mask, x, x.shape, torch.bool)
    mean = _like("mean", mean, x, (_samples("mean", mean), len(x if rows is None else rows), x.shape[1]))
    log_std = x.new_zeros(x.shape[1]) if log_std is None else log_std
    log_std = _like(
        "log_std", log_std, x, mean.shape if _tensor("log_std", log_std).ndim > 1 else x.shape[1:]
    )
    return ops, (x.contiguous(), mask, rows, mean, log_std)


def _latent_ops(latents: Latents, backend: str) -> Ops:
    if not isinstance(latents, Latents):
        raise TypeError(f"latents must be a vadfast.kernels.Latents, not {type(latents).__name__}")
    return _ops("latents", latents.table, backend)


def _ops(name: str, tensor: Tensor, backend: str) -> Ops:
    ops = select(backend, _tensor(name, tensor).device)
    if tensor.dtype != torch.float32 and not (ops.name == "reference" and tensor.is_floating_point()):
        raise TypeError(f"{name} is {tensor.dtype}; pass float32, or other floats with backend='reference'")
    return ops


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense torch tensor, not {type(value).__name__}")
    return value


def _samples(name: str, value: Tensor) -> int:
    if _tensor(name, value).ndim != 3 or len(value) == 0:
        raise ValueError(f"{name} must have three axes with K >= 1 samples first, not {list(value.shape)}")
    return len(value)


def _like(
    name: str, value: Tensor, table: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or table.dtype
    if _tensor(name, value).dtype != dtype or value.device != table.device:
        raise TypeError(f"{name} must be {dtype} on {table.device}, not {value.dtype} on {value.device}")
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(value.shape)}")
    return value.contiguous()


def _rows(rows: Tensor | None, table: Tensor, check: bool) -> Tensor | None:
    if rows is None:
        return None
    rows = _like("rows", rows, table, (_tensor("rows", rows).numel(),), torch.int64)
    if check and len(rows):
        low, high = (int(end) for end in rows.aminmax())
        if low < 0 or high >= len(table):
            raise ValueError(f"rows must lie in 0..{len(table) - 1}, but holds {low if low < 0 else high}")
    return rows


def _stream(seed: int) -> Stream:
    return Stream(derive_key(operator.index(seed), "kernels"))
