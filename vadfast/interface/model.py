"""`Model`: the methods that users call, and their documentation."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import nn

from ..checks import whole_number
from ..data.memory import large_zeros
from ..data.table import Filling
from ..inference.ensemble import Ensemble
from ..inference.mcmc.posterior import Sampling
from ..kernels.philox import derive_key
from ..kernels.randomness import generator
from ..model.decoders import own_module
from ..persistence import ensemble as saving
from ..persistence import storage
from ..persistence import structure as saving_structure
from ..rules.rules import Rules
from ..runtime import plain_torch, progress_bar
from ..sources.inputs import new_rows
from ..sources.training_data import TrainingData, training_data
from ..structure.learning import with_contexts, with_unbroken_directions
from ..structure.structure import Structure
from ..training.history import ERRORS
from ..training.incremental import carry_on
from ..training.posteriors import TrainedPosteriors
from .listing import listed_rules
from .posterior import Posterior, by_chains, by_optimisation
from .runner import Runner

if TYPE_CHECKING:
    from ..report import Report


class Model:
    """A trained model, as `fit` and `load` return it.

    Its methods take `X` and `mask` as `fit` does, and their results have X's container, types and device.
    X can also be one row as a dict, or a list of dicts. If X is the path of a file or folder, the result is
    an Arrow table or a NumPy array.

    Attributes:
        history: The loss of each epoch, and each column's error on held-out cells.

    Example:
        >>> import numpy as np, vadfast
        >>> X = np.random.default_rng(0).normal(size=(100, 3))
        >>> X[0, 1] = np.nan
        >>> model = vadfast.fit(X, epochs=5)
        >>> model.impute(X).shape
        (100, 3)
        >>> len(model.history["loss"])
        5
    """

    def __init__(
        self,
        ensemble: Ensemble,
        posteriors: Posterior | None = None,
        progress: bool | None = None,
        structure: Structure | None = None,
    ) -> None:
        self._structure = structure or Structure(Rules(ensemble.schema))
        self._progress = progress
        self._adopt(ensemble)
        self.posteriors = posteriors
        self._trained: Callable[[], Posterior] | None = None

    @cached_property
    def posteriors(self) -> Posterior | None:
        """The posteriors of the rows that were last trained on, or None in a loaded model.

        If training used only a subsample of X, they are inferred from X when they are first asked for.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> vadfast.fit(X, epochs=5, members=1, latent_dim=2).posteriors.mean.shape
            (1, 100, 2)
        """
        if trained := self._trained:
            with self._runner.working():
                result = vars(self).setdefault("posteriors", trained())  # before another thread can miss both
            self._trained = None
            return result
        X, mask, glimpse = self._untrained
        with plain_torch():
            if self._read(X, mask).glimpse() != glimpse:
                raise ValueError("X has changed since training, which sampled it; call infer on its old rows")
        return self.infer(X, mask)

    @property
    def schema(self) -> dict[Any, str]:
        """Each column's kind, in the form that `fit` takes as `kinds`.

        Example:
            >>> import vadfast
            >>> X = [[0.5, 1], [1.5, 2], [2.5, 1]]
            >>> vadfast.fit(X, kinds={1: "category"}, epochs=5).schema
            {0: 'number', 1: 'category'}
        """
        return self._structure.schema.kinds

    @property
    def rules(self) -> list[str]:
        """The rules that fills and draws keep, in words: first yours, and then those that `fit` found.

        Example:
            >>> import numpy as np, vadfast
            >>> parts = np.random.default_rng(0).normal(size=(100, 2))
            >>> vadfast.fit(np.column_stack([parts, parts.sum(1)]), epochs=5).rules
            ['x2 == x0 + x1']
        """
        return listed_rules(self._ensemble, self._structure, self._runner.solver)

    @property
    def backend(self) -> str:
        """The name of the kernels that the model runs on.

        Example:
            >>> import vadfast
            >>> vadfast.fit([[0.5, 1], [1.5, 2], [2.5, 4]], backend="reference", epochs=5).backend
            'reference'
        """
        return self._first.ops.name

    def impute(self, X: Any, mask: Any = None, *, out: str | os.PathLike[str] | None = None) -> Any:
        """Returns X with each gap filled by its posterior mean, or by its likeliest category.

        Observed cells come back unchanged, and a row's result depends on no other row, unless the model
        has `groups` or `time`.

        Args:
            out: A file to write the result to, atomically and a batch at a time, in place of returning it.
                For an array it is a .npy file. For a path, its suffix picks the format.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> filled = model.impute(X)
            >>> int(np.isnan(filled).sum()), np.array_equal(filled[1:], X[1:])
            (0, True)
        """
        if not isinstance(out, str | os.PathLike | None):
            raise TypeError(f"out must be the path of a file, not {type(out).__name__}")
        if out is None:
            return self._runner.impute(X, mask)[0]
        self._runner.impute(X, mask, lambda source, filling: source.save([Path(out)], filling))
        return None

    def reconstruct(self, X: Any, mask: Any = None) -> Any:
        """Returns X with the model's value in every modelled cell, whether it is observed or not.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> residuals = X - model.reconstruct(X)
            >>> residuals.shape
            (100, 3)
        """
        return self._runner.reconstruct(X, mask)[0]

    def draw(
        self,
        X: Any,
        mask: Any = None,
        *,
        n: int = 20,
        seed: int = 0,
        row_offset: int = 0,
        shift: Mapping[Any, Any] | None = None,
        reference: Mapping[Any, Any] | None = None,
    ) -> list[Any]:
        """Returns `n` copies of X with the gaps drawn from their posterior, for multiple imputation.

        A row's noise is keyed by `seed`, and by `row_offset` plus its position. If each chunk of a table is
        given the position of its first row, the chunks get the draws that the whole table would. With
        `groups`, each chunk must hold whole groups.

        Args:
            shift: `{column: amount}`, which is added to the column's drawn gaps, to see what it would mean
                if they were not missing at random. A row's other gaps are drawn given the shifted cell. An
                amount may be an expression. For a column with two classes, it is in log odds.
            reference: `{column: arm}`, for jump to reference. The gaps of the other arms lose their arm's
                effect, and are drawn as if in that one.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> tables = model.draw(X, n=3)
            >>> len({table[0, 1] for table in tables})  # the gap
            3
            >>> len({table[0, 0] for table in tables})  # an observed cell
            1
        """
        return self._runner.draw(X, mask, n, seed, row_offset, shift, reference)

    def infer(
        self,
        X: Any,
        mask: Any = None,
        *,
        method: str = "adam",
        steps: int | None = None,
        chains: int | None = None,
        draws: int | None = None,
        components: int | None = None,
        seed: int | None = None,
    ) -> Posterior:
        """Returns the posterior of each row's latents, with the decoder frozen.

        Args:
            method: "adam" optimises a Gaussian. "metropolis" samples the posterior itself, far more
                slowly, and warns if its chains have not mixed. Only it takes the last four options.
            steps: So many steps of Adam on a diagonal Gaussian, in place of the Laplace one.
            chains: The number of chains for each row and member, 4 by default.
            draws: How many each chain keeps after burn-in and thinning, 500 by default.
            components: If given, a mixture of this many Gaussians is fitted to each row's draws.
            seed: The seed of the chains' noise, 0 by default.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5, members=1, latent_dim=2)
            >>> model.infer(X[:10]).mean.shape  # members, rows, latents
            (1, 10, 2)
        """
        if not isinstance(method, str) or method not in ("adam", "metropolis"):
            raise ValueError(f"method must be 'adam' or 'metropolis', not {method!r}")
        options = {"chains": chains, "draws": draws, "components": components, "seed": seed}
        given = {name: value for name, value in options.items() if value is not None}
        if method == "metropolis":
            if steps is not None:
                raise ValueError("method='metropolis' takes no steps; pass draws")
            return by_chains(self._runner, X, mask, Sampling(**given))
        if given:
            raise ValueError(f"method='adam' takes no {' or '.join(given)}; pass method='metropolis'")
        steps = 0 if steps is None else whole_number("steps", steps, 0, 10**6)
        return by_optimisation(self._runner, X, mask, steps)

    def log_likelihood(self, X: Any, mask: Any = None) -> Any:
        """Returns the log density of each row's observed cells in X's own units, as float64 `[rows]`.

        It is estimated by importance sampling, and so is a little low on average.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> usual, outlier = model.log_likelihood([[0, 0, 0], [6, -6, 6]])
            >>> bool(outlier < usual)
            True
        """
        with self._runner.reading(X, mask, "log_likelihood", on_kernels=False) as (source, show):
            result = large_zeros((source.rows,), source.device, np.float64)
            for rows, values in self._runner.chunks(source, show):
                result[rows] = self._ensemble.log_likelihood(values)
            return source.like(result)

    def sample(self, n: int, *, seed: int = 0) -> Any:
        """Returns `n` new rows, in the container and types that the model was fitted on.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> model.sample(5).shape
            (5, 3)
        """
        n, seed, ensemble = whole_number("n", n, 1), whole_number("seed", seed, 0), self._ensemble
        with plain_torch():
            completion, container = self._runner.completion(), self._first.settings.container
            filling = Filling(
                lambda gaps, row: [(0, completion.sample(len(gaps), seed, row))], every_cell=True
            )
            rows = new_rows(n, self._structure.schema, container, ensemble.device, filling)
            completion.warn_of_broken_rules()
            return rows

    def report(self, X: Any, mask: Any = None) -> "Report":
        """Returns an HTML page on X's gaps and how well the model fills them. A notebook displays it.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> model.report(X).save("report.html")
        """
        from .reporting import report_on

        return report_on(self._runner, X, mask, self.history, self._about(), self.rules)

    def partial_fit(self, X: Any, mask: Any = None) -> Self:
        """Continues training with new rows, and returns the model.

        Each new row counts as much as one that the model has seen. It learns new categories and
        wider ranges, and drops the found rules that they break. The kinds and your own rules stay those of
        `fit`. If this raises, the model is left as it was.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X[:80], epochs=5)
            >>> model.partial_fit(X[80:]) is model
            True
        """
        if self._structure.analysis:
            raise ValueError(
                "partial_fit cannot update a model with an analysis, whose draws would ignore the new rows; "
                "fit all the rows anew"
            )
        with self._runner.working(), progress_bar("partial_fit", self._progress) as show:
            data = self._read(X, mask, adds_categories=own_module(self._first.decoder) is None)
            structure = replace(
                self._structure, rules=replace(self._structure.rules, schema=data.table.schema)
            )
            seed = derive_key(self._first.settings.seed, "update", self._ensemble.rows)
            structure, data = with_unbroken_directions(structure, data), data.with_substitutes(seed)
            ensemble, posteriors = carry_on(self._ensemble, with_contexts(data, structure, seed), show)
            if self._structure.links_rows:  # training's own errors do not allow for doubt about the context
                ensemble.history.update({name: self._ensemble.history[name] for name in ERRORS})
        self._structure = structure
        self._adopt(ensemble)
        return self._trained_on(X, mask, data, posteriors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to one safetensors file, atomically.

        The file describes the training rows, so guard it as you guard them.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> model.save("model.safetensors")
            >>> np.array_equal(vadfast.load("model.safetensors").impute(X), model.impute(X))
            True
        """
        storage.write(path, *self._packed())

    def __repr__(self) -> str:
        return f"<vadfast.Model: {self._about()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # As NumPy arrays, since multiprocessing would move tensors into shared memory.
        return _unpickle, (
            *self._packed(),
            own_module(self._first.decoder),
            self.backend,
            str(self._ensemble.device),
            self.posteriors if self._trained else vars(self).get("posteriors"),
            self._progress,
            storage.FORMAT_VERSION,
        )

    def _packed(self) -> tuple[storage.Arrays, dict[str, Any]]:
        (arrays, info), (more, about) = saving.pack(self._ensemble), saving_structure.pack(self._structure)
        return arrays | more, info | about

    def _adopt(self, ensemble: Ensemble) -> None:
        self._ensemble, self._first = ensemble, ensemble.members[0]
        self._runner = Runner(ensemble, self._structure, self._progress)
        own = len(self._structure.schema.columns)  # without the context's columns
        self.history = ensemble.history | {name: ensemble.history[name][:own] for name in ERRORS}

    def _read(self, X: Any, mask: Any, adds_categories: bool = False) -> TrainingData:
        random = generator(self._first.settings.seed, "working sample")
        return training_data(X, mask, None, random, self._structure.schema, adds_categories=adds_categories)

    def _trained_on(
        self, X: Any, mask: Any, data: TrainingData, posteriors: TrainedPosteriors | None
    ) -> Self:
        vars(self).pop("posteriors", None)
        like = data.table.like
        self._trained = (lambda: Posterior(*map(like, posteriors()))) if posteriors else None
        self._untrained = (X, mask, data.glimpse()) if posteriors is None else (None, None, None)
        return self

    def _about(self) -> str:
        settings = self._first.settings
        return (
            f"{len(self._structure.schema.columns)} columns, {settings.latent_dim} latents, "
            f"{len(self._ensemble.members)} member(s), preset {settings.preset!r}, backend {self.backend!r}"
        )


def unpacked(
    arrays: storage.Arrays,
    info: dict[str, Any],
    module: nn.Module | None,
    backend: str,
    device: Any,
    **others: Any,
) -> Model:
    ensemble = saving.unpack(arrays, info, module, backend, device)
    return Model(ensemble, structure=saving_structure.unpack(arrays, info, ensemble.schema), **others)


def _unpickle(
    arrays: storage.Arrays,
    info: dict[str, Any],
    module: nn.Module | None,
    backend: str,
    device: str,
    posteriors: Posterior | None,
    progress: bool | None,
    version: int | None = None,
) -> Model:
    """Pickles name this function, so it keeps its name, and its arguments keep their order."""
    arrays, info = storage.unpickled(arrays, info, version)
    return unpacked(arrays, info, module, backend, device, posteriors=posteriors, progress=progress)
