"""Fills and draws under found rules on the card's kernels, against NumPy and torch on the host."""

import contextlib
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import vadfast
from benchmarks.gpu_stages import RULE_KERNELS
from tests.conftest import GPU
from tests.inference.card_models import (
    CONTRADICTIONS,
    LATE_CLASSES,
    ROUTES,
    RULES,
    SIZE,
    STORE,
    TOWN,
    busy_model,
    many_classes,
    moved,
    whole_rows,
    without_the_latent_model,
)
from tests.inference.test_card_fill import (
    SWEEP,
    TritonOps,
    are_close,
    assert_agree,
    assert_same,
    far_out,
    model_for,
    needs_a_gpu,
    on_card,
    simulated,
    slow,
    strict_interpreter,
)
from tests.tables import hide
from vadfast.rules.rules import Rules
from vadfast.structure import card_completion
from vadfast.structure.card_completion import CardCompletion
from vadfast.structure.chunk import Chunk
from vadfast.structure.draws import draws
from vadfast.structure.imputer import Draws
from vadfast.structure.means import means
from vadfast.structure.structure import Structure
from vadfast.structure.torch_imputer import TorchImputer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")  # of NaN in gaps
SEEDS = [0, *(pytest.param(seed, marks=slow) for seed in (1, 2))]
FIRST_ROW = 1000


def ruled_model(found):
    """Without the latent model, which is slow to interpret and knows nothing of rules."""
    model = busy_model()
    regressions = replace(model.regressions, blocks=without_the_latent_model(*model.regressions.blocks))
    return replace(model, found=found, regressions=regressions)


def some_rows(count, seed):
    return torch.tensor(hide(whole_rows(count, 10 + seed), 0.5))


def without_races(wanted):
    return strict_interpreter() if wanted and SWEEP and not GPU else contextlib.nullcontext()


def by_kernels(model, rows, count=0, seed=0, first_row=FIRST_ROW):
    """[1 or draws, rows, columns] a fill, or else `count` draws, and the rows that break each rule."""
    structure, card = Structure(Rules(model.schema)), on_card(model)
    completion = CardCompletion(TorchImputer(model, structure), structure, card.card_stages)
    rows, unmet = rows.to(card.device), np.zeros(len(model.found), int)
    if not count:
        return completion.means(rows, unmet)[None].cpu(), unmet
    results = completion.draws(rows, Draws(range(count), seed, first_row), unmet)
    return torch.stack([each.cpu() for _, each in results]), unmet


def on_host(model, rows, count=0, seed=0):
    """Likewise, but with the chunk in place of the counts."""
    structure = Structure(Rules(model.schema))
    chunk = Chunk(TorchImputer(model, structure), structure, rows.numpy(), first_row=FIRST_ROW)
    results = [each for _, each in draws(chunk, count, seed)] if count else [means(chunk)]
    return torch.tensor(np.stack(results)), chunk


@pytest.fixture
def left(monkeypatch):
    """Gets the number of rows that the kernels leave to the host each time."""
    counts = []

    def chunk(imputer, structure, values, **options):
        counts.append(np.isnan(values).any(1).sum())
        return Chunk(imputer, structure, values, **options)

    monkeypatch.setattr(card_completion, "Chunk", chunk)
    return counts


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("count", [0, 1], ids=["fill", "draw"])
def test_the_kernels_keep_the_rules_as_torch_does(count, seed, left):
    model, rows, count = ruled_model(RULES), some_rows(140 if seed else 64, seed), count * (1 + bool(seed))
    rows[-12:] = far_out(rows[-12:])
    with without_races(seed == 1):
        found, unmet = by_kernels(model, rows, count, seed)
    wanted, chunk = on_host(model, rows, count, seed)
    for own, other in zip(found, wanted, strict=True):
        assert_agree(own, other, rows)
        assert not (chunk.problem.unmet(own.numpy()) & ~chunk.unmet).any()
    assert unmet.tolist() == chunk.unmet.sum(1).tolist()
    assert sum(left) < 0.2 * len(rows)
    # The rules must matter in far more rows than that.
    free, _ = on_host(replace(model, found=()), rows, count, seed)
    assert (~are_close(free, wanted)).any(2).double().mean() > 0.4


