"""The manual's figures are those of benchmarks/results.json."""

import collections
import re

import pytest

from benchmarks.harness import manual, results
from benchmarks.harness.pages import PARTS, PLOTS
from tests.docs.pages import PAGES, ROOT, prose, read

RESULTS = results.load()
FIGURES = manual.figures(RESULTS)
_UNITS = r"ms|µs|s|seconds|minutes|GFLOP/s|times\s+as\s+(?:fast|long)|\w+\s+rows\s+a\s+second"
MEASURE = re.compile(rf"\d(?:x\b|\s+(?:{_UNITS})\b|%\s+(?:less|longer))")


@pytest.mark.parametrize("page", PAGES)
def test_a_page_agrees_with_the_results(page):
    """`python -m benchmarks` writes the pages again."""
    assert read(page) == manual.with_figures(read(page), FIGURES)


def test_a_changed_figure_or_table_is_written_again():
    text = "It takes (9.9<!--time--> s).\n\n<!--times-->\n\n| a |\n|---|\n| 9 |\n\nThe end.\n"
    found = {"time": "1.5", "times": "| a |\n|---|\n| 1 |\n| 2 |"}
    expected = "It takes (1.5<!--time--> s).\n\n<!--times-->\n\n| a |\n|---|\n| 1 |\n| 2 |\n\nThe end.\n"
    assert manual.with_figures(text, found) == expected


@pytest.mark.parametrize("page", PAGES)
def test_every_mark_takes_its_figure(page):
    names = manual.MARK.findall(read(page))
    rewritten = manual.with_figures(read(page), dict.fromkeys(names, "\0"))
    assert rewritten.count("\0") == len(names)


def test_each_figure_stands_once_outside_the_readme():
    marks = (name for page in PAGES if page != "README.md" for name in manual.MARK.findall(read(page)))
    assert collections.Counter(marks) == dict.fromkeys(FIGURES, 1)


@pytest.mark.parametrize("page", PAGES)
def test_no_time_or_gain_is_typed_in(page):
    typed = manual.with_figures(read(page), dict.fromkeys(FIGURES, "?"))
    assert MEASURE.findall(prose(typed)) == []


def test_a_typed_time_or_gain_is_found():
    assert len(MEASURE.findall("It takes 0.3 ms, is 4\ntimes as fast or 5x, and has 12% less error.")) == 4


@pytest.mark.parametrize("name", PLOTS)
def test_a_plot_was_drawn_from_the_results(name):
    assert manual.plot_digest(PLOTS[name], RESULTS).encode() in (ROOT / "docs/images" / name).read_bytes()


def test_the_results_have_every_case_and_are_of_committed_code():
    measured = {name: list(part["cases"]) for name, part in RESULTS.items() if name != "gpu"}
    assert measured == {name: list(part.cases) for name, part in PARTS.items()}
    assert all(re.fullmatch("[0-9a-f]{7,}", part["commit"]) for part in RESULTS.values())
