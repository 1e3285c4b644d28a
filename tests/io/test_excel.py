"""Excel workbooks."""

import re
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.styles import Font

from tests.io.filling import impute, tiny_fit
from vadfast.io import compression, writers
from vadfast.io.excel import writing
from vadfast.io.options import ReadOptions
from vadfast.io.readers import read

SHEET = "xl/worksheets/sheet1.xml"
HEADER = ["size", "zip", "day", "ok", "at", "note"]


def rows():
    data = [
        [row + 0.25, ("10115", "20095")[row % 2], date(2024, 1, 1 + row), row % 2 == 0, time(row), "'=1+1"]
        for row in range(20)
    ]
    for place in range(len(HEADER)):
        data[place + 1][place] = None
    data[10][0], data[11][0] = "#DIV/0!", "NA"
    return data


def workbook(path, lines, change=lambda book: None):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    change(book)
    book.save(path)
    return path


def parts(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, change):
    old = parts(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in old.items():
            archive.writestr(name, change(data.decode()) if name == SHEET else data)


def values(path, sheet=None):
    book = openpyxl.load_workbook(path)
    return [list(row) for row in (book[sheet] if sheet else book.active).values]


def unnumbered(xml):
    """As programs write it that leave out the rows' numbers, and use a prefix."""
    return re.sub(r"<(/?)(?=\w)", r"<\1x:", re.sub(r'<row r="\d+"', "<row", xml)).replace(
        "xmlns=", "xmlns:x="
    )


@pytest.mark.parametrize("change", [str, unnumbered, lambda xml: re.sub(r'ref="A1:\w+"', 'ref="A1"', xml)])
def test_fills_have_the_type_and_format_of_their_column(tmp_path, change):
    rewrite(source := workbook(tmp_path / "in.xlsx", [HEADER, *rows()]), change)
    assert impute(source, tmp_path / "out.xlsx", "--kind", "zip=category") == 0
    _, *after = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    for column, type in zip(zip(*after, strict=True), ["n", "s", "d", "b", "d", "s"], strict=True):
        assert {(cell.data_type, cell.number_format) for cell in column} == {(type, column[0].number_format)}
        assert None not in [cell.value for cell in column]
    assert date(2023, 1, 1) < after[3][2].value.date() < date(2025, 1, 1)


def test_all_else_in_the_workbook_is_kept_byte_for_byte(tmp_path, capsys):
    def decorate(book):
        book.active["A3"].font = Font(bold=True)
        book.create_sheet("Notes").append(["=Sheet!A4"])

    lines = [["Sales"], [], HEADER, *rows()[:8], [], *rows()[8:], ["Total", 5]]
    source = workbook(tmp_path / "in.xlsx", lines, decorate)
    rewrite(source, lambda xml: xml.replace("<v>0.25</v>", "<f>0.1+0.2</f><v>0.30000000000000004</v>"))
    before, old = parts(source), values(source)
    assert impute(source, source) == 0
    assert "sheet 'Sheet' is read, and not 'Notes'" in capsys.readouterr().err
    after, new = parts(source), values(source)
    assert b"<f>0.1+0.2</f><v>0.30000000000000004</v>" in after.pop(SHEET)
    assert after == {name: data for name, data in before.items() if name != SHEET}
    assert (new[:3], new[-1]) == (old[:3], old[-1])
    for old_row, new_row in zip(old[3:-1], new[3:-1], strict=True):
        assert None not in new_row
        assert all(a == b or a in (None, "#DIV/0!", "NA") for a, b in zip(old_row, new_row, strict=True))


def test_dates_counted_from_1904_are_filled_in_that_system(tmp_path):
    epoch = openpyxl.utils.datetime.CALENDAR_MAC_1904
    source = workbook(tmp_path / "in.xlsx", [HEADER, *rows()], lambda book: setattr(book, "epoch", epoch))
    assert impute(source, tmp_path / "out.xlsx") == 0
    assert values(tmp_path / "out.xlsx")[4][2].year in (2023, 2024)


def test_a_formula_is_never_overwritten(tmp_path, capsys):
    source = workbook(tmp_path / "in.xlsx", [HEADER, *rows()], lambda book: book.active.cell(3, 1, "=NA()"))
    assert impute(source, tmp_path / "out.xlsx") == 0
    assert "1 gap(s), from cell A3, hold formulas" in capsys.readouterr().err
    assert values(tmp_path / "out.xlsx")[2][0] == "=NA()"


def test_a_sheet_is_picked_by_name(tmp_path, capsys):
    def add(book):
        sheet = book.create_sheet("Data")
        for line in [HEADER, *rows()]:
            sheet.append(line)

    source = workbook(tmp_path / "in.xlsx", [["Read me"]], add)
    assert impute(source, tmp_path / "out.xlsx", "--sheet", "Data") == 0
    assert None not in values(tmp_path / "out.xlsx", "Data")[2]
    assert impute(source, tmp_path / "out.xlsx", "--sheet", "data") == 1
    assert "no sheet 'data', only 'Sheet', 'Data'" in capsys.readouterr().err


def test_a_number_is_never_in_doubt_as_a_text_files_would_be(tmp_path):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], [968, "a"], [1.365, "b"]])
    assert next(read(source, ReadOptions()).batches())["x"].to_pylist() == [968, 1.365]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda book: book.active.merge_cells("B2:B3"), "cells B2:B3 are merged"),
        (lambda book: book.active.cell(9, 1, "ten"), r"column 'size', row 8 \(line 9\): 'ten'"),
        (lambda book: book.active.cell(100_000, 16_000, 1), "more than 20,000,000 cells by row 100,000"),
    ],
)
def test_a_sheet_that_could_be_misread_is_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        read(workbook(tmp_path / "in.xlsx", [HEADER, *rows()], change), ReadOptions())


