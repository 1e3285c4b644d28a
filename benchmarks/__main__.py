"""Measures the manual's figures, stores them in benchmarks/results.json, and writes them into the manual."""

import argparse
import sys
from pathlib import Path

from .gpu.page import read_report
from .harness import manual, results
from .harness.pages import PARTS, SLOW_PARTS
from .harness.running import measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of the real tables; without it, nothing is run")
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=PARTS,
        default=[name for name in PARTS if name not in SLOW_PARTS],
        metavar="PART",
        help=f"of {', '.join(PARTS)}; by default all but {', '.join(SLOW_PARTS)}",
    )
    parser.add_argument("--gpu-report", type=Path, help="stores the figures of a report from `make gpu`")
    options = parser.parse_args()
    if options.data and not options.data.is_dir():
        parser.error(f"there is no folder {options.data}")
    if options.gpu_report:
        results.store("gpu", read_report(options.gpu_report.read_text("utf-8")))
    parts = {name: part for name, part in PARTS.items() if name in options.parts}
    if options.data and (failed := measure(parts, options.data.resolve())):
        sys.exit(
            f"These failed, with the errors above: {', '.join(failed)}. The rest is kept for the next run."
        )
    if lacking := [name for name in (*PARTS, "gpu") if name not in results.load()]:
        sys.exit(f"The pages are not written, since the results lack {', '.join(lacking)}")
    manual.rewrite(results.load())


if __name__ == "__main__":
    main()
