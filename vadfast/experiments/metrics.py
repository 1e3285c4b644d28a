"""How the experiments score reconstructions and samples."""

import math

import numpy as np

METRICS = ("full", "missing", "partial")


def errors(guess: np.ndarray, truth: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """The mean squared errors over all cells whose truth is known, the hidden ones and the observed ones."""
    squares, known = (guess.astype(float) - truth) ** 2, ~np.isnan(truth)
    chosen = zip(METRICS, (known, known & ~mask, mask), strict=True)
    return {name: float(squares[cells].mean()) if cells.any() else math.nan for name, cells in chosen}


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """The squared Fréchet distance between the Gaussians that fit two sets of rows."""
    a, b = (each[~np.isnan(each).any(1)].astype(float) for each in (a, b))
    # With covariances R'R and S'S, the trace of the root of their product is the nuclear norm of RS'.
    r, s = (np.asarray(np.linalg.qr(x - x.mean(0), mode="r")) / math.sqrt(len(x)) for x in (a, b))
    shared = np.linalg.norm(r @ s.T, "nuc")
    return float(np.sum((a.mean(0) - b.mean(0)) ** 2) + np.sum(r**2) + np.sum(s**2) - 2 * shared)
