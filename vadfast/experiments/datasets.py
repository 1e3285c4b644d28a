"""The experiments' data: read, scaled, split, and hidden as the paper hides it."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import masks
from ..kernels.randomness import generator
from .job import Job, digest
from .synthetic import multimodal

_VALIDATION_ROWS = 5000  # at most
_QUICK_ROWS = 120  # in each part

Arrays = dict[str, np.ndarray]


class Split(NamedTuple):
    """Each is float32 [rows, columns], with NaN where even the truth is unknown."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    split: Split
    hide: Callable[..., np.ndarray]  # one of vadfast.masks

    @cached_property
    def digest(self) -> str:
        shapes = str([part.shape for part in self.split]).encode()
        blank = np.zeros((64, self.split.train.shape[1]))
        probe = self.hide(blank, 0.5, seed=np.random.default_rng(0)).tobytes()  # stands for `hide`
        return digest(b"".join([shapes, probe, *(part.tobytes() for part in self.split)]))

    def part(self, name: str, ratio: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Its truth and its mask. Every model meets the same."""
        truth = getattr(self.split, name)
        return truth, self.hide(truth, ratio, seed=generator(seed, f"hiding {name}"))


def synthetic(job: Job, modalities: int) -> Dataset:
    rows, columns = (400, 36) if job.quick else (50_000, 300)
    parts = np.split(multimodal(rows, columns, modalities, job.seed), [rows * 8 // 10, rows * 9 // 10])
    return Dataset(f"synthetic-{modalities}", Split(*parts), masks.at_random)


def mnist(job: Job) -> Dataset:
    arrays = _read(job.file("mnist.npz"))
    if arrays["X"].shape[1] != 28 * 28:
        raise ValueError(f"X in mnist.npz must have 784 columns, not {arrays['X'].shape[1]}")
    return Dataset("mnist", _split(job, arrays, arrays["X"] / 255), masks.at_random)


def landmarks(job: Job) -> list[Dataset]:
    found = []
    for name, arrays in _present(job, "muct68", "menpo"):
        x = arrays["X"]
        if x.shape[1] % 2:
            raise ValueError(f"X in {name}.npz must have an x and then a y for each point")
        split = _centred(_split(job, arrays, _shapes(x))) if name == "muct68" else _split(job, arrays, x)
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
        if name in ("mosi", "mfeat"):  # their columns' units differ a thousandfold
            span = np.fmax.reduce(x) - np.fmin.reduce(x)
            split = _centred(_split(job, arrays, x / np.where(span > 0, span, 1)))
        else:
            split = _split(job, arrays, x)
        groups = np.searchsorted(stops, np.arange(x.shape[1]), side="right")
        found.append(Dataset(name, split, partial(masks.by_group, groups=groups)))
    return found


def labelled(job: Job, name: str) -> tuple[np.ndarray, np.ndarray]:
    """X as float64, and y."""
    path = job.file(f"{name}.npz")
    arrays = _checked(path, "y")
    if "y" not in arrays or arrays["y"].shape != arrays["X"].shape[:1]:
        raise ValueError(f"{path} must hold y, one label for each row of X")
    return arrays["X"].astype(np.float64), arrays["y"]


def _present(job: Job, *names: str) -> list[tuple[str, Arrays]]:
    """Those that the folder has, which must be at least one."""
    there = [name for name in names if job.data and (job.data / f"{name}.npz").is_file()]
    return [(name, _read(job.file(f"{name}.npz"))) for name in there or names[:1]]


def _read(path: Path) -> Arrays:
    arrays = _checked(path, "groups", "n_train", "modality_ranges")
    return arrays | {"X": arrays["X"].astype(np.float32)}


def _checked(path: Path, *others: str) -> Arrays:
    """X, and those of the `others` that the file has."""
    try:
        with path.open("rb") as opened, np.lib.npyio.NpzFile(opened) as file:
            arrays = {name: file[name] for name in ("X", *others) if name in file}
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} is not an .npz file of plain arrays ({error})") from error
    x = arrays.get("X", np.zeros(0))
    if x.ndim != 2 or x.dtype.kind not in "iuf" or np.isinf(x).any():
        raise ValueError(f"{path} must hold X, [rows, columns] of finite numbers or NaN")
    if "groups" in arrays and arrays["groups"].shape != x.shape[:1]:
        raise ValueError(f"groups in {path} must have one label for each row of X")
    if "n_train" in arrays and (arrays["n_train"].size != 1 or arrays["n_train"].dtype.kind not in "iu"):
        raise ValueError(f"n_train in {path} must be one whole number")
    return arrays


def _split(job: Job, arrays: Arrays, x: np.ndarray) -> Split:
    """By `groups` if there are any. Rows from `n_train` on are the test set, or else a fifth is."""
    random = generator(job.seed, "split")
    _, group = np.unique(arrays.get("groups", np.arange(len(x))), return_inverse=True)
    place = random.permutation(group.max() + 1)[group] / (group.max() + 1)  # of a row's group, from 0 to 1
    test = np.arange(len(x)) >= arrays["n_train"].item() if "n_train" in arrays else place >= 0.8
    _, first = np.unique(np.ascontiguousarray(x).view(f"V{x[0].nbytes}"), return_index=True)
    distinct = np.isin(np.arange(len(x)), first)
    rest = distinct & ~test
    share = min(1 / 8, _VALIDATION_ROWS / max(rest.sum(), 1))
    validation = rest & (place <= np.quantile(place[rest] if rest.any() else place, share))
    parts = [
        x[rows][: _QUICK_ROWS if job.quick else None]
        for rows in (rest & ~validation, validation, distinct & test)
    ]
    if not all(map(len, parts)):
        raise ValueError("the data has too few distinct rows or groups for training, validation and a test")
    return Split(*parts)


def _shapes(x: np.ndarray) -> np.ndarray:
    """Each row's points about their centroid, with a root mean square of 1: shape without place or size."""
    points = x.reshape(len(x), -1, 2)
    points = points - np.nanmean(points, 1, keepdims=True)
    return (points / np.sqrt(np.nanmean(points**2, (1, 2), keepdims=True))).reshape(x.shape)


def _centred(split: Split) -> Split:
    """So that the zeros which the VAE sees in the gaps are the columns' means."""
    mean = np.nanmean(split.train, 0)
    return Split(*(part - mean for part in split))
