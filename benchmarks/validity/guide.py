"""Runs the survey guide's examples on the real survey, for the output that the guide shows."""

import contextlib
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import statsmodels.formula.api as smf

from ..harness.results import ROOT, Record

_EXAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def guide(name: str, data: Path) -> Record:
    code, printed = "\n".join(_EXAMPLE.findall((ROOT / "docs/guide" / f"{name}.md").read_text("utf-8"))), []
    names: Record = {"print": lambda *words: printed.append(" ".join(map(str, words)))}
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("nhanes.csv").symlink_to(data / "nhanes.csv")
        exec(code, names)
    _, pooled, _, *shifts = printed
    return {
        "pooled": pooled.splitlines(),
        "shifts": shifts,
        "slope": names["pooled"].estimate["Age"],
        "adults": len(names["table"]),
        "complete": int(smf.ols(names["formula"], names["with_smoking"](names["table"])).fit().nobs),
    }
