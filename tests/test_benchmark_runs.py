"""How the benchmarks are run, resumed and stored."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.gpu.page import read_report
from benchmarks.harness import results, running
from benchmarks.harness.running import Part


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    (tmp_path / "results.json").write_text("{}", "utf-8")
    monkeypatch.setattr(results, "FILE", tmp_path / "results.json")
    monkeypatch.setattr(results, "ROOT", tmp_path)
    monkeypatch.setattr(results, "commit", lambda: "abcdef0")
    monkeypatch.setattr(running, "_warm_up", lambda: None)
    monkeypatch.setattr(running, "_processes", lambda *_, **__: ThreadPoolExecutor(1))


def test_a_run_resumes_with_the_case_that_failed_and_other_code_starts_again(tmp_path, monkeypatch):
    values, ran = {"a": 1 / 3, "b": math.nan}, []
    parts = {"part": Part(lambda case, data: ran.append(case) or {"error": values[case]}, "ab")}
    assert running.measure(parts, tmp_path) == ["part (b)"]
    assert results.load() == {}

    values["b"] = 2.0
    assert running.measure(parts, tmp_path) == []
    assert ran == ["a", "b", "b"]
    stored = results.load()["part"]
    assert stored["cases"] == {"a": {"error": 0.33333}, "b": {"error": 2.0}}
    assert (stored["commit"], stored["machine"]) == ("abcdef0", results.machine())

    monkeypatch.setattr(results, "commit", lambda: "1234567")
    running.measure(parts, tmp_path)
    assert ran == ["a", "b", "b", "a", "b"]


def test_storing_a_part_keeps_the_others_and_their_text():
    first = {"cases": {"a [b] {c}": ["  two\n lines", {"d": 1}]}}
    results.store("first", first)
    results.store("second", {"cases": {}})
    assert results.load() == {"first": first, "second": {"cases": {}}}


def test_a_gpu_report_that_lacks_a_stage_is_refused():
    with pytest.raises(ValueError, match="lacks the figure 'default fit and impute"):
        read_report("H100, CUDA 13.0, Triton 3.6.0\n| training | 244.4 million rows/s |  | at least 200 |\n")
