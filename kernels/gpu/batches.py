"""The default batch size on a GPU."""

# Pairs of a row and a sample in the most tiles that a step launches. The card has no say, so that a seed
# gives the same settings on all of them.
FULL_LAUNCH = 256 * 64
LEAST_STEPS = 6000  # of the decoder in a run; with half as many, a curved table's error began to rise
LEAST_ROWS = 50_000
_MULTIPLE = 128


def gpu_batch_size(usual: int, rows: int, epochs: int, samples: int) -> int:
    """The `usual` size, raised towards one that fills a card while `epochs` still hold enough steps."""
    if rows < LEAST_ROWS:
        return usual
    most = min(FULL_LAUNCH // samples, rows * epochs // LEAST_STEPS)
    return max(usual, most // _MULTIPLE * _MULTIPLE)
