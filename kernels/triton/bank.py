"""The Triton kernels of `bank_attention`, which bank.py defines.

A program takes ROWS queries past all the entries, CHUNK at a time. Scores are differences of large terms,
so the products are in full float32: tf32 keeps only ten bits of each factor.

Such a product reads its factors from shared memory, and neighbouring threads take neighbouring entries. So
the keys come transposed. Otherwise those threads would read a whole row apart, and meet bank conflicts.
"""

import triton
import triton.language as tl

from .lists import listed

NO_SCORE = tl.constexpr(-(2.0**126))  # finite, so that a row with nothing open yet never takes inf - inf
MOST_UNIFORM = tl.constexpr(0.99999)  # as in bank.py


@triton.jit(do_not_specialize=["count", "rows", "entries"], do_not_specialize_on_alignment=["query_tags"])
def attend(
    queries: tl.tensor,  # [rows, FEATURES]
    query_tags: tl.tensor,  # [rows]
    keys: tl.tensor,  # [FEATURES, entries], with the entries padded to whole chunks
    entry_tags: tl.tensor,  # [entries]
    values: tl.tensor,  # [entries, WIDTH], or None if WIDTH is 0
    mean: tl.tensor,  # [rows, WIDTH], or None likewise
    log_mass: tl.tensor,  # [rows]
    concentration: tl.tensor,  # [rows]
    scales: tl.tensor,  # [rows, 2] for `pick`: log_mass in two parts, since their sum rounds too coarsely
    places: tl.tensor,  # a list of the rows to do, as in lists.py, or None for all of them
    count: tl.tensor,
    rows: tl.int64,
    entries: tl.int64,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """An online softmax: the sums of w = exp(score - top) are rescaled whenever the top rises.

    The values' first STRIP columns are summed in registers. The rest are summed in `mean` itself, so that
    wide values do not mean scoring the entries again.
    """
    row, active = _own_rows(tl.program_id(0), places, count, rows, ROWS)
    if tl.max(active.to(tl.int32)) == 0:
        return
    column = tl.arange(0, STRIP)[None, :]
    tag = tl.load(query_tags + row, active, 0)
    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    mass, square = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, STRIP), tl.float32)

    first = tl.zeros((), tl.int64)
    while first < entries:
        entry = first + tl.arange(0, CHUNK)
        exists = entry < entries
        score = _scores(queries, row, active, tag, keys, entry_tags, entry, entries, FEATURES, DEPTH)
        higher = tl.maximum(top, tl.max(score, 1))
        keep, weight = tl.exp(top - higher), tl.exp(score - higher[:, None])
        top = higher
        mass = mass * keep + tl.sum(weight, 1)
        square = square * keep * keep + tl.sum(weight * weight, 1)
        if WIDTH > 0:
            total = total * keep[:, None] + _weigh(weight, values, entry, exists, column, WIDTH)
        if WIDTH > STRIP:
            for start in range(STRIP, WIDTH, STRIP):
                at = mean + row[:, None] * WIDTH + start + column
                inside = active[:, None] & (start + column < WIDTH)
                before = tl.load(at, inside & (first > 0), 0.0)
                added = _weigh(weight, values, entry, exists, start + column, WIDTH)
                tl.store(at, before * keep[:, None] + added, inside)
            tl.debug_barrier()  # another thread may be the one to read these sums back
        first += CHUNK

    none = mass == 0.0
    mass = tl.where(none, 1.0, mass)
    inverse = 1.0 / mass
    tl.store(log_mass + row, tl.where(none, float("-inf"), top + tl.log(mass)), active)
    tl.store(concentration + row, tl.where(none, 1.0, square * inverse * inverse), active)
    tl.store(scales + 2 * row, top, active)
    tl.store(scales + 2 * row + 1, inverse, active)
    if WIDTH > 0:
        tl.store(
            mean + row[:, None] * WIDTH + column, total * inverse[:, None], active[:, None] & (column < WIDTH)
        )
    if WIDTH > STRIP:
        for start in range(STRIP, WIDTH, STRIP):
            at = mean + row[:, None] * WIDTH + start + column
            inside = active[:, None] & (start + column < WIDTH)
            tl.store(at, tl.load(at, inside, 0.0) * inverse[:, None], inside)


