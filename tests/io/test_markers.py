"""A fill must not be a value that its file reads as a gap."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from tests.io.filling import impute, tiny_fit
from vadfast.io.options import ReadOptions
from vadfast.io.readers import read

ROWS = 300


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_no_draw_is_a_marker(tmp_path, suffix):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "count": random.poisson(9, ROWS),
            "change": random.laplace(0, 0.3, ROWS).round(1),
            "wind": random.normal(0, 15, ROWS).round() % 360,
            "day": (pd.Timestamp("2024-03-05") + pd.to_timedelta(random.integers(-4, 5, ROWS), "D")).date,
        }
    )
    table = table.mask(random.random(table.shape) < 0.3)
    source, markers = tmp_path / f"in{suffix}", ["0", "9", "10", "2024-03-05"]
    table.to_csv(source, index=False) if suffix == ".csv" else table.to_parquet(source)
    flags = [f"--na={each}" for each in markers]
    assert impute(source, tmp_path / f"out{suffix}", "--draws=4", "--kind=wind=angle", *flags) == 0
    for path in tmp_path.glob("out-*"):
        assert read(path, ReadOptions(na=markers)).gap_counts() == [0, 0, 0, 0]


def test_a_fill_leaves_a_marker_only_as_the_rules_allow(tmp_path, capsys):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.integers(5, 14, ROWS), "b": random.integers(1, 5, ROWS)}, dtype="Int64")
    table["sum"] = table["a"] + table["b"]
    table.loc[::2, ["a", "sum"]] = None
    table.to_csv(tmp_path / "in.csv", index=False)
    (rules := tmp_path / "rules.toml").write_text('[derived]\nsum = "a + b"')
    assert impute(tmp_path / "in.csv", tmp_path / "out.csv", "--na=9", "--rules", rules, "--draws=1") == 0
    drawn = pd.read_csv(tmp_path / "out-01.csv")
    assert (drawn["sum"] == drawn["a"] + drawn["b"]).all()
    assert (drawn["a"][::2] != 9).all()
    # A true 9 is a gap too, and the rest of its row gives it back.
    assert "some fills of 'a', 'sum' no value but a marker" in capsys.readouterr().err


def test_a_models_category_that_an_spss_file_declares_missing_is_refused(tmp_path, capsys):
    table = pd.DataFrame({"x": np.arange(60) / 7, "town": ["NK"] * 50 + ["Ulm"] * 10})
    tiny_fit(table).save(model := tmp_path / "model")
    pyreadstat.write_sav(table, tmp_path / "in.sav", missing_ranges={"town": ["NK"]})
    assert impute(tmp_path / "in.sav", tmp_path / "out.sav", "--model", model) != 0
    assert "filled with 'NK', which the file declares missing" in capsys.readouterr().err
    assert not (tmp_path / "out.sav").exists()


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_marker_of_0_matches_minus_0(tmp_path, suffix):
    table, path = pd.DataFrame({"x": [-0.0, 0, 1.5], "y": [1, 2, 3]}), tmp_path / f"in{suffix}"
    table.to_csv(path, index=False) if suffix == ".csv" else table.to_parquet(path)
    assert read(path, ReadOptions(na=["0"])).gap_counts() == [2, 0]
