"""The code, weights and files that a built-in model's options stand for."""

from collections.abc import Mapping
from typing import Any

from jaxtrain._base import JaxtrainError
from jaxtrain.experiments._made_from import paths_in
from jaxtrain.forecast import files_of
from jaxtrain.zoo import PretrainedNet, find_network, networks_in, options_of

_NAMING_FILES = ("load", "codec", "ngram_text", "model_options")


def sources_of_model(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `made_from` does, for a network or a combination with these training options."""
    sources: dict[str, Any] = files_among(options)
    for number, name in enumerate(networks_in(model), start=1):
        network = find_network(name)
        sources[f"network {number}"] = network
        if issubclass(network, PretrainedNet):
            try:
                pinned = network.pin(**options_of(network, options.get("model_options") or {}))
            except (JaxtrainError, OSError):
                continue  # Perhaps only the workers' machines have the weights.
            sources[f"weights {number}"] = pinned.options
    return sources


def files_among(options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(paths_in([options.get(name) for name in _NAMING_FILES]))


def files_of_table(data: Any) -> dict[str, Any]:
    """Return what `made_from` does, for a table or a folder of them."""
    return {"data": list(files_of(*paths_in(data).values()))}
