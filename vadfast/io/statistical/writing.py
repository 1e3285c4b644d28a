"""Writes a Stata or SPSS file, with the labels and formats of the file that was read."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.frames.cells import TEMPORAL, family, plain
from ...data.memory import check_fits
from ...data.notices import warn
from ...data.schema import listed
from ..base import Block, File, are_open
from ..formats import library, uncompressed
from ..serial_dates import have_serials
from ..strings import TEXT
from . import dates
from .reading import CELL_BYTES, StatisticalFile, read_stored
from .records import examine
from .variables import LABEL_RULES, Variable, are_longs, cut_short, file_label_within

_NAME_RULES = {
    ".dta": "up to 32 letters, digits and _, not starting with a digit, and no reserved word such as int",
    ".sav": "up to 64 bytes of letters, digits, _ and points, a letter first, and no reserved word like TO",
}
_STATA_HEADER_BYTES, _STATA_NAME_BYTES, _STATA_14_COLUMNS, _SPSS_TEXT_BYTES = 1024, 129, 32_767, 32_767
_STATA_DOUBLE = 2.0**1023  # from here on they stand for missing values
_MORE_THAN_A_DISK_BLOCK = 1 << 20
# A line of an SPSS note has 80 bytes. It ends with a word if it can, or else with a letter.
_SPSS_NOTE_LINE = rb"(?s).{1,80}(?![^ ])|.{1,80}(?![\x80-\xbf])|^$"


class StatisticalWriter:
    """Holds the rows until `finish`."""

    def __init__(self, path: Path, suffix: str, source: File) -> None:
        self._path, self._suffix, self._source = path, suffix, source
        self._tables: list[pa.Table] = []

    def write(self, block: Block, filled: pa.Table) -> None:
        self._tables.append(self._source.values(block, filled))

    def finish(self) -> None:
        """pyreadstat misses a write that fails outright, so the file is read back."""
        variables = _variables(self._source, self._tables, uncompressed(self._suffix))
        fault = _refusal(_write, variables, self._path, self._suffix, self._source)
        if fault or not _reads_back(variables, self._path, uncompressed(self._suffix)):
            # If the system refused a write, it refuses this one too, and says why.
            with self._path.open("ab") as file:
                file.write(bytes(_MORE_THAN_A_DISK_BLOCK))
            raise OSError(fault or "it did not read back as it was written")


def check_statistical(source: File, suffix: str) -> None:
    """Refuses a table that the format cannot hold, and warns of labels that it has no room for."""
    suffix = uncompressed(suffix)
    _check_names(source.schema.names, suffix)
    check_fits(source.rows * len(source.schema) * CELL_BYTES, f"a {suffix} file", "Write Parquet or CSV")
    variables = _variables(source, [source.values(block, block.table) for block in source.blocks()], suffix)
    for name, variable in variables.items():
        if variable.type == "string":
            _check_text(name, variable.stored, suffix)
    _check_first_row(variables, suffix, source)
    if not isinstance(source, StatisticalFile) or source.suffix == suffix:
        return  # in the file's own format, what is cut is among its losses
    if cut := cut_short(variables, source.about.file_label, suffix):
        warn(f"the labels of {cut} are cut short, since a {suffix} file has {LABEL_RULES[suffix]}")


def _refusal(write: Callable[..., None], *arguments: Any) -> str:
    """What pyreadstat has against a write, if anything."""
    pyreadstat = library("pyreadstat", ".dta or .sav")
    try:
        write(*arguments)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        return str(error)
    return ""


def _check_names(names: list[str], suffix: str) -> None:
    """By writing them to nowhere, since only the library knows all its rules."""
    write, pandas = getattr(library("pyreadstat", suffix), f"write_{suffix[1:]}"), library("pandas", suffix)

    def refusal(some: list[str]) -> str:
        return _refusal(write, pandas.DataFrame(columns=some, dtype=float), os.devnull)

    if refusal(names) and (wrong := [name for name in names if refusal([name])]):
        raise ValueError(
            f"a {suffix} file cannot have a column named {listed(wrong)}. A name there has "
            f"{_NAME_RULES[suffix]}. Rename the column, or write another format"
        )
    counts = Counter(name.casefold() for name in names)
    if suffix == ".sav" and (alike := [name for name in names if counts[name.casefold()] > 1]):
        raise ValueError(
            f"columns {listed(alike)} differ only in case, which a .sav file ignores; rename them"
        )


def _check_first_row(variables: dict[str, Variable], suffix: str, source: File) -> None:
    """The library reads some formats, labels and missing codes that it does not write."""
    row = {name: replace(each, stored=each.stored[:1], tags={}) for name, each in variables.items()}

    def refusal(some: Iterable[str]) -> str:
        return _refusal(_write, {name: row[name] for name in some}, Path(os.devnull), suffix, source)

    if fault := refusal(row):
        wrong = listed([name for name in row if refusal([name])]) or "this table"
        raise ValueError(f"cannot write {wrong} to a {suffix} file ({fault}); write another format")


def _check_text(name: str, cells: pa.Array, suffix: str) -> None:
    """The library would end a text at a NUL, and would write a longer one than SPSS opens."""
    faults = {"a NUL character": pc.match_substring(cells, "\0")}
    if suffix == ".sav":
        faults[f"over {_SPSS_TEXT_BYTES:,} bytes"] = pc.greater(pc.binary_length(cells), _SPSS_TEXT_BYTES)
    for fault, flags in faults.items():
        if (row := pc.index(flags, True).as_py()) >= 0:
            raise ValueError(
                f"column {name!r}, row {row + 1} holds {fault}, which a {suffix} file cannot; write another "
                "format"
            )


def _variables(source: File, tables: list[pa.Table], suffix: str) -> dict[str, Variable]:
    """The tables' columns, with what the source's own variables say of them."""
    table = pa.concat_tables(tables or [source.schema.empty_table()], promote_options="default")
    columns = {name: plain(table[name].combine_chunks()) for name in table.column_names}
    variables = {name: _new_variable(values, suffix) for name, values in columns.items()}
    if not isinstance(source, StatisticalFile):
        return variables
    before = pa.concat_tables([source.schema.empty_table(), *source.batches()])
    for name, values in columns.items():
        old = source.variables[name]
        variables[name] = replace(variables[name], label=old.label)
        if family(values.type) != family(before[name].type):  # the model's labels made it text
            continue
        if source.suffix == suffix:
            variables[name] = _filled(name, old, values, are_open(before[name], table[name]), suffix)
        elif family(values.type) not in TEMPORAL:
            variables[name] = replace(variables[name], value_labels=old.value_labels)
    return variables


def _new_variable(values: pa.Array, suffix: str) -> Variable:
    """A column is written as text if a number of the format would change one of its values."""
    kind = family(values.type)
    if kind in TEMPORAL and have_serials(values).all():
        formats = dates.suited_to(values.type, suffix)
        return Variable(pa.array(formats.serial.encode(values), from_pandas=True), "double", formats.usual)
    if kind in ("number", "boolean", "empty") and _fit_doubles(values):
        whole = kind == "boolean" or pa.types.is_integer(values.type)
        format = "F8.0" if whole and suffix == ".sav" else None
        return Variable(_as_doubles(values), "int32" if whole else "double", format)
    return Variable(values.cast(TEXT), "string")


def _as_doubles(values: pa.Array) -> pa.Array:
    # A decimal goes by its digits, since Arrow's direct cast may miss the nearest double.
    return (values.cast(TEXT) if pa.types.is_decimal(values.type) else values).cast(pa.float64(), safe=False)


def _fit_doubles(values: pa.Array) -> bool:
    if pa.types.is_boolean(values.type):
        return True
    most = _STATA_DOUBLE if pa.types.is_floating(values.type) else 2**53
    if pa.types.is_decimal(values.type):
        most = 10.0 ** (15 - values.type.scale)
    return not pc.greater_equal(pc.abs(_as_doubles(values)), float(most)).true_count


def _filled(name: str, old: Variable, values: pa.Array, gaps: pa.Array, suffix: str) -> Variable:
    """The variable with new cells in its gaps. All others, and the gaps that are left, stay as stored."""
    rows = pc.and_(gaps, values.is_valid())
    if formats := family(values.type) in TEMPORAL and dates.named_by(old.format or "", suffix):
        values = pa.array(formats.serial.encode(values))
    fills = values.filter(rows).cast(old.stored.type, safe=False)
    observed = old.stored.filter(pc.invert(gaps))
    if old.type != "string" and len(observed) and (missing := old.are_missing(fills)).any():
        # Such a fill would be a gap again, so it becomes the nearest value that was observed.
        known, numbers = np.unique(observed), np.array(fills)
        numbers[missing] = known[np.searchsorted((known[:-1] + known[1:]) / 2, numbers[missing])]
        fills = pa.array(numbers)
    if (missing := old.are_missing(fills)).any():  # only a model of another file gives these
        raise ValueError(
            f"column {name!r} would be filled with {fills[missing.argmax()].as_py()!r}, which the file "
            "declares missing. Fit the model on a file that declares it too, or write another format"
        )
    tags = {row: tag for row, tag in old.tags.items() if not rows[row].as_py()}
    format = _widened(old.format, fills) if old.type == "string" else old.format
    return replace(old, stored=pc.replace_with_mask(old.stored, rows, fills), format=format, tags=tags)


def _widened(format: str | None, fills: pa.Array) -> str | None:
    """A text's format, such as A4 or %9s, with room for its new cells."""
    if not (found := re.fullmatch(r"(A|AHEX|%-?)(\d+)(s?)", format or "")):
        return format
    longest = pc.max(pc.binary_length(fills)).as_py() or 0
    width = max(int(found[2]), longest * (2 if found[1] == "AHEX" else 1))
    return f"{found[1]}{width}{found[3]}"


