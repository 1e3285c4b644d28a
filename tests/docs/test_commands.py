"""The manual's shell commands are checked against the programs that they call, without running them."""

import argparse
import importlib
import importlib.util
import inspect
import itertools
import re
import shlex
from unittest.mock import patch

import pytest

from tests.docs.pages import PAGES, ROOT, blocks, inline_code, read
from vadfast.cli.parser import parse


def commands_in(text):
    """The words of each command in a page's code blocks and inline code, if it calls a known program."""
    lines = "".join(blocks(text, "sh", "bash", "console", "")).replace("\\\n", " ").splitlines()
    for line, inline in [(line, False) for line in lines] + [(span, True) for span in inline_code(text)]:
        for command in re.split(r"&&|[;|]", re.sub(r"(^|\s)#.*", "", line)):
            if re.match(rf"\s*(\$ )?(\w+=\S* +)*(\S*/bin/)?({'|'.join(CHECKS)})( |$)", command):
                words = list(
                    itertools.dropwhile(lambda word: word == "$" or "=" in word, shlex.split(command))
                )
                words[0] = words[0].rpartition("/")[2]
                if words[1:3] == ["-m", "vadfast"]:
                    words = words[2:]
                # Prose names a subcommand without its arguments, as in "`vadfast fit` saves a model".
                only_named = inline and words[0] == "vadfast" and len(words) <= 2
                yield words + ["--help"] * only_named


def check(words):
    """Wrong usage raises an AssertionError, after argparse has printed the reason."""
    try:
        CHECKS[words[0]](words[1:])
        status = 0
    except SystemExit as stop:  # --help and --version stop with 0
        status = stop.code
    assert status == 0, f"the parser refuses: {shlex.join(words)}"


def check_make(arguments):
    targets = re.findall(r"^([\w-]+):(?!=)", read("Makefile"), re.MULTILINE)
    assert {word for word in arguments if "=" not in word} <= set(targets)


def check_pytest(arguments):
    for word in arguments:
        if word.startswith(("tests", "benchmarks")):
            assert (ROOT / word.partition("::")[0]).exists()


def check_python(arguments):
    if "-m" not in arguments:
        return
    name, *arguments = arguments[arguments.index("-m") + 1 :]
    for module in itertools.accumulate(name.split("."), "{}.{}".format):
        assert importlib.util.find_spec(module), f"there is no module {module}"
    if name == "pytest":
        check_pytest(arguments)
    elif name.startswith("benchmarks"):
        check_benchmark(importlib.import_module(name + ".__main__" * (name == "benchmarks")), arguments)


def check_benchmark(module, arguments):
    """Calls the benchmark's `main`, and stops it as soon as it has parsed its arguments."""
    if ".parse_args(" not in inspect.getsource(module.main):
        assert not arguments, f"the main function of {module.__name__} parses no arguments"
        return
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        parse_args(parser, arguments)
        parser.exit(0)

    with patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        module.main()


CHECKS = {
    "vadfast": parse,
    "make": check_make,
    "pytest": check_pytest,
    "python": check_python,
    "python3": check_python,
    "torchrun": check_python,
}


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=f"{page}: {shlex.join(words)}")
        for page in PAGES
        for words in commands_in(read(page))
    ],
)
def test_each_command_is_valid(words):
    check(words)


@pytest.mark.parametrize(
    "text",
    [
        "```sh\nOMP_NUM_THREADS=1 vadfast reproduce supervised --out results  # a comment\n```",
        "```sh\ncd data && vadfast impute a.csv -o b.csv \\\n    --draw 5\n```",
        "```sh\nvadfast fit\n```",
        "Run `vadfast impute a.csv\n-o b.csv --effort high` first.",
        "Run `python -m vadfast impute a.csv` first.",
        "`vadfast fill` fills a file.",
        "`python -m benchmarks --parts everything`",
        "`python -m benchmarks.demo --quick`",
        "`python -m benchmarks.absent`",
        "`torchrun --nproc-per-node 2 -m absent.module`",
        "`pytest tests/test_absent.py -k triton`",
        "`make test absent`",
    ],
)
def test_a_wrong_command_is_found_and_refused(text):
    (words,) = commands_in(text)
    with pytest.raises(AssertionError):
        check(words)


@pytest.mark.parametrize(
    ("page", "commands"),
    [("docs/guide/command-line.md", ["impute", "fit"]), ("docs/reproduction.md", ["reproduce"])],
)
def test_the_tables_of_flags_match_the_parser(page, commands, capsys):
    for command in commands:
        check(["vadfast", command, "--help"])
    offered = set(re.findall(r"^  (?:-\w[^,\n]*, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    first_cells = " ".join(re.findall(r"^\| (`-.*?) \|", read(page), re.MULTILINE))
    assert set(re.findall(r"--[\w-]+", first_cells)) == offered - {"--help"}