def test_a_workbook_that_expands_too_far_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_HARMLESS_BYTES", 10**6)
    rewrite(source := workbook(tmp_path / "in.xlsx", [HEADER]), lambda xml: "<" * 10**7)
    with pytest.raises(ValueError, match="200 times its size"):
        read(source, ReadOptions())


def test_a_new_workbook_changes_no_value_and_holds_no_formula(tmp_path):
    columns = {
        "=x": [0.1 + 0.2, None],
        "text": ["=1+1", " a\x01\r\n_x0041_ "],
        "id": [10**15 + 1, 7],
        "day": [date(1899, 1, 1), date(2024, 2, 29)],
        "zoned": [datetime(2020, 1, 1, tzinfo=UTC)] * 2,
        "span": [timedelta(hours=30)] * 2,
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert impute(tmp_path / "in.parquet", tmp_path / "out.xlsx") == 0
    assert b"<f" not in parts(tmp_path / "out.xlsx")[SHEET]
    header, first, second = values(tmp_path / "out.xlsx")
    assert header == list(columns)
    zoned = "2020-01-01 00:00:00.000000Z"
    assert first == [0.1 + 0.2, "=1+1", str(10**15 + 1), "1899-01-01", zoned, timedelta(hours=30)]
    assert second[2:4] == [7, datetime(2024, 2, 29)]
    assert impute(tmp_path / "out.xlsx", tmp_path / "back.csv") == 0
    assert pd.read_csv(tmp_path / "back.csv")["text"].tolist() == columns["text"]


def test_a_table_that_no_sheet_holds_is_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "in.csv").write_text(f"x,text\n1,a\n,{'b' * 40_000}\n2,a\n")
    assert impute(tmp_path / "in.csv", tmp_path / "out.xlsx") == 1
    assert "cell B3 would hold 40,000 characters" in capsys.readouterr().err
    monkeypatch.setattr(writing, "MOST_ROWS", 3)
    assert impute(tmp_path / "in.csv", tmp_path / "out.xlsx") == 1
    assert "has 3 rows and 2 columns, and a sheet holds 2" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def new_workbook(tmp_path, fill, column):
    pq.write_table(pa.table({"x": column, "y": range(len(column))}), tmp_path / "in.parquet")
    fill(read(tmp_path / "in.parquet", ReadOptions()), {}, "out.xlsx")
    return tmp_path / "out.xlsx"


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ([0.1 + 0.2, 5e-324, 1.7976931348623157e308, 2.0**53 + 2, None], None),
        ([True, None, False], None),
        (["=A1", "#N/A", "#REF!", "007", "TRUE", " a\t\n", "<&>", "\U0001f600" * 16_383], None),
        ([datetime(1900, 3, 1), datetime(9999, 12, 31, 23, 59, 59, 999_000)], None),
        ([time(0), time(23, 59, 59, 999_000)], None),
        ([timedelta(hours=-1), timedelta(microseconds=1500)], [timedelta(hours=-1), "1500 us"]),
        ([float("inf"), float("nan")], ["inf", None]),
        ([10**15 - 1, -(2**63)], [10**15 - 1, str(-(2**63))]),
        ([Decimal("0.10"), Decimal("12345678901234.56")], [0.1, "12345678901234.56"]),
        ([date(1900, 2, 28), date.min], ["1900-02-28", "0001-01-01"]),
    ],
)
def test_a_new_cell_is_exact_or_is_text(tmp_path, fill, column, cells):
    _, *found = openpyxl.load_workbook(new_workbook(tmp_path, fill, column)).active["A"]
    assert [cell.value for cell in found] == (cells or column)
    assert not {cell.data_type for cell in found} & {"f", "e"}


