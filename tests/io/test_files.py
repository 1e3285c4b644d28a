"""The file layer alone: the tests choose the filled values, so no model is fitted."""

import csv
import io
import resource
import subprocess
import sys
from datetime import UTC, date, datetime, time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.texts import column, opened
from vadfast.io import readers, writers
from vadfast.io.options import ReadOptions

CLEAN = "city,size,count\nKöln,1.5,10\nParis,,20\n,3.25,\n"
VALUES = {"city": ["Köln", "Paris", None], "size": [1.5, None, 3.25], "count": [10, 20, None]}
FILLS = {"city": "Köln", "size": 2.5, "count": 15}
FILLED = "city,size,count\nKöln,1.5,10\nParis,2.5,20\nKöln,3.25,15\n"

DIALECTS = {
    "plain": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "no last line end": lambda text: text[:-1],
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "padding": lambda text: text.replace(",", ",  "),
    "all quoted": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "padded and quoted": lambda text: '"' + text.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "empty columns and rows": lambda text: text.replace("\n", ",,\n") + ",,,,\n,,,,\n",
}


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_a_dialect_is_read_and_kept(read, fill, dialect):
    source = read(dialect(CLEAN))
    assert source.table.to_pydict() == VALUES
    assert fill(source, FILLS).decode() == dialect(FILLED)


@pytest.mark.parametrize(
    "title", ["Survey\n\n", "Survey,,\n,,\n", "# from: a, b\n# by: c\n", "\ufeffsep=,\n"]
)
def test_a_title_is_skipped_and_kept(read, fill, title):
    with pytest.warns(UserWarning, match="--skip"):
        source = read(title + CLEAN)
    assert source.table.to_pydict() == VALUES
    assert fill(source, FILLS).decode() == title + FILLED


def test_a_title_as_wide_as_the_table_needs_the_flag(read):
    text = "made,by,us\n" + CLEAN
    with pytest.raises(ValueError, match=r"line 2 looks like labels.*'size'.*--skip 1 if"):
        read(text)
    assert read(text, skip=1).table.to_pydict() == VALUES


def test_decimal_commas_in_every_cell_are_not_separators(read):
    assert read("a;b\n1,5;2,5\n3,5;4,5\n").table.to_pydict() == {"a": [1.5, 3.5], "b": [2.5, 4.5]}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_needs_the_flag_and_is_kept(read, fill, encoding):
    with pytest.raises(ValueError, match=r"not utf-8 text.*--encoding"):
        read(CLEAN.encode(encoding))
    assert fill(read(CLEAN.encode(encoding), encoding=encoding), FILLS) == FILLED.encode(encoding)


def test_utf_16_with_no_mark_is_little_endian(read):
    assert read(CLEAN.encode("utf-16-le"), encoding="utf-16").table == read(CLEAN).table


def test_awkward_text_is_kept_and_quoted(read, fill):
    text = 'a,b,c\r\n"x, ""y""\n\nz",5" disk,1\r\n"p" ,=1+1,\r\n,,3\r\n'
    source = read(text)
    assert source.table["a"].to_pylist() == ['x, "y"\n\nz', "p", None]
    filled = fill(source, {"a": 'x, "y"\n\nz', "b": 'new, "one"', "c": 2}).decode()
    assert filled == text.replace("+1,", "+1,2").replace(",,3", '"x, ""y""\n\nz","new, ""one""",3')


@pytest.mark.parametrize("delimiter", ",;\t |^]\\")
def test_cells_are_found_as_the_csv_module_wrote_them(read, fill, delimiter):
    random = np.random.default_rng(0)
    letters = ["a", "ö", '"', " ", "\r", "\n", delimiter]
    rows = [[f"a{''.join(random.choice(letters, 3))}b" for _ in range(3)] for _ in range(200)]
    text = io.StringIO()
    for row in [["x", "y", "z"], *rows]:
        quoting = random.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]).item()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerow(row)
    source = read(text.getvalue(), delimiter=delimiter, kinds=dict.fromkeys("xyz", "passthrough"))
    assert [list(row.values()) for row in source.table.to_pylist()] == rows
    assert fill(source, {}).decode() == text.getvalue()


