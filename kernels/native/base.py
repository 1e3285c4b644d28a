"""The three ops on the C++ or the CUDA module, which take the same calls (csrc/common/bindings.h)."""

from abc import abstractmethod

import torch
from torch import Tensor

from ..latent_rule import LatentRule
from ..latents import Latents
from ..ops import Likelihood, Ops
from ..philox import Stream


class NativeOps(Ops):
    @abstractmethod
    def launch(self, op: str, device: torch.device, **arguments: object) -> None:
        """Call the module's function `op`, adding the threads or the stream that it runs on."""

    @abstractmethod
    def parts(self, batch: int) -> int:
        """How many workers each sum their own share of a per-column gradient."""

    def masked_gaussian(
        self,
        x: Tensor,
        mask: Tensor | None,
        rows: Tensor | None,
        mean: Tensor,
        log_std: Tensor,
        weights: Tensor | None,
    ) -> Likelihood:
        samples, batch, columns = mean.shape
        if batch == 0:  # empty weights have a null address, which a kernel would take for no weights
            gradients = (
                (None, None) if weights is None else (torch.zeros_like(mean), torch.zeros_like(log_std))
            )
            return Likelihood(mean.new_empty(samples, 0), *gradients)
        per_cell, parts = log_std.ndim == 3, self.parts(batch)
        log_lik, d_mean, d_log_std = mean.new_empty(samples, batch), None, None
        if weights is not None:
            d_mean = mean.new_empty(mean.shape)
            d_log_std = mean.new_empty(mean.shape if per_cell else (parts, columns))
        self.launch(
            "masked_gaussian",
            mean.device,
            x=x,
            mask=mask,
            rows=rows,
            mean=mean,
            log_std=log_std,
            weights=weights,
            log_lik=log_lik,
            d_mean=d_mean,
            d_log_std=d_log_std,
            parts=parts,
            per_cell=per_cell,
        )
        return Likelihood(log_lik, d_mean, d_log_std if d_log_std is None or per_cell else d_log_std.sum(0))

    def reparameterize(
        self, latents: Latents, rows: Tensor | None, samples: int, stream: Stream
    ) -> tuple[Tensor, Tensor]:
        table = latents.table
        batch = len(table if rows is None else rows)
        z, log_ratio = table.new_empty(samples, batch, table.shape[-1]), table.new_empty(samples, batch)
        self.launch(
            "reparameterize", z.device, latents=latents, rows=rows, stream=stream, z=z, log_ratio=log_ratio
        )
        return z, log_ratio

    def latent_adam(
        self,
        latents: Latents,
        rows: Tensor | None,
        dz: Tensor,
        weights: Tensor | None,
        stream: Stream,
        rule: LatentRule,
    ) -> None:
        self.launch(
            "latent_adam",
            dz.device,
            latents=latents,
            rows=rows,
            dz=dz,
            weights=weights,
            stream=stream,
            rule=rule,
        )
