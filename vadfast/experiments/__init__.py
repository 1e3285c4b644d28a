"""The drivers behind `vadfast reproduce`. docs/reproduction.md is their manual."""

import importlib

from .job import Job

# Each one's module and function. They load late, as Matplotlib is slow.
DRIVERS = {
    "synthetic": ("paper", "synthetic"),
    "landmarks": ("paper", "landmarks"),
    "modalities": ("paper", "modalities"),
    "transfer": ("paper", "transfer"),
    "optimizers": ("paper", "optimizers"),
    "variance": ("variance", "run"),
    "mnist": ("paper", "mnist"),
    "supervised": ("supervised", "run"),
}


def run(name: str, job: Job) -> None:
    for module, function in DRIVERS.values() if name == "all" else [DRIVERS[name]]:
        getattr(importlib.import_module(f".{module}", __package__), function)(job)
