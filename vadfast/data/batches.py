"""The size of the batches in which a large table is read."""

BATCH_CELLS = 1 << 20
# Each column of a batch has a fixed cost, so a wide table gets more cells.
LEAST_BATCH_ROWS = 2048


def batch_rows(columns: int) -> int:
    return max(LEAST_BATCH_ROWS, BATCH_CELLS // max(columns, 1))
