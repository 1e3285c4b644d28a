"""Where the rows and cells of a sheet lie in its XML. A < always opens a tag, so patterns find them."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .cells import letters, place_of

_CLOSED = r"(?:/>|>(.*?)</(?:\w+:)?{0}>)"
_ELEMENT = r"<(?:\w+:)?{0}\b([^>]*?)" + _CLOSED  # its attributes, and its content
_ROW, _CELL, _FORMULA, _VALUE = (
    re.compile(_ELEMENT.format(name), re.DOTALL) for name in ("row", "c", "f", "v")
)


class Cell(NamedTuple):
    xml: str
    attributes: str

    @property
    def style(self) -> str:
        return _attribute(self.attributes, "s") or "0"

    @property
    def is_text(self) -> bool:
        return _attribute(self.attributes, "t") in ("s", "str", "inlineStr")

    @property
    def saved_value(self) -> str:
        return (found[2] or "") if (found := _VALUE.search(self.xml)) else ""


class SheetMarkup:
    """Rows are numbered from 1 and columns from 0. A row or cell with no number follows the one before it."""

    def __init__(self, data: bytes) -> None:
        self.text = text = data.decode()
        opening = re.search(r"<(\w+:|)sheetData\b[^>]*>", text)
        if not opening:
            raise ValueError("it holds no table")
        self.prefix = opening[1]
        self._start, self._end = opening.end(), text.rfind(f"</{self.prefix}sheetData>")
        self._rows: dict[int, re.Match[str]] = {}
        number = 0
        for row in _ROW.finditer(text, self._start, self._end):
            number = int(_attribute(row[1], "r") or number + 1)
            if self._rows.setdefault(number, row) is not row:
                raise ValueError(f"it has row {number} twice")

    def merged_among(self, rows: range) -> str | None:
        for found in re.finditer(r"mergeCell\s+ref=.([A-Z]+(\d+):[A-Z]+(\d+))", self.text[self._end :]):
            if int(found[2]) < rows.stop and int(found[3]) >= rows.start:
                return found[1]
        return None

    def formula_cells(self) -> Iterator[tuple[int, int, Cell]]:
        """With their rows and columns. An array formula is stored only in the first of its cells.

        A picture or a linked value counts too. Its cell holds an error, and `vm` points to the real thing.
        """
        arrays: list[tuple[int, range]] = []  # the last row, and the columns
        for number, row in self._rows.items():
            arrays = [each for each in arrays if each[0] >= number]
            if not arrays and not _FORMULA.search(row[0]) and " vm=" not in row[0]:
                continue
            for place, cell in self.cells(number).items():
                found = _FORMULA.search(cell.xml)
                is_array = found and _attribute(found[1], "t") in ("array", "dataTable")
                if found and is_array and (end := re.search(r":([A-Z]+)(\d+)", found[1])):
                    arrays.append((int(end[2]), range(place, place_of(end[1]) + 1)))
                if found or _attribute(cell.attributes, "vm") or any(place in places for _, places in arrays):
                    yield number, place, cell

    def is_summary(self, row: int) -> bool:
        """Whether a formula in it covers a range of its own column, or is the total of an Excel table."""
        return any(
            re.search(rf"\b{letters(place)}\$?\d+:\$?{letters(place)}\$?\d|^SUBTOTAL\(\d+,\w*\[", own)
            for place, cell in self.cells(row).items()
            if (found := _FORMULA.search(cell.xml)) and "!" not in (own := found[2] or "")
        )

    def cells(self, row: int) -> dict[int, Cell]:
        cells, place = {}, -1
        for found in _CELL.finditer(self._rows[row][2] or "") if row in self._rows else ():
            where = _attribute(found[1], "r")
            place = place_of(where.rstrip("0123456789").upper()) if where else place + 1
            cells[place] = Cell(found[0], found[1])
        return cells

    def spliced(self, new: Mapping[int, Mapping[int, str]]) -> Iterator[str]:
        """The XML in pieces, with the `new` cells' XML, by row and column, in place of the old."""
        p = self.prefix
        yield self.text[: self._start]
        for number in sorted(self._rows.keys() | new.keys()):
            old = self._rows.get(number)
            if old and number not in new:
                yield old[0]
                continue
            cells = {place: each.xml for place, each in self.cells(number).items()} | dict(new[number])
            # `spans` states which columns the row uses, and is optional.
            attributes = re.sub(r"""\sspans=["'][^"']*.""", "", old[1]) if old else f' r="{number}"'
            yield f"<{p}row{attributes}>{''.join(cells[place] for place in sorted(cells))}</{p}row>"
        yield self.text[self._end :]


def _attribute(attributes: str, name: str) -> str | None:
    found = re.search(rf"""\s{name}\s*=\s*["']([^"']*)""", attributes)
    return found[1] if found else None
