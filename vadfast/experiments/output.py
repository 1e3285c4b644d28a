"""The three files that an experiment leaves: NAME.csv, NAME.md and NAME.png."""

import csv
from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

from ..io.atomic import replacing
from .job import Job, Record


def write_csv(job: Job, name: str, records: Sequence[Record]) -> None:
    with replacing(job.out / f"{name}.csv") as temporary, temporary.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for record in records for key in record}))
        writer.writeheader()
        writer.writerows(records)


def write_text(job: Job, name: str, *paragraphs: str) -> None:
    """Also printed."""
    text = "\n\n".join(paragraphs) + "\n"
    with replacing(job.out / f"{name}.md") as temporary:
        temporary.write_text(text, "utf-8")
    print(text)


def write_figure(job: Job, name: str, figure: Figure) -> None:
    with replacing(job.out / f"{name}.png") as temporary:
        figure.savefig(temporary, format="png", dpi=110, bbox_inches="tight")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """In Markdown."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
