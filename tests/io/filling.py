"""Fills a file as a user would, with a model too small to be slow."""

import pytest

import vadfast
from tests.tables import TINY
from vadfast import cli


def tiny_fit(X, **options):
    return vadfast.fit(X, **options | TINY | {"members": 1})


def impute(source, target, *flags):
    """Runs the command, and returns its exit status."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vadfast.cli.commands.fit_model", tiny_fit)
        return cli.main(["impute", str(source), "-o", str(target), *map(str, flags)])
