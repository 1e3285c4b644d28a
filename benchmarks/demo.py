"""Hides cells of a real table, and fills them with vadfast and with its peers."""

import torch
from sklearn.datasets import load_breast_cancer
from threadpoolctl import threadpool_limits

from .imputers import PEERS, timed, with_effort
from .tables import hide, score


def main() -> None:
    # On so small a table, threads make some peers twenty times slower whenever the machine is busy.
    torch.set_num_threads(1)
    threadpool_limits(1)
    truth = load_breast_cancer().data
    partial = hide(truth)
    print(f"Wisconsin breast cancer data: {len(truth)} rows x {truth.shape[1]} columns, 30% hidden.")
    print("Error is the RMSE on hidden cells, in standard deviations of each column. All use one thread.\n")
    print(f"{'':16}{'error':>7}{'seconds':>9}")
    for name, imputer in {"vadfast": with_effort("balanced"), **PEERS}.items():
        filled, seconds = timed(imputer, partial)
        print(f"{name:16}{score(filled, truth, partial):7.3f}{seconds:9.2f}", flush=True)


if __name__ == "__main__":
    main()
