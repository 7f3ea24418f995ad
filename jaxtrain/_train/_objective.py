"""An objective: what it is given, what it returns, and how that becomes weighted sums."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxtrain._base import InputError, InputTypeError
from jaxtrain._model import Arrays, ForwardPass, Model, PureModel
from jaxtrain._parallel import AXIS, device_index
from jaxtrain._run import RESERVED

PRECISIONS = {"float32": None, "bfloat16": jnp.bfloat16}
_CONTEXT_STREAM = 2**29  # Folded into a key. The model's own random streams count from 0.


class Sum(NamedTuple):
    """A weighted mean, before its division."""

    total: jax.Array
    weight: jax.Array


Sums = dict[str, Sum]
"""Of the loss and of each metric."""

LossFunction = Callable[..., tuple[jax.Array, tuple[Sums, Arrays]]]
"""`(params, variables, inputs, weights, key, step) -> (total loss, (sums, new statistics))`, for
one micro-batch on one device. `key()` gives the random key of the device that calls it."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """Per-example losses. The training loss is `sum(weights * values) / sum(weights)`.

    Attributes:
        values: Shape (rows, ...).
        weights: Shape (rows,) or any longer start of the shape of `values`. The default is 1.
        metrics: More per-example values to average, by name. Each is weighted like the loss, and
            axes that the loss does not have are kept. A `(values, weights)` pair brings its own
            weights.

    Examples:
        >>> def objective(net, batch):
        ...     error = net(batch["x"]) - batch["y"]  # Shape (rows, horizon).
        ...     return jt.Loss(error**2, weights=batch["known"], metrics={"mae": abs(error)})
        >>> model = jt.Model("q", nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> data = {"x": np.zeros((1, 3)), "y": [[3.0, 100.0]], "known": [[1, 0]]}
        >>> jt.evaluate(model, objective, data)
        {'loss': 9.0, 'mae': 3.0}
    """

    values: Any
    weights: Any = None
    metrics: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """What an objective is given if it has the keyword `context`, with no default.

    Attributes:
        key: A random key for this step, device and micro-batch.
        step: The training steps before this one, as a scalar array.
        training: False in evaluation.

    Examples:
        >>> def objective(net, x, *, context: jt.Context):
        ...     noisy = x + 0.1 * context.training * jax.random.normal(context.key, x.shape)
        ...     logits = net(noisy) @ context.all_gather(net(x)).T  # Shape (rows, all rows).
        ...     logits = jnp.where(context.real, logits, -1e9)
        ...     return jt.Loss(-jax.nn.log_softmax(logits)[jnp.arange(len(x)), context.rows])
        >>> model = jt.Model("encoder", nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> round(jt.evaluate(model, objective, np.ones((5, 3)))["loss"], 2)  # The log of 5.
        1.61
    """

    key: jax.Array
    step: jax.Array
    training: bool
    _real_here: jax.Array
    _real: jax.Array

    def all_gather(self, x: Any) -> Any:
        """Join the rows of all devices, differentiably: (rows, ...) to (all rows, ...)."""
        return x if x is self._real else jax.lax.all_gather(x, AXIS, tiled=True)

    @property
    def rows(self) -> jax.Array:
        """The places of this device's rows among all rows, shape (rows,)."""
        count = len(self._real_here)
        return device_index() * count + jnp.arange(count)

    @property
    def real(self) -> jax.Array:
        """False for each of all rows that is padding, shape (all rows,)."""
        return self._real


class Objective:
    """A user's `function(net, batch)` and its model, as a pure function of arrays.

    It may name the axes of `mesh`, as in `jax.lax.with_sharding_constraint`.
    """

    def __init__(
        self, model: Model, function: Callable, dtype: Any = None, mesh: Mesh | None = None
    ) -> None:
        check_model(model)
        if not callable(function):
            raise InputTypeError(
                f"The objective must be a function of (net, batch); got {function!r:.60}."
            )
        self.pure, self.function, self.dtype = PureModel(model), function, dtype
        self.takes_context, self.mesh = _takes_context(function), mesh

    def current_arrays(self) -> tuple[Arrays, dict[str, Arrays]]:
        """Return the model's variables, and those of the other models that it is known to call."""
        others = {label: x.get_parameters(False) for label, x in self.pure.others.items()}
        return self.pure.model.get_parameters(grad_only=False), others

    def shapes(self) -> tuple[Arrays, dict[str, Arrays]]:
        """Return their shapes and dtypes. A state has no weak type, as of `jnp.array(1.5)`."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.current_arrays())

    def apply(
        self,
        arrays: Arrays,
        others: dict[str, Arrays],
        batch: Any,
        real: jax.Array,
        key: jax.Array,
        step: jax.Array,
        training: bool,
    ) -> tuple[Any, Arrays]:
        """Return the function's result on one device's rows, and the statistics that it changed."""
        function = self.function
        if self.takes_context:
            all_real = jax.lax.all_gather(real, AXIS, tiled=True)
            context = Context(
                jax.random.fold_in(key, _CONTEXT_STREAM), step, training, real, all_real
            )
            function = functools.partial(function, context=context)
        forward = ForwardPass(training, key, real, self.dtype if training else None)
        with contextlib.ExitStack() as stack:
            if self.mesh is not None:
                stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh))
            return self.pure.apply(lambda net: function(net, batch), arrays, others, forward)

    def loss_function(
        self, call: Any, others: dict[str, Arrays], *, training: bool, frozen: Arrays | None = None
    ) -> LossFunction:
        """The `Call` makes a batch of the inputs, and says how its rows are mapped."""

        def of_rows(arrays: Any, rows: Any, rest: Any) -> tuple[Sums, Arrays]:
            (own, others), (inputs, weights), (data, key, step) = arrays, rows, rest
            batch = call.gather(data, inputs)
            result, statistics = self.apply(own, others, batch, weights != 0, key(), step, training)
            return weighted_sums(result, weights), statistics

        def loss(
            params: Arrays,
            variables: Arrays,
            inputs: Any,
            weights: jax.Array,
            key: Callable[[], jax.Array],
            step: jax.Array,
        ) -> tuple[jax.Array, tuple[Sums, Arrays]]:
            arrays, rest = (params | variables | (frozen or {}), others), (call.data, key, step)
            sums, statistics = call.map_rows(of_rows)(arrays, (inputs, weights), rest)
            return sums["loss"].total, (sums, statistics)

        return loss


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputTypeError(
            f'model must be a jt.Model; got {type(model).__name__}. Use jt.Model("name", module).'
        )


def _takes_context(function: Callable) -> bool:
    """Its first two parameters are the network and the batch, whatever their names."""
    try:
        signature = inspect.signature(function)
        taken = signature.bind_partial(None, None).arguments
    except (TypeError, ValueError):
        return False
    parameter = signature.parameters.get("context")
    if parameter is None or "context" in taken or parameter.default is not parameter.empty:
        return False
    return parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)


def divided(totals: Any, weight: jax.Array) -> Any:
    """Divide a loss or its gradients. The conjugate is the way down for complex parameters."""
    # XLA merges a product into whatever uses it, but gives a division a pass of its own.
    share = 1 / jnp.where(weight != 0, weight, 1)
    return jax.tree.map(lambda x: (jnp.conj(x) * share).astype(x.dtype), totals)


def weighted_sums(loss: Any, row_weights: jax.Array) -> Sums:
    """Reduce an objective's result over one device's rows. `row_weights` has shape (rows,)."""
    loss = _as_loss(loss)
    weights = _weights("The loss", loss.values, loss.weights, row_weights)
    sums = {"loss": _total(loss.values, weights)}
    for name, metric in (loss.metrics or {}).items():
        if not isinstance(name, str) or name in RESERVED or name.startswith("val_"):
            raise InputError(f"A metric can't be called {name!r}: the history needs that name.")
        if isinstance(metric, tuple):
            values, own = metric
            sums[name] = _total(values, _weights(f"Metric {name!r}", values, own, row_weights))
        else:
            sums[name] = _total(metric, weights)
    return sums


def values_and_weights(loss: Any, row_weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the values of an objective's result, and the weight of each."""
    loss = _as_loss(loss)
    return loss.values, _weights("The loss", loss.values, loss.weights, row_weights)


def _as_loss(loss: Any) -> Loss:
    if not isinstance(loss, Loss | jax.Array):
        raise InputTypeError(
            f"The objective must return jt.Loss(per_example_values); got {type(loss).__name__}."
        )
    return loss if isinstance(loss, Loss) else Loss(loss)


def _weights(what: str, values: Any, weights: Any, row_weights: jax.Array) -> jax.Array:
    """Return the weight of each element of `values`."""
    shape = jnp.shape(values)
    if shape[:1] != row_weights.shape:
        raise InputError(
            f"{what} must have one value for each of the {len(row_weights)} rows on its first "
            f"axis; got shape {shape}. Leave the mean over the batch to jaxtrain."
        )
    weights = jnp.asarray(1.0 if weights is None else weights, float)
    if weights.ndim > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(weights.shape, shape, strict=False)
    ):
        raise InputError(
            f"{what} has shape {shape}, so its weights must have that shape or a start of it, "
            f"such as {shape[:1]}; got {weights.shape}."
        )
    rows = _lead(row_weights, len(shape))
    combined = jnp.where(rows != 0, rows * _lead(weights, len(shape)), 0)
    return jax.lax.stop_gradient(jnp.broadcast_to(combined, shape))


def _total(values: Any, weights: jax.Array) -> Sum:
    """Sum `values` over the leading axes that it shares with `weights`."""
    values = jnp.asarray(values, weights.dtype)
    shared = 0
    while shared < min(values.ndim, weights.ndim) and values.shape[shared] == weights.shape[shared]:
        shared += 1
    weights = _lead(weights.sum(range(shared, weights.ndim)), values.ndim)
    return Sum((jnp.where(weights != 0, values, 0) * weights).sum(range(shared)), weights.sum())


def _lead(x: jax.Array, ndim: int) -> jax.Array:
    """Add trailing axes, so that `x` broadcasts from the first axis on."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))