def test_control_characters_come_back_from_a_new_workbook(tmp_path, fill):
    texts = [f"a{chr(code)}b" for code in (*range(1, 32), 0xFFFE, 0xFFFF)]
    texts += ["_x000D_", "_x005F_x0041_", "_x000D\rb", "\x01" * 32_767]
    assert columns(new_workbook(tmp_path, fill, texts))["x"] == texts


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"x": ["a", None, "\U0001f600" * 16_384]}, "cell A4 would hold 32,768 characters"),
        ({"x": pa.array(["a" * 32_768]).dictionary_encode()}, "cell A2 would hold"),
        ({"x": [1], "y" * 32_768: [1]}, "cell B1 would hold"),
        ({"x": pa.nulls(1_048_576, pa.int8())}, "has 1,048,576 rows"),
        ({f"x{place}": [1] for place in range(16_385)}, "16,385 columns"),
    ],
)
def test_what_no_sheet_holds_is_refused_before_the_fit(tmp_path, table, message):
    pq.write_table(pa.table(table), tmp_path / "in.parquet")
    with pytest.raises(ValueError, match=message):
        writers.check_holds([tmp_path / "out.xlsx"], read(tmp_path / "in.parquet", ReadOptions()))


@pytest.mark.parametrize("name", ["in.xlsx", "in.csv"])
def test_a_sheet_may_be_larger_than_a_plain_zip_archive_allows(tmp_path, fill, monkeypatch, name):
    workbook(tmp_path / "in.xlsx", [["x", "y"], [1, 5], [2, None], [3, 7]])
    (tmp_path / "in.csv").write_text("x,y\n1,5\n2,\n3,7\n")
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    fill(read(tmp_path / name, ReadOptions()), {"y": 6}, "out.xlsx")
    with zipfile.ZipFile(tmp_path / "out.xlsx") as archive:
        assert archive.getinfo(SHEET).extract_version == zipfile.ZIP64_VERSION
    assert values(tmp_path / "out.xlsx")[1:] == [[1, 5], [2, 6], [3, 7]]


def columns(path, **options):
    return next(read(path, ReadOptions(**options)).batches()).to_pydict()


@pytest.mark.filterwarnings("ignore:column 'text' is read with decimal commas")
@pytest.mark.parametrize("text", ["a", "Flat 3,4", "1,25"])
def test_text_elsewhere_puts_no_number_in_doubt(tmp_path, text):
    lines = [["x", "y", "text"], [968, 1, text], [1.365, 2, text], [2.125, 3, text]]
    assert columns(workbook(tmp_path / "in.xlsx", lines))["x"] == [968, 1.365, 2.125]


