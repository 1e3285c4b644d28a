"""The training loop (the paper's Algorithm 2), for both presets and all members in step."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from ..kernels.backends import select_steps
from ..kernels.ops import Ops
from ..kernels.philox import Stream, derive_key
from ..kernels.steps import DecoderAdam, Problem, Steps
from ..kernels.threads import limit_native_threads, native_threads
from .held_out import HeldOut
from .means import cell_moments
from .member import settle
from .randomness import generator
from .schedule import Schedule
from .settings import Settings
from .start import Start

# Multiply-adds of the forward pass in one kernel call: some 50 ms, so progress and Ctrl-C stay prompt.
_WORK_PER_CALL = 2e9
_CHECK_SAMPLES = 16
_MOST_SAMPLES = 24

Progress = Callable[[float], None]  # takes the share of the work that is done


class Learner:
    """One member in training."""

    def __init__(self, index: int, start: Start, x: Tensor, settings: Settings, ops: Ops) -> None:
        stream = Stream(derive_key(settings.seed, "training", index))
        self.problem = Problem(start.decoder, x, start.latents, settings.samples, stream)
        self.row_weights = start.row_weights
        self.steps = select_steps(ops, start.decoder)
        self.losses: list[float] = []
        self.first_loss = math.nan  # of the first batch, before any update
        self.rows_done = 0
        self._settings = settings
        self._order = generator(settings.seed, "order", index)
        self._optimizer = DecoderAdam(start.decoder.weights, settings.learning_rate)
        self._optimizer.rule = replace(self._optimizer.rule, betas=(0.9, 0.99))

    def run_epoch(self, factors: Tensor, tick: Callable[[], None]) -> None:
        problem, size = self.problem, self._settings.batch_size
        order = torch.from_numpy(self._order.permutation(len(problem.x))).to(problem.x.device)
        work = size * problem.samples * (len(problem.decoder.weights) + 1000)
        batches = max(1, int(_WORK_PER_CALL / work))
        rule, bounds = self._settings.latent_rule(), []
        for rows, part in zip(order.split(batches * size), factors.split(batches), strict=True):
            bounds.append(
                self.steps.train_step(problem, rows, size, part, rule, self._optimizer, self.row_weights)[0]
            )
            self.rows_done += len(rows)
            tick()
        losses = -torch.cat(bounds).cpu().numpy()  # NumPy, since torch's threads would spin beside ours
        if not self.losses:
            self.first_loss = float(losses[:size].mean(dtype=float))
        self.losses.append(float(losses.mean(dtype=float)) if abs(losses).max() < math.inf else math.nan)
        if math.isnan(self.losses[-1]):
            raise _diverged(self._settings, f"the loss is not finite in epoch {len(self.losses)}")

    def check_result(self) -> None:
        problem = self.problem
        if not (problem.decoder.weights.isfinite().all() and problem.latents.table[:, 0].sum().isfinite()):
            raise _diverged(self._settings, "the weights are not finite")
        # The last epoch's loss does not show what its own last steps did.
        rows = torch.arange(0, len(problem.x), max(1, len(problem.x) // 256), device=problem.x.device)
        mean, _ = problem.decoder(problem.latents.mean[rows])
        reach = problem.x[rows].nan_to_num(0, 0, 0).abs().max() + 1
        allowed = self.first_loss + 10 * (abs(self.first_loss) + problem.decoder.columns)
        if not self.losses[-1] <= allowed:
            raise _diverged(
                self._settings, f"the loss rose from {self.first_loss:.3g} to {self.losses[-1]:.3g}"
            )
        if not mean.abs().median() < 1000 * reach:
            raise _diverged(self._settings, "the decoder's values are far outside the data")

    def predict(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The cells' means and stds, each [rows, columns], under the rows' training posteriors."""
        problem = replace(self.problem, samples=_CHECK_SAMPLES)
        weighed = self.steps.weigh_samples(problem, rows, cells=True) if self._settings.prior else None
        return cell_moments(problem, rows, weighed)


@dataclass(frozen=True)
class Record:
    """What a run saw."""

    loss: list[float]  # of each epoch, averaged over the members
    check_epochs: list[int]
    check_losses: list[float]  # on the held-out cells
    prediction: tuple[Tensor, Tensor]  # the held-out rows' means and stds, from before their cells went back


def train(learners: list[Learner], held_out: HeldOut, settings: Settings, progress: Progress) -> Record:
    """The first learner is the one that goes without the held-out cells."""
    pilot = learners[0]
    rows, decoder = len(pilot.problem.x), pilot.problem.decoder
    epochs = settings.epochs or settings.most_epochs(rows, len(decoder.weights) + 1)
    schedule = Schedule(epochs, math.ceil(rows / settings.batch_size), fixed=settings.epochs is not None)

    def show() -> None:
        progress(sum(learner.rows_done for learner in learners) / (len(learners) * rows * schedule.epochs))

    done, checks = 0, {}
    while done < schedule.epochs:
        pause = schedule.next_pause(done)
        _run_together(learners, schedule, range(done, pause), show)
        done = pause
        if schedule.checks(done):
            # The paper stops on its own objective; the default stops before it overfits.
            if settings.prior and held_out.count:
                checks[done] = held_out.log_loss(*pilot.predict(held_out.rows), decoder.limits)
                schedule.report(done, checks[done], noise=0.03 + 1.5 / math.sqrt(held_out.count))
            else:
                schedule.report(done, pilot.losses[-1], noise=math.inf)
            # With few samples the bound favours diagonal posteriors, which weakens the correlations that the
            # model learns. So the budget that an early fall saves goes on more samples.
            if settings.importance_samples is None:
                for learner in learners:
                    samples = min(int(settings.samples * schedule.thrift), _MOST_SAMPLES)
                    learner.problem = replace(learner.problem, samples=samples)
    for learner in learners:
        learner.check_result()
    prediction = pilot.predict(held_out.rows)
    # Only the posteriors get the cells back. A decoder that met them late would explain them as noise.
    held_out.give_back()
    if held_out.count:
        settle(
            pilot.steps,
            replace(pilot.problem, samples=settings.samples),
            settings,
            held_out.rows[held_out.cells.any(1)],
        )
    loss = [fmean(each) for each in zip(*(learner.losses for learner in learners), strict=True)]
    return Record(loss, list(checks), list(checks.values()), prediction)


class _Stopped(Exception):
    pass


def _run_together(
    learners: list[Learner], schedule: Schedule, epochs: range, show: Callable[[], None]
) -> None:
    """On the tile kernels, members run side by side, which needs fewer barriers than sharing each batch."""
    threads, stop, showing = native_threads(), threading.Event(), threading.Lock()
    workers = 1 if type(learners[0].steps) is Steps else math.gcd(len(learners), threads)

    def tick() -> None:
        if stop.is_set():
            raise _Stopped
        with showing:
            show()

    def run(learner: Learner) -> None:
        with limit_native_threads(threads // workers):
            for epoch in epochs:
                learner.run_epoch(schedule.factors(epoch), tick)

    if workers == 1:
        for learner in learners:
            run(learner)
        return
    with ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(run, learners))
        finally:
            stop.set()


def _diverged(settings: Settings, sign: str) -> ValueError:
    cure = f"Lower learning_rate (now {settings.learning_rate:g}) or latent_learning_rate"
    cure += f" (now {settings.latent_learning_rate:g})" + ", or pass scale='column'" * (
        settings.scale != "column"
    )
    return ValueError(f"training diverged: {sign}. {cure}")
