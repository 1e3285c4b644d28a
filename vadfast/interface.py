"""The trained model as users see it: their tables in, their tables out."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .data.inputs import blank_table, new_table
from .data.schema import Schema
from .data.table import Array, Table
from .kernels.backends import select
from .model import saving, storage
from .model.bank import tag_rows
from .model.cells import encode
from .model.decoders import ModuleDecoder
from .model.density import log_density
from .model.draws import draw_cells, sample_rows
from .model.means import ensemble_means, latent_means
from .model.member import Member
from .model.settings import whole_number
from .model.sharpening import sharpen
from .runtime import choose_device, plain_torch, progress_bar

if TYPE_CHECKING:
    from .report import Report

_LEAST_CHUNK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Posterior:
    """The mean and std of each row's latents, `[members, rows, latents]`. Members' axes are unrelated."""

    mean: Array
    std: Array


class Model:
    """Made by `fit` and `load`.

    Methods take `X` and `mask` as `fit` does, and answer in X's container, types and device.

    Attributes:
        history: The loss of each epoch, and each column's error on held-out cells.
        posteriors: Those of the training rows, or None in a loaded model.
    """

    def __init__(
        self,
        members: list[Member],
        schema: Schema,
        history: dict[str, Any],
        sharpness: Tensor,
        posteriors: Posterior | None = None,
        progress: bool | None = None,
    ) -> None:
        self.history = history
        self.posteriors = posteriors
        self._members = members
        self._schema = schema
        self._warp = members[0].warp
        self._device = members[0].bank.z.device
        self._sharpness = sharpness
        self._progress = progress

    @property
    def schema(self) -> dict[Any, str]:
        """Each column's kind, in the form that `fit` takes as `kinds`."""
        return self._schema.kinds

    @property
    def backend(self) -> str:
        """The name of the kernels that the model runs on."""
        return self._members[0].ops.name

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
        with plain_torch():
            table = self._table(X, mask)
            results = [table.copy() for _ in range(n)]
            for rows, values in self._chunks(table, "draw"):
                for draw, cells in self._draws(values, tag_rows(values), n, seed, row_offset + rows.start):
                    table.write(results[draw], rows, cells, values.isnan())
            return [table.finish(result) for result in results]

    def infer(self, X: Any, mask: Any = None) -> Posterior:
        """The posterior of each row's latents, with the decoder frozen."""
        with plain_torch():
            table, parts = self._table(X, mask), []
            for _, values in self._chunks(table, "infer"):
                x, tags = encode(self._warp, values), tag_rows(values)
                parts.append(
                    torch.stack([torch.stack(latent_means(m, x, tags)) for m in self._members], dim=1)
                )
            return Posterior(*map(table.like, _finite(torch.cat(parts, dim=2))))

    def log_likelihood(self, X: Any, mask: Any = None) -> Any:
        """The log density of each row's observed cells in X's own units, as float64 `[rows]`.

        It is importance-sampled, and so a little low on average.
        """
        with plain_torch():
            table, parts = self._table(X, mask), []
            for _, values in self._chunks(table, "log_likelihood"):
                x, exact = encode(self._warp, values), encode(self._warp, values, fenced=False)
                each = torch.stack(
                    [log_density(m, x, exact, tag_rows(values)) for m in self._members]
                ).double()
                top = each.amax(0)
                log_slope = self._warp.log_slope(values[:, : self._warp.columns])
                parts.append(top + (each - top).exp().mean(0).log() + log_slope)
            return table.like(_finite(torch.cat(parts)))

    def sample(self, n: int, *, seed: int = 0) -> Any:
        """`n` new rows, in the container and types that the model was fitted on."""
        n, seed = whole_number("n", n, 1), whole_number("seed", seed, 0)
        with plain_torch():
            table = blank_table(n, self._schema, self._members[0].settings.container, self._device)
            result = table.copy()
            for rows in table.slices(_LEAST_CHUNK_ROWS):
                cells = sample_rows(self._members, rows.stop - rows.start, seed, rows.start)
                table.write(result, rows, self._checked(cells))
            return table.finish(result, every_cell=True)

    def report(self, X: Any, mask: Any = None) -> "Report":
        """An HTML page on X's gaps and their filling. A notebook shows it, and `.save(path)` writes it."""
        from .report import make_report

        with plain_torch():
            return make_report(self._table(X, mask), self.history, self._complete, self._about())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically. It describes the training rows: guard it as you do them."""
        with plain_torch():
            storage.write(path, *saving.pack(self._members, self._schema, self.history, self._sharpness))

    def __repr__(self) -> str:
        return f"<vadfast.Model: {self._about()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # As NumPy arrays, since multiprocessing would move tensors into shared memory.
        with plain_torch():
            decoder = self._members[0].decoder
            module = decoder.module if isinstance(decoder, ModuleDecoder) else None
            packed = saving.pack(self._members, self._schema, self.history, self._sharpness)
        return _unpickle, (*packed, module, self.backend, str(self._device), self.posteriors, self._progress)

    def _about(self) -> str:
        settings = self._members[0].settings
        return (
            f"{len(self._schema.columns)} columns, {settings.latent_dim} latents, "
            f"{len(self._members)} member(s), preset {settings.preset!r}, backend {self.backend!r}"
        )

    def _table(self, X: Any, mask: Any) -> Table:
        return new_table(X, mask, self._schema)

    def _chunks(self, table: Table, label: str) -> Iterator[tuple[slice, Tensor]]:
        with progress_bar(label, self._progress) as show:
            for rows, values in table.chunks(_LEAST_CHUNK_ROWS):
                yield rows, values.to(self._device)
                show(rows.stop / table.rows)

    def _means(self, X: Any, mask: Any, gaps_only: bool) -> Any:
        with plain_torch():
            table = self._table(X, mask)
            result = table.copy()
            for rows, values in self._chunks(table, "impute" if gaps_only else "reconstruct"):
                wanted = values.isnan() if gaps_only else torch.ones_like(values, dtype=torch.bool)
                busy = wanted.any(1)
                if busy.any():
                    x, tags = encode(self._warp, values[busy]), tag_rows(values[busy])
                    values[busy] = self._checked(ensemble_means(self._members, x, tags))
                    table.write(result, rows, values, wanted)
            return table.finish(result, every_cell=not gaps_only)

    def _draws(
        self, values: Tensor, tags: Tensor, n: int, seed: int, first_row: int
    ) -> Iterator[tuple[int, Tensor]]:
        """Each draw's number and cells, member by member."""
        x, residual_std = encode(self._warp, values), self._residual_std()
        mean = ensemble_means(self._members, x, tags) if (self._sharpness[0] < 1).any() else None
        for member in self._members[:n]:
            draws = range(member.index, n, len(self._members))
            cells = draw_cells(member, x, tags, draws, seed, first_row, residual_std)
            for draw, drawn in zip(draws, cells, strict=True):
                if mean is not None:
                    drawn = sharpen(drawn, mean, self._sharpness, self._warp)
                yield draw, self._checked(drawn)

    def _complete(self, values: Tensor, known: Tensor, n: int) -> tuple[Tensor, Tensor]:
        """`values` filled, and `n` draws. The bank entries of the rows as they are `known` stay closed."""
        values, tags = values.to(self._device), tag_rows(known.to(self._device))
        filled = self._checked(ensemble_means(self._members, encode(self._warp, values), tags))
        drawn = values.new_empty(n, *values.shape)
        for draw, cells in self._draws(values, tags, n, 0, 0):
            drawn[draw] = cells
        return filled.where(values.isnan(), values).cpu(), drawn.where(values.isnan(), values).cpu()

    def _residual_std(self) -> Tensor:
        """Each numeric column's held-out error or, where it had no cell to spare, its whole spread."""
        errors = torch.tensor(self.history["held_out_rmse"][self._schema.numeric], device=self._device)
        return errors.where(~errors.isnan(), self._warp.spread)

    def _checked(self, cells: Tensor) -> Tensor:
        """With integers made whole. Only a column that was empty in training may come back missing."""
        numbers, codes = cells.tensor_split([self._warp.columns], dim=1)
        _finite(numbers[:, ~self._warp.centre.isnan()])
        _finite(codes)
        return self._schema.snap(cells)


def load(
    path: str | os.PathLike[str], *, device: str | torch.device = "auto", decoder: nn.Module | None = None
) -> Model:
    """Open a saved model, on the CPU unless `device` says otherwise. No code in the file is run.

    A model fitted with a `decoder` of your own needs an instance of it. The first member's weights are
    put into that instance.
    """
    with plain_torch():
        where = choose_device(device, "auto", torch.device("cpu"))
        arrays, info = storage.read(path)
        members, schema, history, sharpness = saving.unpack(
            arrays, info, decoder, select("auto", where), where
        )
        if decoder is not None and isinstance(first := members[0].decoder, ModuleDecoder):
            decoder.load_state_dict(first.module.state_dict())
        return Model(members, schema, history, sharpness)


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
        return Model(
            *saving.unpack(arrays, info, module, select(backend, where), where), posteriors, progress
        )


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(
            "inference diverged: X has values far from the training data's. Check its units and order"
        )
    return values
