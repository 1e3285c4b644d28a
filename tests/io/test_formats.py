"""What holds for every format."""

import gzip
import sys
from datetime import date, datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.io.filling import impute, tiny_fit
from vadfast.io import compression

pytestmark = pytest.mark.filterwarnings("ignore:these columns are passed through")

ROWS = 24
WRITTEN = [".csv", ".tsv", ".csv.gz", ".parquet", ".xlsx", ".dta", ".sav"]
WORDS = ["a", "=1+1", "Zoë", "x, y", 'say "hi"', "<b>&", "two\nlines", "@home", "日本"]


def save(frame, path):
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".xlsx":
        with pd.ExcelWriter(path, engine="openpyxl") as writer:
            frame.to_excel(writer, index=False)
            for row in writer.book.active.iter_rows():
                for cell in row:
                    cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    elif path.suffix in (".dta", ".sav", ".xpt", ".sas7bdat"):
        getattr(pyreadstat, "write_" + path.suffix[1:].replace("xpt", "xport"))(frame, path)
    else:
        frame.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")
    return path


def load(path):
    if path.suffix in (".dta", ".sav", ".xpt", ".sas7bdat"):
        frame = getattr(pyreadstat, "read_" + path.suffix[1:].replace("xpt", "xport"))(path)[0]
    elif path.suffix in (".parquet", ".xlsx"):
        frame = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_excel(path, engine="openpyxl")
    else:
        frame = pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",", engine="pyarrow")
    frame["word"] = frame["word"].replace("", None)
    return frame.assign(**{name: pd.to_datetime(frame[name], format="ISO8601") for name in ("day", "moment")})


def table(seed, words=WORDS[:3], scale=1.0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": scale * random.normal(size=ROWS),
            "number": random.integers(-(10**9), 10**9, ROWS).astype(float),
            "word": random.choice(words, ROWS),
            "day": [date.fromordinal(each) for each in random.integers(700_000, 745_000, ROWS)],
            "moment": pd.Timestamp(datetime(2020, 1, 1))
            + pd.to_timedelta(random.integers(10**8, size=ROWS), "s"),
        }
    )
    gaps = random.random(frame.shape) < 0.2
    gaps[np.arange(ROWS), random.integers(frame.shape[1], size=ROWS)] = False  # or a last row could vanish
    return frame.mask(gaps)


@pytest.mark.parametrize("suffix", [*WRITTEN, ".xpt", ".sas7bdat"])
@settings(max_examples=3, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    seed=st.integers(0, 2**32),
    words=st.lists(st.sampled_from(WORDS), min_size=2, max_size=4, unique=True),
    scale=st.sampled_from([1e-7, 1.0, 1e11]),
)
def test_no_observed_cell_changes_from_any_format_to_any_other(tmp_path_factory, suffix, seed, words, scale):
    folder = tmp_path_factory.mktemp("formats")
    source = save(table(seed, words, scale), folder / f"in{suffix}")
    before, model = load(source), tiny_fit(source)
    assert list(model.schema.values()) == ["number", "integer", "category", "date", "date"]
    for target in (folder / f"out{each}" for each in WRITTEN):
        model.impute(source, out=target)
        after = load(target)
        assert after.shape == before.shape
        assert after.notna().all().all()
        assert ((after == before) | before.isna()).all().all(), target.name
        assert set(after["word"]) <= set(words)


def test_a_path_goes_to_every_method(tmp_path):
    source = save(table(0), tmp_path / "in.csv")
    model = tiny_fit(str(source), kinds={"number": "number"})
    assert model.schema["number"] == "number"
    for result in (model.impute(source), model.reconstruct(source), *model.draw(source, n=2)):
        assert result.shape == (ROWS, 5)
        assert not any(column.null_count for column in result.columns)
    assert np.isfinite(model.log_likelihood(source)).all()
    assert model.partial_fit(source).infer(source).mean.shape[1] == ROWS
    model.report(source).save(tmp_path / "report.html")

    np.save(tmp_path / "in.npy", [[0.5, 1], [np.nan, 2], [1.5, np.nan]])
    model = tiny_fit(tmp_path / "in.npy", kinds={1: "category"})
    model.impute(tmp_path / "in.npy", out=tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy")[2, 1] in (1, 2)


@pytest.mark.parametrize("name", ["part-0", "data.pq", "data.parquet.gz"])
def test_a_parquet_file_may_have_any_name(tmp_path, name):
    table(0).to_parquet(tmp_path / name)
    assert len(tiny_fit(tmp_path / name).schema) == 5


def test_python_is_told_that_flags_are_the_commands(tmp_path):
    (tmp_path / "in.csv").write_bytes("town,x\nKöln,1\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"--encoding.*Flags belong to the command"):
        tiny_fit(tmp_path / "in.csv")


def test_draws_of_a_gzip_file_are_numbered_and_keep_its_bytes(tmp_path):
    source = save(table(0), tmp_path / "in.csv")
    (tmp_path / "in.CSV.gz").write_bytes(gzip.compress(source.read_bytes()))
    assert impute(source, tmp_path / "plain.csv", "--draws", 2) == 0
    assert impute(tmp_path / "in.CSV.gz", tmp_path / "out.csv.gz", "--draws", 2) == 0
    assert (
        gzip.decompress((tmp_path / "out-02.csv.gz").read_bytes()) == (tmp_path / "plain-02.csv").read_bytes()
    )


def test_a_gzip_file_that_expands_too_far_is_refused_before_its_end(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(compression, "_HARMLESS_BYTES", 10**6)
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 5 * 10**6) + b"never read")
    assert impute(tmp_path / "in.csv.gz", tmp_path / "out.csv") == 1
    assert "200 times its size, which is the limit" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".csv.gz", ".xlsx", ".dta", ".sav", ".xpt", ".sas7bdat"])
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_file_that_is_cut_short_is_refused(tmp_path, capsys, suffix, kept):
    source = save(pd.concat([table(0)] * 20), tmp_path / f"in{suffix}")
    source.write_bytes(source.read_bytes()[: int(kept * source.stat().st_size) + 1])
    assert impute(source, tmp_path / "out.csv") == 1
    assert f"{source}: it is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "message"),
    [("out.xpt", "can only be read"), ("out.dta.gz", "may add .gz"), ("out.xls", "must end in one of")],
)
def test_a_format_that_cannot_be_written_is_refused(tmp_path, capsys, target, message):
    assert impute(save(table(0), tmp_path / "in.csv"), tmp_path / target) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("library", "suffix"), [("pyreadstat", ".sav"), ("openpyxl", ".xlsx")])
def test_a_missing_library_is_named_with_the_extra(tmp_path, monkeypatch, capsys, library, suffix):
    plain, other = (save(table(0), tmp_path / f"in{each}") for each in (".csv", suffix))
    monkeypatch.setitem(sys.modules, library, None)
    for source, target in ((plain, other), (other, plain)):
        assert impute(source, target) == 1
        assert f'needs {library}. Install it with pip install ".[all]"' in capsys.readouterr().err


@pytest.mark.parametrize("cure", [".gz", ".xlsx", ".parquet"])
def test_a_binary_file_with_the_name_of_a_text_file_is_named_for_what_it_is(tmp_path, capsys, cure):
    frame, path = pd.DataFrame({"x": [1.5, None]}), tmp_path / f"in{cure}"
    {".gz": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}[cure](path)
    assert impute(path.rename(tmp_path / "in.csv"), tmp_path / "out.csv") == 1
    assert cure in capsys.readouterr().err.partition("it is not text")[2]
