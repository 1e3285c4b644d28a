"""The training loop (the paper's Algorithm 2), for both presets and all members in step."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..kernels.backends import select_steps
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.steps import DecoderAdam, Problem, Steps
from ..kernels.threads import limit_native_threads, native_threads, serial_torch
from .cells import Prediction
from .chain_training import MetropolisSteps
from .encoder import EncoderSteps
from .held_out import HeldOut
from .means import predict_cells
from .member import settle
from .randomness import generator
from .row_order import epoch_order
from .schedule import Schedule
from .settings import Settings
from .start import MemberStart, Start

# Multiply-adds of the forward pass in one kernel call, so that progress and Ctrl-C stay prompt.
_WORK_PER_CALL = {"cpu": 2e9, "cuda": 1e12}
_CHECK_SAMPLES = 16
_LEAST_CELLS = 20  # held out, to stop by
_UNCHECKED_STEPS = 30  # a table too small for that stays near its linear start

Progress = Callable[[float], None]  # takes the share of the work that is done


class Learner:
    """One member in training."""

    def __init__(self, index: int, start: MemberStart, x: Tensor, settings: Settings, ops: Ops) -> None:
        stream = Stream(derive_key(settings.seed, "training", index))
        self.problem = Problem(start.decoder, x, start.latents, settings.samples, stream)
        self.row_weights, self.encoder = start.row_weights, start.encoder
        self.steps = _steps_for(start, settings, ops)
        self.losses: list[float] = []
        self.rows_done = 0
        self._first_loss: float | Tensor = math.nan  # of the first batch, before any update
        self._unread: list[float | Tensor] = []
        self._settings, self._rule = settings, settings.latent_rule()
        work = settings.batch_size * settings.samples * (len(start.decoder.weights) + 1000)
        self._batches_per_call = max(1, int(_WORK_PER_CALL[x.device.type] / work))
        self._order = generator(settings.seed, "order", index)
        self._optimizer = DecoderAdam(start.decoder.weights, settings.learning_rate)
        self._optimizer.rule = replace(self._optimizer.rule, betas=(0.9, 0.99))

    def run_epoch(self, factors: Tensor, tick: Callable[[], None]) -> None:
        """On a GPU this only queues work, and its loss waits for `read_losses`."""
        problem, size, rows = self.problem, self._settings.batch_size, len(self.problem.x)
        order = epoch_order(rows, size, self._order, problem.x.device)
        total: float | Tensor = 0.0
        for first in range(0, len(factors), self._batches_per_call):
            part = slice(first, first + self._batches_per_call)
            chosen = order[part.start * size : part.stop * size]
            bound, _ = self.steps.train_step(
                problem, chosen, size, factors[part], self._rule, self._optimizer, self.row_weights
            )
            if not self.rows_done:
                self._first_loss = -_sum(bound[:size]) / min(size, rows)
            total += _sum(bound)
            self.rows_done += len(chosen)
            tick()
        self._unread.append(-total / rows)
        if not problem.x.is_cuda:
            self.read_losses()

    def read_losses(self) -> None:
        for loss in self._unread:
            self.losses.append(float(loss))
            if not math.isfinite(self.losses[-1]):
                raise _diverged(self._settings, f"the loss is not finite in epoch {len(self.losses)}")
        self._unread.clear()

    def check_result(self) -> None:
        problem = self.problem
        if not (problem.decoder.weights.isfinite().all() and problem.latents.table[:, 0].sum().isfinite()):
            raise _diverged(self._settings, "the weights are not finite")
        # The last epoch's loss does not show what its own last steps did.
        rows = torch.arange(0, len(problem.x), max(1, len(problem.x) // 256), device=problem.x.device)
        mean = problem.decoder(problem.latents.mean[rows]).mean
        reach = problem.x[rows].nan_to_num(0, 0, 0).abs().max() + 1
        first = float(self._first_loss)
        if not self.losses[-1] <= first + 10 * (abs(first) + problem.x.shape[1]):
            raise _diverged(self._settings, f"the loss rose from {first:.3g} to {self.losses[-1]:.3g}")
        if mean.numel() and not mean.abs().median() < 1000 * reach:
            raise _diverged(self._settings, "the decoder's values are far outside the data")

    def predict(self, rows: Tensor) -> Prediction:
        """Under the rows' training posteriors."""
        problem = replace(self.problem, samples=_CHECK_SAMPLES)
        weighed = self.steps.weigh_samples(problem, rows, cells=True) if self._settings.prior else None
        return predict_cells(problem, rows, weighed)


def _steps_for(start: MemberStart, settings: Settings, ops: Ops) -> Steps:
    steps = select_steps(ops, start.decoder)
    if start.encoder is not None:
        return EncoderSteps(steps, start.encoder)
    if settings.inference == "metropolis":
        return MetropolisSteps(steps, settings)
    return steps


@dataclass(frozen=True)
class Run:
    """A finished run."""

    settings: Settings  # with every choice made
    learners: list[Learner]
    checks: dict[int, float]  # the held-out cells' loss, by epochs done
    prediction: Prediction  # of the held-out rows

    @property
    def loss(self) -> list[float]:
        return [fmean(each) for each in zip(*(learner.losses for learner in self.learners), strict=True)]


