"""DuckDB, imported on first use. Users' text reaches it as data or parameters, never as SQL."""

import functools
from typing import Any

import pyarrow as pa


@functools.cache
def _database() -> Any:
    import duckdb

    offline = ("autoinstall_known_extensions", "autoload_known_extensions")
    return duckdb.connect(config=dict.fromkeys(offline, False))


def select(expression: str, cells: pa.Array, **parameters: object) -> pa.Array:
    """An expression of `x`, for each of `cells`."""
    import duckdb

    with _database().cursor() as cursor:
        cursor.execute("SET enable_progress_bar = false; SET arrow_large_buffer_size = true")
        cursor.register("cells", pa.table({"x": cells}))
        try:
            result = pa.table(cursor.sql(f"SELECT {expression} FROM cells", params=parameters))
        except duckdb.Error as error:
            raise ValueError(str(error).partition("\n")[0]) from error
    return result[0].combine_chunks()