def _write(variables: dict[str, Variable], path: Path, suffix: str, source: File) -> None:
    variables = {name: variable.within(uncompressed(suffix)) for name, variable in variables.items()}
    about = source.about if isinstance(source, StatisticalFile) else None
    if suffix == ".dta":
        _write_stata(variables, path, about)
    else:
        _write_spss(variables, path, about, has_zlib=suffix == ".zsav")


def _reads_back(variables: dict[str, Variable], path: Path, suffix: str) -> bool:
    try:
        written, about = read_stored(path, suffix)
        examine(path, suffix, about)
    except ValueError:
        return False
    return all(written.get(name) == _as_read(variable, suffix) for name, variable in variables.items())


def _as_read(variable: Variable, suffix: str) -> Variable:
    cells = pa.array(_cells(variable), variable.stored.type, from_pandas=True)
    if variable.type == "string" and suffix == ".sav":
        cells = pc.utf8_rtrim(cells, " ")
    return replace(variable.within(suffix), stored=cells)


def _write_spss(variables: dict[str, Variable], path: Path, about: Any, has_zlib: bool) -> None:
    columns = {name: _cells(variable) for name, variable in variables.items()}
    for name, variable in variables.items():
        if variable.type == "string":
            # The longest cell sets the width. SPSS pads all text with spaces, so this changes no value.
            columns[name][:1] = [cell.encode().ljust(_width(variable)).decode() for cell in columns[name][:1]]
    notes = about.notes if about else []
    measures = about.variable_measure if about else {}
    library("pyreadstat", ".sav").write_sav(
        library("pandas", ".sav").DataFrame(columns),
        path,
        file_label=about and file_label_within(about.file_label, ".sav"),
        note=[line.decode() for note in notes for line in re.findall(_SPSS_NOTE_LINE, note.encode())],
        column_labels=[variable.label for variable in variables.values()],
        variable_value_labels={name: variable.value_labels for name, variable in variables.items()},
        variable_format={name: variable.format for name, variable in variables.items()},
        missing_ranges={name: variable.missing for name, variable in variables.items()},
        variable_display_width=about and about.variable_display_width,
        variable_measure={name: each for name, each in measures.items() if each != "undetermined"},
        compress=has_zlib,
        row_compress=not has_zlib,
    )


