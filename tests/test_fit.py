"""`fit`'s options and promises."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import vadfast
from tests.tables import QUICK, TINY, correlated, hide, rmse

TRUTH = correlated(rows=600, columns=8)
PARTIAL = hide(TRUTH)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preset": "paper", "epochs": 150},
        {"preset": "paper", "epochs": 150, "latent_optimizer": "sgd", "latent_learning_rate": 0.1},
        {"preset": "paper", "epochs": 150, "noise": "column", "scale": "column"},
        {"latent_optimizer": "sgd"},
        {"noise": "column", "activation": "relu", "importance_samples": 1, "members": 1},
        {"scale": "shared"},
        {"scale": "none"},
        {"posterior_std": 0.05, "latent_dim": 2},
        {"hidden": ()},
        {"latent_dim": 20, "hidden": (33, 17), "batch_size": 50, "importance_samples": 5},
    ],
    ids=str,
)
def test_unseen_rows_are_filled_far_better_than_by_means(options):
    model = vadfast.fit(PARTIAL[:450], **{**QUICK, **options})
    assert model.backend == "cpu"
    assert rmse(model.impute(PARTIAL[450:]), TRUTH[450:], PARTIAL[450:]) < 0.35


def test_a_curve_is_learned_where_a_line_cannot_help():
    x = np.random.default_rng(0).uniform(-2, 2, 1000)
    truth = np.column_stack([x, x**2, np.cos(2 * x)])
    table = truth.copy()
    table[:300, 1:] = np.nan
    assert rmse(vadfast.fit(table).impute(table), truth, table) < 0.1


def test_given_epochs_are_run_and_recorded():
    model = vadfast.fit(PARTIAL, epochs=7, members=3, latent_dim=5)
    assert len(model.history["loss"]) == 7
    assert model.history["loss"][-1] < model.history["loss"][0]
    assert model.posteriors.mean.shape == model.posteriors.std.shape == (3, 600, 5)
    assert (model.posteriors.std > 0).all()


def test_training_stops_sooner_on_noise_than_on_structure():
    noise = np.random.default_rng(0).standard_normal((300, 10))
    angle = np.random.default_rng(0).uniform(0, 9, (300, 1)) + np.arange(10)
    short, long = (
        len(vadfast.fit(table).history["loss"]) for table in (noise, np.sin(angle * np.arange(1, 11) / 4))
    )
    assert 3 * short < long


def test_history_tells_which_columns_to_trust():
    table = 10 * hide(
        np.column_stack([correlated(rows=2000), np.random.default_rng(3).standard_normal(2000)])
    )
    history = vadfast.fit(table, effort="fast").history
    assert_allclose(history["column_mean_rmse"], 10, rtol=0.2)
    gain = history["held_out_rmse"] / history["column_mean_rmse"]
    assert (gain[:-1] < 0.5).all()
    assert 0.95 < gain[-1] < 1.15
    assert len(history["held_out_epoch"]) == len(history["held_out_loss"]) > 2


def test_a_wide_table_gets_the_latents_that_it_needs():
    generator = np.random.default_rng(0)
    sizes = []
    for rank in (3, 22):
        table = generator.standard_normal((1500, rank)) @ generator.standard_normal((rank, 60))
        table += 0.3 * generator.standard_normal(table.shape)
        sizes.append(vadfast.fit(hide(table), **TINY).posteriors.mean.shape[2])
    assert sizes == [12, 24]


@pytest.mark.parametrize(
    "options", [{}, {"members": 1}, {"preset": "paper"}, {"backend": "reference"}], ids=str
)
def test_a_seed_fixes_the_model_and_global_state_is_untouched(options, tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    files = []
    for index, seed in enumerate([3, 3, 4]):
        torch.manual_seed(index)
        before = states()
        model = vadfast.fit(PARTIAL[:200], seed=seed, **TINY, **options)
        (
            model.impute(PARTIAL[:5]),
            model.draw(PARTIAL[:5], n=2),
            model.sample(2),
            model.log_likelihood(PARTIAL[:5]),
        )
        assert states() == before
        model.save(tmp_path / "model")
        files.append((tmp_path / "model").read_bytes())
    assert files[0] == files[1] != files[2]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_torch_mode_has_no_effect(mode, backend):
    def run():
        return vadfast.fit(PARTIAL[:100], backend=backend, **TINY).impute(PARTIAL[:10]).tolist()

    with mode():
        inside = run()
    assert inside == run()


def test_torchs_default_dtype_has_no_effect():
    def run():
        model = vadfast.fit(PARTIAL[:100], **TINY)
        return [
            each.tolist()
            for each in (model.impute(PARTIAL[:9]), model.sample(2), model.log_likelihood(PARTIAL[:9]))
        ]

    expected = run()
    torch.set_default_dtype(torch.float64)
    try:
        assert run() == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_input_is_unchanged_and_observed_cells_return_bit_for_bit():
    table = PARTIAL.copy()
    table[0, 0] = -0.0
    before = table.tobytes()
    model = vadfast.fit(table, **TINY)
    for result in (model.impute(table), *model.draw(table, n=2)):
        assert np.isfinite(result).all()
        assert result[~np.isnan(table)].tobytes() == table[~np.isnan(table)].tobytes()
    model.reconstruct(table)
    assert table.tobytes() == before


def test_one_model_serves_several_threads():
    model = vadfast.fit(PARTIAL, **TINY)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.impute, [PARTIAL] * 4))
    assert all(result.tolist() == model.impute(PARTIAL).tolist() for result in results)


def test_the_progress_bar_shows_only_when_wanted(capsys):
    vadfast.fit(PARTIAL, **TINY)
    assert capsys.readouterr() == ("", "")
    vadfast.fit(PARTIAL, progress=True, **TINY)
    out, err = capsys.readouterr()
    assert out == ""
    assert "fit 100%" in err


def make_decoder(outputs=8):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(3, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(), nn.Linear(32, outputs)
    )


@pytest.mark.parametrize(
    ("options", "outputs"), [({}, 8), ({"noise": "cell", "members": 2}, 16), ({"preset": "paper"}, 8)]
)
def test_a_users_decoder_is_trained_as_a_copy_and_saved(options, outputs, tmp_path):
    decoder = make_decoder(outputs)
    before = {name: value.clone() for name, value in decoder.state_dict().items()}
    model = vadfast.fit(PARTIAL, decoder=decoder, epochs=40, learning_rate=0.02, **options)
    filled = model.impute(PARTIAL)
    assert rmse(filled, TRUTH, PARTIAL) < 0.45
    assert decoder.training
    assert all(torch.equal(value, before[name]) for name, value in decoder.state_dict().items())

    model.save(tmp_path / "model")
    assert_array_equal(vadfast.load(tmp_path / "model", decoder=decoder).impute(PARTIAL), filled)
    assert not torch.equal(decoder[0].weight, before["0.weight"])
    with pytest.raises(ValueError, match="pass an instance as decoder="):
        vadfast.load(tmp_path / "model")
    with pytest.raises(ValueError, match="not like the one"):
        vadfast.load(tmp_path / "model", decoder=nn.Linear(3, outputs))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"preset": "best"}, ValueError, "preset must be one of"),
        ({"effort": None}, ValueError, "effort must be one of"),
        ({"noise": "none"}, ValueError, "noise"),
        ({"backend": "numpy"}, ValueError, "backend"),
        ({"device": "gpu"}, ValueError, "device"),
        ({"device": "cuda:99"}, ValueError, "not available"),
        ({"backend": "cuda", "device": "cpu"}, RuntimeError, "cuda backend"),
        ({"epochs": 0}, ValueError, "epochs"),
        ({"epochs": 2.5}, TypeError, "epochs"),
        ({"seed": -1}, ValueError, "seed"),
        ({"latent_dim": 10**6}, ValueError, "latent_dim must be from 1 to 4096"),
        ({"hidden": 64}, TypeError, "tuple"),
        ({"hidden": (64, 0)}, ValueError, "hidden"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate"),
        ({"bounds": (1, 0)}, ValueError, "leave no value"),
        ({"bounds": {8: (0, 1)}}, ValueError, "column 8"),
        ({"bounds": [(0, 1), (2, 3)]}, ValueError, "column: "),
        ({"bounds": 3}, ValueError, "low, high"),
        ({"decoder": nn.Linear}, TypeError, "instance"),
        ({"decoder": nn.Linear(3, 7)}, ValueError, r"to \[n, 8\]"),
        ({"decoder": nn.Linear(3, 8), "latent_dim": 4}, ValueError, "latent_dim"),
        ({"decoder": nn.Linear(3, 8), "hidden": (4,)}, ValueError, "leave them out"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        vadfast.fit(PARTIAL, **options)


def test_new_rows_need_the_same_columns():
    with pytest.raises(ValueError, match="7 columns, but the model was fitted on 8"):
        vadfast.fit(PARTIAL, **TINY).impute(PARTIAL[:, 1:])
