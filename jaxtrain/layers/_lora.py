"""Low-rank adaptation (Hu et al., 2021): train a small correction to each frozen weight.

An adapted layer stays where it is, and keeps its variables' names. It gets a subclass in which
reading the weight gives the corrected one, so that any layer's own code works unchanged.
"""

import fnmatch
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain._base import InputError, check_count, check_number, check_seed, some
from jaxtrain._model import Model, shallow_copies, stored
from jaxtrain._train import check_model
from jaxtrain.layers._bits import uniform, zeros
from jaxtrain.layers._stacking import stacked_axes_of

_SUFFIX = "_lora"
_FROZEN_BY_LORA = "frozen_by_lora"  # In a variable's metadata.


def add_lora(
    model: Model,
    *paths: str,
    rank: int = 8,
    alpha: float = 16.0,
    seed: int = 0,
    stacked_axes: int | None = None,
) -> Model:
    """Give weights a trainable low-rank correction, which starts at 0, and freeze all else.

    Layers that `nnx.vmap` or `nnx.scan` has stacked get a correction each. The corrections of
    16-bit weights are held in float32, in which an optimiser's small steps are not rounded away.

    Args:
        model: It is changed in place, as are its shallow copies, and returned.
        *paths: As for `Model.freeze`. Each weight of two or more axes below them is adapted, but no
            bias. With no path, all are.
        rank: Of each correction.
        alpha: A correction is scaled by `alpha / rank`. What was saved with another `alpha`
            is rescaled as it is loaded, and so gives the same outputs.
        seed: Draws the corrections' first factors.
        stacked_axes: How many leading axes of these weights count stacked layers. By default, the
            layers' own settings tell. A module that has only bare `nnx.Param`s counts as stacked
            along the axes that they all start with, but for the last two of the largest.

    Examples:
        >>> model = jt.Model("mlp", nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0))))
        >>> model = jt.layers.add_lora(model, "layers/0", rank=2)
        >>> {name: x.shape for name, x in model.get_parameters().items()}
        {'layers/0/kernel_lora/down': (64, 2), 'layers/0/kernel_lora/up': (2, 32)}
    """
    check_model(model)
    check_count("rank", rank)
    check_number("alpha", alpha, 0, strict=True)
    check_seed(seed)
    if stacked_axes is not None:
        check_count("stacked_axes", stacked_axes, 0)
    weights = _weights_of(model, stacked_axes)
    chosen = _chosen(model, weights, paths or ("*",))
    for name, variable in stored(model.module).items():
        if f"{_SUFFIX}/" not in name and not variable.has_metadata("frozen"):
            variable.set_metadata(frozen=True, **{_FROZEN_BY_LORA: True})
    rngs, corrections = nnx.Rngs(seed), {}
    for layer, name, stack in _weights_in_scope(model, stacked_axes):
        if id(weight := vars(layer)[name]) in chosen:  # A tied weight is adapted in all its places.
            if id(weight) not in corrections:
                shape = (*stack, *_as_matrix(layer, weight.shape[len(stack) :]))
                dtype = jnp.promote_types(weight.dtype, jnp.float32)
                corrections[id(weight)] = LoRA(shape, rank, float(alpha / rank), dtype, rngs)
            setattr(layer, name + _SUFFIX, corrections[id(weight)])
            object.__setattr__(layer, "__class__", _adapted(layer.__class__, name))
    return model


def merge_lora(model: Model) -> Model:
    """Add each correction to its weight, and undo all else that `add_lora` did.

    Each weight keeps its dtype, so the outputs stay the same but for rounding to that.

    Args:
        model: It is changed in place, as are its shallow copies, and returned.

    Examples:
        >>> model = jt.layers.add_lora(jt.Model("q", nnx.Linear(3, 2, rngs=nnx.Rngs(0))), rank=1)
        >>> list(jt.layers.merge_lora(model).get_parameters())
        ['bias', 'kernel']
    """
    check_model(model)
    for layer, name, _ in _weights_in_scope(model, stacked_axes=0):
        if isinstance(correction := vars(layer).get(name + _SUFFIX), LoRA):
            weight = vars(layer)[name]
            weight.set_value(correction.added_to(weight[...]))
            # A tied weight, or a shallow copy of the model, has the same correction.
            correction.up.set_value(jnp.zeros_like(correction.up[...]))
            delattr(layer, name + _SUFFIX)
            object.__setattr__(layer, "__class__", getattr(layer, "_unadapted", type(layer)))
    for variable in stored(model.module).values():
        for key in ("frozen", _FROZEN_BY_LORA) * variable.has_metadata(_FROZEN_BY_LORA):
            if variable.has_metadata(key):
                variable.del_metadata(key)
    return model


