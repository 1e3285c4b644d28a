"""One rank's work. The arguments are the name of a function here, and a folder for its results."""

import os
import pickle
import signal
import sys
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast.sources import training_data
from vadfast.training import checkpoint, trainer
from vadfast.training import loop as training

OPTIONS = {"members": 1, "hidden": (32, 32), "latent_dim": 3, "epochs": 12}


def curved(rows, seed):
    """Sorted by its first column, so that partitions differ."""
    x = correlated(rows, seed=seed, noise=0.2)
    x[:, 3:] += np.sin(2 * x[:, :3])
    return x[x[:, 0].argsort()]


def partition(table, cut):
    return table[cut:] if os.environ["RANK"] == "1" else table[:cut]


def frame():
    """The first 60 rows lack a category and all of a column, have only whole sizes, and obey a false rule."""
    random = np.random.default_rng(0)
    group = np.append(random.integers(2, size=60), random.integers(3, size=340))
    table = pd.DataFrame({"x": group + 0.1 * random.standard_normal(400), "size": 10.0 * group})
    table["size"] += random.integers(3, size=400) + 0.5 * (table.index >= 60)
    table["label"], table["code"] = np.array(["a", "b", "c"])[group], np.array(["p", "q", "r"])[group]
    table["late"] = pd.Series(np.array(["u", "v"])[group % 2]).where(table.index >= 60)
    table["rule"] = np.array(["k", "l", "m"])[np.where(table.index < 60, 1 - group, group)]
    return table


def fits(folder):
    results = {"curved": vadfast.fit(partition(hide(curved(4000, 0)), 1000), distributed=True, **OPTIONS)}
    results["frame"] = vadfast.fit(
        partition(frame(), 60), distributed=True, effort="fast", hidden=(8,), members=1
    )
    results["one row"] = vadfast.fit(partition(hide(correlated()), 399), distributed=True, **TINY)
    rank, take_leads = dist.get_rank(), training.take_leads
    # Here the ranks would start from other weights, and end with them unless the lead's were sent again.
    training.take_leads = lambda decoder, ranks: None
    torch.manual_seed(rank)
    few = partition(hide(correlated()), 150)
    results["module"] = vadfast.fit(few, distributed=True, decoder=torch.nn.Linear(2, 6), epochs=2)
    results["paper"] = vadfast.fit(few, distributed=True, preset="paper", **TINY)
    training.take_leads = take_leads

    spellings = [
        {"kinds": {0: "number", 5: "integer"}, "bounds": {1: (0, None), 2: (-9, 9)}, "effort": "fast"},
        {
            "kinds": OrderedDict({-1: "integer", np.int64(0): "number"}),
            "bounds": {2: np.array([-9.0, 9.0]), 1: [0.0, np.nan]},
            "effort": np.str_("fast"),
        },
    ]
    results["spelled"] = vadfast.fit(few, distributed=True, **TINY | spellings[rank])

    towns = pd.DataFrame(
        {"x": np.arange(600.0), "town": [f"t{i % (150 if rank else 5)}" for i in range(600)]}
    )
    with warnings.catch_warnings(action="ignore"):
        results["towns"] = vadfast.fit(towns.assign(x=towns.index % 5.0), distributed=True, **TINY)
    for name, X, options in (
        ("options", np.eye(3), {"seed": rank, "checkpoint": folder / "state" if rank else None}),
        ("kinds", np.eye(3), {"kinds": {rank: "integer"}}),
        ("bounds", np.eye(3), {"bounds": (np.full(3, -1 - 1e-10 * rank), None)}),  # NumPy prints these alike
        ("columns", np.eye(3 + rank), {}),
    ):
        try:
            vadfast.fit(X, distributed=True, **options)
        except ValueError as error:
            results[name] = str(error)

    training_data.most_rows, run_epoch = lambda columns: 100, trainer.Trainer.run_epoch

    def counted(self, *args):
        run_epoch(self, *args)
        results["visits"] = self.rows_done

    trainer.Trainer.run_epoch = counted
    results["paged"] = vadfast.fit(
        partition(hide(correlated()), 80), distributed=True, batch_size=400, **TINY
    )
    (folder / f"rank{dist.get_rank()}").write_bytes(pickle.dumps(results))


def dies(folder):
    """Rank 1 is killed between the two ranks' saves of the third epoch."""
    checkpoint._WORK_PER_SAVE, save = 0, checkpoint.Checkpoint.save

    def fatal(self, state, tensors):
        if state["place"][1] == 3 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        save(self, state, tensors)

    checkpoint.Checkpoint.save = fatal
    _fit(folder / "state")


def resumes(folder):
    run_epoch, done = trainer.Trainer.run_epoch, []
    trainer.Trainer.run_epoch = lambda self, *args: done.append(run_epoch(self, *args))
    _fit(folder / "state").save(folder / f"resumed{dist.get_rank()}")
    assert len(done) == 2 * 4
    _fit(None).save(folder / f"unbroken{dist.get_rank()}")


def _fit(path):
    return vadfast.fit(
        partition(hide(correlated()), 150), distributed=True, checkpoint=path, **TINY | {"epochs": 6}
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
