"""The trained model as users see it: their tables in, their tables out."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .data.inputs import blank_table, new_table
from .data.notices import warn
from .data.table import Array, Table
from .kernels.backends import select
from .kernels.threads import serial_torch
from .model import saving, storage
from .model.chain_inference import Sampling, empty_results, rows_at_once
from .model.decoders import ModuleDecoder
from .model.ensemble import Ensemble
from .model.settings import whole_number
from .runtime import choose_device, plain_torch, progress_bar

if TYPE_CHECKING:
    from .report import Report

_LEAST_CHUNK_ROWS = 2048
_MOST_R_HAT = 1.2  # above this, chains have plainly not mixed


@dataclass(frozen=True, eq=False)
class Posterior:
    """The mean and std of each row's latents, `[members, rows, latents]`. Members' axes are unrelated.

    The other fields come from `infer(method="metropolis")`, and are otherwise None. Those of the mixture
    also need `components`.

    Attributes:
        covariance: `[members, rows, latents, latents]`.
        acceptance_rate: `[members, rows]`, after burn-in.
        r_hat: Split R-hat, `[members, rows, latents]`. It is near 1 where the chains agree.
        ess: The effective sample size of all chains together, `[members, rows, latents]`.
        mixture_weights: `[members, rows, components]`, the heaviest first.
        mixture_means: `[members, rows, components, latents]`.
        mixture_covariances: `[members, rows, components, latents, latents]`.
    """

    mean: Array
    std: Array
    _: KW_ONLY
    covariance: Array | None = None
    acceptance_rate: Array | None = None
    r_hat: Array | None = None
    ess: Array | None = None
    mixture_weights: Array | None = None
    mixture_means: Array | None = None
    mixture_covariances: Array | None = None


class Model:
    """Made by `fit` and `load`.

    Methods take `X` and `mask` as `fit` does, and answer in X's container, types and device.

    Attributes:
        history: The loss of each epoch, and each column's error on held-out cells.
        posteriors: Those of the training rows, or None in a loaded model.
    """

    def __init__(
        self, ensemble: Ensemble, posteriors: Posterior | None = None, progress: bool | None = None
    ) -> None:
        self.history = ensemble.history
        self.posteriors = posteriors
        self._ensemble = ensemble
        self._first = ensemble.members[0]
        self._progress = progress

    @property
    def schema(self) -> dict[Any, str]:
        """Each column's kind, in the form that `fit` takes as `kinds`."""
        return self._ensemble.schema.kinds

    @property
    def backend(self) -> str:
        """The name of the kernels that the model runs on."""
        return self._first.ops.name

    def impute(self, X: Any, mask: Any = None) -> Any:
        """X with each gap filled by its posterior mean, or its likeliest category.

        A row's result depends on no other row.
        """
        return self._means(X, mask, gaps_only=True)

    def reconstruct(self, X: Any, mask: Any = None) -> Any:
        """The decoder's value for every cell, observed or not."""
        return self._means(X, mask, gaps_only=False)

    def draw(self, X: Any, mask: Any = None, *, n: int = 20, seed: int = 0, row_offset: int = 0) -> list[Any]:
        """`n` copies of X with the gaps drawn from their posterior: multiple imputation.

        Noise is keyed by `row_offset` plus a row's position. Give each chunk of a table the position of its
        first row, and the chunks get the draws that the whole table would.
        """
        n, seed = whole_number("n", n, 1), whole_number("seed", seed, 0)
        row_offset = whole_number("row_offset", row_offset, 0, 2**47)
        with plain_torch(), self._on_kernels():
            table = self._table(X, mask)
            results = [table.copy() for _ in range(n)]
            for rows, values in self._chunks(table, "draw"):
                gaps = values.isnan()
                for draw, cells in self._ensemble.draws(values, n, seed, row_offset + rows.start):
                    table.write(results[draw], rows, cells, gaps)
            return [table.finish(result) for result in results]

    def infer(
        self,
        X: Any,
        mask: Any = None,
        *,
        method: str = "adam",
        chains: int | None = None,
        draws: int | None = None,
        components: int | None = None,
        seed: int | None = None,
    ) -> Posterior:
        """The posterior of each row's latents, with the decoder frozen.

        Args:
            method: "adam" climbs to a diagonal Gaussian. "metropolis" samples the posterior itself, far more
                slowly, and warns if its chains have not mixed. Only it takes the options below.
            chains: How many for each row and member; 4 by default.
            draws: How many each chain keeps, after burn-in and thinning; 500 by default.
            components: Also fit a mixture of this many Gaussians to each row's draws.
            seed: Of the chains' noise; 0 by default.
        """
        if not isinstance(method, str) or method not in ("adam", "metropolis"):
            raise ValueError(f"method must be 'adam' or 'metropolis', not {method!r}")
        options = {"chains": chains, "draws": draws, "components": components, "seed": seed}
        given = {name: value for name, value in options.items() if value is not None}
        if method == "metropolis":
            return self._infer_by_chains(X, mask, Sampling(**given))
        if given:
            raise ValueError(f"method='adam' takes no {' or '.join(given)}; pass method='metropolis'")
        with plain_torch(), self._on_kernels():
            table = self._table(X, mask)
            parts = [self._ensemble.posterior(values) for _, values in self._chunks(table, "infer")]
            return Posterior(*map(table.like, torch.cat(parts, dim=2)))

    def log_likelihood(self, X: Any, mask: Any = None) -> Any:
        """The log density of each row's observed cells in X's own units, as float64 `[rows]`.

        It is importance-sampled, and so a little low on average.
        """
        with plain_torch():
            table = self._table(X, mask)
            chunks = self._chunks(table, "log_likelihood")
            return table.like(torch.cat([self._ensemble.log_likelihood(values) for _, values in chunks]))

    def sample(self, n: int, *, seed: int = 0) -> Any:
        """`n` new rows, in the container and types that the model was fitted on."""
        n, seed = whole_number("n", n, 1), whole_number("seed", seed, 0)
        with plain_torch():
            table = blank_table(
                n, self._ensemble.schema, self._first.settings.container, self._ensemble.device
            )
            result = table.copy()
            for rows in table.slices(_LEAST_CHUNK_ROWS):
                table.write(result, rows, self._ensemble.sample(rows.stop - rows.start, seed, rows.start))
            return table.finish(result, every_cell=True)

    def report(self, X: Any, mask: Any = None) -> "Report":
        """An HTML page on X's gaps and their filling. A notebook shows it, and `.save(path)` writes it."""
        from .report import make_report

        with plain_torch(), self._on_kernels():
            return make_report(self._table(X, mask), self.history, self._draw_rows, self._about())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. It describes the training rows: guard it as you do them."""
        with plain_torch():
            storage.write(path, *saving.pack(self._ensemble))

    def __repr__(self) -> str:
        return f"<vadfast.Model: {self._about()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # As NumPy arrays, since multiprocessing would move tensors into shared memory.
        with plain_torch():
            decoder = self._first.decoder
            module = decoder.module if isinstance(decoder, ModuleDecoder) else None
            packed = saving.pack(self._ensemble)
        return _unpickle, (
            *packed,
            module,
            self.backend,
            str(self._ensemble.device),
            self.posteriors,
            self._progress,
        )

    def _about(self) -> str:
        settings = self._first.settings
        return (
            f"{len(self._ensemble.schema.columns)} columns, {settings.latent_dim} latents, "
            f"{len(self._ensemble.members)} member(s), preset {settings.preset!r}, backend {self.backend!r}"
        )

    def _on_kernels(self) -> AbstractContextManager[None]:
        """For work that is nearly all in the CPU's tile kernels, where the model has them."""
        return serial_torch(self.backend == "cpu" and not isinstance(self._first.decoder, ModuleDecoder))

    def _table(self, X: Any, mask: Any) -> Table:
        return new_table(X, mask, self._ensemble.schema)

    def _chunks(self, table: Table, label: str) -> Iterator[tuple[slice, Tensor]]:
        with progress_bar(label, self._progress) as show:
            for rows, values in table.chunks(_LEAST_CHUNK_ROWS):
                yield rows, values.to(self._ensemble.device)
                show(rows.stop / table.rows)

    def _means(self, X: Any, mask: Any, gaps_only: bool) -> Any:
        with plain_torch(), self._on_kernels():
            table = self._table(X, mask)
            result = table.copy()
            for rows, values in self._chunks(table, "impute" if gaps_only else "reconstruct"):
                if gaps_only:
                    table.write(result, rows, self._ensemble.fill(values), values.isnan())
                else:
                    table.write(result, rows, self._ensemble.reconstruct(values))
            return table.finish(result, every_cell=not gaps_only)

    def _infer_by_chains(self, X: Any, mask: Any, sampling: Sampling) -> Posterior:
        ensemble, step = self._ensemble, rows_at_once(self._first.decoder, sampling)
        with plain_torch(), progress_bar("infer", self._progress) as show:
            table = self._table(X, mask)
            results = empty_results(ensemble.members, table.rows, sampling, table.device)
            for first in range(0, table.rows, step):
                rows = slice(first, min(first + step, table.rows))
                values = table.read(rows).to(ensemble.device)
                for name, part in ensemble.sampled_posterior(values, sampling).items():
                    results[name][:, rows] = part
                show(rows.stop / table.rows)
            if unmixed := int((~(results["r_hat"].amax((0, 2)) <= _MOST_R_HAT)).sum()):
                warn(
                    f"the chains have not mixed in {unmixed} of {table.rows} rows (r_hat > {_MOST_R_HAT}). "
                    f"Raise draws (now {sampling.draws}); if r_hat stays high, they are in separate modes"
                )
            return Posterior(**{name: table.like(result) for name, result in results.items()})

    def _draw_rows(self, values: Tensor, whole: Tensor, n: int) -> Tensor:
        """[n, rows, columns] on the CPU."""
        ensemble, drawn = self._ensemble, values.new_empty(n, *values.shape)
        for draw, cells in ensemble.draws(values.to(ensemble.device), n, 0, 0, whole.to(ensemble.device)):
            drawn[draw] = cells
        return drawn


def _unpickle(
    arrays: storage.Arrays,
    info: dict[str, Any],
    module: nn.Module | None,
    backend: str,
    device: str,
    posteriors: Posterior | None,
    progress: bool | None,
) -> Model:
    """Pickles name this function, so it keeps its name and arguments."""
    with plain_torch():
        where = choose_device(device, backend, torch.device("cpu"))
        return Model(saving.unpack(arrays, info, module, select(backend, where), where), posteriors, progress)
