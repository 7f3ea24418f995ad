"""What a run records of its model."""

from typing import Any

from flax import nnx

from jaxtrain._core import _variables
from jaxtrain._core._model import Model


def describe_model(model: Model) -> dict[str, Any]:
    """Return the shapes of a model's variables, which are frozen, and settings such as dropout."""
    variables = _variables.stored(model.module)
    arrays = _variables.values_of(variables)
    return {
        "variables": {name: _variables.signature(array) for name, array in arrays.items()},
        "frozen": [name for name, variable in variables.items() if _variables.is_frozen(variable)],
        "settings": {
            "/".join(map(str, (*path, name))): value
            for path, layer in nnx.iter_modules(model.module)
            if type(layer).__module__.startswith(("flax.", "jaxtrain."))
            for name, value in vars(layer).items()
            if isinstance(value, float)
        },
    }
