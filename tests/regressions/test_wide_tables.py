"""The short cuts that tables with many columns, or with many gaps in a row, take."""

import numpy as np
import pandas as pd
import pytest

import vadfast
from tests.tables import hide, rmse
from vadfast.regressions import partners, sweep
from vadfast.regressions.linear import normal

FAST = {"effort": "fast"}


def regressed(model):
    blocks = model._ensemble.regressions.blocks
    return {column for block in blocks for column in block.features.column[block.is_own].tolist()}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(partners, "MOST_FEATURES", 40)
    monkeypatch.setattr(partners, "_LEAST_FEATURES", 20)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("seed", range(2))
def test_mostly_empty_columns_are_regressed_only_where_a_pair_shows_a_relation(seed):
    truth = np.random.default_rng(seed).standard_normal((1500, 100))
    truth[:, -1] = truth[:, 0] + 0.1 * truth[:, -1]
    table = hide(truth, 0.85)
    model = vadfast.fit(table, **FAST)
    assert {0, 99} <= regressed(model)
    assert len(regressed(model)) < 40
    rows = np.where(np.arange(100) == 0, truth, np.nan)
    assert rmse(model.impute(rows)[:, -1], truth[:, -1], rows[:, -1]) < 0.3
    drawn = model.draw(table, n=1)[0]
    assert drawn[np.isnan(table)].std() == pytest.approx(1, abs=0.1)


@pytest.mark.usefixtures("small_blocks")
def test_a_key_informs_a_column_that_is_related_to_no_other():
    random = np.random.default_rng(0)
    truth, site = pd.DataFrame(random.standard_normal((1200, 50))).add_prefix("x"), np.arange(1200) % 120
    truth = truth.assign(x7=3 * random.standard_normal(120)[site] + truth.x7, site=[f"s{i}" for i in site])
    table = truth.assign(x7=truth.x7.where(random.random(1200) > 0.2))
    drawn = vadfast.fit(table, **FAST).draw(table, n=1)[0]
    assert rmse(drawn.x7.to_numpy(), truth.x7.to_numpy(), table.x7.to_numpy()) < 2  # 4.5 without the key


@pytest.mark.parametrize("seed", range(2))
def test_few_steps_of_em_from_the_latent_model_fill_as_well_as_many(seed, monkeypatch):
    random = np.random.default_rng(seed)
    truth = random.standard_normal((3000, 8)) @ random.standard_normal((8, 40))
    truth += 0.3 * random.standard_normal(truth.shape)
    table, steps, expected = hide(truth, 0.5), [], normal.NormalFit.expected
    monkeypatch.setattr(normal.NormalFit, "expected", lambda *given: steps.append(1) or expected(*given))
    many, many_steps = vadfast.fit(table, **FAST), len(steps)
    monkeypatch.setattr(normal, "_WORK", 0)
    few = vadfast.fit(table, **FAST)
    assert len(steps) - many_steps < many_steps / 2
    assert rmse(few.impute(table), truth, table) < 1.02 * rmse(many.impute(table), truth, table)
    errors = [rmse(each.draw(table, n=1)[0], truth, table) for each in (few, many)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)


def test_a_cell_that_has_been_drawn_no_longer_looks_like_a_gap(monkeypatch):
    table = hide(np.random.default_rng(0).standard_normal((400, 6)).cumsum(1), 0.5)
    model, left, run = vadfast.fit(table, **FAST), [], sweep.Sweep.run
    monkeypatch.setattr("vadfast.interface.runner.is_covered", lambda saved: False)  # the engine's reference
    monkeypatch.setattr(
        sweep.Sweep, "run", lambda self, *given: run(self, *given) or left.append(self._variance)
    )
    model.draw(table, n=2)
    assert left
    assert all((variance == 0).all() for variance in left)


@pytest.mark.parametrize("seed", range(2))
def test_a_rare_class_is_not_drawn_too_often_in_a_short_table(seed):
    random = np.random.default_rng(seed)
    flags = pd.DataFrame(random.random((300, 25)) < 0.1).add_prefix("flag").astype("boolean")
    table = pd.DataFrame(random.standard_normal((300, 75))).add_prefix("x").join(flags)
    table = table.mask(random.random(table.shape) < 0.2)
    gaps, draws = table[flags.columns].isna().to_numpy(), vadfast.fit(table, **FAST).draw(table, n=10)
    drawn = np.mean([each[flags.columns].to_numpy(float)[gaps] for each in draws])
    assert drawn == pytest.approx(table[flags.columns].mean().mean(), rel=0.2)
