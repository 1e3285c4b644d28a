"""The experiments behind `vadfast reproduce`, which docs/reproduction.md describes."""

from .job import Job

# Each name but the last is a function of paper.py.
DRIVERS = (
    "synthetic",
    "landmarks",
    "modalities",
    "transfer",
    "optimizers",
    "variance",
    "mnist",
    "supervised",
)


def run(name: str, job: Job) -> None:
    """Run one of DRIVERS, or each in turn if `name` is "all"."""
    from . import paper, supervised  # These import Matplotlib, which would slow every other command.

    for each in DRIVERS if name == "all" else [name]:
        driver = supervised.run if each == "supervised" else getattr(paper, each)
        driver(job)
