"""CSV and TSV files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from ...data.frames.cells import family
from ...data.notices import warn
from ..base import Block, File, are_open, replaced_limits
from ..compression import expanded_size, open_bytes
from ..options import ReadOptions
from ..spool import Spool
from ..strings import TEXT, by_distinct, join, matches, together_by, without
from .blocks import opened_text, read_grids
from .columns import CellError, normalised, parsed
from .dates import DateFormat
from .footer import data_rows, warn_of_subtotals
from .grid import Grid, quoted, unquoted
from .header import check_is_header, check_no_labels, named_columns
from .inference import infer_columns
from .layout import BOM, find_layout
from .limits import LimitFormat
from .numbers import NumberFormat, as_numbers
from .samples import Sample, samples_of
from .scan import Scan
from .words import TextFormat

_EXAMPLES = 1000
_FORMULA = "^[-+=@]"


class DelimitedFile(File):
    """Finds the cells in one pass and converts them in a second. It keeps both, since they are slow.

    Attributes:
        header_rows: The number of rows between the title and the first row of data.
    """

    def __init__(self, path: Path, options: ReadOptions, show: Callable[[float], None]) -> None:
        self.path, self.encoding, self._options = path, options.encoding or "utf-8", options
        self.header_rows = options.header + (options.label_rows or 0)
        self._grids, self._tables = Spool(), Spool()
        header, samples = self._scan(options, show)
        if options.header and options.skip is None:
            check_is_header(header, samples, options, self.layout.first_line)
        if options.header and options.label_rows is None:
            check_no_labels(header, samples, options, self._line_of)
        if options.summary_rows is None:
            warn_of_subtotals(samples, self._line_of)
        self._places = named_columns(header, samples, options)
        named = {name: samples[place] for name, place in self._places.items()}
        kinds = dict(zip(named, options.kinds_of(list(named)), strict=True))
        if self.layout.row_names:
            first = next(iter(kinds))
            kinds[first] = kinds[first] or "passthrough"
        try:
            self._columns = infer_columns(named, kinds, options, self.layout.delimiter)
            self._convert(options, show)
        except CellError as error:
            raise self._placed(error) from None
        self._examples = {name: _Examples(sample) for name, sample in named.items()}

    def batches(self) -> Iterator[pa.Table]:
        return (table for table in self._tables if len(table))

    def blocks(self) -> Iterator[Block]:
        return map(Block, self._tables, (grid for _, grid in self._data_grids()))

    def text(self, block: Block, filled: pa.Table) -> str:
        """The block's own text, with its gaps filled."""
        fills = {self._places[name]: raw for name, raw in self._raw_fills(block, filled)}
        return block.original.spliced(fills).decode()

    def cells(self, block: Block, filled: pa.Table) -> pa.Table:
        columns = dict(zip(self._places, block.original.raws(list(self._places.values())), strict=True))
        fills = {name: pc.coalesce(raw, columns[name]) for name, raw in self._raw_fills(block, filled)}
        return pa.table({name: unquoted(raw) for name, raw in (columns | fills).items()})

    def typed(self, block: Block, filled: pa.Table) -> pa.Table:
        for place, column in enumerate(self._columns):
            if not isinstance(column.format, NumberFormat) or family(filled[place].type) != "text":
                continue
            numbers = as_numbers(filled[place])
            is_lost = pc.and_(block.table[place].is_valid(), numbers.is_null())
            if filled is not block.table and pc.any(is_lost).as_py():
                warn(
                    f"column {column.name!r} has detection limits that are not filled, and a column of "
                    "numbers can only have gaps there. To keep them, write the input's own format"
                )
            filled = filled.set_column(place, column.name, numbers)
        return filled

    def values(self, block: Block, filled: pa.Table) -> pa.Table:
        """Text is trimmed, unless it is in quotes or its space or tab keeps it from being a formula."""
        filled = self.typed(block, filled)
        names = [each.name for each in self._columns if isinstance(each.format, TextFormat)]
        names = [name for name in names if filled[name].type == TEXT]
        fills, columns = dict(self._raw_fills(block, filled, names)), {}
        for name in names:
            raw = without(
                block.original.raw(self._places[name]), block.table[name].combine_chunks().is_null()
            )
            raw = pc.coalesce(fills[name], raw) if name in fills else raw
            trimmed = filled[name].combine_chunks()
            is_kept = pc.or_(matches(raw, '^ ?"'), matches(trimmed, _FORMULA))
            columns[name] = pc.if_else(is_kept, unquoted(raw), trimmed)
        return pa.table([columns.get(name, filled[name]) for name in self._places], schema=filled.schema)

    def markers(self, place: int) -> pa.Array:
        format, cells = self._columns[place].format, pa.array(map(str.strip, self._options.na), TEXT)
        if not (len(cells) and isinstance(format, NumberFormat | DateFormat)):
            return super().markers(place)
        if isinstance(format, DateFormat):
            return format.parse(cells).drop_null()
        spelled = as_numbers(format.parse(cells)).drop_null().to_pylist()  # as with the column's unit
        return pa.array([*map(float, spelled), *self._options.na_numbers()], pa.float64())

    def rounding(self, place: int, value: float) -> float:
        format = self._columns[place].format
        return format.rounding(value) if isinstance(format, NumberFormat) else 0

    def _open(self) -> tuple[BinaryIO, int]:
        """The text's bytes, and how many there are."""
        size = expanded_size(self.path)
        return open_bytes(self.path), size

    def _scan(self, options: ReadOptions, show: Callable[[float], None]) -> tuple[list[str], list[Sample]]:
        """The first pass. Returns the first row, and a sample of each column."""
        data, size = self._open()
        with data, opened_text(data, self.encoding) as file:
            self.layout = layout = find_layout(file, options)
            if options.skip is None and layout.title.strip(f"{BOM} \r\n{layout.delimiter}"):
                warn(f"line {layout.first_line} is taken for the table's first; pass --skip if it is not")
            if layout.width == 1 and options.delimiter is None:
                warn("the file is read as one column; pass --delimiter if it has more")
            if layout.row_names and not layout.like_r:
                warn(
                    f"line {layout.first_line} is one name short, so the first column is taken for row names"
                )
            header = ["", *normalised(layout.first_row).to_pylist()] if layout.row_names else []
            scan, done, above = Scan(layout.width, options), 0, self.header_rows - layout.row_names
            for grid in read_grids(file, layout):
                if not header and len(grid.edges):
                    header = normalised(grid.raw_row(0)).to_pylist()
                grid, above = grid.keep(slice(above, None)), max(above - len(grid.edges), 0)
                scan.add(grid)
                self._grids.append(grid)
                done += len(grid.text)
                show(min(done / max(size, 1), 1) / 2)
        self.rows = data_rows(scan, header, options, self._line_of)
        return header, samples_of([sample.above(self.rows) for sample in scan.samples], options)

    def _data_grids(self) -> Iterator[tuple[int, Grid]]:
        """Each grid with only its rows of data, after the number of rows above it."""
        start = 0
        for grid in self._grids:
            yield start, grid.keep(slice(max(self.rows - start, 0)))
            start += len(grid.edges)

    def _convert(self, options: ReadOptions, show: Callable[[float], None]) -> None:
        """The second pass."""
        for start, grid in self._data_grids():
            values = parsed(self._columns, grid.raws(list(self._places.values())), options)
            # A slice would be stored with all of the array that it is cut from.
            table = pa.table([pa.concat_arrays([each]) for each in values], list(self._places))
            self._tables.append(table)
            self.schema = table.schema
            show((1 + min((start + len(table)) / self.rows, 1)) / 2)

    def _line_of(self, row: int) -> int:
        for grid in self._grids:
            if row < len(grid.edges):
                return grid.line_of(row)
            row -= len(grid.edges)
        raise IndexError(row)

    def _placed(self, error: CellError) -> ValueError:
        """With the cell's row, and another cure if that is the first or the last."""
        for start, grid in self._data_grids():
            cells = normalised(grid.raw(self._places[error.column]))
            if (row := pc.index(cells, error.value).as_py()) >= 0:
                cures = {
                    0: ". If the row holds labels, pass --label-rows",
                    self.rows - 1: ". If the row is a summary or a note, pass --summary-rows",
                }
                where = f"column {error.column!r}, row {start + row + 1} (line {grid.line_of(row)})"
                return ValueError(
                    f"{where}: {error.value!r} {error}{cures.get(start + row, '') * error.is_stray}"
                )
        return error

    def _fills(
        self, block: Block, filled: pa.Table, names: list[str] | None = None
    ) -> Iterator[tuple[str, pa.Array]]:
        """The new cells of each column that has some, with null in its other rows."""
        formats = {each.name: each.format for each in self._columns}
        new = {}
        for name in formats if names is None else names:
            old = block.table[name]
            if old.null_count or old.type == TEXT:
                values = without(filled[name].combine_chunks(), pc.invert(are_open(old, filled[name])))
                if values.null_count < len(values):
                    new[name] = values
        keys = [formats[name] for name in new]
        texts = together_by(lambda format, values: by_distinct(format.render, values), keys, [*new.values()])
        for name, cells in zip(new, texts, strict=True):
            if isinstance(format := formats[name], LimitFormat):
                old = block.table[name]
                rows = pc.and_(replaced_limits(old, filled[name]), cells.is_valid())
                finer = format.render_beyond(new[name].filter(rows), old.combine_chunks().filter(rows))
                cells = pc.replace_with_mask(cells, rows, finer)
            yield name, cells

    def _raw_fills(
        self, block: Block, filled: pa.Table, names: list[str] | None = None
    ) -> Iterator[tuple[str, pa.Array]]:
        """The same, with their quotes and padding."""
        texts = {each.name for each in self._columns if isinstance(each.format, TextFormat)}
        for name, fill in self._fills(block, filled, names):
            yield name, self._examples[name].spelled(fill, self.layout.delimiter, name in texts)


class _Examples:
    """Cells of a column as they were typed."""

    def __init__(self, sample: Sample) -> None:
        self._raw, self._cells, self._observed = sample.raw, sample.cells, sample.observed

    def spelled(self, fills: pa.Array, delimiter: str, are_text: bool) -> pa.Array:
        """A value that the column already has is copied. A new one follows the majority."""
        copies = self._raw.take(pc.index_in(fills, self._cells))
        if copies.null_count == fills.null_count:
            return copies
        new = quoted(fills, delimiter, like=self._raw.filter(pa.array(self._observed))[:_EXAMPLES])
        if are_text and len(formulas := unquoted(self._raw.filter(matches(self._cells, _FORMULA)))):
            # It also keeps the tab or the space with which the column keeps such text from being run.
            typed = formulas[0].as_py()
            if guard := typed.removesuffix(typed.lstrip()):
                guarded = quoted(join(guard, fills), delimiter)
                new = pc.if_else(matches(fills, _FORMULA), guarded, new)
        return pc.coalesce(copies, new)
