import csv
import errno
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vadfast
from vadfast import cli

ROOT = Path(__file__).parents[2]
HOSTILE = ['a"; DROP TABLE t', "<script>\x1b[2J"]
HEADER = ["user_id", *HOSTILE, "zip", "grade", "day", "ok"]
GAPS = ("", "NA", "-200.0")


def make_rows(count=60):
    random = np.random.default_rng(0)
    rows = [
        [
            str(row),
            f"{x:.2f}",
            str(round(100 + 20 * x)),
            "01234" if x > 0 else "20500",
            str(1 + (x > 0)),
            f"{1 + row % 28:02}/03/2024",
            "TRUE" if x > 0 else "FALSE",
        ]
        for row, x in enumerate(random.normal(size=count))
    ]
    for place, row in enumerate(rows[: 3 * len(HEADER)]):
        row[place % len(HEADER)] = GAPS[place // len(HEADER)]
    return rows


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def run(*words):
    return cli.main([str(word) for word in words])


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr("vadfast.cli.commands.fit_model", short_fit)


def short_fit(table, **options):
    return vadfast.fit(table, **options | {"effort": "fast", "epochs": 20, "members": 1})


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_csv(tmp_path / "in.csv", [HEADER, *make_rows()])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    data = write_csv(folder / "in.csv", [HEADER, *make_rows()])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vadfast.cli.commands.fit_model", short_fit)
        assert run("fit", data, "-o", folder / "model", "--na", "-200", "--kind", "grade=category") == 0
    return folder / "model"


def assert_only_gaps_changed(path):
    for old, new in zip([HEADER, *make_rows()], read_csv(path), strict=True):
        assert new[0] == old[0]
        for before, after in zip(old[1:], new[1:], strict=True):
            assert after not in GAPS if before in GAPS else after == before


def test_impute_fits_fills_and_sums_up(data, capsys):
    assert run("impute", data, "-o", "out.csv", "--na", "-200", "--report", "report.html") == 0
    assert_only_gaps_changed("out.csv")
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("vadfast: warning: these columns are passed through")
    assert "--kind NAME=KIND overrides" in err
    assert "\x1b" not in err
    lines = [line.split()[:4] for line in err.splitlines()]
    assert ["user_id", "passthrough", "0", "3"] in lines
    assert ["zip", "category", "3", "0"] in lines
    assert err.endswith("Filled 18 of 21 gaps in 60 rows, and wrote out.csv\n")
    report = (data.parent / "report.html").read_text()
    assert "&lt;script&gt;" in report
    assert "<script>" not in report


def test_the_output_may_be_the_input(data, model, capsys):
    assert run("impute", data, "-o", data, "--model", model, "--na", "-200", "--quiet") == 0
    assert_only_gaps_changed(data)
    assert capsys.readouterr().err == ""


def test_draws_are_numbered_and_seeded(data, model):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        words = ("--model", model, "--na", "-200", "--draws", 2, "--seed", seed)
        assert run("impute", data, "-o", f"{name}.csv", *words) == 0
    assert_only_gaps_changed("a-02.csv")
    assert read_csv("a-02.csv") != read_csv("a-01.csv") == read_csv("b-01.csv") != read_csv("c-01.csv")
    assert not os.path.exists("a.csv")


@pytest.mark.parametrize("header", [True, False])
def test_a_model_decides_how_one_row_is_read(data, model, header):
    write_csv(data, [HEADER] * header + [["", "1.50", "", "", "2", "", ""]])
    assert run("impute", data, "-o", data, "--model", model, *["--no-header"] * (not header)) == 0
    user, x, count, code, grade, day, ok = read_csv(data)[-1]
    assert (user, x, code, grade, ok) == ("", "1.50", "01234", "2", "true")
    assert int(count) > 100
    assert day.startswith("2024-03-")


def test_an_unseen_category_is_one_line(data, model, capsys):
    write_csv(data, [HEADER, ["1", "", "90", "20500", "9", "", ""]])
    assert run("impute", data, "-o", data, "--model", model, "-q") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("vadfast: warning: the table has categories that training did not: '9'")


def test_csv_to_parquet_and_back(data, model):
    assert run("impute", data, "-o", "out.parquet", "--model", model, "--na", "-200") == 0
    table = pq.read_table("out.parquet")
    assert [column.null_count for column in table.columns] == [3] + [0] * 6
    assert run("impute", "out.parquet", "-o", "out.tsv", "--model", model) == 0


def test_npy_with_a_marker_and_a_model_from_an_array(data):
    x = np.random.default_rng(0).normal(size=(40, 1)).astype(np.float32).repeat(2, axis=1)
    short_fit(x).save("model")
    x[:5, 0], x[5, 1] = -200, np.nan
    np.save("in.npy", x)
    for words in ([], ["--model", "model"]):
        assert run("impute", "in.npy", "-o", "out.npy", "--na", "-200,0", *words) == 0
        result = np.load("out.npy")
        assert result.dtype == x.dtype
        assert np.array_equal(result[6:], x[6:])
        assert np.abs(result).max() < 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("impute none.csv -o out.csv", "none.csv: No such file"),
        ("impute in.ods -o out.csv", "must end in one of .csv"),
        ("impute in.csv -o out.ods", "must end in one of .csv"),
        ("impute in.csv -o out.npy", "cannot go in a .npy"),
        ("impute in.csv -o none/out.csv", "there is no folder none"),
        ("impute in.csv -o out.csv --report none/report.html", "there is no folder none"),
        ("impute in.csv -o out.csv --report in.csv", "for something else"),
        ("impute in.csv -o out.csv --model in.csv", "not a vadfast model"),
        ("impute in.csv -o out.csv --model m --kind a=number", "cannot go with --model"),
        ("impute in.csv -o out.csv --encoding klingon", "not a known text encoding"),
        ("impute in.csv -o out.csv --na -200 --date-format %Q", "%Q"),
        ("impute in.csv -o out.csv --model m --checkpoint c", "cannot go with --model"),
        ("impute in.csv -o out.csv --checkpoint out.csv", "for something else"),
        ("fit in.csv -o model --checkpoint in.csv", "for something else"),
        ("fit in.csv -o model --report model", "for something else"),
        ("impute in.csv -o m.csv --model m.csv", "for something else"),
        ("impute in.csv -o out.csv --draws 2 --report out-02.csv", "for something else"),
        ("fit . -o model", "would become a part of"),
        ("fit in.csv -o in.csv", "for something else"),
        ("fit in.csv -o .", "it is a folder"),
    ],
)
def test_a_mistake_gets_one_line_before_any_fit(data, capsys, monkeypatch, words, message):
    monkeypatch.setattr("vadfast.cli.commands.fit_model", None)
    write_csv(data, [["a", "b"], ["x", "2024-01-31"]])
    assert run(*words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("vadfast: error: ")
    assert message in line


def test_a_checkpoint_belongs_to_one_fit(data, capsys):
    words = ("--na", "-200", "--checkpoint", "saved")
    assert run("fit", data, "-o", "model", *words) == 0
    assert run("impute", data, "-o", "out.csv", *words) == 0
    assert run("fit", data, "-o", "model", *words, "--seed", 1) == 1
    assert "checkpoint saved is from a run that differs in its seed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({"a": [1.5, 2.5]}, "--kind nope=number", "--kind names column 'nope', but the table has only"),
        ({"a": [1.5, 2.5]}, "--kind a=date", "--kind makes column 'a' 'date', but it holds double"),
        ({"a": [1.5, 2.5]}, "--kind a=boolean", "--kind makes column 'a' 'boolean', but it holds 1.5"),
        ({"a": [[1], [2]]}, "--kind a=number", "--kind makes column 'a' 'number', but its type can only"),
        ({"a": [1.5, 2.5]}, "--kind a=passthrough", "'a' (set by --kind). --kind NAME=KIND overrides this"),
        ({"a": [[1], [2]]}, "", "error: the table has no column to model"),
        ({"a": [np.nan, np.nan]}, "", "error: the table has no observed cell\n"),
        ({"a": [np.nan, np.nan]}, "--kind a=number", "error: the table has no observed cell\n"),
        ({"a": np.empty(0)}, "", "error: the table has shape (0, 1)"),
        ({"a": [1.5, np.inf]}, "", "the table is inf at row 1, column 'a'; pass it to --na if it is missing"),
    ],
)
def test_the_librarys_errors_name_flags(data, capsys, columns, flags, message):
    pq.write_table(pa.table(columns), "in.parquet")
    assert run("fit", "in.parquet", "-o", "model", *flags.split()) == 1
    assert message in capsys.readouterr().err