def test_a_stray_carriage_return_is_a_blank_line(read, fill):
    text = "a,b\r\n1,2\r\n\r,3\r\n"
    assert fill(read(text), {"a": 5}).decode() == text.replace(",3", "5,3")


def test_blank_lines_in_one_column_are_gaps(read, fill):
    with pytest.warns(UserWarning, match="one column|empty row"):
        source = read("x\r\n1\r\n\r\n3\r\n\r\n")
    assert fill(source, {"x": 2}) == b"x\r\n1\r\n2\r\n3\r\n\r\n"


def test_a_row_of_totals_is_not_data(read, fill):
    with pytest.warns(UserWarning, match="line 5 holds totals"):
        source = read(CLEAN + "Total,4.75,\n")
    assert fill(source, FILLS).decode() == FILLED + "Total,4.75,\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3 does not have the 3 cells"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 does not have the 2 cells"),
        ("a,b\n1,2\n,,5\n6,7\n", "line 3 does not"),
        ("a,b\nx,y,z\nx,q,r\ns,t,u\n", "line 2 does not"),
        ("a,b\n1,2,\n3,4,\n5,6,\n", "line 2 does not"),
        ("a,b,c\nx\np,q,r\ns,t,u\n", "line 2 does not"),
        ("a,b\n" + "1,2\n" * 3000 + "3\n", "line 3002 does not"),
        ('a,b\n1,"x\n2,y\n3,z\n', "line 2 .* stray quote"),
        ('a,b\n1,2\n3,"x""', "line 3 .* stray quote"),
        ('a,b\n1,"x"y\n2,z\n', "line 2 .* stray quote"),
        ("a,b,a\n1,2,3\n", "2 columns are named 'a'"),
        ("1,2.5,x\n3,4.5,y\n", "line 1 looks like data.*--no-header.*--skip 0"),
        ("a,b\n", "no rows"),
        ("\n", "no table"),
    ],
    ids=lambda text: text[:24],
)
def test_a_broken_table_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_names(read):
    names = ['a"; DROP TABLE t', "<script>", "x", "X"]
    source = read('"a""; DROP TABLE t",<script>, x ,X\n1,2,3,4\n', "it's [a]*?.csv")
    assert source.table.column_names == names
    assert read(",a\n0,5\n").table.column_names == ["Unnamed: 0", "a"]
    assert read("0,1\n5,6\n").table.to_pydict() == {"0": [5], "1": [6]}
    assert read("5,6\n", header=False).table.to_pydict() == {"0": [5], "1": [6]}
    assert read("2019,2020\n5,6\n", skip=0).table.column_names == ["2019", "2020"]


def test_gaps_in_numbers(read):
    gaps = ["NA", "N/A", "NaN", "null", ".", "", " ", "?", "#N/A", "nan", "Null", "-200", "-200,0", "-2e2"]
    assert read(column("1,5", *gaps), na=["-200"]).table["x"].to_pylist() == [1.5] + [None] * len(gaps)
    assert read(column("1", "-200.0"), na=["-200,0"]).table["x"].to_pylist() == [1, None]


def test_gaps_in_text(read):
    source = read(column("None", "Na", "Most", "NA", " ?", "", "unknown"), na=["unknown"])
    assert source.table["x"].to_pylist() == ["None", "Na", "Most"] + [None] * 4


def test_na_among_two_letter_codes_needs_a_flag(read):
    text = column("DE", "NA", "FR", "")
    with pytest.raises(ValueError, match=r"row 2 .*--na NA or --not-na NA"):
        read(text)
    assert read(text, na=["NA"]).table["x"].null_count == 2
    assert read(text, not_na=["NA"]).table["x"].to_pylist() == ["DE", "NA", "FR", None]


@pytest.mark.parametrize("stray", ["twelve", "inf", "(3", "-3-", "~5", "5%", "-", "#DIV/0!", "--3"])
def test_a_stray_among_numbers_is_named(read, stray):
    text = column("1", "2", stray, "4")
    with pytest.raises(
        ValueError, match=r"column 'x', row 3 \(line 4\): .*--na .*--kind x=category"
    ) as error:
        read(text)
    assert repr(stray) in str(error.value)
    assert read(text, na=[stray]).table["x"].to_pylist() == [1, 2, None, 4]
    assert read(text, kinds={"x": "category"}).table["x"].to_pylist() == ["1", "2", stray, "4"]


