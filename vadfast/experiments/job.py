"""The options of `vadfast reproduce`, and the cache of finished runs that lets it resume."""

import hashlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..io.outputs import replacing

Record = dict[str, Any]  # The values must be ones that JSON can hold.


@dataclass(frozen=True)
class Job:
    """Where an experiment reads and writes, and how much it runs.

    `quick` uses a few rows and tiny models. `full` searches the whole grid at every missing ratio.
    `epochs` replaces each experiment's own limit.
    """

    out: Path
    data: Path | None = None
    quick: bool = False
    seed: int = 0
    full: bool = False
    epochs: int | None = None
    device: str = "auto"

    def cached(self, label: str, key: Record, run: Callable[[], Record]) -> Record:
        """The result of `run`, which is called only if the output folder has no result for `key`.

        The key must hold all that the result depends on, including the data. Its hash names the file, so
        changing what a key holds makes existing folders start again.
        """
        path = self.cache_path(key, ".json")
        if not path.exists():
            print(label, file=sys.stderr, flush=True)
            text = json.dumps({"key": key, "result": run()})
            with replacing(path) as temporary:
                temporary.write_text(text, "utf-8")
        return json.loads(path.read_bytes())["result"]

    def cache_path(self, key: Record, suffix: str) -> Path:
        """Where a file of the run with this key belongs."""
        text = json.dumps({**key, "quick": self.quick, "seed": self.seed}, sort_keys=True)
        (self.out / "runs").mkdir(parents=True, exist_ok=True)
        return self.out / "runs" / f"{digest(text.encode())}{suffix}"


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
