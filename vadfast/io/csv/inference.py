"""Decides what each column of text holds. Where one can be read two ways, the others may settle it."""

import shlex
import unicodedata
from collections.abc import Collection, Mapping
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data.notices import warn
from ..options import ReadOptions
from ..strings import together_by
from .columns import CellError, CsvColumn, Format, or_as
from .dates import FIRST_YEAR, DateFormat, Reading, best_readings, candidates, styled
from .limits import LimitFormat
from .numbers import MARKS, NumberFormat
from .samples import Sample
from .words import BooleanFormat, TextFormat, select_all

_FEW_INVALID = 3
_FEW_LABELS = 100
# One number in 27 ends in a month and a day, so a few in a row are no chance. Codes need more.
_COMPACT_DATES, _DOUBTFUL_DATES = 3, 8
_FAR_YEAR = 2050

Samples = Mapping[str, Sample]
Kinds = Mapping[str, str | None]


def infer_columns(samples: Samples, kinds: Kinds, options: ReadOptions, delimiter: str) -> list[CsvColumn]:
    """`kinds` has None where the cells are to decide."""
    formats: dict[str, Format] = dict(_date_formats(samples, kinds, options))
    others = {name: sample for name, sample in samples.items() if name not in formats}
    unasked = {name: sample for name, sample in others.items() if kinds[name] is None}
    numbers = {name: sample for name, sample in others.items() if _are_numbers(sample, kinds[name])}
    answers = _select_all_columns(unasked, numbers, options, delimiter)
    numbers = {name: sample for name, sample in numbers.items() if name not in answers}
    formats |= _number_formats(numbers, kinds, options, delimiter)
    for name, sample in others.items():
        if name in unasked:
            _warn_if_maybe_dates(name, sample)
        if name not in formats:
            formats[name] = TextFormat() if name in answers else _other(name, sample, kinds[name], options)
    return [CsvColumn(name, formats[name]) for name in samples]


def _mostly(sample: Sample, alike: np.ndarray) -> bool:
    """Whether the labels that are not `alike` are slips, rather than signs of a column of text."""
    if (share := sample.share(alike)) >= 0.9:
        return True
    invalid = len(alike) - int(np.count_nonzero(alike))
    return 0 < invalid <= _FEW_INVALID and (share > 0.5 or len(alike) - invalid > _FEW_INVALID * invalid)


def _are_numbers(sample: Sample, kind: str | None) -> bool:
    if kind is not None:
        return kind in ("number", "integer", "angle")
    traits = sample.traits
    if _has_only_limits(sample):
        return False
    return len(traits) == 0 or (not traits["code"].any() and _mostly(sample, traits["numeric"]))


def _has_only_limits(sample: Sample) -> bool:
    """Whether all that looks like a number is the open end of a band, as beside 18-65."""
    limit = sample.traits["limit"]
    return bool(limit.any() and (limit == sample.traits["numeric"]).all())


def _evident_mark(sample: Sample) -> str | None:
    """The decimal mark under which more labels are numbers."""
    point, comma = (np.count_nonzero(sample.traits[mark]) for mark in MARKS)
    return None if point == comma else "." if point > comma else ","


def _select_all_columns(unasked: Samples, numbers: Samples, options: ReadOptions, delimiter: str) -> set[str]:
    """The columns whose cells list codes. Only a cell such as 1,2,3, or another column, makes that sure."""
    odds = {
        name: found
        for name, sample in unasked.items()
        if sample.traits["list"].all() and sample.traits["separated"].any()
        if (found := select_all(sample.labels.to_pylist(), halves=delimiter != ",")) != "no"
    }
    answers = {name for name in odds if not unasked[name].traits[","].all()}
    if not odds or options.decimal:
        return set(odds) if options.decimal == "." else answers
    marks = {_evident_mark(sample) for name, sample in numbers.items() if name not in odds}
    has_lists = any(unasked[name].traits["marked"].any() for name in answers)
    for name, found in odds.items():
        if name in answers or (found == "possible" and ("," in marks or delimiter == ";")):
            continue
        if "," in marks or not (has_lists or (found == "likely" and "." in marks)):
            problem = (
                "could be a decimal number, or a list of answers to a select-all question. Pass --decimal , "
                f"for numbers, or --decimal . for lists{or_as(name, options)}"
            )
            raise CellError(name, unasked[name].first(unasked[name].traits["separated"]), problem)
        answers.add(name)
    return answers


