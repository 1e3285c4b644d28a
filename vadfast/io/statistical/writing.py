"""Writes a Stata or SPSS file, with the labels and formats of the file that was read."""

import mmap
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.frames.cells import TEMPORAL, family, plain
from ...data.notices import warn
from ...data.schema import listed
from ..base import Block, File
from ..formats import library, uncompressed
from ..serial_dates import have_serials
from ..strings import TEXT
from . import dates
from .reading import StatisticalFile
from .variables import LABEL_RULES, Variable, are_longs, cut_short, file_label_within

_NAME_RULES = {
    ".dta": "up to 32 letters, digits and _, not starting with a digit, and no reserved word such as int",
    ".sav": "up to 64 bytes of letters, digits, _ and points, a letter first, and no reserved word such as TO",
}
_STATA_NAME_BYTES, _STATA_14_COLUMNS, _SPSS_TEXT_BYTES = 129, 32_767, 32_767
# A line of an SPSS note has 80 bytes. It ends with a word if it can, or else with a letter.
_SPSS_NOTE_LINE = rb"(?s).{1,80}(?![^ ])|.{1,80}(?![\x80-\xbf])|^$"


def check_statistical(source: File, suffix: str) -> None:
    """Refuses a table that the format cannot hold."""
    _check_names(source.schema.names, uncompressed(suffix))


def _check_names(names: list[str], suffix: str) -> None:
    """By writing them to nowhere, since only the library knows all its rules."""
    pyreadstat, pandas = library("pyreadstat", suffix), library("pandas", suffix)

    def fit(some: list[str]) -> bool:
        try:
            getattr(pyreadstat, f"write_{suffix[1:]}")(
                pandas.DataFrame(columns=some, dtype=float), os.devnull
            )
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError):
            return False
        return True

    if not fit(names):
        wrong = [name for name in names if not fit([name])]
        raise ValueError(
            f"a {suffix} file cannot have a column named {listed(wrong)}. A name there has "
            f"{_NAME_RULES[suffix]}. Rename the column, or write another format"
        )
    counts = Counter(name.casefold() for name in names)
    if suffix == ".sav" and (alike := [name for name in names if counts[name.casefold()] > 1]):
        raise ValueError(
            f"columns {listed(alike)} differ only in case, which a .sav file ignores; rename them"
        )


class StatisticalWriter:
    """Holds the rows until `finish`."""

    def __init__(self, path: Path, suffix: str, source: File) -> None:
        self._path, self._suffix, self._source = path, uncompressed(suffix), source
        self._has_zlib = suffix == ".zsav"
        self._before: list[pa.Table] = []
        self._after: list[pa.Table] = []

    def write(self, block: Block, filled: pa.Table) -> None:
        self._before.append(block.table)
        self._after.append(self._source.values(block, filled))

    def finish(self) -> None:
        source, suffix = self._source, self._suffix
        before, after = (
            pa.concat_tables(self._before),
            pa.concat_tables(self._after, promote_options="default"),
        )
        variables, about = {}, None
        for name in after.column_names:
            values = plain(after[name].combine_chunks())
            variables[name] = new = _new_variable(values, suffix)
            if isinstance(source, StatisticalFile):
                old, about = source.variables[name], source.about
                variables[name] = replace(new, label=old.label)
                if family(values.type) != family(before[name].type):  # the model's labels made it text
                    continue
                if source.suffix == suffix:
                    variables[name] = _filled(old, values, before[name].is_null().combine_chunks(), suffix)
                elif family(values.type) not in TEMPORAL:
                    variables[name] = replace(variables[name], value_labels=old.value_labels)
        for name, variable in variables.items():
            if variable.type == "string":
                _check_text(name, variable.stored, suffix)
        if about and source.suffix != suffix and (cut := cut_short(variables, about.file_label, suffix)):
            warn(f"the labels of {cut} are cut short, since a {suffix} file has {LABEL_RULES[suffix]}")
        variables = {name: variable.within(suffix) for name, variable in variables.items()}
        pyreadstat = library("pyreadstat", suffix)
        try:
            if suffix == ".dta":
                _write_stata(variables, self._path, about)
            else:
                _write_spss(variables, self._path, about, self._has_zlib)
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
            full = "; the disk may be full" if "Unable to write" in str(error) else ""
            raise OSError(f"{error}{full}") from error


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
    most = np.inf if pa.types.is_floating(values.type) else 2**53
    if pa.types.is_decimal(values.type):
        most = 10.0 ** (15 - values.type.scale)
    return not pc.greater_equal(pc.abs(_as_doubles(values)), float(most)).true_count


def _filled(old: Variable, values: pa.Array, gaps: pa.Array, suffix: str) -> Variable:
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
    tags = {row: tag for row, tag in old.tags.items() if not rows[row].as_py()}
    return replace(old, stored=pc.replace_with_mask(old.stored, rows, fills), tags=tags)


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
    format = variable.format or ""
    declared = int(format.lstrip("AHEX") or 0) // (2 if "HEX" in format else 1)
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
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        before = b"</variable_types><varnames>"
        data.seek(data.find(before) + len(before))
        data.write(b"".join(name.encode().ljust(_STATA_NAME_BYTES, b"\0") for name in variables))


def _cells(variable: Variable) -> Any:
    stored = variable.stored.fill_null("") if variable.type == "string" else variable.stored
    return stored.to_numpy(zero_copy_only=False, writable=True)
