"""Tables that are read a batch at a time. The sizes are patched, so that a few hundred rows are many."""

import warnings
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast import cli
from vadfast.data import batches, memory
from vadfast.io import readers, writers
from vadfast.io.csv import blocks, scan
from vadfast.io.options import ReadOptions
from vadfast.sources import training_data
from vadfast.sources.inputs import open_source
from vadfast.sources.schema_inference import with_inferred_schema

ROWS, SAMPLE, BATCH = 1000, 100, 128


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(training_data, "most_rows", lambda columns: SAMPLE)
    monkeypatch.setattr(batches, "BATCH_CELLS", 1)
    monkeypatch.setattr(batches, "LEAST_BATCH_ROWS", BATCH)


def sampled(X, mask=None, kinds=None, schema=None):
    return training_data.training_data(X, mask, kinds, np.random.default_rng(0), schema)


def whole_table(X, kinds=None):
    return with_inferred_schema(open_source(X).whole(), kinds)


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
    assert (~np.isnan(np.asarray(sample[:, 2]))).sum() == 3
    for _ in range(2):
        slices, chunks = zip(*data.chunks(), strict=True)
        assert [row for each in slices for row in range(ROWS)[each]] == list(range(ROWS))
        np.testing.assert_array_equal(torch.cat(chunks), values)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_frames_sample_has_the_rare_cells(convert):
    frame = convert(rare_facts())
    assert_stands_for(sampled(frame), whole_table(frame))


@pytest.mark.parametrize("convert", [np.array, torch.tensor, np.ma.masked_invalid])
def test_an_arrays_sample_has_the_rare_cells(convert):
    array = rare_facts().assign(
        city=lambda frame: frame.city.map({"Bonn": 0, "Oslo": 1, "Paris": 2}), day=np.inf
    )
    array, kinds = convert(array.to_numpy(float)), {3: "category", 4: "passthrough"}
    whole = whole_table(array, kinds)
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


def run(*words):
    return cli.main(list(map(str, words)))


def parquet(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)
    return path


def read_back(path, **options):
    return pa.concat_tables(readers.read(path, ReadOptions(**options)).batches())


def test_a_files_sample_has_the_rare_cells(tmp_path):
    table = pa.table(rare_facts())
    assert_stands_for(sampled(str(parquet(tmp_path / "in.parquet", table))), whole_table(table))


def test_a_file_of_unusual_types_is_sampled_and_filled(tmp_path):
    columns = {
        "x": hide(correlated(ROWS, 1))[:, 0],
        "view": pa.array(["a", "b", None, "a"] * (ROWS // 4), pa.string_view()),
        "tags": [[row] for row in range(ROWS)],
        "bytes": pa.array([b"x"] * ROWS, pa.binary_view()),
    }
    path = parquet(tmp_path / "in.parquet", columns)
    with pytest.warns(UserWarning, match="'tags' .not numbers.*'bytes' .not numbers"):
        model = vadfast.fit(path, **TINY)
    filled = model.impute(path)
    assert filled.schema == pq.read_schema(path)
    assert [column.null_count for column in filled.columns] == [0] * 4
    assert filled["tags"].to_pylist() == columns["tags"]


def test_a_folder_is_one_table(tmp_path):
    folder = tmp_path / "it's [a]*"
    parts = {
        "year=9/city=A%2FB/part.2.parquet": {
            "x": pa.array([1], pa.int32()),
            "word": pa.nulls(1, pa.float64()),
            "more": [1],
        },
        "year=9/city=A%2FB/part.10.parquet": {"word": pa.array(["a"]).dictionary_encode(), "x": [2.5]},
        "year=10/city=__HIVE_DEFAULT_PARTITION__/000": {
            "x": [None],
            "word": pa.array(["b"], pa.large_string()),
        },
        "year=10/empty.parquet": {"x": pa.array([], pa.string())},
        "_temporary/0.parquet": {"x": [7]},
    }
    for name, columns in parts.items():
        parquet(folder / name, columns)
    for name in ("_SUCCESS", "year=9/.part.crc"):
        (folder / name).touch()
    assert read_back(folder).to_pydict() == {
        "x": [1, 2.5, None],
        "word": [None, "a", "b"],
        "more": [1, None, None],
        "year": [9, 9, 10],
        "city": ["A/B", "A/B", None],
    }


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"x": ["a"]}, r"'x' is int64 in .*1.parquet and string in .*2.parquet"),
        ({"x": [0.5]}, r"1.parquet: column 'x' does not fit double"),
    ],
)
def test_parts_that_disagree_are_named(tmp_path, second, message):
    parquet(tmp_path / "1.parquet", {"x": [2**53 + 1]})
    parquet(tmp_path / "2.parquet", second)
    with pytest.raises(ValueError, match=message):
        read_back(tmp_path)


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(ValueError, match="holds no Parquet file"):
        sampled(tmp_path)
    path = parquet(tmp_path / "in.parquet", {"x": pa.array([], pa.float64())})
    (tmp_path / "notes.csv").write_text("x\n1\n")
    for X, mask, error, message in [
        (path, None, ValueError, "at least one row"),
        (path, [[1]], ValueError, "mask cannot go with a path"),
        (tmp_path / "*.parquet", None, FileNotFoundError, "local path"),
        (tmp_path, None, ValueError, "notes.csv: it is damaged, or is not"),
    ]:
        with pytest.raises(error, match=message):
            sampled(X, mask)


