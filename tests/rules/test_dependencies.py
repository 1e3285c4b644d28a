"""Columns that another column settles."""

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.tables import TINY

CODES = dict(zip("abcdefgh", [40, 10, 70, 20, 80, 30, 60, 50], strict=True))


def people(rows=600, seed=0):
    random = np.random.default_rng(seed)
    age, label = random.integers(0, 60, rows), random.choice(list(CODES), rows)
    table = pd.DataFrame({"age": age, "band": band(age), "label": label, "code": [CODES[c] for c in label]})
    return table, table.mask(random.random(table.shape) < 0.25)


def band(age):
    return np.array(["young", "middle", "old"])[np.asarray(age, int) // 20]


@pytest.fixture(scope="module")
def model():
    return vadfast.fit(people()[1], **TINY)  # which barely trains, so the decoder cannot be the cause


@pytest.mark.parametrize(("source", "target"), [("age", "band"), ("label", "code"), ("code", "label")])
def test_an_observed_cell_settles_its_partner(model, source, target):
    truth, partial = people(seed=1)
    settled = partial[source].notna() & partial[target].isna()
    for filled in (model.impute(partial), *model.draw(partial, n=2)):
        assert filled[target][settled].tolist() == truth[target][settled].tolist()


def test_cells_that_are_drawn_together_agree(model):
    for table in (model.sample(300), *model.draw(people()[0].head(300).map(lambda _: None), n=2)):
        assert table["label"].map(CODES).tolist() == table["code"].tolist()
        known = table["age"].between(0, 59)
        assert band(table["age"][known]).tolist() == table["band"][known].tolist()
        assert table["label"].nunique() == 8


def test_observed_cells_that_contradict_a_rule_are_kept(model):
    row = pd.DataFrame({"age": [5], "band": ["old"], "label": ["a"], "code": [10]})
    assert model.impute(row).equals(row)
    assert model.draw(row, n=1)[0].equals(row)


def test_bounds_outrank_a_rule():
    partial = people()[1]
    filled = vadfast.fit(partial, bounds={"code": (None, 65)}, **TINY).impute(partial)
    assert filled["code"][partial["code"].isna()].max() <= 65


@pytest.mark.parametrize("seed", range(4))
def test_chance_and_strong_tendencies_make_no_rule(seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal(300)
    table = pd.DataFrame({f"rare{i}": random.random(300) < 0.01 for i in range(20)})
    table = table.assign(x=x, mostly=x + 0.2 * random.standard_normal(300) > 0, constant=7.0)
    table["many"] = random.choice(list("abcdefghijklmnopqrstuvwxyz"), 300)
    table["only_if"] = pd.Series(random.choice(["p", "q"], 300)).where(table["mostly"])
    assert vadfast.fit(table, **TINY).rules == []