def test_a_table_that_does_not_suit_the_model_is_not_called_x(data, model, capsys):
    write_csv(data, [["a", "b"], ["1", "2"]])
    assert run("impute", data, "-o", "out.csv", "--model", model) == 1
    assert "error: the table lacks columns" in capsys.readouterr().err
    short_fit(np.random.default_rng(0).normal(size=(40, 3))).save("model")
    assert run("impute", data, "-o", "out.csv", "--model", "model") == 1
    assert "error: the table has 2 columns, but the model was fitted on 3" in capsys.readouterr().err


def test_a_name_that_looks_like_an_argument_is_printed_as_it_is(data, capsys):
    write_csv(data, [["kinds=", "kinds="], ["1", "2"]])
    assert run("fit", data, "-o", "model") == 1
    assert "2 columns are named 'kinds='" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    ["", "impute in.csv", "fit a -o b --kind a=text", "impute a -o b --draws 0", "fit a -o b --eff fast"],
)
def test_wrong_usage_gets_one_line(capsys, words):
    with pytest.raises(SystemExit, match="2"):
        run(*words.split())
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), 1, "cannot write in.csv: No space left"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_full_disk_or_ctrl_c_leaves_the_old_file(data, model, capsys, monkeypatch, fault, status, message):
    def fail(descriptor):
        raise fault

    old = data.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    assert run("impute", "in.csv", "-o", "in.csv", "--model", model, "--na", "-200") == status
    assert capsys.readouterr().err == f"vadfast: error: {message}\n"
    assert data.read_bytes() == old
    assert os.listdir() == ["in.csv"]


