"""Sends signals to forked children while they write. Prints how each ended, and what it left."""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast import __main__

X = hide(correlated(rows=60))
FSYNC = os.fsync


def forked(job):
    """The child ends as a script does."""
    if not (child := os.fork()):
        job()
        sys.exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def signalled(job, number=signal.SIGTERM, handler=signal.SIG_DFL):
    """The signal comes when the new file is written, and has yet to replace the old."""
    signal.signal(number, handler)
    os.fsync = lambda descriptor: signal.raise_signal(number)
    job()


def fit_after_a_killed_fit():
    assert forked(partial(signalled, fit)) == -signal.SIGTERM
    assert len(os.listdir()) > 1
    fit()
    os.remove("state")


def intrude_on_a_fit():
    def second():
        os.fsync = FSYNC
        try:
            fit()
        except ValueError as error:
            os._exit(3 if "another fit is using" in str(error) else 4)

    os.fsync = lambda descriptor: sys.exit(forked(second))
    fit()


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), vadfast.fit(X, **TINY)
    model.save(folder / "model")
    np.save(folder / "in.npy", X)
    save, fit = partial(model.save, "out.npy"), partial(vadfast.fit, X, checkpoint="state", **TINY)
    sys.argv[1:] = ["impute", "../in.npy", "-o", "out.npy", "--model", "../model"]
    jobs = {
        "command": partial(signalled, __main__.main),
        "hang-up": partial(signalled, __main__.main, signal.SIGHUP),
        "nohup": partial(signalled, __main__.main, signal.SIGHUP, signal.SIG_IGN),
        "own handler": partial(signalled, save, handler=lambda *_: sys.exit(7)),
        "killed fit": fit_after_a_killed_fit,
        "second fit": intrude_on_a_fit,
    }
    results = {}
    for name, job in jobs.items():
        (folder / name).mkdir()
        os.chdir(folder / name)
        Path("out.npy").write_bytes(b"old")
        results[name] = forked(job), Path("out.npy").read_bytes() == b"old", sorted(os.listdir())
    print(json.dumps(results), flush=True)
