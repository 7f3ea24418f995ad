"""An ensemble's networks as one model, whose variables are named `0/kernel`, `1/kernel`..."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxtrain._base import InputError, differences, plain, some
from jaxtrain._model import Arrays, Model, describe_model, part_of, stored


class Team(Model):
    """Shares its members' variables. `fit` trains them side by side.

    Attributes:
        learning_rates, epochs: One for each member, in place of those that `fit` is given.
    """

    learning_rates: Sequence[float] | None = None
    epochs: Sequence[int] | None = None

    def __init__(self, models: Sequence[Model]) -> None:
        _check_alike(models)
        super().__init__(models[0].scope_name, nnx.List([model.module for model in models]))

    @property
    def members(self) -> list[Model]:
        return [Model(self.scope_name, module) for module in self.module]


def members_of(model: Model) -> list[Model]:
    return model.members if isinstance(model, Team) else [model]


def stacked(arrays: Arrays, members: int) -> Arrays:
    """Turn a team's arrays into one member's, with the members on a new first axis."""
    return jax.tree.map(lambda *x: np.stack(x), *(part_of(arrays, i) for i in range(members)))


def unstacked(arrays: Arrays) -> Arrays:
    return {f"{i}/{name}": x[i, ...] for name, x in arrays.items() for i in range(len(x))}


def _check_alike(models: Sequence[Model]) -> None:
    """The first member's module runs with each member's variables, so nothing else may differ."""
    seen: set[int] = set()
    first = _summary(models[0])
    for index, model in enumerate(models):
        own = {id(variable) for variable in stored(model.module).values()}
        if own & seen:
            raise InputError("The members share parameters. make_model must build a new module.")
        seen |= own
        if changes := differences(first, _summary(model)):
            raise InputError(
                f"Member {index} differs from member 0 in more than the values of its Flax "
                f"variables: {some(changes, 3, '; ')}."
            )


def _summary(model: Model) -> dict[str, Any]:
    constants = {
        "/".join(map(str, (*path, name))): hash(np.asarray(value).tobytes())
        for path, layer in nnx.iter_modules(model.module)
        for name, value in vars(layer).items()
        if isinstance(value, np.ndarray | jax.Array) and np.issubdtype(value.dtype, np.number)
    }
    return plain(describe_model(model) | {"constants": constants})
