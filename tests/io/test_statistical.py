"""Stata, SPSS and SAS files."""

import struct
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from tests.io.filling import impute, tiny_fit
from vadfast.io import compression
from vadfast.io.options import ReadOptions
from vadfast.io.readers import read

ROWS = 60
AGREE = {1: "disagree", 2: "neutral", 3: "agree"}
pytestmark = pytest.mark.filterwarnings("ignore:these columns are passed through")


def answers():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(ROWS, dtype=float),
            "agree": random.integers(1, 4, ROWS).astype(float),
            "pay": random.normal(50, 9, ROWS).round(2),
            "town": random.choice(["Bonn", "Köln"], ROWS),
        }
    )


def as_stored(path):
    reader = pyreadstat.read_sav if path.suffix == ".sav" else pyreadstat.read_dta
    return reader(path, user_missing=True, disable_datetime_conversion=True)


def table_of(path, **options):
    return pa.concat_tables(read(path, ReadOptions(**options)).batches())


def test_an_spss_file_keeps_its_dictionary_and_its_missing_codes_are_gaps(tmp_path):
    frame = answers()
    frame.loc[:4, "agree"], frame.loc[5:9, "pay"], frame.loc[10, "id"] = 9, -7, -1
    frame.loc[11:14, "town"] = ["", "", "NK", "NK"]
    frame.loc[0, "town"] += " " * 30
    pyreadstat.write_sav(
        frame,
        tmp_path / "in.sav",
        file_label="Wave 1",
        note=["Asked by phone"],
        column_labels={"agree": "Do you agree?", "pay": "Pay in €"},
        variable_value_labels={"agree": AGREE | {9: "refused"}, "town": {"Bonn": "City of Bonn"}},
        missing_ranges={"agree": [9], "pay": [{"lo": -np.inf, "hi": -1}], "id": [-1], "town": ["NK"]},
        variable_format={"agree": "F1.0", "pay": "DOLLAR10.2"},
        variable_measure={"agree": "ordinal"},
        variable_display_width={"pay": 14},
    )
    assert list(tiny_fit(tmp_path / "in.sav").schema.values()) == [
        "passthrough",
        "category",
        "number",
        "category",
    ]
    assert impute(tmp_path / "in.sav", tmp_path / "out.sav") == 0
    (before, old), (after, new) = as_stored(tmp_path / "in.sav"), as_stored(tmp_path / "out.sav")
    kept = ["file_label", "notes", "column_labels", "variable_value_labels", "missing_ranges"]
    for name in [*kept, "original_variable_types", "variable_measure", "variable_display_width"]:
        assert getattr(new, name) == getattr(old, name), name
    assert set(after["agree"]) == set(AGREE)
    assert set(after["town"]) == {"Bonn", "Köln"}
    assert after["pay"].min() > 0
    assert (after != before).sum().tolist() == [0, 5, 5, 4]  # the identifier keeps its code


def test_a_fill_is_never_a_missing_code(tmp_path):
    frame = pd.DataFrame({"x": np.tile([1.5, 2.5, 7.5, 8.5, 5.0], 12), "y": np.zeros(ROWS)})
    pyreadstat.write_sav(frame, tmp_path / "in.sav", missing_ranges={"x": [{"lo": 2.6, "hi": 7.4}]})
    assert impute(tmp_path / "in.sav", tmp_path / "out.sav", "--draws", 2) == 0
    assert pyreadstat.read_sav(tmp_path / "out-01.sav")[0]["x"].notna().all()


def test_a_stata_file_keeps_its_labels_and_the_tags_that_are_not_filled(tmp_path):
    frame = answers().astype({"id": int, "agree": int}).astype({"id": object, "agree": object})
    frame.loc[:4, "agree"], frame.loc[5, "id"], frame.loc[6, "pay"], frame.loc[7, "town"] = (
        "r",
        "z",
        np.nan,
        "",
    )
    pyreadstat.write_dta(
        frame,
        tmp_path / "in.dta",
        file_label="Wave 1",
        column_labels={"agree": "Do you agree?"},
        variable_value_labels={"agree": AGREE | {-1: "not asked", "r": "refused", "d": "don't know"}},
        missing_user_values={"agree": ["r", "d"], "id": ["z"]},
        variable_format={"pay": "%9.2fc"},
    )
    assert impute(tmp_path / "in.dta", tmp_path / "out.dta") == 0
    (before, old), (after, new) = as_stored(tmp_path / "in.dta"), as_stored(tmp_path / "out.dta")
    for name in ("file_label", "column_labels", "variable_value_labels", "original_variable_types"):
        assert getattr(new, name) == getattr(old, name), name
    assert new.readstat_variable_types == old.readstat_variable_types
    assert (after != before).sum().tolist() == [0, 5, 1, 1]
    assert set(pd.read_stata(tmp_path / "out.dta")["agree"]) == set(AGREE.values())


