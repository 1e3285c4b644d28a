"""The numbers behind the report: counts of a table's gaps, a sample of its rows, and draws for them."""

from collections.abc import Callable

import numpy as np

from ..data.arrays import to_numpy
from ..data.table import Source
from ..kernels.randomness import generator

# It takes rows with NaN in the cells to fill, the same rows as they stand, and the number of draws.
# It returns [draws, rows, columns].
Draw = Callable[[np.ndarray, np.ndarray, int], np.ndarray]

LEVELS = (0.5, 0.8, 0.9, 0.95)
COVERAGE_DRAWS = 39  # With the true value they make 40 ranks, of which each level is a whole number.
MOST_SHOWN = 100
_BANDS = 100
_DISTRIBUTION_DRAWS = 10
_HIDDEN_SHARE = 0.1
_SAMPLE_CELLS, _LEAST_ROWS, _MOST_ROWS = 100_000, 300, 3000


class Profile:
    """A summary of a table, made in two passes. The model sees only the sampled rows.

    A column's index here is its place among the modelled columns.

    Attributes:
        gaps: [columns], the number of missing cells.
        bands: [bands, columns], the share of gaps in each of up to 100 runs of consecutive rows.
        shown: The columns that get charts, with those that have most gaps first.
        uniform: [rows, columns], a uniform sample of the rows.
        stratified: [rows, columns], those rows and others that hold rare gaps or rare observed cells.
        picked: [rows, shown], the cells of `stratified` that are a uniform sample of each column's gaps, and
            another of its observed cells.
    """

    def __init__(self, table: Source, draw: Draw) -> None:
        self.schema, self.rows, self._draw = table.schema, table.rows, draw
        self.columns = [self.schema.columns[place] for place in self.schema.modelled]
        self.gaps, self.bands, self.complete_rows = self._count(table)
        self.shown = np.argsort(-self.gaps, kind="stable")
        self._sines = [index + 1 for index in self.schema.cosines]
        self.shown = self.shown[~np.isin(self.shown, self.schema.keys + self._sines)][:MOST_SHOWN]
        self.uniform, self.stratified, self.picked = self._sample(table)

    def _count(self, table: Source) -> tuple[np.ndarray, np.ndarray, int]:
        bands, complete_rows = min(_BANDS, self.rows), 0
        counts, sizes = np.zeros((bands, len(self.columns))), np.zeros(bands)
        for rows, values in table.chunks():
            gaps, band = np.isnan(to_numpy(values)), np.arange(rows.start, rows.stop) * bands // self.rows
            bands_here, starts = np.unique(band, return_index=True)
            counts[bands_here] += np.add.reduceat(gaps, starts, dtype=int)
            sizes += np.bincount(band, minlength=bands)
            complete_rows += int((~gaps.any(1)).sum())
        return counts.sum(0).astype(int), counts / sizes[:, None], complete_rows

    def _sample(self, table: Source) -> tuple[np.ndarray, ...]:
        size = np.clip(_SAMPLE_CELLS // len(self.columns), _LEAST_ROWS, _MOST_ROWS)
        chance, gaps = size / self.rows, self.gaps[self.shown]
        # A uniform sample alone would miss five gaps in a million rows, so rare cells get a higher chance.
        if_gap, if_observed = np.maximum(chance, size / len(gaps) / np.maximum([gaps, self.rows - gaps], 1))
        parts, random = [], generator(0, "report rows")
        for _, chunk in table.chunks():
            values, keys = to_numpy(chunk), random.random(len(chunk))
            picked = keys[:, None] < np.where(np.isnan(values[:, self.shown]), if_gap, if_observed)
            parts.append((values[keys < chance], values[picked.any(1)], picked[picked.any(1)]))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def sorted_bands(self, columns: np.ndarray) -> np.ndarray:
        """Like `bands` for these columns, but with the rows sorted so that similar patterns lie together."""
        gaps = np.isnan(self.uniform[:, columns])
        centred = gaps - gaps.mean(0)
        # Columns that go missing together with many others are the first sort keys.
        association = np.square(centred.T @ centred).sum(0)
        gaps = gaps[np.lexsort(~gaps.T[np.argsort(association, kind="stable")])]
        return np.stack([band.mean(0) for band in np.array_split(gaps, min(_BANDS, len(gaps)))])

    def observed_and_drawn(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each shown column that has gaps, its observed values and the draws that its gaps get."""
        values, gaps = self.stratified, np.isnan(self.stratified[:, self.shown])
        observed, wanted = self.picked & ~gaps, self.picked & gaps
        rows = wanted.any(1)
        drawn = self._draws(values[rows], values[rows], _DISTRIBUTION_DRAWS)
        values, drawn = map(self.schema.decoded, (values, drawn))
        cells = {i: drawn[:, wanted[rows, i], column].ravel() for i, column in enumerate(self.shown)}
        return {
            column: (values[observed[:, i], column], cells[i][~np.isnan(cells[i])])
            for i, column in enumerate(self.shown)
            if wanted[:, i].any()
        }

    def coverage(self) -> dict[int, np.ndarray]:
        """Hide a tenth of the observed cells, and give each column that has some its result of `covered`."""
        values = self.uniform
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)  # A constant is always covered.
        hidden = generator(0, "report cells").random(values.shape) < _HIDDEN_SHARE
        hidden &= ~np.isnan(values) & varies
        hidden[:, self._sines] = hidden[:, self.schema.cosines]
        values, hidden = values[hidden.any(1)], hidden[hidden.any(1)]
        drawn = self._draws(np.where(hidden, np.nan, values), values, COVERAGE_DRAWS)
        hidden[:, self._sines] = False  # an angle is judged by its cosine
        hidden &= ~np.isnan(drawn).any(0)  # The column was empty in training, or the question was not asked.
        return {
            i: covered(values[cells, i], drawn[:, cells, i], categorical=i >= len(self.schema.numeric))
            for i, cells in enumerate(hidden.T)
            if cells.any()
        }

    def _draws(self, values: np.ndarray, known: np.ndarray, draws: int) -> np.ndarray:
        if not len(values):
            return np.empty((draws, *values.shape))
        return self._draw(values, known, draws)


def covered(truth: np.ndarray, drawn: np.ndarray, categorical: bool) -> np.ndarray:
    """The [levels, cells] chance that each level's interval holds the true value. Ties are split evenly.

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
