"""The engine gives what its reference gives: the ensemble in torch, under the solver in NumPy."""

import copy
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.persistence.fixtures import FIXTURES, TABLES, with_gaps
from tests.tables import TINY, correlated, hide
from vadfast.engine.imputer import NativeImputer
from vadfast.kernels.native import builds
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.structure.torch_imputer import TorchImputer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def shops(rows, seed):
    """With a key, group-bys, a sum, an order, an implication, a skewed column, a point mass and an angle."""
    random = np.random.default_rng(seed)
    shop, z = random.integers(120, size=rows), random.normal(size=(rows, 4))
    sizes = np.random.default_rng(0).integers(20, 400, 120)
    table = pd.DataFrame({"shop": [f"s{each}" for each in shop], "size": sizes[shop].astype(float)})
    table["food"], table["drink"] = np.exp(z[:, 0] + sizes[shop] / 200).round(2), np.exp(z[:, 1]).round(2)
    table["total"] = table["food"] + table["drink"]
    table["refund"] = (table["total"] * random.uniform(-1, 0.9, rows)).clip(lower=0)
    table["rating"] = (3 + np.sign(z[:, 0]) * z[:, 1] + 0.3 * z[:, 2]).round().clip(1, 5)
    table["pay"] = np.where(table["refund"] > 0, "card", np.where(z[:, 3] > z[:, 0], "cash", "voucher"))
    table["heading"] = (60 * z[:, 0] + 20 * z[:, 3]) % 360
    return table.mask(random.random(table.shape) < 0.2)


def survey(rows, seed):
    random = np.random.default_rng(seed)
    z = random.normal(size=(rows, 5))
    table = pd.DataFrame({"height": 1.7 + z[:, 0] / 10, "weight": 75 + 8 * z[:, 0] + 8 * z[:, 1]})
    table["bmi"], table["age"] = table["weight"] / table["height"] ** 2, (45 + 12 * z[:, 2]).round()
    table["smokes"] = np.where(z[:, 3] + z[:, 2] > 0, "yes", "no")
    table["since"] = (table["age"] * random.uniform(0.3, 1, rows)).round().where(table["smokes"] == "yes")
    table["born"] = pd.Timestamp("2020-06-01") - pd.to_timedelta(table["age"] * 365, "D")
    table["score"] = z[:, 4] + z[:, 1]
    return table.mask(random.random(table.shape) < 0.25)


def sparse(rows, seed):
    return pd.DataFrame(hide(correlated(rows, 100, seed), np.linspace(0.5, 0.95, rows)[:, None], seed))


def numbers(rows, seed):
    return pd.DataFrame(hide(np.exp(correlated(rows, 5, seed)), seed=seed))


