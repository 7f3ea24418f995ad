"""VGSL's layers.

Each is built from its block and the shape before it, and says what shape it leaves. Each maps an
array of (rows, height, width, channels), and the rows' real widths, to another such array.
Columns past a row's width may hold anything, so a layer that looks sideways must mask them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain import layers
from jaxtrain.layers import convolve, uniform, zeros
from jaxtrain.zoo._vgsl._syntax import Block

_BATCH, _HEIGHT, _WIDTH, _CHANNELS = range(4)
_MOST_REACH = 1024
_DIRECTIONS = {"f": "forward", "r": "reverse", "b": "both"}
_ACTIVATIONS: dict[str, Callable] = {
    "s": jax.nn.sigmoid,
    "t": jnp.tanh,
    "r": jax.nn.relu,
    "lr": jax.nn.leaky_relu,
    "l": lambda x: x,
    "m": jax.nn.softmax,
}


class Shape(NamedTuple):
    height: int
    channels: int


class Layer(nnx.Module):
    """The identity, and the base of the other layers."""

    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        self.shape = shape

    @staticmethod
    def count_weights(block: Block, shape: Shape) -> int:
        """Return the size of the layer's kernels, without making them."""
        return 0

    def widths(self, before: Any) -> Any:
        """Return the real widths after this layer, for NumPy or JAX integers."""
        return before

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        return x


