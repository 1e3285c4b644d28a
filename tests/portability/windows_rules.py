"""Importing this makes Linux as strict as Windows, for the rest of the process.

The POSIX names are hidden from vadfast alone, since other packages' builds for Linux depend on them.
"""

import builtins
import errno
import os
import sys
import types
import warnings
from pathlib import Path

import psutil
import pyreadstat

MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
# A name is hidden if it begins with one of these.
NAMES = {
    "os": (
        *("chown", "fchown", "fdatasync", "fork", "getegid", "geteuid", "getgid", "getloadavg", "getuid"),
        *(
            "killpg",
            "lockf",
            "mkfifo",
            "nice",
            "O_CLOEXEC",
            "O_DIRECT",
            "O_NO",
            "pathconf",
            "posix_",
            "pread",
        ),
        *("pwrite", "register_at_fork", "sched_", "sendfile", "setsid", "statvfs", "sysconf", "uname"),
    ),
    "signal": (
        *("alarm", "pause", "pthread_", "setitimer", "SIGALRM", "SIGCHLD", "SIGHUP", "SIGKILL", "SIGPIPE"),
        *("SIGQUIT", "SIGUSR", "SIGXCPU"),
    ),
    "mmap": ("MADV_", "MAP_", "PROT_"),
    "time": ("clock_", "CLOCK_", "tzset"),
}
_import = builtins.__import__


class Reduced(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith(NAMES[self.__name__]):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on Windows")
        return getattr(sys.modules[self.__name__], name)


def import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0):
    module = _import(name, globals, locals, fromlist, level)
    if level or not (globals or {}).get("__name__", "").startswith("vadfast"):
        return module
    if name in MODULES:
        raise ModuleNotFoundError(f"No module named {name!r} on Windows", name=name)
    return Reduced(name) if name in NAMES else module


def refuse_if_held(*paths):
    held = {file.path for file in psutil.Process().open_files()}
    held |= {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text("utf-8").splitlines()}
    for path in map(os.path.realpath, paths):
        if path in held and not path.endswith(".lock"):  # filelock has other code for Windows
            raise PermissionError(errno.EACCES, "The file is being used by another process", path)


def audit(event, arguments):
    if event in ("os.rename", "os.remove"):
        refuse_if_held(*arguments[: 2 if event == "os.rename" else 1])
    assert event != "os.fork", "Windows cannot fork"


def alone(write):
    """pyreadstat opens a file for writing only if nothing else has it open."""
    return lambda frame, path, **options: (refuse_if_held(path), write(frame, path, **options))[1]


builtins.__import__ = import_as_on_windows
sys.addaudithook(audit)
pyreadstat.write_dta, pyreadstat.write_sav = alone(pyreadstat.write_dta), alone(pyreadstat.write_sav)
warnings.filterwarnings("error", category=EncodingWarning, module="vadfast")
