"""What the engine needs for some draws: the keys of their noise, and their coefficients."""

import numpy as np

from ..kernels.philox import derive_key
from ..persistence.migrations import Arrays
from .record import Record

_PURPOSES = ("picks", "refine", "cells", "sweep", "trust")  # and then the truncation, as in `DrawKeys`


def draws_record(blocks: list[Arrays], numbers: range, seed: int, retry: int) -> Record:
    coefficients = [
        _coefficients(block, [derive_key(seed, f"coefficients {index}", number) for number in numbers])
        for index, block in enumerate(blocks)
    ]
    keys, retry_keys = (_keys(numbers, seed, each) for each in (retry, 1))
    return {
        "first_number": numbers.start,
        "keys": keys,
        "retry_keys": retry_keys,
        "coefficients": coefficients,
    }


def _keys(numbers: range, seed: int, retry: int) -> np.ndarray:
    own = derive_key(seed, "retry", retry)
    streams = [*((own if retry else seed, purpose) for purpose in _PURPOSES), (own, "truncation")]
    return np.array([[derive_key(*stream, number) for stream in streams] for number in numbers], np.uint64)


def _coefficients(block: Arrays, keys: list[int]) -> Record:
    """The reference is `CoefficientDraws`, in regressions/linear/coefficients.py."""
    size, whiten = len(block["normal.mean"]), np.linalg.inv(np.linalg.cholesky(block["normal.covariance"])).T
    # Each has a row for each feature, and is a direction among whitened rows.
    own = (whiten / np.linalg.norm(whiten, axis=1, keepdims=True) / 2**0.5).astype(np.float32)
    shift = (block["observed.mean"] - block["normal.mean"]) @ whiten
    axis = shift / np.linalg.norm(shift, axis=1, keepdims=True).clip(min=1e-9)
    error = (block["normal.counts"] + block["normal.ridge"]).clip(min=1)[:, None] ** -0.5
    stretch = axis * (block["observed.variance"] ** -0.5 - 1)[:, None]
    slopes, scalars = np.empty((size, size, len(keys)), np.float32), np.empty((2, size, len(keys)))
    seeds = np.empty(len(keys), np.int64)
    for draw, key in enumerate(keys):
        random = np.random.default_rng(key)
        noise = random.standard_normal((size + 2, size)).astype(np.float32)
        tilt = (own @ (noise[2:] + noise[2:].T)).astype(np.float64)
        tilt += stretch * (tilt * axis).sum(1, keepdims=True)
        slopes[:, :, draw], seeds[draw] = tilt * error, random.integers(2**62)
        scalars[:, :, draw] = noise[0] - (tilt * shift).sum(1), noise[1] / 2**0.5
    intercepts, spreads = scalars * error
    whiten = np.ascontiguousarray(whiten)
    return {
        "whiten": whiten,
        "slopes": slopes,
        "intercepts": intercepts,
        "factors": np.exp(spreads),
        "seeds": seeds,
    }
