"""Inputs that break imputers, each with its right result."""

import multiprocessing
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import vadfast
from tests.tables import QUICK, TINY, correlated, hide, rmse

TRUTH = correlated()
PARTIAL = hide(TRUTH)
PRESETS = ["default", "paper"]


@pytest.fixture(scope="module", params=PRESETS)
def model(request):
    return vadfast.fit(PARTIAL + 5, preset=request.param, **QUICK)


@pytest.mark.parametrize("preset", PRESETS)
def test_an_empty_column_stays_missing_with_one_warning(preset):
    table = PARTIAL.copy()
    table[:, 2] = np.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = vadfast.fit(table, preset=preset, **TINY)
        results = [model.impute(table), *model.draw(table, n=2), model.sample(5)]
    assert len(caught) == 1
    assert "column 2" in str(caught[0].message)
    assert caught[0].filename == __file__
    for result in results:
        assert np.isnan(result[:, 2]).all()
        assert np.isfinite(np.delete(result, 2, axis=1)).all()
    # What lay under the mask must not come back as if it were an estimate.
    assert np.isnan(model.impute(np.nan_to_num(table), ~np.isnan(table))[:, 2]).all()


def test_an_empty_row_gets_the_marginal_means(model):
    assert_allclose(model.impute(np.full((1, 6), np.nan))[0], TRUTH.mean(0) + 5, atol=0.15)


@pytest.mark.parametrize("options", [{}, {"preset": "paper"}, {"scale": "shared"}, {"members": 3}])
def test_a_constant_column_is_filled_exactly(options):
    table = hide(np.column_stack([TRUTH, np.full(len(TRUTH), 7.0)]))
    model = vadfast.fit(table, **TINY, **options)
    for result in (model.impute(table), *model.draw(table, n=2), model.sample(3)):
        assert (result[:, -1] == 7).all()


def test_an_exact_multiple_is_filled_both_ways():
    x = np.random.default_rng(0).standard_normal(500)
    truth = np.column_stack([x, 2 * x])
    table = truth.copy()
    table[:100, 0] = table[100:200, 1] = np.nan
    errors = (vadfast.fit(table).impute(table) - truth) / truth.std(0)
    assert np.abs(errors).max() < 0.05


@pytest.mark.parametrize("distribution", ["normal", "uniform", "exponential"])
def test_a_sum_that_was_never_missing_in_training(distribution):
    parts = getattr(np.random.default_rng(0), distribution)(size=(1200, 3))
    truth = np.column_stack([parts.sum(1), parts])
    new = truth[1000:].copy()
    new[:, 0] = np.nan
    assert rmse(vadfast.fit(truth[:1000]).impute(new), truth[1000:], new) < 0.1 * truth[:, 0].std()


def test_units_do_not_matter():
    scale, shift = np.array([1e-6, 1, 1e9, 1, 1e-200, 1e200]), np.array([0, 0, 0, 1.7e9, 0, 0])
    plain = rmse(vadfast.fit(PARTIAL, **QUICK).impute(PARTIAL), TRUTH, PARTIAL)
    table = PARTIAL * scale + shift
    filled = vadfast.fit(table, **QUICK).impute(table)
    assert rmse((filled - shift) / scale, TRUTH, PARTIAL) < 1.03 * plain


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("skewed", [False, True])
def test_one_wild_cell_spoils_nothing_else(skewed, seed):
    truth = np.exp(TRUTH / 2) if skewed else TRUTH
    clean = hide(truth)
    wild = clean.copy()
    wild[0, 0] = 1e12
    plain, spoiled = (vadfast.fit(table, seed=seed, **QUICK).impute(table) for table in (clean, wild))
    assert spoiled[0, 0] == 1e12
    assert np.abs(spoiled[1:]).max() < 10
    own, others = np.s_[1:, 0], np.s_[1:, 1:]

    def error(filled, cells):
        return rmse(filled[cells], truth[cells], clean[cells])

    assert error(spoiled, others) < 1.3 * error(plain, others)
    # The skewed column's error varies twofold between seeds even with no wild cell, so it has a fixed bound.
    assert error(spoiled, own) < (0.45 * truth[own].std() if skewed else 1.1 * error(plain, own))


def test_a_wild_cell_in_a_new_row_gives_finite_values():
    model = vadfast.fit(PARTIAL, **QUICK)
    row = np.array([[1e300, np.nan, -1e38, np.nan, 0.0, np.nan]])
    with pytest.warns(UserWarning, match="far outside the training range in 0, 2"):
        assert np.abs(model.impute(row)[np.isnan(row)]).max() < 100
    assert model.log_likelihood(row)[0] < -1e6


@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_an_observed_infinity_is_named(model, value, with_mask):
    table = np.tile(TRUTH, (100, 1))  # several chunks
    table[31_234, 4] = value
    mask = np.ones(table.shape, bool) if with_mask else None
    for call in (vadfast.fit, model.impute):
        with pytest.raises(ValueError, match=r"inf at row 31234, column 4"):
            call(table, mask)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e38])
