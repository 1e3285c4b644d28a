"""HTML and SVG elements. A plain `str` is always escaped, so a user's text cannot become markup."""

import html
from collections.abc import Iterable, Mapping

_LONGEST_NAME = 80


class Markup(str):
    """Text that is already HTML."""


def join(*parts: str) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else _escape(part) for part in parts))


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """An element. `name` may end in classes, as "td.number" does.

    Underscores in an attribute's name become hyphens.
    """
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    pairs = "".join(
        f' {key.replace("_", "-")}="{_escape(f"{value:.4g}" if isinstance(value, float) else str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{join(*children)}</{name}>")


def table(headings: Mapping[str, str], rows: Iterable[Iterable[str]]) -> Markup:
    """A table whose rows start with their names. `headings` maps each title to its column's class."""
    styles = list(headings.values())
    head = tag("tr", *(tag(f"th.{style}", title) for title, style in headings.items()))
    body = (
        tag("tr", *(tag(f"td.{style}", cell) for style, cell in zip(styles, row, strict=True)))
        for row in rows
    )
    return tag("div.scroll", tag("table", tag("thead", head), tag("tbody", *body)))


def facts(**entries: str) -> Markup:
    """A row of large figures. Each keyword is the label under its figure."""
    return tag("div.facts", *(tag("div", tag("b", v), key.replace("_", " ")) for key, v in entries.items()))


def figure(title: object, note: str, chart: Markup) -> Markup:
    return tag("figure", tag("figcaption", tag("b", short(title)), tag("span.note", note)), chart)


def legend(**entries: str) -> Markup:
    """A colour key. Each keyword is a class to which the style sheet gives a colour."""
    return tag("p.legend", *(tag("span", tag(f"i.{style}"), text) for style, text in entries.items()))


def short(name: object, most: int = _LONGEST_NAME) -> str:
    """The name, cut to at most `most` characters."""
    text = str(name)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def percent(share: float) -> str:
    """A whole percentage, which is never rounded to 0% or 100%."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.3g}" if value else "0"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def _escape(text: str) -> str:
    # A lone surrogate, as from a badly decoded file, could not be saved.
    return html.escape(text).encode(errors="replace").decode()
