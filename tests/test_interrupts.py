"""Long work is cut into bounded calls, and an interrupt during any of them ends the whole job."""

import _thread
import copy
import signal
import threading

import pytest
import torch
from numpy.testing import assert_equal

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast.engine import imputer
from vadfast.kernels import interrupts
from vadfast.kernels.interrupts import Stopped, stop_if_asked, stopped_by
from vadfast.kernels.native import builds
from vadfast.kernels.thread_count import limit_native_threads
from vadfast.kernels.threads import in_parallel, serial_torch

TABLE = hide(correlated(rows=600, noise=0.02))
TILE_OPS = {"train_step", "infer_steps", "weigh_samples", "bank_attention"}
METHODS = {
    "impute": lambda model: model.impute(TABLE),
    "draw": lambda model: model.draw(TABLE, n=2),
    "infer": lambda model: vars(model.infer(TABLE)),
    "log_likelihood": lambda model: model.log_likelihood(TABLE),
}


@pytest.fixture(autouse=True)
def _four_threads_and_none_left_behind():
    usual, before = torch.get_num_threads(), set(threading.enumerate())
    torch.set_num_threads(4)
    with serial_torch():  # OpenMP's idle threads would spin
        yield
    torch.set_num_threads(usual)
    assert set(threading.enumerate()) <= before


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell's background job starts with the signal ignored."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def fit():
    return vadfast.fit(TABLE, **TINY, batch_size=96)  # whose last batch is too short for several threads


def before_each_call(monkeypatch, action, ops=TILE_OPS):
    for op in ops:

        def watched(op=op, kernel=getattr(builds.module, op), **arguments):  # noqa: B008
            action(op, arguments)
            kernel(**arguments)

        monkeypatch.setattr(builds.module, op, watched)


def until_stopped():
    """Stands for a long job's kernel calls."""
    for _ in range(60_000):
        stop_if_asked()
        threading.Event().wait(0.001)
    pytest.fail("a worker was never stopped")


def test_work_is_cut_as_far_as_one_tile_and_no_bit_changes(monkeypatch, tmp_path):
    def everything():
        model = fit()
        model.save(tmp_path / "model")
        answers = [method(model) for method in METHODS.values()]
        return (tmp_path / "model").read_bytes(), model.history, vars(model.posteriors), answers

    def measure(op, call):
        rows = len(call["queries" if op == "bank_attention" else "rows"])
        size = rows / call["threads"] * (len(call["schedule"]) if "schedule" in call else 1)
        largest[op] = max(largest.get(op, 0), size)

    largest = {}
    before_each_call(monkeypatch, measure)
    whole = everything()
    assert all(largest[op] > 128 for op in TILE_OPS)
    largest.clear()
    monkeypatch.setattr(interrupts, "WORK_PER_CALL", 1)
    assert_equal(everything(), whole)
    assert all(largest[op] <= 128 for op in TILE_OPS)


def test_torch_takes_a_large_layer_in_pieces_forward_and_back(monkeypatch):
    decoder = vadfast.fit(TABLE, **TINY | {"hidden": (64, 64)})._ensemble.members[0].decoder
    z = torch.randn(2000, decoder.latent_dim, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def both_ways():
        mean = decoder(z).mean
        return mean, torch.autograd.grad(mean.square().sum(), z)

    whole = both_ways()
    monkeypatch.setattr(interrupts, "WORK_PER_CALL", 1)
    torch.testing.assert_close(both_ways(), whole)
    loss, stop = decoder(z).mean.sum(), threading.Event()
    stop.set()
    with stopped_by(stop), pytest.raises(Stopped):
        loss.backward()


def test_a_call_does_not_grow_with_the_table():
    sizes = [{part.stop - part.start for part in interrupts.pieces(rows, 1e5, 32)} for rows in (10**6, 10**8)]
    assert sizes[0] == sizes[1]
    assert 0.9 * interrupts.WORK_PER_CALL < sizes[0].pop() * 1e5 <= interrupts.WORK_PER_CALL


@pytest.mark.parametrize("name", ["infer", "log_likelihood"])
def test_an_interrupted_method_makes_no_more_calls_and_leaves_the_model_usable(name, monkeypatch):
    model, calls, counting = fit(), [], threading.Lock()
    expected = METHODS[name](copy.deepcopy(model))

    def interrupt_the_second(op, arguments):
        with counting:
            calls.append(threading.get_ident())
            place = len(calls)
        if place == 2:
            _thread.interrupt_main()
        if place >= 2 and threading.current_thread() is not threading.main_thread():
            with pytest.raises(Stopped):
                until_stopped()

    monkeypatch.setattr(interrupts, "WORK_PER_CALL", 1e4)
    before_each_call(monkeypatch, interrupt_the_second, {*TILE_OPS, "condition"})
    with pytest.raises(KeyboardInterrupt):
        METHODS[name](model)
    assert 1 <= len(calls[1:]) == len(set(calls[1:]))  # no thread began another call
    monkeypatch.undo()
    assert_equal(METHODS[name](model), expected)


@pytest.mark.parametrize("name", ["impute", "draw"])
def test_the_engine_is_interrupted_between_tiles_and_stays_usable(name, monkeypatch):
    model, checks = fit(), []
    expected = METHODS[name](model)

    def interrupt():
        checks.append(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(imputer, "WORK_PER_CALL", 1)
    monkeypatch.setattr(imputer, "stop_if_asked", interrupt)
    with limit_native_threads(1), pytest.raises(KeyboardInterrupt):
        METHODS[name](model)
    assert checks == [1]
    monkeypatch.undo()
    assert_equal(METHODS[name](model), expected)


def test_ctrl_c_ends_a_fit_whose_workers_are_in_kernels(monkeypatch):
    once, after = threading.Lock(), []

    def hold_the_workers(op, arguments):
        if op == "bank_attention" and threading.current_thread() is not threading.main_thread():
            after.append(threading.get_ident())
            if once.acquire(blocking=False):
                _thread.interrupt_main()
            with pytest.raises(Stopped):
                until_stopped()

    before_each_call(monkeypatch, hold_the_workers)
    with pytest.raises(KeyboardInterrupt):
        fit()
    assert 1 <= len(after) == len(set(after))  # each finished the call that it was in, and began no other


@pytest.mark.parametrize("nested", [False, True])
def test_a_failure_stops_the_other_workers_and_is_what_the_caller_sees(nested):
    together, stopped = threading.Barrier(3 if nested else 2, timeout=60), []

    def wait(item):
        together.wait()
        with pytest.raises(Stopped) as caught:
            until_stopped()
        stopped.append(item)
        raise caught.value

    def work(item):
        if item == "waits":
            return in_parallel(wait, range(2)) if nested else wait(0)
        together.wait()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        in_parallel(work, ["waits", "fails"])
    assert len(stopped) == together.parties - 1
