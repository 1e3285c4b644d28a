"""Warnings about a user's table, and the words in which messages name the user's arguments."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple


class PassthroughWarning(UserWarning):
    """Some columns are not modelled, and come back as they are."""


class UnseenCategoryWarning(UserWarning):
    """New rows hold a category that training did not."""


class DriftWarning(UserWarning):
    """A batch is, as a whole, unlike the training rows.

    `impute`, `draw` and `reconstruct` give it when a tenth of the rows lie far outside a column's training
    range. To stop a pipeline there, make it an error.

    Examples:
        >>> import warnings
        >>> import vadfast
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", vadfast.DriftWarning)
    """


class Terms(NamedTuple):
    """The parts of a message that depend on whether the user called Python or the command line."""

    table: str
    kinds: str
    kinds_usage: str
    mark_gap: str
    mask_hint: str
    flags_hint: str
    where: str
    bounds: str
    groups: str


_MASK_HINT = ". If you gave a mask, it must be true where a cell is observed"
_FLAGS_HINT = (
    ". Flags belong to the command `vadfast`; in Python, read such a file into a data frame yourself"
)
_PYTHON = Terms(
    "X",
    "kinds",
    "kinds=",
    "make it NaN, or mask it,",
    _MASK_HINT,
    _FLAGS_HINT,
    "where=",
    "bounds=",
    "groups=",
)
_COMMAND_LINE = Terms(
    "the table",
    "--kind",
    "--kind NAME=KIND",
    "pass it to --na",
    "",
    "",
    "[where] in --rules",
    "[bounds] in --rules",
    "--groups",
)
_TERMS = ContextVar("terms", default=_PYTHON)
terms = _TERMS.get


@contextlib.contextmanager
def command_line_terms() -> Iterator[None]:
    """Inside this block, messages name the command's flags in place of the library's arguments."""
    token = _TERMS.set(_COMMAND_LINE)
    try:
        yield
    finally:
        _TERMS.reset(token)


def nothing_observed() -> ValueError:
    return ValueError(f"{terms().table} has no observed cell{terms().mask_hint}")


def diverged() -> ValueError:
    return ValueError(
        f"inference diverged: {terms().table} has values far from the training data's. "
        "Check its units and order"
    )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Points at the user's line, however deep in the package the cause was found."""
    frame, level, inside = sys._getframe(), 1, ("vadfast", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in inside:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
