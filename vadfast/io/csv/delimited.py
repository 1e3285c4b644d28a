"""CSV and TSV files."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from ...data.notices import warn
from ..base import Block, File
from ..compression import expanded_size, open_bytes
from ..options import ReadOptions
from ..strings import TEXT, by_distinct, share, without
from .blocks import Spool, opened_text, read_grids
from .columns import CellError, are_gaps, infer_columns, normalised
from .dates import looks_dated
from .grid import Grid, quoted, unquoted
from .layout import BOM, find_layout
from .numbers import looks_numeric
from .scan import Scan


class DelimitedFile(File):
    """Finds the cells in one pass and converts them in a second. It keeps both, since they are slow."""

    def __init__(self, path: Path, options: ReadOptions, show: Callable[[float], None]) -> None:
        self.path, self.encoding = path, options.encoding
        self._grids, self._tables = Spool(), Spool()
        header, samples = self._scan(options, show)
        cells = [normalised(raw) for raw in samples]
        if options.header and options.skip is None:
            _check_is_header(header, cells, options, self.layout.first_line)
        self._places = _named_columns(header, cells, options)
        try:
            named = {name: cells[place] for name, place in self._places.items()}
            self._columns = infer_columns(named, options, self.layout.delimiter)
            self._convert(show)
        except CellError as error:
            where = f"column {error.column!r}, {self._row_of(error)}"
            raise ValueError(f"{where}: {error.value!r} {error}") from None
        self._examples = {}
        for column, place in zip(self._columns, self._places.values(), strict=True):
            observed = samples[place].filter(column.parse(cells[place]).is_valid())
            self._examples[column.name] = cells[place], samples[place], observed[:1000]

    def batches(self) -> Iterator[pa.Table]:
        return (table for table in self._tables if len(table))

    def blocks(self) -> Iterator[Block]:
        return map(Block, self._tables, (grid for _, grid in self._data_grids()))

    def text(self, block: Block, filled: pa.Table) -> str:
        """The block's own text, with its gaps filled."""
        fills = {}
        for name, fill in self._fills(block, filled):
            # A value that the column already has is copied as it was typed. A new one follows the majority.
            cells, raw, observed = self._examples[name]
            new = quoted(fill, self.layout.delimiter, like=observed)
            fills[self._places[name]] = pc.coalesce(raw.take(pc.index_in(fill, cells)), new)
        return block.original.spliced(fills).decode()

    def cells(self, block: Block, filled: pa.Table) -> pa.Table:
        columns = {name: unquoted(block.original.raw(place)) for name, place in self._places.items()}
        fills = {name: pc.coalesce(fill, columns[name]) for name, fill in self._fills(block, filled)}
        return pa.table(columns | fills)

    def _open(self) -> tuple[BinaryIO, int]:
        """The text's bytes, and how many there are."""
        size = expanded_size(self.path)
        return open_bytes(self.path), size

    def _scan(self, options: ReadOptions, show: Callable[[float], None]) -> tuple[list[str], list[pa.Array]]:
        """The first pass. Returns the first row, and a sample of each column's raw cells."""
        data, size = self._open()
        done, header = 0, list[str]()
        with data, opened_text(data, options.encoding) as file:
            self.layout = layout = find_layout(file, options)
            if options.skip is None and layout.title.strip(f"{BOM} \r\n{layout.delimiter}"):
                warn(f"line {layout.first_line} is taken for the table's first; pass --skip if it is not")
            if layout.width == 1 and options.delimiter is None:
                warn("the file is read as one column; pass --delimiter if it has more")
            scan = Scan(layout.width, options)
            for grid in read_grids(file, layout):
                if not header and len(grid.edges):
                    header = normalised(grid.raw_row(0)).to_pylist()
                    grid = grid.keep(slice(1 if options.header else 0, None))
                scan.add(grid)
                self._grids.append(grid)
                done += len(grid.text)
                show(min(done / max(size, 1), 1) / 2)
        self.rows = scan.data_rows()
        return header, [sample.raw(self.rows) for sample in scan.samples]

    def _data_grids(self) -> Iterator[tuple[int, Grid]]:
        """Each grid with only its rows of data, after the number of rows above it."""
        start = 0
        for grid in self._grids:
            yield start, grid.keep(slice(max(self.rows - start, 0)))
            start += len(grid.edges)

    def _convert(self, show: Callable[[float], None]) -> None:
        """The second pass."""
        for start, grid in self._data_grids():
            table = pa.table({each.name: each.parse(self._cells(grid, each.name)) for each in self._columns})
            self._tables.append(table)
            self.schema = table.schema
            show((1 + min((start + len(table)) / self.rows, 1)) / 2)

    def _cells(self, grid: Grid, name: str) -> pa.Array:
        return normalised(grid.raw(self._places[name]))

    def _row_of(self, error: CellError) -> str:
        for start, grid in self._data_grids():
            if (row := pc.index(self._cells(grid, error.column), error.value).as_py()) >= 0:
                return f"row {start + row + 1} (line {grid.line_of(row)})"
        raise error

    def _fills(self, block: Block, filled: pa.Table) -> Iterator[tuple[str, pa.Array]]:
        """The new cells of each column that has some, with null in its other rows."""
        for column in self._columns:
            values = without(filled[column.name], block.table[column.name].is_valid()).combine_chunks()
            if values.null_count < len(values):
                yield column.name, by_distinct(column.format.render, values)


def _check_is_header(header: list[str], cells: list[pa.Array], options: ReadOptions, line: int) -> None:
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


def _named_columns(header: list[str], cells: list[pa.Array], options: ReadOptions) -> dict[str, int]:
    """Each column's place by its name. One with no name and no cell is padding."""
    if not options.header:
        return {name: place for place, name in enumerate(options.names(len(header)))}
    used = [place for place, name in enumerate(header) if name or share(pc.not_equal(cells[place], "")) > 0]
    names = [header[place] or f"Unnamed: {place}" for place in used]  # as pandas has it
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; give each a name of its own")
    return dict(zip(names, used, strict=True))
