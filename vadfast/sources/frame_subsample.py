"""A working sample of a frame, or of a stream of Arrow tables."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..data.frames import cells, dates
from ..data.frames.frame import Source
from ..data.frames.libraries import Frame, opaque
from ..data.schema import CATEGORICAL, NUMERIC
from ..data.stream import Stream
from .subsample import ForcedRows, Sampler

# A bad cell is a witness too, so the table that is made of the sample refuses it as the whole one would.


def sample_frame(source: Source, kinds: Sequence[str | None], sampler: Sampler) -> Source:
    _see(source, 0, kinds, sampler)
    return source.take(sampler.positions())


def sample_stream(stream: Stream, kinds: Sequence[str | None], sampler: Sampler) -> Source:
    parts: list[pa.Table] = []
    kept: list[np.ndarray] = []
    for rows, batch in stream.numbered():
        _see(Source(batch, None), rows.start, kinds, sampler)
        kept.append(np.union1d(_within(sampler.even, rows), _within(sampler.forced_rows(), rows)))
        parts.append(Frame(_without_nested(batch)).take(kept[-1] - rows.start))
    positions, sample = sampler.positions(), pa.concat_tables(parts)
    parts.clear()
    # Some witnesses have been replaced since they were kept.
    sample = Frame(sample).take(np.concatenate(kept).searchsorted(positions)).combine_chunks()
    pa.default_memory_pool().release_unused()  # training allocates elsewhere, and could not reuse it
    return Source(sample, None, positions)


def _within(positions: np.ndarray, rows: range) -> np.ndarray:
    return positions[slice(*positions.searchsorted([rows.start, rows.stop]))]


def _without_nested(batch: pa.Table) -> pa.Table:
    """Lists and structs are never modelled, and may be most of a file."""
    nested = [place for place, type in enumerate(batch.schema.types) if pa.types.is_nested(type)]
    return Frame(batch).replace(dict.fromkeys(nested, opaque(len(batch))))


def _see(source: Source, start: int, kinds: Sequence[str | None], sampler: Sampler) -> None:
    for place, (forced, kind) in enumerate(zip(sampler.forced, kinds, strict=True)):
        if kind != "passthrough":
            hidden = None if source.hidden is None else source.hidden[:, place]
            _see_column(forced, start, source.frame.read(place, hidden), hidden, kind)


def _see_column(
    forced: ForcedRows, start: int, array: pa.Array, hidden: np.ndarray | None, kind: str | None
) -> None:
    family = cells.family(array.type)
    if family == "other":
        return
    observed = array.is_valid().to_numpy(zero_copy_only=False)
    forced.count(start, observed)
    if hidden is not None:
        forced.first("flipped", start, lambda: ~(observed | hidden))
    if not observed.any():
        return
    labelled = pa.types.is_dictionary(array.type) or family in ("text", "boolean")
    if forced.wants_categories and (kind in CATEGORICAL or (kind is None and labelled)):
        encoded = cells.encoded(array)
        forced.categories(
            start,
            cells.as_floats(encoded.indices),
            lambda codes: cells.labels_of(encoded.dictionary.take(codes.astype(int))),
        )
    if family in cells.TEMPORAL:
        array = cells.plain(array)
        forced.numbers(start, dates.to_seconds(array, array.type))
        step = dates.find_step(array)
        forced.first(step, start, lambda: dates.need_step(array, step))
    elif family != "text":
        forced.numbers(start, cells.as_floats(cells.plain(array)))
    elif kind in NUMERIC:
        words = cells.words(array := cells.plain(array))
        forced.first("word", start, lambda: words)
        if not words.any():
            forced.numbers(start, cells.as_floats(array))
