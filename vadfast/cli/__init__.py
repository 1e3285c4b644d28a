"""The `vadfast` command. docs/cli.md is its manual."""

import argparse
import contextlib
import io
import re
import resource
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from .. import experiments
from .. import io as files
from ..data.schema import KINDS
from ..fitting import fit
from ..interface import Model, fill_files
from ..io.outputs import check_outputs, check_outside, saving
from ..loading import load_generator
from ..model.settings import EFFORTS
from ..report import Report
from ..report.markup import count
from ..runtime import choose_device, progress_bar
from .doctor import diagnosis
from .summary import column_lines

# Written out, since a checkout that is run in place has no metadata. A test holds it to pyproject.toml.
_VERSION = "vadfast 0.1.0"
_OTHER_FILES = 128
# The library's messages name its arguments.
_IN_FLAGS = {
    r"\bkinds=": "--kind NAME=KIND",
    r"^kinds\b|(?<=set by )kinds": "--kind",
    r"(?:^|(?<=, but )|(?<=: ))X(?= (?:has|is|lacks) )": "the table",
    r"\. If you gave a mask.*": "",
    r"make it NaN, or mask it,": "pass it to --na",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a fault in a file, 130 if interrupted. Wrong usage exits with 2."""
    args = _parser().parse_args(list(_joined(sys.argv[1:] if argv is None else argv)))
    stderr = sys.stderr

    def say(label: str, message: object) -> None:
        print(f"vadfast: {label}: {_plain(str(message))}", file=stderr)

    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO() if args.quiet else stderr):
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            args.run(args)
    except KeyboardInterrupt:
        say("error", "interrupted")
        return 130
    except OSError as error:
        say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except (ValueError, TypeError, RuntimeError, MemoryError) as error:
        say("error", str(error) or "out of memory")
        return 1
    return 0


def _impute(args: argparse.Namespace) -> None:
    if args.model and (args.kind or args.effort or args.checkpoint):
        raise ValueError("--kind, --effort and --checkpoint belong to a fit, so they cannot go with --model")
    files.suffix_of(args.output)
    digits = max(2, len(str(args.draws)))
    numbered = (f"{args.output.stem}-{draw + 1:0{digits}}" for draw in range(args.draws or 0))
    outputs = [args.output.with_stem(stem) for stem in numbered] or [args.output]
    check_outputs(outputs, spared=[args.model])
    check_outputs([args.report], spared=[args.model, args.input, *outputs])
    check_outputs([args.checkpoint], spared=[args.input, args.report, *outputs])
    check_outside([*outputs, args.report, args.checkpoint], args.input)
    _allow_open_files(2 * len(outputs))
    model = load_generator(args.model, device=args.device) if args.model else None
    source = _read(args, model)
    files.check_holds(args.output, source)
    model = model or _fitted(source, args)
    report = model.report(source) if args.report else None  # while the input is as it was
    counts = fill_files(model, source, outputs, args.seed if args.draws else None)
    _save(report, args.report)
    gaps, left = sum(counts.before), sum(counts.after)
    wrote = f"{outputs[0]}" + f" to {outputs[-1].name}" * (len(outputs) > 1)
    last = f"Filled {gaps - left:,} of {gaps:,} gaps in {count(source.rows, 'row')}, and wrote {wrote}"
    lines = column_lines(model, source.schema.names, counts.before, counts.after)
    print(*lines, _printable(last), sep="\n", file=sys.stderr)


def _fit(args: argparse.Namespace) -> None:
    check_outputs([args.output], spared=[args.input])
    check_outputs([args.report], spared=[args.input, args.output])
    check_outputs([args.checkpoint], spared=[args.input, args.report, args.output])
    check_outside([args.output, args.report, args.checkpoint], args.input)
    source = _read(args, None)
    model = _fitted(source, args)
    _save(model, args.output)
    _save(model.report(source) if args.report else None, args.report)
    last = f"Fitted {count(source.rows, 'row')}, and wrote {args.output}"
    lines = column_lines(model, source.schema.names, source.gap_counts())
    print(*lines, _printable(last), sep="\n", file=sys.stderr)


def _doctor(args: argparse.Namespace) -> None:
    print(_VERSION)
    for line in diagnosis():
        print(_printable(line), flush=True)


def _reproduce(args: argparse.Namespace) -> None:
    from ..experiments.job import Job

    if args.quick and args.full:
        raise ValueError("--quick and --full cannot go together")
    choose_device(args.device, "auto", torch.device("cpu"))
    output = args.output or Path("reproduction-quick" if args.quick else "reproduction")
    job = Job(output, args.data, args.quick, args.seed, args.full, args.epochs, args.device)
    experiments.run(args.name, job)
    print(_printable(f"Wrote the tables, plots and CSV files to {output}"), file=sys.stderr)


def _read(args: argparse.Namespace, model: Model | None) -> files.File:
    options = files.Options(
        na=args.na,
        not_na=args.not_na,
        kinds=dict(args.kind),
        schema=model.schema if model else None,
        encoding=args.encoding,
        delimiter=args.delimiter,
        decimal=args.decimal,
        date_formats=args.date_format,
        skip=args.skip,
        header=not args.no_header,
    )
    with progress_bar("read", None) as show:
        return files.read(args.input, options, show)


def _fitted(source: files.File, args: argparse.Namespace) -> Model:
    effort = args.effort or "balanced"
    return fit(
        source,
        kinds=dict(args.kind),
        effort=effort,
        seed=args.seed,
        device=args.device,
        checkpoint=args.checkpoint,
    )


def _save(result: Model | Report | None, path: Path) -> None:
    if result:
        with saving(path):
            result.save(path)


def _allow_open_files(wanted: int) -> None:
    """All draws are written at once, and some systems start a process with room for only 256 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted + _OTHER_FILES:
        with contextlib.suppress(ValueError):  # past the hard limit, opening a file will say so
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted + _OTHER_FILES, hard))


