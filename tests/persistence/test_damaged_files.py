"""A damaged model file gives a clear error or a model that works, even if its checksum is right.

For a longer search, set VADFAST_EXAMPLES to some thousands.
"""

import contextlib
import copy
import math
import os
import traceback
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast.persistence import storage

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
seeded = settings(
    max_examples=int(os.environ.get("VADFAST_EXAMPLES", 80)), derandomize=True, database=None, deadline=None
)

NUMBERS = [0, 1, -1, 2, 3, 0.5, 1e-30, 1e30, -3e38, 1e300, 2**31, math.inf, -math.inf, math.nan]
TYPES = [
    *("double", "int8", "uint64", "bool", "string", "null", "binary", "decimal128(99, 2)", "decimal32(3, 1)"),
    *("date32[day]", "time32[s]", "duration[ns]", "timestamp[x, tz=UTC]", "timestamp[s, tz=Nowhere]"),
    *("dictionary<values=double, indices=int8, ordered=1>", "dictionary<values=?, indices=int7, ordered=0>"),
]
# Values that are right somewhere, by the field that they suit. They pass the checks on a field by itself.
PLAUSIBLE = {
    "preset": ["default", "paper"],
    "effort": ["best"],
    "inference": ["adam", "encoder", "metropolis"],
    "latent_optimizer": ["sgd"],
    "noise": ["fixed", "column", "cell"],
    "activation": ["relu", "silu"],
    "container": ["pandas", "polars", "pyarrow", "numpy.float16", "torch.bfloat16"],
    "hidden": [[], [16384] * 64],
    "kind": ["number", "integer", "date", "category", "boolean", "passthrough"],
    "storage": TYPES,
    "dtype": ["object", "arrow", "category", "Int8", "boolean", "string", "datetime64[ns]", "complex", "V9"],
    "categories": [[0, 1, 2], [10**30, 1, 2], [math.nan, math.inf, 0.5], ["\ud800", "", "a"]],
    "levels": [["a", "a"], [10**30], [math.nan], list(range(200))],
}
STRAY = [None, True, "", "x", "\ud800", [], [None], [[1]], {}, {"x": 1}, 10**400, *NUMBERS]


def mixed_frame(rows=120):
    x = correlated(rows)
    colour = np.array(["blue", "green", "red"])[np.digitize(x[:, 0], [-0.4, 0.4])]
    return pd.DataFrame(
        {
            "size": np.exp(x[:, 1]),
            "count": pd.array(np.rint(3 * x[:, 2]).clip(0), "Int64"),
            "colour": pd.Categorical(colour),
            "code": np.char.upper(colour),
            "flag": pd.array(x[:, 3] > 0, "boolean"),
            "day": pd.Timestamp("2020-06-01", tz="Europe/Paris") + pd.to_timedelta(x[:, 4].round(1), "D"),
            "name": [f"row {row}" for row in range(rows)],
        }
    ).mask(np.random.default_rng(0).random((rows, 7)) < 0.15)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def models(folder):
    """By name: a sound file, some rows for it, and the `decoder` that it loads with."""
    frame, array = mixed_frame(), hide(correlated(rows=12, columns=4))
    coded = np.column_stack([array, np.arange(12) % 3])
    found = {}
    for name, table, options in [
        ("pandas", frame, TINY | {"members": 1}),
        ("polars", pl.from_pandas(frame[:30]), TINY | {"inference": "encoder", "members": 1}),
        ("paper", coded, TINY | {"preset": "paper", "kinds": {4: "category"}}),
        ("array", array, TINY),
        ("module", array, {"epochs": 1, "decoder": torch.nn.Linear(2, 4)}),
    ]:
        vadfast.fit(table, **options).save(folder / name)
        found[name] = folder / name, table[:4], options.get("decoder")
    assert len(storage.read(folder / "pandas")[0]["clauses"])
    found["old"] = Path(__file__).parents[1] / "fixtures/v1-paper.safetensors", array[:6], None
    return found


