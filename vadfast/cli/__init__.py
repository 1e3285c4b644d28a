"""The `vadfast` command. docs/reference/command-line.md is its manual."""

from .entry import main

__all__ = ["main"]
