"""Fills and draws on the card's kernels, against torch. With no GPU, they run in Triton's interpreter."""

import contextlib
import os
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_stages import DRAW_KERNELS, FILL_KERNELS
from tests.conftest import GPU, device_for
from tests.inference.card_models import (
    PLAIN,
    ROUTES,
    SHAPES,
    WEEK,
    amortised,
    busy_model,
    moved,
    whole_rows,
    with_unusual_rows,
    without_the_latent_model,
)
from tests.tables import hide
from vadfast.data.transfers import read_later
from vadfast.inference.ensemble import Ensemble
from vadfast.kernels.backends import select
from vadfast.lookups.lookup import Lookups
from vadfast.model.bank import no_hashes

TritonOps = pytest.importorskip("vadfast.kernels.triton.ops").TritonOps
strict_interpreter = pytest.importorskip("tests.kernels.triton.strict_interpreter").strict_interpreter
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")  # of NaN in gaps
needs_a_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
simulated = pytest.mark.skipif(GPU, reason="the stand-in is not used")
SWEEP = os.environ.get("VADFAST_SWEEP") == "1"
slow = pytest.mark.skipif(not (GPU or SWEEP), reason="set VADFAST_SWEEP=1")
ROWS = 36  # two tiles
TOLERANCE = 1e-3  # as in the self-checks; the columns' stds are from 1 to 9
JOBS = {"fill": Ensemble.fill, "draw": lambda model, rows: list(model.draws(rows, range(3), 0, 0))}


@pytest.fixture
def without_races():
    """In a sweep with no GPU, the interpreter rounds as tensor cores do, and fails on a race."""
    with strict_interpreter() if SWEEP and not GPU else contextlib.nullcontext():
        yield


def model_for(route):
    if route == "bank":
        return busy_model()
    return with_unusual_rows(amortised(busy_model(), ROUTES[route]), rows_with_gaps(100))


def rows_with_gaps(count):
    """The first is empty, the second is whole, and the third is unfamiliar."""
    rows = torch.tensor(hide(whole_rows(count, 5), 0.3))
    rows[0], rows[1] = torch.nan, torch.tensor(whole_rows(1, 5))
    rows[2, PLAIN], rows[2, WEEK] = 50, torch.nan
    return rows


def far_out(rows):
    """With about a quarter of the numbers beyond the training range, from just beyond it to far beyond."""
    (low, high), random = busy_model().regressions.ends, torch.Generator().manual_seed(0)
    chance, size = torch.rand(2, *rows.shape, generator=random, dtype=torch.float64)
    excess = (high - low) * 10 ** (3 * size - 2)
    outside = torch.where(chance < 0.1, low - excess, high + excess).round()
    return outside.where((chance < 0.25) & outside.isfinite() & ~rows.isnan(), rows)


def on_card(model):
    device = device_for("triton")
    return moved(model, select("triton", device) if GPU else TritonOps(), device)


def by_kernels(model, rows, hashes=None, card=None):
    """The filled rows, and those that the kernels left to torch."""
    card, left = card or on_card(model), [rows[:0]]

    def in_torch(values, hashes):
        left.append(values.cpu())
        return model._fill(values.cpu(), hashes if hashes is None else hashes.cpu()).to(values.device)

    filled = card.card_stages.fill(
        rows.to(card.device), hashes if hashes is None else hashes.to(card.device), in_torch
    )
    return filled.cpu(), torch.cat(left)


def are_close(found, wanted):
    return torch.isclose(found, wanted, TOLERANCE, TOLERANCE, equal_nan=True)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def assert_agree(found, wanted, rows):
    """Rounding tips a choice, such as a step or a leaf, in about one row of 300. So one row may differ."""
    assert (~are_close(found, wanted)).any(1).sum() <= 1
    assert torch.equal(found.isnan(), wanted.isnan())
    assert_same(found[~rows.isnan()], rows[~rows.isnan()])


def check_draws(model, rows, hashes, draws):
    """Returns the rows that the kernels left to torch."""
    card, given, left = on_card(model), (draws, (7, 8), 1000), [rows[:0]]

    def in_torch(values, hashes, *others):
        left.append(values.cpu())
        results = model._draws(values.cpu(), hashes.cpu(), *others)
        return ((draw, each.to(card.device)) for draw, each in results)

    found = dict(card.card_stages.draws(rows.to(card.device), hashes.to(card.device), *given, in_torch))
    assert list(found) == list(draws)
    for draw, wanted in model._draws(rows, hashes, *given):
        assert_agree(found[draw].cpu(), wanted, rows)
        is_left = (rows.nan_to_num()[:, None] == torch.cat(left).nan_to_num()).all(2).any(1)
        assert are_close(found[draw].cpu(), wanted)[is_left].all()
    return torch.cat(left)


