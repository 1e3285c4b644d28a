"""Error on rows that training never saw, beside that on training rows and that of column means."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import vadfast

from .tables import hide, load, score


def both_ways(truth: np.ndarray, rate: float) -> tuple[float, float]:
    """Each half trains a model, so every cell is scored once as a training row's and once as a new row's."""
    partial, halves = hide(truth, rate=rate), (slice(0, None, 2), slice(1, None, 2))
    trained, unseen = np.empty_like(truth), np.empty_like(truth)
    for own, other in (halves, halves[::-1]):
        model = vadfast.fit(partial[own], progress=False)
        trained[own], unseen[other] = model.impute(partial[own]), model.impute(partial[other])
    return score(trained, truth, partial), score(unseen, truth, partial)


def against_means(truth: np.ndarray, rate: float) -> str:
    """The last seventh of the rows is new."""
    partial, split = hide(truth, rate=rate), len(truth) * 6 // 7
    start = time.perf_counter()
    model = vadfast.fit(partial[:split], progress=False)
    middle = time.perf_counter()
    filled, hidden = model.impute(partial[split:]), np.isnan(partial[split:])
    seconds = f"{middle - start:.0f} s to fit, {time.perf_counter() - middle:.0f} s to fill"
    ours, means = (
        np.mean((guess - truth[split:])[hidden] ** 2) for guess in (filled, np.nanmean(partial[:split], 0))
    )
    return f"squared error {ours:.4g}, {ours / means:.3f} of the column means'; {seconds}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help=".npz files that hold X")
    parser.add_argument(
        "--whole", action="store_true", help="use all rows, hide half, and compare with means"
    )
    options = parser.parse_args()
    ratios = []
    for path in options.files:
        if options.whole:
            print(f"{path.stem}: {against_means(load(path, None), 0.5)}", flush=True)
            continue
        trained, unseen = both_ways(load(path, 10_000), 0.3)
        ratios.append(unseen / trained)
        print(
            f"{path.stem}: training rows {trained:.3f}, unseen rows {unseen:.3f}, ratio {ratios[-1]:.3f}",
            flush=True,
        )
    if ratios:
        print(f"geometric mean of the ratios: {geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    main()
