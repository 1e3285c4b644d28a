"""Cells such as <0.5 among a file's numbers are gaps with a bound."""

import csv
import re

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

import vadfast
from tests.io.filling import impute, tiny_fit
from tests.io.texts import column, opened
from vadfast import cli
from vadfast.io import writers

ROWS, GAPS = 120, [3, 40]
_random = np.random.default_rng(0)
Y = _random.normal(size=ROWS).round(3)
X = np.exp(Y + 0.2 * _random.normal(size=ROWS)).round(2)
IS_GAP = np.isin(np.arange(ROWS), GAPS)
LOW, HIGH = (X < 0.5) & ~IS_GAP, (X > 4) & ~IS_GAP
OPEN = LOW | HIGH | IS_GAP


def cells(spell="{:.2f}".format, low="<0.5", high=">4"):
    return [
        "" if IS_GAP[row] else low if LOW[row] else high if HIGH[row] else spell(x) for row, x in enumerate(X)
    ]


def write_text(path, x, delimiter=",", y=Y, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, **options).writerows([("x", "y"), *zip(x, y, strict=True)])
    return path


def write(path, low="<0.5"):
    if path.suffix == ".csv":
        return write_text(path, cells(low=low))
    frame = pd.DataFrame(
        {"x": [each or None for each in cells(float if path.suffix == ".xlsx" else str, low)]}
    )
    frame["y"] = Y
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        writer = {".dta": "write_dta", ".sav": "write_sav", ".xpt": "write_xport"}[path.suffix]
        getattr(pyreadstat, writer)(frame.fillna({"x": ""}), path)
    return path


