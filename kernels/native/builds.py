"""The builds of the SIMD kernels, one for each instruction set."""

import importlib
import os

from ..interrupts import stop_if_asked

module = importlib.import_module(".._cpu", __package__)


def instruction_sets() -> list[str]:
    """The builds that this processor runs, best first."""
    return module.instruction_sets()


def chosen_instruction_set(name: str | None = None) -> str:
    usable = instruction_sets()
    if (name := name or os.environ.get("VADFAST_CPU") or usable[0]) not in usable:
        raise ValueError(f"VADFAST_CPU is {name!r}, but this processor runs only {usable}")
    return name


def call(op: str, instruction_set: str, **arguments: object) -> None:
    stop_if_asked()
    getattr(module, op)(instruction_set=instruction_set, **arguments)
