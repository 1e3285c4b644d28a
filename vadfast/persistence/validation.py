"""Checks on a model from a file, beyond its arrays' shapes: that its parts are such as `fit` could make."""

from typing import Any

import numpy as np

from ..kernels.decoder import Decoder, Mlp

# A bank is decoded whole, so a small file could ask for any amount of memory. No fit reaches either of these.
_MOST_DECODED_CELLS, _SMALL_BANK = 1 << 29, 1024


def check_bank_size(decoder: Decoder, entries: int) -> None:
    widest = max([decoder.outputs, *(decoder.hidden if isinstance(decoder, Mlp) else ())])
    if entries > max(_SMALL_BANK, _MOST_DECODED_CELLS // widest):
        raise ValueError(f"a bank of {entries:,} entries is too large for a decoder {widest:,} wide")


def check_history(history: dict[str, Any]) -> None:
    for name, values in history.items():
        if np.ndim(values) != 1 or np.asarray(values).dtype.kind not in "if":
            raise ValueError(f"the history's {name} is not a list of numbers")
    epochs = np.array(history["held_out_epoch"], float)
    if len(epochs) != len(history["held_out_loss"]) or not ((epochs >= 0) & (epochs < 2**31)).all():
        raise ValueError("the history's held-out losses do not each have an epoch")