@pytest.fixture(scope="module")
def people():
    """The last batch alone has a gap in `count`, and the first has nothing but gaps in `grade`."""
    x = correlated(300, 3)
    count, grade = (9 * x[:, 1]).astype(int).tolist(), np.where(x[:, 2] > 0, "1", "2").tolist()
    table = pa.table(
        {
            "size": hide(x)[:, 0].astype(np.float32),
            "count": [*count[:-1], None],
            "grade": [None] * BATCH + grade[BATCH:],
            "side": pa.array([None, *np.where(x[1:, 0] > 0, "up", "down")]).dictionary_encode(),
        }
    )
    model = vadfast.fit(
        table.set_column(2, "grade", [list(map(int, grade))]),
        kinds={"count": "number", "grade": "category"},
        **TINY,
    )
    return table, model


def assert_same(streamed, whole):
    assert streamed.schema == whole.schema
    pd.testing.assert_frame_equal(
        streamed.to_pandas(), whole.to_pandas(), rtol=1e-4, atol=1e-4, check_categorical=False
    )


def test_a_path_gets_the_answers_of_its_table(people, tmp_path):
    table, model = people
    path = parquet(tmp_path / "in.parquet", table)
    assert_same(model.impute(path), model.impute(table))
    assert_same(model.reconstruct(path), model.reconstruct(table))
    assert_same(*(model.draw(X, n=2, row_offset=5)[1] for X in (path, table)))
    np.testing.assert_allclose(model.infer(path).mean, model.infer(table).mean, atol=1e-3)
    np.testing.assert_allclose(model.log_likelihood(path), model.log_likelihood(table), rtol=1e-3)
    assert model.impute(path, out=path) is None
    assert_same(pq.read_table(path), model.impute(table))


def test_a_label_is_spelled_as_another_batch_has_it(people, tmp_path):
    table, model = people
    grades = [grade and f"{grade}.0" for grade in table["grade"].to_pylist()]
    path = parquet(tmp_path / "in.parquet", table.set_column(2, "grade", [grades]))
    assert set(model.impute(path)["grade"].to_pylist()) == {"1.0", "2.0"}


def test_unseen_categories_in_many_batches_get_one_warning(people, tmp_path):
    table, model = people
    path = parquet(tmp_path / "in.parquet", table.set_column(3, "side", [["left"] * 200 + ["right"] * 100]))
    with pytest.warns(UserWarning, match="'left', 'right' in column 'side'") as caught:
        model.impute(path)
    assert len(caught) == 1


