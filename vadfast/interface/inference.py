"""What a model's methods other than `impute` and `draw` do with a user's table. They run in torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ..data.arrays import Array
from ..data.notices import warn
from ..data.table import LEAST_CHUNK_ROWS, Filling, Source
from ..data.tensors import TensorChunks, large_zeros
from ..inference.mcmc.posterior import Sampling, empty_results, rows_at_once
from ..progress import progress_bar
from ..runtime import plain_torch
from ..sources.new_rows import new_rows
from ..structure.completion import Completion, Results
from ..structure.torch_imputer import TorchImputer, working
from .posterior import Posterior
from .runner import Runner

_MOST_R_HAT = 1.2  # above this, chains have plainly not mixed


def reconstruct(runner: Runner, X: Any, mask: Any) -> Any:
    ensemble, structure = runner.ensemble, runner.structure
    imputer = TorchImputer(ensemble, structure)

    def plan(completion: Completion, _: Source) -> Filling:
        def cells(values: Array, _: int) -> Results:
            rows = completion.checked(structure.extended(imputer.placed(values)))
            return [(0, structure.own(ensemble.reconstruct(rows)))]

        return Filling(cells, imputer.chunk_rows(1, on_host=False), every_cell=True)

    with imputer.working():
        return runner.fill(X, mask, "reconstruct", plan)[0]


def log_likelihood(runner: Runner, X: Any, mask: Any) -> Any:
    with _reading(runner, X, mask, "log_likelihood", on_kernels=False) as (source, chunks):
        result = large_zeros((source.rows,), source.device, np.float64)
        for rows, values in chunks:
            result[rows] = runner.ensemble.log_likelihood(values)
        return source.like(result)


def sample(runner: Runner, n: int, seed: int) -> Any:
    ensemble, structure = runner.ensemble, runner.structure
    with plain_torch():
        completion = runner.completion()

        def cells(gaps: Array, row: int) -> Results:
            return [(0, completion.sample(structure.own(ensemble.sample(len(gaps), seed, row)), seed, row))]

        filling = Filling(cells, runner.imputer.chunk_rows(1, on_host=True), every_cell=True)
        rows = new_rows(n, structure.schema, ensemble.settings.container, ensemble.device, filling)
        completion.warn_of_broken_rules()
        return rows


def by_optimisation(runner: Runner, X: Any, mask: Any, steps: int) -> Posterior:
    members = runner.ensemble.members
    with _reading(runner, X, mask, "infer") as (source, chunks):
        result = large_zeros((2, len(members), source.rows, members[0].decoder.latent_dim), source.device)
        for rows, values in chunks:
            result[:, :, rows] = runner.ensemble.posterior(values, steps)
        return Posterior(*map(source.like, result))


def by_chains(runner: Runner, X: Any, mask: Any, **options: int) -> Posterior:
    ensemble, sampling = runner.ensemble, Sampling(**options)
    step = rows_at_once(ensemble.members[0].decoder, sampling)
    with _reading(runner, X, mask, "infer", on_kernels=False, step=step) as (source, chunks):
        results = empty_results(ensemble.members, source.rows, sampling, torch.device(source.device))
        for rows, values in chunks:
            for name, part in ensemble.sampled_posterior(values, sampling).items():
                results[name][:, rows] = part
        if unmixed := int((~(results["r_hat"].amax((0, 2)) <= _MOST_R_HAT)).sum()):
            warn(
                f"the chains have not mixed in {unmixed} of {source.rows} rows (r_hat > {_MOST_R_HAT}). "
                f"Raise draws (now {sampling.draws}); if r_hat stays high, they are in separate modes"
            )
        return Posterior(**{name: source.like(result) for name, result in results.items()})


@contextmanager
def _reading(
    runner: Runner, X: Any, mask: Any, label: str, on_kernels: bool = True, step: int | None = None
) -> Iterator[tuple[Source, TensorChunks]]:
    """X under the model's schema, and its chunks as the ensemble takes them."""
    device = runner.ensemble.device

    def chunks() -> TensorChunks:
        for rows, values in source.chunks(LEAST_CHUNK_ROWS, device, step):
            yield rows, runner.structure.extended(torch.as_tensor(values, device=device))
            show(rows.stop / source.rows)

    with working(runner.ensemble, on_kernels), progress_bar(label, runner.progress) as show:
        source = runner.open(X, mask)
        yield source, chunks()
