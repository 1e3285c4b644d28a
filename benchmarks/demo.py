"""Hides cells of a real table, and fills them with vadfast and with its peers."""

import warnings

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from .data.tables import hide, score
from .harness.clock import on_cpu_clock
from .peers.imputers import PEERS, with_effort


def main() -> None:
    # On so small a table, threads make some peers twenty times slower whenever the machine is busy.
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.simplefilter("ignore", ConvergenceWarning)
    truth = load_breast_cancer().data
    partial = hide(truth)
    print(f"Wisconsin breast cancer data: {len(truth)} rows x {truth.shape[1]} columns, 30% hidden.")
    print("Error is the RMSE on hidden cells, in standard deviations of each column. All use one thread.\n")
    print(f"{'':16}{'error':>7}{'seconds':>9}")
    for name, imputer in {"vadfast": with_effort("balanced"), **PEERS}.items():
        filled, seconds = on_cpu_clock(imputer, partial)
        print(f"{name:16}{score(filled, truth, partial):7.3f}{seconds:9.2f}", flush=True)


if __name__ == "__main__":
    main()
