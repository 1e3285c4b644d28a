"""The sections that are mostly words and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data.schema import Column
from . import charts
from .axes import time_unit
from .markup import Markup, count, facts, figure, join, number, percent, short, table, tag
from .profile import COVERAGE_DRAWS, LEVELS, MOST_SHOWN, Profile

_MOST_LISTED = 1000
_Z_99 = 2.6  # A calibrated column stays within this many standard errors 99 times in 100.
# For numbers and then categories: the title, the baseline, and the keys of the two errors in the history.
_ERRORS = (
    ("Root mean squared error", "Filling the mean", "held_out_rmse", "column_mean_rmse"),
    ("Wrong categories", "Filling the mode", "held_out_error_rate", "column_mode_error_rate"),
)


def overview(profile: Profile) -> Markup:
    schema = profile.schema
    counts = dict(zip(schema.modelled, profile.gaps, strict=True))
    total = int(sum(counts.values()))
    rows: list[tuple[str, ...]] = []
    for place, column in enumerate(schema.columns[:_MOST_LISTED]):
        if place in counts:
            kind = f"category ({len(column.categories)})" if column.kind == "category" else column.kind
            share = counts[place] / profile.rows
            cells = f"{counts[place]:,}", percent(share), charts.bar(share, "imputed")
            rows.append((short(column.name), kind, *cells))
        else:
            rows.append((short(column.name), tag("span.note", "passed through"), "", "", ""))
    passed = [short(column.name) for place, column in enumerate(schema.columns) if place not in counts]
    notes = []
    if passed:
        names = ", ".join(passed[:20]) + f" and {len(passed) - 20:,} more" * (len(passed) > 20)
        notes.append(f"Passed through untouched, with any gaps left as they are and not counted: {names}.")
    if len(counts) > MOST_SHOWN:
        notes.append(f"The later sections show the {MOST_SHOWN} columns with most gaps.")
    if len(schema.columns) > _MOST_LISTED:
        notes.append(f"This table lists the first {_MOST_LISTED:,} columns.")
    return join(
        facts(
            rows=f"{profile.rows:,}",
            columns_modelled=f"{len(counts):,} of {len(schema.columns):,}",
            gaps=f"{total:,}",
            of_cells_missing=percent(total / profile.rows / len(counts)),
            of_rows_complete=percent(profile.complete_rows / profile.rows),
        ),
        *(tag("p", note) for note in notes),
        table({"Column": "name", "Kind": "text", "Gaps": "number", "Share": "number", "": "extra"}, rows),
    )


def rules(texts: Sequence[str]) -> Markup:
    unlisted = [tag("li", f"and {len(texts) - _MOST_LISTED:,} more")] * (len(texts) > _MOST_LISTED)
    text = "The fills and draws keep these. Any that you did not give held in every observed row of training."
    return join(tag("p", text), tag("ul", *(tag("li", each) for each in texts[:_MOST_LISTED]), *unlisted))


def pattern(profile: Profile) -> Markup:
    shown = profile.shown[profile.gaps[profile.shown] > 0]
    if not len(shown):
        return tag("p", "No modelled column has a gap.")
    names = [short(profile.columns[index].name) for index in shown]
    in_order, grouped = profile.bands[:, shown], profile.sorted_bands(shown)
    size = len(profile.uniform)
    sampled = f", for a sample of {size:,} rows" if size < profile.rows else ""
    return join(
        tag(
            "p",
            "Each strip runs through the rows, and is darker where more of the column's cells are missing. "
            "On the left, a block is a batch, wave or outage. On the right, rows with like gaps lie "
            f"together{sampled}: columns that line up go missing together, as skipped questions do.",
        ),
        table(
            {"Column": "name", "Rows in the table's order": "picture", "Rows grouped by pattern": "picture"},
            zip(names, map(charts.strip, in_order.T), map(charts.strip, grouped.T), strict=True),
        ),
    )


def training(history: Mapping[str, Any]) -> Markup:
    curves = {
        ("Training loss", "per row"): (np.arange(len(history["loss"])) + 1, history["loss"]),
        ("Held-out loss", "per cell"): (history["held_out_epoch"], history["held_out_loss"]),
    }
    figures = [
        figure(title, unit, charts.curve(np.array(epochs)[finite], np.array(losses)[finite], title))
        for (title, unit), (epochs, losses) in curves.items()
        if (finite := np.isfinite(losses)).any()
    ]
    held_out = (
        " The held-out loss is on observed cells that were hidden for part of the training, to choose how "
        "long to train, so the two curves can differ in length."
    )
    text = (
        "Lower is better. A sudden step down marks where training takes more samples. "
        "If the loss is still falling fast at the end, a higher effort may help."
    )
    return join(tag("p", text, held_out * (len(figures) > 1)), tag("div.figures", *figures))


def errors(profile: Profile, history: Mapping[str, Any]) -> Markup:
    schema, shown = profile.schema, {profile.schema.modelled[index] for index in profile.shown}
    parts, unscored = [], []
    for places, (title, baseline, *keys) in zip((schema.numeric, schema.categorical), _ERRORS, strict=True):
        rows = []
        for place in sorted(shown.intersection(places)):
            column = schema.columns[place]
            error, naive = (history[key][place] for key in keys)
            if np.isnan([error, naive]).any():
                unscored.append(short(column.name))
                continue
            ratio = error / naive if naive else 0
            cells = _in_units(column, error), _in_units(column, naive), f"{ratio:.2f}" if naive else "n/a"
            rows.append((short(column.name), *cells, charts.bar(ratio, "model" if ratio < 1 else "warning")))
        headings = {"Column": "name", "Model": "number", baseline: "number", "Ratio": "number", "": "extra"}
        parts += [tag("h3", title), table(headings, rows)] if rows else []
    if unscored:
        parts.append(tag("p.note", f"Too few observed cells to spare any: {', '.join(unscored)}."))
    text = (
        "The error on observed cells that were hidden from training, beside that of filling in the column's "
        "mean or its mode, the commonest category. A ratio near 0 means that the other columns all but give "
        "the value away; near 1, that they say little about it. Real gaps can be harder than these cells, "
        "above all where related columns go missing together."
    )
    return join(tag("p", text), *parts)


def coverage(profile: Profile) -> Markup:
    hits, size = profile.coverage(), len(profile.uniform)
    if not hits:
        return tag("p", "Too few cells vary for any to be hidden and checked.")
    overall = np.hstack(list(hits.values()))
    in_order = sorted(set(hits).intersection(profile.shown), key=profile.schema.modelled.__getitem__)
    rows = [_coverage_row(short(profile.columns[index].name), hits[index]) for index in in_order]
    headings = {"Column": "name", "Cells": "number", **{percent(level): "number" for level in LEVELS}}
    return join(
        tag(
            "p",
            f"A tenth of the observed cells in {count(size, 'row')} were hidden, and each was "
            f"drawn {COVERAGE_DRAWS} times. A 90% interval of the draws should hold the true value 90% of "
            "the time. Less means that the draws are too sure of themselves, and more that they are too "
            "wide. For a category, the interval is the set of those drawn most often. Ties count in part.",
        ),
        tag(
            "p",
            tag("b", "On rows that the model was trained on, this is somewhat optimistic,"),
            " since its decoder saw the hidden cells. A report on new rows has no such bias. Neither can "
            "show whether cells are missing because of their own values.",
        ),
        table(
            {**headings, f"{LEVELS[2]:.0%} interval, on a scale from 50% to 100%": "extra"},
            [_coverage_row(tag("b", "All columns"), overall), *rows],
        ),
        tag("p.note", "Orange marks a miss of over 2 points that chance, the pale band, would not explain."),
    )


def _coverage_row(name: str, hits: np.ndarray) -> tuple[str, ...]:
    levels, shares, cells = np.array(LEVELS), hits.mean(1), hits.shape[1]
    margin = np.maximum(_Z_99 * np.sqrt(levels * (1 - levels) / cells) + 0.5 / cells, 0.02)
    styles = np.where(abs(shares - levels) > margin, "warning", "model")
    figures = (tag(f"span.{style}", f"{share:.0%}") for share, style in zip(shares, styles, strict=True))
    return name, f"{cells:,}", *figures, charts.bullet(shares[2], levels[2], margin[2], styles[2])


def _in_units(column: Column, error: float) -> str:
    if column.categories:
        return percent(error)
    if column.kind != "date":
        return number(error)
    unit, name = time_unit(error)
    return f"{number(error / unit)} {name}"
