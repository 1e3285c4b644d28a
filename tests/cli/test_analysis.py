"""The command line's rules, groups, shifts and long files."""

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


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("[where\n", [], "not a TOML file"),
        ("[when]\n", [], "it has 'when'"),
        ("where = 'a'\n", [], "where must be a table"),
        ("[derived]\npay.year = '1'\n", [], "starts with pay. needs quotes"),
        ("", ["--long"], "need --draws"),
        ("", ["--draws", 2, "--shift", "wage=1"], "--shift names column 'wage'"),
        ("", ["--model", "m"], "--rules cannot go with --model"),
    ],
)
def test_a_mistake_is_named(table, tmp_path, capsys, text, flags, message):
    (tmp_path / "rules.toml").write_text(text)
    assert impute("in.csv", "out.csv", "--rules", "rules.toml", *flags) == 1
    assert message in capsys.readouterr().err
