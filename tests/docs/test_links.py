"""What the manual points to exists: pages, headings, pictures, source files and options."""

import inspect
import re

import pytest

import vadfast
from tests.docs.pages import INLINE_CODE, PAGES, ROOT, inline_code, prose, read


def links_in(text):
    """The targets of a page's relative links and pictures."""
    targets = re.findall(r"\]\(([^)\s]+)\)", INLINE_CODE.sub("", prose(text)))
    return [target for target in targets if "://" not in target]


def anchors_in(text):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def file_of(page, link):
    name = link.partition("#")[0]
    return ((ROOT / page).parent / name).resolve() if name else ROOT / page


def resolves(page, link):
    path, anchor = file_of(page, link), link.partition("#")[2]
    return path.exists() and (not anchor or anchor in anchors_in(read(path)))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    assert [link for link in links_in(read(page)) if not resolves(page, link)] == []


def test_a_wrong_link_is_found():
    text = "[a](#limits), [b](#absent), [`c`](docs/absent.md), ![d](docs/gpu.md#absent), [e](docs/gpu.md)"
    wrong = [link for link in links_in(text) if not resolves("README.md", link)]
    assert wrong == ["#absent", "docs/absent.md", "docs/gpu.md#absent"]


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    listed = {file_of("README.md", link) for link in links_in(read("README.md"))}
    assert {ROOT / page for page in PAGES if page != "README.md"} <= listed
    shown = {file_of(page, link) for page in PAGES for link in links_in(read(page))}
    assert set(ROOT.glob("docs/images/*")) <= shown


@pytest.mark.parametrize("page", PAGES)
def test_every_source_path_exists(page):
    pattern = re.compile(r"(benchmarks|csrc|docs|kernels|tests|vadfast)/[\w./-]*")
    paths = filter(pattern.fullmatch, inline_code(read(page)))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_reference_lists_every_option():
    def options(function):
        return set(inspect.signature(function).parameters) - {"X", "mask"}

    def rows(page):
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", read(page), re.MULTILINE))
        return set(inline_code(first_cells))

    of_fit, of_imputer = options(vadfast.fit), options(vadfast.VADImputer)
    assert of_fit <= rows("docs/reference/api.md")
    assert (of_imputer - of_fit) | options(vadfast.VADClassifier) <= rows("docs/reference/estimators.md")
    exceptions = re.search(r"api\.md#fit\)\s+except\s([^.]+)\.", read("docs/reference/estimators.md"))
    assert set(inline_code(exceptions[1])) == of_fit - of_imputer