class Convolution(Layer):
    """Pads as kraken does, so that an even kernel makes its axis shorter by one."""

    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        numbers = (*_positive(block), 1, 1, 1, 1)
        size, channels, self.strides, self.dilation = numbers[:2], numbers[2], *_pairs(numbers[3:])
        self.activation = block.letters
        self.reach = tuple(gap * (n - 1) for gap, n in zip(self.dilation, size, strict=True))
        self.shape = Shape(self._after(shape.height, 0), channels)
        bound = math.sqrt(6 / (math.prod(size) * shape.channels))
        self.kernel = nnx.Param(uniform(bound)(rngs.params(), (*size, shape.channels, channels)))
        self.bias = nnx.Param(zeros(None, (channels,)))

    @staticmethod
    def count_weights(block: Block, shape: Shape) -> int:
        return math.prod(block.numbers[:3]) * shape.channels

    def _after(self, length: Any, axis: int) -> Any:
        return (length - self.reach[axis] % 2 - 1) // self.strides[axis] + 1

    def widths(self, before: Any) -> Any:
        return self._after(before, 1)

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        return self.activate(self.convolve(x, widths))

    def convolve(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        kernel = self.kernel[...]
        return convolve(
            _masked(x, widths).astype(kernel.dtype), kernel, self.strides, self.dilation
        )

    def activate(self, x: jax.Array) -> jax.Array:
        return _ACTIVATIONS[self.activation](x + self.bias[...])


class Pooling(Layer):
    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        self.window, self.strides = _pairs(_positive(block) * 2)
        height = (shape.height - self.window[0]) // self.strides[0] + 1
        self.shape = Shape(height, shape.channels)

    def widths(self, before: Any) -> Any:
        return (before - self.window[1]) // self.strides[1] + 1

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        return layers.max_pool(x, self.window, self.strides)


class Dropout(Layer):
    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        rate, _, dimensions = block.arguments.partition(",")
        if float(rate or 0) > 0.999 or dimensions not in ("", "1", "2"):
            raise block.error("give a rate below 1, then 1 to drop values or 2 to drop channels")
        self.shape, self.by_channel = shape, dimensions == "2"
        shared = (_HEIGHT, _WIDTH) if self.by_channel else ()
        self.drop = layers.Dropout(float(rate or 0.5), broadcast_dims=shared, rngs=rngs)

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        return self.drop(x)


class Norm(Layer):
    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        (groups,) = _positive(block)
        if shape.channels % groups:
            raise block.error(f"{shape.channels} channels can't be split into {groups} groups")
        self.shape, self.norm = shape, layers.GroupNorm(shape.channels, groups)

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        return self.norm(x, widths)


class Recurrence(Layer):
    """Runs along each row or column. Summarising keeps the last place, or the first if reversed."""

    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        (units,), direction = _positive(block), _DIRECTIONS[block.letters[0]]
        kind: Any = layers.LSTM if block.kind == "L" else layers.GRU
        self.cell = kind(shape.channels, units, direction=direction, rngs=rngs)
        self.along_x, self.summarise = "x" in block.letters, "s" in block.letters
        height = 1 if self.summarise and not self.along_x else shape.height
        self.shape = Shape(height, units * (2 if direction == "both" else 1))

    @staticmethod
    def count_weights(block: Block, shape: Shape) -> int:
        gates = (4 if block.kind == "L" else 3) * (2 if block.letters[0] == "b" else 1)
        return gates * block.numbers[0] * (shape.channels + block.numbers[0])

    def widths(self, before: Any) -> Any:
        return before.clip(max=1) if self.summarise and self.along_x else before

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        if self.along_x or not jax.export.is_symbolic_dim(x.shape[_WIDTH]):
            return self._run(x, widths)
        # Each column of each row is a sequence, but JAX can't prove `rows * (w - 1)` to be a size.
        return jax.vmap(self._run)(x[:, None], widths[:, None])[:, 0]

    def _run(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        x = x if self.along_x else x.swapaxes(_HEIGHT, _WIDTH)
        rows, sequences, steps, channels = x.shape
        lengths = jnp.repeat(widths, sequences) if self.along_x else None
        y = self.cell(x.reshape(-1, steps, channels), lengths)
        if self.summarise:
            last = steps - 1 if lengths is None else lengths - 1
            y = y[jnp.arange(y.shape[0]), 0 if self.cell.direction == "reverse" else last]
        y = y.reshape(rows, sequences, -1, self.shape.channels)
        return y if self.along_x else y.swapaxes(_HEIGHT, _WIDTH)


class Reshape(Layer):
    """Splits an axis in two. One part stays, and the other becomes the outer part of an axis."""

    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        self.axis, outer, inner, high, low = block.numbers
        self.moves_outer = high != self.axis
        self.target = high if self.moves_outer else low
        if self.axis not in (high, low) or max(high, low) > _CHANNELS:
            raise block.error("the axes are 1, 2 and 3, and one part must stay on its own axis")
        if self.axis == _BATCH or self.target in (_BATCH, _WIDTH):
            raise block.error("a line would depend on its batch; move parts to axis 1 or 3")
        sizes = {_HEIGHT: shape.height, _CHANNELS: shape.channels}
        if self.axis == _WIDTH:
            if outer or self.moves_outer or not inner:
                raise block.error("widths vary, so split them as in S2(0x2)2,3")
            self.parts, moved = (-1, inner), inner
        else:
            size = sizes[self.axis]
            self.parts = outer or size // max(inner, 1), inner or size // max(outer, 1)
            if math.prod(self.parts) != size or not (outer or inner):
                raise block.error(f"that axis has size {size} here, which is not {outer}x{inner}")
            moved = self.parts[0 if self.moves_outer else 1]
            sizes[self.axis] //= moved
        sizes[self.target] *= moved
        self.shape = Shape(sizes[_HEIGHT], sizes[_CHANNELS])

    def widths(self, before: Any) -> Any:
        return before // self.parts[1] if self.axis == _WIDTH else before

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        if self.axis == _WIDTH:
            x = x[:, :, : x.shape[_WIDTH] // self.parts[1] * self.parts[1]]
        x = x.reshape(*x.shape[: self.axis], *self.parts, *x.shape[self.axis + 1 :])
        x = jnp.moveaxis(x, self.axis + (not self.moves_outer), self.target)
        return x.reshape(*x.shape[: self.target], -1, *x.shape[self.target + 2 :])


class Addition(Layer):
    """Cuts an axis into chunks and adds them up. After a parallel block, it makes a residual."""

    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        self.axis, self.size = _positive(block)
        field = {_HEIGHT: "height", _CHANNELS: "channels"}.get(self.axis)
        if field is None or getattr(shape, field) % self.size:
            raise block.error("give axis 1 or 3, and a size that divides it")
        self.shape = shape._replace(**{field: self.size})

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        before, after = x.shape[: self.axis], x.shape[self.axis + 1 :]
        return x.reshape(*before, -1, self.size, *after).sum(self.axis)


class Output(Layer):
    """A linear layer. The softmax is part of the loss."""

    def __init__(self, block: Block, shape: Shape, rngs: nnx.Rngs) -> None:
        dimensions, classes = _positive(block)
        if dimensions != 1:
            raise block.error("a line's output is a sequence, so write O1")
        self.shape = Shape(shape.height, classes)
        bound = math.sqrt(3 / shape.channels)
        self.kernel = nnx.Param(uniform(bound)(rngs.params(), (shape.channels, classes)))
        bias = np.zeros(classes, np.float32)
        if "c" in block.arguments:
            # Most frames are blank. A network that starts without knowing so learns to spell short
            # lines from their ends, and can take dozens of epochs to find where the letters are.
            bias[0] = math.log(2 * classes)
        self.bias = nnx.Param(jax.device_put(bias))

    @staticmethod
    def count_weights(block: Block, shape: Shape) -> int:
        return shape.channels * block.numbers[1]

    def __call__(self, x: jax.Array, widths: jax.Array) -> jax.Array:
        return x.astype(self.kernel[...].dtype) @ self.kernel[...] + self.bias[...]


KINDS: dict[str, type[Layer]] = {
    "C": Convolution,
    "Mp": Pooling,
    "Do": Dropout,
    "Gn": Norm,
    "L": Recurrence,
    "G": Recurrence,
    "S": Reshape,
    "A": Addition,
    "I": Layer,
    "O": Output,
}


def _masked(x: jax.Array, widths: jax.Array) -> jax.Array:
    return jnp.where((jnp.arange(x.shape[_WIDTH]) < widths[:, None])[:, None, :, None], x, 0)


def _positive(block: Block) -> list[int]:
    if not all(block.numbers):
        raise block.error("its numbers must be at least 1")
    if block.kind in ("C", "Mp") and max(_spatial(block)) > _MOST_REACH:
        raise block.error(f"a window, stride or dilation may be at most {_MOST_REACH}")
    return block.numbers


def _spatial(block: Block) -> list[int]:
    return [n for place, n in enumerate(block.numbers) if (block.kind, place) != ("C", 2)]


def _pairs(numbers: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    return (numbers[0], numbers[1]), (numbers[2], numbers[3])