def test_categories_that_differ_only_in_case_get_a_warning(read):
    with pytest.warns(UserWarning, match="both 'male' and 'Male'"):
        assert read(column("male", "Male")).table["x"].to_pylist() == ["male", "Male"]


def test_many_words_among_numbers_make_text_with_a_warning(read):
    with pytest.warns(UserWarning, match="mixes numbers with text"):
        assert read(column(*"12345", *"abcd")).table["x"].type == pa.large_string()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "-", "-", "-", "2.5"], "numbers with text such as '-'"),
        (["2024-01-01", "-", "-", "-", "2024-01-02"], "dates with text such as '-'"),
        (["1.5", "05", "2.5", "12"], "numbers with text such as '05'"),
    ],
)
def test_values_never_become_text_silently(read, cells, message):
    with pytest.warns(UserWarning, match=message):
        assert read(column(*cells)).table["x"].to_pylist() == cells


def test_one_column_with_decimal_commas(read):
    with pytest.warns(UserWarning, match="one column"):
        assert read("x\n1,5\n2,25\nNA\n3,5\n").table.to_pydict() == {"x": [1.5, 2.25, None, 3.5]}


def test_an_array_that_pandas_saved_with_its_index(read):
    assert read(",0,1\n0,1.5,2\n1,,3\n").table.column_names == ["Unnamed: 0", "0", "1"]


def test_booleans_that_pandas_saved_as_floats(read, fill):
    source = read(column("1.0", "", "0.0"), kinds={"x": "boolean"})
    assert fill(source, {"x": True}).decode() == column("1.0", "1.0", "0.0")


def test_an_accented_letter_has_one_form(read):
    assert read(column("\u00f6", "o\u0308")).table["x"].to_pylist() == ["\u00f6"] * 2