def texts(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return [row[0] for row in csv.reader(file, delimiter=delimiter)][1:]


def check_filled(values):
    values = np.array(list(map(float, values)))
    assert (values[~OPEN] == X[~OPEN]).all()
    assert ((values[LOW] > 0) & (values[LOW] < 0.5)).all()
    assert (values[HIGH] > 4).all()
    assert np.isfinite(values).all()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    tiny_fit(write(folder / "in.csv")).save(folder / "model.vad")
    return folder / "model.vad"


@pytest.mark.parametrize(
    ("typed", "read_as"),
    [
        (
            ["1.25", "2.50", "0.75", "<0.5", "< 0.5", "<=0.5"],
            ["1.25", "2.5", "0.75", "<0.5", "<0.5", "<=0.5"],
        ),
        (["1,25", "2,5", "0,75", "≤0,5", "≥ 150"], ["1.25", "2.5", "0.75", "≤0.5", "≥150"]),
        (["$1,200.50", "$3.25", "$8.10", ">$2,000"], ["1200.5", "3.25", "8.1", ">2000"]),
        (["1.5 mg/l", "2.5 mg/l", "3.5 mg/l", '"<1 mg/l"', "NA"], ["1.5", "2.5", "3.5", "<1", None]),
        (["-1.5", "2.5", "3e-1", "<-2", ">1E3"], ["-1.5", "2.5", "0.3", "<-2", ">1000"]),
    ],
)
def test_limits_are_read_in_the_format_of_their_column(read, typed, read_as):
    assert read(column(*typed)).table["x"].to_pylist() == read_as


@pytest.mark.parametrize("bands", [["0", "1", "2", ">2"], ["<18", "18-65", ">65"], ["<1,000", "≥1,000"]])
def test_bands_stay_categories(tmp_path, capsys, bands):
    x = [bands[row % len(bands)] if row not in GAPS else "" for row in range(ROWS)]
    assert impute(write_text(tmp_path / "in.csv", x), tmp_path / "out.csv") == 0
    assert all(
        new == old or (not old and new in bands)
        for old, new in zip(x, texts(tmp_path / "out.csv"), strict=True)
    )
    printed = capsys.readouterr().err
    assert re.search(r"x +category +2 +0", printed)
    assert "warning" not in printed


def test_a_stray_word_is_still_refused(read):
    with pytest.raises(ValueError, match=r"row 121 .*'oops' is not a number like the column's others"):
        read(column(*cells(), "oops"))


def test_flags_make_a_limit_a_plain_gap_or_a_category(read):
    text = column("1.25", "2.50", "0.75", "0.5", "<0.5")
    assert read(text, na=["<0.5"]).table["x"].to_pylist() == [1.25, 2.5, 0.75, 0.5, None]
    assert read(text, na=["0.50"]).table["x"].to_pylist() == ["1.25", "2.5", "0.75", None, "<0.5"]
    assert read(text, kinds={"x": "category"}).table["x"].to_pylist() == [
        "1.25",
        "2.50",
        "0.75",
        "0.5",
        "<0.5",
    ]


@pytest.mark.parametrize(
    ("limit", "value", "written"),
    [
        ("<0,5", 0.3, "0,3"),
        ("<0,5", 0.4996, "0,4996"),
        ("<0,5", 0.00042, "0,0004"),
        ("<0,5", 0.1449, "0,14"),
        ("<0,57", 0.56, "0,56"),
        ("≤0,5", 0.5, "0,5"),
        (">2.000", 2000.004, "2.000,004"),
        ("<-1", -1.02, "-1,02"),
    ],
)
def test_a_fill_has_the_digits_that_keep_it_within_its_limit(read, tmp_path, limit, value, written):
    source = read(column("1.200,5 g", "30,5 g", "700,1 g", f"{limit} g"))
    with writers.writing(tmp_path / "out.csv", source) as save:
        for block in source.blocks():
            x = pa.array([*block.table["x"].to_pylist()[:3], str(value)], pa.large_string())
            save(block, block.table.set_column(1, "x", x))
    assert (tmp_path / "out.csv").read_text() == column("1.200,5 g", "30,5 g", "700,1 g", f"{written} g")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_only_the_open_cells_of_a_text_file_change(tmp_path, capsys, quoting):
    x = cells(lambda x: f"{x:.2f} mg".replace(".", ","), "< 0,5 mg", ">4 mg")
    y = [str(each).replace(".", ",") for each in Y]
    source = write_text(tmp_path / "in.csv", x, ";", y, quoting=quoting)
    assert impute(source, tmp_path / "out.csv") == 0
    filled = texts(tmp_path / "out.csv", ";")
    assert all(re.fullmatch(r"\d+,\d\d+ mg", each) for each in filled)
    check_filled(each.removesuffix(" mg").replace(",", ".") for each in filled)
    expected = write_text(tmp_path / "expected.csv", np.where(OPEN, filled, x), ";", y, quoting=quoting)
    assert (tmp_path / "out.csv").read_bytes() == expected.read_bytes()
    assert f"Filled {OPEN.sum()} of {OPEN.sum()} gaps" in capsys.readouterr().err


@pytest.mark.parametrize("target", [".csv", ".tsv", ".xlsx", ".parquet", ".dta", ".sav"])
@pytest.mark.parametrize("source", [".csv", ".xlsx", ".parquet", ".dta", ".sav", ".xpt"])
def test_every_format_is_filled_into_every_other(tmp_path, capsys, model, source, target):
    assert impute(write(tmp_path / f"in{source}"), tmp_path / f"out{target}", "--model", model) == 0
    x = opened(tmp_path / f"out{target}").table["x"]
    check_filled(x.to_pylist())
    assert x.type == pa.float64() or source not in (".csv", ".xlsx")
    assert re.search(rf"x +number +{OPEN.sum()} +0 ", capsys.readouterr().err)


def test_a_text_file_goes_into_an_array(tmp_path, model):
    assert impute(write(tmp_path / "in.csv"), tmp_path / "out.npy", "--model", model) == 0
    check_filled(np.load(tmp_path / "out.npy")[:, 0])


@pytest.mark.parametrize("low", ["<0.5", "<0,5"])
def test_a_workbook_gets_real_numbers(tmp_path, low):
    assert impute(write(tmp_path / "in.xlsx", low), tmp_path / "out.xlsx") == 0
    values = [cell.value for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"][1:]]
    assert not any(isinstance(each, str) for each in values)
    check_filled(values)


def test_an_spss_text_is_widened_for_its_fills(tmp_path, model):
    assert impute(write(tmp_path / "in.sav"), tmp_path / "out.sav", "--model", model) == 0
    frame, about = pyreadstat.read_sav(tmp_path / "out.sav")
    assert about.original_variable_types["x"] == f"A{frame['x'].str.len().max()}"


def test_a_parquet_dictionary_has_room_for_its_fills(tmp_path, model):
    x = pa.array(["<0.5"] * 300 + ["1.5"]).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
    pq.write_table(pa.table({"x": x, "y": np.linspace(-2, 0, 301)}), tmp_path / "in.parquet")
    assert impute(tmp_path / "in.parquet", tmp_path / "out.parquet", "--model", model) == 0
    assert max(map(float, pq.read_table(tmp_path / "out.parquet")["x"].to_pylist()[:300])) < 0.5


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_column_may_be_mostly_limits(tmp_path, suffix):
    is_low = X.argsort().argsort() < ROWS - 8
    frame = pd.DataFrame({"x": ["<3" if low else x for x, low in zip(X, is_low, strict=True)], "y": Y})
    (frame.to_csv if suffix == ".csv" else frame.to_excel)(tmp_path / f"in{suffix}", index=False)
    assert impute(tmp_path / f"in{suffix}", tmp_path / f"out{suffix}") == 0
    x = (pd.read_csv if suffix == ".csv" else pd.read_excel)(tmp_path / f"out{suffix}")["x"]
    assert x[is_low].between(0, 3, "neither").all()


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_the_only_limit_may_be_in_the_last_row_of_a_long_file(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("vadfast.sources.training_data.most_rows", lambda columns: 200)
    y = np.random.default_rng(1).normal(size=30_000)
    frame = pd.DataFrame({"x": [*(f"{each:.6f}" for each in np.exp(y[:-1])), "<0.1"], "y": y})
    (frame.to_csv if suffix == ".csv" else frame.to_parquet)(tmp_path / f"in{suffix}", index=False)
    assert impute(tmp_path / f"in{suffix}", tmp_path / "out.csv") == 0
    *observed, last = texts(tmp_path / "out.csv")
    assert observed == frame["x"].tolist()[:-1]
    assert 0 < float(last) < 0.1


@pytest.mark.parametrize("x", [cells(), ["<0.5"] * ROWS], ids=["some", "all"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_model_that_saw_no_limit_fills_them(tmp_path, x, suffix):
    model = tiny_fit(write_text(tmp_path / "plain.csv", X))
    model.impute(write_text(tmp_path / "in.csv", x), out=tmp_path / f"out{suffix}")
    filled = opened(tmp_path / f"out{suffix}").table["x"].to_numpy()[np.array(x) == "<0.5"]
    assert ((filled > 0) & (filled < 0.5)).all()


@pytest.mark.parametrize("x", [["1.25", ""], ["2", ""], ["", ""]])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_model_that_saw_limits_fills_a_file_with_none(tmp_path, model, x, suffix):
    source = write_text(tmp_path / "in.csv", x, y=[0.1, 0.2])
    assert impute(source, tmp_path / f"out{suffix}", "--model", model) == 0
    filled = opened(tmp_path / f"out{suffix}").table["x"]
    assert (filled.type, filled.null_count) == (pa.float64(), 0)


def test_the_fit_command_and_python_read_limits(tmp_path, monkeypatch):
    monkeypatch.setattr("vadfast.cli.commands.fit_model", tiny_fit)
    source = write(tmp_path / "in.csv")
    assert cli.main(["fit", str(source), "-o", str(tmp_path / "model.vad")]) == 0
    filled = vadfast.load(tmp_path / "model.vad").impute(source)["x"]
    assert filled.type == pa.float64()
    check_filled(filled.to_pylist())


def test_each_draw_is_within_the_limits(tmp_path, model):
    assert impute(write(tmp_path / "in.csv"), tmp_path / "out.csv", "--model", model, "--draws", 2) == 0
    first, second = (texts(tmp_path / f"out-0{number}.csv") for number in (1, 2))
    check_filled(first)
    check_filled(second)
    assert first != second


@pytest.mark.parametrize(("source", "target"), [(".csv", ".csv"), (".xlsx", ".parquet"), (".sav", ".csv")])
def test_the_long_form_has_gaps_at_the_limits_and_says_so(tmp_path, capsys, model, source, target):
    flags = "--model", model, "--draws", 2, "--long"
    assert impute(write(tmp_path / f"in{source}"), tmp_path / f"out{target}", *flags) == 0
    gapped, *draws = opened(tmp_path / f"out{target}").table["x"].to_numpy().reshape(3, ROWS)
    np.testing.assert_array_equal(gapped, np.where(OPEN, np.nan, X))
    for draw in draws:
        check_filled(draw)
    printed = capsys.readouterr().err
    assert printed.count("the detection limits in 'x' are gaps where .imp is 0") == 1
    assert f"Filled {OPEN.sum()} of {OPEN.sum()} gaps" in printed


def test_a_limit_that_is_not_filled_is_kept_or_reported(tmp_path, capsys):
    source = write(tmp_path / "in.csv")
    assert impute(source, tmp_path / "out.csv", "--groups", "x") == 0
    assert texts(tmp_path / "out.csv") == cells()
    assert "not filled" not in capsys.readouterr().err
    assert impute(source, tmp_path / "out.parquet", "--groups", "x") == 0
    assert capsys.readouterr().err.count("'x' has detection limits that are not filled") == 1


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".dta"])
def test_a_limit_stays_where_a_rule_leaves_a_gap(tmp_path, capsys, suffix):
    (tmp_path / "rules.toml").write_text('[where]\nx = "y > -1"\n')
    source, target = write(tmp_path / f"in{suffix}"), tmp_path / f"out{suffix}"
    assert impute(source, target, "--rules", tmp_path / "rules.toml") == 0
    stays = np.array(opened(target).table["x"].to_pylist()) == "<0.5"
    np.testing.assert_array_equal(stays, LOW & (Y <= -1))
    assert f"of {(OPEN & ~stays).sum()} gaps" in capsys.readouterr().err


def test_angles_are_read_as_numbers(read):
    assert read(column("10,5°", "350°"), kinds={"x": "angle"}).table["x"].to_pylist() == [10.5, 350]
