"""Stata, SPSS and SAS files that are cut short, or that hold more than pyreadstat writes."""

import struct

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from tests.io.filling import impute
from vadfast.io.options import ReadOptions
from vadfast.io.readers import read

FRAME = pd.DataFrame({"a": [0.0, 1] * 4, "x": [np.nan, *np.arange(7) / 7], "town": ["Bonn", "Ulm"] * 4})
LABELS = {"variable_value_labels": {"a": {0: "no", 1: "yes"}}}
SPSS_END = struct.pack("2i", 999, 0)
DEFAULT_ROLES = b"a:$@Role('0'\n)/x:$@Role('0'\n)/town:$@Role('0'\n)"


def unnoticed_cuts(path, first=0, step=1):
    """How many bytes the file can lack, and still be read."""
    whole, sizes = path.read_bytes(), []
    for size in range(len(whole), first - 1, -step):
        with path.open("r+b") as file:
            file.truncate(size)
        try:
            read(path, ReadOptions())
            sizes.append(size)
        except ValueError as error:
            if "damaged" not in str(error):
                raise
    return [len(whole) - size for size in sizes]


def old_stata(version, order="<", sorted_by=0, characteristics=()):
    """Two rows of one labelled byte, as Stata 12 and earlier lay them out."""
    name, label = 9 if version < 110 else 33, 32 if version < 108 else 81
    parts = [
        struct.pack(f"{order}4BHI{label}x", version, 1 + (order == "<"), 1, 0, 1, 2),
        bytes(18 * (version > 104)),
        b"\xfb" if version > 110 else b"b",
        struct.pack(f"{order}{name}s2H", b"a", sorted_by, 0),
        b"%8.0g".ljust(7 if version < 105 else 12 if version < 114 else 49, b"\0"),
        struct.pack(f"{name}s{label}x", b"yesno"),
    ]
    length = "H" if version < 110 else "I"
    for key, text in characteristics:
        record = struct.pack(f"{name}s{name}s", b"_dta", key) + text + b"\0"
        parts += [struct.pack(f"{order}B{length}", 1, len(record)), record]
    parts += [struct.pack(f"{order}B{length}", 0, 0) * (version > 104), b"\1\1"]
    if version < 108:
        return b"".join([*parts, struct.pack(f"{order}H10sh8s", 1, b"yesno", 1, b"yes")])
    return b"".join([*parts, struct.pack(f"{order}I{name + 3}s4I4s", 20, b"yesno", 1, 4, 0, 1, b"yes")])


def new_stata(path, version=14, sorted_by=0, characteristics=()):
    pyreadstat.write_dta(FRAME, path, version=version, **LABELS)
    data, name = bytearray(path.read_bytes()), 33 if version == 13 else 129
    data[data.index(b"<sortlist>") + 10] = sorted_by
    records = [struct.pack(f"{name}s{name}s", b"_dta", key) + text + b"\0" for key, text in characteristics]
    added = b"".join(b"<ch>%b%b</ch>" % (struct.pack("I", len(each)), each) for each in records)
    offsets = np.frombuffer(data, np.uint64, 14, data.index(b"<map>") + 5)
    offsets[9:] += len(added)
    path.write_bytes(data.replace(b"<characteristics>", b"<characteristics>" + added))
    return path


def spss(path, extensions=None, weight=0, **options):
    pyreadstat.write_sav(FRAME, path, **LABELS, **options)
    data = bytearray(path.read_bytes())
    data[76] = weight
    added = b"".join(
        struct.pack("4i", 7, subtype, 1, len(text)) + text for subtype, text in (extensions or {}).items()
    )
    path.write_bytes(data.replace(SPSS_END, added + SPSS_END))
    return path


@pytest.mark.parametrize("version", [13, 14, 15])
def test_a_stata_file_that_lacks_its_end_is_damaged(tmp_path, version):
    path = new_stata(tmp_path / "in.dta", version)
    assert unnoticed_cuts(path, path.read_bytes().index(b"</data>") - 20) == [0]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("version", [104, 105, 108, 110, 111, 113, 114, 115])
def test_an_old_stata_file_that_lacks_its_end_is_damaged(tmp_path, version, order):
    (path := tmp_path / "in.dta").write_bytes(whole := old_stata(version, order))
    assert read(path, ReadOptions()).variables["a"].value_labels == {1: "yes"}
    # Without all its labels, it is what `label drop` leaves.
    with pytest.warns(UserWarning, match="may be damaged") as caught:
        assert len(unnoticed_cuts(path, len(whole) - 70)) == 2
    assert len(caught) == 1


@pytest.mark.parametrize("options", [{}, {"row_compress": True}, {"compress": True}])
def test_an_spss_file_that_lacks_its_end_is_damaged(tmp_path, options):
    path = spss(tmp_path / "in.sav", **options)
    assert unnoticed_cuts(path, path.read_bytes().index(SPSS_END) - 20) == [0]


@pytest.mark.parametrize("row_compress", [False, True])
def test_an_spss_file_that_does_not_count_its_rows_must_end_with_one(tmp_path, row_compress):
    data = bytearray(spss(path := tmp_path / "in.sav", row_compress=row_compress).read_bytes())
    data[80:84] = struct.pack("i", -1)
    path.write_bytes(data := data.replace(struct.pack("4i2q", 7, 16, 8, 2, 1, len(FRAME)), b""))
    assert len(unnoticed_cuts(path, data.index(SPSS_END))) == 1 + len(FRAME)


