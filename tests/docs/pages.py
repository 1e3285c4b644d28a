"""The manual's pages, and the code and prose in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
_DOCS = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", *_DOCS]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
INLINE_CODE = re.compile(r"`([^`]+)`")


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(text, *languages):
    """The fenced code blocks that are marked as one of `languages`."""
    return [code for language, code in _BLOCK.findall(text) if language in languages]


def prose(text):
    """Everything outside the fenced code blocks."""
    return _BLOCK.sub("", text)


def inline_code(text):
    """The spans between backticks. One that is wrapped over two lines is joined."""
    return [" ".join(span.split()) for span in INLINE_CODE.findall(prose(text))]
