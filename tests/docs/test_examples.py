"""The manual's Python examples run. A block that cannot run by itself is marked `py`, not `python`."""

import ast
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.docs.pages import PAGES, blocks, read

# These pages have tests of their own, which also check what the prose says of the results.
SURVEY, REPORT, PIPELINES, LARGE_TABLES, SERVING = GUIDES = [
    f"docs/guide/{name}.md" for name in ("survey", "report", "pipelines", "large-tables", "serving")
]


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page):
    """Runs a page's examples in order, and returns the names that they leave behind."""
    names = {}
    exec(compile("\n".join(blocks(read(page), "python")), f"the examples of {page}", "exec"), names)
    return names


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in ["README.md", *GUIDES] and blocks(read(p), "python")]
)
def test_the_examples_run(page):
    torch.manual_seed(0)
    run(page)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(read(page), "py")])
def test_the_examples_that_cannot_run_are_valid_python(page):
    for code in blocks(read(page), "py"):
        ast.parse(code)


def test_the_readme_shows_what_its_example_prints(capsys):
    """The fills vary a little with the processor."""
    run("README.md")
    texts = capsys.readouterr().out, blocks(read("README.md"), "text")[0]
    printed, shown = ([float(each) for each in re.findall(r"[\d.]+", text)] for text in texts)
    assert printed == pytest.approx(shown, abs=0.25)


def made_up_survey(n=300):
    """NHANES's names and habits: repeated people, skipped questions and the answer "None"."""
    random = np.random.default_rng(0)
    answers = {
        "Gender": ["female", "male"],
        "Race1": ["Black", "Mexican", "White"],
        "Education": ["High School", "Some College"],
        "Diabetes": ["No", "Yes"],
        "Depressed": ["None", "Several", "Most"],
        "Smoke100": ["No", "Yes"],
        "SmokeNow": ["No", "Yes"],
    }
    people = pd.DataFrame({name: random.choice(options, n) for name, options in answers.items()})
    for name, mean in {"Weight": 80, "Height": 170, "Poverty": 3, "BPDiaAve": 70}.items():
        people[name] = random.normal(mean, mean / 7, n).round(1)
    age = random.integers(5, 80, n)
    people["BPSysAve"] = random.normal(100 + age / 2, 5).round()
    people["BMI"] = (people["Weight"] / (people["Height"] / 100) ** 2).round(2)
    people["DiabetesAge"] = pd.Series(random.integers(age)).where(people["Diabetes"] == "Yes")
    people = people.mask(random.random(people.shape) < 0.1).assign(ID=np.arange(n) + 50_000, Age=age)
    people.loc[people["Smoke100"] != "Yes", "SmokeNow"] = None
    people.loc[age < 20, ["Education", "Smoke100", "SmokeNow"]] = None
    return people


def test_the_survey_guide_recovers_a_known_slope():
    people = made_up_survey()
    pd.concat([people, people[:50]]).to_csv("nhanes.csv", index=False, na_rep="NA")
    names = run(SURVEY)
    table, pooled = names["table"], names["pooled"]
    assert len(table) == names["results"][0].nobs == (people["Age"] >= 20).sum()
    assert set(table["Depressed"].dropna()) == {"None", "Several", "Most"}
    assert set(names["tables"][0]["Smoking"]) == {"Never", "Former", "Current"}
    assert pooled.estimate["Age"] == pytest.approx(0.5, abs=0.06)
    assert 0.01 < pooled.fmi["Age"] < 0.5
    assert names["mean"].estimate == pytest.approx(table["Poverty"].mean(), abs=0.05)
    assert names["shifted"].estimate > table["BPSysAve"].mean() + 1
    assert "DiabetesAge" in Path("report.html").read_text("utf-8")


def test_the_report_guide_describes_its_table():
    names = run(REPORT)
    model, patients = names["model"], names["patients"]
    gaps = patients["pressure"].isna()
    assert model.impute(patients)["pressure"][gaps].mean() > patients["pressure"].mean() + 3
    assert np.isnan(names["ratio"]).tolist() == [name == "smoker" for name in patients]
    assert len(names["errors"]) == pytest.approx(0.2 * patients["weight"].count(), rel=0.3)
    assert names["errors"].std(skipna=False) < 0.9 * patients["weight"].std()


def test_the_pipeline_guide_predicts_and_fits_each_imputer_once():
    names = run(PIPELINES)
    assert names["scores"].mean() > 0.85
    assert names["imputer"].model_.schema == {"area": "number", "rooms": "integer", "style": "category"}
    assert len(list(Path("cache").rglob("output.pkl"))) == 2 * 4  # two steps, on three folds and the whole


def test_the_batches_of_the_large_tables_guide_match_the_whole():
    names = run(LARGE_TABLES)
    model, events = names["model"], names["events"]
    whole, close = model.impute(events), {"rtol": 1e-4, "atol": 1e-4}
    pd.testing.assert_frame_equal(pd.read_parquet("filled.parquet"), whole, **close)
    pd.testing.assert_frame_equal(names["filled"], whole, **close)
    pd.testing.assert_frame_equal(names["tables"][4], model.draw(events, n=5)[4], **close)


def test_each_way_of_serving_gives_the_fills_of_the_whole():
    names = run(SERVING)
    whole = names["model"].impute(names["events"])
    pd.testing.assert_frame_equal(pd.DataFrame(names["served"]), whole, check_exact=True)
    pd.testing.assert_frame_equal(names["by_dask"], whole, check_exact=True)
    assert names["average"][0][0] == pytest.approx(whole["b"][names["events"]["a"] > 0].mean())
