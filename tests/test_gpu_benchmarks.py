"""The GPU benchmarks' own logic, as far as a CPU can show it."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import targets
from benchmarks.peers import eager
from benchmarks.performance import timing
from benchmarks.performance.speed import Run, epoch_seconds


def test_the_compiled_update_changes_only_the_inputs_that_have_a_fixed_address(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    torch.manual_seed(0)
    x, rows, moves = torch.randn(5, 3), torch.tensor([3, 1]), torch.randn(3, 2, 2)
    plain, compiled = (eager.Trainer(x, 2, 4, 2, each) for each in (False, True))
    state = plain.table[rows]
    compiled.update(compiled.table, compiled.steps, rows, state, *moves, 0.5)
    assert torch.equal(state, plain.table[rows])
    plain.update(plain.table, plain.steps, rows, state, *moves, 0.5)
    assert torch.equal(compiled.table, plain.table)


@pytest.fixture
def run(monkeypatch):
    """Its clock gains a second at each reading."""
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    return Run("cpu", rounds=3, epochs=2, batch_size=25, rows=100)


def test_a_steps_time_is_its_share_of_each_round(run):
    step, rate, *_ = targets.kernels(run)
    assert step.values.tolist() == [250_000] * 3
    assert rate.values == pytest.approx(100 / 1e6)


def test_every_epoch_of_a_fit_but_the_first_is_timed(run):
    assert epoch_seconds(run, run.table(targets.SHAPE), targets.SHAPE).tolist() == [1, 1]
