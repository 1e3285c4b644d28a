"""CSV and TSV files."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..cells import family
from ..notices import warn
from .columns import CellError, are_gaps, learn_columns, tidied
from .dates import looks_dated
from .grid import Grid, concatenated, dressed
from .layout import BOM, find_layout
from .numbers import looks_numeric
from .options import Options
from .strings import TEXT, by_distinct, join, matches, share, without

_ENCODING_CURE = "Pass its --encoding, such as cp1252 (Excel's CSV) or utf-16 (Excel's Unicode text)"
_TOTAL = r"(?i)^(?:(?:grand )?totals?|sum):?$"


class DelimitedFile:
    """`table` has the file's values, null in the gaps."""

    def __init__(self, path: Path, options: Options) -> None:
        self._suffix, self._encoding = path.suffix.lower(), options.encoding
        text = _decoded(path, options.encoding)
        layout = find_layout(text, options)
        self._title, title_lines = layout.title, len(layout.title.removeprefix(BOM).encode().splitlines())
        if options.skip is None and layout.title.strip(f"{BOM} \r\n{layout.delimiter}"):
            warn(f"line {title_lines + 1} is taken for the table's first; pass --skip if it is not")
        if layout.width == 1 and options.delimiter is None:
            warn("the file is read as one column; pass --delimiter if it has more")
        self._grid = grid = Grid(
            text[len(layout.title) :].encode(), layout.delimiter, layout.width, title_lines + 1
        )

        cells = [by_distinct(tidied, column) for column in grid.columns]
        header = [column[0].as_py() if options.header else "" for column in cells]
        rows = self._data_rows(cells, first=int(options.header))
        grid.keep(rows)
        cells = [column.take(rows) for column in cells]
        if options.header and options.skip is None:
            _check_is_header(header, cells, options, title_lines + 1)
        self._places = _named_columns(header, cells, options)
        self._cells = {name: cells[place] for name, place in self._places.items()}
        try:
            self._columns = learn_columns(self._cells, options, layout.delimiter)
            self.table = pa.table({each.name: each.parse(self._cells[each.name]) for each in self._columns})
        except CellError as error:
            row = pc.index(self._cells[error.column], error.value).as_py()
            place = f"row {row + 1} (line {grid.line(grid.edges[row, 0])})"
            raise ValueError(f"column {error.column!r}, {place}: {error.value!r} {error}") from None

    def text(self, filled: pa.Table, suffix: str) -> bytes:
        """The file with its gaps filled: its own bytes, unless the suffix asks for another separator."""
        grid, fills = self._grid, dict(self._fills(filled))
        if suffix != self._suffix:
            columns = {name: grid.columns[place] for name, place in self._places.items()}
            columns |= {name: pc.coalesce(fill, columns[name]) for name, fill in fills.items()}
            return plain_text(pa.table(columns), suffix)
        body = grid.spliced((self._places[name], self._typed(name, fill)) for name, fill in fills.items())
        return (self._title + body.decode()).encode(self._encoding)

    def values(self, filled: pa.Table) -> pa.Table:
        return filled

    def _fills(self, filled: pa.Table) -> Iterator[tuple[str, pa.Array]]:
        """The new cells of each column that has some, and null for the others."""
        for column in self._columns:
            values = without(filled[column.name], self.table[column.name].is_valid()).combine_chunks()
            if values.null_count < len(values):
                yield column.name, column.spell(values)

    def _typed(self, name: str, fill: pa.Array) -> pa.Array:
        """A value that the column already has is copied as it was typed. A new one follows the majority."""
        typed, observed = self._grid.typed(self._places[name]), self.table[name].is_valid().combine_chunks()
        copies = typed.take(pc.index_in(fill, self._cells[name]))
        return pc.coalesce(copies, dressed(fill, self._grid.delimiter, like=typed.filter(observed)[:1000]))

    def _data_rows(self, cells: list[pa.Array], first: int) -> np.ndarray:
        """All but the header, and the empty rows and totals that spreadsheets leave at the bottom."""
        rows = np.flatnonzero(np.any([np.asarray(pc.not_equal(column, "")) for column in cells], axis=0))
        rows = rows[rows >= first]
        if len(rows) > 2 and np.array_equal(
            np.flatnonzero(matches(cells[0].take(rows), _TOTAL)), [len(rows) - 1]
        ):
            warn(
                f"line {self._grid.line(self._grid.edges[rows[-1], 0])} holds totals, so it is left as it is"
            )
            rows = rows[:-1]
        if len(rows) == 0:
            raise ValueError("it has a header but no rows")
        inside = np.arange(first, rows[-1] + 1)
        if len(inside) > len(rows):
            line = self._grid.line(self._grid.edges[np.setdiff1d(inside, rows)[0], 0])
            warn(
                f"{len(inside) - len(rows)} empty row(s) inside the table, from line {line}, are filled like "
                "any others; delete any that are spacers, and any notes below the table"
            )
        return inside


def plain_text(table: pa.Table, suffix: str) -> bytes:
    """A table as UTF-8, with commas or tabs."""
    delimiter, columns = "\t" if suffix == ".tsv" else ",", []
    for name, values in zip(table.column_names, table.columns, strict=True):
        if family(values.type) == "other":
            raise ValueError(f"column {name!r} holds {values.type}, which only a .parquet file can")
        cells = pa.concat_arrays([pa.array([name], TEXT), values.cast(TEXT).combine_chunks()])
        columns.append(dressed(cells.fill_null(""), delimiter))
    return concatenated(join(join(*columns, separator=delimiter), "\n"))


def _decoded(path: Path, encoding: str) -> str:
    try:
        text = path.read_bytes().decode(encoding)
    except UnicodeDecodeError as error:
        byte = f"{error.object[error.start]:#04x} at position {error.start}"
        raise ValueError(f"it is not {encoding} text (byte {byte}). {_ENCODING_CURE}") from error
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is not a known text encoding") from error
    if "\0" in text[:4]:
        raise ValueError(f"it is not {encoding} text (it starts with zero bytes). {_ENCODING_CURE}")
    return text


def _check_is_header(header: list[str], cells: list[pa.Array], options: Options, line: int) -> None:
    """A header has a word above some column of numbers or dates. A row of data has none."""

    def are_values(cells: pa.Array) -> pa.Array:
        cells = without(cells, are_gaps(cells, options, in_text=False))
        return pc.or_(looks_numeric(cells), looks_dated(cells))

    named = header[1:] if header[0] == "" else header  # after pandas' index
    if named == [str(place) for place in range(len(named))]:  # as pandas names an array's columns
        return
    names = are_values(pa.array(header, TEXT))
    if share(names) > 0 and not any(
        is_value is False and share(are_values(column[:100])) > 0.5
        for is_value, column in zip(names.to_pylist(), cells, strict=True)
    ):
        raise ValueError(
            f"line {line} looks like data, not column names. Pass --no-header if it is data, or --skip "
            f"{line - 1} if it is the header"
        )


def _named_columns(header: list[str], cells: list[pa.Array], options: Options) -> dict[str, int]:
    """Each column's place by its name. One with no name and no cell is padding."""
    if not options.header:
        return {name: place for place, name in enumerate(options.names(len(header)))}
    used = [place for place, name in enumerate(header) if name or share(pc.not_equal(cells[place], "")) > 0]
    names = [header[place] or f"Unnamed: {place}" for place in used]  # as pandas has it
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; give each a name of its own")
    return dict(zip(names, used, strict=True))