def train(start: Start, x: Tensor, held_out: HeldOut, ops: Ops, progress: Progress) -> Run:
    """The first member, the pilot, goes without the held-out cells.

    If those stop gaining within the budget, training begins again, for as many epochs as did them good.
    """
    settings, rows, checks = start.settings, len(x), {}
    batches = math.ceil(rows / settings.batch_size)

    def begin(settings: Settings) -> list[Learner]:
        states = enumerate(start.members(settings.member_count))
        return [Learner(i, state, x if i else held_out.x, settings, ops) for i, state in states]

    learners = begin(settings)
    budget = settings.epochs or settings.most_epochs(rows, len(learners[0].problem.decoder.weights) + 1)
    schedule = Schedule(budget, batches, fixed=settings.epochs is not None)
    if settings.prior and settings.epochs is None:
        done = _search(learners, schedule, held_out, progress) if held_out.count >= _LEAST_CELLS else 0
        checks = schedule.scores
        if done < budget:
            epochs = schedule.best_length() if done else math.ceil(_UNCHECKED_STEPS / batches)
            settings = settings.for_shorter_run(spare=(budget - done) / epochs)
            learners = begin(settings)
            _run_together(learners, Schedule(epochs, batches, fixed=True), range(epochs), progress)
    else:
        _run_to_plateau(learners, schedule, progress)

    for learner in learners:
        learner.check_result()
    prediction = learners[0].predict(held_out.rows)
    return Run(replace(settings, members=len(learners)), learners, checks, prediction)


def give_back(run: Run, held_out: HeldOut) -> None:
    """Show the pilot's posteriors their held-out cells. Its bank must be drawn before this.

    A row that is surprised by a cell can climb to where the decoder's noise is vast, and an entry from there
    would attract every row that the others explain poorly.
    """
    held_out.give_back()
    if held_out.count:
        pilot = run.learners[0]
        problem = replace(pilot.problem, samples=min(run.settings.samples, 2))
        settle(pilot.steps, problem, run.settings, held_out.rows[held_out.cells.any(1)])


def _search(learners: list[Learner], schedule: Schedule, held_out: HeldOut, progress: Progress) -> int:
    """Train until the budget is spent or the held-out cells stop gaining. Returns the epochs done."""
    pilot = learners[0]
    for done in _checkpoints(learners, schedule, progress):
        schedule.scores[done] = held_out.log_loss(pilot.predict(held_out.rows), pilot.problem.decoder)
        if schedule.stalled(noise=0.03 + 1.5 / math.sqrt(held_out.count)):
            pilot.check_result()
            return done
    return schedule.epochs


def _run_to_plateau(learners: list[Learner], schedule: Schedule, progress: Progress) -> None:
    """The paper stops on its own objective. A fixed schedule has no checks, and runs to its end."""
    for done in _checkpoints(learners, schedule, progress):
        schedule.scores[done] = learners[0].losses[-1]
        if schedule.stalled(noise=math.inf):
            schedule.fall_from(done)


def _checkpoints(learners: list[Learner], schedule: Schedule, progress: Progress) -> Iterator[int]:
    """Runs the schedule, and yields the epochs done at each check."""
    done = 0
    while done < schedule.epochs:
        epochs = range(done, schedule.next_pause(done))
        _run_together(learners, schedule, epochs, progress)
        done = epochs.stop
        if schedule.checks(done):
            yield done


class _Stopped(Exception):
    pass


def _run_together(learners: list[Learner], schedule: Schedule, epochs: range, progress: Progress) -> None:
    """On the CPU's tile kernels, members run side by side, which needs fewer barriers."""
    threads, stop, showing = native_threads(), threading.Event(), threading.Lock()
    workers = math.gcd(len(learners), threads) if learners[0].steps.side_by_side else 1

    def tick() -> None:
        if stop.is_set():
            raise _Stopped
        with showing:
            progress(fmean(each.rows_done / len(each.problem.x) for each in learners) / schedule.epochs)

    def run(learner: Learner) -> None:
        with limit_native_threads(threads // workers), serial_torch(workers > 1):
            for epoch in epochs:
                learner.run_epoch(schedule.factors(epoch), tick)
        learner.read_losses()

    if workers == 1:
        for learner in learners:
            run(learner)
        return
    with ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(run, learners))
        finally:
            stop.set()


def _sum(bound: Tensor) -> float | Tensor:
    """On the CPU by NumPy, since torch's threads would go on spinning beside ours."""
    if bound.is_cuda:
        return bound.sum(dtype=torch.float64)
    with np.errstate(invalid="ignore"):
        return float(bound.numpy().sum(dtype=float))


def _diverged(settings: Settings, sign: str) -> ValueError:
    cure = f"Lower learning_rate (now {settings.learning_rate:g}) or latent_learning_rate"
    cure += f" (now {settings.latent_learning_rate:g})" + ", or pass scale='column'" * (
        settings.scale != "column"
    )
    return ValueError(f"training diverged: {sign}. {cure}")