class LoRA(nnx.Module):
    """The correction `scale * down @ up` to a weight that is seen as (*stack, inputs, outputs)."""

    def __init__(
        self, shape: tuple[int, ...], rank: int, scale: float, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        *stack, inputs, outputs = shape
        self.down = nnx.Param(uniform(inputs**-0.5)(rngs.params(), (*stack, inputs, rank), dtype))
        self.up = nnx.Param(zeros(None, (*stack, rank, outputs), dtype))
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.scale * (x @ self.down[...]) @ self.up[...]

    def added_to(self, weight: jax.Array) -> jax.Array:
        correction = jnp.matmul(self.scale * self.down[...], self.up[...], precision="highest")
        return (weight + correction.reshape(weight.shape)).astype(weight.dtype)


@functools.cache
def _adapted(layer_type: Any, name: str) -> Any:
    """Return a subclass in which the weight `name` reads as corrected."""

    def read(layer: Any) -> nnx.Param:
        return nnx.Param(vars(layer)[name + _SUFFIX].added_to(vars(layer)[name][...]))

    def write(layer: Any, value: Any) -> None:
        vars(layer)[name] = value

    attributes = {name: property(read, write), "__module__": layer_type.__module__}
    attributes["_unadapted"] = getattr(layer_type, "_unadapted", layer_type)
    if layer_type.__call__ in (nnx.Linear.__call__, nnx.LinearGeneral.__call__):
        attributes["__call__"] = _call_dense
    return type(layer_type)(layer_type.__name__, (layer_type,), attributes)


def _call_dense(layer: Any, inputs: jax.Array, *more: Any, **options: Any) -> jax.Array:
    """Correct the output and not the kernel, whose whole gradient is then never computed."""
    inputs, count = jnp.asarray(inputs), _input_axes(layer)
    if count is None or layer.kernel_lora.up.ndim > 2:
        return layer._unadapted.__call__(layer, inputs, *more, **options)
    plain = object.__new__(layer._unadapted)
    vars(plain).update(vars(layer))
    outputs = plain(inputs, *more, **options)
    correction = layer.kernel_lora(jax.lax.collapse(inputs, -count).astype(outputs.dtype))
    return (outputs + correction.reshape(outputs.shape)).astype(outputs.dtype)


def _input_axes(layer: Any) -> int | None:
    """Return how many of its input's last axes a dense layer sums over, if that is all it does."""
    if isinstance(layer, nnx.LinearGeneral) and not layer.batch_axis:
        count = len(layer.axis)
        return count if tuple(layer.axis) == tuple(range(-count, 0)) else None
    return 1 if isinstance(layer, nnx.Linear) else None


def _as_matrix(layer: Any, shape: tuple[int, ...]) -> tuple[int, int]:
    """Where the layer does not tell its inputs from its outputs, take the squarest way."""
    count = _input_axes(layer)
    splits = [count] if count else range(1, len(shape))
    return min(((math.prod(shape[:at]), math.prod(shape[at:])) for at in splits), key=sum)


class _Weight(NamedTuple):
    layer: Any
    name: str  # Of the layer's attribute.
    stack: tuple[int, ...]  # The leading axes, which count stacked layers.


def _weights_of(model: Model, stacked_axes: int | None) -> dict[str, _Weight]:
    """Return each weight that can be adapted, by its path."""
    found, weights = stacked_axes_of(model.module), {}
    for path, layer in nnx.iter_modules(model.module):
        if isinstance(layer, LoRA | nnx.List | nnx.Dict):
            continue
        axes = found[id(layer)] if stacked_axes is None else stacked_axes
        for name, value in vars(layer).items():
            if (
                isinstance(value, nnx.Param)
                and jnp.ndim(value.get_value()) >= axes + 2
                and jnp.issubdtype(value.dtype, jnp.floating)
                and "bias" not in name
            ):
                weights["/".join(map(str, (*path, name)))] = _Weight(
                    layer, name, value.shape[:axes]
                )
    return weights


def _weights_in_scope(model: Model, stacked_axes: int | None) -> list[_Weight]:
    """Return the model's weights, and then the same ones in the layers of its shallow copies."""
    models = [model, *shallow_copies(model)]
    return [weight for each in models for weight in _weights_of(each, stacked_axes).values()]


def _chosen(model: Model, weights: dict[str, _Weight], paths: tuple[str, ...]) -> set[int]:
    """Return the ids of the weights at or below these paths."""
    chosen = set()
    for path in paths:
        if not isinstance(path, str):
            raise InputError(f"Give each path as a string argument; got {path!r}.")
        # With a slash in front, "*/query" also finds the model's own `query`.
        patterns = [f"{start}{path.rstrip('/')}{end}" for start in ("", "/") for end in ("", "/*")]
        names = [x for x in weights if any(fnmatch.fnmatchcase(f"/{x}", p) for p in patterns)]
        if not names:
            raise InputError(
                f"Model {model.scope_name!r} has no weight for LoRA at {path!r}. "
                f"It has {some(weights, 12) or 'none'}."
            )
        for layer, name, _ in map(weights.__getitem__, names):
            if name + _SUFFIX in vars(layer):
                raise InputError(f"There is already LoRA at {path!r}. Call merge_lora first.")
            chosen.add(id(vars(layer)[name]))
    return chosen
