"""The experiments' data: read, scaled, split, and hidden as the paper hides it."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .. import masks
from ..kernels.randomness import generator
from .job import Job, digest
from .synthetic import multimodal

_MOST_VALIDATION_ROWS = 5000
_QUICK_ROWS = 120  # A quick job keeps this many rows of each part.
_OPTIONAL = ("groups", "n_train", "modality_ranges")

Arrays = dict[str, np.ndarray]


class Split(NamedTuple):
    """Each part is float32 [rows, columns], with NaN where even the truth is unknown."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    """Split data, and the function of `vadfast.masks` that hides its cells."""

    name: str
    split: Split
    hide: Callable[..., np.ndarray]

    @cached_property
    def digest(self) -> str:
        """A hash of the data, for cache keys. One mask that `hide` draws stands for that function."""
        shapes = str([part.shape for part in self.split]).encode()
        mask = self.hide(np.zeros((64, self.split.train.shape[1])), 0.5, seed=np.random.default_rng(0))
        return digest(shapes, *(array.tobytes() for array in (mask, *self.split)))

    @cached_property
    def threshold(self) -> float:
        """The test error of the training rows' column means, which the paper calls the threshold."""
        return float(np.nanmean((self.split.test - np.nanmean(self.split.train, 0, dtype=float)) ** 2))

    def part(self, name: str, ratio: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """One part of the split and its mask, which is the same for every model."""
        truth = getattr(self.split, name)
        return truth, self.hide(truth, ratio, seed=generator(seed, f"hiding {name}"))


def synthetic(job: Job, modalities: int) -> Dataset:
    rows, columns = (400, 36) if job.quick else (50_000, 300)
    parts = np.split(multimodal(rows, columns, modalities, job.seed), [rows * 8 // 10, rows * 9 // 10])
    return Dataset(f"synthetic-{modalities}", Split(*parts), masks.at_random)


def mnist(job: Job) -> Dataset:
    arrays = read(job, "mnist")
    if arrays["X"].shape[1] != 28 * 28:
        raise ValueError(f"X in mnist.npz must have 784 columns, not {arrays['X'].shape[1]}")
    return Dataset("mnist", _split(job, arrays, arrays["X"] / 255), masks.at_random)


def landmarks(job: Job) -> list[Dataset]:
    found = []
    for name, arrays in _present(job, "muct68", "menpo"):
        x = arrays["X"]
        if x.shape[1] % 2:
            raise ValueError(f"X in {name}.npz must have an x and then a y for each point")
        split = _split(job, arrays, _shapes(x), centre=True) if name == "muct68" else _split(job, arrays, x)
        found.append(Dataset(name, split, partial(masks.at_random, groups=np.arange(x.shape[1]) // 2)))
    return found


def modalities(job: Job) -> list[Dataset]:
    found = []
    for name, arrays in _present(job, "mosi", "mfeat", "mosi-glove", "mosei"):
        x, ranges = arrays["X"], arrays.get("modality_ranges", np.zeros(0)).ravel()
        starts, stops = ranges[::2], ranges[1::2]
        if len(stops) < 2 or [*starts, x.shape[1]] != [0, *stops] or (stops <= starts).any():
            raise ValueError(
                f"{name}.npz needs modality_ranges: a [start, stop] for each of two or more modalities, "
                "which in turn cover X's columns"
            )
        stand_in = name in ("mosi", "mfeat")
        if stand_in:  # Their columns' units differ a thousandfold.
            span = np.fmax.reduce(x) - np.fmin.reduce(x)
            x = x / np.where(span > 0, span, 1)
        split = _split(job, arrays, x, centre=stand_in)
        groups = np.searchsorted(stops, np.arange(x.shape[1]), side="right")
        found.append(Dataset(name, split, partial(masks.by_group, groups=groups)))
    return found


def read(job: Job, name: str, others: tuple[str, ...] = _OPTIONAL, dtype: type = np.float32) -> Arrays:
    """X from NAME.npz in the job's data folder, and those of the `others` that the file has."""
    if job.data is None:
        raise ValueError(f"this experiment needs {name}.npz; pass its folder as --data")
    path = job.data / f"{name}.npz"
    if not path.is_file():
        raise ValueError(f"{job.data} has no file {path.name}; docs/reproduction.md gives its form")
    try:
        with path.open("rb") as opened, np.lib.npyio.NpzFile(opened) as file:
            arrays = {key: file[key] for key in ("X", *others) if key in file}
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} is not an .npz file of plain arrays ({error})") from error
    x = arrays.get("X", np.zeros(0))
    if x.ndim != 2 or x.dtype.kind not in "iuf" or np.isinf(x).any():
        raise ValueError(f"{path} must hold X, [rows, columns] of finite numbers or NaN")
    if "groups" in arrays and arrays["groups"].shape != x.shape[:1]:
        raise ValueError(f"groups in {path} must have one label for each row of X")
    if "n_train" in arrays and (arrays["n_train"].size != 1 or arrays["n_train"].dtype.kind not in "iu"):
        raise ValueError(f"n_train in {path} must be one whole number")
    return arrays | {"X": x.astype(dtype)}


def _present(job: Job, *names: str) -> list[tuple[str, Arrays]]:
    """The named files that the data folder has. If it has none, the error asks for the first."""
    there = [name for name in names if job.data and (job.data / f"{name}.npz").is_file()]
    return [(name, read(job, name)) for name in there or names[:1]]


def _split(job: Job, arrays: Arrays, x: np.ndarray, centre: bool = False) -> Split:
    """Split the distinct rows of x, keeping each of the file's `groups` together.

    The rows from `n_train` on are the test set. Without it, a random fifth is. Centring makes the zeros that
    the VAE sees in the gaps equal to the columns' means.
    """
    random = generator(job.seed, "split")
    _, group = np.unique(arrays.get("groups", np.arange(len(x))), return_inverse=True)
    # Each group gets a random place from 0 to 1, which its rows share.
    place = random.permutation(group.max() + 1)[group] / (group.max() + 1)
    test = np.arange(len(x)) >= arrays["n_train"].item() if "n_train" in arrays else place >= 0.8
    _, first = np.unique(np.ascontiguousarray(x).view(f"V{x[0].nbytes}"), return_index=True)
    distinct = np.isin(np.arange(len(x)), first)
    rest = distinct & ~test
    share = min(1 / 8, _MOST_VALIDATION_ROWS / max(rest.sum(), 1))
    validation = rest & (place <= np.quantile(place[rest] if rest.any() else place, share))
    most = _QUICK_ROWS if job.quick else None
    parts = [x[rows][:most] for rows in (rest & ~validation, validation, distinct & test)]
    if not all(map(len, parts)):
        raise ValueError("the data has too few distinct rows or groups for training, validation and a test")
    mean = np.nanmean(parts[0], 0) if centre else 0
    return Split(*(part - mean for part in parts))


def _shapes(x: np.ndarray) -> np.ndarray:
    """Centre each row's points and scale them to a root mean square of 1, which leaves only their shape."""
    points = x.reshape(len(x), -1, 2)
    points = points - np.nanmean(points, 1, keepdims=True)
    return (points / np.sqrt(np.nanmean(points**2, (1, 2), keepdims=True))).reshape(x.shape)
