"""What ranks must agree on before they train: the options, and one schema for all their partitions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..data.bounds import read_bounds
from ..data.ranks import Ranks
from ..data.schema import (
    CATEGORICAL,
    MOST_LEVELS,
    Column,
    Name,
    Schema,
    categorical_column,
    listed,
    union,
)
from .training_data import TrainingData


def check_same_options(options: Mapping[str, object], ranks: Ranks) -> None:
    """They are compared by value, so an option with several spellings must come as what it was read as."""
    first, *others = ranks.gather(options)
    if differ := [name for name in options if any(each[name] != first[name] for each in others)]:
        raise ValueError(f"every rank must pass the same options, but they differ in {', '.join(differ)}")


def kinds_as_read(kinds: Mapping[object, str] | None, schema: Schema) -> dict[Name, str]:
    return {schema.columns[schema.place(key, "kinds")].name: kind for key, kind in (kinds or {}).items()}


def bounds_as_read(bounds: object, schema: Schema) -> list[float | None]:
    return [None if math.isnan(end) else end for end in read_bounds(bounds, schema).ravel().tolist()]


def with_shared_schema(
    data: TrainingData, read: Callable[[Schema], TrainingData], ranks: Ranks
) -> TrainingData:
    """`read` gives the partition again, under another schema."""
    if (schema := merge_schemas(ranks.gather(data.table.schema))) != data.table.schema:
        data = read(schema)
    # Labels are left over only where a partition has too many of them for its column to be modelled unasked.
    if names := list(
        dict.fromkeys(name for each in ranks.gather(list(data.table.unseen())) for name in each)
    ):
        raise ValueError(
            f"some ranks take {listed(names)} for categories, and some pass them through; use kinds="
        )
    return data


def merge_schemas(schemas: list[Schema]) -> Schema:
    names = [list(schema.kinds) for schema in schemas]
    for rank, own in enumerate(names):
        if own != names[0]:
            raise ValueError(
                f"every rank's X must have the same columns in the same order, but rank 0 has "
                f"{len(names[0])} ({listed(names[0])}) and rank {rank} has {len(own)} ({listed(own)})"
            )
    columns = zip(*(schema.columns for schema in schemas), strict=True)
    return Schema(tuple(map(_merged, columns)), schemas[0].named)


def _merged(columns: tuple[Column, ...]) -> Column:
    """A partition that passes a column through is ignored, as it may only lack observed cells there."""
    if any(column.is_key for column in columns):
        labels = union([label for column in columns for label in column.categories])
        return replace(columns[0], kind="key", categories=labels[:MOST_LEVELS], levels=(), codes=())
    modelled = [column for column in columns if column.kind != "passthrough"] or [columns[0]]
    sentinels = tuple(sorted({value for column in modelled for value in column.sentinels}))
    modelled = [replace(column, sentinels=sentinels) for column in modelled]
    if circles := [column for column in modelled if column.period]:  # the others may have seen only an arc
        return replace(circles[0], step=min(each.step or float(each.kind == "integer") for each in modelled))
    if any(column.kind in ("integer", "number") for column in modelled):  # others may have seen only codes
        modelled = list(map(_as_integers, modelled))
    first, kinds = modelled[0], {column.kind for column in modelled}
    if kinds == {"integer", "number"}:
        return replace(next(column for column in modelled if column.kind == "number"), codes=())
    if len(kinds) > 1:
        raise ValueError(
            f"the ranks take column {first.name!r} for different kinds, {listed(sorted(kinds))}; "
            "give it one type in every rank's X, or set it with kinds="
        )
    if first.kind == "date":
        micros = math.gcd(*(round(column.step * 1e6) for column in modelled))
        return replace(first, step=min(micros / 1e6 or math.inf, *(column.step for column in modelled)))
    if first.kind not in CATEGORICAL:
        codes = sorted({code for column in modelled for code in column.codes} - {*sentinels})
        return replace(first, codes=tuple(codes) if all(column.codes for column in modelled) else ())
    labels, levels = (
        union([label for column in modelled for label in getattr(column, field)])
        for field in ("categories", "levels")
    )
    return categorical_column(replace(first, levels=levels), len(labels), lambda: labels)[0]


def _as_integers(column: Column) -> Column:
    if column.kind != "category" or not all(
        isinstance(each, int | float) and each % 1 == 0 for each in column.categories
    ):
        return column
    return replace(
        column, kind="integer", categories=(), levels=(), codes=tuple(sorted(map(float, column.categories)))
    )
