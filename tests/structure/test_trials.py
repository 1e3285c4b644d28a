"""Trials with dropout, in wide and in long form, and what would follow if it were not at random."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit, logit

import vadfast
from benchmarks.validity import analyses
from tests.tables import QUICK, TINY

PEOPLE, VISITS = 1200, ["y0", "y1", "y2", "y3"]
LONG = {"groups": "person", "time": "visit"}


@pytest.fixture(scope="module")
def wide():
    """Each person has a slope of their own, the drug acts late, and those who do badly leave."""
    random = np.random.default_rng(0)
    arm = random.choice(["drug", "placebo"], PEOPLE)
    y = random.normal(20, 2, (PEOPLE, 1)) + random.normal(-1, 1, (PEOPLE, 1)) * np.arange(4)
    y += random.normal(0, 1.2, y.shape) - np.outer(arm == "drug", [0, 0.5, 3, 4])
    leaves = random.random((PEOPLE, 3)) < expit(0.4 * (y - y.mean(0))[:, :-1] - 1.8)
    y[:, 1:][np.logical_or.accumulate(leaves, axis=1)] = np.nan
    return pd.DataFrame(y, columns=VISITS).assign(arm=arm)


def to_long(table):
    long = pd.wide_to_long(table.rename_axis("person").reset_index(), "y", "person", "visit")
    return long.reset_index().sort_values(["person", "visit"], ignore_index=True)


def to_wide(table):
    return (
        table.pivot(index=["person", "arm"], columns="visit", values="y").add_prefix("y").reset_index("arm")
    )


@pytest.fixture(scope="module", params=["wide", "long"])
def draw(request, wide):
    if request.param == "wide":
        model = vadfast.fit(wide, **QUICK)
        return lambda **options: model.draw(wide, n=20, **options)
    model = vadfast.fit(long := to_long(wide), **LONG, **QUICK)
    return lambda **options: list(map(to_wide, model.draw(long, n=20, **options)))


def expected(table):
    """Under missing at random, by the regression of each visit on those before."""
    table = table.copy()
    for count, name in enumerate(VISITS[1:], 1):
        fit = smf.ols(f"{name} ~ arm + {' + '.join(VISITS[:count])}", table).fit()
        table[name] = table[name].fillna(fit.predict(table))
    return table


def effect(table):
    return table.groupby("arm")[VISITS].mean().diff().iloc[-1].to_numpy()


def test_the_effect_at_each_visit_is_that_of_maximum_likelihood(wide, draw):
    np.testing.assert_allclose(np.mean(list(map(effect, draw())), axis=0), effect(expected(wide)), atol=0.12)


def test_jump_to_reference_agrees_with_its_closed_form(wide, draw):
    """A gap has the reference arm's mean, plus the regression on what the person's own arm leaves."""
    means = expected(wide)
    is_treated = (wide["arm"] == "drug").to_numpy()
    means[VISITS] += wide[VISITS].isna() * np.outer(is_treated, effect(means))
    plain, jumped = draw(), draw(reference={"arm": "placebo"})
    assert effect(means)[-1] < 0.8 * effect(expected(wide))[-1]
    np.testing.assert_allclose(np.mean(list(map(effect, jumped)), axis=0), effect(means), atol=0.12)
    pd.testing.assert_frame_equal(jumped[0][~is_treated], plain[0][~is_treated])


def test_a_gap_between_two_visits_does_not_jump(wide):
    long = to_long(wide[:300])
    is_between = (long["visit"] == 2) & long["y"].shift(-1).notna()
    long.loc[is_between[is_between].index[::3], "y"] = np.nan
    model = vadfast.fit(long, **LONG, **TINY)
    [plain], [jumped] = (model.draw(long, n=1, reference=each) for each in (None, {"arm": "placebo"}))
    assert (plain["y"] == jumped["y"])[is_between].all()
    assert (plain["y"] != jumped["y"]).any()


@pytest.mark.parametrize("name", ["phq9_week{}", "{}", "v{}.pain"])
def test_a_gap_between_two_visits_does_not_jump_in_wide_form(wide, name):
    names = [name.format(week) for week in (0, 4, 8, 12)]
    table = wide[:300].rename(columns=dict(zip(VISITS, names, strict=True))).sort_index(axis=1)
    is_between = table[names[3]].notna() & (table.index % 3 == 0)
    table.loc[is_between, names[1:3]] = np.nan
    model = vadfast.fit(table, **TINY)
    [plain], [jumped] = (model.draw(table, n=1, reference=each) for each in (None, {"arm": "placebo"}))
    pd.testing.assert_frame_equal(jumped[is_between], plain[is_between])
    has_left = table[names[2]].isna() & ~is_between & (table["arm"] == "drug")
    assert (jumped[names[2]] > plain[names[2]])[has_left].all()


def test_a_shift_may_be_an_expression(wide):
    model = vadfast.fit(wide, **TINY)
    [plain], [shifted] = (
        model.draw(wide, n=1, shift=each) for each in (None, {"y3": "-2 * (arm == 'drug')"})
    )
    np.testing.assert_allclose(
        shifted["y3"] - plain["y3"], -2 * (wide["y3"].isna() & (wide["arm"] == "drug"))
    )


@pytest.fixture(scope="module", params=[("no", "yes"), (False, True), (0, 1)])
def cures(request):
    random = np.random.default_rng(0)
    arm = random.integers(2, size=4000)
    cured = pd.Series(np.array(request.param, object)[1 * (random.random(4000) < 0.3 + 0.3 * arm)])
    table = pd.DataFrame(
        {"arm": arm, "x": random.normal(size=4000), "cured": cured.mask(random.random(4000) < 0.5)}
    )
    model, gaps = vadfast.fit(table, **TINY), table["cured"].isna()

    def shares(**options):
        drawn = pd.concat(each[gaps] for each in model.draw(table, n=10, **options))
        return (drawn["cured"] == request.param[1]).groupby(drawn["arm"]).mean().to_numpy(float)

    return shares


def test_a_shift_of_two_classes_moves_the_log_odds(cures):
    np.testing.assert_allclose(
        logit(cures(shift={"cured": "1 - 2 * arm"})) - logit(cures()), [1, -1], atol=0.1
    )


def test_two_classes_jump_to_the_reference_arms_share(cures):
    np.testing.assert_allclose(cures(reference={"arm": 0}), cures()[0], atol=0.03)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reference": {"arm": "control"}}, ValueError, "the arms in column 'arm' are 'drug', 'placebo'"),
        ({"reference": {"y0": 1}}, ValueError, "has no arms"),
        ({"reference": "placebo"}, TypeError, "one column and its arm"),
        ({"shift": {"y3": "arm"}}, ValueError, "where an amount belongs"),
        ({"shift": {"y3": "2 * dose"}}, ValueError, "names column 'dose'"),
    ],
)
def test_a_wrong_departure_is_refused(wide, options, error, message):
    with pytest.raises(error, match=message):
        vadfast.fit(wide[:60], **TINY).draw(wide, **options)


def test_a_trial_in_long_form_can_name_its_analysis(wide):
    long = to_long(wide)
    draws = vadfast.fit(long, analysis="y ~ arm * C(visit) + (1 | person)", **LONG, **TINY).draw(long, n=10)
    found = np.mean([effect(to_wide(each)) for each in draws], axis=0)
    np.testing.assert_allclose(found, effect(expected(wide)), atol=0.15)


def test_each_draw_of_few_clusters_has_its_own_parameters():
    """With six clusters left, the line that predicts a missing budget is itself in doubt."""
    results = [
        analyses.result(analyses.few_budgets(np.random.default_rng(seed)), **TINY) for seed in range(12)
    ]
    assert sum(covers for *_, covers in results) >= 10
    study = analyses.few_budgets(np.random.default_rng(0))
    study.partial["budget"] = (100 * study.partial["budget"]).round()
    drawn = pd.concat(vadfast.fit(study.partial, groups="cluster", **TINY).draw(study.partial, n=20))
    assert drawn["budget"].nunique() > 25


def test_found_ranges_give_way_to_a_departure_but_found_values_do_not():
    random = np.random.default_rng(0)
    is_drug, before = random.random(600) < 0.5, random.normal(size=600)
    table = pd.DataFrame({"arm": np.where(is_drug, "drug", "placebo"), "before": before})
    table["y"] = before + 10 * is_drug + random.normal(0, 0.5, 600)
    table["pills"] = is_drug * random.poisson(3, 600)
    table.loc[gaps := random.random(600) < 0.3, ["y", "pills"]] = np.nan
    model = vadfast.fit(table, **TINY)
    assert any("if arm == 'drug' then y >" in rule for rule in model.rules)
    for options in ({"reference": {"arm": "placebo"}}, {"shift": {"y": -10, "pills": 2}}):
        [drawn] = model.draw(table, n=1, **options)
        assert (drawn["y"] - before)[gaps & is_drug].mean() == pytest.approx(0, abs=0.6)
        assert (drawn["pills"][~is_drug] == 0).all()
