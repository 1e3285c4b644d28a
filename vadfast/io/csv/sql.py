"""DuckDB, imported on first use. Users' text reaches it as data or parameters, never as SQL."""

import functools
from typing import Any

import pyarrow as pa


@functools.cache
def _database() -> Any:
    import duckdb

    offline = ("autoinstall_known_extensions", "autoload_known_extensions")
    return duckdb.connect(config=dict.fromkeys(offline, False))


def query(sql: str, cells: pa.Array | None = None, **parameters: object) -> list[pa.Array]:
    """The columns of a query's result. It sees `cells` as the column `x` of the table `cells`."""
    import duckdb

    with _database().cursor() as cursor:
        cursor.execute("SET enable_progress_bar = false; SET arrow_large_buffer_size = true")
        if cells is not None:
            cursor.register("cells", pa.table({"x": cells}))
        try:
            result = pa.table(cursor.sql(sql, params=parameters))
        except duckdb.Error as error:
            raise ValueError(str(error).partition("\n")[0]) from error
    return [column.combine_chunks() for column in result.columns]


def select(expression: str, cells: pa.Array, **parameters: object) -> pa.Array:
    """An expression of `x`, for each of `cells`."""
    return query(f"SELECT {expression} FROM cells", cells, **parameters)[0]
