"""Serving, in a Python that has only the packages that the manual lists for a server."""

import importlib.metadata
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.docs.pages import blocks, read
from tests.tables import TINY, correlated, hide

SERVER = """
import pickle, sys
with_scipy, *paths = sys.argv[1:]
sys.path[:0] = paths
import vadfast

model = vadfast.load("model.safetensors")
row = model.impute({"a": 1.0, "side": "left"})
assert vadfast.load("typed.safetensors").impute({"a": 1.0})["side"] == "left"
assert "pyarrow" not in sys.modules

import numpy as np, pyarrow.parquet as pq

table = pq.read_table("rows.parquet")
model.impute("rows.csv", out="filled.csv")
results = {
    "row": row,
    "table": model.impute(table),
    "file": model.impute("rows.parquet"),
    "stream": model.impute(table.to_reader()).read_all(),
    "draw": pickle.loads(pickle.dumps(model)).draw(table, n=2)[1],
    "shifted": model.draw(table, n=1, shift={"b": 1})[0],
    "limit": model.impute({"a": "<-1", "side": "left"}),
    "array": vadfast.load("plain.safetensors").impute(np.array([[1, np.nan, 0]])).tolist(),
    "rules": model.rules,
}
try:
    model.sample(1)
except ModuleNotFoundError as error:
    results["error"] = str(error)

panel = vadfast.load("panel.safetensors")
try:
    panel.impute("panel.parquet")
except ModuleNotFoundError as error:
    results["panel error"] = str(error)
sys.path.append(with_scipy)
results["panel"] = panel.impute("panel.parquet")
[results["panel draw"]] = pickle.loads(pickle.dumps(panel)).draw(
    pq.read_table("panel.parquet"), n=1, shift={"b": 1}, reference={"arm": "placebo"}
)
with open("results.pickle", "wb") as file:
    pickle.dump(results, file)
"""


def small_install(folder):
    [commands] = [each for each in blocks(read("docs/guide/serving.md"), "sh") if "--no-deps" in each]
    return install(folder, re.findall(r"[a-z]+", re.search(r"pip install (numpy.*)", commands)[1]))


def install(folder, names):
    folder.mkdir()
    for name in names:
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (folder / top).symlink_to(package.locate_file(top))
    return folder


def visits():
    """Its numbers mostly drift, so its fills are smoothed too."""
    random, (person, visit) = np.random.default_rng(0), np.divmod(np.arange(120), 10)
    walks = random.normal(size=(12, 10, 3)).cumsum(1).reshape(-1, 3)
    arm = np.where(person % 2, "drug", "placebo")
    return pd.DataFrame(hide(walks), columns=[*"abc"]).assign(person=person, visit=visit, arm=arm)


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_server_loads_fills_and_draws_without_torch(tmp_path):
    array = hide(correlated(rows=120, columns=3))
    frame = pd.DataFrame(array, columns=[*"abc"]).assign(side=np.where(array[:, 0] > 0, "left", "right"))
    model = vadfast.fit(frame, **TINY, bounds={"c": (None, "a + 9")}, analysis="b ~ a * c")
    plain = vadfast.fit(array, **TINY)
    model.save(tmp_path / "model.safetensors")
    plain.save(tmp_path / "plain.safetensors")
    typed = frame.astype({"side": "category"}).assign(flag=frame["b"] > 0, count=frame["c"].round())
    vadfast.fit(typed.astype({"count": "Int32"}), **TINY).save(tmp_path / "typed.safetensors")
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    panel = vadfast.fit(people := visits(), **TINY, groups="person", time="visit", analysis="b ~ a * c")
    assert panel._structure.states.is_smooth
    panel.save(tmp_path / "panel.safetensors")
    people.to_parquet(tmp_path / "panel.parquet")

    with_scipy = install(tmp_path / "more", ["scipy"])
    paths = with_scipy, small_install(tmp_path / "site"), Path(vadfast.__file__).parents[1]
    subprocess.run([sys.executable, "-I", "-S", "-c", SERVER, *paths], cwd=tmp_path, check=True)

    served = pickle.loads((tmp_path / "results.pickle").read_bytes())
    assert served["row"] == model.impute({"a": 1.0, "side": "left"})
    assert served["limit"] == model.impute({"a": "<-1", "side": "left"})
    assert served["array"] == plain.impute(np.array([[1, np.nan, 0]])).tolist()
    assert served["rules"] == model.rules
    assert served["error"].startswith("sample needs torch")
    assert served["panel error"].startswith("a model with groups or time needs scipy")
    expected = dict.fromkeys(("table", "file", "stream"), model.impute(frame))
    expected |= {"draw": model.draw(frame, n=2)[1], "shifted": model.draw(frame, n=1, shift={"b": 1})[0]}
    [drawn] = panel.draw(people, n=1, shift={"b": 1}, reference={"arm": "placebo"})
    expected |= {"panel": panel.impute(people), "panel draw": drawn}
    for name, table in expected.items():
        pd.testing.assert_frame_equal(served[name].to_pandas(), table, check_exact=True)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "filled.csv"), expected["file"], atol=1e-5)
