"""What each command does, in a function of the command's name."""

import sys
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from .. import experiments
from ..data.table import Filling
from ..fitting import fit as fit_model
from ..interface import Model
from ..interface.reporting import suggestions_for
from ..io.base import File
from ..io.formats import numbered
from ..io.options import ReadOptions
from ..io.outputs import check_outputs
from ..io.readers import read
from ..io.stacked import StackedFile
from ..io.writers import check_holds, written_suffix
from ..loading import load_generator
from ..progress import progress_bar
from ..report.markup import count
from ..runtime import choose_device
from ..sources.file import FileSource, GapCounts
from ..sources.schema_inference import place_of
from ..training.checkpoint import reserved
from .doctor import diagnosis
from .parser import VERSION, printable
from .rules import read_rules
from .summary import column_lines, rule_lines

_MOST_DRAWS, _OTHER_FILES, _OPEN_ON_WINDOWS = 100_000, 64, 8192
_FIT_FLAGS = ("kind", "effort", "checkpoint", "rules", "no_find_rules", "groups", "time", "analysis")


def impute(args: Namespace) -> None:
    if args.model and (
        given := [f"--{name}".replace("_", "-") for name in _FIT_FLAGS if getattr(args, name)]
    ):
        raise ValueError(f"{' and '.join(given)} cannot go with --model, since such flags belong to a fit")
    if (args.long or args.shift or args.reference) and not args.draws:
        raise ValueError("--long, --shift and --reference need --draws")
    outputs = _table_paths(args)
    _check_paths(args, outputs)
    options = _fit_options(args)
    model = load_generator(args.model, device=args.device) if args.model else None
    source = _read(args, model)
    check_holds(outputs, source)
    if args.long:
        check_holds(outputs, StackedFile(source, args.draws))
    for name, _ in args.shift:
        place_of(FileSource(source), name, "--shift")  # refuses a wrong name before the fit
    if args.reference:
        place_of(FileSource(source), args.reference[0], "--reference")
    model = model or fit_model(source, **options)
    # These two come while the input is as it was.
    report, advice = model.report(source) if args.report else None, _advice(model, source, args)

    def save(rows: FileSource, filling: Filling) -> GapCounts:
        return rows.save_stacked(args.output, filling) if args.long else rows.save_copies(outputs, filling)

    if args.draws:
        reference = dict([args.reference]) if args.reference else None
        counts = model._runner.draw(source, None, args.draws, args.seed, 0, dict(args.shift), reference, save)
    else:
        counts = model._runner.impute(source, None, save)
    if report:
        report.save(args.report)
    filled = [before - after for before, after in zip(counts.before, counts.after, strict=True)]
    wrote = f"{outputs[0]}" + f" to {outputs[-1].name}" * (len(outputs) > 1)
    last = f"Filled {sum(filled):,} of {sum(counts.before):,} gaps in {count(source.rows, 'row')}"
    lines = column_lines(model, source.schema.names, {"filled": filled, "left": counts.after})
    print(
        *lines,
        *rule_lines(model),
        *advice,
        printable(f"{last}, and wrote {wrote}"),
        sep="\n",
        file=sys.stderr,
    )


def fit(args: Namespace) -> None:
    _check_paths(args, [], args.output)
    options, source = _fit_options(args), _read(args, None)
    model = fit_model(source, **options)
    model.save(args.output)
    if args.report:
        model.report(source).save(args.report)
    advice = _advice(model, source, args)
    last = f"Fitted {count(source.rows, 'row')}, and wrote {args.output}"
    lines = column_lines(model, source.schema.names, {"gaps": source.gap_counts()})
    print(*lines, *rule_lines(model), *advice, printable(last), sep="\n", file=sys.stderr)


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


def _table_paths(args: Namespace) -> list[Path]:
    written_suffix(args.output)  # refuses a wrong one before the input is read
    draws = args.draws or 0
    if draws > _MOST_DRAWS:
        raise ValueError(f"--draws can be at most {_MOST_DRAWS:,}, and that many need --long")
    if args.long or not draws:
        return [args.output]
    if not _allow_open_files(draws + _OTHER_FILES):
        raise ValueError(f"--draws {draws} needs more open files than this system allows; pass --long")
    digits = max(2, len(str(draws)))
    return [numbered(args.output, f"{draw + 1:0{digits}}") for draw in range(draws)]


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
        name: getattr(args, name)
        for name in ("groups", "time", "analysis", "effort", "seed", "device", "checkpoint")
    }
    given = {name: value for name, value in flags.items() if value is not None}
    return (
        (read_rules(args.rules) if args.rules else {})
        | given
        | {"kinds": dict(args.kind), "find_rules": not args.no_find_rules}
    )


def _advice(model: Model, source: File, args: Namespace) -> list[str]:
    lines = [] if args.quiet else suggestions_for(model._runner, source)
    return [printable(f"Note: {line}") for line in lines]


def _allow_open_files(wanted: int) -> bool:
    """All draws are written at once, and some systems start a process with room for only 256 files."""
    try:
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # type: ignore[attr-defined, unused-ignore]
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))  # type: ignore[attr-defined, unused-ignore]
    except ImportError:
        return wanted <= _OPEN_ON_WINDOWS
    except ValueError:
        return False
    return True
