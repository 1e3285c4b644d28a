"""The standard normal's distribution function and its inverse, for arrays. SciPy's take 0.2 s to import."""

import numpy as np
import torch
from numpy.typing import ArrayLike


def ndtr(x: ArrayLike) -> np.ndarray:
    return torch.special.ndtr(torch.from_numpy(np.array(x, np.float64))).numpy()


def ndtri(share: ArrayLike) -> np.ndarray:
    return torch.special.ndtri(torch.from_numpy(np.array(share, np.float64))).numpy()