def _number_formats(
    samples: Samples, kinds: Kinds, options: ReadOptions, delimiter: str
) -> dict[str, NumberFormat]:
    marks = {name: options.decimal or _evident_mark(sample) for name, sample in samples.items()}
    file_marks = {mark: name for name, mark in marks.items() if mark}
    if len(file_marks) > 1:
        warn(f"column {file_marks[',']!r} is read with decimal commas, but {file_marks['.']!r} with points")
    shapes = {name: sample.shapes() for name, sample in samples.items()}
    plain = [
        (LimitFormat if sample.traits["limit"].any() else NumberFormat).infer(
            shapes[name], marks[name] or _only_mark(name, sample, file_marks, delimiter)
        )
        for name, sample in samples.items()
    ]
    labels, gaps, formats = [sample.labels for sample in samples.values()], options.na_numbers(), {}
    floats = together_by(lambda format, cells: np.asarray(format.numbers(cells)), plain, labels)
    for (name, sample), format, values in zip(samples.items(), plain, floats, strict=True):
        if kinds[name] is None and isinstance(format, LimitFormat) and format.are_bands(sample.labels):
            continue
        observed = ~np.isnan(values) & ~np.isin(values, gaps) if gaps else ~np.isnan(values)
        may_be_whole = kinds[name] != "number" and len(values) > 0
        kept = shapes[name] if observed.all() else sample.shapes(observed)
        formats[name] = format.styled(kept, values[observed], may_be_whole)
    return formats


def _only_mark(name: str, sample: Sample, file_marks: Collection[str], delimiter: str) -> str:
    """The decimal mark of a column that does not show its own."""
    readable = sample.traits["."]
    marked = readable & sample.traits["marked"]
    if not marked.any():
        return next(iter(file_marks), ".")
    value = sample.first(marked)
    # Where commas separate, points are seldom thousands.
    signs = [*file_marks, *(["."] if delimiter == "," and "." in value else [])]
    # Beside 968, 1,360 looks like a thousand and more, so one sign is not enough to make it a decimal.
    if len(set(signs)) == 1 and (signs[0] not in value or (marked == readable).all() or len(signs) > 1):
        return signs[0]
    problem = "could have a decimal mark or a thousands mark. Pass --decimal . or --decimal ,"
    raise CellError(name, value, problem)


def _date_formats(samples: Samples, kinds: Kinds, options: ReadOptions) -> dict[str, DateFormat]:
    readings = _date_readings(samples, kinds, options)
    file_days = {found[0].format.day for found in readings.values() if len(found) == 1}
    chosen = {name: _only_reading(name, samples[name], found, file_days) for name, found in readings.items()}
    for name, reading in chosen.items():
        if "%y" in reading.format.day.replace("%-", "%") and options.first_year is None:
            _warn_of_century(name, samples[name], reading.stamps)
    return styled({name: (samples[name].labels, reading) for name, reading in chosen.items()})


def _date_readings(samples: Samples, kinds: Kinds, options: ReadOptions) -> dict[str, list[Reading]]:
    """For each column of dates, the formats that read the most of it."""

    def read(names: Collection[str], days: Collection[str]) -> dict[str, list[Reading]]:
        year = options.first_year or FIRST_YEAR
        tried = {name: candidates(samples[name].shapes(), list(days), year) for name in names}
        return best_readings({name: (samples[name].labels, formats) for name, formats in tried.items()})

    free = [name for name, sample in samples.items() if kinds[name] in (None, "date") and len(sample.codes)]
    dated = {name: None for name in free if kinds[name] == "date" or _are_dates(samples[name])}
    given = {
        name: found[:1]
        for name, found in read(free if options.date_formats else (), options.date_formats).items()
        if found and (name in dated or _mostly(samples[name], np.asarray(found[0].stamps.is_valid())))
    }
    known = read([name for name in dated if name not in given], ())
    for name, found in known.items():
        if not found:
            problem = f"is not a date in a known form. Pass --date-format{or_as(name, options)}"
            raise CellError(name, samples[name].labels[0].as_py(), problem)
    return given | known


def _are_dates(sample: Sample) -> bool:
    dated, compact = sample.traits["dated"], sample.traits["compact"]
    if np.count_nonzero(compact) >= _COMPACT_DATES and _mostly(sample, compact):
        return bool(compact.all() or np.count_nonzero(compact) >= _DOUBTFUL_DATES)
    return bool(dated.any()) and _mostly(sample, dated)


