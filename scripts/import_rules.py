"""Contracts that import-linter lacks. pyproject.toml turns them on."""

import ast
import graphlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output

ZOO = "jaxtrain.zoo"


class Rule(Contract):
    """A contract that is kept unless `faults` finds any."""

    def faults(self, graph: ImportGraph) -> list[str]:
        raise NotImplementedError

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        faults = self.faults(graph)
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for fault in check.metadata["faults"]:
            output.print_error(fault)


class FacesOnly(Rule):
    """The built-in `private_modules` would also close a package's own subpackages to it."""

    def faults(self, graph: ImportGraph) -> list[str]:
        return [
            f"{importer} imports {module}. Import from {package} instead."
            for package in sorted(graph.find_children("jaxtrain"))
            for module in sorted(graph.find_descendants(package))
            for importer in sorted(graph.find_modules_that_directly_import(module))
            if not f"{importer}.".startswith(f"{package}.")
        ]


class NoCircles(Rule):
    """The built-in `acyclic_siblings` misses a circle through a package's `__init__.py`."""

    def faults(self, graph: ImportGraph) -> list[str]:
        importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(importers).prepare()
        except graphlib.CycleError as error:
            return [" -> ".join(error.args[1])]
        return []


class PublicNamesOnly(Rule):
    """The zoo's files use only what a user's can. The built-in contracts see modules, not names.

    Attributes:
        faces: The packages whose `__all__` has the public names.
        unbound: The files and folders of the zoo that the rule does not hold for.
        helpers: Each is `file -> file`, and lets the first import anything from the second.
    """

    faces = fields.ListField(subfield=fields.StringField())
    unbound = fields.ListField(subfield=fields.StringField())
    helpers = fields.ListField(subfield=fields.StringField())

    def faults(self, graph: ImportGraph) -> list[str]:
        public = {name for face in self.faces for name in _public_names(face)}
        found = []
        for importer in sorted(graph.find_descendants(ZOO)):
            file = importer.removeprefix(f"{ZOO}.")
            if file.split(".")[0] in self.unbound:
                continue
            for module, name in _imports(importer):
                is_helper = f"{file} -> {module.removeprefix(f'{ZOO}.')}" in self.helpers
                is_allowed = is_helper or (module, name) in public
                if module.split(".")[0] == "jaxtrain" and not is_allowed:
                    found.append(
                        f"{importer} imports {name} from {module}. Use a name in the __all__ of "
                        f"{', '.join(self.faces)}, or make this one public."
                    )
        return found


def _public_names(face: str) -> set[tuple[str, str]]:
    """Return each with the package, and also with its own file, for those the package imports."""
    [names] = (
        ast.literal_eval(node.value)
        for node in ast.parse(_file_of(face).read_text("utf-8")).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    homes = {(module, name) for module, name in _imports(face) if name in names}
    return homes | {(face, name) for name in names}


def _imports(module: str) -> Iterator[tuple[str, str]]:
    """Yield (module, name) for each import. A whole module, private names and all, gives `*`."""
    file = _file_of(module)
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "*") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((source, alias.name) for alias in node.names)


def _file_of(module: str) -> Path:
    path = Path(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