def test_stata_labels_stay_with_their_variables_whatever_the_names(tmp_path):
    names = ["q1", *(f"z{place}" for place in range(9)), "q", "é" * 32, "a" * 31 + "b", "a" * 31 + "c"]
    frame = pd.DataFrame(
        {name: pd.Categorical.from_codes([0, 1, -1, 0, 1], [f"no {name}", f"yes {name}"]) for name in names}
    )
    frame.to_stata(tmp_path / "in.dta", write_index=False, version=118)
    assert impute(tmp_path / "in.dta", tmp_path / "out.dta") == 0
    after = pd.read_stata(tmp_path / "out.dta")
    assert after.notna().all().all()
    pd.testing.assert_frame_equal(after.drop(2).astype(str), frame.drop(2).astype(str))


def test_an_amount_with_a_labelled_code_stays_a_number_and_is_named(tmp_path):
    frame = answers()
    frame.loc[:3, "pay"] = -9
    pyreadstat.write_dta(frame, tmp_path / "in.dta", variable_value_labels={"pay": {-9: "refused"}})
    with pytest.warns(UserWarning, match=r"'pay' \(-9 is 'refused'\).*--na"):
        assert table_of(tmp_path / "in.dta")["pay"].type == pa.float64()
    assert table_of(tmp_path / "in.dta", na=["-9"])["pay"].null_count == 4


def test_labels_go_from_one_package_to_the_other(tmp_path, capsys):
    frame = answers()
    frame.loc[:4, "agree"] = 9
    labels = {"column_labels": {"agree": "Do you agree? " * 9}, "variable_value_labels": {"agree": AGREE}}
    pyreadstat.write_sav(frame, tmp_path / "in.sav", missing_ranges={"agree": [9]}, **labels)
    assert impute(tmp_path / "in.sav", tmp_path / "out.dta") == 0
    assert "the labels of 'agree' are cut short" in capsys.readouterr().err
    assert impute(tmp_path / "out.dta", tmp_path / "back.sav") == 0
    after, about = as_stored(tmp_path / "back.sav")
    assert set(after["agree"]) == set(AGREE)
    assert about.variable_value_labels == {"agree": AGREE}
    assert about.column_labels[1] == labels["column_labels"]["agree"][:80]


@pytest.mark.parametrize(
    ("suffix", "format", "number", "value"),
    [
        (".dta", "%tdDD/NN/CCYY", 366, date(1961, 1, 1)),
        (".dta", "%tcCCYY-NN-DD_HH:MM", -1500, datetime(1959, 12, 31, 23, 59, 58, 500_000)),
        (".dta", "%tcHH:MM", 60_000, time(0, 1)),
        (".dta", "%tC", 1_893_456_027_000, datetime(2020, 1, 1)),
        (".dta", "%-tCDDmonCCYY_HH:MM", 394_415_999_000, datetime(1972, 6, 30, 23, 59, 59)),
        (".dta", "%tC", 394_416_000_000, datetime(1972, 6, 30, 23, 59, 59)),  # the leap second
        (".dta", "%tC", 394_416_001_000, datetime(1972, 7, 1)),
        (".dta", "%tCHH:MM", 60_000, time(0, 1)),
        (".dta", "%tm", 700, 700),
        (".sav", "EDATE10", 86_400, date(1582, 10, 15)),
        (".sav", "ADATE10", 13_798_425_600.123, datetime(2020, 1, 15, 0, 0, 0, 123_000)),
        (".sav", "DTIME12", 90_000, timedelta(hours=25)),
        (".sav", "DATE11", 1e15, 10**15),
        (".xpt", "YYMMDD10.", 1, date(1960, 1, 2)),
        (".xpt", "E8601DT19.", 61, datetime(1960, 1, 1, 0, 1, 1)),
        (".xpt", "BEST12.", 0, 0),
    ],
)
def test_a_display_format_makes_a_number_a_date(tmp_path, suffix, format, number, value):
    write = getattr(pyreadstat, "write_" + suffix[1:].replace("xpt", "xport"))
    write(
        pd.DataFrame({"x": [number, np.nan], "y": 1.0}),
        tmp_path / f"in{suffix}",
        variable_format={"x": format},
    )
    assert table_of(tmp_path / f"in{suffix}")["x"].to_pylist() == [value, None]


