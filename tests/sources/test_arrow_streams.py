"""Anything that gives an Arrow stream, as X."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

import vadfast
from tests.tables import TINY, correlated, hide

pytestmark = pytest.mark.filterwarnings("ignore:these columns are passed through")

_CELLS = hide(correlated(rows=300, columns=5))
TABLE = pa.table(
    {
        "a": pa.array(_CELLS[:, 0], from_pandas=True),
        "b": pa.array(_CELLS[:, 1], from_pandas=True),
        "count": pa.array((10 + 3 * _CELLS[:, 2]).round(), from_pandas=True).cast(pa.int64()),
        "side": pa.array(np.where(_CELLS[:, 3] > 0, "left", "right"), mask=np.isnan(_CELLS[:, 3])),
        "person_id": np.arange(300) // 5,
    }
)
STREAMS = {
    "reader": lambda table: table.to_reader(7),
    "lazy frame": lambda table: pl.from_arrow(table).lazy(),
    "relation": lambda table: duckdb.connect().from_arrow(table),
    "data set": ds.dataset,
    "scanner": lambda table: ds.dataset(table).scanner(),
}


@pytest.fixture(scope="module")
def model():
    return vadfast.fit(TABLE, **TINY)


@pytest.fixture
def _small_batches(monkeypatch):
    monkeypatch.setattr("vadfast.io.spooled.batch_rows", lambda columns: 40)


@pytest.mark.usefixtures("_small_batches")
@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_a_stream_gets_what_its_table_does(stream, model):
    for use in (model.impute, model.reconstruct, lambda X: model.draw(X, n=3)[1]):
        result = use(stream(TABLE))
        assert isinstance(result, pa.RecordBatchReader)
        assert result.read_all().to_pydict() == use(TABLE).to_pydict()
    np.testing.assert_allclose(model.log_likelihood(stream(TABLE)), model.log_likelihood(TABLE), rtol=1e-4)
    assert vadfast.fit(stream(TABLE), **TINY).impute(TABLE) == model.impute(TABLE)
    assert model.impute(stream(TABLE[:0])).read_all().shape == (0, 5)


@pytest.mark.usefixtures("_small_batches")
def test_a_stream_is_read_only_as_far_as_its_fills_are(model):
    read = []

    def batches():
        while True:
            read.append(len(TABLE))
            yield from TABLE.to_batches()

    filled = model.impute(pa.RecordBatchReader.from_batches(TABLE.schema, batches()), columns=["a"])
    assert not read
    first = filled.read_next_batch()
    assert (len(read), first["a"].null_count) == (1, 0)
    assert first["b"] == TABLE["b"][: len(first)].combine_chunks()


@pytest.mark.usefixtures("_small_batches")
def test_a_streams_types_hold_the_fills_of_every_batch(model):
    whole = pa.array([1] * 299 + [None], pa.int32())
    side = (
        pa.array(["left"] * 200 + [None] * 100)
        .dictionary_encode()
        .cast(pa.dictionary(pa.int8(), pa.string()))
    )
    limits = pa.array(["0.5"] * 299 + ["<-2"])
    table = TABLE.set_column(0, "a", whole).set_column(1, "b", limits).set_column(3, "side", side)
    table = table.set_column(2, "count", pa.nulls(300))
    filled = model.impute(table.to_reader()).read_all()
    assert filled.schema.types[:3] == [pa.float64(), pa.string(), pa.int64()]
    assert filled.to_pydict() == model.impute(table).to_pydict()
    assert float(filled["b"][-1].as_py()) < -2


@pytest.mark.usefixtures("_small_batches")
def test_an_error_names_its_row_and_a_new_category_is_named_once(model):
    table = TABLE.set_column(0, "a", pa.array([0.0] * 250 + [np.inf] * 50))
    with pytest.raises(ValueError, match="row 250, column 'a'"):
        model.impute(table.to_reader()).read_all()
    with pytest.warns(UserWarning, match="'up' in column 'side'") as caught:
        model.impute(TABLE.set_column(3, "side", pa.array(["up"] * 300)).to_reader()).read_all()
    assert len(caught) == 1
    with pytest.raises(ValueError, match="lacks column 'a'"):
        model.impute(TABLE.drop_columns("a").to_reader())
    with pytest.raises(ValueError, match="mask cannot go with a stream"):
        model.impute(TABLE.to_reader(), np.ones(TABLE.shape))


@pytest.mark.usefixtures("_small_batches")
def test_groups_span_batches_and_a_stream_can_go_to_a_file(tmp_path):
    model = vadfast.fit(TABLE.to_reader(), groups="person_id", **TINY)
    assert model.impute(TABLE.to_reader()).read_all() == model.impute(TABLE)
    model.impute(TABLE.to_reader(), out=tmp_path / "filled.parquet")
    assert pq.read_table(tmp_path / "filled.parquet") == model.impute(TABLE)


def test_the_posteriors_of_a_subsample_come_from_the_streams_copy(monkeypatch):
    monkeypatch.setattr("vadfast.sources.training_data.most_rows", lambda columns: 100)
    model = vadfast.fit(TABLE.to_reader(), **TINY | {"epochs": None})
    assert model.posteriors.mean.shape[1] == len(TABLE)


@pytest.mark.usefixtures("_small_batches")
@pytest.mark.parametrize("labels", [["left"], ["right", "left"]])
def test_an_enum_keeps_every_fill_on_its_way_back_to_polars(labels, model, tmp_path):
    side = pl.col("side").cast(pl.Enum(labels), strict=False)
    frame = pl.from_arrow(TABLE).with_columns(side).sort("side", nulls_last=True)
    model.impute(frame.lazy(), out=tmp_path / "out.parquet")
    expected = model.impute(frame)["side"]
    assert set(expected) == {"left", "right"}
    for result in (
        model.impute(frame.lazy()),
        model.impute(frame.to_arrow()),
        pl.read_parquet(tmp_path / "out.parquet"),
    ):
        found = pl.DataFrame(result)["side"]
        assert found.to_list() == expected.to_list()
        assert len(labels) == 1 or found.dtype == pl.Enum(labels)


@pytest.mark.usefixtures("_small_batches")
def test_a_dictionary_of_views_and_a_guessed_type_are_filled(model):
    frame = pl.from_arrow(TABLE).with_columns(pl.col("side").cast(pl.Categorical), b=pl.lit(None, pl.Date))
    for use in (model.impute, lambda X: model.draw(X, n=1)[0]):
        result = use(pa.RecordBatchReader.from_stream(frame)).read_all()
        assert result.to_pydict() == use(frame).to_dict(as_series=False)


def test_a_few_rows_are_read_as_many_are(model):
    assert model.impute({"a": np.float32("nan"), "b": 1.0}) == model.impute({"b": 1.0})
    frame = pl.from_arrow(TABLE).with_columns(pl.col("count").cast(pl.Int128))
    for rows in (frame[:20], frame):
        with pytest.raises(TypeError, match="count"):
            model.impute(rows)
