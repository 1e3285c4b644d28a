"""What the user has said about a file. Messages in this package name the command line's flags."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReadOptions:
    """Each is the flag of the same name. None leaves the matter to the file."""

    na: Sequence[str] = ()
    not_na: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    schema: Mapping[str | int, str] | None = None  # that of the model that will fill the file
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_formats: Sequence[str] = ()
    skip: int | None = None
    header: bool = True
    label_rows: int | None = None
    summary_rows: int | None = None
    first_year: int | None = None
    sheet: str | None = None

    def kinds_of(self, names: Sequence[str]) -> list[str | None]:
        """None where the cells are to decide. A model fitted on an array knows its columns by place."""
        if self.schema is None:
            kinds = [self.kinds.get(name) for name in names]
        else:
            known = {str(name).strip(): kind for name, kind in self.schema.items()}
            kinds = [
                known.get(name) or self.schema.get(place, "passthrough") for place, name in enumerate(names)
            ]
        return ["category" if kind == "key" else kind for kind in kinds]  # they are read alike

    def names(self, width: int) -> list[str]:
        """For a file that has none: the model's, or the columns' numbers."""
        return list(map(str, self.schema if self.schema and len(self.schema) == width else range(width)))

    def na_numbers(self) -> list[float]:
        """Those of `na` that are numbers, with either decimal mark."""
        numbers = []
        for value in self.na:
            with contextlib.suppress(ValueError):
                numbers.append(float(value.replace(",", ".")))
        return numbers + [-number for number in numbers if number == 0]  # Arrow tells 0 from -0
