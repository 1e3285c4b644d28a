"""What each command does, in a function of the command's name."""

import contextlib
import resource
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from .. import experiments
from ..fitting import fit as fit_model
from ..interface import Model, fill_files
from ..io.base import File
from ..io.formats import numbered
from ..io.options import ReadOptions
from ..io.outputs import check_outputs, saving
from ..io.readers import read
from ..io.writers import check_holds, written_suffix
from ..loading import load_generator
from ..report import Report
from ..report.markup import count
from ..runtime import choose_device, progress_bar
from ..training.checkpoint import reserved
from .doctor import diagnosis
from .parser import VERSION, printable
from .summary import column_lines

_OTHER_FILES = 128


def impute(args: Namespace) -> None:
    if args.model and (args.kind or args.effort or args.checkpoint):
        raise ValueError("--kind, --effort and --checkpoint belong to a fit, so they cannot go with --model")
    suffix, digits = written_suffix(args.output), max(2, len(str(args.draws)))
    numbers = (f"{draw + 1:0{digits}}" for draw in range(args.draws or 0))
    outputs = [numbered(args.output, number) for number in numbers] or [args.output]
    _check_paths(args, outputs)
    _allow_open_files(2 * len(outputs))
    model = load_generator(args.model, device=args.device) if args.model else None
    source = _read(args, model)
    check_holds(suffix, source)
    model = model or _fitted(source, args)
    report = model.report(source) if args.report else None  # while the input is as it was
    counts = fill_files(model, source, outputs, args.seed if args.draws else None)
    _save(report, args.report)
    filled = [before - after for before, after in zip(counts.before, counts.after, strict=True)]
    wrote = f"{outputs[0]}" + f" to {outputs[-1].name}" * (len(outputs) > 1)
    last = f"Filled {sum(filled):,} of {sum(counts.before):,} gaps in {count(source.rows, 'row')}"
    lines = column_lines(model, source.schema.names, {"filled": filled, "left": counts.after})
    print(*lines, printable(f"{last}, and wrote {wrote}"), sep="\n", file=sys.stderr)


def fit(args: Namespace) -> None:
    _check_paths(args, [], args.output)
    source = _read(args, None)
    model = _fitted(source, args)
    _save(model, args.output)
    _save(model.report(source) if args.report else None, args.report)
    last = f"Fitted {count(source.rows, 'row')}, and wrote {args.output}"
    lines = column_lines(model, source.schema.names, {"gaps": source.gap_counts()})
    print(*lines, printable(last), sep="\n", file=sys.stderr)


def doctor(args: Namespace) -> None:
    print(VERSION)
    for line in diagnosis():
        print(printable(line), flush=True)


def reproduce(args: Namespace) -> None:
    if args.quick and args.full:
        raise ValueError("--quick and --full cannot go together")
    choose_device(args.device)  # refuses a wrong one before any work
    output = args.output or Path("reproduction-quick" if args.quick else "reproduction")
    job = experiments.Job(output, args.data, args.quick, args.seed, args.full, args.epochs, args.device)
    experiments.run(args.name, job)
    print(printable(f"Wrote the tables, plots and CSV files to {output}"), file=sys.stderr)


def _check_paths(args: Namespace, tables: list[Path], model: Path | None = None) -> None:
    """A file may serve one purpose only, except that a filled table may replace the input."""
    others = [path for path in (model, args.report, args.checkpoint) if path]
    check_outputs([*tables, *others], args.input)
    used = {args.model.resolve()} if args.model else set()
    for path in (*tables, *others):
        if path.resolve() in used or (path in others and path.resolve() == args.input.resolve()):
            raise ValueError(f"cannot write {path}: the command uses that file for something else")
        used.add(path.resolve())
    if args.checkpoint:
        with reserved(args.checkpoint):  # so that a busy one is refused before the input is read
            pass


def _read(args: Namespace, model: Model | None) -> File:
    flags = {field.name: getattr(args, field.name) for field in fields(ReadOptions) if field.name in args}
    options = ReadOptions(**flags, kinds=dict(args.kind), schema=model.schema if model else None)
    with progress_bar("read", None) as show:
        return read(args.input, options, show)


def _fitted(source: File, args: Namespace) -> Model:
    kinds, effort = dict(args.kind), args.effort or "balanced"
    return fit_model(
        source, kinds=kinds, effort=effort, seed=args.seed, device=args.device, checkpoint=args.checkpoint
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
