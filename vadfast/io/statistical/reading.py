"""A Stata, SPSS or SAS file as a table. Labelled codes are categories, and missing codes are gaps."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...data.batches import batch_rows
from ...data.memory import check_fits
from ...data.notices import terms, warn
from ..compression import check_expansion
from ..formats import library, suffix_of, uncompressed
from ..options import ReadOptions
from ..strings import TEXT, among, without
from ..typed import TypedFile
from . import dates
from .records import examine
from .variables import Variable, cut_short

_READERS = {".dta": "read_dta", ".sav": "read_sav", ".sas7bdat": "read_sas7bdat", ".xpt": "read_xport"}
_WRITTEN = (".dta", ".sav")
_ICONV_NAMES = {"mac-roman": "macintosh", "utf-8-sig": "utf-8"}
CELL_BYTES = 48  # as a Python object, and then in two arrays


class StatisticalFile(TypedFile):
    """`about` is pyreadstat's account of the file."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.suffix = uncompressed(suffix_of(path))
        _, about = read_stored(path, self.suffix, options.encoding, metadataonly=True)
        _check_size(path, self.suffix, about)
        self.losses = examine(path, self.suffix, about)
        self.variables, self.about = read_stored(path, self.suffix, options.encoding)
        if self.suffix == ".dta" and not options.encoding:
            _warn_of_utf_8(path, self.variables)
        if self.suffix in _WRITTEN and (cut := cut_short(self.variables, about.file_label, self.suffix)):
            self.losses = [*self.losses, f"whole labels or missing codes for {cut}"]
        columns, stray_labels = {}, []
        for (name, variable), kind in zip(
            self.variables.items(), options.kinds_of(list(self.variables)), strict=True
        ):
            columns[name] = values = _values(variable, self.suffix)
            if variable.value_labels and variable.type != "string" and not pa.types.is_temporal(values.type):
                codes = set(values.drop_null().unique().to_pylist()) - set(options.na_numbers())
                labelled = sorted(codes & variable.value_labels.keys())
                # An amount may have a label or two, as for "90 or older".
                if 2 * len(labelled) > len(codes):
                    columns[name] = values.dictionary_encode()
                elif labelled and kind is None:
                    code = int(labelled[0]) if labelled[0] % 1 == 0 else labelled[0]
                    stray_labels.append(f"{name!r} ({code} is {variable.value_labels[code]!r})")
        if stray_labels:
            warn(
                f"these columns are read as numbers, labelled codes included: {', '.join(stray_labels)}. If "
                f"a code marks a gap, declare it missing in the file, or pass it to --na{terms().flags_hint}"
            )
        self._table = pa.table(columns)
        super().__init__(path, options, len(self._table), self._table.schema)

    def _stored_batches(self) -> Iterator[pa.Table]:
        step = batch_rows(len(self.schema))
        return (self._table.slice(start, step) for start in range(0, self.rows, step))


def read_stored(
    path: Path, suffix: str, encoding: str | None = None, **options: Any
) -> tuple[dict[str, Variable], Any]:
    """The variables, and pyreadstat's account of the file."""
    pyreadstat = library("pyreadstat", suffix)
    options |= {"output_format": "dict", "disable_datetime_conversion": True}
    if encoding:  # else as the file says
        options["encoding"] = _iconv_name(encoding)
    if suffix in _WRITTEN:  # so that a gap that is not filled can be written as it was
        options["user_missing"] = True
    try:
        cells, about = getattr(pyreadstat, _READERS[suffix])(path.resolve(strict=True), **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        if encoding and "unsupported character set" in str(error):
            raise ValueError(f"--encoding {encoding} is not known for a {suffix} file") from error
        cure = ". Pass its --encoding, such as latin1" if "encod" in f"{error!r}".lower() else ""
        raise ValueError(f"it is damaged, or is not a {suffix} table ({error}){cure}") from error
    return {name: _variable(name, cells.pop(name), about) for name in list(cells)}, about


def _iconv_name(encoding: str) -> str:
    """iconv lacks Python's aliases."""
    try:
        name = codecs.lookup(encoding).name.replace("_", "-")
    except LookupError:
        return encoding
    return _ICONV_NAMES.get(name, name)


def _warn_of_utf_8(path: Path, variables: dict[str, Variable]) -> None:
    """A file of Stata 13 or earlier states no encoding, and some programs put UTF-8 in it."""
    with path.open("rb") as file:
        if re.search(rb"<release>(?!117)", file.read(32)):
            return
    for name, variable in variables.items():
        cells = variable.stored.drop_null().unique().to_pylist() if variable.type == "string" else []
        text = " ".join([variable.label, *variable.value_labels.values(), *cells])
        with contextlib.suppress(UnicodeError):
            if text.encode("cp1252").decode() != text:
                warn(f"column {name!r} is read as Windows-1252, but looks like UTF-8; pass --encoding utf-8")
                return


def _check_size(path: Path, suffix: str, about: Any) -> None:
    rows = about.number_rows or 0
    if suffix == ".sav":
        expanded = rows * sum(about.variable_storage_width.values())
        check_expansion(path.stat().st_size, expanded, "save it uncompressed")
    check_fits(rows * about.number_columns * CELL_BYTES, str(path), "Convert it to Parquet")


def _variable(name: str, cells: list[Any], about: Any) -> Variable:
    type, tags = about.readstat_variable_types[name], {}
    if about.missing_user_values.get(name):
        tags = {row: cell for row, cell in enumerate(cells) if isinstance(cell, str)}
        cells = [None if isinstance(cell, str) else cell for cell in cells]
    return Variable(
        pa.array(cells, TEXT if type == "string" else pa.float64(), from_pandas=True),
        type,
        about.original_variable_types.get(name),
        about.column_names_to_labels.get(name) or "",
        about.variable_value_labels.get(name, {}),
        tags,
        about.missing_ranges.get(name, []),
    )


def _values(variable: Variable, suffix: str) -> pa.Array:
    cells = without(variable.stored, pa.array(variable.are_missing(variable.stored)))
    if variable.type == "string":
        return without(cells, among(cells, [""]))  # these formats have no other way to leave text out
    numbers = cells.to_numpy(zero_copy_only=False)
    if formats := dates.named_by(variable.format or "", suffix):
        values = formats.serial.decode(numbers, formats.shows_days)
        if values is not None:
            return values
    observed = numbers[~np.isnan(numbers)]
    if len(observed) and (observed == np.rint(observed)).all() and np.abs(observed).max() <= 2**53:
        return cells.cast(pa.int64())
    return cells.cast(pa.float32()) if variable.type == "float" else cells
