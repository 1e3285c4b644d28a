"""Reading ahead and writing behind keep the order, and lose no error."""

import threading

import pytest

from vadfast.sources.background import read_ahead, write_behind


def damaged():
    yield from "ab"
    raise ValueError("damaged")


def test_items_come_in_order_until_their_error():
    threads, seen = threading.active_count(), []
    with pytest.raises(ValueError, match="damaged"):
        seen.extend(read_ahead(damaged()))
    assert (seen, threading.active_count()) == (["a", "b"], threads)


@pytest.mark.parametrize("failing", [1, 3], ids=["earlier", "last"])
def test_no_job_starts_after_one_has_failed(failing):
    done = []

    def job(number):
        done.append(number)
        if number == failing:
            raise OSError("full")

    def write_all():
        with write_behind() as start:
            for number in range(4):
                start(lambda number=number: job(number))

    with pytest.raises(OSError, match="full"):
        write_all()
    assert done == list(range(failing + 1))