@triton.jit(
    do_not_specialize=["count", "rows", "entries", "picks"], do_not_specialize_on_alignment=["query_tags"]
)
def pick(
    queries: tl.tensor,
    query_tags: tl.tensor,
    keys: tl.tensor,
    entry_tags: tl.tensor,
    scales: tl.tensor,  # [rows, 2] from `attend`
    uniforms: tl.tensor,  # [rows, picks]
    picked: tl.tensor,  # [rows, picks]
    places: tl.tensor,
    count: tl.tensor,
    rows: tl.int64,
    entries: tl.int64,
    picks: tl.int64,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    PICKS: tl.constexpr,
) -> None:
    """Scores the entries again, following w's running sum. The grid is tiles x runs of PICKS, flattened."""
    runs = (picks + PICKS - 1) // PICKS
    row, active = _own_rows(tl.program_id(0) // runs, places, count, rows, ROWS)
    if tl.max(active.to(tl.int32)) == 0:
        return
    place = tl.program_id(0).to(tl.int64) % runs * PICKS + tl.arange(0, PICKS)[None, :]
    at, waiting = row[:, None] * picks + place, active[:, None] & (place < picks)
    tag = tl.load(query_tags + row, active, 0)
    top, inverse = tl.load(scales + 2 * row, active, 0.0), tl.load(scales + 2 * row + 1, active, 0.0)
    uniform = tl.minimum(tl.load(uniforms + at, waiting, 0.0), MOST_UNIFORM)
    passed, last = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.int64)
    offset = tl.arange(0, CHUNK)

    first = tl.zeros((), tl.int64)
    while first < entries:
        entry = first + offset
        score = _scores(queries, row, active, tag, keys, entry_tags, entry, entries, FEATURES, DEPTH)
        weight = tl.exp(score - top[:, None]) * inverse[:, None]
        # A parallel scan may rise by a rounding at a closed entry, so only those with weight take part.
        running = tl.where(weight > 0.0, passed[:, None] + tl.cumsum(weight, 1), 0.0)
        heavy = tl.max(tl.where(weight > 0.0, offset[None, :], -1), 1)
        last = tl.where(heavy >= 0, first + heavy, last)
        passed = tl.maximum(passed, tl.max(running, 1))

        # Few picks fall in any one chunk. Each round settles every row's lowest.
        due = waiting & (uniform < passed[:, None])
        waiting = waiting & ~due
        while tl.max(due.to(tl.int32)) > 0:
            lowest = tl.min(tl.where(due, uniform, 1.0), 1)[:, None]
            found = tl.min(tl.where(running > lowest, offset[None, :], heavy[:, None]), 1)
            settled = due & (uniform == lowest)
            tl.store(picked + at, first + found[:, None], settled)
            due = due & ~settled
        first += CHUNK
    tl.store(picked + at, last[:, None], waiting)  # the sum fell short by rounding, or nothing is open


@triton.jit
def _own_rows(
    tile: tl.tensor, places: tl.tensor, count: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[ROWS] a tile's rows, and which of them exist."""
    if places is None:
        row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
        active = row < rows
    else:
        row, active = listed(places, count, tile, ROWS)
    return row, active


@triton.jit
def _scores(
    queries: tl.tensor,
    row: tl.tensor,  # [ROWS], as are `active` and `tag`
    active: tl.tensor,
    tag: tl.tensor,
    keys: tl.tensor,
    entry_tags: tl.tensor,
    entry: tl.tensor,  # [CHUNK]
    entries: tl.tensor,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, CHUNK] scores, DEPTH features at a time. They are -inf where an entry is closed or absent."""
    score = tl.zeros((row.shape[0], entry.shape[0]), tl.float32)
    exists, padded = entry < entries, tl.cdiv(entries, entry.shape[0]) * entry.shape[0]
    for start in range(0, FEATURES, DEPTH):
        feature = start + tl.arange(0, DEPTH)
        inside = feature < FEATURES
        query = tl.load(queries + row[:, None] * FEATURES + feature, active[:, None] & inside, 0.0)
        key = tl.load(keys + feature[:, None] * padded + entry, inside[:, None], 0.0)
        score = tl.dot(query, key, score, input_precision="ieee")
    is_open = exists[None, :] & (tl.load(entry_tags + entry, exists, 0)[None, :] != tag[:, None])
    return tl.where(is_open, score, float("-inf"))


@triton.jit
def _weigh(
    weight: tl.tensor,  # [ROWS, CHUNK]
    values: tl.tensor,
    entry: tl.tensor,
    exists: tl.tensor,
    column: tl.tensor,  # [1, STRIP]
    WIDTH: tl.constexpr,
) -> tl.tensor:
    value = tl.load(values + entry[:, None] * WIDTH + column, exists[:, None] & (column < WIDTH), 0.0)
    return tl.dot(weight, value, input_precision="ieee")
