"""Picks the library for a user's frame, or for a new one."""

from collections import Counter
from typing import Any

import narwhals as nw
import numpy as np

from ..schema import Name, Schema, listed, plain_name
from .arrow_frame import Frame
from .cells import blank, new
from .pandas_frame import PandasFrame
from .polars_frame import PolarsFrame

FRAMES = {each.container: each for each in (PandasFrame, PolarsFrame, Frame)}


def open_frame(argument: str, data: Any) -> tuple[Frame, list[Name]]:
    """A user's frame and its columns' names."""
    tests = nw.dependencies
    found = (tests.is_pandas_dataframe(data), tests.is_polars_dataframe(data), tests.is_pyarrow_table(data))
    if tests.is_dask_dataframe(data):
        raise TypeError(
            f"{argument} is a Dask frame. Fit on {argument}.sample(frac=...).compute(), and fill it with "
            f"{argument}.map_partitions(model.impute, meta={argument})"
        )
    if not any(found):
        cure = f"{argument}.collect()" if hasattr(type(data), "collect") else f"pyarrow.table({argument})"
        raise TypeError(
            f"{argument} is a {type(data).__name__}; pass a pandas or Polars DataFrame or an Arrow Table, "
            f"such as {cure}"
        )
    names = [plain_name(name) for name in (data.column_names if found[2] else data.columns)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{argument} has more than one column named {listed(repeated)}; rename or drop them")
    return list(FRAMES.values())[found.index(True)](data), names


def new_frame(values: np.ndarray, schema: Schema, container: str) -> Any:
    """`[rows, modelled]` values as a frame like the one that the model was fitted on."""
    values = schema.decoded(values)
    frame, modelled, columns = FRAMES[container](), dict(zip(schema.modelled, values.T, strict=True)), {}
    for place, column in enumerate(schema.columns):
        array = new(modelled[place], column) if column.kind != "passthrough" else blank(len(values), column)
        columns[column.name] = frame.make(array, column)
    return frame.build(columns)
