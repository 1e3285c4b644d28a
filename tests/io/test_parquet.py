"""Parquet files as other programs write them."""

from datetime import datetime

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.filling import impute, tiny_fit
from vadfast.io.options import ReadOptions
from vadfast.io.readers import read

X = [0.5, None, 1.5, 2.5]
FAR = pa.array([datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2020, 1, 1, 0, 0, 0, 1), None])
FINE = pa.array([1_234_567_891, -1, 0, None], pa.timestamp("ns"))


def write_int96(path, **columns):
    pq.write_table(
        pa.table({"x": X, **columns}), path, use_deprecated_int96_timestamps=True, store_schema=False
    )


@pytest.mark.parametrize("stamps", [FAR, FINE, pa.array([[each] for each in FAR.to_pylist()])])
def test_sparks_timestamps_are_unchanged(tmp_path, stamps):
    write_int96(tmp_path / "in.parquet", until=stamps)
    assert impute(tmp_path / "in.parquet", tmp_path / "out.parquet") == 0
    assert pq.read_table(tmp_path / "out.parquet")["until"].combine_chunks()[:3].equals(stamps[:3])


def test_timestamps_that_no_unit_holds_are_refused(tmp_path):
    write_int96(tmp_path / "part-0.parquet", until=FINE)
    write_int96(tmp_path / "part-1.parquet", until=FAR)
    with pytest.raises(ValueError, match="'until' has nanoseconds, and 'until' a date outside"):
        read(tmp_path, ReadOptions())


@pytest.mark.parametrize("options", ["COMPRESSION zstd", "COMPRESSION uncompressed, FIELD_IDS auto"])
def test_types_and_compression_that_arrow_does_not_know_are_kept(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    others = (
        "{'span': 'a'} first, INTERVAL (range) MONTH span, [INTERVAL 2 DAY] spans, TIMETZ '10:00:00+00' noon"
    )
    duckdb.sql(f"COPY (SELECT nullif(range, 2) / 3 x, {others} FROM range(9)) TO 'in.parquet' ({options})")
    assert impute("in.parquet", "out.parquet") == 0
    before, after = (duckdb.sql(f"SELECT * EXCLUDE x FROM '{name}.parquet'") for name in ("in", "out"))
    assert after.types == before.types
    assert after.fetchall() == before.fetchall()
    codecs = {
        pq.read_metadata(f"{name}.parquet").row_group(0).column(0).compression for name in ("in", "out")
    }
    assert len(codecs) == 1
    assert pq.read_table("out.parquet")["x"].null_count == 0


def test_the_footers_keys_are_kept(tmp_path):
    table = pa.table({"x": X}, metadata={"unit": "kg"})
    with pq.ParquetWriter(tmp_path / "in.parquet", table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"owner": "sales"})
    assert impute(tmp_path / "in.parquet", tmp_path / "out.parquet") == 0
    assert pq.read_metadata(tmp_path / "out.parquet").metadata.items() >= {
        (b"unit", b"kg"),
        (b"owner", b"sales"),
    }


@pytest.mark.parametrize("levels", [["day"], ["day", "shop"]])
def test_a_pandas_index_is_passed_through(tmp_path, levels):
    frame = pd.DataFrame({"day": [3.0, 1, np.nan, 7], "shop": list("abab"), "x": X}).set_index(levels)
    frame.to_parquet(path := tmp_path / "in.parquet")
    with pytest.warns(UserWarning, match=r"'day' \(a pandas index\)"):
        model = tiny_fit(path)
    model.impute(path, out=tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out.parquet"), model.impute(pd.read_parquet(path))
    )


@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["2020", "NULL"], [2020, None]),
        (["2020", "nan"], [2020, None]),
        (["", "EU", "null"], [None, "EU", None]),
        (["EU", "NA", "None"], ["EU", "NA", "None"]),
    ],
)
def test_a_partition_with_no_value_is_a_gap(tmp_path, folders, values):
    for name in folders:
        (tmp_path / f"key={name}").mkdir()
        pq.write_table(pa.table({"x": [1]}), tmp_path / f"key={name}" / "0.parquet")
    assert pa.concat_tables(read(tmp_path, ReadOptions()).batches())["key"].to_pylist() == values
