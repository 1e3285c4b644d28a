"""The `vadfast` command. docs/guide/command-line.md is its manual."""

from .entry import main

__all__ = ["main"]
