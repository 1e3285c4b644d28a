"""A workbook or a Parquet file that is cut short never passes, whether or not its library notices."""

import gc
import io
import resource
import sys
import tempfile
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vadfast.io.excel import writing
from vadfast.io.options import ReadOptions
from vadfast.io.parquet_writer import ParquetWriter, Storage
from vadfast.io.readers import read


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary folder. An error in a destructor, which would be printed, fails the test."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    strays = []
    monkeypatch.setattr(sys, "unraisablehook", lambda stray: strays.append(repr(stray.exc_value)))
    yield folder
    gc.collect()
    assert not strays


def source_of(tmp_path, fill, rows, suffix=".parquet"):
    pq.write_table(
        pa.table({"x": [None, *(row / 7 for row in range(rows))], "y": ["a"] * (rows + 1)}),
        path := tmp_path / "table.parquet",
    )
    fill(read(path, ReadOptions()), {}, f"in{suffix}")
    return read(tmp_path / f"in{suffix}", ReadOptions())


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize(
    ("old", "new"), [(".parquet", ".parquet"), (".parquet", ".xlsx"), (".xlsx", ".xlsx")]
)
def test_a_full_disk_is_one_error_and_leaves_nothing(tmp_path, fill, scratch, rows, old, new):
    source = source_of(tmp_path, fill, rows, old)
    whole = fill(source, {"x": 1.0}, f"out{new}")
    before, limits = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    needed = len(whole) - 16  # a workbook's date changes how well it packs
    if old != new:
        needed = max(needed, zipfile.ZipFile(io.BytesIO(whole)).getinfo("xl/worksheets/sheet1.xml").file_size)
    for room in [*range(0, needed, needed // 40), needed - 1]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match="cannot write"):
                fill(source, {"x": 1.0}, f"out{new}")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (tmp_path / f"out{new}").read_bytes() == whole
        assert set(tmp_path.rglob("*")) == before


def test_an_interrupted_workbook_leaves_nothing(tmp_path, fill, scratch, monkeypatch):
    def interrupted(text, row, place):
        if row == 3:
            raise KeyboardInterrupt
        return text

    source = source_of(tmp_path, fill, 5)
    monkeypatch.setattr(writing, "escaped", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fill(source, {}, "out.xlsx")
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("lost", [1, 100, 10**6])
def test_a_sheet_that_openpyxl_cuts_in_silence_is_an_error(tmp_path, fill, scratch, monkeypatch, lost):
    def cut_and_save(book, file, save=openpyxl.Workbook.save):
        (sheet,) = scratch.iterdir()
        sheet.write_bytes(sheet.read_bytes()[:-lost])
        save(book, file)

    source = source_of(tmp_path, fill, 5)
    monkeypatch.setattr(openpyxl.Workbook, "save", cut_and_save)
    with pytest.raises(OSError, match="does not read back whole"):
        fill(source, {}, "out.xlsx")
    assert not (tmp_path / "out.xlsx").exists()


def test_a_workbook_cut_at_any_byte_is_an_error(tmp_path, fill, monkeypatch):
    def close_and_cut(archive, close=zipfile.ZipFile.close):
        file = archive.fp
        close(archive)
        if file and archive.mode == "w":
            file.truncate(100)

    source = source_of(tmp_path, fill, 3, ".xlsx")
    whole = Path(source).read_bytes()
    for size in range(len(whole)):
        with pytest.raises(OSError, match="does not read back whole"):
            writing._check_written(io.BytesIO(whole[:size]), source.part)
    monkeypatch.setattr(zipfile.ZipFile, "close", close_and_cut)
    with pytest.raises(OSError, match="does not read back whole"):
        fill(source, {}, "out.xlsx")


def test_parquet_cut_at_any_byte_is_an_error():
    table, file = pa.table({"x": [1.5, 2.5]}), io.BytesIO()
    writer = ParquetWriter(file, table.schema, Storage())
    writer.write(table)
    writer.close()
    writer.check()
    for size in reversed(range(len(file.getvalue()))):
        file.truncate(size)
        with pytest.raises(OSError, match="does not read back whole"):
            writer.check()


def test_rows_that_arrow_drops_in_silence_are_an_error(tmp_path, fill, monkeypatch):
    source = source_of(tmp_path, fill, 3)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", lambda writer, table: None)
    with pytest.raises(OSError, match="reads back with 0 of its 4 rows"):
        fill(source, {}, "out.parquet")
    assert not (tmp_path / "out.parquet").exists()
