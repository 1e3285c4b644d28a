"""Which parts of a model amortised inference uses, and for which rows."""

from dataclasses import dataclass

from ..checks import whole_number

ENCODER_WIDTHS, ENCODER_ACTIVATION = (128, 128), "silu"


@dataclass(frozen=True)
class Route:
    members: int  # how many take part
    entries: int  # of each one's bank, which still serves a row that many entries explain
    least_cells: float = 0  # observed in a row
    least_fit: float = -1e30  # their mean log-likelihood at the end

    def __post_init__(self) -> None:
        """It may come from a file."""
        whole_number("members", self.members, 1, 2)
        whole_number("entries", self.entries, 0, 2**20)
        if not (abs(self.least_cells) <= 1e30 and abs(self.least_fit) <= 1e30):
            raise ValueError(f"{self} is out of range")
