"""Where the `vadfast` command starts. It imports nothing slow until it can answer Ctrl-C."""

import io
import os
import signal
import sys
from typing import NoReturn


def main() -> int:
    usual = signal.getsignal(signal.SIGINT)
    if usual != signal.SIG_IGN:  # as it is in a shell's background job
        signal.signal(signal.SIGINT, _leave)
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's code page lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    from . import cli

    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # which removes partial files
    try:
        signal.signal(signal.SIGINT, usual)
        return cli.main()
    except KeyboardInterrupt:  # while the arguments are parsed
        _leave()


def _leave(*_: object) -> NoReturn:
    """No file is open yet. An exception would not do: a library's import can swallow it, or abort on it."""
    os.write(2, b"vadfast: error: interrupted\n")
    os._exit(130)


if __name__ == "__main__":
    sys.exit(main())
