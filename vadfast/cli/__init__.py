"""The `vadfast` command. docs/cli.md is its manual."""

from .entry import main

__all__ = ["main"]
