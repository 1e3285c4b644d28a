"""`Model`: the methods that users call, and their documentation."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..checks import whole_number
from ..engine.record import is_covered
from ..imports import importing_for
from ..model.history import ERRORS
from ..persistence import storage
from ..persistence import structure as saving_structure
from ..persistence.saved import Saved, read_saved
from ..rules.rules import Rules
from ..sources.inputs import is_stream
from ..structure.structure import Structure
from .listing import listed_rules
from .posterior import Posterior
from .runner import Runner, has_engine

if TYPE_CHECKING:
    from torch import nn

    from ..inference.ensemble import Ensemble
    from ..report import Report
    from ..sources.training_data import TrainingData
    from ..training.posteriors import TrainedPosteriors


class Model:
    """A trained model, as `fit` and `load` return it.

    Its methods take `X` and `mask` as `fit` does, and their results have X's container, types and device.
    X can also be one row as a dict, or a list of dicts. If X is the path of a file or folder, the result is
    an Arrow table or a NumPy array. If X gives an Arrow stream, as a Polars `LazyFrame` or a DuckDB relation
    does, the result is a `pyarrow.RecordBatchReader`.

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
        model: "Ensemble | Saved",
        posteriors: Posterior | None = None,
        progress: bool | None = None,
        structure: Structure | None = None,
    ) -> None:
        self._adopt(Runner(model, structure or Structure(Rules(model.schema)), progress))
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
        from .updating import read_rows, working

        if trained := self._trained:
            with working(self._ensemble):
                result = vars(self).setdefault("posteriors", trained())  # before another thread can miss both
            self._trained = None
            return result
        X, mask, glimpse = self._untrained
        if read_rows(self._runner, X, mask).glimpse() != glimpse:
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
        return listed_rules(self._runner.imputer, self._structure)

    @property
    def backend(self) -> str:
        """The name of the kernels that the model runs on.

        Example:
            >>> import vadfast
            >>> vadfast.fit([[0.5, 1], [1.5, 2], [2.5, 4]], backend="reference", epochs=5).backend
            'reference'
        """
        return self._runner.backend

    def impute(
        self, X: Any, mask: Any = None, *, columns: Any = None, out: str | os.PathLike[str] | None = None
    ) -> Any:
        """Returns X with each gap filled by its posterior mean, or by its likeliest category.

        Observed cells come back unchanged, and a row's result depends on no other row, unless the model
        has `groups` or `time`.

        Args:
            columns: The columns to fill, by default all. They get the same values as they would with the
                others, whose gaps stay.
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
            return self._runner.impute(X, mask, None, columns)[0]
        self._runner.impute(X, mask, lambda source, filling: source.save([Path(out)], filling), columns)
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
        with importing_for("reconstruct"):
            from .inference import reconstruct
        return reconstruct(self._runner, X, mask)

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
        with importing_for("infer"):
            from .inference import by_chains, by_optimisation
        options = {"chains": chains, "draws": draws, "components": components, "seed": seed}
        given = {name: value for name, value in options.items() if value is not None}
        if method == "metropolis":
            if steps is not None:
                raise ValueError("method='metropolis' takes no steps; pass draws")
            return by_chains(self._runner, X, mask, **given)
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
        with importing_for("log_likelihood"):
            from .inference import log_likelihood
        return log_likelihood(self._runner, X, mask)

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
        with importing_for("sample"):
            from .inference import sample
        return sample(self._runner, whole_number("n", n, 1), whole_number("seed", seed, 0))

    def report(self, X: Any, mask: Any = None) -> "Report":
        """Returns an HTML page on X's gaps and how well the model fills them. A notebook displays it.

        Example:
            >>> import numpy as np, vadfast
            >>> X = np.random.default_rng(0).normal(size=(100, 3))
            >>> X[0, 1] = np.nan
            >>> model = vadfast.fit(X, epochs=5)
            >>> model.report(X).save("report.html")
        """
        with importing_for("report"):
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
        with importing_for("partial_fit"):
            from .updating import updated
        ensemble, structure, data, posteriors = updated(self._runner, X, mask)
        self._adopt(Runner(ensemble, structure, self._runner.progress))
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
        model = self._runner.model
        # As NumPy arrays, since multiprocessing would move tensors into shared memory.
        return _unpickle, (
            *self._packed(),
            model.members[0].module if not isinstance(model, Saved) else None,
            self.backend,
            str(model.device) if not isinstance(model, Saved) else "cpu",
            self.posteriors if self._trained else vars(self).get("posteriors"),
            self._runner.progress,
            storage.FORMAT_VERSION,
        )

    @property
    def _ensemble(self) -> "Ensemble":
        return self._runner.ensemble

    def _packed(self) -> tuple[storage.Arrays, dict[str, Any]]:
        saved, (more, about) = self._runner.saved(), saving_structure.pack(self._structure)
        return saved.arrays | more, saved.info | about

    def _adopt(self, runner: Runner) -> None:
        self._runner, self._structure, history = runner, runner.structure, runner.model.history
        own = len(self._structure.schema.columns)  # without the context's columns
        self.history = history | {name: history[name][:own] for name in ERRORS}

    def _trained_on(
        self, X: Any, mask: Any, data: "TrainingData", posteriors: "TrainedPosteriors | None"
    ) -> Self:
        vars(self).pop("posteriors", None)
        like = data.table.like
        X = data.source if is_stream(X) else X  # a stream cannot be read again, but its copy can
        self._trained = (lambda: Posterior(*map(like, posteriors()))) if posteriors else None
        self._untrained = (X, mask, data.glimpse()) if posteriors is None else (None, None, None)
        return self

    def _about(self) -> str:
        settings = self._runner.model.settings
        return (
            f"{len(self._structure.schema.columns)} columns, {settings.latent_dim} latents, "
            f"{settings.member_count} member(s), preset {settings.preset!r}, backend {self.backend!r}"
        )


def unpacked(
    arrays: storage.Arrays,
    info: dict[str, Any],
    module: "nn.Module | None",
    backend: str,
    device: Any,
    **others: Any,
) -> Model:
    saved = read_saved(arrays, info)
    model: Ensemble | Saved = saved
    is_native = backend in ("auto", "cpu") and str(device) in ("auto", "cpu") and module is None
    if not (is_native and is_covered(saved) and has_engine()):
        with importing_for(
            "a model that has an encoder, the paper's recipe or your own decoder, or runs on a GPU"
        ):
            from ..persistence.ensemble import ensemble_of
        model = ensemble_of(saved, module, backend, device)
    return Model(model, structure=saving_structure.unpack(arrays, info, saved.schema), **others)


def _unpickle(
    arrays: storage.Arrays,
    info: dict[str, Any],
    module: "nn.Module | None",
    backend: str,
    device: str,
    posteriors: Posterior | None,
    progress: bool | None,
    version: int | None = None,
) -> Model:
    """Pickles name this function, so it keeps its name, and its arguments keep their order."""
    arrays, info = storage.unpickled(arrays, info, version)
    return unpacked(arrays, info, module, backend, device, posteriors=posteriors, progress=progress)