def test_an_unseen_category_in_a_saved_array_is_kept_with_one_warning(tmp_path):
    x = np.column_stack([correlated(300, 1), np.tile([1, 2, np.nan], 100)])
    model = vadfast.fit(x, kinds={1: "category"}, **TINY)
    x[[0, 299], 1] = 7, 8
    with pytest.warns(UserWarning, match="7, 8 in column 1") as caught:
        model.impute(x, out=tmp_path / "x.npy")
    assert len(caught) == 1
    filled = np.load(tmp_path / "x.npy")[:, 1]
    assert (filled[0], set(filled[1:-1]), filled[-1]) == (7, {1, 2}, 8)


def test_a_late_error_names_its_row_and_leaves_the_old_file(people, tmp_path):
    table, model = people
    path = parquet(tmp_path / "in.parquet", table.set_column(0, "size", [[0.0] * 299 + [np.inf]]))
    old = path.read_bytes()
    with pytest.raises(ValueError, match="inf at row 299, column 'size'"):
        model.impute(path, out=path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])


def test_a_wrong_out_is_explained(people, tmp_path):
    table, model = people
    parquet(tmp_path / "in.parquet", table)
    with pytest.raises(ValueError, match="would become a part of"):
        model.impute(tmp_path, out=tmp_path / "out.parquet")
    with pytest.raises(TypeError, match="For a data frame"):
        model.impute(table, out=tmp_path / "out.parquet")


def test_results_beyond_memory(people, tmp_path, monkeypatch):
    x = hide(correlated(300, 3)).astype(np.float32)
    model = vadfast.fit(x, **TINY)
    expected = model.impute(x)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    monkeypatch.setattr(memory, "memory_of", lambda device: 2000)
    monkeypatch.setattr(memory, "_SURELY_FITS", 0)
    on_disk = model.impute(mapped)
    assert not on_disk.flags.owndata
    np.testing.assert_array_equal(on_disk, expected)
    with pytest.raises(ValueError, match=r"must end in \.npy"):
        model.impute(mapped, out=tmp_path / "x.parquet")
    model.impute(mapped, ~np.isnan(x), out=tmp_path / "x.npy")
    result = np.load(tmp_path / "x.npy")
    assert result.dtype == x.dtype
    np.testing.assert_allclose(result, expected, atol=1e-4)
    monkeypatch.setattr(memory, "memory_of", lambda device: 4500)
    with pytest.raises(MemoryError, match="out=path"):
        people[1].impute(parquet(tmp_path / "in.parquet", people[0]))


def test_a_late_gap_widens_a_npy_file(tmp_path):
    values = [*range(299), None]
    source = readers.read(
        parquet(tmp_path / "in.parquet", {"x": pa.array(values, pa.int16())}), ReadOptions()
    )
    with writers.writing(tmp_path / "out.npy", source) as write:
        for block in source.blocks():
            write(block, block.table)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy")[:, 0], np.array(values, float))


