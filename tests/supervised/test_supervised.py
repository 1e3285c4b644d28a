import csv
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.utils import estimator_checks
from torch import nn

import vadfast
from tests.tables import QUICK, TINY, correlated, hide
from vadfast import VADClassifier, VADRegressor, predictors
from vadfast.experiments import supervised
from vadfast.experiments.job import Job
from vadfast.experiments.toys import TOYS, toy
from vadfast.kernels.backends import UnavailableError
from vadfast.sources import training_data
from vadfast.supervised import fitting

SMALL = {"hidden": (16,), "epochs": 10, "learning_rate": 0.03, "prediction_samples": 32}
ONE = TINY | {"members": 1}
ESTIMATORS = [kind(**SMALL, generator_options=ONE) for kind in (VADClassifier, VADRegressor)]
METHODS = [
    *({"generator": g, "training": t} for g in ("vad", "miwae") for t in ("joint", "separate", "impute")),
    *({"generator": baseline} for baseline in ("zero", "learnable", "channels")),
]
WHOLE = correlated(300)
X, Y = hide(WHOLE), WHOLE[:, 0] + WHOLE[:, 1]


# As with scikit-learn's own stochastic learners, a weight matches a repeated row only on average.
NOT_EXACT = {"check_sample_weight_equivalence_on_dense_data": "repeating a row changes the batches"}