@slow
@pytest.mark.parametrize("count", [0, 1], ids=["fill", "draw"])
def test_a_rule_can_choose_among_many_classes(count, left):
    model, rows = many_classes()
    members = [replace(each, bank=each.bank.take(slice(50))) for each in model.members]
    model, rows[:, 2:] = replace(model, members=members, found=LATE_CLASSES), torch.nan
    found = by_kernels(model, rows, count)[0][0]
    assert_agree(found, on_host(model, rows, count)[0][0], rows)
    assert (found[rows[:, 0] > -0.5, 2] >= 35).all()
    assert (found[rows[:, 1] < -1, 3] >= 66).all()
    # Only the second category has too many classes for the kernels' search.
    assert 0 < sum(left) <= (~(rows[:, 1] > -1)).sum() < (rows[:, 0] > -0.5).sum()


def contradicted_rows():
    """The first two cannot meet both contradictions. In the third, those give way."""
    rows = torch.tensor(whole_rows(8, 3))[:3]
    rows[:2, SIZE], rows[:, [STORE, TOWN]] = torch.nan, torch.nan
    return rows


@slow
@pytest.mark.parametrize("count", [0, 3], ids=["fill", "draw"])
def test_a_row_that_cannot_meet_the_rules_is_left_to_the_host_and_counted_once(count, left, monkeypatch):
    monkeypatch.setattr("vadfast.inference.card.ensemble._DRAWN_CELLS", 1)  # the draws take two waits
    model, rows = ruled_model(CONTRADICTIONS), contradicted_rows()
    found, unmet = by_kernels(model, rows, count)
    wanted, chunk = on_host(model, rows, count)
    assert are_close(found, wanted).all()
    assert set(left) == {2}
    assert unmet.tolist() == chunk.unmet.sum(1).tolist()
    assert unmet.sum() >= 2


@slow
@pytest.mark.parametrize("count", [0, 1], ids=["fill", "draw"])
def test_under_rules_a_row_depends_on_no_other(count):
    model, rows = ruled_model(RULES), some_rows(32, 3)
    with without_races(True):  # the usual interpreter's products round by the row's place
        found, _ = by_kernels(model, rows, count)
        for row in range(0, len(rows), 8):
            alone, _ = by_kernels(model, rows[row : row + 1], count, first_row=FIRST_ROW + row)
            assert_same(alone[:, 0], found[:, row])


@needs_a_gpu
@pytest.mark.parametrize("count", [0, 2], ids=["fill", "draw"])
def test_a_full_card_keeps_the_rules_and_repeats(count):
    """Among so many rows, rounding tips a few choices."""
    model, rows = replace(busy_model(), found=RULES), some_rows(200_000, 0)
    found, _ = by_kernels(model, rows, count)
    assert are_close(found, on_host(model, rows, count)[0])[:, rows.isnan()].double().mean() > 0.98
    assert_same(by_kernels(model, rows, count)[0], found)


@simulated
@pytest.mark.parametrize("route", ["bank", *ROUTES])
def test_on_the_simulated_card_rules_stay_within_50_launches_and_one_wait(route):
    from tests.stand_in_gpu import counting, stand_in_gpu

    model, rows = replace(model_for(route), found=RULES), some_rows(32, 0)
    with stand_in_gpu() as gpu:
        imputer = TorchImputer(moved(model, TritonOps(), gpu), Structure(Rules(model.schema)))
        rows, broken = rows.to(gpu), np.zeros((2, len(RULES)), int)
        for _ in range(2):  # the first call makes the model's tables
            with counting() as fill:
                assert imputer.is_whole
                imputer.complete_means(rows, np.ones(rows.shape[1], bool), broken)
            with counting() as draw:
                list(imputer.complete_draws(rows, Draws(range(3), 0, 0), broken))
    assert len(fill.launches) <= 50, fill.launches
    for counts in (fill, draw):
        assert len(counts.waits) == 1, counts.waits
        assert set(counts.launches) >= set(RULE_KERNELS)


@simulated
def test_a_model_on_the_simulated_card_warns_of_broken_rules_as_on_the_host():
    from tests.stand_in_gpu import stand_in_gpu

    def warned(ensemble):
        model = vadfast.Model(ensemble)
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.impute(rows)
            model.draw(rows, n=2)
        return [str(each.message) for each in caught]

    ensemble, rows = ruled_model(CONTRADICTIONS), contradicted_rows().numpy()
    wanted = warned(ensemble)
    assert sum("no fills were found" in each for each in wanted) == 2
    with stand_in_gpu() as gpu:
        assert warned(moved(ensemble, TritonOps(), gpu)) == wanted
