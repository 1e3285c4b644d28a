"""`pool` on statsmodels' result classes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.miscmodels.ordinal_model import OrderedModel

import vadfast

ROWS, CLUSTERS, EVENTS = 120, 8, 40
TERMS = ["Intercept", "f[T.b]", "f[T.c]", "x"]


def table(seed, levels="abc"):
    """Tables differ a little in `x`, as draws do."""
    random, row = np.random.default_rng(0), np.arange(ROWS)
    x, cluster = random.standard_normal(ROWS), row % CLUSTERS
    y = x + 3 * random.standard_normal(ROWS) + cluster
    columns = {
        "x": x + 0.1 * np.random.default_rng(seed).standard_normal(ROWS),
        "y": y,
        "cluster": cluster,
        "f": pd.Categorical(np.resize(list(levels), ROWS), list("abc")),
        "yes": (y > 3).astype(int),
        "grade": np.digitize(y, [2, 5]),
        "count": random.negative_binomial(2, 0.4, ROWS),
        "time": random.permutation(ROWS) + 1.0,
    }
    return pd.DataFrame(columns).assign(event=lambda d: (d["time"] % (ROWS // EVENTS) == 1).astype(int))


def clustered(d, **options):
    return {"cov_type": "cluster", "cov_kwds": {"groups": d["cluster"]}, **options}


def cox(d, formula="time ~ f + x", **options):
    return smf.phreg(formula, d, status=d["event"]).fit(**options)


# Each fit, and its degrees of freedom on complete data.
FITS = {
    "OLS": (lambda d: smf.ols("y ~ f + x", d).fit(), ROWS - 4),
    "WLS": (lambda d: smf.wls("y ~ f + x", d, weights=d["time"]).fit(cov_type="HC1"), ROWS - 4),
    "GLM": (lambda d: smf.glm("yes ~ f + x", d, family=sm.families.Binomial()).fit(), ROWS - 4),
    "QuantReg": (lambda d: smf.quantreg("y ~ f + x", d).fit(), ROWS - 4),
    "RLM": (lambda d: smf.rlm("y ~ f + x", d).fit(), ROWS - 4),
    "MNLogit": (lambda d: smf.mnlogit("grade ~ f + x", d).fit(disp=0), ROWS - 8),
    "Ordered": (lambda d: OrderedModel.from_formula("grade ~ f + x", d).fit(method="bfgs", disp=0), ROWS - 5),
    "NegativeBinomial": (lambda d: smf.negativebinomial("count ~ f + x", d).fit(disp=0), ROWS - 4),
    "cluster": (lambda d: smf.ols("y ~ f + x", d).fit(**clustered(d, use_t=True)), CLUSTERS - 1),
    "cluster Logit": (lambda d: smf.logit("yes ~ f + x", d).fit(disp=0, **clustered(d)), CLUSTERS - 1),
    "robustcov": (
        lambda d: smf.ols("y ~ f + x", d).fit().get_robustcov_results("cluster", groups=d["cluster"]),
        CLUSTERS - 1,
    ),
    "GEE": (lambda d: smf.gee("y ~ f + x", "cluster", d).fit(), CLUSTERS - 1),
    "naive GEE": (lambda d: smf.gee("y ~ f + x", "cluster", d).fit(cov_type="naive"), ROWS - 4),
    "Cox": (cox, EVENTS - 3),
    "cluster Cox": (lambda d: cox(d, groups=d["cluster"]), CLUSTERS - 1),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_gives_its_terms_errors_and_degrees_of_freedom(name):
    fit, df = FITS[name]
    fits = [fit(table(seed)) for seed in range(2)]
    pooled = vadfast.pool(fits)
    estimates, errors = (np.array([getattr(each, key) for each in fits]) for key in ("params", "bse"))
    for field, expected in vars(vadfast.pool(estimates, errors**2, df=df)).items():
        assert_allclose(getattr(pooled, field), expected, equal_nan=False)
    assert list(pooled.estimate.index) == fits[0].model.exog_names


def test_df_overrides_the_fits_own():
    fits = [FITS["cluster"][0](table(seed)) for seed in range(2)]
    assert vadfast.pool(fits).df.max() < CLUSTERS - 1 < vadfast.pool(fits, df=100).df.min()


def test_cox_models_of_other_terms_are_refused():
    with pytest.raises(ValueError, match=r"different terms: \['x'\] and \['y'\]"):
        vadfast.pool([cox(table(0), "time ~ x"), cox(table(1), "time ~ y")])


def test_multinomial_models_of_other_outcomes_are_refused():
    tables = [table(0), table(1).replace({"grade": {2: 3}})]
    with pytest.raises(ValueError, match="different outcomes"):
        vadfast.pool([FITS["MNLogit"][0](each) for each in tables])


def test_a_mixed_model_gives_its_fixed_effects():
    fits = [smf.mixedlm("y ~ f + x", table(seed), groups="cluster").fit() for seed in range(2)]
    pooled = vadfast.pool(fits)
    expected = vadfast.pool([each.params[TERMS] for each in fits], [each.bse[TERMS] ** 2 for each in fits])
    pd.testing.assert_series_equal(pooled.std_error, expected.std_error)


def test_fits_of_arrays_give_arrays():
    fits = [sm.OLS(d["y"].to_numpy(), d[["x"]].to_numpy()).fit() for d in map(table, range(2))]
    assert type(vadfast.pool(fits).estimate) is np.ndarray


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["OLS", "GLM", "QuantReg", "RLM", "Ordered", "robustcov", "GEE"])
def test_a_level_that_a_table_lacks_is_named(name):
    with pytest.raises(ValueError, match=r"table 1 cannot estimate 'f\[T.b\]', because"):
        vadfast.pool([FITS[name][0](each) for each in (table(0), table(1, "ac"))])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fit", "terms"),
    [
        (lambda d: smf.ols("y ~ f + x", table(0, "bc")).fit(), TERMS[:3]),
        (lambda d: smf.ols("y ~ f + x + I(1e9 * x)", d).fit(), ["x", "I(1e9 * x)"]),
        (lambda d: smf.wls("y ~ f + x", d, weights=1.0 * (d["f"] != "c")).fit(), ["f[T.c]"]),
        (lambda d: smf.glm("y ~ f + x", d, freq_weights=1 * (d["f"] != "c")).fit(), ["f[T.c]"]),
    ],
)
def test_a_design_that_is_rank_deficient_in_every_table_is_pooled_with_a_warning(fit, terms):
    fits = [fit(table(seed)) for seed in range(2)]
    with pytest.warns(UserWarning, match="their design is rank-deficient") as caught:
        vadfast.pool(fits)
    assert f"estimate {', '.join(map(repr, terms))}, because" in str(caught[0].message)


@pytest.mark.filterwarnings("ignore")
def test_a_full_set_of_dummies_does_not_hide_a_level_that_one_table_lacks():
    def fit(d):
        return sm.OLS(d["y"], d[["x"]].assign(one=1.0, **{k: 1.0 * (d["f"] == k) for k in "abc"})).fit()

    usual = vadfast.pool([smf.ols("y ~ f + x", table(seed)).fit() for seed in range(2)])
    assert vadfast.pool([fit(table(0)), fit(table(1))]).high["x"] == pytest.approx(usual.high["x"])
    with pytest.raises(ValueError, match="table 1 cannot estimate"):
        vadfast.pool([fit(table(0)), fit(table(1, "ac"))])


@pytest.mark.filterwarnings("ignore")
def test_a_lacking_level_is_found_after_the_data_is_removed():
    fits = [FITS["OLS"][0](each) for each in (table(0), table(1, "ac"))]
    for fit in fits:
        assert len(fit.bse) == 4  # statsmodels keeps only what it has computed
        fit.remove_data()
    with pytest.raises(ValueError, match=r"table 1, term 'f\[T.b\]'"):
        vadfast.pool(fits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fit",
    [
        lambda d: smf.ols("y ~ year + I(year**2)", d.assign(year=2000 + d["x"])).fit(),
        lambda d: smf.glm("y ~ x + z", d.assign(z=2 * d["x"])).fit_constrained("z = 1"),
    ],
)
def test_a_design_that_is_ill_conditioned_or_identified_by_a_constraint_is_pooled(fit):
    fits = [fit(table(seed)) for seed in range(2)]
    assert_allclose(vadfast.pool(fits).estimate, (fits[0].params + fits[1].params) / 2)