@estimator_checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=lambda _: NOT_EXACT)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_column_names_are_checked_as_scikit_learn_does(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_the_default_solves_the_burger(seed):
    """Where x2 is missing the chance is 2/3, and where it is 0 the chance is nearly 0.

    Single imputation confuses the two. On ten seeds its mean error is 0.050 to 0.074 and the default's is
    0.012 to 0.033. They lose at least 0.024 and at most 0.005 of the best rule's accuracy.
    """
    classifier = VADClassifier().fit(*toy("burger", 3000, seed))
    test_X, test_y = toy("burger", 4000, seed=1)
    chance, gaps = classifier.predict_proba(test_X)[:, 1], np.isnan(test_X[:, 1])
    errors = np.abs(chance[gaps] - 2 / 3)
    assert errors.mean() < 0.045
    assert np.quantile(errors, 0.9) < 0.08
    best = gaps | (np.abs(test_X[:, 1]) > 1)
    assert np.mean((chance > 0.5) == test_y) > np.mean(best == test_y) - 0.012
    assert classifier.predict_proba([[x1, 0] for x1 in np.linspace(-2, 2, 50)])[:, 1].max() < 0.1


@pytest.fixture(scope="module")
def people():
    """A frame with every kind of column, and labels that follow it."""
    random = np.random.default_rng(0)
    z = random.standard_normal(300)
    frame = pd.DataFrame(
        {
            "height": 170 + 10 * z + 2 * random.standard_normal(300),
            "debt": np.maximum(z + 0.3 * random.standard_normal(300), 0),
            "size": pd.Categorical(np.array(["S", "M", "L"])[np.digitize(z, [-0.5, 0.5])]),
            "ducks": pd.array(z + 0.3 * random.standard_normal(300) > 0, "boolean"),
            "born": pd.Timestamp("2000-01-01") + pd.to_timedelta((300 * z).round(), "D"),
            "same": 7.0,
            "note": "none",
        }
    )
    return frame.mask(random.random(frame.shape) < 0.4), np.where(z > 0.2, "tall", "short")


@pytest.mark.parametrize("method", METHODS, ids=lambda method: " ".join(method.values()))
def test_every_method_learns_a_frame_and_judges_each_row_alone(people, method):
    frame, y = people
    state = torch.get_rng_state(), pickle.dumps(np.random.get_state())  # noqa: NPY002
    classifier = VADClassifier(**SMALL, **method, generator_options=TINY, kinds={"note": "passthrough"})
    chances = classifier.fit(frame[:200], y[:200]).predict_proba(frame[200:])
    assert log_loss(y[200:], chances) < 0.35
    assert_allclose(chances.sum(1), 1)
    assert_allclose(classifier.predict_proba(frame[200:][::-7]), chances[::-7], atol=1e-5)
    assert_allclose(classifier.predict_proba(pl.from_pandas(frame[203:204])), chances[3:4], atol=1e-5)
    assert_array_equal(clone(classifier).fit(frame[:200], y[:200]).predict_proba(frame[200:]), chances)
    assert_array_equal(pickle.loads(pickle.dumps(classifier)).predict_proba(frame[200:]), chances)
    assert torch.equal(torch.get_rng_state(), state[0])
    assert pickle.dumps(np.random.get_state()) == state[1]  # noqa: NPY002


def test_a_path_is_read_as_its_frame(people, tmp_path):
    frame, y, path = people[0].drop(columns="note"), people[1], tmp_path / "people.parquet"
    frame.to_parquet(path)
    classifier = VADClassifier(**SMALL, generator_options=ONE)
    expected = classifier.fit(frame, y).predict_proba(frame)
    assert_array_equal(classifier.predict_proba(path), expected)
    assert_array_equal(classifier.fit(str(path), y).predict_proba(frame), expected)


def test_tensors_that_numpy_cannot_read_are_taken():
    x, y = (torch.tensor(each, dtype=torch.bfloat16, requires_grad=True) for each in (X, Y))
    plain = [each.detach().float().numpy() for each in (x, y)]
    regressor = VADRegressor(**SMALL, generator="zero")
    assert regressor.fit(x, y).score(x, y) == regressor.fit(*plain).score(*plain)


def test_only_the_baselines_that_learn_can_tell_a_gap_from_the_mean():
    x = np.random.default_rng(0).uniform(-1, 1, (400, 1))
    gaps = np.arange(400) % 2 == 0
    y, x[gaps] = gaps | (x[:, 0] > 0.5), np.nan
    found = {
        name: VADClassifier(**SMALL | {"epochs": 50}, generator=name)
        .fit(x, y)
        .predict_proba([[np.nan], [np.nanmean(x)]])[:, 1]
        for name in ("zero", "learnable", "channels")
    }
    assert found["zero"][0] == pytest.approx(found["zero"][1], abs=1e-5)
    assert_allclose([found["learnable"], found["channels"]], [[1, 0]] * 2, atol=0.1)


@pytest.fixture(scope="module")
def generator():
    return vadfast.fit(X, **QUICK)


@pytest.mark.parametrize("training", ["separate", "joint"])
def test_a_fitted_generator_is_used_and_never_changed(generator, training):
    before = generator.impute(X[:20])
    regressor = clone(VADRegressor(**SMALL, generator=generator, training=training))
    regressor.set_params(generator=generator).fit(X, Y)
    assert_array_equal(generator.impute(X[:20]), before)
    assert_array_equal(clone(regressor).generator.impute(X[:20]), before)
    assert np.array_equal(regressor.generator_.impute(X[:20]), before) == (training == "separate")
    assert np.abs(regressor.generator_.impute(X) - WHOLE)[np.isnan(X)].mean() < 0.25
    assert regressor.score(X, Y) > 0.85


def test_joint_training_improves_both_decoder_and_encoder_and_uses_unlabelled_rows():
    start = vadfast.fit(X, **ONE, inference="encoder")
    shifted = np.vstack([X[:60], X + 3])
    y = np.append(Y[:60], np.full(300, np.nan))
    regressor = VADRegressor(**SMALL | {"epochs": 30}, generator=start, training="joint").fit(shifted, y)
    trained = regressor.generator_
    assert trained.log_likelihood(X[:30] + 3).mean() > start.log_likelihood(X[:30] + 3).mean() + 5
    assert not torch.equal(
        trained._ensemble.members[0].encoder.weights, start._ensemble.members[0].encoder.weights
    )


def test_unlabelled_rows_train_the_generator():
    regressor = VADRegressor(**SMALL, generator_options=TINY).fit(X, [*Y[:50], *[None] * 250])
    assert_array_equal(regressor.generator_.impute(X[:20]), vadfast.fit(X, **TINY).impute(X[:20]))
    score = regressor.score(X[50:], Y[50:])
    assert score > 0.6
    assert regressor.score(X, [*[np.nan] * 50, *Y[50:]]) == pytest.approx(score, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "training"),
    [
        ({"preset": "paper"}, "separate"),
        ({"preset": "paper", "inference": "encoder"}, "separate"),
        ({"backend": "reference", "members": 1}, "joint"),
        ({"decoder": nn.Linear(2, 6), "hidden": None, "epochs": 60}, "joint"),
    ],
)
def test_other_kinds_of_generator(options, training):
    model = vadfast.fit(X, **TINY | {"epochs": 10} | options)
    regressor = VADRegressor(**SMALL, generator=model, training=training).fit(X, Y)
    assert regressor.score(X[:60], Y[:60]) > 0.5
    assert regressor.generator_.backend == model.backend
    moved = not torch.equal(
        regressor.generator_._ensemble.members[0].decoder.weights, model._ensemble.members[0].decoder.weights
    )
    assert moved == (training == "joint")


