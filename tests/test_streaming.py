"""Tables that are read a batch at a time. The sizes are patched, so that a few hundred rows are many."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from vadfast.data import stream, training_data
from vadfast.data.inputs import training_table

ROWS, SAMPLE, BATCH = 1000, 100, 128


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(training_data, "most_rows", lambda columns: SAMPLE)
    monkeypatch.setattr(stream, "BATCH_CELLS", 1)
    monkeypatch.setattr(stream, "LEAST_BATCH_ROWS", BATCH)


def sampled(X, mask=None, kinds=None, schema=None):
    return training_data.training_data(X, mask, kinds, np.random.default_rng(0), schema)


def rare_facts():
    """Each column has one cell that changes what is inferred of it."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": random.normal(size=ROWS),
            "count": random.integers(0, 9, ROWS).astype(float),
            "sparse": np.nan,
            "city": random.choice(["Bonn", "Paris"], ROWS),
            "day": [datetime(2024, 1, 1) + timedelta(row % 50) for row in range(ROWS)],
        }
    )
    frame.loc[::7, "size"] = np.nan
    frame.loc[701, "count"], frame.loc[702, "city"] = 2.5, "Oslo"
    frame.loc[703, "day"] = datetime(2024, 1, 9, 5)
    frame.loc[[400, 800, 900], "sparse"] = 1.0, 2.0, 3.0
    return frame


def assert_stands_for(data, whole):
    values = whole.read(slice(None))
    assert (data.rows, data.table.schema, data.table.container) == (ROWS, whole.schema, whole.container)
    assert SAMPLE < data.table.rows < 1.5 * SAMPLE
    sample = data.table.read(slice(None))
    np.testing.assert_array_equal(sample, values[data.positions])
    for extreme in (np.nanmin, np.nanmax):
        np.testing.assert_array_equal(extreme(sample, 0), extreme(values, 0))
    assert (~sample[:, 2].isnan()).sum() == 3
    for _ in range(2):
        slices, chunks = zip(*data.chunks(), strict=True)
        assert [row for each in slices for row in range(ROWS)[each]] == list(range(ROWS))
        np.testing.assert_array_equal(torch.cat(chunks), values)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_frames_sample_has_the_rare_cells(convert):
    frame = convert(rare_facts())
    assert_stands_for(sampled(frame), training_table(frame, None, None))


@pytest.mark.parametrize("convert", [np.array, torch.tensor, np.ma.masked_invalid])
def test_an_arrays_sample_has_the_rare_cells(convert):
    array = rare_facts().assign(
        city=lambda frame: frame.city.map({"Bonn": 0, "Oslo": 1, "Paris": 2}), day=np.inf
    )
    array, kinds = convert(array.to_numpy(float)), {3: "category", 4: "passthrough"}
    whole = training_table(array, None, kinds)
    assert_stands_for(sampled(array, kinds=kinds), whole)
    assert_stands_for(sampled(array, schema=whole.schema), whole)


def test_a_small_table_is_whole():
    data = sampled(rare_facts()[:SAMPLE])
    assert (data.positions, data.rows, data.table.rows) == (None, SAMPLE, SAMPLE)


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame])
def test_a_bad_cell_outside_the_sample_is_refused_with_its_row(convert):
    values = np.random.default_rng(0).normal(size=(ROWS, 2))
    values[777, 1] = np.inf
    with pytest.raises(ValueError, match="inf at row 777, column 1"):
        sampled(convert(values))
    values[777, 1] = np.nan
    with pytest.raises(ValueError, match=r"row 777, column 1.*flipped"):
        sampled(convert(values), np.ones((ROWS, 2)))


def test_a_word_among_numbers_is_refused_with_its_row():
    text = pa.table({"x": ["1"] * 777 + ["one"] + ["2"] * 222})
    with pytest.raises(ValueError, match="row 777 is 'one'"):
        sampled(text, kinds={"x": "number"})
