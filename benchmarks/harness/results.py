"""The one file of results. Each part has its cases' figures, and the commit and the machine behind them."""

import hashlib
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from vadfast.io.outputs import replacing

ROOT = Path(__file__).parents[2]
FILE = ROOT / "benchmarks" / "results.json"
_SOURCE = ("vadfast", "kernels", "csrc")

Record = dict[str, Any]  # of values that JSON can hold
Results = dict[str, Record]  # by part: its "commit", "machine", "seconds" and "cases"


def load() -> Results:
    return json.loads(FILE.read_bytes())


def store(part: str, record: Record) -> None:
    text = json.dumps(load() | {part: record}, indent=1, allow_nan=False)
    # A line for each innermost group of figures keeps a diff readable.
    text = re.sub(r"[{\[][^{}\[\]]*[}\]]", lambda group: re.sub(r"\n *", " ", group[0]), text)
    with replacing(FILE) as temporary:
        temporary.write_text(text + "\n", "utf-8")


def commit() -> str:
    """The last that changed vadfast itself, with a digest of any changes since."""
    last, changes = _git("log", "-1", "--format=%h"), _git("diff", "HEAD")
    return last + (f"+{hashlib.sha256(changes.encode()).hexdigest()[:7]}" if changes else "")


def work_folder() -> Path:
    """Where finished cases wait, so that a run resumes on the same code and starts again on other code."""
    return ROOT / "build" / "benchmarks" / commit()


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))
    vectors, version = torch.backends.cpu.get_cpu_capability(), torch.__version__.partition("+")[0]
    return ", ".join([*names[:1], f"{cores()} cores", vectors, f"torch {version}"])


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _git(*words: str) -> str:
    return subprocess.check_output(["git", *words, "--", *_SOURCE], cwd=ROOT, text=True).strip()
