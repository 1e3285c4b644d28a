import pickle

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.tables import QUICK, TINY
from vadfast.data import batches, memory
from vadfast.persistence import storage
from vadfast.sources import training_data
from vadfast.structure.layout import Layout, runs_of_whole_groups
from vadfast.structure.states.model import StateModel, StatePosterior

SCHOOLS, PUPILS = 80, 12


def schools(seed):
    random = np.random.default_rng(seed)
    school = np.repeat(np.arange(SCHOOLS), PUPILS)
    budget, effect = random.normal(size=(2, SCHOOLS))[:, school]
    x, noise = random.normal(size=(2, len(school)))
    columns = {"school": [f"s{each}" for each in school], "budget": budget, "x": x}
    columns |= {"sort": random.choice(["state", "private"], SCHOOLS)[school]}
    full = pd.DataFrame(columns | {"score": 0.3 * budget + 0.7 * effect + 0.4 * x + 0.6 * noise})
    table = full.mask(random.random(full.shape) < [0, 0.3, 0.1, 0.3, 0.4])
    table.loc[school < 5, ["budget", "sort"]] = np.nan
    return full, table


def correlation_within(table):
    scores = table.groupby("school")["score"]
    between = scores.mean().var() - scores.var().mean() / PUPILS
    return between / (between + scores.var().mean())


@pytest.fixture(scope="module")
def fitted():
    full, table = schools(0)
    return full, table, vadfast.fit(table, groups="school", **QUICK)


@pytest.mark.parametrize("seed", range(3))
def test_rows_borrow_from_their_group_and_draws_keep_the_spread_between_groups(seed):
    full, table = schools(seed)
    model, gaps = (
        vadfast.fit(table.sample(frac=1, random_state=seed), groups="school", **QUICK),
        table["score"].isna(),
    )
    error = (model.impute(table)["score"] - full["score"])[gaps].std()
    assert error < 0.78  # it is 0.93 from the row alone, and 0.65 at best
    assert model.history["held_out_rmse"][4] == pytest.approx(error, rel=0.35)
    drawn = np.mean([correlation_within(each) for each in model.draw(table, n=10)])
    assert drawn == pytest.approx(correlation_within(full), abs=0.06)  # of about 0.5; rows alone give 0.23


def test_a_skewed_column_keeps_the_spread_between_groups():
    random, school = np.random.default_rng(0), np.repeat(np.arange(SCHOOLS), PUPILS)
    logs = pd.DataFrame({"school": school, "score": 1.3 * random.normal(size=SCHOOLS)[school]})
    logs["score"] += 0.5 * random.normal(size=len(school))
    table = logs.assign(score=np.exp(logs["score"]).mask(random.random(len(school)) < 0.4))
    draws = vadfast.fit(table, groups="school", **QUICK).draw(table, n=5)
    drawn = np.mean([correlation_within(each.assign(score=np.log(each["score"]))) for each in draws])
    assert drawn == pytest.approx(correlation_within(logs), abs=0.1)  # of 0.87


def test_a_constant_column_stays_constant(fitted):
    _, table, model = fitted
    for filled in (model.impute(table), *model.draw(table, n=3)):
        assert filled.notna().all(axis=None)
        assert (filled.groupby("school")[["budget", "sort"]].nunique() == 1).all(axis=None)
        assert ((filled == table) | table.isna()).all(axis=None)
    assert len({each["budget"][0] for each in model.draw(table, n=3)}) == 3


@pytest.mark.parametrize("derived", [{"age": "year - born"}, {"born": "year - age"}])
def test_a_constant_column_stays_constant_under_rules(derived):
    random, (person, wave) = np.random.default_rng(0), np.divmod(np.arange(450), 3)
    first, share = random.integers(20, 60, 150)[person], random.uniform(0.5, 1, 150)[person]
    columns = {"person": person, "year": 2000 + 5 * wave, "age": first + 5 * wave, "born": 2000 - first}
    full = pd.DataFrame(columns | {"onset": (share * first).round()})
    table = full.mask(random.random(full.shape) < [0, 0, 0.5, 0.6, 0.6])
    bounds = {"onset": (0, "age")} if "age" in derived else None
    model = vadfast.fit(table, groups="person", derived=derived, bounds=bounds, **TINY)
    for filled in (model.impute(table), *model.draw(table, n=2)):
        assert (filled.groupby("person")[["born", "onset"]].nunique() == 1).all(axis=None)
        assert (filled["age"] == filled["year"] - filled["born"]).all()
        assert not bounds or (filled["onset"] <= filled["age"]).all()


