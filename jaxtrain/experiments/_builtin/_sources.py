"""The code, weights and files that a built-in model's options stand for."""

from collections.abc import Mapping
from typing import Any

from jaxtrain._base import JaxtrainError
from jaxtrain._run import RunFolder
from jaxtrain.experiments._made_from import Instance, paths_in
from jaxtrain.experiments._own_parts import parts_here
from jaxtrain.forecast import files_of
from jaxtrain.zoo import PretrainedNet, find_network, networks_in, options_of

_NAMING_FILES = ("load", "valid", "codec", "ngram_text", "model_options")


def sources_of_model(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `made_from` does, for a network or a combination with these training options."""
    sources: dict[str, Any] = files_among(options)
    loaded = _tasks_of_run(options.get("load"))
    for number, parts in enumerate([options, *map(_parts_of, loaded)]):
        sources |= {f"{name}.{number}": Instance(part) for name, part in parts_here(parts)}
    networks = _networks_of(loaded)
    if not networks:
        networks = [(find_network(x), options.get("model_options")) for x in networks_in(model)]
    for number, (network, arguments) in enumerate(networks, start=1):
        sources |= paths_in(arguments)
        sources[f"network {number}"] = network
        if issubclass(network, PretrainedNet):
            try:
                pinned = network.pin(**options_of(network, arguments or {}))
            except (JaxtrainError, OSError):
                continue  # Perhaps only the workers' machines have the weights.
            sources[f"weights {number}"] = pinned.options
            sources |= {f"network {number}.{i}": each for i, each in enumerate(pinned.code)}
    return sources


def _tasks_of_run(load: Any) -> list[dict[str, Any]]:
    """Return that part of the configuration of a run, and of each of its members."""
    if load is None:
        return []
    try:
        folder = RunFolder(load).usable
        return [x.read_info()["config"].get("task", {}) for x in (folder, *folder.members)]
    except JaxtrainError:  # It is a model's file, or only the workers' machines have it.
        return []


def _parts_of(task: dict[str, Any]) -> dict[str, Any]:
    head, transforms = task.get("recipe", {}).get("head"), task.get("notes", {}).get("transforms")
    return {"head": head, "transforms": transforms}


def _networks_of(tasks: list[dict[str, Any]]) -> list[tuple[Any, Any]]:
    """Return the networks that a run was built from, each with its options."""
    networks = []
    for task in tasks:
        recipe = task.get("recipe", task)  # A recogniser's is its whole task.
        network = recipe.get("network", {})
        if "model" in network:
            arguments = network.get("options") or recipe.get("model_options")
            networks.append((find_network(network["model"], network.get("path")), arguments))
    return networks


def files_among(options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(paths_in([options.get(name) for name in _NAMING_FILES]))


def files_of_table(data: Any) -> dict[str, Any]:
    """Return what `made_from` does, for a table or a folder of them."""
    return {"data": list(files_of(*paths_in(data).values()))}
