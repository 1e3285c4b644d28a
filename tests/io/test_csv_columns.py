"""Columns of text as other tools write them: lists of answers, compact dates, accounts and formulas."""

import io
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from tests.io.texts import column
from vadfast.io.csv import dates


def survey(*cells, delimiter=",", other="7"):
    """A file whose column x has these cells in quotes."""
    return f"n{delimiter}x\n" + "".join(f'{other}{delimiter}"{cell}"\n' for cell in cells)


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (["1,2", "3"], ","),
        (["1,10", "3", "2"], ","),
        (["2,1", "1", "3,2"], ","),
        (["0,1", "0", "1"], ","),
        (["1,2", "3", "-9", "0", "99"], ","),
        (["1,2", "3"], "\t"),
        (["1,2", "2", "1,3", "3"], ";"),
    ],
)
def test_answers_that_could_be_decimals_need_a_flag(read, cells, delimiter):
    text = survey(*cells, delimiter=delimiter)
    with pytest.raises(ValueError, match=r"column 'x'.*select-all.*--decimal , .*--decimal \. .*x=category"):
        read(text)
    for options in ({"decimal": "."}, {"kinds": {"x": "category"}}):
        assert read(text, **options).table["x"].to_pylist() == cells
    assert read(text, decimal=",").table["x"].to_pylist() == [float(each.replace(",", ".")) for each in cells]


@pytest.mark.parametrize(
    "cells",
    [
        ["1,2,3", "1,2", "3"],
        ["1;2", "1", "2", "3"],
        ["1, 2", "2"],
        ["1 3", "3"],
        ["1|10", "10"],
        ["1;2;", "2;"],
        ["1,2", "2", "2,3", "3"],
        ["101,102", "102", "101"],
    ],
)
def test_answers_that_cannot_be_decimals_are_text(read, cells):
    assert read(survey(*cells, other="0.5")).table["x"].to_pylist() == cells


def test_one_column_of_lists_settles_the_others(read):
    table = read('a,b\n"1,2,3","1,2"\n2,3\n').table
    assert table.to_pydict() == {"a": ["1,2,3", "2"], "b": ["1,2", "3"]}


@pytest.mark.parametrize(
    ("cells", "delimiter", "other"),
    [
        (["23,5", "41,2", "18"], ",", "7"),
        (["1,2", "2,2", "3"], ",", "7"),
        (["10,0", "3,1", "8,3", "1,9"], ",", "7"),
        (["1,99", "2,49", "3"], ",", "7"),
        (["0,1", "0,4", "0,7"], ",", "7"),
        (["1,2", "3"], ",", '"17,05"'),
        (["1,2", "3"], ";", "7"),
        (["1,5", "4,5", "5"], "\t", "7"),
    ],
)
def test_decimal_commas_are_not_taken_for_answers(read, cells, delimiter, other):
    values = read(survey(*cells, delimiter=delimiter, other=other)).table["x"].to_pylist()
    assert values == [float(each.replace(",", ".")) for each in cells]


@pytest.mark.parametrize(
    ("format", "new"),
    [
        ("%Y%m%d", date(2024, 2, 3)),
        ("%Y%m%d.0", date(2024, 2, 3)),
        ("%Y%m%d%H", datetime(2024, 2, 3, 4)),
        ("%Y%m%d%H%M", datetime(2024, 2, 3, 4, 5)),
        ("%Y%m%d%H%M%S", datetime(2024, 2, 3, 4, 5, 6)),
        ("%Y%m%d_%H%M", datetime(2024, 2, 3, 4, 5)),
        ("%Y%m%d %H:%M", datetime(2024, 2, 3, 4, 5)),
        ("%Y%m%dT%H%M%SZ", datetime(2024, 2, 3, 4, 5, 6, tzinfo=UTC)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"kinds": {"x": "date"}}, {"date_formats": ["%Y%m%d"]}])
def test_compact_dates_are_dates(read, fill, format, new, options):
    values = [new.replace(year=year, month=12, day=17) for year in (1998, 2020, 2021)]
    cells = [value.strftime(format) for value in values]
    source = read(column(*cells, ""), **options)
    assert source.table["x"].to_pylist() == [*values, None]
    assert fill(source, {"x": new}).decode() == column(*cells, new.strftime(format))


@pytest.mark.parametrize("options", [{}, {"date_formats": ["%Y%m%d"]}])
@pytest.mark.parametrize(
    "values",
    [[20220517, 20208357, 19456012, 20731544], [20000000, 19500000, 20100000], [123411, 202251, 1999121]],
)
def test_amounts_are_not_taken_for_compact_dates(read, values, options):
    assert read(column(*values), **options).table["x"].to_pylist() == values


@pytest.mark.parametrize(
    ("format", "days", "strip"),
    [("%Y%m%d", 2, ""), ("%d%m%Y", 9, ""), ("%m%d%Y", 9, "0"), ("%y%m%d", 9, ""), ("%Y%m", 9, "")],
)
def test_doubtful_compact_dates_get_a_warning(read, format, days, strip):
    values = [date(1991 + day, 12 - day, 3 * day + 1 if "%d" in format else 1) for day in range(days)]
    text = column(*(value.strftime(format).lstrip(strip) for value in values))
    with pytest.warns(UserWarning, match="'x' is not read as dates.*--kind x=date"):
        assert not pa.types.is_date(read(text).table["x"].type)
    assert read(text, kinds={"x": "date"}).table["x"].to_pylist() == values


