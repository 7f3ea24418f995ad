"""The scales of LoRA's corrections, which are no variables, but are part of what was learnt."""

import dataclasses
from collections.abc import Mapping

import jax
from flax import nnx

from jaxtrain._model._variables import Arrays


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LoraScales:
    """A module's `lora_scales`, as a node without arrays in a step's state."""

    items: tuple[tuple[str, float], ...]


def lora_scales(module: nnx.Module) -> dict[str, float]:
    """Return each correction's `alpha / rank`, keyed like `"a/kernel_lora/scale"`."""
    return {
        "/".join(map(str, (*path, "scale"))): vars(layer)["scale"]
        for path, layer in nnx.iter_modules(module)
        if path and str(path[-1]).endswith("_lora") and isinstance(vars(layer).get("scale"), float)
    }


def rescaled_for(module: nnx.Module, arrays: Arrays, scales: Mapping[str, float]) -> Arrays:
    """Return `arrays`, changed so that they give in `module` the corrections that they gave.

    Args:
        module: What they are about to be loaded into.
        arrays: Stored variables, by name.
        scales: The `lora_scales` of the module that they came from. Other keys are ignored.
    """
    rescaled = dict(arrays)
    for name, own in lora_scales(module).items():
        factor = name.removesuffix("scale") + "up"
        theirs = scales.get(name, own)
        if theirs != own and factor in arrays:
            rescaled[factor] = (arrays[factor] * (theirs / own)).astype(arrays[factor].dtype)
    return rescaled