def _plain(message: str) -> str:
    for pattern, flag in _IN_FLAGS.items():
        message = re.sub(pattern, flag, message)
    return _printable(message)


def _printable(text: str) -> str:
    """One line, in which no name can steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _joined(argv: Sequence[str]) -> Iterator[str]:
    """argparse would take the value in `--na -200,0` for a flag."""
    words = iter(argv)
    for word in words:
        value = next(words, None) if word in ("--na", "--not-na") else None
        yield word if value is None else f"{word}={value}"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vadfast: error: {_printable(message)} (see {self.prog} --help)\n")


def _at_least(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} up, not {text!r}")
        return int(text)

    return convert


def _kind(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in KINDS:
        raise argparse.ArgumentTypeError(f"must be NAME=KIND, where KIND is one of {', '.join(KINDS)}")
    return name, kind


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError("must be one ASCII character other than a quote, or the word tab")
    return text


def _parser() -> argparse.ArgumentParser:
    # Without abbreviations, a new flag can never break an old script.
    parser = _Parser(prog="vadfast", description="Fill the gaps in a table.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=_VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[argparse.Namespace], None], purpose: str
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=purpose, description=f"{purpose.capitalize()}.", allow_abbrev=False
        )
        sub.set_defaults(run=run, quiet=False)
        return sub

    impute = command("impute", _impute, "write a table with its gaps filled")
    _add_shared(impute, "OUT", "the filled table; its suffix picks the format")
    impute.add_argument("--model", type=Path, metavar="FILE", help="use a saved model, and fit none")
    impute.add_argument(
        "--draws", type=_at_least(1), metavar="N", help="multiple imputation: write OUT-01 to OUT-N"
    )
    _add_shared(command("fit", _fit, "fit a model and save it"), "MODEL", "the model's file")
    command("doctor", _doctor, "say which backends work here")
    _add_experiment(command("reproduce", _reproduce, "run an experiment from the papers"))
    return parser


def _add_experiment(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, [*experiments.DRIVERS, "all"]
    add("name", choices=names, metavar="NAME", help=f"one of {', '.join(names)}")
    add("--data", type=Path, metavar="DIR", help="the folder of the data sets' .npz files")
    add("-o", "--output", type=Path, metavar="DIR", help="a rerun resumes from it (default: reproduction)")
    add("--quick", action="store_true", help="a few seconds on a few rows, to see that it runs")
    add("--full", action="store_true", help="every ratio, and the whole grid at each: days on a CPU")
    add("--epochs", type=_at_least(1), metavar="N", help="for the paper's VAD and VAE")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="of data, gaps and models (default: 0)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: cpu)")


def _add_shared(parser: argparse.ArgumentParser, output: str, output_help: str) -> None:
    add = parser.add_argument
    add(
        "input",
        type=Path,
        metavar="IN",
        help="a .csv, .tsv, .txt, .parquet or .npy file, or a folder of Parquet files",
    )
    add("-o", "--output", type=Path, required=True, metavar=output, help=output_help)
    add("--na", action="append", default=[], metavar="VALUE", help="also marks a gap; repeatable")
    kinds = f"one of {', '.join(KINDS)}; repeatable"
    add("--kind", type=_kind, action="append", default=[], metavar="NAME=KIND", help=kinds)
    add("--report", type=Path, metavar="FILE", help="also write an HTML report")
    add("--checkpoint", type=Path, metavar="FILE", help="save the fit as it goes; a rerun resumes from it")
    add("--effort", choices=EFFORTS, help="time against accuracy (default: balanced)")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="of the fit and the draws (default: 0)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: cpu)")
    add("-q", "--quiet", action="store_true", help="print only warnings and errors")

    add = parser.add_argument_group("for text files that can be read in more than one way").add_argument
    add("--encoding", default="utf-8", metavar="NAME", help="such as cp1252 or utf-16 (default: utf-8)")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="between cells: a character, or tab")
    add("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma")
    add(
        "--date-format", action="append", default=[], metavar="FORMAT", help="such as %%d/%%m/%%Y; repeatable"
    )
    add("--not-na", action="append", default=[], metavar="VALUE", help="real text, not a gap; repeatable")
    add("--skip", type=_at_least(0), metavar="N", help="the number of lines above the header")
    add("--no-header", action="store_true", help="the first row is data; columns are named 0, 1, ...")
