"""A zoo network with what surrounds it: window scaling, embeddings and the head."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain._base import InputError
from jaxtrain._train import Loss
from jaxtrain.forecast._calendar import FULL_SCALE
from jaxtrain.forecast._encoding import Columns, Encoding, embedding_shapes
from jaxtrain.forecast._heads import Output
from jaxtrain.forecast._recipe import Recipe
from jaxtrain.forecast._windows import Batch
from jaxtrain.layers import uniform
from jaxtrain.zoo import Scaled, Window, trait

# A flat window of a series that has moved before is scaled by this share of those moves.
_SMALLEST_SCALE = 0.3
_LARGEST_PROFILE = 20


class Scaling(NamedTuple):
    loc: jax.Array  # (rows, 1)
    scale: jax.Array

    def apply(self, values: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(values), 0, (values - self.loc) / self.scale)


class Forecasting(nnx.Module):
    """The module that a `Forecaster` trains. `net` is the zoo's network."""

    def __init__(self, recipe: Recipe, network: type, rngs: nnx.Rngs) -> None:
        self.spec, self.head, self.scaling = recipe.spec, recipe.output_head, recipe.scaling
        self.net = network(self.spec, rngs=rngs, **recipe.model_options)
        if not recipe.is_pretrained:
            self.known, self.past, self.static = (
                _Embeddings(recipe.encodings[role], rngs) for role in ("known", "past", "static")
            )
        self.profile = recipe.profile
        self.dtype: Any = None  # `fit` sets this for mixed precision.
        self.deterministic = False

    @property
    def is_autoregressive(self) -> bool:
        return hasattr(self.net, "sample")

    def loss(self, batch: Batch) -> Loss:
        """The head's loss at each step that has a value."""
        values, observed = self._on_windows(Forecasting._losses, batch)
        return Loss(values, weights=observed)

    def parameters(self, batch: Batch) -> jax.Array:
        """Return the head's parameters, shape (rows, horizon, parameters)."""
        return self._on_windows(Forecasting._parameters, batch)

    def sample(self, batch: Batch, seeds: jax.Array, paths: int) -> jax.Array:
        """Draw (rows, paths, horizon). A row's draws depend on its own two `seeds` alone."""
        return self._on_windows(functools.partial(Forecasting._sample, paths=paths), batch, seeds)

    def _on_windows(self, method: Callable, *rows: Any) -> Any:
        """Call a method on a batch, but outside training show the network one window at a time.

        A network may mix the rows of a batch, and a later window's history is an earlier one's
        future. Those of the zoo never do, so they are spared the longer compilation.
        """
        is_built_in = type(self.net).__module__.startswith("jaxtrain.")
        if is_built_in or not self.deterministic:
            return method(self, *rows)

        def alone(*row: Any) -> Any:
            # Flax lets only a copy change its state within vmap, as a random layer does.
            result = method(nnx.clone(self), *jax.tree.map(lambda x: x[None], row))
            return jax.tree.map(lambda x: x[0], result)

        return jax.vmap(alone)(*rows)

    def _losses(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        window, scaling = self._window(batch)
        if self.is_autoregressive:
            result = self.net(window, scaling.apply(batch.future).astype(window.target.dtype))
        else:
            result = self.net(window)
        output = self._output(result, scaling, batch)
        if self.deterministic:
            # An autoregressive network also learns from its context, but is judged on the horizon.
            output = jax.tree.map(lambda x: x[:, -self.spec.horizon :], output)
        y = jnp.concatenate([batch.history, batch.future], axis=1)[:, -output.outputs.shape[1] :]
        observed = ~jnp.isnan(y)
        values = self.head.loss(output, jnp.where(observed, y, scaling.loc), batch.std[:, None])
        return values, observed

    def _parameters(self, batch: Batch) -> jax.Array:
        window, scaling = self._window(batch)
        return self.head.parameters(self._output(self.net(window), scaling, batch))

    def _sample(self, batch: Batch, seeds: jax.Array, paths: int) -> jax.Array:
        keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
        if not self.is_autoregressive:
            parameters = jnp.repeat(self._parameters(batch)[:, None], paths, axis=1)
            return jax.vmap(self.head.draw)(parameters, keys)
        window, scaling = self._window(batch)

        def draw(outputs: jax.Array, step: jax.Array) -> jax.Array:
            output = Output(outputs, *scaling, batch.zero[:, None], batch.unit[:, None])
            own = jax.vmap(jax.random.fold_in, (0, None))(keys, step)
            return scaling.apply(jax.vmap(self.head.draw)(self.head.parameters(output), own))

        drawn = self.net.sample(window, draw, paths)
        return scaling.loc[..., None] + scaling.scale[..., None] * drawn

    def _scaling(self, batch: Batch) -> Scaling:
        observed = ~jnp.isnan(batch.history)
        count = jnp.maximum(observed.sum(1, dtype=jnp.float32, keepdims=True), 1)

        def mean(values: jax.Array) -> jax.Array:
            return jnp.where(observed, values, 0).sum(1, keepdims=True) / count

        if self.scaling == "mean":
            loc = batch.zero[:, None]
            scale = mean(jnp.abs(batch.history - loc))
        else:
            loc = mean(batch.history)
            scale = jnp.sqrt(mean((batch.history - loc) ** 2))
        floor = _SMALLEST_SCALE * jnp.where(batch.movement > 0, batch.movement, 1)
        return Scaling(loc, jnp.maximum(scale, floor[:, None]))

    def _window(self, batch: Batch) -> tuple[Window, Scaling]:
        scaling, features = self._scaling(batch), batch.features
        known = self.known(features.known)
        if self.profile:
            unit = (
                (batch.unit[:, None] * scaling.scale)[..., None] if self.profile == "daily" else 1
            )
            profile = jnp.clip(features.profile / unit, -_LARGEST_PROFILE, _LARGEST_PROFILE)
            known = jnp.concatenate([known, profile], axis=-1)
        window = Window(
            target=scaling.apply(batch.history),
            observed=~jnp.isnan(batch.history),
            zero=scaling.apply(batch.zero[:, None])[:, 0],
            known=known,
            calendar=features.calendar / FULL_SCALE,
            past=self.past(features.past),
            static=self.static(features.static),
        )
        cast = jax.tree.map(lambda x: x.astype(self.dtype or jnp.float32), window)
        if trait(type(self.net), "exact_target"):
            cast = cast._replace(target=window.target.astype(jnp.float32))
        return cast, scaling

    def _output(self, result: Any, scaling: Scaling, batch: Batch) -> Output:
        outputs, loc, scale = result if isinstance(result, Scaled) else (result, 0.0, 1.0)
        rows, spec = len(batch.history), self.spec
        horizon = spec.horizon if batch.future is None else batch.future.shape[1]
        if jnp.shape(outputs) == (rows, horizon) and spec.outputs == 1:
            outputs = outputs[..., None]
        steps = (horizon, spec.context + horizon)[: 1 + self.is_autoregressive]
        if jnp.shape(outputs) not in [(rows, each, spec.outputs) for each in steps]:
            raise InputError(
                f"{type(self.net).__name__} must return shape (rows, spec.horizon, spec.outputs), "
                f"here {(rows, horizon, spec.outputs)}; got {jnp.shape(outputs)}."
            )
        return Output(
            outputs=outputs.astype(jnp.float32),
            loc=scaling.loc + scaling.scale * loc,
            scale=scaling.scale * scale,
            zero=batch.zero[:, None],
            unit=batch.unit[:, None],
        )


def objective(net: Forecasting, batch: Batch) -> Loss:
    return net.loss(batch)


class _Embeddings(nnx.Module):
    """Appends a learnt vector for each category to the numbers. An unknown category has zeros."""

    def __init__(self, encoding: Encoding, rngs: nnx.Rngs) -> None:
        shapes = [(max(count, 1), size) for count, size in embedding_shapes(encoding)]
        self.tables = nnx.List([nnx.Param(uniform(0.5)(rngs.params(), x)) for x in shapes])

    def __call__(self, columns: Columns) -> jax.Array:
        vectors = [
            jnp.pad(table[...], ((1, 0), (0, 0)))[columns.codes[..., index]]
            for index, table in enumerate(self.tables)
        ]
        return jnp.concatenate([columns.numbers, *vectors], axis=-1)
