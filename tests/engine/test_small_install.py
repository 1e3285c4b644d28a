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
sys.path[:0] = sys.argv[1:]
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
with open("results.pickle", "wb") as file:
    pickle.dump(results, file)
"""


def small_install(folder):
    [commands] = [each for each in blocks(read("docs/guide/serving.md"), "sh") if "--no-deps" in each]
    folder.mkdir()
    for name in re.search(r"pip install (numpy.*)", commands)[1].split():
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (folder / top).symlink_to(package.locate_file(top))
    return folder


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

    paths = small_install(tmp_path / "site"), Path(vadfast.__file__).parents[1]
    subprocess.run([sys.executable, "-I", "-S", "-c", SERVER, *paths], cwd=tmp_path, check=True)

    served = pickle.loads((tmp_path / "results.pickle").read_bytes())
    assert served["row"] == model.impute({"a": 1.0, "side": "left"})
    assert served["limit"] == model.impute({"a": "<-1", "side": "left"})
    assert served["array"] == plain.impute(np.array([[1, np.nan, 0]])).tolist()
    assert served["rules"] == model.rules
    assert served["error"].startswith("sample needs torch")
    expected = dict.fromkeys(("table", "file", "stream"), model.impute(frame))
    expected |= {"draw": model.draw(frame, n=2)[1], "shifted": model.draw(frame, n=1, shift={"b": 1})[0]}
    for name, table in expected.items():
        pd.testing.assert_frame_equal(served[name].to_pandas(), table, check_exact=True)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "filled.csv"), expected["file"], atol=1e-5)
