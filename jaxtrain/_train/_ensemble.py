"""Several models as one: their states are stacked, and `vmap` maps the step over them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxtrain._base import (
    InputError,
    InputTypeError,
    check_number,
    differences,
    plain,
    some,
)
from jaxtrain._model import Arrays, Model, describe_model, stored, under
from jaxtrain._train._calls import Call
from jaxtrain._train._fit_step import FitStep
from jaxtrain._train._objective import Objective
from jaxtrain._train._plain_step import State
from jaxtrain._train._tracing import Trace, trace
from jaxtrain.data import Resident, Source
from jaxtrain.optim import Estimator, NamedOptimizer, proportional_rate


class EnsembleModel(Model):
    """Shares its members' variables, and names them `0/kernel`, `1/kernel` and so on.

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
    return model.members if isinstance(model, EnsembleModel) else [model]


class EnsembleStep(FitStep):
    """Every array of its state has the members on its first axis. Member i has seed `seed + i`."""

    model: EnsembleModel

    def init(self, seed: int = 0) -> State:
        state, rates = super().init(seed), self.model.learning_rates
        if rates is None or isinstance(self.optimizer, NamedOptimizer):
            return state
        if (usual := proportional_rate(self.optimizer)) is None:
            raise InputError(
                "Members' own learning rates need an optimiser whose updates are in proportion to "
                "one constant rate, such as optax.adam(1e-3). Use that or jt.optim.named(...), or "
                "train the members one by one."
            )
        scales = np.array([rate / usual for rate in rates], np.float32)
        return state._replace(rate_scale=self.devices.replicate(scales))

    def set_schedule(self, steps: Any) -> None:
        if isinstance(optimizer := self.optimizer, NamedOptimizer):
            rates = self.model.learning_rates or [optimizer.lr] * self._count
            own = [dataclasses.replace(optimizer, lr=rate) for rate in rates]
            each = (x.rates(length) for x, length in zip(own, steps, strict=True))
            self._rates = self.devices.replicate(jax.tree.map(lambda *x: np.stack(x), *each))

    def read(self, state: State) -> State:
        if self.tracker.watch.changed():
            _check_alike(self.model.members)
        return super().read(state)

    def trace(self, call: Call, *, training: bool) -> Trace:
        """Attributes may differ, like a stored seed, but only if that changes no computation."""
        expected, (first, *others) = super().trace(call, training=training), self.model.members
        for index, other in enumerate(others, start=1):
            if nnx.graphdef(other.module) != nnx.graphdef(first.module):
                own = Objective(other, self.objective.function, self.objective.dtype)
                found = trace(own, expected.batch, self.devices.total, training=training)
                if found.digest != expected.digest:
                    _refuse_member(index, "an attribute or a function makes it compute otherwise")
        return expected

    @property
    def _count(self) -> int:
        return len(self.model.module)

    def _one_member(self, model: Any) -> Model:
        if self._devices.is_sharded:
            raise InputError(
                "An ensemble trains small networks side by side, so it can't be sharded. Leave out "
                "--shard (shard=True) and any mesh, or train the members one by one."
            )
        return model.members[0]

    def _for_each_member(self, function: Callable) -> Callable:
        return jax.vmap(function)

    def _seeds(self, seed: int) -> Any:
        return np.array([(int(seed) + i) % 2**32 for i in range(self._count)], np.uint32)

    def _stacked(self, arrays: Arrays) -> Arrays:
        return jax.tree.map(lambda *x: np.stack(x), *(under(i, arrays) for i in range(self._count)))

    def _unstacked(self, arrays: Arrays) -> Arrays:
        arrays = jax.tree.map(np.asarray, arrays)
        return {f"{i}/{name}": x[i, ...] for name, x in arrays.items() for i in range(len(x))}


def side_by_side(
    calls: Sequence[Iterator[Call]], training: Callable[[], Sequence[int]]
) -> Iterator[Call]:
    """Join the members' calls, on a new axis after the steps.

    A member that is not among `training()` gets no weight, so its updates are skipped.
    """
    for each in zip(*calls, strict=True):
        members = training()
        parts = ((call.inputs, call.weights * (i in members)) for i, call in enumerate(each))
        inputs, weights = jax.tree.map(lambda *x: np.stack(x, axis=2), *parts)
        yield dataclasses.replace(each[0], inputs=inputs, weights=weights)


def check_ensemble(estimator: Estimator, source: Source | None = None) -> None:
    if estimator.name != "plain":
        raise InputError(
            f"An ensemble can't use the {estimator.name} gradient. Use the plain one, or train "
            "the members one by one."
        )
    if not isinstance(source, Resident | None):
        raise InputError(
            "An ensemble's members draw their batches on the device, but train is streamed from "
            "the host. Use jt.data.arrays(..., resident=True)."
        )


def check_learning_rates(rates: Any, members: int | None) -> tuple[float, ...]:
    try:
        rates = tuple(float(rate) for rate in rates)
    except (TypeError, ValueError):
        raise InputTypeError(f"The members' rates must be numbers; got {rates!r:.60}.") from None
    for rate in rates:
        check_number("A member's learning rate", rate, 0)
    if members not in (None, len(rates)):
        raise InputError(f"Give one learning rate for each of {members} members; got {len(rates)}.")
    return rates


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
            _refuse_member(index, some(changes, 3, "; "))


def _refuse_member(index: int, reason: str) -> None:
    raise InputError(
        f"Member {index} differs from member 0 in more than the values of its Flax variables: "
        f"{reason}. Keep what differs in an nnx.Variable, or train the members one by one."
    )


def _summary(model: Model) -> dict[str, Any]:
    constants = {
        "/".join(map(str, (*path, name))): hash(np.asarray(value).tobytes())
        for path, layer in nnx.iter_modules(model.module)
        for name, value in vars(layer).items()
        if isinstance(value, np.ndarray | jax.Array) and np.issubdtype(value.dtype, np.number)
    }
    return plain(describe_model(model) | {"constants": constants})
