"""Print the lower bounds of pyproject.toml as exact pins, for use as a constraints file."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
_BOUNDED = re.compile(r"(?P<name>[\w.-]+)[^;]*>=(?P<version>[\w.]+)[^;]*(?P<marker>;.*)?")


def lowest_pins(pyproject: Path) -> Iterator[str]:
    """Yield a pin for each lower bound, including those of the extras."""
    project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for found in filter(None, map(_BOUNDED.fullmatch, group)):
            yield found.expand(r"\g<name>==\g<version>\g<marker>")


if __name__ == "__main__":
    print("\n".join(lowest_pins(PYPROJECT)))
