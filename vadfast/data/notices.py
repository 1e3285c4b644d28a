"""Warnings about a user's table, with classes that callers can filter by."""

import sys
import warnings


class PassthroughWarning(UserWarning):
    """Some columns are not modelled, and come back as they are."""


class UnseenCategoryWarning(UserWarning):
    """New rows hold a category that training did not."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Points at the user's line, however deep in the package the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "vadfast":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
