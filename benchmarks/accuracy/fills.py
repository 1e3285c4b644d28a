"""The error and the CPU time of a fit and a fill, beside other imputers."""

from pathlib import Path

import numpy as np
import pandas as pd

import vadfast

from ..data import mixed, tables
from ..harness.clock import on_cpu_clock
from ..harness.results import Record
from ..peers.imputers import PEERS, Imputer, with_effort
from ..peers.mixed_forest import mixed_forest

EFFORTS = ("fast", "balanced", "best")
_MIXED_ROWS = 2000


def narrow(name: str, data: Path) -> Record:
    peers = {peer: imputer for peer, imputer in PEERS.items() if peer != "SoftImpute"}
    return _compare(
        tables.load(data, name), {f"vadfast {each}": with_effort(each) for each in EFFORTS} | peers
    )


def wide(name: str, data: Path) -> Record:
    """These have too many columns for a chained model of each."""
    peers = {peer: PEERS[peer] for peer in ("Gaussian EM", "SoftImpute")}
    return _compare(tables.load(data, name), {"vadfast": with_effort("balanced")} | peers)


def _compare(truth: np.ndarray, imputers: dict[str, Imputer]) -> Record:
    shown, methods = tables.hide(truth), {}
    for name, imputer in imputers.items():
        filled, seconds = on_cpu_clock(imputer, shown)
        methods[name] = {"error": tables.score(filled, truth, shown), "seconds": seconds}
    return {"shape": truth.shape, "methods": methods}


def categories(name: str, data: Path) -> Record:
    def ours(table: pd.DataFrame) -> pd.DataFrame:
        return vadfast.fit(table, progress=False).impute(table)

    truth = mixed.load(data / f"{name}.csv", _MIXED_ROWS)
    shown, methods = mixed.hide(truth), {}
    for method, imputer in {"vadfast": ours, "chained forest": mixed_forest}.items():
        filled, seconds = on_cpu_clock(imputer, shown)
        error, rate = mixed.errors(filled, truth, shown)
        methods[method] = {"error": error, "rate": rate, "seconds": seconds}
    return {"shape": truth.shape, "methods": methods}


def unseen(name: str, data: Path) -> Record:
    """Each half trains a model, so every cell is scored once as a training row's and once as a new row's."""
    truth = tables.load(data, name)
    shown, halves = tables.hide(truth), (slice(0, None, 2), slice(1, None, 2))
    trained, new = np.empty_like(truth), np.empty_like(truth)
    for own, other in (halves, halves[::-1]):
        model = vadfast.fit(shown[own], progress=False)
        trained[own], new[other] = model.impute(shown[own]), model.impute(shown[other])
    return {"trained": tables.score(trained, truth, shown), "unseen": tables.score(new, truth, shown)}
