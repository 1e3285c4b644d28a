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
def test_types_and_compression_that_no_arrow_schema_states_are_kept(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    others = """{'a': 1} "Gap (Interval)", uuid() id, '{}'::JSON notes, TIMETZ '10:00:00+00' noon"""
    duckdb.sql(f"COPY (SELECT nullif(range, 2) / 3 x, {others} FROM range(9)) TO 'in.parquet' ({options})")
    assert not read(tmp_path / "in.parquet", ReadOptions()).losses
    assert impute("in.parquet", "out.parquet") == 0
    before, after = (duckdb.sql(f"SELECT * EXCLUDE x FROM '{name}.parquet'") for name in ("in", "out"))
    assert after.types == before.types
    assert after.fetchall() == before.fetchall()
    codecs = {
        pq.read_metadata(f"{name}.parquet").row_group(0).column(0).compression for name in ("in", "out")
    }
    assert len(codecs) == 1
    assert pq.read_table("out.parquet")["x"].null_count == 0


def replace_in_footer(path, old, new):
    """For what no library here can write. The footer is in Thrift's compact form."""
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert old in data[start:]
    path.write_bytes(data[:start] + data[start:].replace(old, new))


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "zstd", "lz4"])
def test_the_codec_is_kept(tmp_path, fill, codec):
    pq.write_table(pa.table({"x": X}), tmp_path / "in.parquet", compression=codec)
    fill(read(tmp_path / "in.parquet", ReadOptions()), {"x": 1.0}, "out.parquet")
    assert codec_of(tmp_path / "out.parquet") == codec_of(tmp_path / "in.parquet")


def codec_of(path):
    return duckdb.execute("SELECT compression FROM parquet_metadata(?)", [str(path)]).fetchall()[0][0]


def test_hadoops_lz4_becomes_snappy(tmp_path):
    pq.write_table(pa.table({"x": X}), path := tmp_path / "in.parquet", compression="lz4")
    replace_in_footer(path, b"x\x15\x0e", b"x\x15\x0a")  # the column's name, and its codec
    assert codec_of(path) == "LZ4"
    assert impute(path, path) == 0
    assert codec_of(path) == "SNAPPY"
    assert pq.read_table(path)["x"].to_pylist()[2:] == X[2:]


@pytest.mark.parametrize(
    ("columns", "lost"),
    [
        ("INTERVAL (range) MONTH a", "INTERVAL"),
        ("[{'b': INTERVAL 2 DAY}] a", "INTERVAL"),
        ("TIMETZ '10:00:00+00' a, TIME '10:00:00' b", "TIME WITH TIME ZONE"),
        ("range::VARIANT a", "VARIANT"),
    ],
)
def test_a_type_that_arrow_cannot_write_is_not_lost_in_silence(tmp_path, monkeypatch, capsys, columns, lost):
    monkeypatch.chdir(tmp_path)
    try:
        duckdb.sql(f"COPY (SELECT nullif(range, 2) / 3 x, {columns} FROM range(9)) TO 'in.parquet'")
    except duckdb.NotImplementedException:
        pytest.skip(f"this DuckDB cannot write {lost}")
    old = (tmp_path / "in.parquet").read_bytes()
    assert impute("in.parquet", "in.parquet") == 1
    assert f"would lose its type {lost}" in capsys.readouterr().err
    assert (tmp_path / "in.parquet").read_bytes() == old
    assert impute("in.parquet", "out.parquet") == 0
    assert f"will lack the type {lost}" in capsys.readouterr().err
    assert duckdb.sql("FROM 'out.parquet'").types != duckdb.sql("FROM 'in.parquet'").types
    assert pq.read_table("out.parquet")["a"].equals(pq.read_table("in.parquet")["a"])


@pytest.mark.parametrize(
    ("annotation", "lost"),
    [
        (b"\x25\x08\x4c\x4c", "ENUM"),
        (b"\x25\x28\x4c\xdc", "BSON"),
        (b"\x6c\x0c\xa2\x00", "GEOMETRY"),
        (b"\x6c\x0c\xa4\x00", "GEOGRAPHY"),
    ],
)
def test_a_type_in_any_file_of_a_folder_counts(tmp_path, fill, annotation, lost):
    (folder := tmp_path / "in").mkdir()
    pq.write_table(pa.table({"x": X}), folder / "0.parquet")
    pq.write_table(pa.table({"tag": ["a"]}), folder / "1.parquet", store_schema=False)
    replace_in_footer(folder / "1.parquet", b"tag\x25\x00\x4c\x1c", b"tag" + annotation)  # was STRING
    with pytest.warns(UserWarning, match=f"will lack the type {lost} of"):
        fill(read(folder, ReadOptions()), {}, "out.parquet")
    assert pq.read_metadata(tmp_path / "out.parquet").schema.column(1).logical_type.type == "NONE"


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