def test_a_number_among_text_with_decimal_commas_is_not_multiplied(tmp_path):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], ["1,5", 1], [1.365, 2], ["2,75", 3]])
    with pytest.raises(ValueError, match="column 'x'"):
        columns(source)
    assert columns(source, decimal=",")["x"] == [1.5, 1.365, 2.75]


def test_a_fill_among_text_with_thousands_marks_is_not_divided(tmp_path):
    lines = [["x", "y"], [None, 0.5], ["1,500", 1.5], *([1400 + row, row + 0.5] for row in range(20))]
    assert impute(workbook(tmp_path / "in.xlsx", lines), tmp_path / "out.xlsx") == 0
    assert 1000 < values(tmp_path / "out.xlsx")[1][0] < 2000


@pytest.mark.parametrize("saved", ["<v />", "<v>0</v>"])  # by openpyxl, and by XlsxWriter
def test_formulas_that_were_never_calculated_are_gaps_with_a_warning(tmp_path, saved):
    lines = [["x", "y"], [1, 5], [2, "=A3*2"], [3, 7], ["=SUM(A2:A4)", "=SUM(B2:B4)"]]
    rewrite(source := workbook(tmp_path / "in.xlsx", lines), lambda xml: re.sub("<v ?/>|<v></v>", saved, xml))
    with pytest.warns(UserWarning, match=r"1 formula\(s\), from cell B3, have never been calculated"):
        assert columns(source) == {"x": [1, 2, 3], "y": [5, None, 7]}


@pytest.mark.parametrize("formula", ["SUM(B2:B4)", "AVERAGE($B$2:$B$4)", "SUBTOTAL(109,Frame0[y])"])
def test_a_total_with_no_label_is_not_taken_for_data(tmp_path, formula):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], [1, 5], [2, 6], [3, 7], [None, 18]])
    rewrite(source, lambda xml: xml.replace("<v>18", f"<f>{formula}</f><v>18"))
    with pytest.raises(ValueError, match=r"row 5 has a formula.*--summary-rows"):
        columns(source)
    assert columns(source, summary_rows=1)["y"] == [5, 6, 7]
    rewrite(source, lambda xml: xml.replace(formula, "SUM(A$2:A5)"))  # a running total is data
    assert columns(source)["y"] == [5, 6, 7, 18]


def test_a_counter_that_refers_to_its_own_column_is_no_total(tmp_path):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], *([row, "a"] for row in range(1, 5))])
    rewrite(source, lambda xml: re.sub(r"<v>([1-4])</v></c><c", r"<f>MAX(A$1:A\1)+1</f>\g<0>", xml))
    assert columns(source)["x"] == [1, 2, 3, 4]


def test_no_cell_of_an_array_formula_is_overwritten(tmp_path, capsys):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], [1, 5], [2, "#DIV/0!"], [3, 7], [4, None]])
    rewrite(source, lambda xml: xml.replace("<v>5", '<f t="array" ref="B2:B4">1/A2:A4</f><v>5'))
    assert impute(source, tmp_path / "out.xlsx") == 0
    assert "1 gap(s), from cell B3, hold formulas" in capsys.readouterr().err
    assert values(tmp_path / "out.xlsx")[4][1] is not None


def test_skip_counts_the_rows_of_the_sheet(tmp_path):
    source = workbook(tmp_path / "in.xlsx", [["Sales\nby month"], ["x", "y"], [1, 5], [2, None], [3, 7]])
    assert impute(source, tmp_path / "out.xlsx", "--skip", 1) == 0
    assert values(tmp_path / "out.xlsx")[3][1] is not None


def with_odd_cell(path, value, format, column="day", epoch=1900):
    """The cell is in row 10, and the column's gap is in another."""

    def change(book):
        book.epoch = getattr(
            openpyxl.utils.datetime, f"CALENDAR_{'MAC' if epoch == 1904 else 'WINDOWS'}_{epoch}"
        )
        book.active.cell(10, HEADER.index(column) + 1, value).number_format = format

    return workbook(path, [HEADER, *rows()], change)


def cell_xml(path, where):
    return re.search(rf'<c r="{where}".*?</c>', parts(path)[SHEET].decode())[0]


