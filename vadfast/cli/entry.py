"""Runs a command, and prints each warning or error as one line."""

import contextlib
import io
import sys
import warnings
from collections.abc import Sequence

from ..data.notices import command_line_terms
from . import commands
from .parser import parse, printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, with the process's own arguments unless `argv` is given.

    Returns the exit status: 0, or 1 for a fault in a file, or 130 if interrupted. Wrong usage exits with 2.

    >>> from pathlib import Path
    >>> from vadfast.cli import main
    >>> _ = Path("sizes.csv").write_text("width,height\\n1,2\\n3\\n")
    >>> main(["impute", "sizes.csv", "-o", "filled.csv"])  # the last row lacks a cell
    1
    """
    args, stderr = parse(sys.argv[1:] if argv is None else argv), sys.stderr

    def say(label: str, message: object) -> None:
        print(f"vadfast: {label}: {printable(str(message))}", file=stderr)

    shown = io.StringIO() if args.quiet else stderr
    try:
        with command_line_terms(), warnings.catch_warnings(), contextlib.redirect_stderr(shown):
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            getattr(commands, args.command)(args)
    except KeyboardInterrupt:
        say("error", "interrupted")
        return 130
    except OSError as error:
        say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except (ValueError, TypeError, RuntimeError, MemoryError, ImportError) as error:
        say("error", str(error) or "out of memory")
        return 1
    return 0
