import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page):
    """The names that a page's examples leave behind."""
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)), names)
    return names


def made_up_survey(n=300):
    """NHANES's names and habits: repeated people, skipped questions and the answer "None"."""
    random = np.random.default_rng(0)
    answers = {
        "Gender": ["female", "male"],
        "Race1": ["Black", "Mexican", "White"],
        "Education": ["High School", "Some College"],
        "HomeOwn": ["Own", "Rent"],
        "Diabetes": ["No", "Yes"],
        "Depressed": ["None", "Several", "Most"],
        "Smoke100": ["No", "Yes"],
        "SmokeNow": ["No", "Yes"],
    }
    people = pd.DataFrame({name: random.choice(options, n) for name, options in answers.items()})
    for name, mean in {"BMI": 28, "Poverty": 3, "BPDiaAve": 70, "TotChol": 5, "SleepHrsNight": 7}.items():
        people[name] = random.normal(mean, mean / 7, n).round(1)
    age = random.integers(5, 80, n)
    people["BPSysAve"] = random.normal(100 + age / 2, 5).round()
    people = people.mask(random.random(people.shape) < 0.1).assign(ID=np.arange(n) + 50_000, Age=age)
    people.loc[people["Smoke100"] != "Yes", "SmokeNow"] = None
    people.loc[age < 20, ["Education", "Smoke100", "SmokeNow"]] = None
    return people


def test_the_survey_guide_recovers_a_known_slope():
    people = made_up_survey()
    pd.concat([people, people[:50]]).to_csv("nhanes.csv", index=False, na_rep="NA")
    names = run("survey.md")
    table, pooled = names["table"], names["pooled"]
    assert len(table) == names["results"][0].nobs == (people["Age"] >= 20).sum()
    assert set(table["Depressed"].dropna()) == {"None", "Several", "Most"}
    assert set(table["Smoking"].dropna()) == {"Never", "Former", "Current"}
    assert pooled.estimate["Age"] == pytest.approx(0.5, abs=0.06)
    assert 0.01 < pooled.fmi["Age"] < 0.5
    assert "SleepHrsNight" in Path("report.html").read_text("utf-8")


def test_the_pipeline_guide_predicts_and_its_batches_match_the_whole():
    names = run("pipelines.md")
    model, homes = names["model"], names["homes"]
    assert names["scores"].mean() > 0.85
    assert names["imputer"].model_.schema == {"area": "number", "rooms": "integer", "kind": "category"}
    assert len(list(Path("cache").rglob("output.pkl"))) == 2 * 4  # two steps, on three folds and the whole
    pd.testing.assert_frame_equal(names["filled"], model.impute(homes), rtol=1e-4)
    pd.testing.assert_frame_equal(names["served"], names["filled"], check_exact=True)
    pd.testing.assert_frame_equal(names["by_dask"], names["fitted"].impute(homes), rtol=1e-4)
    pd.testing.assert_frame_equal(names["tables"][4], model.draw(homes, n=5)[4], rtol=1e-4)