def test_a_group_depends_on_no_other(fitted):
    _, table, model = fitted
    part = table[2 * PUPILS : 7 * PUPILS]
    pd.testing.assert_frame_equal(model.impute(part), model.impute(table).loc[part.index], atol=1e-4)
    shuffled = table.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(model.impute(shuffled).sort_index(), model.impute(table), atol=1e-4)
    whole, own = model.draw(table, n=2)[1], model.draw(part, n=2, row_offset=2 * PUPILS)[1]
    pd.testing.assert_frame_equal(own, whole.loc[part.index], atol=1e-4)


def test_new_groups_single_rows_and_rows_with_no_group(fitted):
    _, table, model = fitted
    rows = pd.DataFrame(
        {"school": ["new"] * 4 + ["one", None, None], "score": [3, 3, 3, None, None, 3, None]}
    )
    filled = model.impute(rows.reindex(columns=table.columns).assign(x=0.0))
    assert filled["score"][3] > 1.5
    assert filled["score"][4] == pytest.approx(filled["score"][6], abs=1e-4)
    assert filled["school"].isna().sum() == 2
    assert model.draw(table[:1], n=1)[0].notna().all(axis=None)
    assert model.impute(table[:0]).shape == (0, 5)
    with pytest.raises(ValueError, match="lacks column 'school'"):
        model.impute(table.drop(columns="school"))


def test_the_other_methods_show_only_the_users_columns(fitted, tmp_path):
    _, table, model = fitted
    assert list(model.schema) == list(model.sample(3)) == list(model.reconstruct(table)) == list(table)
    assert len(model.history["held_out_rmse"]) == 5
    assert np.isfinite(model.log_likelihood(table[:20])).all()
    assert model.infer(table[:20]).mean.shape[1] == 20
    assert "context" not in model.report(table[:100]).html
    model.save(tmp_path / "model")
    for copy in (vadfast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(copy.draw(table, n=1)[0], model.draw(table, n=1)[0])
    assert copy.partial_fit(schools(1)[1][:120]).impute(table).notna().all(axis=None)
    with pytest.raises(ValueError, match="generator has groups or time"):
        vadfast.VADRegressor(generator=model).fit(table, np.arange(len(table)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays, info: info["structure"].update(groups=99),
        lambda arrays, info: info["structure"].update(rules=[["where", 1, "open('x')"]]),
        lambda arrays, info: arrays["states.noise"].fill(0),
        lambda arrays, info: arrays["states.features.bend"].fill(1),
        lambda arrays, info: arrays["states.features.column"].fill(77),
        lambda arrays, info: info["structure"]["states"].update(cycles=["moon"]),
    ],
)
def test_a_damaged_structure_is_refused(fitted, tmp_path, damage):
    arrays, info = fitted[2]._packed()
    damage(arrays, info)
    storage.write(tmp_path / "model", arrays, info)
    with pytest.raises(ValueError, match="damaged"):
        vadfast.load(tmp_path / "model")


def test_a_file_is_read_some_whole_groups_at_a_time(fitted, tmp_path, monkeypatch):
    _, table, model = fitted
    expected = model.draw(table, n=2)[1]
    table.to_parquet(tmp_path / "sorted.parquet")
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "shuffled.parquet", index=False)
    monkeypatch.setattr(batches, "BATCH_CELLS", 1)
    monkeypatch.setattr(batches, "LEAST_BATCH_ROWS", 100)
    monkeypatch.setattr(memory, "memory_of", lambda device: 200_000)
    pd.testing.assert_frame_equal(
        model.draw(tmp_path / "sorted.parquet", n=2)[1].to_pandas(), expected, atol=1e-4
    )
    with pytest.raises(MemoryError, match="Sort the rows by 'school'"):
        model.impute(tmp_path / "shuffled.parquet", out=tmp_path / "out.parquet")


