"""Two contracts that import-linter lacks. pyproject.toml turns them on."""

import graphlib

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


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
