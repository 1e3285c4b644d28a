"""How a workbook spells a cell."""

import functools
import re
from xml.sax.saxutils import escape

MOST_ROWS, MOST_COLUMNS, MOST_LETTERS = 1_048_576, 16_384, 32_767
# XML cannot hold these, so a workbook spells them _x0001_. Text that looks so has its _ spelled that way.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}[_\x00-\x1f\ufffe\uffff])")

Value = str | bool | int | float


def cell(row: int, place: int, value: Value, style: str, prefix: str) -> str:
    """Text goes in as an inline string, which Excel never evaluates. `prefix` is the XML namespace's."""
    p = prefix
    if isinstance(value, str):
        text = escape(escaped(value, row, place))
        type, content = "inlineStr", f'<{p}is><{p}t xml:space="preserve">{text}</{p}t></{p}is>'
    else:
        type, content = "b" if isinstance(value, bool) else "n", f"<{p}v>{value * 1!r}</{p}v>"
    return f'<{p}c r="{letters(place)}{row}" s="{style}" t="{type}">{content}</{p}c>'


def escaped(text: str, row: int, place: int) -> str:
    """Refuses text that is too long. Excel counts in UTF-16, where an emoji is two characters."""
    if (length := len(text.encode("utf-16-le")) // 2) > MOST_LETTERS:
        raise ValueError(
            f"cell {letters(place)}{row} would hold {length:,} characters, and Excel's limit is "
            f"{MOST_LETTERS:,}; write another format"
        )
    return _UNSAFE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def unescaped(text: str) -> str:
    return re.sub("_x(00[01][0-9A-F]|005F|FFF[EF])_", lambda found: chr(int(found[1], 16)), text)


@functools.cache
def letters(place: int) -> str:
    """A for 0, and AA for 26."""
    return (letters(place // 26 - 1) if place >= 26 else "") + chr(ord("A") + place % 26)


@functools.cache
def place_of(column: str) -> int:
    return functools.reduce(lambda before, letter: 26 * before + ord(letter) - ord("A") + 1, column, 0) - 1