@contextlib.contextmanager
def clear_errors_only(*types):
    """Lets pass only errors that vadfast raises itself, in its own words."""
    try:
        yield
    except types as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        if not (origin.filename.startswith(vadfast.__path__[0]) and origin.line.startswith("raise ")):
            raise


def load_and_use(path, rows, decoder):
    with clear_errors_only(ValueError):
        model = vadfast.load(path, decoder=copy.deepcopy(decoder))
        for use in (
            model.impute,
            model.reconstruct,
            model.infer,
            model.log_likelihood,
            model.report,
            lambda rows: model.draw(rows, n=2),
            lambda rows: model.sample(len(rows)),
        ):
            # An altered schema can be that of another table, whose columns have other types than these.
            with clear_errors_only(ValueError, TypeError):
                use(rows)


def alter_array(choose, arrays):
    name = choose(sorted(arrays))
    array, how = arrays[name], choose(["one value", "all values", "type", "shape", "presence"])
    with np.errstate(all="ignore"):
        if how == "presence":
            del arrays[name]
        elif how == "type":
            arrays[name] = array.astype(choose(["bool", "uint8", "int32", "int64", "f2", "f4", "f8"]))
        elif how == "shape":
            array = np.atleast_1d(array)
            shapes = [array[:0], array[:1], array[1:], array[..., 1:], array.T, array[None], array.sum()]
            arrays[name] = np.array(choose([*shapes, np.concatenate([array, array])]), order="C")
        elif array.size:
            where = choose(range(array.size)) if how == "one value" else slice(None)
            array.flat[where] = np.array(choose(NUMBERS)).astype(array.dtype)


def resize_bank(choose, arrays):
    """All of its parts alike, so that their shapes still agree."""
    entries = choose([0, 1, 2, 97])
    for name in [name for name in arrays if name in ("0.bank.z", "0.bank.log_weight")]:
        arrays[name] = np.resize(arrays[name], (entries, *arrays[name].shape[1:]))


def paths(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (key,)
            yield from ((key, *rest) for rest in paths(node[key]))


def alter_info(choose, info, plausibly):
    if not (found := [path for path in paths(info) if path[-1] in PLAUSIBLE or not plausibly]):
        return
    *route, key = choose(found)
    parent = reduce(getitem, route, info)
    if not plausibly and choose([False, False, False, True]):
        del parent[key]
    else:
        parent[key] = copy.deepcopy(choose([*PLAUSIBLE[key], None] if plausibly else STRAY))


def alter(choose, arrays, info):
    for _ in range(choose([1, 1, 2, 3])):
        part = choose(["array"] * 4 + ["plausible info"] * 3 + ["stray info"] * 2 + ["bank"])
        if part == "array":
            alter_array(choose, arrays)
        elif part == "bank":
            resize_bank(choose, arrays)
        else:
            alter_info(choose, info, plausibly=part == "plausible info")


@seeded
@given(data=st.data())
def test_an_altered_file_with_a_right_checksum_is_refused_or_works(models, folder, data):
    def choose(options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    path, rows, decoder = models[choose(list(models))]
    arrays, info = storage.read(path)
    alter(choose, arrays, info)
    storage.write(folder / "altered", arrays, info)
    load_and_use(folder / "altered", rows, decoder)


@seeded
@given(data=st.data(), place=st.floats(0, 1, exclude_max=True), in_header=st.booleans())
def test_a_file_cut_short_or_with_a_byte_changed_is_refused(models, folder, data, place, in_header):
    path, _, decoder = models[data.draw(st.sampled_from(list(models)))]
    content = bytearray(path.read_bytes())
    at = int(place * (int.from_bytes(content[:8], "little") - 8 if in_header else len(content)))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        # Not the lowest bits alone, which could make the format's version another readable one.
        content[at] ^= data.draw(st.integers(4, 255))
    (folder / "cut").write_bytes(content)
    with pytest.raises(ValueError, match=r"damaged|newer"):
        vadfast.load(folder / "cut", decoder=decoder)


def altered(models, folder, change):
    arrays, info = storage.read(models["pandas"][0])
    change(arrays, info["settings"], {column["name"]: column for column in info["schema"]["columns"]})
    storage.write(folder / "altered", arrays, info)
    return folder / "altered"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays, settings, columns: settings.pop("activation"), "lack activation"),
        (lambda arrays, settings, columns: settings.update(learning_rate=10**400), "too large"),
        (lambda arrays, settings, columns: settings.update(container="numpy.float32"), "cannot hold"),
        (lambda arrays, settings, columns: columns["day"].update(storage="binary"), "type of column 'day'"),
        (
            lambda arrays, settings, columns: columns["colour"].update(levels=[10**30]),
            "'colour' is not valid",
        ),
        (lambda arrays, settings, columns: columns["colour"].update(levels=["\ud800"]), "is not valid"),
        (lambda arrays, settings, columns: arrays.update({"history.loss": np.ones(2, bool)}), "history"),
        (lambda arrays, settings, columns: arrays.update({"history.held_out_loss": np.ones(2)}), "history"),
    ],
)
def test_what_no_fit_could_make_is_refused_on_loading(models, folder, change, message):
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        vadfast.load(altered(models, folder, change))


