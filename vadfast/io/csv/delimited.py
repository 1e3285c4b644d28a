"""CSV and TSV files."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ...data.notices import warn
from ..base import File, Part
from ..options import Options
from ..strings import TEXT, share, without
from .blocks import Spool, grids, not_text, opened_text
from .columns import CellError, are_gaps, learn_columns, tidied
from .dates import looks_dated
from .grid import Grid, dressed, unquoted
from .layout import BOM, find_layout, read_head
from .numbers import looks_numeric
from .survey import Survey


class DelimitedFile(File):
    """Finds the cells in one pass and converts them in a second. It keeps both, since they are slow."""

    def __init__(self, path: Path, options: Options, show: Callable[[float], None]) -> None:
        self.path, self.encoding = path, options.encoding
        self._blocks, self._tables = Spool(), Spool()
        survey = self._survey(options, lambda done: show(done / 2))
        self._rows = survey.data_rows()
        self.rows = len(self._rows)

        typed = [sample.typed(self._rows) for sample in survey.samples]
        cells = [tidied(unquoted(column)) for column in typed]
        if options.header and options.skip is None:
            _check_is_header(survey.header, cells, options, self._layout.first_line)
        self._places = _named_columns(survey.header, cells, options)
        self._examples = {name: (cells[place], typed[place]) for name, place in self._places.items()}
        try:
            samples = {name: cells[place] for name, place in self._places.items()}
            self._columns = learn_columns(samples, options, self._layout.delimiter)
            self._convert(lambda done: show((1 + done) / 2))
            self._usual = {
                each.name: typed[self._places[each.name]].filter(each.parse(samples[each.name]).is_valid())[
                    :1000
                ]
                for each in self._columns
            }
        except CellError as error:
            raise ValueError(
                f"column {error.column!r}, {self._place_of(error)}: {error.value!r} {error}"
            ) from None

    @property
    def title(self) -> str:
        return self._layout.title

    def batches(self) -> Iterator[pa.Table]:
        return (table for table in self._tables if len(table))

    def parts(self) -> Iterator[Part]:
        return map(Part, self._tables, self._grids())

    def text(self, part: Part, filled: pa.Table) -> str:
        """The part's own text, with its gaps filled."""
        fills = ((self._places[name], self._typed(name, fill)) for name, fill in self._fills(part, filled))
        return part.original.spliced(fills).decode()

    def cells(self, part: Part, filled: pa.Table) -> pa.Table:
        columns = {name: unquoted(part.original.typed(place)) for name, place in self._places.items()}
        return pa.table(
            columns | {name: pc.coalesce(fill, columns[name]) for name, fill in self._fills(part, filled)}
        )

    def _survey(self, options: Options, show: Callable[[float], None]) -> Survey:
        size, done = max(self.path.stat().st_size, 1), 0
        with opened_text(self.path, options.encoding) as file:
            head = read_head(file, options)
            if "\0" in head[:4]:
                raise not_text(options.encoding, "it starts with zero bytes")
            self._layout = layout = find_layout(head, options)
            if options.skip is None and layout.title.strip(f"{BOM} \r\n{layout.delimiter}"):
                warn(f"line {layout.first_line} is taken for the table's first; pass --skip if it is not")
            if layout.width == 1 and options.delimiter is None:
                warn("the file is read as one column; pass --delimiter if it has more")
            survey = Survey(layout.width, options)
            for grid in grids(file, head[len(layout.title) :], layout):
                survey.see(grid)
                self._blocks.append(grid)
                done += len(grid.text)
                show(min(done / size, 1))
        return survey

    def _grids(self) -> Iterator[Grid]:
        """The blocks, with only their rows of data."""
        seen = 0
        for grid in self._blocks:
            yield grid.keep(slice(max(self._rows.start - seen, 0), max(self._rows.stop - seen, 0)))
            seen += len(grid.edges)

    def _tidied(self, grid: Grid, name: str) -> pa.Array:
        return tidied(unquoted(grid.typed(self._places[name])))

    def _convert(self, show: Callable[[float], None]) -> None:
        done = 0
        for grid in self._grids():
            table = pa.table({each.name: each.parse(self._tidied(grid, each.name)) for each in self._columns})
            self._tables.append(table)
            self.schema, done = table.schema, done + len(table)
            show(done / self.rows)

    def _place_of(self, error: CellError) -> str:
        grids, seen = self._grids(), 1
        while (row := pc.index(self._tidied(grid := next(grids), error.column), error.value).as_py()) < 0:
            seen += len(grid.edges)
        return f"row {seen + row} (line {grid.line_of(row)})"

    def _fills(self, part: Part, filled: pa.Table) -> Iterator[tuple[str, pa.Array]]:
        """The new cells of each column that has some, and null for the others."""
        for column in self._columns:
            values = without(filled[column.name], part.table[column.name].is_valid()).combine_chunks()
            if values.null_count < len(values):
                yield column.name, column.spell(values)

    def _typed(self, name: str, fill: pa.Array) -> pa.Array:
        """A value that the column already has is copied as it was typed. A new one follows the majority."""
        cells, typed = self._examples[name]
        return pc.coalesce(
            typed.take(pc.index_in(fill, cells)), dressed(fill, self._layout.delimiter, self._usual[name])
        )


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