def test_a_marker_among_compact_dates_is_named(read):
    text = column(*range(20220501, 20220511), 99999999)
    with pytest.raises(ValueError, match=r"'99999999' is not a date.*--na 99999999.*--kind x=number"):
        read(text)
    assert read(text, na=["99999999"]).table["x"].to_pylist()[-2:] == [date(2022, 5, 10), None]


@pytest.mark.parametrize("format", ["%d/%m/%y", "%d-%b-%y"])
@pytest.mark.parametrize("years", [[1944, 1968, 1975, 2005], [1935, 1958]])
def test_two_digit_years_past_the_pivot_get_a_warning(read, fill, format, years):
    values = [date(year, 5, 13) for year in years]
    cells, options = [value.strftime(format) for value in values], {"date_formats": [format]}
    with pytest.warns(UserWarning, match=r"'x' has two-digit years.* is in 20[56]8\. Pass --first-year 19"):
        read(column(*cells), **options)
    source = read(column(*cells, ""), first_year=1930, **options)
    assert source.table["x"].to_pylist() == [*values, None]
    assert fill(source, {"x": values[0]}).decode() == column(*cells, cells[0])


@pytest.mark.parametrize("years", [[1970, 2024], [1995, 2005, 2035]])
def test_two_digit_years_clear_of_the_pivot_get_none(read, years):
    values = [date(year, 5, 13) for year in years]
    assert read(column(*(f"{value:%m/%d/%y}" for value in values))).table["x"].to_pylist() == values


@pytest.mark.parametrize(
    ("negative", "positive", "spelled"),
    [
        ("(1,234.50)", "7.00", ["(2,000.25)", "2,000.25"]),
        ("($1,234.50)", "$7.00", ["($2,000.25)", "$2,000.25"]),
        ("$(1,234.50)", "$7.00", ["$(2,000.25)", "$2,000.25"]),
        ("$ (1,234.50)", "$ 7.00", ["$ (2,000.25)", "$ 2,000.25"]),
        ("1234.50-", "7.00", ["2000.25-", "2000.25"]),
        ("1.234,50- EUR", "7,00 EUR", ["2.000,25- EUR", "2.000,25 EUR"]),
        ("(1 234,50 €)", "7,00 €", ["(2 000,25 €)", "2 000,25 €"]),
        ("(1234.50)%", "7.00%", ["(2000.25)%", "2000.25%"]),
    ],
)
def test_accounting_negatives_are_read_and_written(read, fill, negative, positive, spelled):
    source = read(column(negative, positive, ""))
    assert source.table["x"].to_pylist() == [-1234.5, 7, None]
    for value, cell in zip((-2000.25, 2000.25), spelled, strict=True):
        assert fill(source, {"x": value}).decode() == column(negative, positive, cell)


def test_a_column_of_only_accounting_negatives_can_take_a_positive_fill(read, fill):
    source = read(column("$(12)", "$(3)", ""))
    assert source.table["x"].to_pylist() == [-12, -3, None]
    assert fill(source, {"x": 4}).decode() == column("$(12)", "$(3)", "$4")


def test_parentheses_beside_minus_signs_are_named(read):
    with pytest.raises(ValueError, match=r"'\(3\)' is not a number like the column's others"):
        read(column("-1", "-2", "(3)", "4"))


@pytest.mark.parametrize(
    ("cell", "new", "spelled"),
    [
        ("\t=1+1", "=1+1", "\t=1+1"),
        (" =1", "=1", " =1"),
        ("'=1+1", "'=1+1", "'=1+1"),
        ("\t=1+1", "@unseen", "\t@unseen"),
    ],
)
def test_a_guarded_formula_stays_guarded_in_every_output(read, fill, cell, new, spelled):
    source, wanted = read(survey("plain", cell, "plain", "")), ["plain", cell, "plain", spelled]
    for name, delimiter in (("out.csv", ","), ("out.tsv", "\t"), ("out.txt", ",")):
        lines = fill(source, {"x": new}, name).decode().splitlines()
        assert [line.split(delimiter, 1)[1].strip('"') for line in lines[1:]] == wanted
    assert pq.read_table(io.BytesIO(fill(source, {"x": new}, "out.parquet")))["x"].to_pylist() == wanted


def test_many_columns_cost_no_more_patterns_and_queries_than_few(read, fill, monkeypatch):
    calls, options, select = [], pc.MatchSubstringOptions.__init__, dates.select
    monkeypatch.setattr(dates, "select", lambda *given, **named: calls.append(1) or select(*given, **named))
    monkeypatch.setattr(
        pc.MatchSubstringOptions,
        "__init__",
        lambda *given, **named: calls.append(1) or options(*given, **named),
    )
    rows = ["1.5,7,red,true,31/01/2024,$5", "2.25,8,blue,false,01/02/2024,$(6)", "3.5,,red,,,"]

    def cost(copies):
        calls.clear()
        header = ",".join(f"c{place}" for place in range(6 * copies))
        table = read("\n".join([header, *(",".join([row] * copies) for row in rows)])).table
        assert [each[1].as_py() for each in table.columns[-6:]] == [
            2.25,
            8,
            "blue",
            False,
            date(2024, 2, 1),
            -6,
        ]
        return len(calls)

    assert cost(50) == cost(1) > 0


def test_a_stray_is_put_down_to_its_own_column(read):
    with pytest.raises(ValueError, match=r"column 'b', row 2 \(line 3\): 'x'"):
        read("a,b,c\n1,2,3\n4,x,6\n7,8,9\n1,2,3\n")
