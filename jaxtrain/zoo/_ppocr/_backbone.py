"""The stems and blocks of PP-LCNetV4, which is the backbone of PP-OCRv6.

A stem takes images and their widths, and makes a place of every 4 by 4 pixels.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import computed_once, dense, join, zeros
from jaxtrain.zoo._ppocr._layers import (
    Convolution,
    Depthwise,
    Norm,
    Pointwise,
    gelu,
    identity,
    real_columns,
)


def after_stride(widths: jax.Array, stride: int) -> jax.Array:
    return (widths + stride - 1) // stride


class PlainStem(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.first = Convolution(inputs, outputs // 2, gelu, rngs, size=3, stride=2)
        self.second = Convolution(outputs // 2, outputs, identity, rngs, size=3, stride=2)

    def __call__(self, images: jax.Array, widths: jax.Array) -> jax.Array:
        x = self.first(images, after_stride(widths, 2))
        return self.second(x, after_stride(widths, 4))


class BranchedStem(nnx.Module):
    """Between its two strides, max pooling runs beside two small convolutions."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        half, relu = outputs // 2, jax.nn.relu
        self.first = Convolution(inputs, half, relu, rngs, size=3, stride=2)
        self.narrow = Convolution(half, half // 2, relu, rngs, size=2, stride=1)
        self.widen = Convolution(half // 2, half, relu, rngs, size=2, stride=1)
        self.second = Convolution(2 * half, half, relu, rngs, size=3, stride=2)
        self.project = Pointwise(half, outputs, relu, rngs)

    def __call__(self, images: jax.Array, widths: jax.Array) -> jax.Array:
        halved, quartered = after_stride(widths, 2), after_stride(widths, 4)
        x = computed_once(self.first(images, halved))
        # After a ReLU, padding with zeros changes no maximum.
        pooled = jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))
        pooled = jnp.maximum(pooled[:, :-1], pooled[:, 1:])
        pooled = jnp.maximum(pooled[:, :, :-1], pooled[:, :, 1:])
        convolved = self.widen(self.narrow(x, halved), halved)
        x = self.second(join([pooled, convolved], axis=3), quartered)
        return self.project(x, real_columns(quartered, x.shape[2]))


class Gate(nnx.Module):
    """Squeeze and excitation: scales each channel by a function of the whole line's means."""

    def __init__(self, channels: int, rngs: nnx.Rngs) -> None:
        self.squeeze = dense(channels, channels // 4, rngs)
        self.excite = dense(channels // 4, channels, rngs)

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        count = x.shape[1] * real.sum((1, 2)).clip(1)
        means = x.sum((1, 2), dtype=jnp.promote_types(x.dtype, jnp.float32)) / count
        gates = jax.nn.hard_sigmoid(self.excite(jax.nn.relu(self.squeeze(means))))
        return x * gates[:, None, None].astype(x.dtype)


class Scale(nnx.Module):
    """Adds a depthwise convolution of 1 by 1 to its input."""

    def __init__(self, channels: int) -> None:
        self.kernel = nnx.Param(zeros(None, (1, 1, channels)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * (1 + self.kernel[0, 0])


class Block(nnx.Module):
    """Mixes neighbouring places within each channel, and then the channels within each place.

    A block that keeps its input's shape has a shortcut around each of the two.
    """

    def __init__(
        self, inputs: int, outputs: int, rngs: nnx.Rngs, *, stride: int, is_gated: bool
    ) -> None:
        self.has_shortcuts = inputs == outputs and stride == 1
        self.spatial = Depthwise(inputs, identity, rngs, size=(3, 3), stride=stride)
        self.gate = Gate(inputs, rngs) if is_gated else None
        self.expand = Pointwise(inputs, 2 * inputs, gelu, rngs)
        self.project = Pointwise(2 * inputs, outputs, identity, rngs)
        if self.has_shortcuts:
            self.centre = Scale(inputs)
            self.norm = Norm(inputs)
            self.project.norm.scale.set_value(zeros(None, (outputs,)))

    def __call__(self, x: jax.Array, real: jax.Array) -> jax.Array:
        mixed = self.spatial(x, real)
        if self.has_shortcuts:
            mixed = self.norm(mixed + self.centre(x), real)
        mixed = computed_once(mixed)
        if self.gate is not None:
            mixed = computed_once(self.gate(mixed, real))
        y = self.project(self.expand(mixed, real), real)
        return computed_once(mixed + y if self.has_shortcuts else y)