@pytest.mark.usefixtures("without_races")
@pytest.mark.parametrize(
    ("route", "count"), [("bank", 32), ("one member", ROWS), pytest.param("two with banks", 32, marks=slow)]
)
def test_each_route_fills_as_torch_does(route, count, monkeypatch):
    monkeypatch.setattr("vadfast.kernels.triton.laplace.JACOBIAN_CELLS", 1)  # one program takes all rows
    model, rows = model_for(route), rows_with_gaps(count)
    hashes = model.members[0].bank.hashes[:count]  # each closes an entry
    if route != "bank":  # without the group-bys, a key stays a gap
        model, rows = replace(model, lookups=Lookups()), rows.T.contiguous().T
    filled, left = by_kernels(model, rows, hashes)
    assert_agree(filled, wanted := model._fill(rows, hashes), rows)
    assert not len(left)
    assert are_close(filled[2], wanted[2]).all()


@pytest.mark.usefixtures("without_races")
def test_the_kernels_draw_as_torch_does():
    model, rows = busy_model(), rows_with_gaps(32)
    assert not len(check_draws(model, rows, model.members[0].bank.hashes[:32], range(3, 5)))


@pytest.mark.usefixtures("without_races")
@pytest.mark.parametrize("has_latent_model", [False, pytest.param(True, marks=slow)])
def test_rows_beyond_the_training_range_fall_back_as_in_torch(has_latent_model, monkeypatch):
    monkeypatch.setattr("vadfast.inference.card.ensemble.usual_slots", lambda rows: 2)  # it must start again
    model, rows = busy_model(), far_out(rows_with_gaps(64 if has_latent_model else 20))
    if not has_latent_model:
        blocks = without_the_latent_model(*model.regressions.blocks)
        model = replace(model, regressions=replace(model.regressions, blocks=blocks))
    filled, left = by_kernels(model, rows)
    assert_agree(filled, wanted := model._fill(rows, None), rows)
    assert not len(left)
    assert not len(check_draws(model, rows, no_hashes(rows), range(1)))
    first_guesses = model._means(model.lookups.fill(rows), no_hashes(rows))
    assert (~are_close(first_guesses, wanted)).any(1).double().mean() > 0.25


@slow
@pytest.mark.filterwarnings("ignore:X has no observed cell")
@pytest.mark.parametrize("shape", SHAPES)
def test_a_model_of_another_shape_fills_and_draws_as_torch_does(shape):
    model, rows = SHAPES[shape]()
    model = replace(model, members=[replace(each, bank=each.bank.take(slice(50))) for each in model.members])
    model = replace(model, amortised=model.amortised and replace(model.amortised, members=model.members))
    filled, left = by_kernels(model, rows)
    assert_agree(filled, model._fill(rows, None), rows)
    assert_same(left, rows[1:2] if shape == "wide" else rows[:0])
    assert not len(check_draws(model, rows, no_hashes(rows), range(1)))
    assert by_kernels(model, rows[:0])[0].shape == rows[:0].shape


def test_a_row_that_diverges_raises_as_in_torch():
    model, rows = replace(busy_model(), lookups=Lookups()), rows_with_gaps(3)[:1]
    (block,) = model.regressions.blocks
    networks = replace(block.networks, weights=torch.full_like(block.networks.weights, torch.nan))
    model = replace(model, regressions=replace(model.regressions, blocks=[replace(block, networks=networks)]))
    with pytest.raises(ValueError, match="inference diverged"):
        by_kernels(model, rows)


@pytest.mark.parametrize("change", [{"noise": "fixed"}, {"hidden": (2048,)}, {"latent_dim": 65}], ids=str)
def test_a_decoder_that_the_kernels_do_not_cover_goes_through_torch(change):
    card = on_card(busy_model())
    members = [replace(each, decoder=replace(each.decoder, **change)) for each in card.members]
    assert card.with_members(members).card_stages is None


@needs_a_gpu
@pytest.mark.parametrize("route", ["bank", *ROUTES])
def test_a_full_card_agrees_with_torch_and_a_row_depends_on_no_other(route):
    """Among so many rows, rounding tips a few choices, such as a step, a leaf or a class."""
    model, rows = model_for(route), rows_with_gaps(200_000)
    card = on_card(model)
    filled, left = by_kernels(model, rows, card=card)
    assert not len(left)
    assert are_close(filled, model._fill(rows, None))[rows.isnan()].double().mean() > 0.99
    filled = card.fill(rows := rows.to(card.device))
    assert_same(card.fill(rows), filled)
    assert_same(card.fill(rows.flip(0)).flip(0), filled)
    assert_same(torch.cat([card.fill(row[None]) for row in rows[:40]]), filled[:40])


