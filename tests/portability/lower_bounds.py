"""Prints the requirements of vadfast[all], each pinned at its lower bound, for `make oldest`."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in (*project["dependencies"], *project["optional-dependencies"]["all"]):
    assert ">=" in requirement, f"{requirement} has no lower bound"
    print(requirement.replace(">=", "==", 1))