@pytest.mark.parametrize("epochs", [None, 20])
def test_a_table_that_is_subsampled_keeps_whole_groups_in_view(monkeypatch, epochs):
    monkeypatch.setattr(training_data, "most_rows", lambda columns: 500)
    full, table = schools(0)
    model = vadfast.fit(table, groups="school", effort="fast", epochs=epochs)
    assert (model.impute(table)["score"] - full["score"])[table["score"].isna()].std() < 0.8
    assert model.posteriors.mean.shape[1] == len(table)


@pytest.mark.parametrize("groups", [np.arange(40), np.zeros(40), np.arange(40) // 2, np.full(40, np.nan)])
def test_groups_that_tell_nothing_do_no_harm_in_an_array(groups):
    X = np.column_stack([groups, np.random.default_rng(0).normal(size=(40, 2))])
    X[::4, 1] = np.nan
    model = vadfast.fit(X, groups=0, **TINY)
    assert np.abs(np.stack([model.impute(X), *model.draw(X, n=2)])[:, :, 1:]).max() < 10


def test_the_imputer_takes_groups(fitted):
    full, table, _ = fitted
    filled = vadfast.VADImputer(groups=0, **QUICK).fit_transform(table.to_numpy(object))
    assert (filled[:, 4].astype(float) - full["score"])[table["score"].isna()].std() < 0.78


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": "class"}, ValueError, "groups names column 'class'"),
        ({"groups": np.arange(3)}, TypeError, "name of one of X's columns"),
        ({"groups": "school", "preset": "paper"}, ValueError, "cannot go with"),
        ({"groups": "school", "time": "sort"}, ValueError, "dates or numbers"),
    ],
)
def test_wrong_options_are_refused(fitted, options, error, message):
    with pytest.raises(error, match=message):
        vadfast.fit(fitted[1], **options)


def test_runs_are_cut_only_between_groups():
    groups = np.array([0, 1, 0, 1, 2, 2, 3, 4, 3])
    assert runs_of_whole_groups(groups, 1) == [slice(0, 4), slice(4, 6), slice(6, 9)]
    assert runs_of_whole_groups(groups, 5) == [slice(0, 6), slice(6, 9)]


def test_the_states_posterior_is_that_of_the_dense_gaussian():
    """One component lasts in a school, one in a class, and one drifts. The loadings change with time."""
    random = np.random.default_rng(0)
    groups, times = random.integers(4, size=14), random.integers(6, size=14) * 0.7
    loadings, root, x = random.normal(size=(2, 3, 3)), random.normal(size=(3, 3)), random.normal(size=(14, 3))
    x[random.random(x.shape) < 0.4] = np.nan
    noise, lifetimes, levels = (
        root @ root.T + np.eye(3),
        np.array([np.inf, np.inf, 2.0]),
        np.array([-2, -1, -1]),
    )
    layout, terms = Layout(np.stack([groups // 2, groups]), times, times), np.c_[np.ones(14), times]
    model = StateModel(None, None, np.zeros((2, 3)), loadings, lifetimes, levels, noise, None)
    posterior = StatePosterior(model, x, terms, layout)

    together = layout.levels[levels, :, None] == layout.levels[levels, None]
    near = together * np.exp(-np.abs(times[:, None] - times) / lifetimes[:, None, None])
    prior = np.einsum("kij,kl->ikjl", near, np.eye(3)).reshape(42, 42)
    seen = ~np.isnan(x).ravel()
    design = np.einsum("ij,ib,bkf->ifjk", np.eye(14), terms, loadings).reshape(42, 42)[seen]
    covariance = design @ prior @ design.T + np.kron(np.eye(14), noise)[seen][:, seen]
    gain = prior @ design.T @ np.linalg.inv(covariance)
    np.testing.assert_allclose(posterior.mean[layout.states].flatten(), gain @ x.ravel()[seen], atol=1e-5)
    basis = np.eye(posterior.mean.size).reshape(-1, *posterior.mean.shape)
    factor = np.stack([posterior.departure(each)[layout.states].ravel() for each in basis])
    np.testing.assert_allclose(factor.T @ factor, prior - gain @ design @ prior, atol=1e-5)
