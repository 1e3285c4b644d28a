"""Writes a Stata or SPSS file, with the labels and formats of the file that was read."""

import mmap
import os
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
from ..formats import library
from ..serial_dates import have_serials
from ..strings import TEXT
from . import dates
from .reading import StatisticalFile, Variable

_NAME_RULES = {
    ".dta": "up to 32 letters, digits and _, not starting with a digit, and no reserved word such as int",
    ".sav": "up to 64 letters, digits, _ and points, starting with a letter, and no reserved word such as TO",
}
_STATA_LONG = 2_147_483_620  # greater ones stand for missing values
_STATA_LABEL_LETTERS, _STATA_NAME_BYTES = 80, 129
_STATA_14_COLUMNS = 32_767
_SPSS_TEXT_BYTES, _SPSS_LABEL_BYTES, _SPSS_VALUE_LABEL_BYTES, _SPSS_FILE_LABEL_BYTES = 32_767, 256, 120, 64


def check_statistical(source: File, suffix: str) -> None:
    """Refuses a table that the format cannot hold."""
    _check_names(source.schema.names, suffix)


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
        self._path, self._suffix, self._source = path, suffix, source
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
        pyreadstat = library("pyreadstat", suffix)
        try:
            (_write_stata if suffix == ".dta" else _write_spss)(variables, self._path, about)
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


def _write_spss(variables: dict[str, Variable], path: Path, about: Any) -> None:
    columns, labels, cut = {}, {}, []
    for name, variable in variables.items():
        columns[name] = cells = _cells(variable)
        if variable.type == "string" and variable.format:
            # The longest cell sets the width. SPSS pads all text with spaces, so this changes no value.
            cells[0] += " " * (int(variable.format.lstrip("AHEX") or 0) - len(cells[0].encode()))
        is_text = variable.type == "string"
        own = {code: text for code, text in variable.value_labels.items() if isinstance(code, str) == is_text}
        labels[name] = {code: _cut(text, _SPSS_VALUE_LABEL_BYTES) for code, text in own.items()}
        if labels[name] != own or _cut(variable.label, _SPSS_LABEL_BYTES) != variable.label:
            cut.append(name)
    if cut:
        warn(
            f"the labels of {listed(cut)} are cut short, since a .sav file has {_SPSS_LABEL_BYTES} bytes for "
            f"a variable's label, and {_SPSS_VALUE_LABEL_BYTES} for a value's"
        )
    measures = about.variable_measure if about else {}
    library("pyreadstat", ".sav").write_sav(
        library("pandas", ".sav").DataFrame(columns),
        path,
        file_label=about and _cut(about.file_label, _SPSS_FILE_LABEL_BYTES),
        note=about and about.notes,
        column_labels=[_cut(variable.label, _SPSS_LABEL_BYTES) for variable in variables.values()],
        variable_value_labels=labels,
        variable_format={name: variable.format for name, variable in variables.items()},
        missing_ranges={name: variable.missing for name, variable in variables.items()},
        variable_display_width=about and about.variable_display_width,
        variable_measure={name: each for name, each in measures.items() if each != "undetermined"},
        row_compress=True,
    )


def _write_stata(variables: dict[str, Variable], path: Path, about: Any) -> None:
    """pyreadstat names a set of value labels by its variable's name and a count.

    For a long name that is too long, and q with 10 clashes with q1 with 0, which swaps their labels. So the
    variables are written under short, distinct names, and renamed in the file.
    """
    pandas = library("pandas", ".dta")
    columns, labels, tags, formats, cut = {}, {}, {}, {}, []
    for place, (name, variable) in enumerate(variables.items()):
        key, cells, is_text = f"{name[:16]}_{place}_", _cells(variable), variable.type == "string"
        labels[key] = {
            code if isinstance(code, str) else int(code): label
            for code, label in variable.value_labels.items()
            if not is_text and (isinstance(code, str) or _are_longs(np.array([code])))
        }
        if len(labels[key]) < len(variable.value_labels) or len(variable.label or "") > _STATA_LABEL_LETTERS:
            cut.append(name)
        if variable.type.startswith("int") and _are_longs(cells):
            cells = pandas.array(cells, "Int32")
        if variable.tags:
            cells = cells.astype(object)
            cells[list(variable.tags)] = list(variable.tags.values())
        columns[key], formats[key] = cells, variable.format
        tags[key] = sorted(
            {code for code in (*variable.tags.values(), *labels[key]) if isinstance(code, str)}
        )
    if cut:
        warn(
            f"the labels of {listed(cut)} are cut short, since a .dta file has {_STATA_LABEL_LETTERS} "
            "characters for a variable's label, and labels only whole numbers"
        )
    library("pyreadstat", ".dta").write_dta(
        pandas.DataFrame(columns),
        path,
        file_label=about and (about.file_label or "")[:_STATA_LABEL_LETTERS],
        column_labels=[each.label and each.label[:_STATA_LABEL_LETTERS] for each in variables.values()],
        variable_value_labels=labels,
        variable_format=formats,
        missing_user_values=tags,
        version=14 if len(columns) <= _STATA_14_COLUMNS else 15,
    )
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        before = b"</variable_types><varnames>"
        data.seek(data.find(before) + len(before))
        data.write(b"".join(name.encode().ljust(_STATA_NAME_BYTES, b"\0") for name in variables))


def _cut(label: str | None, most_bytes: int) -> str | None:
    """Never in the middle of a letter."""
    return label and label.encode()[:most_bytes].decode(errors="ignore")


def _cells(variable: Variable) -> Any:
    stored = variable.stored.fill_null("") if variable.type == "string" else variable.stored
    return stored.to_numpy(zero_copy_only=False, writable=True)


def _are_longs(numbers: np.ndarray) -> bool:
    return not ((np.abs(numbers) > _STATA_LONG) | (np.floor(numbers) < numbers)).any()
