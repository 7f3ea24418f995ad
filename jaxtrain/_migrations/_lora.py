"""Up to format 4, LoRA's factors had the dtype of their weight. Now they have at least 32 bits."""

import json
import re
from typing import Any

# A name ends so in a model, and also wherever an optimiser keeps something for that variable.
_FACTOR = re.compile(r"_lora/(down|up)\b")
_NARROW = re.compile(r"b?float16")


def migrate_parameters(
    arrays: dict[str, Any], metadata: dict[str, str]
) -> tuple[dict[str, Any], dict[str, float]]:
    """Return a parameter file's arrays and LoRA scales. Earlier files don't know their scales."""
    if "lora_scales" in metadata:
        return arrays, json.loads(metadata["lora_scales"])
    return with_wide_factors(arrays), {}


def with_wide_factors(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return `arrays` with the 16-bit factors, and the optimiser's state for them, in float32."""
    factors = {name: array for name, array in arrays.items() if _FACTOR.search(name)}
    narrow = [name for name, array in factors.items() if _NARROW.match(array.dtype.name)]
    # Beside 32-bit factors, an optimiser has 16-bit moments because it was asked to.
    if not any(name.endswith(("/down", "/up")) for name in narrow):
        return arrays
    return arrays | {name: arrays[name].astype("float32") for name in narrow}


def with_wide_factors_described(info: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a run.json, whose list of variables agrees with `with_wide_factors`."""
    model = info["config"].get("model")
    if model is None:
        return info
    variables = dict(model["variables"])
    for name in filter(_FACTOR.search, variables):
        variables[name] = _NARROW.sub("float32", variables[name])
    return info | {"config": info["config"] | {"model": model | {"variables": variables}}}
