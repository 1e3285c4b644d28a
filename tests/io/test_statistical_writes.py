"""Writes of Stata and SPSS files that fail, and those that are refused before the fit."""

import errno
import resource
import struct
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from vadfast.data import memory
from vadfast.io.options import ReadOptions
from vadfast.io.readers import read
from vadfast.io.writers import check_holds, writing

FRAME = pd.DataFrame({"a": [0.0, 1] * 4, "x": [np.nan, *np.arange(7) / 7], "town": ["Bonn", "Ulm"] * 4})
LABELS = {"variable_value_labels": {"a": {0: "no", 1: "yes"}}}


def stored(path, frame=FRAME, **options):
    write = pyreadstat.write_dta if path.suffix == ".dta" else pyreadstat.write_sav
    write(frame, path, **LABELS | options)
    return read(path, ReadOptions())


def patched(path, old, new, **options):
    stored(path, **options)
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return read(path, ReadOptions())


def rewrite(source):
    with writing(source.path, source) as write:
        for block in source.blocks():
            write(block, block.table)


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("in.dta", FRAME),
        ("in.sav", FRAME),
        ("in.sav", FRAME[["a"]]),  # its rows end with a block of compressed cells
        ("in.zsav", FRAME),
    ],
)
def test_a_write_that_is_cut_anywhere_leaves_the_old_file(tmp_path, name, frame):
    source = stored(path := tmp_path / name, frame)
    rewrite(source)
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for room in [
            *range(0, len(whole), 13),
            *range(len(whole))[-150:],
        ]:  # the end is where a buffer flushes
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            with pytest.raises(OSError, match=f"{name}: File too large") as caught:
                rewrite(source)
            assert caught.value.errno == errno.EFBIG
            assert path.read_bytes() == whole
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole), limits[1]))
        rewrite(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
@pytest.mark.parametrize(
    ("old", "new"),
    [(struct.pack("d", 1 / 7), b""), (struct.pack("d", 1 / 7), struct.pack("d", 0.5)), (b"yes", b"yea")],
    ids=["lost cell", "changed cell", "changed label"],
)
def test_a_file_that_does_not_read_back_replaces_nothing(tmp_path, monkeypatch, suffix, old, new):
    def faulty(frame, path, **options):
        write(frame, path, **options)
        path.write_bytes(path.read_bytes().replace(old, new))

    source = stored(tmp_path / f"in{suffix}")
    before, write = source.path.read_bytes(), getattr(pyreadstat, f"write_{suffix[1:]}")
    monkeypatch.setattr(pyreadstat, f"write_{suffix[1:]}", faulty)
    with pytest.raises(OSError, match="did not read back as it was written"):
        rewrite(source)
    assert source.path.read_bytes() == before


@pytest.mark.parametrize("suffix", [".dta", ".sav", ".zsav"])
def test_awkward_cells_are_not_taken_for_a_failed_write(tmp_path, fill, suffix):
    columns = {"x": [np.inf, np.nan], "spaces": ["a ", " "], "essay": ["é" * 1500, None], "none": pa.nulls(2)}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    fill(read(tmp_path / "in.parquet", ReadOptions()), {}, f"out{suffix}")
    assert read(tmp_path / f"out{suffix}", ReadOptions()).variables["essay"].stored[0].as_py() == "é" * 1500


@pytest.mark.parametrize(
    "options", [{"missing_ranges": {"x": [-77]}}, {"variable_value_labels": {"x": {-77: "not asked"}}}]
)
def test_a_code_that_is_the_empty_cell_is_a_loss(tmp_path, fill, options):
    codes = struct.pack("d", -77), struct.pack("d", -sys.float_info.max)
    source = patched(tmp_path / "in.sav", *codes, **options)
    with pytest.warns(UserWarning, match="will lack the whole labels or missing codes for 'x'"):
        fill(source, {"x": 0.5}, "out.sav")
    assert sum(read(tmp_path / "out.sav", ReadOptions()).gap_counts()) == 0


def test_text_with_the_format_of_a_number_is_written(tmp_path, fill):
    fill(patched(tmp_path / "in.sav", bytes([0, 4, 1, 0]), bytes([2, 8, 5, 0])), {}, "in.sav")
    assert pyreadstat.read_sav(tmp_path / "in.sav")[0]["town"].tolist() == FRAME["town"].tolist()


@pytest.mark.parametrize(
    ("suffix", "text", "fault"),
    [(".dta", "a\0b", "a NUL"), (".sav", "é" * 17_000, "over")],
    ids=["NUL", "essay"],
)
def test_text_that_the_format_would_cut_is_refused_before_the_fit(tmp_path, suffix, text, fault):
    pq.write_table(pa.table({"x": [0.5, None], "note": ["a", text]}), tmp_path / "in.parquet")
    with pytest.raises(ValueError, match=f"column 'note', row 2 holds {fault}"):
        check_holds([tmp_path / f"out{suffix}"], read(tmp_path / "in.parquet", ReadOptions()))


def test_what_the_library_reads_but_does_not_write_is_refused_before_the_fit(tmp_path):
    two_codes, a_range = struct.pack("4i", 2, 4, 0, 2), struct.pack("4i", 2, 4, 0, -2)
    source = patched(tmp_path / "in.sav", two_codes, a_range, missing_ranges={"town": ["A", "C"]})
    with pytest.raises(ValueError, match=r"cannot write 'town' to a \.sav file \(missing_ranges"):
        check_holds([tmp_path / "out.sav"], source)


def test_a_table_that_could_not_be_read_back_is_refused_before_the_fit(tmp_path, monkeypatch):
    pq.write_table(pa.table({"x": np.zeros(2000)}), tmp_path / "in.parquet")
    source = read(tmp_path / "in.parquet", ReadOptions())
    monkeypatch.setattr(memory, "memory_of", lambda device: 50_000)
    with pytest.raises(MemoryError, match=r"a \.dta file needs .* Write Parquet or CSV"):
        check_holds([tmp_path / "out.dta"], source)
