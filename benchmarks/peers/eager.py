"""The baseline: the benchmark call's model as a careful user would write it in plain torch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

DECODER_RATE, LATENT_RATE = 7e-3, 0.07


class Decoder(nn.Module):
    def __init__(self, latents: int, hidden: int, columns: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(latents, hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, hidden),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Linear(hidden + latents, columns)
        self.raw_std = nn.Parameter(torch.zeros(columns))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(torch.cat([self.body(z), z], dim=-1)), (0.01 + self.raw_std.exp()).log()


def log_likelihood(x: Tensor, seen: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Per row, without the constant. `x` is zero in the gaps, and `seen` is 1 or 0."""
    residual = (x - mean) * seen * (-log_std).exp()
    return -0.5 * residual.square().sum(-1) - seen @ log_std


def draw(state: Tensor) -> tuple[Tensor, Tensor]:
    """`state` is [batch, 3, 2, latents]. Returns z and its eps, from torch's own generator."""
    eps = torch.randn_like(state[:, 0, 0])
    return torch.addcmul(state[:, 0, 0], state[:, 0, 1].exp(), eps), eps


def update(
    table: Tensor,
    steps: Tensor,
    rows: Tensor,
    state: Tensor,
    z: Tensor,
    eps: Tensor,
    dz: Tensor,
    factor: float = 1.0,
) -> None:
    """Per-row Adam on the gathered `state`, with the prior's gradient by hand, then scatter."""
    value, m, v = state.unbind(1)
    std = value[:, 1].exp()
    dz = dz + z - eps / std
    gradient = torch.stack([dz, dz * eps * std], dim=1)
    step = steps.index_select(0, rows) + 1
    m.lerp_(gradient, 0.1)
    v.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    first, second = (1 - beta ** step[:, None, None] for beta in (0.9, 0.99))
    value.addcdiv_(m / first, (v / second).sqrt_().add_(1e-8), value=-LATENT_RATE * factor)
    table.index_copy_(0, rows, state)
    steps.index_copy_(0, rows, step)


def update_from_copy(table: Tensor, steps: Tensor, rows: Tensor, state: Tensor, *others: Any) -> None:
    """For torch.compile, which skips its CUDA graph if an input with no fixed address is changed.

    The copy is compiled away.
    """
    update(table, steps, rows, state.clone(), *others)


class Trainer:
    def __init__(self, x: Tensor, latents: int, hidden: int, batch_size: int, compiled: bool = False) -> None:
        self.x, self.seen, self.batch_size = x.nan_to_num(), (~x.isnan()).float(), batch_size
        self.table, self.steps = x.new_zeros(len(x), 3, 2, latents), x.new_zeros(len(x))
        self.table[:, 0, 1] = -1
        self.decoder = Decoder(latents, hidden, x.shape[1]).to(x.device)
        self.optimizer = torch.optim.Adam(
            self.decoder.parameters(), DECODER_RATE, betas=(0.9, 0.99), fused=True
        )
        self.loss, self.update = self._loss, update
        if compiled:
            for state in (self.x, self.seen, self.table, self.steps):
                torch._dynamo.mark_static_address(state)  # or a CUDA graph would copy it at each call
            mode = "reduce-overhead" if x.is_cuda else "default"  # the first has CUDA graphs
            self.loss, self.update = (
                torch.compile(f, mode=mode, dynamic=False) for f in (self._loss, update_from_copy)
            )

    def _loss(self, z: Tensor, rows: Tensor) -> Tensor:
        x, seen = self.x.index_select(0, rows), self.seen.index_select(0, rows)
        return -log_likelihood(x, seen, *self.decoder(z)).sum()

    def move_posteriors(self, rows: Tensor, factor: float = 1.0) -> None:
        state = self.table.index_select(0, rows)
        z, eps = draw(state)
        self.loss(z.requires_grad_(), rows).backward()
        assert z.grad is not None
        self.update(self.table, self.steps, rows, state, z.detach(), eps, z.grad, factor)

    def run(self, rows: Tensor, factors: Sequence[float] = ()) -> None:
        """`factors` scale each batch's rates. Timed runs have none, since each new one would be compiled."""
        for index, batch in enumerate(rows.split(self.batch_size)):
            factor = factors[index] if factors else 1.0
            self.optimizer.param_groups[0]["lr"] = DECODER_RATE * factor
            torch.compiler.cudagraph_mark_step_begin()
            self.optimizer.zero_grad()
            self.move_posteriors(batch, factor)
            self.optimizer.step()


class DenseTrainer:
    """The paper's scheme: batches of 32, each followed by Adam over every row's latents."""

    batch_size = 32

    def __init__(self, x: Tensor, latents: int, hidden: int) -> None:
        self.x, self.seen = x.nan_to_num(), (~x.isnan()).float()
        self.means = nn.Parameter(0.01 * torch.randn(len(x), latents, device=x.device))
        self.decoder = Decoder(latents, hidden, x.shape[1]).to(x.device)
        self.optimizer = torch.optim.Adam([self.means, *self.decoder.parameters()], 1e-3, fused=True)

    def run(self, rows: Tensor) -> None:
        for batch in rows.split(self.batch_size):
            self.optimizer.zero_grad()
            z = self.means[batch]
            mean, _ = self.decoder(z + math.exp(-7) * torch.randn_like(z))
            ((mean - self.x[batch]) * self.seen[batch]).square().sum().backward()
            self.optimizer.step()
