"""The rows at the top of a table: the columns' names, and the labels or units that exports put under them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..options import ReadOptions
from ..strings import TEXT
from .samples import Sample, traits_of
from .scan import TOP_ROWS

# A row of labels has to be less likely than this as data. No cell counts for enough alone, since a rare
# answer may come first.
_CHANCE_OF_ROW, _CHANCE_OF_CELL, _CHANCE_OF_NO_VALUE = 1 / 300, 1 / 100, 1 / 10
_QUALTRICS = '{"ImportId"'


def check_is_header(header: list[str], samples: Sequence[Sample], options: ReadOptions, line: int) -> None:
    """A header has a word above some column of numbers or dates. A row of data has none."""

    def are_values(traits: np.ndarray) -> np.ndarray:
        return (traits["numeric"] | traits["dated"]) & ~traits["gap"]

    named = header[1:] if header[0] == "" else header  # after pandas' index
    if named == [str(place) for place in range(len(named))]:  # as pandas names an array's columns
        return
    names = traits_of(pa.array(header, TEXT), options)
    words = np.flatnonzero(~are_values(names) & ~names["gap"]).tolist()
    if are_values(names).any() and not any(
        samples[place].share(are_values(samples[place].traits)) > 0.5 for place in words
    ):
        raise ValueError(
            f"line {line} looks like data, not column names. Pass --no-header if it is data, or --skip "
            f"{line - 1} if it is the header"
        )


def named_columns(header: list[str], samples: Sequence[Sample], options: ReadOptions) -> dict[str, int]:
    """Each column's place by its name. One with no name and no cell is padding."""
    if not options.header:
        return {name: place for place, name in enumerate(options.names(len(header)))}
    used = [place for place, name in enumerate(header) if name or any(samples[place].cells.to_pylist())]
    names = [header[place] or f"Unnamed: {place}" for place in used]  # as pandas has it
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; give each a name of its own")
    return dict(zip(names, used, strict=True))


@dataclass
class _Signs:
    """What a row's cells say of it, against the cells below."""

    words: int = 0  # above numbers or dates
    new: int = 0  # above other text, and found nowhere in it
    values: int = 0
    answers: int = 0  # that recur below
    chance: float = 1.0  # of so many new cells in a row of data
    example: str = ""

    def may_be_labels(self) -> bool:
        if self.values:
            return self.words > self.values and self.words + self.new > self.values + self.answers
        return self.words + self.new > self.answers or not self.answers

    def are_labels(self) -> bool:
        return self.may_be_labels() and (self.words > 0 or self.chance <= _CHANCE_OF_ROW)


def check_no_labels(
    header: list[str], samples: Sequence[Sample], options: ReadOptions, line_of: Callable[[int], int]
) -> None:
    """Refuses rows under the header that are unlike the others, as those of questions or of units are."""
    values = sum(each.traits["value"][0] for each in samples if 0 in each.rows[each.observed][:1])
    if 2 * values > len(header):  # spares most tables the rest
        return
    texts = [kind in ("category", "passthrough") for kind in options.kinds_of(header)]
    for count in range(TOP_ROWS, 0, -1):
        last = _signs(header, samples, texts, count - 1, count)
        above = (_signs(header, samples, texts, row, count) for row in range(count - 1))
        if last.are_labels() and all(signs.may_be_labels() for signs in above):
            first = line_of(0)
            rows = f"line {first} looks" if count == 1 else f"lines {first} to {line_of(count - 1)} look"
            raise ValueError(
                f"{rows} like labels or units under the header, not data ({last.example}). Pass --label-rows "
                f"{count} to leave such rows as they are, --label-rows 0 if they are data, or --skip "
                f"{line_of(count - 1) - 1} if the last of them is the header"
            )


def _signs(header: list[str], samples: Sequence[Sample], texts: list[bool], row: int, data: int) -> _Signs:
    """`data` is the first row that is taken for data."""
    signs, rarest, has_values = _Signs(), 1.0, False
    for place, (name, sample) in enumerate(zip(header, samples, strict=True)):
        top = sample.rows[:TOP_ROWS][sample.observed[:TOP_ROWS]].tolist()
        counts = np.bincount(sample.codes[sum(each < data for each in top) :], minlength=len(sample.counts))
        cells, traits = int(counts.sum()), sample.traits
        of_values = cells > 1 and counts[traits["value"]].sum() >= 0.9 * cells
        has_values |= of_values
        if row not in top or not cells:
            continue
        code = sample.codes[top.index(row)]
        if traits["value"][code]:
            signs.values += 1
            continue
        # A column for one choice of a question holds that choice's label, and nothing else.
        is_choice = not name and place > 0 and np.count_nonzero(counts) == 1
        if counts[code] and not is_choice:
            signs.answers += bool(np.count_nonzero(counts) > 1)
            continue
        label = sample.labels[code].as_py()
        if (of_values and not texts[place]) or label.startswith(_QUALTRICS):
            signs.words, chance = signs.words + 1, 0.0
        else:
            # Good and Turing's estimate: a cell is new as often as cells are the only ones of their label.
            signs.new, chance = signs.new + 1, _chance((counts == 1).sum(), cells)
            chance *= _chance(counts[traits["question"]].sum(), cells) if traits["question"][code] else 1
        signs.chance *= chance
        if chance < rarest:
            rarest, signs.example = chance, f"{label[:60]!r} in column {name or f'Unnamed: {place}'!r}"
    signs.chance *= _CHANCE_OF_NO_VALUE if has_values and not signs.values else 1
    return signs


def _chance(count: int, cells: int) -> float:
    return max((count + 1) / (cells + 1), _CHANCE_OF_CELL)