def outcome(path, fills, **options):
    """All that a user can see of a text file: its values, what is written, the warnings and the error."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            source = readers.read(path, ReadOptions(**options))
        except ValueError as error:
            return str(error)
    with writers.writing(path.with_stem("out"), source) as write:
        for block in source.blocks():
            table = block.table
            write(
                block, pa.table({name: table[name].fill_null(fills.get(name)) for name in table.column_names})
            )
    values = pa.concat_tables(source.batches())
    return values, path.with_stem("out").read_bytes(), [str(each.message) for each in caught]


TEXTS = {
    "quotes at every edge": 'a,b\r\n"x\ny\r\n\r\n""z",1\r\n5" disk,\r\n\r\n "\n" ,3\r\n,4',
    "title, spacer and totals": "\ufeffSurvey,,\r,,\ra,b,c\rö,1,2\r,,\rö,,3\rp,4,5\rTotal,5,10\r,,\r,,\r",
    "one column": "b\n1\n\n\n3\n\n\n",
    "a total that is data": "a,b\nTotal,1\nx,\nx,3\nTotal,4\n",
    "a late short row": 'a,b\n"x\ny",1\nx,2\nx\nx,3\n',
    "an open quote": 'a,b\nx,1\n"x,2\nx,3\nx,4\n',
    "a late word": 'a,b\n"x\ny",1\nx,2\nx,3\nx,four\nx,5\n',
}


@pytest.mark.parametrize(
    ("name", "encoding"), [*((name, "utf-8") for name in TEXTS), ("one column", "utf-16")]
)
def test_blocks_of_one_line_are_read_as_the_whole_text(tmp_path, monkeypatch, name, encoding):
    path = tmp_path / "in.csv"
    path.write_bytes(TEXTS[name].encode(encoding))
    whole = outcome(path, {"a": "new", "b": 2}, encoding=encoding)
    monkeypatch.setattr(batches, "LEAST_BATCH_ROWS", 1)
    monkeypatch.setattr(blocks, "_CELL_LETTERS", 1)
    assert outcome(path, {"a": "new", "b": 2}, encoding=encoding) == whole


@pytest.mark.parametrize(
    ("usual", "late"),
    [
        ("12", "1.5"),
        ("12", "2.0"),
        ("12", "-12.5"),
        ("12", "07"),
        ("12", "twelve"),
        ("1.234", "1.234,5"),
        ("", "1,5"),
        ("01/02/2024", "01/13/2024"),
        ("2024-01-31", "2024-01-31 10:00"),
        ("DE", "NA"),
    ],
)
def test_a_cell_outside_the_sample_counts_as_it_would_inside(tmp_path, monkeypatch, usual, late):
    path = tmp_path / "in.csv"
    path.write_text("a;b\nx;-99.9\n" + f"x;{usual}\n" * 200 + f"x;{late}\nx;{usual}\n")
    monkeypatch.setattr(blocks, "_CELL_LETTERS", 4)
    whole = outcome(path, {}, na=["-99.9"])
    monkeypatch.setattr(scan, "sample_cells", lambda columns: 10)
    assert outcome(path, {}, na=["-99.9"]) == whole


def test_a_late_byte_of_another_encoding_is_placed(tmp_path):
    (tmp_path / "in.csv").write_bytes(b"a,b\n" + (b"x" * 97 + b",1\n") * 250 + b"\xf6,1\n")
    assert "byte 0xf6 at position 25004" in outcome(tmp_path / "in.csv", {})


def test_the_command_streams_draws_from_a_folder(people, tmp_path, monkeypatch, capsys):
    table, model = people
    monkeypatch.chdir(tmp_path)
    parquet(tmp_path / "in/0.parquet", table[:200])
    parquet(tmp_path / "in/1.parquet", table[200:])
    model.save("model")
    assert run("impute", "in", "-o", "out.parquet", "--model", "model", "--draws", 2, "--seed", 3) == 0
    assert_same(pq.read_table("out-02.parquet"), model.draw(table, n=2, seed=3)[1])
    gaps = int(table.to_pandas().isna().sum(axis=None))
    assert f"Filled {gaps} of {gaps} gaps in 300 rows" in capsys.readouterr().err


def test_the_command_fits_and_fills_a_long_text_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "vadfast.cli.commands.fit_model", lambda X, **options: vadfast.fit(X, **options | TINY)
    )
    frame, path = pd.DataFrame(hide(correlated(300, 2)), columns=["a", "b"]).round(2), tmp_path / "in.csv"
    frame.to_csv(path, index=False, na_rep="NA")
    assert run("impute", path, "-o", path, "--report", tmp_path / "report.html") == 0
    filled = pd.read_csv(path)
    assert filled.notna().all(axis=None)
    assert filled.where(frame.notna()).equals(frame)
    assert f">{frame.isna().sum(axis=None)}<" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("log", "name"), [("_delta_log", "Delta"), (".hoodie", "Hudi")])
def test_a_table_whose_log_says_which_files_count_is_refused(log, name, tmp_path):
    parquet(tmp_path / "part-0.parquet", {"x": [1.0, None, 3.0]})
    (tmp_path / log).mkdir()
    with pytest.raises(ValueError, match=f"is a {name} table"):
        vadfast.fit(tmp_path)
