"""What the report shows, as numbers. Two passes count and sample the rows; the model sees only the sample."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..kernels.randomness import generator
from ..sources.rows import Rows

# (rows with NaN in the cells to fill, the same rows as they stand, draws) -> [draws, rows, modelled]
Draw = Callable[[np.ndarray, np.ndarray, int], np.ndarray]

LEVELS = (0.5, 0.8, 0.9, 0.95)
COVERAGE_DRAWS = 39  # with the true value they make 40 ranks, of which each level is a whole number
MOST_SHOWN = 100
_BANDS = 100
_SHAPE_DRAWS = 10
_HIDDEN_SHARE = 0.1
_SAMPLE_CELLS, _LEAST_ROWS, _MOST_ROWS = 100_000, 300, 3000


@dataclass(frozen=True)
class Gaps:
    counts: np.ndarray  # [modelled]
    complete_rows: int
    bands: np.ndarray  # [bands, modelled], the share of gaps in each stretch of rows

    @property
    def shown(self) -> np.ndarray:
        """The modelled columns that get charts: those with most gaps first."""
        return np.argsort(-self.counts, kind="stable")[:MOST_SHOWN]


@dataclass(frozen=True)
class Sample:
    values: np.ndarray  # [rows, modelled]
    even: np.ndarray  # [rows], true in an even sample of the table; the others are there for rare cells
    picked: np.ndarray  # [rows, shown], an even sample of each column's gaps and one of its observed cells


def count_gaps(table: Rows) -> Gaps:
    bands = min(_BANDS, table.rows)
    counts, sizes = torch.zeros(bands, len(table.schema.modelled)).double(), torch.zeros(bands).double()
    complete_rows = 0
    for rows, values in table.chunks():
        gaps, band = values.isnan().cpu(), torch.arange(rows.start, rows.stop) * bands // table.rows
        counts.index_add_(0, band, gaps.double())
        sizes += band.bincount(minlength=bands)
        complete_rows += int((~gaps.any(1)).sum())
    return Gaps(counts.sum(0).long().numpy(), complete_rows, (counts / sizes[:, None]).numpy())


def take_sample(table: Rows, gaps: Gaps) -> Sample:
    shown, random = gaps.shown, generator(0, "report rows")
    size = np.clip(_SAMPLE_CELLS // len(gaps.counts), _LEAST_ROWS, _MOST_ROWS)
    chance, counts = size / table.rows, gaps.counts[shown]
    # An even sample alone would miss five gaps in a million rows.
    if_gap, if_observed = np.maximum(chance, size / len(shown) / np.maximum([counts, table.rows - counts], 1))
    parts = []
    for _, chunk in table.chunks():
        values = chunk.cpu().numpy()
        lots = random.random(len(values))
        picked = lots[:, None] < np.where(np.isnan(values[:, shown]), if_gap, if_observed)
        kept = picked.any(1)
        parts.append((values[kept], lots[kept] < chance, picked[kept]))
    return Sample(*map(np.concatenate, zip(*parts, strict=True)))


def grouped(sample: Sample, shown: np.ndarray) -> np.ndarray:
    """Like `Gaps.bands` for the shown columns, with the rows sorted so that like patterns lie together."""
    gaps = np.isnan(sample.values[sample.even][:, shown])
    centred = gaps - gaps.mean(0)
    kinship = np.square(centred.T @ centred).sum(0)  # columns that share gaps with many others sort first
    gaps = gaps[np.lexsort(~gaps.T[np.argsort(kinship, kind="stable")])]
    return np.stack([band.mean(0) for band in np.array_split(gaps, min(_BANDS, len(gaps)))])


def observed_and_drawn(
    sample: Sample, shown: np.ndarray, draw: Draw
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """For each shown column that has gaps, its observed values and the draws for its gaps."""
    values = sample.values
    gaps = np.isnan(values[:, shown])
    wanted = gaps & sample.picked
    busy = wanted.any(1)
    if not busy.any():
        return {}
    drawn = draw(values[busy], values[busy], _SHAPE_DRAWS)
    return {
        int(column): (values[sample.picked[:, i] & ~gaps[:, i], column], drawn[:, wanted[busy, i], column])
        for i, column in enumerate(shown)
        if wanted[:, i].any()
    }


def hidden_and_drawn(sample: Sample, draw: Draw) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each modelled column, the true values [cells] of a hidden tenth and their draws [draws, cells]."""
    values = sample.values[sample.even]
    varies = np.fmax.reduce(values) > np.fmin.reduce(values)  # a constant would be a free pass
    lots = generator(0, "report cells").random(values.shape)
    hidden = (lots < _HIDDEN_SHARE) & ~np.isnan(values) & varies
    values, hidden = values[hidden.any(1)], hidden[hidden.any(1)]
    drawn = np.empty((COVERAGE_DRAWS, *values.shape))
    if len(values):
        drawn = draw(np.where(hidden, np.nan, values), values, COVERAGE_DRAWS)
    hidden &= ~np.isnan(drawn[0])  # the model leaves a column alone that was empty in training
    return [(values[cells, column], drawn[:, cells, column]) for column, cells in enumerate(hidden.T)]


def covered(truth: np.ndarray, drawn: np.ndarray, categorical: bool) -> np.ndarray:
    """[levels, cells]: the chance that each level's interval holds the true value, with ties split evenly.

    If the model is right, the true value is one more draw, so its rank among them all is uniform. Counting
    ranks is therefore unbiased, where quantiles of a few draws would be too narrow. Numbers are ranked by
    size and covered in the middle; categories are ranked by how often they occur and covered from the top.
    """
    scores = np.vstack([truth, drawn])
    if categorical:
        scores = -(scores[:, None] == scores).sum(0)
    first, last = (scores < scores[0]).sum(0), (scores <= scores[0]).sum(0)
    width = len(scores) * np.array(LEVELS)[:, None]
    start = 0 if categorical else (len(scores) - width) / 2
    return (np.minimum(last, start + width) - np.maximum(first, start)).clip(0) / (last - first)
