"""What an experiment is asked to do, and the store of finished runs that lets it resume."""

import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..io.atomic import replacing

Record = dict[str, Any]  # of JSON values


@dataclass(frozen=True)
class Job:
    out: Path
    data: Path | None = None
    quick: bool = False
    seed: int = 0
    full: bool = False  # every ratio, and the whole grid at each
    epochs: int | None = None  # in place of each experiment's own cap
    device: str = "auto"

    def file(self, name: str) -> Path:
        if self.data is None:
            raise ValueError(f"this experiment needs {name}; pass its folder as --data")
        if not (self.data / name).is_file():
            raise ValueError(f"{self.data} has no file {name}; docs/reproduction.md gives its form")
        return self.data / name

    def once(self, label: str, key: Record, run: Callable[[], Record]) -> Record:
        """`run`'s result, kept under `out`. `key` must hold all that it depends on, the data included."""
        path = self.place(key, ".json")
        if not path.exists():
            print(label, file=sys.stderr, flush=True)
            text = json.dumps({"key": key, "result": run()})
            with replacing(path) as temporary:
                temporary.write_text(text)
        return json.loads(path.read_text())["result"]

    def place(self, key: Record, suffix: str) -> Path:
        """Where a file of the run with this key belongs."""
        text = json.dumps({**key, "quick": self.quick, "seed": self.seed}, sort_keys=True)
        (self.out / "runs").mkdir(parents=True, exist_ok=True)
        return self.out / "runs" / f"{digest(text.encode())}{suffix}"


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
