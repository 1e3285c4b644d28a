"""Runs jobs in turns on the vadfast of this checkout, and perhaps on that of another."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..harness.results import ROOT


class Checkout:
    """A process that runs jobs on the vadfast in `folder`, with its own .venv if it has one."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        own, folder = folder.absolute() / ".venv" / "bin" / "python", folder.resolve()
        command = [own if own.exists() else sys.executable, "-P", Path(__file__).with_name("job_worker.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"PYTHONPATH": str(folder)}
        self._process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        if not Path(found := self._answer()).resolve().is_relative_to(folder):
            raise RuntimeError(f"{folder} has no vadfast of its own; the one that was imported is {found}")

    def run(self, job: str, **arguments: Any) -> dict[str, float]:
        print(json.dumps([job, arguments], default=str), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError("a job failed, with the error above")
        return json.loads(line)


@dataclass
class Checkouts:
    each: dict[str, Checkout]  # "now", and perhaps "before"
    folder: Path  # for the jobs' inputs and results
    turns: int = 0

    def in_turn(self) -> Iterator[tuple[str, Checkout]]:
        """Each goes first every other time, so that a drift in the machine's speed favours neither."""
        self.turns += 1
        return iter(list(self.each.items())[:: 1 if self.turns % 2 else -1])


@contextlib.contextmanager
def started(before: Path | None = None) -> Iterator[Checkouts]:
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        folders = {"now": ROOT} | ({"before": before} if before else {})
        yield Checkouts({name: Checkout(folder, stack) for name, folder in folders.items()}, scratch)