def _only_reading(name: str, sample: Sample, readings: list[Reading], file_days: set[str]) -> Reading:
    first, *others = [reading for reading in readings if reading.format.day in file_days] or readings
    for other in others:
        differ = sample.labels.filter(pc.not_equal(first.stamps, other.stamps))
        if len(differ):
            flags = " or ".join(f"--date-format {shlex.quote(each.format.day)}" for each in (first, *others))
            raise CellError(name, differ[0].as_py(), f"can be read in more than one way. Pass {flags}")
    return first


def _warn_of_century(name: str, sample: Sample, stamps: pa.Array) -> None:
    """Of two-digit years that reach far into the future, or would lie closer together with another pivot."""
    years, today = pc.year(stamps), date.today().year
    seen = np.unique(years.drop_null())
    straddles = np.diff(seen).max(initial=0) >= seen[0] + 100 - seen[-1]
    if seen[-1] >= _FAR_YEAR or (straddles and seen[-1] > today):
        latest = sample.labels[pc.index(years, seen[-1]).as_py()].as_py()
        warn(
            f"column {name!r} has two-digit years, which are read as {FIRST_YEAR} to {FIRST_YEAR + 99}, so "
            f"{latest!r} is in {seen[-1]}. Pass --first-year {today - 99} if no date is in the future, or "
            f"--first-year {FIRST_YEAR} if this is right"
        )


def _warn_if_maybe_dates(name: str, sample: Sample) -> None:
    """Of compact dates that are too few to tell, or in an order that codes often have by chance."""
    compact, doubtful = sample.traits["compact"], sample.traits["maybe compact"]
    if sample.share(compact) > 0.5 or (doubtful.sum() >= _DOUBTFUL_DATES and _mostly(sample, doubtful)):
        kind = "category" if sample.traits["code"].any() else "number"
        example = sample.first(compact | doubtful)
        dates, keep = (shlex.quote(f"{name}={each}") for each in ("date", kind))
        warn(
            f"column {name!r} is not read as dates, though cells such as {example!r} could be. Pass --kind "
            f"{dates} if they are, or --kind {keep} if not"
        )


def _other(name: str, sample: Sample, kind: str | None, options: ReadOptions) -> Format:
    """The format of a column in which no number or date was found."""
    if kind == "date":
        return DateFormat()
    if kind == "boolean" or (kind is None and sample.traits["boolean"].all()):
        return BooleanFormat.infer(dict(zip(sample.labels.to_pylist(), sample.counts.tolist(), strict=True)))
    if kind is None and not _has_only_limits(sample):
        _warn_if_nearly_values(name, sample)
    if kind != "passthrough":
        _warn_of_lookalikes(name, sample.labels)
        if "NA" not in (*options.na, *options.not_na):
            _check_na_is_no_code(name, sample)
    return TextFormat()


def _warn_if_nearly_values(name: str, sample: Sample) -> None:
    """Of a column that is read as text, though the user may take it for numbers or dates."""
    traits = sample.traits
    for what, alike in (("numbers", traits["numeric"]), ("dates", traits["dated"] | traits["compact"])):
        invalid = ~alike
        if what == "numbers" and alike.all() and len(set(map(len, sample.label_shapes))) > 1:
            invalid = traits["code"]  # of one width, they are plainly codes
        if invalid.any() and (2 * np.count_nonzero(alike) > len(alike) or sample.share(alike) >= 0.5):
            example = sample.first(invalid)
            return warn(f"column {name!r} mixes {what} with text such as {example!r}, so it is read as text")


def _check_na_is_no_code(name: str, sample: Sample) -> None:
    if sample.share(sample.traits["two capitals"]) > 0.5 and pc.index(sample.cells, "NA").as_py() >= 0:
        problem = "could be a gap or one of the column's two-letter codes. Pass --na NA or --not-na NA"
        raise CellError(name, "NA", problem)


def _warn_of_lookalikes(name: str, labels: pa.Array) -> None:
    seen: dict[str, str] = {}
    for label in labels.to_pylist() if len(labels) <= _FEW_LABELS else ():
        other = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label:
            return warn(f"column {name!r} has both {other!r} and {label!r}, which count as different values")