def test_a_generator_fitted_on_a_frame_with_numbers_for_names():
    frame = pd.DataFrame(X, columns=[5, 4, 3, 2, 1, 0])
    regressor = VADRegressor(**SMALL, generator=vadfast.fit(frame, **ONE)).fit(frame, Y)
    for same in (X[:9], X[:9].astype(object), frame[:9].sort_index(axis=1)):
        assert_array_equal(regressor.predict(same), regressor.predict(frame[:9]))


def test_a_frame_may_have_other_columns_than_its_generator_and_in_another_order():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    regressor = VADRegressor(**SMALL, generator=vadfast.fit(frame, **ONE))
    expected, other = regressor.fit(frame, Y).predict(frame[:9]), frame[list("fedcba")].assign(extra=Y)
    with pytest.warns(UserWarning, match="not fitted on 'extra'"):
        regressor.fit(other, Y)
    assert_array_equal(regressor.predict(other[:9]), expected)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_array_equal(regressor.predict(other[:9].to_numpy()), expected)


def test_a_users_predictor_is_copied_and_trained_without_its_dropout():
    module = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.5), nn.Tanh(), nn.Linear(16, 2))
    before, state = pickle.dumps(module[0].weight.tolist()), torch.get_rng_state()
    regressor = VADRegressor(**SMALL, generator_options=ONE, predictor=module).fit(X, Y)
    assert regressor.score(X, Y) > 0.8
    assert module.training
    assert pickle.dumps(module[0].weight.tolist()) == before
    assert torch.equal(torch.get_rng_state(), state)


def test_a_users_predictor_may_hold_frozen_indices():
    class Picking(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, self.picked])

    module = Picking(3, 2)
    module.picked = nn.Parameter(torch.tensor([0, 2, 4]), requires_grad=False)
    losses = VADRegressor(generator="zero", predictor=module).fit(X, Y).held_out_loss_
    assert min(losses) < losses[0]


def test_intervals_cover_and_widen_with_the_gaps():
    def labels(rows, seed):
        return 1.7e9 + rows[:, 0] + 0.2 * np.random.default_rng(seed).standard_normal(len(rows))

    whole = correlated(1500)  # on a few hundred rows, the coverage ranges from 0.71 to 0.80 with the seed
    regressor = VADRegressor(generator_options={"effort": "fast"}, hidden=(16,), prediction_samples=128)
    regressor.fit(hide(whole), labels(whole, 2))
    new = correlated(1000, seed=3)
    low, high = regressor.predict_quantiles(hide(new, 0.6), [0.1, 0.9]).T
    assert np.mean((low < labels(new, 4)) & (labels(new, 4) < high)) == pytest.approx(0.8, abs=0.07)
    assert np.median(regressor.predict(new, return_std=True)[1]) == pytest.approx(0.2, rel=0.3)
    _, std = regressor.set_params(prediction_samples=4096).predict([[np.nan] * 6], return_std=True)
    assert std[0] == pytest.approx(1, rel=0.3)
    assert regressor.predict_quantiles(new[:3], 0.5).shape == (3,)


