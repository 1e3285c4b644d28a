"""Looks at the bytes that pyreadstat passes over: for signs of a cut, and for what it would not write back.

Each `about` is pyreadstat's account of the file, so the header is known to be whole.
"""

import mmap
import re
import struct
from pathlib import Path
from typing import Any, Literal

from ...data.notices import warn

_XPT_RECORD, _XPT_MEMBER, _XPT_ROWS = 80, b"HEADER RECORD*******MEMB", b"HEADER RECORD*******OBS"
_SPSS_EXTENSION = 7
_SPSS_EXTRAS = {
    5: "variable sets",
    6: "time-series dates",
    7: "multiple-response sets",
    17: "custom attributes",
    18: "variables' roles or attributes",
    19: "multiple-response sets",
}
# The programs write these unasked.
_SPSS_DEFAULT_ROLE = rb"[^:/]+:\$@Role\('0'\n\)(/|$)"
_STATA_DEFAULT_LANGUAGE = rb"(?s)_lang_(list|c)\0.*default\0"


def examine(path: Path, suffix: str, about: Any) -> list[str]:
    """Refuses a file that is cut short. Returns what it holds that a copy would lack."""
    look = {".dta": _stata, ".sav": _spss, ".sas7bdat": _sas, ".xpt": _transport}[suffix]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return sorted(set(look(data, about) or ()))


def _check_whole(is_whole: bool) -> None:
    if not is_whole:
        raise ValueError("it is damaged, since its end is missing; get a new copy")


def _stata(data: mmap.mmap, about: Any) -> list[str]:
    is_sorted, characteristics = _stata_13(data) if data[:1] == b"<" else _stata_12(data, about)
    losses = [
        "notes" if re.search(rb"note\d+\0", each) else "characteristics"
        for each in characteristics
        if not re.search(_STATA_DEFAULT_LANGUAGE, each)
    ]
    found = {
        "sort order": is_sorted,
        "unused value labels": about.value_labels.keys() - about.variable_to_label.values(),
        # pyreadstat ends one at its first NUL. Type 129 follows 8 or 12 bytes that say whose it is.
        "binary strLs": re.search(rb"(?s)GSO(.{4}){2,3}\x81", _section(data, b"strls")),
    }
    return losses + [loss for loss, is_found in found.items() if is_found]


def _section(data: mmap.mmap, tag: bytes) -> bytes:
    found = re.search(b"(?s)<%b>(.*?)</%b>" % (tag, tag), data)
    return found[1] if found else b""


def _stata_13(data: mmap.mmap) -> tuple[bool, list[bytes]]:
    """Whether a file of Stata 13 or later is sorted, and its characteristics."""
    _check_whole(data.rfind(b"</value_labels></stata_dta>") >= 0)
    first_key = _section(data, b"sortlist")[: 4 if _section(data, b"release") >= b"119" else 2]
    return any(first_key), _section(data, b"characteristics").split(b"<ch>")[1:]


def _stata_12(data: mmap.mmap, about: Any) -> tuple[bool, list[bytes]]:
    """The same for an older file. It has no tags, so its parts are found by their sizes."""
    version, columns, characteristics = data[0], about.number_columns, []
    order: Literal["big", "little"] = "big" if data[1] == 1 else "little"
    name, label = 9 if version < 110 else 33, 32 if version < 108 else 81
    format, timestamp = (7, 0) if version < 105 else (12 if version < 114 else 49, 18)
    data.seek(10 + label + timestamp + columns * (1 + name))
    is_sorted = any(data.read(2))
    data.seek(data.tell() + columns * (2 + format + name + label))
    while version >= 105 and any(header := data.read(3 if version < 110 else 5)):
        characteristics.append(data.read(int.from_bytes(header[1:], order)))
    texts = list(about.readstat_variable_types.values()).count("string")  # each is counted with a NUL
    end = data.tell() + about.number_rows * (sum(about.variable_storage_width.values()) - texts)
    while end < len(data):  # a set of value labels
        size = int.from_bytes(data[end : end + (2 if version < 108 else 4)], order)
        end += name + (3 + 10 * size if version < 108 else 7 + size)
    _check_whole(end == len(data))
    if set(about.variable_to_label.values()) - about.value_labels.keys():  # `label drop` does that too
        warn("the file names value labels that it does not hold, so it may be damaged")
    return is_sorted, characteristics


def _spss(data: mmap.mmap, about: Any) -> list[str]:
    order = "<" if data[64] else ">"
    row_cells, is_compressed, weight = struct.unpack_from(f"{order}3i", data, 68)
    losses = ["weight variable"] if weight else []
    start = data.find(struct.pack(f"{order}4i", _SPSS_EXTENSION, 3, 4, 8))  # the first extension, if any
    if start < 0:
        return losses
    data.seek(start)
    while struct.unpack(f"{order}i", data.read(4)) == (_SPSS_EXTENSION,):
        subtype, size, count = struct.unpack(f"{order}3i", data.read(12))
        record = data.read(size * count)
        if subtype in _SPSS_EXTRAS and re.sub(_SPSS_DEFAULT_ROLE, b"", record).strip():
            losses.append(_SPSS_EXTRAS[subtype])
    if about.number_rows is None and data[:4] == b"$FL2":  # else pyreadstat knows where the rows end
        step = 8 if is_compressed else 8 * max(row_cells, 1)
        _check_whole((len(data) - data.tell() - 4) % step == 0)
    return losses


def _sas(data: mmap.mmap, about: Any) -> None:
    order, start = "<" if data[37] else ">", 200 if data[35:36] == b"3" else 196
    count = "Q" if data[32:33] == b"3" else "I"
    header, page, pages = struct.unpack_from(f"{order}II{count}", data, start)
    _check_whole(len(data) >= header + page * pages)


def _transport(data: mmap.mmap, about: Any) -> None:
    """Spaces pad the last row to a whole record. Only version 8 may state the number of rows."""
    if data.find(_XPT_MEMBER) != data.rfind(_XPT_MEMBER):
        raise ValueError("it holds more than one data set; export each to a file of its own")
    start = data.find(_XPT_ROWS) + _XPT_RECORD
    rows, rest = divmod(len(data) - start, sum(about.variable_storage_width.values()) or 1)
    stated = data[start - 32 : start - 17].strip()
    _check_whole(len(data) % _XPT_RECORD == 0 and rest < _XPT_RECORD)
    _check_whole(not data[len(data) - rest :].strip(b" "))
    _check_whole(not stated.isdigit() or rows >= int(stated))