def test_what_lies_under_the_mask_has_no_effect(value):
    mask = ~np.isnan(PARTIAL)
    table = np.where(mask, PARTIAL, value)
    assert_array_equal(
        vadfast.fit(table, mask, **TINY).impute(table, mask), vadfast.fit(PARTIAL, **TINY).impute(PARTIAL)
    )


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.isnan(PARTIAL), "flipped"),
        (np.ones((400, 5), bool), r"shape \(400, 5\).*\(400, 6\)"),
        (np.ones(6, bool), "shape"),
        (np.where(np.isnan(PARTIAL), 0, 2), "holds 2"),
        (torch.full((400, 6), 0.5), "holds 0.5"),
        (np.where(np.isnan(PARTIAL), np.nan, 1), "holds nan"),
        (np.zeros((400, 6), bool), "no observed cell"),
    ],
)
def test_a_wrong_mask_is_explained(mask, message):
    with pytest.raises(ValueError, match=message):
        vadfast.fit(PARTIAL, mask)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "table",
    [
        np.column_stack([TRUTH[:8, 0], np.where(np.arange(8) < 4, TRUTH[:8, 1], np.nan)]),
        PARTIAL[:50, :1],
        TRUTH[:1],
        np.array([[1.0, 2.0], [np.nan, 3.0]]),
    ],
    ids=["8x2", "one column", "one row", "2x2"],
)
def test_tiny_tables_get_a_finite_answer(table, preset):
    model = vadfast.fit(table, preset=preset, effort="fast")
    gappy = np.vstack([table, np.full(table.shape[1], np.nan)])
    results = model.impute(gappy), model.draw(gappy, n=2), model.sample(3), model.log_likelihood(gappy)
    for result in (*results, model.infer(gappy).mean):
        assert np.isfinite(result).all()


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (np.empty((0, 3)), ValueError, "at least one row"),
        (np.empty((3, 0)), ValueError, "one column"),
        (np.ones(5), ValueError, "reshape"),
        (np.ones((2, 3, 4)), ValueError, "2-D"),
        (np.ones((4, 2), complex), TypeError, "pass real numbers"),
        (torch.ones(4, 2, dtype=torch.complex64), TypeError, "pass real numbers"),
        (scipy.sparse.eye(4).tocsr(), TypeError, "toarray"),
        (torch.eye(4).to_sparse(), TypeError, "to_dense"),
        (np.array([["a", "b"]]), TypeError, "pass real numbers"),
        (np.array([[1.0, "b"]], dtype=object), TypeError, "real numbers"),
        ([[1.0, 2.0], [3.0]], TypeError, "rectangular"),
    ],
)
def test_other_inputs_are_told_what_to_pass(table, error, message):
    with pytest.raises(error, match=message):
        vadfast.fit(table)


def read_only(table):
    table = table.copy()
    table.flags.writeable = False
    return table


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda table: np.repeat(table, 2, axis=1)[:, ::2],
    "reversed": lambda table: table[::-1].copy()[::-1],
    "read-only": read_only,
    "big-endian": lambda table: table.astype(">f8"),
    "float16": lambda table: table.astype(np.float16),
    "float32": lambda table: table.astype(np.float32),
    "masked": lambda table: np.ma.array(np.nan_to_num(table, nan=np.inf), mask=np.isnan(table)),
    "list with None": lambda table: np.where(np.isnan(table), None, table).tolist(),
    "tensor": torch.tensor,
    "transposed tensor": lambda table: torch.tensor(table.T.copy()).T.requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_plain_result(form):
    plain = PARTIAL.astype(np.float16).astype(np.float64)
    table = FORMS[form](plain)
    filled = vadfast.fit(table, **TINY).impute(table)
    assert type(filled) is (np.ndarray if isinstance(table, list) else type(table))
    assert filled.dtype == getattr(table, "dtype", np.float64)
    assert not np.ma.is_masked(filled)
    filled = filled.numpy() if isinstance(filled, torch.Tensor) else np.asarray(filled)
    assert_array_equal(filled, vadfast.fit(plain, **TINY).impute(plain).astype(filled.dtype))


@pytest.mark.parametrize("container", [np.asarray, torch.tensor])
def test_integers_come_back_as_floats(container):
    values, mask = (100 + 20 * TRUTH).astype(np.uint8), ~np.isnan(PARTIAL)
    table, plain = container(values), np.where(mask, values, np.nan)
    filled = vadfast.fit(table, mask.astype(int), **TINY).impute(table, container(mask))
    assert filled.tolist() == vadfast.fit(plain, **TINY).impute(plain).tolist()


def test_a_row_alone_is_filled_as_in_a_batch(model):
    table = hide(correlated(seed=5)) + 5
    batch = model.impute(table)
    for row in (0, 17, 133, 399):
        assert_allclose(model.impute(table[[row]])[0], batch[row], rtol=0, atol=1e-5, equal_nan=False)