def test_a_number_among_dates_is_kept_in_every_format(tmp_path, capsys):
    source = with_odd_cell(tmp_path / "in.xlsx", 20230115, "yyyy-mm-dd")
    for suffix in ("xlsx", "csv", "parquet", "dta"):
        assert impute(source, tmp_path / f"out.{suffix}") == 0
        assert "20230115 in cell C10" in capsys.readouterr().err
    assert cell_xml(tmp_path / "out.xlsx", "C10") == cell_xml(source, "C10")
    assert 45_000 < int(re.search(r"<v>(\d+)", cell_xml(tmp_path / "out.xlsx", "C5"))[1]) < 45_600
    for load, suffix in ((pd.read_csv, "csv"), (pd.read_parquet, "parquet"), (pd.read_stata, "dta")):
        days = load(tmp_path / f"out.{suffix}")["day"].tolist()
        assert days[7:10] == ["2024-01-08", "20230115", "2024-01-10"]
        assert date.fromisoformat(days[3]).year in (2023, 2024)
    for suffix, load in (("csv", pd.read_csv), ("parquet", pd.read_parquet)):
        assert impute(source, tmp_path / f"long.{suffix}", "--draws", 2, "--long") == 0
        assert load(tmp_path / f"long.{suffix}").query("`.id` == 9")["day"].tolist() == ["20230115"] * 3
    with pytest.warns(UserWarning, match="20230115"):
        assert tiny_fit(source).impute(source)["day"][8].as_py() == "20230115"


@pytest.mark.parametrize(
    ("number", "epoch"),
    [*((each, 1900) for each in (-1, 0, 0.5, 60, 2_958_466, 1e300)), (-0.5, 1904), (2_957_004, 1904)],
)
def test_no_number_among_dates_is_changed(tmp_path, fill, number, epoch):
    source = with_odd_cell(tmp_path / "in.xlsx", number, "d/m/yy", epoch=epoch)
    with pytest.warns(UserWarning, match="in cell C10, are left out of the fit"):
        file = read(source, ReadOptions())
    for name in ("out.xlsx", "out.csv"):
        fill(file, {"day": date(2024, 2, 2)}, name)
    assert cell_xml(tmp_path / "out.xlsx", "C10") == cell_xml(source, "C10")
    days = pd.read_csv(tmp_path / "out.csv")["day"]
    assert (days[3], float(days[8])) == ("2024-02-02", number)


@pytest.mark.parametrize(
    ("number", "epoch", "day"),
    [
        (1, 1900, date(1900, 1, 1)),
        (59, 1900, date(1900, 2, 28)),
        (61, 1900, date(1900, 3, 1)),
        (2_958_465, 1900, date.max),
        (0, 1904, date(1904, 1, 1)),
        (60, 1904, date(1904, 3, 1)),
    ],
)
def test_the_first_and_last_dates_are_those_that_excel_shows(tmp_path, number, epoch, day):
    assert columns(with_odd_cell(tmp_path / "in.xlsx", number, "d/m/yy", epoch=epoch))["day"][8] == day


@pytest.mark.parametrize("number", [20230115, 0])
def test_a_number_among_dates_can_be_named_a_gap(tmp_path, number):
    source = with_odd_cell(tmp_path / "in.xlsx", number, "d/m/yy")
    assert columns(source, na=[str(number)])["day"][7:9] == [date(2024, 1, 8), None]


@pytest.mark.parametrize("days", [1, 1.0625, -0.25, 830, 1e9])
def test_a_time_outside_the_day_makes_its_column_durations(tmp_path, fill, days):
    source = with_odd_cell(tmp_path / "in.xlsx", days, "h:mm", "at")
    with pytest.warns(UserWarning, match="in cell E10 is no date or time of day"):
        file = read(source, ReadOptions())
    assert next(file.batches())["at"].to_pylist()[6:9] == [0.25, pytest.approx(7 / 24), days]
    fill(file, {"at": 0.5}, "out.xlsx")
    assert cell_xml(tmp_path / "out.xlsx", "E10") == cell_xml(source, "E10")
    assert cell_xml(tmp_path / "out.xlsx", "E7") == cell_xml(source, "E14").replace("E14", "E7")


