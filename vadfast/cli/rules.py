"""Reads the TOML file of `--rules` as options of `fit`."""

import tomllib
from pathlib import Path
from typing import Any

from ..data.schema import listed

_TABLES, _NAMES = ("where", "derived", "bounds"), ("groups", "time", "analysis")


def read_rules(path: Path) -> dict[str, Any]:
    try:
        options = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: it is not a TOML file in UTF-8 ({error})") from error
    if unknown := [key for key in options if key not in (*_TABLES, *_NAMES)]:
        raise ValueError(f"{path}: it has {listed(unknown)}, and can have only {listed([*_TABLES, *_NAMES])}")
    for key, value in options.items():
        if not isinstance(value, dict if key in _TABLES else str if key == "time" else str | list):
            text = "a formula" if key == "analysis" else "the name of a column"
            form = f"a table, [{key}]" if key in _TABLES else f"{text}, in quotes"
            raise ValueError(f"{path}: {key} must be {form}")
    for key in _TABLES:
        for name, entry in options.get(key, {}).items():
            if key == "bounds" and isinstance(entry, dict) and entry.keys() <= {"low", "high"}:
                options[key][name] = entry.get("low"), entry.get("high")
            elif isinstance(entry, dict):  # TOML takes a.b for a table a with the key b
                raise ValueError(f"{path}: in [{key}], the name that starts with {name}. needs quotes")
    return options
