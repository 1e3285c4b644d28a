"""What each command does, in a function of the command's name."""

import contextlib
import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from .. import experiments
from ..data.table import Filling
from ..fitting import fit as fit_model
from ..interface import Model, fill_files, suggestions_for
from ..io.base import File
from ..io.formats import numbered
from ..io.options import ReadOptions
from ..io.outputs import check_outputs, saving
from ..io.readers import read
from ..io.stacked import StackedFile
from ..io.writers import check_holds, written_suffix
from ..loading import load_generator
from ..report import Report
from ..report.markup import count
from ..runtime import choose_device, progress_bar
from ..sources.file import FileSource, GapCounts
from ..sources.schema_inference import place_of
from ..training.checkpoint import reserved
from .doctor import diagnosis
from .parser import VERSION, printable
from .rules import read_rules
from .summary import column_lines

_OTHER_FILES = 128
_FIT_FLAGS = ("kind", "effort", "checkpoint", "rules", "groups", "time")


def impute(args: Namespace) -> None:
    if args.model and (given := [f"--{name}" for name in _FIT_FLAGS if getattr(args, name)]):
        raise ValueError(f"{' and '.join(given)} cannot go with --model, since such flags belong to a fit")
    if (args.long or args.shift) and not args.draws:
        raise ValueError("--long and --shift need --draws")
    written_suffix(args.output)
    digits = max(2, len(str(args.draws)))
    numbers = (f"{draw + 1:0{digits}}" for draw in range(0 if args.long else args.draws or 0))
    outputs = [numbered(args.output, number) for number in numbers] or [args.output]
    _check_paths(args, outputs)
    _allow_open_files(2 * len(outputs))
    options = _fit_options(args)
    model = load_generator(args.model, device=args.device) if args.model else None
    source = _read(args, model)
    check_holds(outputs, StackedFile(source, args.draws) if args.long else source)
    for name, _ in args.shift:
        place_of(FileSource(source), name, "--shift")  # refuses a wrong name before the fit
    model = model or fit_model(source, **options)
    # These two come while the input is as it was.
    report, advice = model.report(source) if args.report else None, _advice(model, source, args)

    def save(rows: FileSource, filling: Filling) -> GapCounts:
        return rows.save_stacked(args.output, filling) if args.long else rows.save_copies(outputs, filling)

    counts = fill_files(model, source, save, args.draws, args.seed, dict(args.shift))
    _save(report, args.report)
    filled = [before - after for before, after in zip(counts.before, counts.after, strict=True)]
    wrote = f"{outputs[0]}" + f" to {outputs[-1].name}" * (len(outputs) > 1)
    last = f"Filled {sum(filled):,} of {sum(counts.before):,} gaps in {count(source.rows, 'row')}"
    lines = column_lines(model, source.schema.names, {"filled": filled, "left": counts.after})
    print(*lines, *advice, printable(f"{last}, and wrote {wrote}"), sep="\n", file=sys.stderr)


def fit(args: Namespace) -> None:
    _check_paths(args, [], args.output)
    options, source = _fit_options(args), _read(args, None)
    model = fit_model(source, **options)
    _save(model, args.output)
    _save(model.report(source) if args.report else None, args.report)
    advice = _advice(model, source, args)
    last = f"Fitted {count(source.rows, 'row')}, and wrote {args.output}"
    lines = column_lines(model, source.schema.names, {"gaps": source.gap_counts()})
    print(*lines, *advice, printable(last), sep="\n", file=sys.stderr)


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
    used = {path.resolve() for path in (args.model, args.rules) if path}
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


def _fit_options(args: Namespace) -> dict[str, Any]:
    """A flag takes the place of the same entry in the file of rules."""
    flags = {
        name: getattr(args, name) for name in ("groups", "time", "effort", "seed", "device", "checkpoint")
    }
    given = {name: value for name, value in flags.items() if value is not None}
    return (read_rules(args.rules) if args.rules else {}) | given | {"kinds": dict(args.kind)}


def _advice(model: Model, source: File, args: Namespace) -> list[str]:
    return [] if args.quiet else [printable(f"Note: {line}") for line in suggestions_for(model, source)]


def _save(result: Model | Report | None, path: Path) -> None:
    if result:
        with saving(path):
            result.save(path)


def _allow_open_files(wanted: int) -> None:
    """All draws are written at once, and some systems start a process with room for only 256 files."""
    # Windows has no such module, and room for 8,192. Past the hard limit, opening a file will say so.
    with contextlib.suppress(ImportError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # type: ignore[attr-defined, unused-ignore]
        if 0 <= soft < wanted + _OTHER_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted + _OTHER_FILES, hard))  # type: ignore[attr-defined, unused-ignore]
