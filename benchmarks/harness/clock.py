"""CPU time, which other work on the machine hardly changes."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def on_cpu_clock(job: Callable[..., Result], *arguments: Any, **options: Any) -> tuple[Result, float]:
    start = time.process_time()
    result = job(*arguments, **options)
    return result, time.process_time() - start
