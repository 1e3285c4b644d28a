"""A column as a Stata, SPSS or SAS file has it, and how much of its labels each format has room for."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.schema import listed

_STATA_LONG = 2_147_483_620  # greater ones stand for missing values
_STATA_LABEL_LETTERS, _STATA_VALUE_LABEL_BYTES = 80, 32_000
_SPSS_LABEL_BYTES, _SPSS_VALUE_LABEL_BYTES, _SPSS_CODE_BYTES = 256, 120, 8
_FILE_LABEL_BYTES = {".dta": 256, ".sav": 64}
LABEL_RULES = {
    ".dta": f"{_STATA_LABEL_LETTERS} characters for a variable's label, and labels only whole numbers",
    ".sav": f"{_SPSS_LABEL_BYTES} bytes for a variable's label, {_SPSS_VALUE_LABEL_BYTES} for a value's, and "
    f"{_FILE_LABEL_BYTES['.sav']} for its own",
}


@dataclass(frozen=True)
class Variable:
    """A column as its file has it. Two are equal if their cells, labels and missing codes are.

    Attributes:
        stored: float64 or text. It holds SPSS's missing codes, and is null only for an empty cell or a tag.
        type: pyreadstat's name for the type in the file.
        tags: By row, Stata's missing values .a to .z.
        missing: SPSS's missing codes, as ranges from `lo` to `hi`.
    """

    stored: pa.Array
    type: str = field(compare=False)
    format: str | None = field(default=None, compare=False)
    label: str = ""
    value_labels: dict[Any, str] = field(default_factory=dict)
    tags: dict[int, str] = field(default_factory=dict)
    missing: list[dict[str, Any]] = field(default_factory=list)

    def are_missing(self, cells: pa.Array) -> np.ndarray:
        flags = np.zeros(len(cells), bool)
        for codes in self.missing:
            inside = pc.and_(pc.greater_equal(cells, codes["lo"]), pc.less_equal(cells, codes["hi"]))
            flags |= np.asarray(inside.fill_null(False))
        return flags

    def within(self, suffix: str) -> "Variable":
        """Without what the format has no room for. Even its own text may have grown in UTF-8."""
        is_text = self.type == "string"
        # Some programs give a label or a missing code to SPSS's empty cell, which is read as NaN.
        labels = {code: text for code, text in self.value_labels.items() if code == code}
        missing = [each for each in self.missing if each["lo"] == each["lo"]]
        if suffix == ".dta":
            labels = {
                code if isinstance(code, str) else int(code): _cut(text, _STATA_VALUE_LABEL_BYTES)
                for code, text in labels.items()
                if not is_text and (isinstance(code, str) or are_longs(np.array([code])))
            }
            return replace(self, label=self.label[:_STATA_LABEL_LETTERS].rstrip(" "), value_labels=labels)
        labels = {
            code: _cut(text, _SPSS_VALUE_LABEL_BYTES)
            for code, text in labels.items()
            if isinstance(code, str) == is_text
        }
        missing = [each for each in missing if not is_text or len(each["lo"].encode()) <= _SPSS_CODE_BYTES]
        return replace(self, label=_cut(self.label, _SPSS_LABEL_BYTES), value_labels=labels, missing=missing)


def file_label_within(label: str | None, suffix: str) -> str:
    return _cut((label or "")[:_STATA_LABEL_LETTERS], _FILE_LABEL_BYTES[suffix])


def cut_short(variables: dict[str, Variable], file_label: str | None, suffix: str) -> str:
    """Names those whose labels or missing codes the format has no room for. It is empty if all fit."""
    cut = [name for name, variable in variables.items() if variable.within(suffix) != variable]
    is_file_cut = file_label_within(file_label, suffix) != (file_label or "")
    return " and ".join(filter(None, ["the file" * is_file_cut, listed(cut)]))


def are_longs(numbers: np.ndarray) -> bool:
    return not ((np.abs(numbers) > _STATA_LONG) | (np.floor(numbers) < numbers)).any()


def _cut(label: str, most_bytes: int) -> str:
    """Never in the middle of a letter, nor after a space, which a reader would drop."""
    return label.encode()[:most_bytes].decode(errors="ignore").rstrip(" ")
