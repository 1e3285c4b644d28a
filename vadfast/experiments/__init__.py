"""The experiments behind `vadfast reproduce`, which docs/reproduction.md describes."""

from ..io.formats import library
from .job import Job

# These are functions of paper.py.
_PAPER = ("synthetic", "landmarks", "modalities", "transfer", "optimizers", "variance", "mnist")
DRIVERS = (*_PAPER, "supervised")


def run(name: str, job: Job) -> None:
    """Run one of DRIVERS, or each in turn if `name` is "all"."""
    library("matplotlib", ".png")
    from . import paper, supervised  # which import it

    for each in DRIVERS if name == "all" else [name]:
        driver = getattr(paper, each) if each in _PAPER else supervised.run
        driver(job)