def test_training_stops_on_held_out_rows_and_keeps_its_best():
    random = np.random.default_rng(0)
    classifier = VADClassifier(generator="zero").fit(random.random((300, 20)), random.integers(2, size=300))
    assert np.argmin(classifier.held_out_loss_) + 1 < len(classifier.held_out_loss_) < 30
    assert log_loss(random.integers(2, size=500), classifier.predict_proba(random.random((500, 20)))) < 0.8


def test_a_classs_only_row_is_never_held_out():
    rows = np.eye(10)
    classifier = VADClassifier(generator="zero", hidden=(16,)).fit(rows, range(10))
    assert classifier.predict(rows).tolist() == list(range(10))


def test_a_large_table_gives_a_sample_with_all_its_labels(generator, monkeypatch):
    tasks, subsamples, read = [], [], training_data.training_data

    def noted(*arguments):
        data = read(*arguments)
        subsamples.append(data.positions)
        return data

    monkeypatch.setattr(training_data, "most_rows", lambda columns: 50)
    monkeypatch.setattr(predictors, "training_data", noted)
    monkeypatch.setattr(fitting, "train", lambda objective, *_: tasks.append(objective.task))
    few, every = [*[None] * 270, *Y[270:]], np.arange(300)
    for epochs, y in [(None, few), (1, few), (None, every)]:
        VADRegressor(generator=generator, training="joint", epochs=epochs, use_gaps=False).fit(X, y)
    size = len(subsamples[0])  # 50, and the forced rows
    assert 50 <= size < 100
    assert [(len(task.y), int(task.y.isfinite().sum())) for task in tasks[:2]] == [(size, 30), (300, 30)]
    assert_array_equal(tasks[2].y.sort().values, subsamples[2])


def test_a_large_k_is_trained_a_few_rows_at_a_time(generator):
    sizes, module = [], nn.Linear(6, 2)
    module.register_forward_hook(lambda _, given, out: sizes.append(len(out)))
    options = {"generator": generator, "predictor": module, "importance_samples": 2000, "epochs": 1}
    VADRegressor(**options, training="joint").fit(X[:20], Y[:20])
    assert sum(sizes) >= 40_000
    assert max(sizes) <= 8192


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (["b", "a", None, np.nan], ["a", "b"]),
        (["b", "a", "a", np.nan], ["a", "b"]),
        ([True, False, None, True], [False, True]),
        ([True, False, np.nan, True], [False, True]),
        (np.array(["b", "a", np.nan, "a"]), ["a", "b"]),
        (np.array(["b", "a", None, "a"], np.dtypes.StringDType(na_object=None)), ["a", "b"]),
        (np.array([3, 1, np.nan, 1]), [1.0, 3.0]),
        (pd.Categorical([3, 1, None, 1]), [1, 3]),
        (pd.array([2**53 + 1, 2**53, None, 2**53]), [2**53, 2**53 + 1]),
        (pa.chunked_array([[3, 1, None, 1]]), [1, 3]),
        (pd.Series([2**53 + 1, 1, None, 1], dtype="Int64"), [1, 2**53 + 1]),
        (pd.Series(["b", "a", None, "a"], dtype="category"), ["a", "b"]),
        (pl.Series([3, 1, None, 1]), [1, 3]),
        (np.ma.array([3, 1, 9, 1], mask=[0, 0, 1, 0]), [1, 3]),
    ],
)
def test_labels_of_any_type_may_be_missing(y, classes):
    found = VADClassifier(generator="zero", epochs=1).fit(X[:4], y).classes_.tolist()
    assert [(each, type(each)) for each in found] == [(each, type(each)) for each in classes]


