"""The command line's arguments."""

import argparse
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from .. import __version__
from ..data.schema import KINDS
from ..experiments import DRIVERS
from ..model.settings import EFFORTS

VERSION = f"vadfast {__version__}"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The arguments, with the command's name as `command`. Nothing is run, and wrong usage exits with 2.

    >>> from vadfast.cli.parser import parse
    >>> args = parse(["impute", "survey.csv", "-o", "filled.csv", "--na", "-200"])
    >>> args.command, args.na
    ('impute', ['-200'])
    """
    # Without abbreviations, a new flag can never break an old script.
    parser = _Parser(prog="vadfast", description="Fill the gaps in a table.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=VERSION)
    parser.set_defaults(quiet=False, model=None)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        description = f"{purpose.capitalize()}."
        return commands.add_parser(name, help=purpose, description=description, allow_abbrev=False)

    impute = command("impute", "write a table with its gaps filled")
    _add_table_flags(impute, "OUT", "the filled table; its suffix picks the format")
    add = impute.add_argument
    add("--model", type=Path, metavar="FILE", help="use a saved model, and fit none")
    add("--draws", type=_at_least(1), metavar="N", help="multiple imputation: write OUT-01 to OUT-N")
    add("--long", action="store_true", help="write the table and its draws to one file, as R's mice reads")
    shift = "add AMOUNT, a number or an expression, to a column's drawn gaps; repeatable"
    add("--shift", type=_shift, action="append", default=[], metavar="NAME=AMOUNT", help=shift)
    add("--reference", type=_reference, metavar="NAME=ARM", help="draw gaps as if in that arm of a trial")
    _add_table_flags(command("fit", "fit a model and save it"), "MODEL", "the model's file")
    command("doctor", "say which backends work here")
    _add_experiment_flags(command("reproduce", "run an experiment from the papers"))
    return parser.parse_args(list(_joined(argv)))


def printable(text: str) -> str:
    """One line, in which no name can steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _add_table_flags(parser: argparse.ArgumentParser, output: str, output_help: str) -> None:
    add, repeatable = parser.add_argument, partial(parser.add_argument, action="append", default=[])
    formats = "a CSV (also .gz), Parquet, Excel, Stata, SPSS, SAS or .npy file, or a Parquet folder"
    add("input", type=Path, metavar="IN", help=formats)
    add("-o", "--output", type=Path, required=True, metavar=output, help=output_help)
    add("--sheet", metavar="NAME", help="of a workbook (default: the first)")
    repeatable("--na", metavar="VALUE", help="also marks a gap; repeatable")
    repeatable("--kind", type=_kind, metavar="NAME=KIND", help=f"one of {', '.join(KINDS)}; repeatable")
    add("--rules", type=Path, metavar="FILE", help="a TOML file with [where], [derived] and [bounds]")
    add("--no-find-rules", action="store_true", help="keep no rule that you did not give")
    groups = "the column that says which rows belong together; repeat it for nested levels, outermost first"
    add("--groups", action="append", metavar="NAME", help=groups)
    add("--time", metavar="NAME", help="the column that puts the rows in order")
    add("--analysis", action="append", metavar="FORMULA", help="keep its terms in the draws; repeatable")
    add("--report", type=Path, metavar="FILE", help="also write an HTML report")
    add("--checkpoint", type=Path, metavar="FILE", help="save the fit as it goes; a rerun resumes from it")
    add("--effort", choices=EFFORTS, help="time against accuracy (default: balanced)")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="of the fit and the draws (default: 0)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: cpu)")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")

    add = parser.add_argument_group("for text files that can be read in more than one way").add_argument
    repeatable = partial(add, action="append", default=[])
    add("--encoding", metavar="NAME", help="such as cp1252 or utf-16 (default: utf-8)")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="between cells: a character, or tab")
    add("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma")
    repeatable("--date-format", dest="date_formats", metavar="FORMAT", help="such as %%d/%%m/%%Y; repeatable")
    repeatable("--not-na", metavar="VALUE", help="real text, not a gap; repeatable")
    add("--skip", type=_at_least(0), metavar="N", help="the number of lines above the header")
    no_header = "the first row is data; columns are named 0, 1, ..."
    add("--no-header", dest="header", action="store_false", help=no_header)
    add("--label-rows", type=_at_least(0), metavar="N", help="rows of labels or units under the header")
    add("--summary-rows", type=_at_least(0), metavar="N", help="rows of totals or notes at the bottom")
    add("--first-year", type=_year, metavar="YEAR", help="the earliest two-digit year (default: 1969)")


def _add_experiment_flags(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, [*DRIVERS, "all"]
    add("name", choices=names, metavar="NAME", help=f"one of {', '.join(names)}")
    add("--data", type=Path, metavar="DIR", help="the folder of the data sets' .npz files")
    add("-o", "--output", type=Path, metavar="DIR", help="a rerun resumes from it (default: reproduction)")
    add("--quick", action="store_true", help="a few seconds on a few rows, to see that it runs")
    add("--full", action="store_true", help="every ratio, and the whole grid at each: days on a CPU")
    add("--epochs", type=_at_least(1), metavar="N", help="for the paper's VAD and VAE")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="of data, gaps and models (default: 0)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: cpu)")


def _joined(argv: Sequence[str]) -> Iterator[str]:
    """argparse would take the value in `--na -200,0` for a flag."""
    words = iter(argv)
    for word in words:
        value = next(words, None) if word in ("--na", "--not-na") else None
        yield word if value is None else f"{word}={value}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vadfast: error: {printable(message)} (see {self.prog} --help)\n")


def _at_least(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} up, not {text!r}")
        return int(text)

    return convert


def _year(text: str) -> int:
    if not (text.isdecimal() and 1000 <= int(text) <= 9900):
        raise argparse.ArgumentTypeError(f"must be a year of four digits, such as 1930, not {text!r}")
    return int(text)


def _kind(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in KINDS:
        raise argparse.ArgumentTypeError(f"must be NAME=KIND, where KIND is one of {', '.join(KINDS)}")
    return name, kind


def _shift(text: str) -> tuple[str, float | str]:
    """A name may hold an equals sign if the amount is a number, and an expression may hold several."""
    name, _, amount = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name and not re.search(r"=.*[=<>!]$", name):
            return name, float(amount)
    name, _, amount = text.partition("=")
    if not (name and amount):
        raise argparse.ArgumentTypeError("must be NAME=AMOUNT, such as income=-5000")
    return name, amount


def _reference(text: str) -> tuple[str, str]:
    name, _, arm = text.partition("=")
    if not (name and arm):
        raise argparse.ArgumentTypeError("must be NAME=ARM, such as arm=placebo")
    return name, arm


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError("must be one ASCII character other than a quote, or the word tab")
    return text
