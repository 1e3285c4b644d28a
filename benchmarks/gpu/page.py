"""Reads the figures of a report from `make gpu`, and makes the page's tables of them."""

import re

from vadfast.experiments.output import table

from ..harness import results
from ..harness.results import Record

_FIGURE = re.compile(r"^\| (\S[^|]*) \| (\d[^|]*) \| [^|]* \| ([^|]*) \|$", re.MULTILINE)
_ROWS = "10,000,000"  # a report also has trial runs on fewer
_DEFAULTS = {
    "default fit and impute of a tensor on the device": "`fit` and `impute` of a tensor on the card",
    "default fit and impute of a NumPy array": "`fit` and `impute` of a NumPy array",
    "impute alone, of a tensor on the device": "`impute` alone, of the tensor",
}
_TRAINING = {
    "training": "An epoch",
    "speed over eager torch": "Speed over eager torch",
    "speed over torch.compile": "Speed over `torch.compile` with CUDA graphs",
    "useful FLOP/s over it": "Useful arithmetic, as a share of the card's tf32 matrix rate",
    "error over eager torch's": "Error on hidden cells after 40 epochs, over eager torch's",
    "cells that differ in a second run": "Cells that differ in a second run with the same seed",
}
_OPS = ("masked_gaussian", "latent_adam", "reparameterize")


def read_report(text: str) -> Record:
    """It is taken to be of the code as it stands. A figure that was measured again has its last value."""
    _, *parts = re.split(r"^torch .*?, ([\d,]+) rows, .*$", text, flags=re.MULTILINE)
    runs = "".join(part for rows, part in zip(parts[::2], parts[1::2], strict=True) if rows == _ROWS)
    found = {what: {"median": median, "target": target} for what, median, target in _FIGURE.findall(runs)}
    try:
        figures({"gpu": found})
    except KeyError as error:
        raise ValueError(f"the report lacks the figure {error}; run `make gpu STAGES=bench`") from None
    card = re.findall(r"^.+, CUDA .+, Triton .+$", text, re.MULTILINE)[-1]
    return {"commit": results.commit(), "machine": card, "cases": found}


def figures(cases: Record) -> dict[str, str]:
    found = cases["gpu"]

    def with_targets(title: str, labels: dict[str, str]) -> str:
        rows = ([label, *found[what].values()] for what, label in labels.items())
        return table([title, "Measured", "Target"], rows)

    def shares(op: str) -> list[str]:
        triton, cuda = (found[f"{op}, {backend}: share of it"] for backend in ("triton", "cuda"))
        return [f"`{op}`", triton["median"], cuda["median"], triton["target"]]

    return {
        "gpu_defaults_table": with_targets("With default settings, and 30% of the cells missing", _DEFAULTS),
        "gpu_training_table": with_targets("Training on all the rows, with a batch of 65,536", _TRAINING),
        "gpu_ops_table": table(
            ["Share of the card's copy bandwidth", '`"triton"`', '`"cuda"`', "Target"], map(shares, _OPS)
        ),
        "gpu_seconds": found[next(iter(_DEFAULTS))]["median"].removesuffix(" s"),
    }