@pytest.mark.parametrize(
    ("cells", "values", "new", "spelled"),
    [
        (["1.50", "900.00"], [1.5, 900], 12.3456, "12.35"),
        (["1.50", "900.00"], [1.5, 900], 12.0, "12.00"),
        (["1.50", "900.00"], [1.5, 900], -0.001, "0.00"),
        (["2", "900,5"], [2, 900.5], 40.0, "40"),
        (["0.1", "0.2"], [0.1, 0.2], 0.14567, "0.1457"),
        (["22.0", "38.0"], [22, 38], 30.0, "30.0"),
        (["1.5e-9", "2.5E-9"], [1.5e-9, 2.5e-9], 1.23456e-9, "1.2346e-09"),
        (["9007199254740993", "+1"], [2**53 + 1, 1], -7, "-7"),
        (["1,234.5", "7"], [1234.5, 7], 1234567.25, "1,234,567.2"),
        (["1.234,5", "7"], [1234.5, 7], 2000.5, "2.000,5"),
        (["1\u00a0234", "\u22127"], [1234, -7], 2000, "2\u00a0000"),
        (["$1,200.00", "-$5.00", "$-6.00"], [1200, -5, -6], -1500.0, "-$1,500.00"),
        (["12,5 €", "900 €"], [12.5, 900], 3.5, "3,5 €"),
        (["5%", "80%"], [5, 80], 40, "40%"),
        (["5 kg", "80 kg"], [5, 80], 40, "40 kg"),
        (["01234", "20500"], ["01234", "20500"], "01234", "01234"),
        (["TRUE", "true", "TRUE"], [True] * 3, False, "FALSE"),
        (["Ko\u0308ln", " Bonn"], ["Köln", "Bonn"], "Bonn", " Bonn"),
        (["2024-01-31"], [date(2024, 1, 31)], date(2024, 2, 3), "2024-02-03"),
        (["31/01/2024", "01/02/2024"], [date(2024, 1, 31), date(2024, 2, 1)], date(2024, 2, 3), "03/02/2024"),
        (["1/31/2024"], [date(2024, 1, 31)], date(2024, 2, 3), "2/3/2024"),
        (["1/31/99"], [date(1999, 1, 31)], date(2024, 2, 3), "2/3/24"),
        (["31 Jan 2024"], [date(2024, 1, 31)], date(2024, 2, 3), "03 Feb 2024"),
        (["March 5, 2024"], [date(2024, 3, 5)], date(2024, 2, 3), "February 3, 2024"),
        (["18.00.00", "01.00.00"], [time(18), time(1)], time(7), "07.00.00"),
        (["1:30 PM"], [time(13, 30)], time(7, 5), "7:05 AM"),
        (
            ["2024-01-31T10:00:00.250", "2024-01-31T10:00:00.250", "2024-01-31"],
            [datetime(2024, 1, 31, 10, 0, 0, 250000)] * 2 + [datetime(2024, 1, 31)],
            datetime(2024, 2, 3, 4),
            "2024-02-03T04:00:00.000",
        ),
        (
            ["2024-01-31 10:00+01:00", "2024-01-31 10:00+01:00", "2024-01-31 10:00Z"],
            [datetime(2024, 1, 31, hour, tzinfo=UTC) for hour in (9, 9, 10)],
            datetime(2024, 2, 3, 4, tzinfo=UTC),
            "2024-02-03 05:00+01:00",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_filled_cell_is_spelled_like_its_column(read, fill, cells, values, new, spelled):
    source = read(column(*cells, "NA"))
    assert source.table["x"].to_pylist() == [*values, None]
    assert fill(source, {"x": new}).decode() == column(*cells, spelled)


@pytest.mark.parametrize(
    ("cell", "flag", "options", "value"),
    [
        ("01/02/2024", "--date-format %d/%m/%Y", {"date_formats": ["%m/%d/%Y"]}, date(2024, 1, 2)),
        ("10.03.04", "--date-format %H.%M.%S", {"date_formats": ["%d.%m.%y"]}, date(2004, 3, 10)),
        ("31 janv 2024", "--date-format", {"kinds": {"x": "category"}}, "31 janv 2024"),
        ("1.234", "--decimal", {"decimal": ","}, 1234),
        ("1,234", "--decimal", {"decimal": ","}, 1.234),
    ],
)
def test_an_ambiguous_spelling_needs_a_flag(read, cell, flag, options, value):
    with pytest.raises(ValueError, match=rf"'x', row 1 \(line 2\): '{cell}'.*{flag}"):
        read(column(cell))
    assert read(column(cell), **options).table["x"].to_pylist() == [value]


def test_other_columns_settle_a_spelling(read):
    row = read("a;b;c;d\n1.234;0,5;01/02/2024;31/01/2024\n").table.to_pylist()[0]
    assert (row["a"], row["c"]) == (1234, date(2024, 2, 1))
    assert read("a,b\n1.234,5\n").table["a"].to_pylist() == [1.234]
    assert read("a,b\n1.234,0.5\n2,1\n").table["a"].to_pylist() == [1.234, 2]
    with pytest.raises(ValueError, match=r"'1,360'.*--decimal"):
        read("a;b\n1,360;0,5\n968;2\n")
    with pytest.warns(UserWarning, match="'a' is read with decimal commas, but 'b' with points"):
        read("a;b\n1,5;2.5\n")


def test_a_date_format_is_held_to(read):
    assert read(column("20240131"), date_formats=["%Y%m%d"]).table["x"].to_pylist() == [date(2024, 1, 31)]
    with pytest.raises(ValueError, match="'31/02/2024' is not a date"):
        read(column("31/01/2024", "31/02/2024", "01/03/2024"))
    with pytest.raises(ValueError, match="'1/31/2024' is not a date of the form %d/%m/%Y"):
        read(column("1/2/2024", "1/31/2024"), date_formats=["%d/%m/%Y"])


def test_a_models_kinds_decide(read):
    schema = {"code": "category", "size": "number", "ok": "boolean"}
    source = read("code,size,ok,extra\n7,3,Yes,1/2/2024\n", schema=schema)
    assert source.table.to_pylist() == [{"code": "7", "size": 3.0, "ok": True, "extra": "1/2/2024"}]
    assert source.table["size"].type == pa.float64()


def test_formats_convert(read, fill, tmp_path):
    source = read(CLEAN)
    assert fill(source, FILLS, "out.TSV").decode() == FILLED.replace(",", "\t")
    parquet = read(fill(source, {}, "out.parquet"), "in.parquet")
    assert parquet.table.to_pydict() == VALUES
    assert fill(parquet, FILLS).decode() == FILLED
    with pytest.raises(ValueError, match="'city' is not numbers"):
        writers.check_holds([Path("out.npy")], source)


def test_parquet_keeps_its_types_and_unfilled_markers(fill, tmp_path):
    columns = {
        "x": pa.array([-99.9, 1.5], pa.float32()),
        "id": pa.array([2**53 + 1, -200]),
        "kind": pa.array(["a", "?"]).dictionary_encode(),
        "tags": [[1], None],
    }
    table = pa.table(columns, metadata={"by": "us"})
    pq.write_table(table, tmp_path / "in.parquet")
    source = opened(tmp_path / "in.parquet", na=["-99.9", "-200", "?"])
    assert [column.null_count for column in source.table.columns] == [1] * 4
    fill(source, {"x": 2.0}, "out.parquet")
    result = pq.read_table(tmp_path / "out.parquet")
    assert result.to_pydict() == table.to_pydict() | {"x": [2.0, 1.5]}
    assert result.schema.types[:3] == table.schema.types[:3]
    assert result.schema.metadata == {b"by": b"us"}
    with pytest.raises(ValueError, match=r"'tags'.*only a \.parquet"):
        writers.check_holds([Path("out.csv")], source)


def test_a_folder_keeps_codes_and_takes_no_type_from_an_empty_column(tmp_path):
    days = {"_id=3000000000/zip=01234": pa.nulls(1, pa.float64()), "_id=1/zip=1234": [date(2024, 1, 31)]}
    for folder, day in days.items():
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table({"day": day}), tmp_path / folder / "a=b.parquet")
    assert opened(tmp_path).table.to_pylist() == [
        {"day": date(2024, 1, 31), "_id": 1, "zip": "1234"},
        {"day": None, "_id": 3_000_000_000, "zip": "01234"},
    ]


def test_a_large_row_group_is_not_held_whole(tmp_path):
    table = pa.table({"x": np.random.default_rng(0).random(1 << 23)})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=len(table), use_dictionary=False)
    before = pa.total_allocated_bytes()
    batches = readers.read(tmp_path / "in.parquet", ReadOptions()).batches()
    assert max(pa.total_allocated_bytes() - before for _ in batches) < table.nbytes / 2


def test_writing_an_array_does_not_wait_for_arrow():
    script = "import sys, vadfast.io.npy, vadfast.io.outputs; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == 0


@pytest.mark.parametrize("dtype", ["float16", "float32", ">f8", "int16"])
def test_npy_keeps_its_type(fill, tmp_path, dtype):
    np.save(tmp_path / "in.npy", np.array([[1, -200], [3, 4]], dtype))
    source = readers.read(tmp_path / "in.npy", ReadOptions(na=["-200"]))
    fill(source, {"1": np.dtype(dtype).type(2)}, "out.npy")
    result = np.load(tmp_path / "out.npy")
    assert (result.tolist(), result.dtype.name) == ([[1, 2], [3, 4]], np.dtype(dtype).name)


@pytest.mark.parametrize("name", ["in.npy", "in.parquet"])
@pytest.mark.parametrize("content", ["", CLEAN], ids=["empty", "text"])
def test_a_damaged_file_is_named(read, name, content):
    with pytest.raises(ValueError, match=f"{name}: it is damaged"):
        read(content, name)


@pytest.mark.parametrize("name", ["old.csv", "old.parquet", "old.npy"])
def test_a_write_that_runs_out_of_room_leaves_the_old_file(read, fill, tmp_path, name):
    source = read(column(*range(500)))
    (tmp_path / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large|written"):
            fill(source, {}, name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / name).read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
