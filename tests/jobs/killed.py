"""Trains in forked children that die by SIGKILL, then to the end. Prints where each child resumed from."""

import json
import os
import signal
import sys
import threading

import numpy as np

import vadfast
from tests.tables import correlated, hide
from vadfast.training import checkpoint
from vadfast.training import loop as training

X, OPTIONS = hide(correlated(rows=300, noise=0.5)), {"hidden": (16,), "effort": "fast"}
RUN = training._Loop._run


def fit_watched(watch, **options):
    """`watch` is told of each epoch to come, as whether training has begun again, and its number."""

    def run(self, epochs, progress):
        for epoch in epochs:
            watch((self._restarted, epoch))
        RUN(self, epochs, progress)

    training._Loop._run = run
    return vadfast.fit(X, **OPTIONS, **options)


def doomed(place, delay, last):
    """The kill comes `delay` seconds after that epoch starts: in a kernel, in a save or between."""
    seen, timer = [], threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))

    def watch(now):
        if not seen:
            print(json.dumps(now), flush=True)
        seen.append(now)
        if now >= place and timer.ident is None:
            timer.start()
        if now == last or sum(each >= place for each in seen) > 2:  # however fast the machine
            timer.join()

    fit_watched(watch, checkpoint="checkpoint")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    checkpoint._WORK_PER_SAVE, random, places = 0, np.random.default_rng(0), []
    fit_watched(places.append).save("unbroken")
    for index in np.sort(random.integers(len(places), size=20)):
        delay = random.uniform(0, 0.02)
        if not (child := os.fork()):
            doomed(places[index], delay, places[-1])
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    fit_watched(places.append, checkpoint="checkpoint").save("resumed")