@pytest.mark.parametrize(
    ("moment", "leap_seconds"),
    [(datetime(1965, 1, 1), 0), (datetime(2016, 12, 31, 23, 59, 59), 26), (datetime(2017, 1, 1), 27)],
)
def test_a_fill_counts_leap_seconds_if_its_variable_does(tmp_path, fill, moment, leap_seconds):
    observed = [394_416_000_500, 1_893_456_027_000]
    frame = pd.DataFrame({"at": [*observed, np.nan]})
    pyreadstat.write_dta(frame, tmp_path / "in.dta", variable_format={"at": "%tC"})
    fill(read(tmp_path / "in.dta", ReadOptions()), {"at": moment}, "out.dta")
    seconds = (moment - datetime(1960, 1, 1)).total_seconds() + leap_seconds
    assert as_stored(tmp_path / "out.dta")[0]["at"].tolist() == [*observed, 1000 * seconds]


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_values_that_the_format_would_change_are_written_as_text(tmp_path, suffix):
    columns = {
        "x": [0.5, None],
        "big_id": [2**53 + 1, 1],
        "wide": [2**40, 1],
        "price": [Decimal("0.10"), Decimal("1.15")],
        "zoned": [datetime(2020, 1, 1, tzinfo=UTC)] * 2,
        "yes": [True, False],
        "huge": [1e308, 1],
    }
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert impute(tmp_path / "in.parquet", tmp_path / f"out{suffix}") == 0
    first = as_stored(tmp_path / f"out{suffix}")[0].iloc[0].tolist()
    assert first == [0.5, str(2**53 + 1), 2**40, 0.1, "2020-01-01 00:00:00.000000Z", 1, "1e+308"]


@pytest.mark.parametrize(
    ("suffix", "header", "message"),
    [(".dta", "x,net pay,int", "named 'net pay', 'int'"), (".sav", "x,pay,PAY", "differ only in case")],
)
def test_a_name_that_the_format_forbids_is_refused(tmp_path, capsys, suffix, header, message):
    (tmp_path / "in.csv").write_text(f"{header}\n1,2,3\n")
    assert impute(tmp_path / "in.csv", tmp_path / f"out{suffix}") == 1
    assert message in capsys.readouterr().err


def test_a_transport_file_of_two_data_sets_is_refused(tmp_path):
    pyreadstat.write_xport(answers(), path := tmp_path / "in.xpt", file_format_version=5)
    path.write_bytes(path.read_bytes() + path.read_bytes()[240:])
    with pytest.raises(ValueError, match="more than one data set"):
        table_of(path)


def test_a_compressed_spss_file_has_the_limit_of_other_compressed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_HARMLESS_BYTES", 1000)
    pyreadstat.write_sav(pd.DataFrame({"x": np.zeros(100_000)}), tmp_path / "in.sav", compress=True)
    with pytest.raises(ValueError, match="200 times its size"):
        table_of(tmp_path / "in.sav")


def test_labels_that_spss_cannot_hold_are_cut_with_a_warning_and_between_letters(tmp_path, capsys):
    frame = pd.DataFrame({"x": [1.5, np.nan, 2.5], "c": pd.Categorical(["a" + "é" * 70, "b", "b"])})
    frame.to_stata(tmp_path / "in.dta", version=118, write_index=False, data_label="a" + "é" * 70)
    assert impute(tmp_path / "in.dta", tmp_path / "out.sav") == 0
    assert "the labels of the file and 'c' are cut short" in capsys.readouterr().err
    about = as_stored(tmp_path / "out.sav")[1]
    assert (about.variable_value_labels["c"][0], about.file_label) == ("a" + "é" * 59, "a" + "é" * 31)


def test_an_infinite_date_does_not_become_another_date(tmp_path):
    days = pa.array([0, 2**31 - 1], pa.int32()).view(pa.date32())
    pq.write_table(pa.table({"x": [0.5, None], "until": days}), tmp_path / "in.parquet")
    assert impute(tmp_path / "in.parquet", tmp_path / "out.dta", "--kind", "until=passthrough") == 0
    first, last = as_stored(tmp_path / "out.dta")[0]["until"]
    assert (first, str(2**31 - 1) in last) == ("1970-01-01", True)


@pytest.mark.parametrize("encoding", ["latin-1", "iso8859_15", "windows_1252"])
def test_an_encoding_goes_by_any_of_its_names(tmp_path, encoding):
    pd.DataFrame({"town": ["Köln"]}).to_stata(tmp_path / "in.dta", version=114)
    assert table_of(tmp_path / "in.dta", encoding=encoding)["town"].to_pylist() == ["Köln"]
    with pytest.raises(ValueError, match="dta: --encoding nonsense is not known"):
        table_of(tmp_path / "in.dta", encoding="nonsense")


@pytest.mark.parametrize("encoding", ["macintosh", "mac_roman", "utf-8-sig"])
def test_an_encoding_that_only_python_calls_so_is_known(tmp_path, encoding):
    stored = "Köln".encode(encoding.removesuffix("-sig")).decode("latin-1")
    pd.DataFrame({"town": [stored]}).to_stata(tmp_path / "in.dta", version=114)
    assert table_of(tmp_path / "in.dta", encoding=encoding)["town"].to_pylist() == ["Köln"]


