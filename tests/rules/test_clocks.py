"""A zone's clock and true instants, against pandas."""

import numpy as np
import pandas as pd
import pytest

from vadfast.rules.clocks import to_clock, to_instant
from vadfast.rules.expressions import Node, constant


@pytest.mark.parametrize("zone", ["Europe/London", "Australia/Lord_Howe", "Africa/Cairo", "+05:30", "UTC"])
def test_both_ways_agree_with_pandas(zone):
    instants = np.random.default_rng(0).integers(0, 1_600_000_000, 20_000)
    clocks = pd.to_datetime(instants, unit="s", utc=True).tz_convert(zone).tz_localize(None)
    seconds = clocks.as_unit("s").asi8.astype(float)
    is_once = clocks.tz_localize(zone, ambiguous="NaT").notna()
    assert (to_clock(Node(column=0), zone)(1.0 * instants[:, None]) == seconds).all()
    assert (to_instant(Node(column=0), zone)(seconds[:, None]) == instants)[is_once].all()
    assert to_instant(constant(seconds[0]), zone).constant == instants[0]


def test_a_skipped_time_is_the_instant_that_is_written_for_it():
    clocks = pd.date_range("2024-03-31", periods=20, freq="10min", unit="s")
    written = clocks.tz_localize("Europe/London", nonexistent="shift_forward").as_unit("s")
    assert (to_instant(Node(column=0), "Europe/London")(1.0 * clocks.asi8[:, None]) == written.asi8).all()