def test_a_new_process_gets_the_same_values(model, tmp_path):
    model.save(tmp_path / "model")
    (tmp_path / "pickle").write_bytes(pickle.dumps((model, PARTIAL + 5)))
    program = """if True:
        import pathlib, pickle, sys, numpy, vadfast
        folder = pathlib.Path(sys.argv[1])
        model, table = pickle.loads((folder / "pickle").read_bytes())
        numpy.save(folder / "filled", [model.impute(table), vadfast.load(folder / "model").impute(table)])
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=120)
    for filled in np.load(tmp_path / "filled.npy"):
        assert filled.tolist() == model.impute(PARTIAL + 5).tolist()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_gets_the_same_values(model):
    # Large enough that torch would use its threads, which the parent has started by now.
    table = hide(correlated(rows=12_000)) + 5
    expected = model.impute(table)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_allclose(
            pool.apply_async(model.impute, [table]).get(120), expected, atol=1e-5, equal_nan=False
        )
        assert len(pool.apply_async(vadfast.fit, [table], TINY).get(120).history["loss"]) == 2


def test_a_worker_forked_before_any_name_is_used_keeps_off_its_parents_threads():
    program = """if True:
        import os, vadfast, torch
        torch.set_num_threads(2)
        if not os.fork():
            from vadfast.runtime import plain_torch
            with plain_torch():
                os._exit(torch.get_num_threads())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "1\n"


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 1e4},
        {"learning_rate": 1e30},
        {"learning_rate": 1e6, "epochs": 1, "batch_size": 1000},
        {"latent_learning_rate": 1e6},
        {"latent_learning_rate": 1e4, "latent_optimizer": "sgd"},
    ],
    ids=str,
)
def test_divergence_is_an_error(preset, options):
    with pytest.raises(ValueError, match=r"diverged.*learning_rate"):
        vadfast.fit(PARTIAL, preset=preset, effort="fast", **options)


@pytest.mark.parametrize("column", [np.full(400, 7.0), TRUTH[:, 0]], ids=["constant", "normal"])
@pytest.mark.parametrize("count", [1, 10])
def test_a_few_wild_cells_do_not_set_a_columns_scale(column, count):
    table = hide(np.column_stack([column, TRUTH[:, 1:]]))
    table[:count, 0] = 1e12
    assert np.abs(vadfast.fit(table, **TINY).impute(table)[count:, 0]).max() < 10


def test_values_too_small_to_learn_unscaled_get_a_warning():
    with pytest.warns(UserWarning, match="pass scale="):
        vadfast.fit(PARTIAL * 1e-4, preset="paper", **TINY)


def test_a_column_of_hundreds_of_orders_of_magnitude_is_filled_on_its_own_scale():
    table = hide(np.column_stack([np.exp(150 * TRUTH[:, 0]), TRUTH[:, 1:]]))
    filled = vadfast.fit(table, **TINY).impute(table)[:, 0]
    assert 0 <= filled.min() <= filled.max() == np.nanmax(table[:, 0])


def with_vast(values):
    table = PARTIAL.copy()
    table[:100, 4] = values
    return table


def test_a_column_too_vast_to_fill_is_named():
    with pytest.raises(ValueError, match=r"column 4 runs from .*overflow"):
        vadfast.fit(with_vast(np.linspace(-1, 1, 100) * 1.7e308), **TINY, kinds={0: "passthrough"})


@pytest.mark.parametrize("vast", [2e33, -3.2e38, 2e300, np.linspace(1e299, 1e300, 100)])
def test_a_swamped_column_is_named_and_the_others_are_still_filled(vast):
    table = with_vast(vast)
    with pytest.warns(UserWarning, match=r"column 4 runs from .*vast values swamp"):
        model = vadfast.fit(table, **TINY)
    filled, others = model.impute(table), np.arange(table.shape[1]) != 4
    assert np.isfinite([filled, *model.draw(table, n=2)]).all()
    rest = TRUTH[:, others], PARTIAL[:, others]
    assert rmse(filled[:, others], *rest) < 1.2 * rmse(vadfast.fit(rest[1], **TINY).impute(rest[1]), *rest)


@pytest.mark.parametrize(
    ("vast", "scale", "fault"),
    [(2e300, "shared", "vast values swamp"), (1e16, "none", "pass scale='column'")],
)
def test_a_column_too_vast_for_its_scale_gets_a_warning(vast, scale, fault):
    with pytest.warns(UserWarning, match=f"column 4 runs from .*{fault}"):
        vadfast.fit(with_vast(vast), **TINY, scale=scale)


def test_a_column_near_the_largest_float_is_filled_as_at_any_other_scale():
    units = np.where(np.arange(PARTIAL.shape[1]) == 4, 1e307, 1)
    filled = vadfast.fit(PARTIAL * units, **TINY).impute(PARTIAL * units) / units
    assert rmse(filled, TRUTH, PARTIAL) < 1.02 * rmse(
        vadfast.fit(PARTIAL, **TINY).impute(PARTIAL), TRUTH, PARTIAL
    )
