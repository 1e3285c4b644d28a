"""A re-creation of the paper's synthetic multimodal data, from its section 6.1 and Table 12."""

from collections.abc import Callable

import numpy as np

THRESHOLD = 0.54663  # This is the paper's error of column means, for two modalities.
_SOURCES = 5  # Each modality has this many independent columns.
_ACTIVATIONS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda v: v,
    np.tanh,
    lambda v: 0.5 + 0.5 * np.tanh(v / 2),  # the logistic function
    lambda v: np.maximum(v, 0),
)


def multimodal(rows: int, columns: int, modalities: int, seed: int) -> np.ndarray:
    """A float32 [rows, columns] table, centred, and scaled as a whole to a mean variance of THRESHOLD.

    Each modality has five independent columns. Each of its others is an activation of the sum or product of
    two weighted sums: one of some of its own five, and one of up to five from the other modalities.
    """
    # The columns' distributions have their own random stream, so the number of rows does not change them.
    shapes, values = np.random.default_rng(seed).spawn(2)
    sources = np.stack([_source(rows, shapes, values) for _ in range(modalities * _SOURCES)])
    owner = np.arange(len(sources)) // _SOURCES

    def mix(pool: np.ndarray) -> np.ndarray:
        count = shapes.integers(1, _SOURCES + 1)
        return shapes.uniform(-1, 1, count) @ shapes.choice(pool, count, replace=False) / np.sqrt(count)

    table = []
    for modality, places in enumerate(np.array_split(np.arange(columns), modalities)):
        own, others = sources[owner == modality], sources[owner != modality]
        table += list(own)
        for _ in places[_SOURCES:]:
            combined = (np.add, np.multiply)[shapes.integers(2)](mix(own), mix(others))
            table.append(_ACTIVATIONS[shapes.integers(len(_ACTIVATIONS))](combined))
    x = np.stack(table, axis=1)
    return ((x - x.mean(0)) * np.sqrt(THRESHOLD / x.var(0).mean())).astype(np.float32)


def _source(rows: int, shapes: np.random.Generator, values: np.random.Generator) -> np.ndarray:
    family, centre, spread = shapes.integers(5), shapes.uniform(-1, 1), 2 - shapes.uniform(0, 2)
    if family < 3:
        return (values.normal, values.logistic, values.gumbel)[family](centre, spread, rows)
    if family == 3:
        low = shapes.uniform(-2, 2)
        return values.uniform(low, shapes.uniform(low, 2), rows)
    return values.beta(3 - shapes.uniform(0, 3), 3 - shapes.uniform(0, 3), rows)