SURVEY_RULES = {
    "where": {"since": "smokes == 'yes'"},
    "derived": {"bmi": "weight / height ** 2"},
    "bounds": {
        "since": (5, "age"),
        "age": ("2019 - year(born)", None),
        "score": (
            "-sqrt(abs(weight - 60)) - 1",
            "max(log(age) / 2, exp(height - 2)) if smokes == 'no' else 9",
        ),
    },
}
CASES = {
    "found rules and group-bys": (shops, 3000, {"effort": "fast", "epochs": 8}),
    "stated rules": (survey, 400, TINY | SURVEY_RULES),
    "wide and sparse": (sparse, 300, TINY),
    "fixed noise": (numbers, 200, TINY | {"noise": "fixed", "activation": "relu", "members": 3}),
    "column noise": (numbers, 200, TINY | {"noise": "column", "hidden": ()}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """A model, and new rows of which a few lie far beyond its training range."""
    make, rows, options = CASES[request.param]
    with warnings.catch_warnings(action="ignore"):
        model, new = vadfast.fit(make(rows, 0), **options), make(300, 1)
    new.iloc[::15, 2] *= 6
    return model, new


def with_imputer(model, imputer):
    other = copy.copy(model)
    other._runner = replace(model._runner)
    vars(other._runner)["imputer"] = imputer
    return other


def reference(model):
    return with_imputer(model, TorchImputer(model._ensemble, model._structure))


def cells(model, tables):
    return np.stack([model._runner.open(table, None).read(slice(None)) for table in tables])


def assert_alike(model, table, ours, theirs):
    """But for the rare cell that rounding sends to another class, leaf or donor, and the rest of its row."""
    [given], ours, theirs = (cells(model, each) for each in ([table], ours, theirs))
    np.testing.assert_array_equal(ours[:, ~np.isnan(given)], theirs[:, ~np.isnan(given)])
    is_close = np.isclose(ours, theirs, rtol=0, atol=1e-3 * np.nanstd(given, 0), equal_nan=True)
    assert np.isfinite(ours[:, np.isnan(given)]).mean() > 0.5
    assert is_close.all(2).mean() > 0.99


def test_the_cases_reach_the_stages(case):
    model, ensemble = case[0], case[0]._ensemble
    assert isinstance(model._runner.imputer, NativeImputer)
    if "shop" in model.schema:
        [block] = ensemble.regressions.blocks
        assert len({type(rule) for rule in ensemble.found}) == 2
        assert any(lookup.is_exact.any() for lookup in ensemble.lookups.each)
        assert any(lookup.odds.any() for lookup in ensemble.lookups.each)
        assert all(each.any() for each in (block.weights.trees, block.weights.network, block.keys.effects))


def test_fills_are_the_references(case):
    model, new = case
    assert_alike(model, new, [model.impute(new)], [reference(model).impute(new)])


def test_draws_are_the_references(case):
    model, new = case
    ours, theirs = (each.draw(new, n=3, seed=5, row_offset=2**40) for each in (model, reference(model)))
    assert_alike(model, new, ours, theirs)


@pytest.mark.parametrize("name", ["amortised", "voyages", "structure"])
def test_a_stored_model_gives_what_its_reference_does(name):
    model, new = (
        vadfast.load(FIXTURES / f"v5/{name}.safetensors"),
        with_gaps(TABLES[name](seed=1), seed=1)[:300],
    )
    ours, theirs = ([each.impute(new), *each.draw(new, n=2)] for each in (model, reference(model)))
    assert_alike(model, new, ours, theirs)


def test_every_instruction_set_gives_the_same(case):
    model, new = case
    usual = [model.impute(new), *model.draw(new, n=2)]
    for name in builds.instruction_sets()[1:]:
        imputer = NativeImputer(model._runner.saved(), model._structure, builds.module.kernels(name))
        other = with_imputer(model, imputer)
        assert_alike(model, new, [other.impute(new), *other.draw(new, n=2)], usual)


def test_a_row_alone_has_the_bits_that_it_has_in_a_batch_on_any_threads(case):
    model, new = case
    with limit_native_threads(3):
        together = cells(model, [model.impute(new), *model.draw(new, n=2)])
    for row in range(0, len(new), 15):
        own = new[row : row + 1]
        alone = cells(model, [model.impute(own), *model.draw(own, n=2, row_offset=row)])
        np.testing.assert_array_equal(alone[:, 0], together[:, row])


def test_a_dict_gets_what_a_frame_does(case):
    model, new = case
    rows = [
        {key: value for key, value in row.items() if not pd.isna(value)}
        for row in new[:20].to_dict("records")
    ]
    rows[1]["shop"] = "a new one"
    frames = [pd.DataFrame(rows, columns=new.columns), pd.DataFrame(model.impute(rows), columns=new.columns)]
    np.testing.assert_array_equal(*cells(model, [model.impute(frames[0]), frames[1]]))
    assert model.impute(rows[1])["shop"] == "a new one"


def test_some_columns_get_what_they_get_with_the_others_whose_gaps_stay(case):
    model, new = case
    whole = model.impute(new)
    for names in ([new.columns[2]], [new.columns[-1], new.columns[1]], []):
        expected = new.copy()
        expected[names] = whole[names]
        pd.testing.assert_frame_equal(model.impute(new, columns=names), expected, check_exact=True)


def test_columns_of_arrays_dicts_and_files(tmp_path):
    table = numbers(100, 0).add_prefix("x").assign(note=[f"row {row}" for row in range(100)])
    model, array = vadfast.fit(table, **TINY), table.to_numpy()[:, :5].astype(float)
    assert model.impute({"x0": 1.0, "x2": None}, columns="x1").keys() == {"x0", "x1", "x2"}
    assert model.impute({"x0": 1.0, "x2": None}, columns="x1")["x2"] is None
    table.to_parquet(tmp_path / "in.parquet")
    model.impute(tmp_path / "in.parquet", columns=["x1"], out=tmp_path / "out.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out.parquet"), model.impute(table, columns=["x1"])
    )
    for columns, message in ((["x9"], "columns names column 'x9'"), (["note"], "passes through")):
        with pytest.raises(ValueError, match=message):
            model.impute(table, columns=columns)
    plain = vadfast.fit(array, **TINY)
    expected = np.c_[array[:, :4], plain.impute(array)[:, 4]]
    np.testing.assert_array_equal(plain.impute(array, columns=[-1]), expected)


def test_a_loaded_model_saves_and_pickles_as_the_fitted_one(case, tmp_path):
    model, new = case
    model.save(tmp_path / "first")
    pickle.loads(pickle.dumps(vadfast.load(tmp_path / "first"))).save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    pd.testing.assert_frame_equal(
        vadfast.load(tmp_path / "second").impute(new), model.impute(new), check_exact=True
    )