def test_a_small_file_cannot_ask_for_gigabytes(models, tmp_path):
    arrays, info = storage.read(models["paper"][0])
    latents, outputs = info["settings"]["latent_dim"], 4 + 3
    info["settings"]["hidden"] = [16384]
    arrays["0.weights"] = np.zeros(16384 * (latents + 1) + outputs * 16385, np.float32)
    resize_bank(lambda options: 200_000, arrays)
    storage.write(tmp_path / "model", arrays, info)
    with pytest.raises(ValueError, match="200,000 entries is too large"):
        vadfast.load(tmp_path / "model")


@pytest.mark.parametrize("fields", [{"storage": "decimal128(99, 2)"}, {"dtype": "from a later pandas"}])
def test_a_model_does_without_a_type_that_cannot_be_made(models, folder, fields):
    path, rows, _ = models["pandas"]
    with pytest.warns(UserWarning, match="type of column 'code' cannot be made"):
        model = vadfast.load(altered(models, folder, lambda _, __, columns: columns["code"].update(fields)))
    pd.testing.assert_frame_equal(model.impute(rows), vadfast.load(path).impute(rows))
    assert set(model.sample(20)["code"]) == {"BLUE", "GREEN", "RED"}


@pytest.mark.parametrize(
    "text", [b"", b"{", b"\xff\xfe\xfd", b"[]", b"3", b"[" * 10**5, b"9" * 5000], ids=len
)
def test_info_that_is_not_a_json_object_is_refused(text, tmp_path):
    arrays = {"info": np.frombuffer(text, np.uint8)}
    arrays["sha256"] = storage._checksum(arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "model", {"vadfast_format_version": "3"})
    with pytest.raises(ValueError, match="is damaged: its info"):
        vadfast.load(tmp_path / "model")


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(storage.MOST_BYTES + 1)
    with pytest.raises(ValueError, match=r"8,589,934,593 bytes.*8 GiB.*Check that the path"):
        vadfast.load(tmp_path / "sparse")


def test_a_model_is_saved_only_if_it_could_be_read_back(models, tmp_path, monkeypatch):
    path = models["array"][0]
    monkeypatch.setattr(storage, "MOST_BYTES", path.stat().st_size)
    model = vadfast.load(path)
    model.save(tmp_path / "fits")
    for limit in (path.stat().st_size - 1, 100):
        monkeypatch.setattr(storage, "MOST_BYTES", limit)
        with pytest.raises(ValueError, match=f"over the limit of {limit:,}.*fewer members"):
            model.save(tmp_path / "too large")
    assert os.listdir(tmp_path) == ["fits"]