@pytest.mark.parametrize(
    ("format", "number", "value"),
    [
        ("0.00 USD", 45000.123456789, 45000.123456789),
        ("[h]:mm", 1.123456789012, 1.123456789012),
        ("[$-x-systime]h:mm:ss\\ AM/PM", 0.5, time(12)),
        ("mm:ss.0", 0.5, time(12)),
        ("h:mm", 45000.5, datetime(2023, 3, 15, 12)),
    ],
)
def test_a_format_decides_what_a_number_is(tmp_path, format, number, value):
    def change(book):
        book.active["B2"].number_format = format

    assert columns(workbook(tmp_path / "in.xlsx", [["x", "y"], [1, number]], change))["y"] == [value]


def test_text_that_looks_like_an_error_is_no_gap(tmp_path):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], [1, "a"], [2, "b"], [3, "#REF!"]])
    rewrite(source, lambda xml: xml.replace(">#REF!<", ">#FIELD!<").replace(">b<", ">#REF!<"))
    assert columns(source)["y"] == ["a", "#REF!", None]


def test_a_picture_in_a_cell_is_not_overwritten(tmp_path, fill):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], [1, 5], [2, "#VALUE!"], [3, 7]])
    rewrite(source, lambda xml: xml.replace('t="e"', 't="e" vm="1"'))
    with pytest.warns(UserWarning, match="from cell B3, hold formulas or pictures"):
        fill(read(source, ReadOptions()), {"y": 6}, "out.xlsx")
    assert cell_xml(tmp_path / "out.xlsx", "B3") == cell_xml(source, "B3")


@pytest.mark.parametrize("pair", ['(<row r="2".*?</row>)(<row.*?</row>)', '(<c r="A2".*?</c>)(<c.*?</c>)'])
def test_cells_out_of_order_are_no_gaps(tmp_path, pair):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], [1, 5], [2, 6], [3, 7]])
    rewrite(source, lambda xml: re.sub(pair, r"\2\1", xml))
    assert columns(source) == {"x": [1, 2, 3], "y": [5, 6, 7]}


def test_a_row_that_is_stored_twice_is_refused(tmp_path):
    source = workbook(tmp_path / "in.xlsx", [["x", "y"], [1, 5], [2, 6]])
    rewrite(source, lambda xml: xml.replace('<row r="3"', '<row r="2"'))
    with pytest.raises(ValueError, match=r"damaged.*row 2 twice"):
        columns(source)


def test_a_strict_workbook_is_named_for_what_it_is(tmp_path):
    old = parts(source := workbook(tmp_path / "in.xlsx", [HEADER, *rows()]))
    with zipfile.ZipFile(source, "w") as archive:
        for name, data in old.items():
            usual = rb"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006"
            archive.writestr(name, re.sub(usual, rb"purl.oclc.org/ooxml/\1", data))
    with pytest.raises(ValueError, match=r"Strict Open XML.*Save it with the type Excel Workbook"):
        columns(source)


@pytest.mark.parametrize(
    ("stream", "cause"), [("Workbook", "is an .xls file"), ("EncryptedPackage", "has a password")]
)
def test_offices_older_container_is_named_for_what_it_holds(tmp_path, stream, cause):
    header = bytes.fromhex("d0cf11e0a1b11ae1").ljust(512, b"\0")
    (tmp_path / "in.xlsx").write_bytes(header + stream.encode("utf-16-le"))
    with pytest.raises(ValueError, match=f"in.xlsx: it {cause}"):
        columns(tmp_path / "in.xlsx")


def test_a_number_among_dates_is_kept_in_a_clocks_format_too(tmp_path, fill):
    source = with_odd_cell(tmp_path / "in.xlsx", 1.5, "h:mm")
    with pytest.warns(UserWarning, match="1.5 in cell C10, are left out of the fit"):
        file = read(source, ReadOptions())
    fill(file, {"day": date(2024, 2, 2)}, "out.xlsx")
    assert cell_xml(tmp_path / "out.xlsx", "C10") == cell_xml(source, "C10")
