"""Prints pip constraints: the lowest version of each dependency that pyproject.toml allows."""

import re
import sys
import tomllib
from pathlib import Path


def floors():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras, found = project["optional-dependencies"], {}
    for requirement in project["dependencies"] + extras["estimators"] + extras["plots"]:
        if match := re.match(r"([\w-]+)>=([\d.]+)", requirement):
            found[match[1]] = f"{match[1]}=={match[2]}"
        elif not requirement.startswith("fastsde["):
            sys.exit(f"{requirement} has no floor in pyproject.toml.")
    return found


if __name__ == "__main__":
    # An argument takes the place of torch's floor.
    print(*(floors() | dict(zip(["torch"], sys.argv[1:], strict=False))).values(), sep="\n")
