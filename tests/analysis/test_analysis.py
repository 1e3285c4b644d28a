"""The terms of a named analysis survive in the draws."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import vadfast
from benchmarks.validity import analyses
from tests.tables import TINY
from vadfast.analysis.formula import read_formulas
from vadfast.analysis.logit import fit_cox, fit_logit
from vadfast.data.schema import Column, Schema
from vadfast.persistence import storage
from vadfast.rules.rules import Rules

NAMES = "y", "a", "b", "net pay"
RULES = Rules(
    Schema((*(Column(name, "number") for name in NAMES), Column("arm", "category", ("p", "q"))), True)
)


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("y ~ a * b", "a | a & b | b"),
        ("y ~ a:b + arm - 1", "a | a & b | arm | b"),
        ("np.log(y) ~ I(a ** 2) + np.log(b + 1)", "a ** 2 | log(b + 1)"),
        ("y ~ I(a^2) + poly(b, 2)", "(b) ** 2 | a ** 2 | b"),
        ("y ~ (a + b + arm) ** 2", "a | a & arm | a & b | arm | arm & b | b"),
        ("y ~ Q('net pay') + C(arm, Treatment('p')) + (1 | b)", "`net pay` | arm"),
        ("Surv(y, arm == 'q') ~ `net pay` * I(a > 2)", "`net pay` | `net pay` & a > 2 | a > 2"),
        ("y ~ 1", ""),
    ],
)
def test_a_formula_is_read_as_its_terms(text, terms):
    [formula] = read_formulas([text], RULES)
    assert (
        " | ".join(sorted(" & ".join(sorted(each.text for each in term)) for term in formula.terms)) == terms
    )


@pytest.mark.parametrize(
    ("analysis", "error", "message"),
    [
        ("y + a", ValueError, "one ~"),
        ("y ~ c", ValueError, "names column 'c'"),
        ("y ~ a b", ValueError, "cannot be read"),
        ("y ~ a + log(y)", ValueError, "outcome among its terms"),
        ("I(y - b) ~ a", ValueError, "a column of its own"),
        ("y ~ __import__('os').system('echo')", ValueError, "which a rule cannot"),
        ("y ~ bs(a, df=4)", ValueError, "which a rule cannot"),
        (["y ~ a", "a ~ y"], ValueError, "cycle"),
        ("y ~ " + " * ".join(f"I(a + {k})" for k in range(12)), ValueError, "limit of 500 terms"),
        (3, TypeError, "must be a formula"),
    ],
)
def test_a_wrong_formula_is_refused_before_training(analysis, error, message, monkeypatch):
    monkeypatch.setattr("vadfast.fitting.train", None)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["y", "a", "b"])
    with pytest.raises(error, match=message):
        vadfast.fit(table, analysis=analysis)


def test_the_logit_and_the_cox_model_are_those_of_statsmodels():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 2))
    y, times = 1 * (x[:, 0] + random.logistic(size=500) > 0), random.exponential(np.exp(x[:, 1])).round(1)
    ours = fit_logit(np.stack([0 * x, x], axis=1), y, np.zeros(2)), fit_cox(x, times, y, np.zeros(2))
    for (slopes, precision), theirs in zip(
        ours, (sm.Logit(y, x).fit(disp=0), sm.PHReg(times, x, y).fit()), strict=True
    ):
        np.testing.assert_allclose(slopes, theirs.params, atol=0.015)
        np.testing.assert_allclose(np.linalg.inv(precision), theirs.cov_params(), atol=3e-4)


@pytest.mark.parametrize("study", [analyses.square, analyses.logistic, analyses.cox])
def test_a_term_survives_gaps_in_its_predictor(study):
    pooled, full, _ = analyses.result(study(np.random.default_rng(0), rows=4000), draws=5, **TINY)
    assert pooled / full == pytest.approx(1, abs=0.08)  # about three standard errors


@pytest.fixture(scope="module")
def trial():
    random, rows = np.random.default_rng(0), 3000
    table = pd.DataFrame(
        {"arm": random.choice(["drug", "placebo"], rows), "site": random.choice(list("abc"), rows)}
    )
    table["marker"] = random.random(rows) < 0.3
    effect = (table["arm"] == "drug") * table["marker"]
    table["other"] = random.normal(size=rows)
    table["cost"] = np.exp(effect + 0.5 * table["other"] + random.normal(0, 0.5, rows))
    table["cured"] = np.where(2 * effect + random.logistic(size=rows) > 1, "yes", "no")
    partial = table.astype({"marker": "boolean"}).mask(
        random.random(table.shape) < [0, 0.1, 0.3, 0.1, 0.4, 0.4]
    )
    model = vadfast.fit(partial, analysis=["log(cost) ~ arm * marker", "cured ~ arm * marker"], **TINY)
    return table, partial, model


def test_several_analyses_hold_together_with_gaps_everywhere(trial):
    table, partial, model = trial
    draws = [each.astype({"marker": bool}) for each in model.draw(partial, n=5)]
    fits = {
        lambda rows: smf.ols("np.log(cost) ~ arm * marker", rows).fit().params.iloc[-1]: 0.15,
        lambda rows: (
            smf.logit("I(1 * (cured == 'yes')) ~ arm * marker", rows).fit(disp=0).params.iloc[-1]
        ): 0.55,
        lambda rows: np.log(rows["cost"]).corr(rows["other"]): 0.04,  # which no formula names
    }
    for fit, slack in fits.items():
        assert np.mean(list(map(fit, draws))) == pytest.approx(fit(table), abs=slack)
    assert all(((each == partial) | partial.isna()).all(axis=None) for each in draws)


def test_an_analysis_is_saved_and_a_row_does_not_depend_on_its_batch(trial, tmp_path):
    _, partial, model = trial
    model.save(tmp_path / "model")
    whole = model.draw(partial[:80], n=3)[1]
    for copy in (vadfast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.draw(partial[50:80], n=2, row_offset=50)[1], whole[50:], rtol=1e-4)
    with pytest.raises(ValueError, match="cannot update a model with an analysis"):
        copy.partial_fit(partial[:50])


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays, models: arrays["analysis.0.parameters"].fill(np.nan),
        lambda arrays, models: models[0].update(column=99),
        lambda arrays, models: models[0].update(kind="cox"),
        lambda arrays, models: models[-1]["terms"].pop(),
    ],
)
def test_a_damaged_analysis_is_refused(trial, damage, tmp_path):
    trial[2].save(tmp_path / "model")
    arrays, info = storage.read(tmp_path / "model")
    damage(arrays, info["structure"]["analysis"]["models"])
    storage.write(tmp_path / "model", arrays, info)
    with pytest.raises(ValueError, match="damaged"):
        vadfast.load(tmp_path / "model")


def test_an_analysis_keeps_the_rules_and_reads_through_a_derived_column():
    random, rows = np.random.default_rng(0), 2000
    table = pd.DataFrame({"weight": random.normal(75, 12, rows), "height": random.normal(1.7, 0.09, rows)})
    table["bmi"] = table["weight"] / table["height"] ** 2
    table["y"] = 0.05 * (table["bmi"] - 26) ** 2 + random.normal(size=rows)
    partial = table.copy()
    partial.loc[random.random(rows) < 0.35, ["weight", "bmi"]] = np.nan
    formula, options = "y ~ bmi + I(bmi ** 2)", {"derived": {"bmi": "weight / height ** 2"}, **TINY}
    draws = vadfast.fit(partial, analysis=formula, bounds={"weight": (45, 110)}, **options).draw(partial, n=3)
    for each in draws:
        np.testing.assert_allclose(each["bmi"], each["weight"] / each["height"] ** 2)
        assert each["weight"][partial["weight"].isna()].between(45, 110).all()
    assert np.mean([smf.ols(formula, each).fit().params.iloc[-1] for each in draws]) == pytest.approx(
        0.05, rel=0.1
    )