SCRIPT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["vadfast"]


@pytest.mark.parametrize(
    "start", [["-m", "vadfast"], ["-c", f"import pkgutil; pkgutil.resolve_name({SCRIPT!r})()"]]
)
def test_ctrl_c_while_torch_loads_gets_one_line(start, tmp_path):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit SIG_IGN
    try:
        done = subprocess.run(
            [sys.executable, *start, "doctor"],
            env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"},
            capture_output=True,
            text=True,
        )
    finally:
        signal.signal(signal.SIGINT, usual)
    assert (done.returncode, done.stderr) == (130, "vadfast: error: interrupted\n")


def test_a_killed_process_leaves_the_old_file(data, model):
    script = (
        "import os, runpy, signal, sys, vadfast.cli\n"
        "assert 'duckdb' not in sys.modules\n"
        "os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)\n"
        "runpy.run_module('vadfast', run_name='__main__')"
    )
    old = data.read_bytes()
    words = ["impute", data, "-o", data, "--model", model, "--na", "-200"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert (
        subprocess.run([sys.executable, "-c", script, *words], env=environment).returncode == -signal.SIGKILL
    )
    assert data.read_bytes() == old


def test_doctor_runs_each_backend(capsys, monkeypatch):
    assert run("doctor") == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["reference"].startswith("works")
    assert lines["cpu"].startswith("works")
    assert lines["cuda"].startswith(("works", "does not work: "))

    monkeypatch.setattr("vadfast.kernels.native.cpu.CpuOps.launch", lambda *_, **__: 1 / 0)
    assert run("doctor") == 0
    assert "cpu        does not work: division by zero" in capsys.readouterr().out


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--version")
    assert capsys.readouterr().out == f"vadfast {vadfast.__version__}\n"


def graded(names):
    """pandas saves the grades as 1.0 and 2.0, because of the gaps."""
    size = np.random.default_rng(0).normal(size=60)
    frame = pd.DataFrame(zip(size, 1.0 + (size > 0), np.where(size > 0, " big", " small"), strict=True))
    frame.iloc[::5, 1:] = None
    return frame.set_axis(names, axis=1)


@pytest.mark.parametrize("names", [[0, 1, 2], [" size", " grade", " word"]])
def test_a_model_from_python_fills_the_file_that_pandas_saves(data, capsys, names):
    frame = graded(names)
    model = short_fit(frame, kinds={names[1]: "category"})
    model.save("model")
    frame.to_csv(data)
    assert run("impute", data, "-o", "out.csv", "--model", "model") == 0
    err = capsys.readouterr().err
    assert "warning" not in err
    assert err.count("category") == 2
    assert Path("out.csv").read_text() == model.impute(frame).to_csv()


def test_a_model_from_a_file_fills_the_frame_that_pandas_reads(data):
    graded(["size", " grade", " word"]).to_csv(data, index=False)
    assert run("fit", data, "-o", "model", "--kind", "grade=category") == 0
    assert run("impute", data, "-o", "out.csv", "--model", "model") == 0
    pd.testing.assert_frame_equal(vadfast.load("model").impute(pd.read_csv(data)), pd.read_csv("out.csv"))


def test_pandas_reads_parquet_whose_column_has_changed_type(data):
    frame = graded(["size", "grade", "word"]).astype({"grade": "Int64"}).set_axis(range(100, 160))
    frame.to_parquet("in.parquet")
    assert run("impute", "in.parquet", "-o", "out.parquet", "--kind", "grade=number") == 0
    filled = pd.read_parquet("out.parquet")
    assert filled["grade"].dtype == float
    assert filled.index.equals(frame.index)
