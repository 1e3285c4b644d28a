"""Four two-class or four-class tables of two features, after those in the repository nbip/supMIWAE."""

import numpy as np
from sklearn.datasets import make_circles, make_moons

TOYS = ("moons", "circles", "pinwheel", "burger")


def toy(name: str, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """X [rows, 2], whose second feature is missing half the time, and the labels."""
    random = np.random.default_rng(seed)
    if name == "moons":
        X, y = make_moons(rows, noise=0.1, random_state=seed)
    elif name == "circles":
        X, y = make_circles(rows, noise=0.1, factor=0.5, random_state=seed)
    else:
        X, y = {"pinwheel": _pinwheel, "burger": _burger}[name](rows, random)
    X[random.random(rows) < 0.5, 1] = np.nan
    return X, y


def _pinwheel(rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Four arms, each a long Gaussian that is turned further the further out it goes."""
    arm = random.integers(4, size=rows)
    along, across = random.normal(1, 0.3, rows), random.normal(0, 0.1, rows)
    points = (along + 1j * across) * np.exp(1j * (arm * np.pi / 2 + 0.25 * np.exp(along)))
    return np.column_stack([points.real, points.imag]), arm


def _burger(rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Three bands. The mean of x2 lies in the middle one, whose label only a third of the rows have."""
    band = random.integers(-1, 2, rows)
    return np.column_stack([random.uniform(-2, 2, rows), random.normal(2 * band, 0.5)]), abs(band)
