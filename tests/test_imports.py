"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import jaxtrain

ROOT = Path(jaxtrain.__file__).parent
BASE = {"_core", "data", "optim", "_version"}
# A package may import from the levels before its own, and from itself.
LEVELS = [BASE, {"layers"}, {"zoo"}, {"forecast", "ocr"}, {"experiments"}, {"_demo"}, {"_cli"}]


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", [x.parent.name for x in sorted(ROOT.glob("*/__init__.py"))])
def test_a_package_imports_only_from_those_below_it(package):
    level = next(index for index, names in enumerate(LEVELS) if package in names)
    allowed = BASE.union([package], *LEVELS[:level])
    if package == "_demo":
        allowed.add("")  # It uses `import jaxtrain`, as a user would.
    wrong = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in (ROOT / package).rglob("*.py")
        for name in imported_by(file)
        if name.split(".")[0] == "jaxtrain" and name.partition(".")[2].split(".")[0] not in allowed
    ]
    assert wrong == []
