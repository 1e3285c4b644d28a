"""Where the table is in a text: its separator, its width, and the title lines above it.

DuckDB's sniffer takes a ragged file for one column and, with decimal commas, the header for a title. Here a
line is a title only if it is too empty to be the header, and ragged rows are left for the reader to report.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ..options import ReadOptions

BOM = "\ufeff"
# Commas come last, because they also turn up in names and numbers.
_DELIMITERS = "\t;|,"
_HEAD_LINES = 200


@dataclass(frozen=True)
class Layout:
    delimiter: str
    width: int
    title: str  # all the text above the table, with the byte-order mark
    fitting_rows: int

    @property
    def first_line(self) -> int:
        return 1 + len(self.title.removeprefix(BOM).encode().splitlines())


def find_layout(file: Iterable[str], options: ReadOptions) -> Layout:
    """The layout that explains the most lines at the top of the file."""
    skip = options.skip or 0
    first, *rest = list(itertools.islice(file, skip + _HEAD_LINES)) or [""]
    lines = [first.removeprefix(BOM), *rest]
    above, head = BOM * first.startswith(BOM) + "".join(lines[:skip]), lines[skip:]
    titled = options.skip is None and options.header
    layouts = [_layout(above, head, each, titled) for each in options.delimiter or _DELIMITERS]
    return max(layouts, key=lambda layout: layout.fitting_rows)


def _layout(above: str, head: list[str], delimiter: str, titled: bool) -> Layout:
    reader, rows, start = csv.reader(head, delimiter=delimiter, skipinitialspace=delimiter != " "), {}, 0
    try:
        for row in reader:
            if any(map(str.strip, row)):
                rows[start] = row
            start = reader.line_num
    except csv.Error as error:
        raise ValueError(f"a quote near the top is never closed, or this is not a table ({error})") from error
    if not rows:
        raise ValueError("it holds no table")

    widths = Counter(map(len, reversed(rows.values())))
    width = widths.most_common(1)[0][0]
    used = {
        index for row in rows.values() if len(row) == width for index, cell in enumerate(row) if cell.strip()
    }

    def is_title(row: list[str]) -> bool:
        if row[0].startswith("sep=") or (row[0].startswith("#") and len(row) != width):
            return True
        names = 1 + sum(bool(cell.strip()) for cell in row[1:])  # an index column often has no name
        return 2 * names <= len(used)

    first = next((line for line, row in rows.items() if not (titled and is_title(row))), min(rows))
    width = len(rows[first])
    if first > min(rows) and re.fullmatch(r"-?\d+,\d+\s*", head[first]) and delimiter == ",":
        first, width = min(rows), 1  # no title, but the name of a single column with decimal commas
    fitting = sum(len(row) == width for line, row in rows.items() if line >= first) if width > 1 else 0
    return Layout(delimiter, width, above + "".join(head[:first]), fitting)
