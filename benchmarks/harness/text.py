"""How figures are spelled in the manual."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    return f"{times(seconds)} s"


def times(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:,.0f}"


def percent_less(ours: float, theirs: float) -> str:
    return f"{1 - ours / theirs:.0%}"


def sized(name: str, shape: Sequence[int]) -> str:
    return f"{name} {shape[0]:,} x {shape[1]}"


def capitalised(name: str) -> str:
    return name if name.startswith("vadfast") else name[0].upper() + name[1:]
