"""Sends signals to forked children while they write. Prints how each ended, and what it left."""

import faulthandler
import json
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np

import vadfast
from tests.tables import TINY, correlated, hide
from vadfast import cli
from vadfast.io.outputs import replacing

X = hide(correlated(rows=60))
FSYNC = os.fsync


def forked(job):
    """The child ends as a script does."""
    if not (child := os.fork()):
        job()
        sys.exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def signalled(job, number=signal.SIGTERM, prepare=lambda: None):
    """The signal comes when the new file is written, and has yet to replace the old."""
    prepare()
    os.fsync = lambda descriptor: signal.raise_signal(number)
    job()


def stop_a_forked_worker():
    with replacing("out.npy"):
        assert forked(partial(signal.raise_signal, signal.SIGTERM)) == -signal.SIGTERM


def exit_under_a_writing_thread():
    writing = threading.Event()
    os.fsync = lambda descriptor: (writing.set(), threading.Event().wait())
    threading.Thread(target=save, daemon=True).start()
    writing.wait()


def intrude_on_a_fit():
    def second():
        os.fsync = FSYNC
        try:
            fit()
        except ValueError as error:
            sys.exit(3 if "another fit is using" in str(error) else 4)

    os.fsync = lambda descriptor: sys.exit(forked(second))
    fit()


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), vadfast.fit(X, **TINY)
    model.save(folder / "model")
    np.save(folder / "in.npy", X)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # as nohup would have it ignored
    save, fit = partial(model.save, "out.npy"), partial(vadfast.fit, X, checkpoint="state", **TINY)
    command = partial(cli.main, ["impute", "../in.npy", "-o", "out.npy", "--model", "../model"])
    handle = partial(partial, signal.signal, signal.SIGTERM)
    jobs = {
        "command": partial(signalled, command),
        "hang-up": partial(signalled, save, signal.SIGHUP),
        "impute": partial(signalled, partial(model.impute, X, out="out.npy")),
        "checkpoint": partial(signalled, fit),
        "own handler": partial(signalled, save, prepare=handle(lambda *_: sys.exit(7))),
        "handler in C": partial(signalled, save, prepare=partial(faulthandler.register, signal.SIGTERM)),
        "ignored": partial(signalled, save, prepare=handle(signal.SIG_IGN)),
        "forked worker": stop_a_forked_worker,
        "daemon thread": exit_under_a_writing_thread,
        "second fit": intrude_on_a_fit,
    }
    results = {}
    for name, job in jobs.items():
        (folder / name).mkdir()
        os.chdir(folder / name)
        Path("out.npy").write_bytes(b"old")
        results[name] = forked(job), Path("out.npy").read_bytes() == b"old", sorted(os.listdir())
    print(json.dumps(results), flush=True)