def _width(variable: Variable) -> int:
    """In bytes: that of an SPSS text as it was, or more if one of its codes has grown in UTF-8."""
    format = re.fullmatch(r"A(HEX)?(\d+)", variable.format or "")
    declared = int(format[2]) // (2 if format[1] else 1) if format else 0
    codes = [*variable.value_labels, *(each["lo"] for each in variable.missing)]
    return max([declared, *(len(code.encode()) for code in codes)])


def _write_stata(variables: dict[str, Variable], path: Path, about: Any) -> None:
    """pyreadstat names a set of value labels by its variable's name and a count.

    For a long name that is too long, and q with 10 clashes with q1 with 0, which swaps their labels. So the
    variables are written under short, distinct names, and renamed in the file.
    """
    pandas = library("pandas", ".dta")
    columns, labels, tags, formats = {}, {}, {}, {}
    for place, (name, variable) in enumerate(variables.items()):
        key, cells = f"{name[:16]}_{place}_", _cells(variable)
        if variable.type.startswith("int") and are_longs(cells):
            cells = pandas.array(cells, "Int32")
        if variable.tags:
            cells = cells.astype(object)
            cells[list(variable.tags)] = list(variable.tags.values())
        columns[key], labels[key], formats[key] = cells, variable.value_labels, variable.format
        tags[key] = sorted(
            {code for code in (*variable.tags.values(), *labels[key]) if isinstance(code, str)}
        )
    library("pyreadstat", ".dta").write_dta(
        pandas.DataFrame(columns),
        path,
        file_label=about and file_label_within(about.file_label, ".dta"),
        column_labels=[variable.label for variable in variables.values()],
        variable_value_labels=labels,
        variable_format=formats,
        missing_user_values=tags,
        version=14 if len(columns) <= _STATA_14_COLUMNS else 15,
    )
    with path.open("r+b") as file:
        before = b"</variable_types><varnames>"
        start = file.read(_STATA_HEADER_BYTES + 2 * len(variables)).find(before)
        if start >= 0:  # else the file is cut short, or went nowhere
            file.seek(start + len(before))
            file.write(b"".join(name.encode().ljust(_STATA_NAME_BYTES, b"\0") for name in variables))


def _cells(variable: Variable) -> Any:
    stored = variable.stored.fill_null("") if variable.type == "string" else variable.stored
    return stored.to_numpy(zero_copy_only=False, writable=True)
