"""Small SVG charts. The style sheet gives them their colours."""

import itertools
from collections.abc import Sequence

import numpy as np

from .axes import Ticks, extent, number_ticks
from .markup import Markup, percent, short, tag

PAIR = ("observed", "imputed")  # These are the rows of `shares`, and their classes in the style sheet.
_WIDTH, _HEIGHT, _MARGIN = 260, 90, 14
_SHADES = 4
_LONGEST_LABEL = 18


def bar(share: float, style: str) -> Markup:
    """A bar in a table's cell. A share of 1 fills the cell."""
    return tag("svg.cell.track", tag(f"rect.{style}", width=f"{min(share, 1):.1%}", height="100%"))


def bullet(share: float, target: float, margin: float, style: str) -> Markup:
    """A dot at `share` on a scale from a half to 1, over a band of `margin` on both sides of `target`."""
    dot, low, middle, high = np.clip(
        2 * np.array([share, target - margin, target, target + margin]) - 1, 0, 1
    )
    return tag(
        "svg.cell.track",
        tag("rect.band", x=f"{low:.1%}", width=f"{high - low:.1%}", height="100%"),
        tag("rect.aim", x=f"{middle:.1%}", width=1, height="100%"),
        tag(f"circle.{style}", cx=f"{dot:.1%}", cy="50%", r=4),
    )


def strip(shares: np.ndarray) -> Markup:
    """Bands from left to right, darker for a greater share. Any share above 0 shows."""
    runs: dict[int, str] = {}
    start = 0
    for shade, run in itertools.groupby(np.where(shares > 0, 1 + np.round(shares * _SHADES), 0)):
        length = len(list(run))
        runs[shade] = runs.get(shade, "") + f"M{start} 1h{length}"
        start += length
    paths = (tag("path", d=d, opacity=(shade / (_SHADES + 1)) ** 1.3) for shade, d in runs.items() if shade)
    return tag("svg.cell.strip", *paths, viewBox=f"0 0 {len(shares)} 2", preserveAspectRatio="none")


def histogram(edges: np.ndarray, shares: np.ndarray, ticks: Ticks) -> Markup:
    """Two histograms from [2, bins] shares. The observed one is filled, and the imputed one is an outline."""
    ends, across, parts = edges[[0, -1]], (_MARGIN, _WIDTH - _MARGIN), []
    x, y = np.interp(edges, ends, across), np.interp(shares, (0, shares.max()), (_HEIGHT, 4))
    for style, tops in zip(("observed", "imputed.outline"), y, strict=True):
        steps = "".join(map("V{:.1f}H{:.1f}".format, tops, x[1:]))
        parts.append(tag(f"path.{style}", d=f"M{x[0]:.1f} {_HEIGHT}{steps}V{_HEIGHT}"))
    return _figure(_HEIGHT + 22, "Observed and imputed values", *parts, _axis(ticks, ends, across))


def paired_bars(labels: Sequence[str], shares: np.ndarray) -> Markup:
    """An observed and an imputed bar for each label, from [2, labels] shares."""
    left, pitch, parts = 12 + 6 * min(max(map(len, labels)), _LONGEST_LABEL), 22, []
    scale = (_WIDTH - left - 32) / shares.max()
    for row, label in enumerate(labels):
        y = row * pitch + 2
        name = tag("text.end", short(label, _LONGEST_LABEL), tag("title", short(label)), x=left - 5, y=y + 13)
        parts.append(name)
        for style, share, top in zip(PAIR, shares[:, row], (y, y + 9), strict=True):
            parts.append(tag(f"rect.{style}", x=left, y=top, width=share * scale, height=8))
            parts.append(tag("text.small", percent(share), x=left + share * scale + 3, y=top + 7))
    return _figure(len(labels) * pitch + 2, "Observed and imputed categories", *parts)


def curve(epochs: np.ndarray, losses: np.ndarray, label: str) -> Markup:
    """The loss by epoch. The first few losses may lie above the chart, since they would flatten the rest."""
    kept = np.unique(np.linspace(0, len(losses) - 1, 300).round().astype(int))
    low, high = min(losses), extent(losses)[1]
    pad = 0.05 * (high - low or abs(high) or 1)
    ends, across, heights = (0, max(epochs)), (46, _WIDTH - _MARGIN), (low - pad, high + pad)
    x = np.interp(epochs[kept], ends, across)
    y = _HEIGHT * ((heights[1] - losses[kept]) / (heights[1] - heights[0])).clip(-100)
    parts = [_axis(number_ticks(*ends, whole=True), ends, across)]
    for place, text in number_ticks(*heights, most=4).items():
        level = np.interp(place, heights, (_HEIGHT, 0))
        parts.append(tag("path.rule", d=f"M{across[0]} {level:.1f}H{across[1]}"))
        parts.append(tag("text.end", text, x=across[0] - 4, y=level + 3))
    line = tag("polyline.line", points=" ".join(map("{:.1f},{:.1f}".format, x, y)))
    parts.append(tag("svg.clipped", line, tag("circle.model", cx=x[-1], cy=y[-1], r=2), height=_HEIGHT))
    parts.append(tag("text.middle", "epoch", x=sum(across) / 2, y=_HEIGHT + 27))
    return _figure(_HEIGHT + 32, label, *parts)


def _axis(ticks: Ticks, ends: Sequence[float] | np.ndarray, across: Sequence[float]) -> Markup:
    places = np.interp(list(ticks), ends, across)
    d = f"M{across[0]} {_HEIGHT}H{across[1]}" + "".join(f"M{x:.1f} {_HEIGHT}v4" for x in places)
    labels = (tag("text.middle", t, x=x, y=_HEIGHT + 15) for x, t in zip(places, ticks.values(), strict=True))
    return tag("g", tag("path.axis", d=d), *labels)


def _figure(height: int, label: str, *parts: Markup) -> Markup:
    return tag("svg.chart", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=label)
