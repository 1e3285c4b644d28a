"""The training loop (the paper's Algorithm 2), for both presets and all members in step."""

import math
import threading
from dataclasses import asdict, dataclass, replace
from statistics import fmean

from torch import Tensor

from ..kernels.decoder import Decoded
from ..kernels.gpu.batches import gpu_batch_size
from ..kernels.gpu.streams import on_own_streams
from ..kernels.ops import Ops
from ..kernels.thread_count import native_threads
from ..kernels.threads import in_parallel
from ..model.decoders import take_leads
from ..model.settings import Settings
from ..progress import Progress
from .checkpoint import Checkpoint, State
from .initialisation.initial_model import Initialiser
from .schedule import Schedule
from .trainer import Trainer

_LEAST_CELLS = 20  # held out, to stop by
_UNCHECKED_STEPS = 30  # a table too small for that stays near its linear start


@dataclass(frozen=True)
class Run:
    """A finished run."""

    settings: Settings  # with every choice made
    trainers: list[Trainer]
    checks: dict[int, float]  # the held-out cells' loss, by epochs done
    prediction: Decoded  # of the held-out rows

    @property
    def loss(self) -> list[float]:
        return [fmean(each) for each in zip(*(trainer.losses for trainer in self.trainers), strict=True)]


def train(
    origin: Initialiser,
    ops: Ops,
    progress: Progress,
    checkpoint: Checkpoint | None = None,
    fill_gpu: bool = False,
) -> Run:
    """The first member trains without the held-out cells.

    If their loss stops improving within the budget, training restarts with the number of epochs that scored
    best. With `fill_gpu`, the batch size grows as far as the budget allows.
    """
    loop = _Loop(origin, ops, checkpoint.state if checkpoint else None, fill_gpu)
    if checkpoint and checkpoint.state:
        checkpoint.restore(loop.tensors())
    while not loop.finished:
        loop.advance(progress, singly=checkpoint is not None)
        if checkpoint and (checkpoint.due() or loop.finished):
            checkpoint.save(loop.state(), loop.tensors())

    trainers, ranks = loop.trainers, origin.held_out.ranks
    for trainer in trainers:
        trainer.check_result()
        take_leads(trainer.problem.decoder, ranks)
    prediction = trainers[0].predict(origin.held_out.rows)
    return Run(replace(loop.settings, members=len(trainers)), trainers, loop.checks, prediction)


class _Loop:
    """Where training stands. It begins from the initial model, or where a saved `state` left off."""

    def __init__(self, origin: Initialiser, ops: Ops, state: State | None, fill_gpu: bool) -> None:
        self._origin, self._ops, self._held_out = origin, ops, origin.held_out
        self.checks: dict[int, float] = {}
        saved = state["settings"] if state else {}
        chosen = (vars(origin.settings).keys() & saved.keys()) - {"container"}
        self._begin(replace(origin.settings, **{name: saved[name] for name in chosen}))
        settings, batches = self.settings, self.trainers[0].batches
        if state:
            self._restarted, self._done = state["place"]
            self._pause, self.checks = state["pause"], dict(state["checks"])
            self._schedule = Schedule.from_state(state["schedule"])
            for trainer, own in zip(self.trainers, state["trainers"], strict=True):
                trainer.state = own
            return
        budget = settings.epochs or origin.most_epochs(len(self.trainers[0].problem.decoder.weights) + 1)
        size = gpu_batch_size(settings.batch_size, self.trainers[0].rows, budget, settings.samples)
        if fill_gpu and size != settings.batch_size:
            self._begin(replace(settings, batch_size=size))
            batches = self.trainers[0].batches
        self._follow(Schedule(budget, batches, fixed=settings.epochs is not None), restarted=False)
        if settings.uses.validation and settings.epochs is None and self._held_out.count < _LEAST_CELLS:
            self._restart(Schedule(math.ceil(_UNCHECKED_STEPS / batches), batches, fixed=True))

    @property
    def finished(self) -> bool:
        return self._done >= self._schedule.epochs

    def state(self) -> State:
        return {
            "place": (self._restarted, self._done),
            "pause": self._pause,
            "checks": list(self.checks.items()),
            "settings": asdict(self.settings),
            "schedule": self._schedule.state(),
            "trainers": [trainer.state for trainer in self.trainers],
        }

    def tensors(self) -> dict[str, Tensor]:
        trainers = enumerate(self.trainers)
        return {f"{i}.{name}": value for i, trainer in trainers for name, value in trainer.tensors().items()}

    def advance(self, progress: Progress, singly: bool) -> None:
        """To the next pause, or by a single epoch."""
        schedule, epochs = self._schedule, range(self._done, self._done + 1 if singly else self._pause)
        self._run(epochs, progress)
        self._done = done = epochs.stop
        if done < self._pause:
            return
        if schedule.checks(done) and not self.settings.uses.validation:  # the paper's rule
            schedule.scores[done] = self.trainers[0].losses[-1]
            if schedule.stalled(noise=math.inf):
                schedule.fall_from(done)
        elif schedule.checks(done):
            self.checks[done] = schedule.scores[done] = self._held_out_loss()
            if schedule.stalled(noise=0.03 + 1.5 / math.sqrt(self._held_out.count)):
                self.trainers[0].check_result()
                return self._restart(schedule.best())
            if schedule.next_pause(done) == schedule.epochs:
                schedule.size_fall()
        self._pause = schedule.next_pause(done)

    def _begin(self, settings: Settings) -> None:
        self.settings = settings
        self.trainers: list[Trainer] = []  # so that the old ones' memory is free first
        for index, start in enumerate(self._origin.members(settings.member_count)):
            self.trainers.append(Trainer(index, start, settings, self._ops, self._held_out.ranks))

    def _follow(self, schedule: Schedule, restarted: bool) -> None:
        self._schedule = schedule
        self._restarted = restarted
        self._done = 0
        self._pause = schedule.next_pause(0)

    def _restart(self, schedule: Schedule) -> None:
        spare = (self._schedule.epochs - self._done) / schedule.epochs
        self._begin(
            self.settings.for_shorter_run(spare, self._origin.training.rows, self._held_out.x.shape[1])
        )
        self._follow(schedule, restarted=True)

    def _held_out_loss(self) -> float:
        first = self.trainers[0]
        return self._held_out.log_loss(first.predict, first.problem.decoder)

    def _run(self, epochs: range, progress: Progress) -> None:
        """On the CPU's tile kernels, members run side by side, which needs fewer barriers.

        On a GPU each has its own stream.
        """
        trainers, schedule, showing = self.trainers, self._schedule, threading.Lock()
        side_by_side = trainers[0].steps.side_by_side and self._held_out.ranks.count == 1
        workers = math.gcd(len(trainers), native_threads()) if side_by_side else 1

        def tick() -> None:
            with showing:
                progress(fmean(each.rows_done / each.rows for each in trainers) / schedule.epochs)

        def run_epoch(trainer: Trainer, epoch: int) -> None:
            samples = self.settings.samples_at((epoch + 1) / schedule.epochs)
            trainer.run_epoch(schedule.factors(epoch), samples, tick)

        def run(worker: int) -> None:
            for trainer in trainers[worker::workers]:
                for epoch in epochs:
                    run_epoch(trainer, epoch)
                trainer.read_losses()

        device = trainers[0].problem.x.device
        if device.type == "cuda" and len(trainers) > 1 and self._held_out.ranks.count == 1:
            on_own_streams(run_epoch, trainers, epochs, device)
            for trainer in trainers:
                trainer.read_losses()
        else:
            in_parallel(run, range(workers))
