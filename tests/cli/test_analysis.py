"""The command line's rules, groups, shifts and long files."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.io.filling import impute
from vadfast.data import batches

RULES = """
groups = "home"

[where]
pay = "job == 'yes'"

[derived]
"pay.year" = "12 * pay"

[bounds]
start = [10, "age"]
age = { high = 120 }
"""


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    job, age = random.choice(["yes", "no"], 90), random.integers(18, 80, 90)
    pay = np.where(job == "yes", random.integers(1000, 3000, 90), np.nan)
    table = pd.DataFrame(
        {"job": job, "age": age, "start": random.integers(10, age), "pay": pay, "pay.year": 12 * pay}
    )
    table = table.mask(random.random(table.shape) < 0.2).assign(home=np.arange(90) // 3)
    table.to_csv("in.csv", index=False)
    (tmp_path / "rules.toml").write_text(RULES, "utf-8-sig", newline="\r\n")
    return table


def test_rules_come_from_one_file(table, capsys):
    assert impute("in.csv", "out.csv") == 0
    assert (
        "'pay.year' are empty wherever 'job' is 'no'. If that was not asked, say so with [where]"
        in capsys.readouterr().err
    )
    assert impute("in.csv", "out.csv", "--rules", "rules.toml") == 0
    assert "empty wherever" not in capsys.readouterr().err
    filled = pd.read_csv("out.csv")
    assert filled["pay"].notna().equals(filled["job"] == "yes")
    np.testing.assert_array_equal(filled["pay.year"], 12 * filled["pay"])
    assert filled["start"].between(10, filled["age"]).all()


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_long_file_has_the_table_and_then_its_draws(table, monkeypatch, suffix):
    monkeypatch.setattr(batches, "BATCH_CELLS", 1)
    monkeypatch.setattr(batches, "LEAST_BATCH_ROWS", 32)
    table.to_parquet("in.parquet")
    flags = ["--draws", 2, "--groups", "home", "--shift", "age=100"]
    assert (
        impute("in.parquet", f"long{suffix}", *flags, "--long")
        == impute("in.parquet", "each.parquet", *flags)
        == 0
    )
    long = (
        pd.read_csv("long.csv", keep_default_na=False, na_values="NA")
        if suffix == ".csv"
        else pd.read_parquet("long.parquet")
    )
    assert long[".imp"].tolist() == [0] * 90 + [1] * 90 + [2] * 90
    assert long[".id"].tolist() == [*range(1, 91)] * 3
    expected = pd.concat(
        [table, *map(pd.read_parquet, ["each-01.parquet", "each-02.parquet"])], ignore_index=True
    )
    pd.testing.assert_frame_equal(long.iloc[:, 2:], expected, check_dtype=False)
    assert expected["age"][90:180][table["age"].isna().to_numpy()].min() > 100


def long_column(suffix, name, *flags):
    """As the file spells it."""
    assert impute("in.csv", f"long{suffix}", "--draws", 2, "--long", *flags) == 0
    if suffix == ".parquet":
        return pd.read_parquet("long.parquet")[name].fillna("NA")
    return pd.read_csv(f"long{suffix}", sep="\t" if suffix == ".tsv" else ",", na_filter=False)[name]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".parquet"])
@pytest.mark.parametrize("guarded", ["\t=1+1", " @SUM(A1)", "'-2+3"])
def test_a_long_file_keeps_what_stops_text_from_being_a_formula(table, suffix, guarded):
    table.assign(note=[guarded, "plain", None] * 30).to_csv("in.csv", index=False)
    notes = long_column(suffix, "note")
    assert notes[:90].tolist() == [guarded, "plain", "NA"] * 30
    assert set(notes[90:]) == {guarded, "plain"}
    assert guarded in set(notes[92::3])


def test_a_long_file_spells_a_gap_unlike_any_value(table, capsys):
    table.assign(land=["NA", "ZA", None] * 30).to_csv("in.csv", index=False)
    lands = long_column(".csv", "land", "--not-na", "NA")
    assert lands[:90].tolist() == ["NA", "ZA", ""] * 30
    assert set(lands[90:]) == {"NA", "ZA"}
    assert 'na.strings = ""' in capsys.readouterr().err

    table.assign(land=pd.Categorical(["NA", "", None] * 30)).to_parquet("in.parquet")
    assert impute("in.parquet", "long.csv", "--draws", 1, "--long") == 0
    assert pd.read_csv("long.csv", na_filter=False)["land"][:90].tolist() == ["NA", "", "NA_"] * 30


def test_a_long_file_has_gaps_in_place_of_markers(table):
    table.fillna({"age": -99}).to_parquet("in.parquet")
    assert impute("in.parquet", "long.parquet", "--draws", 1, "--long", "--na", -99) == 0
    pd.testing.assert_series_equal(pd.read_parquet("long.parquet")["age"][:90], table["age"])


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_more_draws_than_files_can_be_open_are_refused_before_the_input_is_read(table, suffix):
    script = (
        "import resource; from vadfast import cli; resource.setrlimit(resource.RLIMIT_NOFILE, (60, 200))\n"
        "assert cli.main('impute absent.csv -o out.csv --draws 300'.split()) == 1\n"
        f"assert cli.main('impute in.csv -o out{suffix} --draws 70 --effort fast -q'.split()) == 0"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "more open files than this system allows; pass --long" in done.stderr
    assert len(list(Path().glob(f"out-*{suffix}"))) == 70


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("[where\n", [], "not a TOML file"),
        ("[when]\n", [], "it has 'when'"),
        ("where = 'a'\n", [], "where must be a table"),
        ("[derived]\npay.year = '1'\n", [], "starts with pay. needs quotes"),
        ("", ["--long"], "need --draws"),
        ("", ["--draws", 10**9], "at most 100,000, and that many need --long"),
        ("", ["--draws", 10**9, "--long"], "at most 100,000"),
        ("", ["--draws", 2, "--shift", "wage=1"], "--shift names column 'wage'"),
        ("", ["--model", "m"], "--rules cannot go with --model"),
    ],
)
def test_a_mistake_is_named(table, tmp_path, capsys, text, flags, message):
    (tmp_path / "rules.toml").write_text(text)
    assert impute("in.csv", "out.csv", "--rules", "rules.toml", *flags) == 1
    assert message in capsys.readouterr().err


def test_a_trial_goes_through_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, (person, visit) = np.random.default_rng(0), np.divmod(np.arange(360), 3)
    table = pd.DataFrame({"site": person // 20, "person": person % 20, "visit": visit})
    table["arm"] = np.where(person % 2, "drug", "placebo")
    gaps = (visit == 2) & (person % 3 == 0)
    table["y"] = np.where(gaps, np.nan, 5.0 * (person % 2) * visit + random.normal(size=360)).round(2)
    table.to_csv("in.csv", index=False)
    Path("plan.toml").write_text('groups = ["site", "person"]\nanalysis = "y ~ arm * visit"\n', "utf-8")
    flags = ["--groups", "site", "--groups", "person", "--analysis", "y ~ arm * visit"]

    def treated(*more):
        assert impute("in.csv", "out.csv", "--time", "visit", "--draws", 1, *more) == 0
        return pd.read_csv("out-01.csv")["y"][gaps & (person % 2 == 1)].to_numpy()

    plain = treated(*flags)
    np.testing.assert_array_equal(treated("--rules", "plan.toml"), plain)
    np.testing.assert_allclose(treated(*flags, "--shift", "y=3 * (arm == 'drug')"), plain + 3, atol=0.02)
    assert (plain - treated(*flags, "--reference", "arm=placebo")).mean() == pytest.approx(10, abs=1)
