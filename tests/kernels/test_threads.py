import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vadfast.kernels.thread_count import native_threads
from vadfast.kernels.threads import in_parallel, serial_torch


@pytest.fixture(autouse=True)
def three_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


def test_serial_torch_touches_neither_the_kernels_nor_other_threads():
    with serial_torch(), ThreadPoolExecutor(1) as pool:
        assert (torch.get_num_threads(), native_threads()) == (1, 3)
        assert pool.submit(torch.get_num_threads).result() == 3
    assert torch.get_num_threads() == 3


def test_items_run_at_once_and_come_back_in_order():
    together = threading.Barrier(3, timeout=60)

    def work(item):
        together.wait()
        return item, torch.get_num_threads(), native_threads()

    with serial_torch():
        assert in_parallel(work, range(6)) == [(item, 1, 1) for item in range(6)]
        with pytest.raises(ZeroDivisionError):
            in_parallel(lambda item: 1 / item, [1, 0, 2])
