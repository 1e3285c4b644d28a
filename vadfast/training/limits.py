"""Refuses at once a fit that is past a limit, or that memory cannot hold."""

import torch

from ..data.memory import check_fits
from ..data.table import Table
from ..model.decoders import Columns, empty_mlp
from ..model.settings import Settings
from .shards import posterior_bytes

_SAMPLE_BYTES = 4096 * 48  # of each column, in the linear start's working copies


def check_room(table: Table, sized: Settings, device: torch.device, own_decoder: bool) -> None:
    """From a low estimate, so that nothing which could run is refused."""
    schema, members = table.schema, sized.member_count
    floor = torch.empty(len(schema.numeric), device="meta")
    mlp = empty_mlp(sized, Columns(floor, floor, schema.classes))
    needs = {
        "the table": (4 * table.rows * table.columns, "Use fewer columns"),
        "the linear start": (table.columns * _SAMPLE_BYTES * min(table.rows / 4096, 1), "Use fewer columns"),
        "the posteriors": (members * table.rows * posterior_bytes(sized), "Lower latent_dim or members"),
        # The weights, Adam's two moments and a gradient.
        "the decoders": (0 if own_decoder else 16 * members * mlp.size(), "Lower hidden or members"),
    }
    largest = max(needs, key=lambda name: needs[name][0])
    total = int(sum(size for size, _ in needs.values()))
    check_fits(total, "this fit", f"Most of that is for {largest}. {needs[largest][1]}", device)
