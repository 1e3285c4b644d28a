"""Where the data ends: above the empty rows and the summaries that spreadsheets leave at the bottom."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.notices import warn
from ..options import ReadOptions
from ..strings import among, matches, together
from .columns import normalised
from .samples import Sample, traits_of
from .scan import Row, Scan

_SUBTOTAL = "sub[- ]?totals?"
_TOTAL = f"totals?|sums?|{_SUBTOTAL}"
_PLAIN = r"averages?|avg|means?|medians?|counts?|std|stdev|stddev|st(?:d|andard)?\.? dev(?:iation)?|variance"
# These are also people, places and answers, so they count only in company.
_DOUBTFUL = (
    r"n|min(?:imum)?|max(?:imum)?|s\.?[de]|sem|st(?:d|andard)\.? err(?:or)?|var|mode|range|iqr|q[13]|all"
    "|overall|summary"
)
_LABEL = (
    rf"(?i)^(?:(?:grand|overall|column|weighted) )?(?:(?P<total>{_TOTAL})|(?P<plain>{_PLAIN})|{_DOUBTFUL})"
    r"\.?(?: ?\(.*\)| (?:of )?(?P<rest>[^:]+?))? ?(?P<colon>[:=])?$"
)
_QUARTILE = "^(?:25|50|75)%$"  # in the summary that pandas gives
_RATING = (
    r"(?i)\b(?:good|poor|bad|fair|excellent|great|high|low|above|below|small|large|short|tall|slow|fast)\b"
)
_NO_WORD = r"^(?:[-\x{2013}\x{2014}]*|#.*[!?])$"  # a dash, or a spreadsheet's error
_LEAST_ROWS = 2


class _Label(NamedTuple):
    text: str
    sure: bool


def data_rows(scan: Scan, names: Sequence[str], options: ReadOptions, line_of: Callable[[int], int]) -> int:
    """The number of rows, less the empty ones and the summaries at the bottom."""
    rows, count = list(scan.last), options.summary_rows or 0
    if not rows:
        raise ValueError("it has a header but no rows")
    if options.summary_rows is None:
        labels = _summaries(scan, {name.lower() for name in names}, options)
        if count := len(labels):
            first, last = line_of(rows[-count].number), line_of(rows[-1].number)
            found = f"line {first} holds" if count == 1 else f"lines {first} to {last} hold"
            warn(
                f"{found} totals or other summaries ({', '.join(map(repr, labels))}), which are left as they "
                "are; pass --summary-rows if that is wrong"
            )
    elif count >= len(rows):
        raise ValueError(f"--summary-rows {count} leaves no row of data")
    end = rows[-1 - count].number + 1
    if empty := end - (scan.used - count):
        warn(
            f"{empty} empty row(s) inside the table, from line {line_of(scan.first_empty)}, are filled like "
            "any others; delete any that are spacers, and pass --summary-rows for notes below the table"
        )
    return end


def warn_of_subtotals(samples: Sequence[Sample], line_of: Callable[[int], int]) -> None:
    found = together(lambda cells: matches(cells, rf"(?i)^{_SUBTOTAL}\b"), (each.cells for each in samples))
    for sample, flags in zip(samples, found, strict=True):
        if flags.true_count:
            line = line_of(sample.rows[np.asarray(flags).argmax()])
            return warn(
                f"line {line} holds subtotals inside the table, which are taken for data; delete them"
            )


def _summaries(scan: Scan, names: set[str], options: ReadOptions) -> list[str]:
    """The labels of the rows of summaries, from the top."""
    rows = list(scan.last)

    def labels_up_to(count: int, apart: bool) -> list[_Label]:
        found = (_label(scan, row, apart, names, options) for row in rows[::-1][:count])
        return [label for label in itertools.takewhile(bool, found) if label][::-1]

    # Rows below the table's first spacer stand apart, so even a label that is also a category counts.
    spaced = (
        row.after_blank or above.number + 1 == scan.first_empty for above, row in itertools.pairwise(rows)
    )
    below = next((len(rows) - 1 - place for place, is_spaced in enumerate(spaced) if is_spaced), 0)
    if not 0 < below <= scan.used - _LEAST_ROWS or len(labels := labels_up_to(below, True)) < below:
        labels = labels_up_to(len(rows), False)
        if len(labels) > scan.used - _LEAST_ROWS:  # the table is itself a summary
            return []
        doubtful = [each for each in labels if not each.sure]
        if len(doubtful) == 1 and not labels[0].sure and (len(labels) == 1 or labels[0].text.lower() != "n"):
            del labels[0]  # the last person may be called Max
    return [each.text for each in labels]


def _label(scan: Scan, row: Row, apart: bool, names: set[str], options: ReadOptions) -> _Label | None:
    """A summary has numbers, and a label that is not among its column's values."""
    cells = normalised(row.raw)
    if not len(places := np.flatnonzero(pc.or_(matches(cells, _LABEL), matches(cells, _QUARTILE)))):
        return None
    traits = traits_of(cells, options)
    place = int(next((each for each in places if not traits["numeric"][each]), places[0]))
    text, parts = cells[place].as_py(), {}
    if found := re.match(_LABEL, text):
        parts = found.groupdict()
    elif place:
        return None
    rest, total = parts.get("rest"), parts.get("total")
    # Total Recall is a film, but Total income names a column.
    sure = bool(parts.get("colon") or ((total or parts.get("plain")) and (not rest or rest.lower() in names)))
    words = ~(traits["numeric"] | traits["gap"] | np.asarray(matches(cells, _NO_WORD)))
    words[places] = False
    if apart or (total and re.fullmatch(_SUBTOTAL, total, re.IGNORECASE)):
        return _Label(text, True) if total or not (words & ~traits["value"]).any() else None
    if (words if sure else words & ~traits["dated"]).any() and not (sure and place == 0):
        return None
    above = normalised(scan.samples[place].above(row.number)[1])
    is_rating = parts.get("plain") and not rest and not parts.get("colon") and _are_ratings(above)
    return None if is_rating or among(pc.utf8_lower(above), [text.lower()]).true_count else _Label(text, sure)


def _are_ratings(cells: pa.Array) -> bool:
    """Whether Average would be a step of the column's scale."""
    labels = cells.filter(pc.not_equal(cells, "")).unique()
    return 2 * matches(labels, _RATING).true_count >= max(len(labels), 1)