@pytest.mark.parametrize(
    ("y", "name", "classes"),
    [
        (pd.cut([1, 3, np.nan, 1], [0, 2, 4]), "Interval", ["(0, 2]", "(2, 4]"]),
        (pd.Series(pd.cut([1, 3, 3, 1], [0, 2, 4])), "Interval", ["(0, 2]", "(2, 4]"]),
        (pd.Series(["2020", "2021", None, "2020"], dtype="period[Y]"), "Period", ["2020", "2021"]),
    ],
)
def test_labels_that_are_objects_get_a_cure_that_works(y, name, classes):
    classifier = VADClassifier(generator="zero", epochs=1)
    assert classifier.fit(X[:4], y.map(str, na_action="ignore")).classes_.tolist() == classes
    for call in (classifier.score, classifier.fit):
        with pytest.raises(ValueError, match=rf"y holds {name} objects.*y.map\(str, na_action='ignore'\)"):
            call(X[:4], y)


@pytest.mark.parametrize("training", ["joint", "separate", "impute"])
def test_hard_tables_get_finite_answers(training):
    table = X[:40].copy()
    table[:, 1], table[0], table[1, 0], table[:, 3] = np.nan, np.nan, 1e12, table[:, 3] * 1e-6
    regressor = VADRegressor(**SMALL, generator_options=ONE, training=training, missing_values=-200)
    with pytest.warns(UserWarning, match="no observed cell in column 1"):
        found = regressor.fit(table, Y[:40]).predict(table)
    assert np.abs(found).max() < 10
    assert_array_equal(regressor.predict(np.nan_to_num(table, nan=-200)), found)
    assert regressor.fit(WHOLE[:3, :1], [7, 7, 7]).predict_quantiles([[np.nan]]).tolist() == [[7, 7, 7]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generator": "vae"}, "generator must be"),
        ({"training": "M1"}, "training must be"),
        ({"generator_options": {"seed": 1}}, "generator_options has 'seed'"),
        ({"generator_options": "fast"}, "generator_options must be"),
        (
            {"generator_options": ONE | {"preset": "paper"}, "training": "joint"},
            "needs a generator with a prior",
        ),
        ({"predictor": nn.Linear}, "predictor must be an instance"),
        ({"predictor": nn.Linear(5, 2)}, r"predictor must map \[n, 6\] to \[n, 2\]"),
        ({"predictor": nn.Linear(6, 1)}, r"predictor must map \[n, 6\] to \[n, 2\]"),
        ({"hidden": 8}, "hidden must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"use_gaps": "always"}, "use_gaps must be"),
        ({"batch_size": 1.5}, "batch_size must be"),
        ({"importance_samples": 0}, "importance_samples must be"),
        ({"prediction_samples": None}, "prediction_samples must be"),
        ({"learning_rate": 1e30}, "diverged. Lower learning_rate"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        VADRegressor(**SMALL | {"generator_options": ONE} | options).fit(X[:30], Y[:30])


@pytest.mark.parametrize("name", ["vad", "zero", "learnable", "channels"])
@pytest.mark.parametrize("kind", [VADClassifier, VADRegressor])
def test_every_method_refuses_a_bad_backend(kind, name):
    with pytest.raises(ValueError, match=r"backend must be one of .* not 'gpu'"):
        kind(generator=name, backend="gpu").fit(X[:4], [0, 1, 0, 1])


@pytest.mark.parametrize("kind", [VADClassifier, VADRegressor])
def test_only_a_generator_needs_its_backend_to_be_available(kind):
    y, options = [0, 1, 0, 1], {"device": "cpu", "epochs": 1}
    with pytest.raises(UnavailableError, match="the cuda backend"):
        kind(backend="cuda", **options).fit(X[:4], y)
    answer = kind.predict_proba if kind is VADClassifier else kind.predict
    for name in ("zero", "learnable", "channels"):
        usual, cuda = (
            kind(generator=name, backend=each, **options).fit(X[:4], y) for each in ("auto", "cuda")
        )
        assert_array_equal(answer(cuda, X[:4]), answer(usual, X[:4]))


def test_bad_labels_and_levels_are_named(generator):
    regressor = VADRegressor(**SMALL, generator=generator)
    for y, message in [([1, 2], "y has 2 labels"), ([None] * 3, "no label"), (list("abc"), "VADClassifier")]:
        with pytest.raises(ValueError, match=message):
            regressor.fit(X[:3], y)
    with pytest.raises(TypeError, match="y mixes text"):
        VADClassifier().fit(X[:2], ["a", 1])
    with pytest.raises(ValueError, match="X has 5 columns, but the model was fitted on 6"):
        regressor.fit(X[:, :5], Y)
    for levels in (5, [0.0, 0.5], [], np.nan, "median"):
        with pytest.raises(ValueError, match="quantiles must be"):
            regressor.fit(X[:3], Y[:3]).predict_quantiles(X[:3], levels)
    with pytest.raises(ValueError, match="sample_weight must have"):
        regressor.score(X[:3], Y[:3], [1, 2])
    with pytest.raises(ValueError, match="already fitted"):
        regressor.set_params(generator_options=TINY).fit(X, Y)


def test_the_quick_comparison_writes_its_files_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(supervised, "TOYS", TOYS[2:3])
    supervised.run(Job(tmp_path, quick=True))
    with (tmp_path / "supervised.csv").open() as file:
        records = list(csv.DictReader(file))
    assert [record["method"] for record in records] == list(supervised.METHODS)
    assert all(0 < float(record["log_loss"]) < np.log(4) for record in records)
    assert (tmp_path / "supervised.png").read_bytes().startswith(b"\x89PNG")
    text = (tmp_path / "supervised.md").read_text()
    monkeypatch.setattr(supervised, "_estimator", None)
    monkeypatch.setattr(supervised, "write_figure", lambda *_: None)
    supervised.run(Job(tmp_path, quick=True))
    assert (tmp_path / "supervised.md").read_text() == text


def test_a_real_table_loses_the_cells_behind_the_documented_figures(tmp_path):
    np.savez(tmp_path / "letter.npz", X=WHOLE, y=np.arange(300))
    train, y, test, test_y = supervised._real(Job(tmp_path, tmp_path), "letter")
    random = np.random.default_rng(0)
    order = random.permutation(WHOLE[:, 0].argsort())
    assert (y.tolist(), test_y.tolist()) == (order[:240].tolist(), order[240:].tolist())
    expected = np.where(random.random(WHOLE.shape) < 0.5, np.nan, WHOLE[order])
    assert_array_equal(np.vstack([train, test]), expected)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"y": Y}, "must hold X"), ({"X": X}, "must hold y"), ({"X": X, "y": Y[1:]}, "must hold y")],
)
def test_a_bad_file_for_the_comparison_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "letter.npz", **arrays)
    with pytest.raises(ValueError, match=f"letter.npz {message}"):
        supervised._real(Job(tmp_path, tmp_path), "letter")


@pytest.mark.parametrize("name", TOYS)
def test_the_toy_tables_lack_half_of_x2(name):
    table, y = toy(name, 2000, seed=0)
    assert np.isnan(table).mean(0) == pytest.approx([0, 0.5], abs=0.04)
    shares = {"pinwheel": [1 / 4] * 4, "burger": [1 / 3, 2 / 3]}.get(name, [1 / 2] * 2)
    assert np.bincount(y) / 2000 == pytest.approx(shares, abs=0.04)