@pytest.mark.parametrize("version", [12, 13])
def test_an_old_stata_file_is_utf_8_if_the_user_says_so(tmp_path, version):
    frame = pd.DataFrame({"town": ["Zürich"] * 2, "x": [0.5, np.nan]})
    pyreadstat.write_dta(frame, tmp_path / "in.dta", version=version)
    assert impute(tmp_path / "in.dta", tmp_path / "out.csv", "--encoding", "utf-8") == 0
    assert pd.read_csv(tmp_path / "out.csv")["town"].tolist() == ["Zürich"] * 2


@pytest.mark.parametrize(
    ("version", "town", "is_warned"),
    [(114, "ZÃ¼rich", True), (117, "ZÃ¼rich", True), (117, "Zürich", False), (118, "ZÃ¼rich", False)],
)
def test_utf_8_in_an_old_stata_file_is_not_misread_in_silence(tmp_path, recwarn, version, town, is_warned):
    pd.DataFrame({"town": [town]}).to_stata(tmp_path / "in.dta", version=version)
    read(tmp_path / "in.dta", ReadOptions())
    assert any("pass --encoding utf-8" in str(each.message) for each in recwarn) == is_warned


def latin_1_sav(path, frame, **options):
    """Each ~ becomes an ü of one byte."""
    pyreadstat.write_sav(frame, path, **options)
    data = path.read_bytes().replace(struct.pack("i", 65001), struct.pack("i", 1252))
    data = data.replace(b"\5\0\0\0UTF-8", b"\6\0\0\0CP1252")
    path.write_bytes(data.replace(b"~", "ü".encode("latin-1")))
    return read(path, ReadOptions())


def test_text_that_grows_in_utf_8_is_written_whole(tmp_path, fill):
    notes = ["Gr~n " * 15 + "s~~~e", "", "a" + "~" * 79]
    source = latin_1_sav(
        tmp_path / "in.sav",
        pd.DataFrame({"x": [0.5, np.nan], "a": ["~" * 255, "b"], "b": ["abcde", "a"], "c": ["abcd", "a"]}),
        note=notes,
        variable_value_labels={"b": {"~~~~~": "f~nf"}},
        missing_ranges={"c": ["~~~~"]},
    )
    fill(source, {"x": 1.5}, "in.sav")
    after, about = as_stored(tmp_path / "in.sav")
    assert after.iloc[0].tolist() == [0.5, "ü" * 255, "abcde", "abcd"]
    assert about.notes == ["Grün " * 12 + "Grün", " Grün Grün süüüe", "", "a" + "ü" * 39, "ü" * 40]
    assert about.variable_value_labels == {"b": {"üüüüü": "fünf"}}
    assert about.missing_ranges == {"c": [{"lo": "üüüü", "hi": "üüüü"}]}
    assert list(about.original_variable_types.values())[1:] == ["A510", "A10", "A8"]


@pytest.mark.parametrize(
    ("options", "whose"),
    [
        ({"file_label": "~" * 33}, "the file"),
        ({"column_labels": {"x": "~" * 129}}, "'x'"),
        ({"variable_value_labels": {"town": {"Bonn": "~" * 61}}}, "'town'"),
        ({"missing_ranges": {"town": ["~" * 5]}}, "'town'"),
    ],
)
def test_a_label_that_outgrows_its_room_is_a_loss(tmp_path, fill, options, whose):
    frame = pd.DataFrame({"x": [0.5, np.nan], "town": ["Bonn", "Essen"]})
    source = latin_1_sav(tmp_path / "in.sav", frame, **options)
    with pytest.raises(ValueError, match=f"would lose its whole labels or missing codes for {whose};"):
        fill(source, {"x": 1.5}, "in.sav")
    with pytest.warns(UserWarning, match=f"will lack .* for {whose} of"):
        fill(source, {"x": 1.5}, "out.sav")
    assert as_stored(tmp_path / "out.sav")[0]["x"].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(("name", "signature"), [("in.zsav", b"$FL3"), ("out.sav", b"$FL2")])
def test_a_zsav_file_is_an_spss_file(tmp_path, fill, name, signature):
    frame = pd.DataFrame({"x": [0.5, 9], "y": [9.0, 1]})
    pyreadstat.write_sav(frame, tmp_path / "in.zsav", compress=True, missing_ranges={"x": [9], "y": [9]})
    assert fill(read(tmp_path / "in.zsav", ReadOptions()), {"x": 1.5}, name).startswith(signature)
    assert table_of(tmp_path / name).to_pydict() == {"x": [0.5, 1.5], "y": [None, 1]}
