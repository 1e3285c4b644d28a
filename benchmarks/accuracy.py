"""Error and time of vadfast and its peers, run live on a folder of .npz tables that each hold `X`."""

import argparse
from pathlib import Path
from statistics import geometric_mean

from .imputers import PEERS, timed, with_effort
from .tables import SETS, find, hide, load, score, usual_rows

Results = dict[str, list[tuple[float, float]]]  # by method: each table's error and seconds


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, runs in results.items():
        if name == "column means":
            continue
        error, seconds = map(geometric_mean, zip(*runs, strict=True))
        axes.scatter(seconds, error, color="tab:gray" if name in PEERS else "tab:blue")
        axes.annotate(name, (seconds, error), xytext=(0, 7), textcoords="offset points", ha="center", size=9)
    axes.set(xscale="log", xlabel="seconds to fit and fill", ylabel="RMSE in standard deviations")
    axes.set_title(f"Geometric means over {len(runs)} tables (lower left is better)", size=10)
    axes.margins(0.15)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "tables", nargs="*", help=f"names without .npz, or the sets {', '.join(SETS)}; all by default"
    )
    parser.add_argument("--mechanism", choices=["mcar", "mar", "mnar"], default="mcar")
    parser.add_argument("--efforts", nargs="*", default=["fast", "balanced", "best"], help="of vadfast")
    peers = {name.lower().replace(" ", "-"): name for name in PEERS}
    parser.add_argument(
        "--peers", nargs="*", choices=peers, help="by default all, less the chained ones if a table is short"
    )
    parser.add_argument(
        "--rows", type=int, help="the most rows used of a table: 5,000, or 2,000 if wide, or 500 if short"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the hidden cells")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    try:
        paths = find(options.folder, options.tables)
    except FileNotFoundError as error:
        parser.error(str(error))
    if options.peers is None:
        short = any(path.stem in SETS["short"] for path in paths)  # too many columns for a model of each
        options.peers = [key for key in peers if not (short and key.startswith("chained"))]
    methods = {f"vadfast {effort}": with_effort(effort) for effort in options.efforts}
    methods |= {peers[key]: PEERS[peers[key]] for key in options.peers}
    results: Results = {name: [] for name in methods}

    def print_row(label: str, runs: list[tuple[float, ...]]) -> None:
        print(
            f"| {label} | " + " | ".join(f"{error:.3f} ({seconds:.1f} s)" for error, seconds in runs) + " |",
            flush=True,
        )

    print("| table | " + " | ".join(methods) + " |\n" + "|---" * (len(methods) + 1) + "|")
    for path in paths:
        truth = load(path, options.rows or usual_rows(path))
        partial = hide(truth, options.mechanism, seed=options.seed)
        for name, imputer in methods.items():
            filled, seconds = timed(imputer, partial)
            results[name].append((score(filled, truth, partial), seconds))
        print_row(f"{path.stem} {len(truth)} x {truth.shape[1]}", [runs[-1] for runs in results.values()])
    print_row(
        "geometric mean", [tuple(map(geometric_mean, zip(*runs, strict=True))) for runs in results.values()]
    )
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