@needs_a_gpu
def test_a_full_card_draws_as_in_torch_and_a_draw_depends_on_no_other():
    """A choice that rounding tips changes the rest of its row."""
    model, rows = busy_model(), rows_with_gaps(100_000)
    card, there = on_card(model), rows.to(device_for("triton"))

    def drawn(model, rows, draws, first_row=0):
        return torch.stack([each for _, each in model.draws(rows, draws, 7, first_row)])

    found = drawn(card, there, range(3))
    assert are_close(found.cpu(), drawn(model, rows, range(3)))[:, rows.isnan()].double().mean() > 0.98
    assert_same(drawn(card, there, range(3)), found)
    assert_same(drawn(card, there[1000:1300], range(1, 2), 1000), found[1:2, 1000:1300])


@needs_a_gpu
@pytest.mark.parametrize("job", JOBS)
def test_a_real_card_is_waited_for_once(job):
    card = on_card(model_for("two with banks"))
    rows = rows_with_gaps(500).to(card.device)
    JOBS[job](card, rows)
    with contextlib.ExitStack() as stack:
        warned = stack.enter_context(pytest.warns(UserWarning, match="called a synchronizing"))
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("warn")
        JOBS[job](card, rows)
    assert sum("called a synchronizing" in str(each.message) for each in warned) == 1


def counted(job, model):
    from tests.stand_in_gpu import counting, stand_in_gpu

    with stand_in_gpu() as gpu:
        card, rows = moved(model, TritonOps(), gpu), rows_with_gaps(ROWS).to(gpu)
        for _ in range(2):  # the first call makes the model's tables
            with counting() as counts:
                JOBS[job](card, rows)
    return counts


@simulated
@pytest.mark.parametrize("route", ["bank", *ROUTES])
def test_a_chunk_on_the_simulated_card_takes_at_most_50_launches_and_one_wait(route):
    counts = counted("fill", model_for(route))
    assert len(counts.launches) <= 50, counts.launches
    assert len(counts.waits) == 1, counts.waits
    assert set(counts.launches) >= set(FILL_KERNELS)


@simulated
@pytest.mark.parametrize("job", JOBS)
def test_a_wide_decoder_takes_no_more_launches_or_waits(job):
    narrow = model_for("two with banks" if job == "fill" else "bank")
    members = [replace(each, decoder=_widened(each.decoder)) for each in narrow.members]
    wide = replace(
        narrow, members=members, amortised=narrow.amortised and replace(narrow.amortised, members=members)
    )
    counts, usual = counted(job, wide), counted(job, narrow)
    assert (len(counts.launches), len(counts.waits)) == (len(usual.launches), 1)
    assert "find_wide_modes" in counts.launches


def _widened(decoder):
    wide = replace(decoder, hidden=(144,) * 3)
    return replace(wide, weights=torch.zeros(wide.size()))


@simulated
def test_draws_on_the_simulated_card_wait_once():
    counts = counted("draw", busy_model())
    assert len(counts.waits) == 1, counts.waits
    assert set(counts.launches) >= set(DRAW_KERNELS)


@simulated
@pytest.mark.parametrize(
    ("job", "launches", "waits"),
    [
        (lambda x: x[1:].new_empty(3).view(3, 1), 0, 0),
        (lambda x: (x + 1).sum(), 2, 0),
        (lambda x: bool(x.any()), 1, 1),
        (lambda x: x.nonzero(), 0, 1),
        (lambda x: x[x > 0], 1, 1),
        (lambda x: x.tolist(), 0, 1),
        (lambda x: x.cpu(), 1, 1),
        (lambda x: x.new_tensor([1.0]), 0, 1),
        (lambda x: torch.as_tensor([1.0], device=x.device), 1, 1),
        (lambda x: torch.as_tensor(x, device=x.device), 0, 0),
        (lambda x: x[0].cpu(), 1, 1),
        (lambda x: read_later(x[0])(), 1, 1),
        (lambda x: [read := read_later(x[0]), x.tolist(), read()], 1, 1),
    ],
)
def test_what_the_simulated_card_counts(job, launches, waits):
    from tests.stand_in_gpu import counting, stand_in_gpu

    with stand_in_gpu() as gpu:
        x = torch.ones(3, device=gpu)
        with counting() as counts:
            job(x)
    assert (len(counts.launches), len(counts.waits)) == (launches, waits)
