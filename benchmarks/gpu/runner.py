"""Runs stages of commands under a time limit, goes on after a failure, and writes it all to one file."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

Variables = Mapping[str, str]
PASSED = "passed"


class Command(NamedTuple):
    words: Sequence[str]
    variables: Variables = MappingProxyType({})
    retries: Sequence[Variables] = ()  # tried in turn if it fails; later commands keep the first that works
    seconds: float = float("inf")  # of one try, so that a hang leaves time for the next


class Runner:
    """Output goes straight to the report, which therefore survives if the runner itself is stopped."""

    def __init__(self, report: Path, stage_seconds: float) -> None:
        self._report, self._stage_seconds = report, stage_seconds
        self._kept: Variables = {}

    def run(self, stages: Mapping[str, Sequence[Command]]) -> bool:
        """Whether every command passed at its first try. An existing report is added to."""
        self._report.parent.mkdir(parents=True, exist_ok=True)
        self._say(f"# {time.strftime('%Y-%m-%d %H:%M:%S %Z')}\n")
        table, passed = ["| Stage | Result | Seconds |", "|---|---|---|"], True
        for name, commands in stages.items():
            self._say(f"## {name}\n")
            start = time.monotonic()
            results = [self._with_retries(command, start + self._stage_seconds) for command in commands]
            faults = [result for result in results if result != PASSED]
            table.append(f"| {name} | {'; '.join(faults) or PASSED} | {time.monotonic() - start:.0f} |")
            passed &= not faults
        self._say("\n".join(["## Summary\n", *table, ""]))
        return passed

    def _with_retries(self, command: Command, deadline: float) -> str:
        first = self._try(command, self._kept, deadline)
        for retry in () if first == PASSED else command.retries:
            if self._try(command, variables := {**self._kept, **retry}, deadline) == PASSED:
                self._kept = variables
                return f"{first}, but passed with {' '.join(_assignments(retry))}"
        return first

    def _try(self, command: Command, others: Variables, deadline: float) -> str:
        variables, seconds = (
            {**others, **command.variables},
            min(command.seconds, deadline - time.monotonic()),
        )
        self._say(f"```\n$ {' '.join([*_assignments(variables), shlex.join(command.words)])}")
        result = self._execute(command.words, variables, seconds) if seconds > 0 else "no time left"
        self._say(f"```\n\nResult: {result}\n")
        return result

    def _execute(self, words: Sequence[str], variables: Variables, seconds: float) -> str:
        with self._report.open("ab") as report:
            environment = {**os.environ, "PYTHONUNBUFFERED": "1", **variables}
            streams = {"stdin": subprocess.DEVNULL, "stdout": report, "stderr": subprocess.STDOUT}
            try:
                process = subprocess.Popen(words, env=environment, process_group=0, **streams)
            except OSError as error:
                return f"could not start {words[0]} ({error.strerror})"
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            # With its workers, which would hold the card. One that is stuck in the driver may never end.
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(5)
        return f"failed with status {status}" if status else PASSED

    def _say(self, text: str) -> None:
        print(text, flush=True)
        with self._report.open("a", encoding="utf-8") as report:
            report.write(f"{text}\n")


def _assignments(variables: Variables) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