@pytest.mark.parametrize(("version", "lacking"), [(5, [0, 400, 800]), (8, [0])])
def test_a_transport_file_that_is_cut_inside_a_row_is_damaged(tmp_path, version, lacking):
    frame = pd.DataFrame({"x": np.zeros(8), "text": "a" + " " * 91})  # 4 rows are 5 records
    pyreadstat.write_xport(frame, path := tmp_path / "in.xpt", file_format_version=version)
    assert unnoticed_cuts(path, step=20) == lacking


@pytest.mark.parametrize("options", [{}, {"row_compress": True}, {"is_64bit": False}])
def test_a_sas_file_that_lacks_its_end_is_damaged(tmp_path, options):
    pyreadstat.write_sas7bdat(FRAME, path := tmp_path / "in.sas7bdat", **options)
    assert unnoticed_cuts(path, step=4096) == [0]


@pytest.mark.parametrize("version", [105, 113, 115, 13, 14, 15])
@pytest.mark.parametrize(
    ("extras", "losses"),
    [
        ({"characteristics": [(b"note0", b"1"), (b"note1", b"By phone")]}, ["notes"]),
        ({"characteristics": [(b"iis", b"a")], "sorted_by": 1}, ["characteristics", "sort order"]),
        ({"characteristics": [(b"_lang_c", b"de")]}, ["characteristics"]),
        ({"characteristics": [(b"_lang_c", b"default")]}, []),
    ],
)
def test_what_a_copy_of_a_stata_file_would_lack_is_known(tmp_path, version, extras, losses):
    if version < 100:
        new_stata(tmp_path / "in.dta", version, **extras)
    else:
        (tmp_path / "in.dta").write_bytes(old_stata(version, **extras))
    assert read(tmp_path / "in.dta", ReadOptions()).losses == losses


def test_stata_labels_that_no_variable_uses_would_be_lost(tmp_path):
    (tmp_path / "in.dta").write_bytes(old_stata(114).replace(b"yesno", bytes(5), 1))
    assert read(tmp_path / "in.dta", ReadOptions()).losses == ["unused value labels"]


@pytest.mark.parametrize("version", [117, 118])
def test_a_binary_strl_would_be_lost(tmp_path, version):
    pd.DataFrame({"s": ["a-b"]}).to_stata(path := tmp_path / "in.dta", version=version, convert_strl=["s"])
    assert read(path, ReadOptions()).losses == []
    path.write_bytes(path.read_bytes().replace(b"\x82\4\0\0\0a-b", b"\x81\4\0\0\0a\0b"))
    assert read(path, ReadOptions()).losses == ["binary strLs"]


@pytest.mark.parametrize(
    ("subtype", "text", "loss"),
    [
        (5, b"Core= a x\n", "variable sets"),
        (7, b"$both=C 0  a x\n", "multiple-response sets"),
        (19, b"$both=E 1 1 1 0  a x\n", "multiple-response sets"),
        (17, b"Wave('1'\n)", "custom attributes"),
        (18, DEFAULT_ROLES.replace(b"0", b"1", 1), "variables' roles or attributes"),
        (18, b"a:$@Role('0'\n)Source('phone'\n)", "variables' roles or attributes"),
        (18, b"a:Source('phone'\n)$@Role('0'\n)", "variables' roles or attributes"),
    ],
)
def test_what_a_copy_of_an_spss_file_would_lack_is_known(tmp_path, subtype, text, loss):
    assert read(spss(tmp_path / "in.sav", {subtype: text}), ReadOptions()).losses == [loss]


def test_a_file_is_not_replaced_by_a_copy_that_holds_less(tmp_path, capsys):
    noted = new_stata(tmp_path / "in.dta", characteristics=[(b"note1", b"By phone")])
    for path, loss in [(noted, "notes"), (spss(tmp_path / "in.sav", weight=1), "weight variable")]:
        before = path.read_bytes()
        assert impute(path, path) == 1
        assert f"would lose its {loss}" in capsys.readouterr().err
        assert path.read_bytes() == before
        assert impute(path, path.with_stem("out")) == 0
        assert f"will lack the {loss}" in capsys.readouterr().err


def test_an_ordinary_file_is_filled_in_place_without_a_warning(tmp_path, fill):
    languages = [(b"_lang_list", b"default"), (b"_lang_c", b"default")]
    FRAME.astype({"town": "category"}).to_stata(tmp_path / "pandas.dta")
    for path in [
        tmp_path / "pandas.dta",
        new_stata(tmp_path / "in.dta", characteristics=languages),
        spss(tmp_path / "in.sav", {7: b"\n", 10: b"A product", 18: DEFAULT_ROLES, 24: b"<xml/>"}),
    ]:
        fill(read(path, ReadOptions()), {"x": 0.5}, path.name)
        after = read(path, ReadOptions())
        assert (sum(after.gap_counts()), after.losses) == (0, [])


def test_a_compressed_copy_is_said_to_lack_the_same(tmp_path, capsys):
    assert impute(spss(tmp_path / "in.sav", weight=1), tmp_path / "out.zsav") == 0
    assert "will lack the weight variable" in capsys.readouterr().err
