"""What a network that reads text lines is given, and what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain._train import Loss
from jaxtrain.layers import ctc_loss


@dataclasses.dataclass(frozen=True)
class RecognizerSpec:
    """The sizes that a recogniser is built for.

    Args:
        height: Of a line, in pixels.
        channels: 1 for grey lines, or 3 for colour.
        classes: The codec's labels and class 0, which is CTC's blank or the end of a text.

    Examples:
        >>> jt.zoo.RecognizerSpec(height=48, channels=1, classes=jt.ocr.Codec("abc").classes)
        RecognizerSpec(height=48, channels=1, classes=4)
    """

    height: int
    channels: int
    classes: int


class RecognizerNet(nnx.Module):
    """The base of a recogniser, built as `Network(spec, *, rngs, **options)`.

    Training calls its `loss`, and reading its `decode`. Both are CTC's, and need only `__call__`.
    A network of another kind, such as an attention decoder, defines those two instead.

    Attributes:
        height: Lines are scaled to this many pixels.
        channels: 1 for grey lines, or 3 for colour.
        train_defaults: The `optimizer`, `lr`, `warmup`, `epochs` or `batch_size` that suit it, if
            the usual ones don't.

    Examples:
        A network that makes a frame of each column, for `jt.ocr.train(..., model=Columns)`:

        >>> class Columns(jt.zoo.RecognizerNet):
        ...     height = 16
        ...
        ...     def __init__(self, spec, *, rngs):
        ...         self.output = nnx.Linear(spec.height, spec.classes, rngs=rngs)
        ...
        ...     def __call__(self, images, widths):
        ...         return self.output(images[..., 0].swapaxes(1, 2)), widths
        >>> net = Columns(jt.zoo.RecognizerSpec(16, 1, classes=4), rngs=nnx.Rngs(0))
        >>> logits, frames = net(jnp.zeros((2, 16, 40, 1)), jnp.array([40, 24]))
        >>> logits.shape, frames.tolist()
        ((2, 40, 4), [40, 24])
    """

    height: int = 48
    channels: int = 1
    train_defaults: ClassVar[Mapping[str, Any]] = {}

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return logits of shape (rows, frames, classes), and each line's number of frames.

        Args:
            images: Shape (rows, height, width, channels), with white 0 and black 1.
            widths: Shape (rows,). Each line's columns from here on are padding, and are 0.
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs __call__(self, images, widths), or else both a loss and "
            "a decode of its own."
        )

    def loss(self, images: jax.Array, widths: jax.Array, labels: jax.Array) -> Loss | jax.Array:
        """Return a `jt.Loss`, or just its values of shape (rows, ...). By default, CTC's.

        Args:
            images: As for `__call__`.
            widths: As for `__call__`.
            labels: Shape (rows, longest). Each line's labels from left to right, and then zeros.
                The longest may have no zero. CTC's loss gives no weight to a line without labels.
        """
        logits, frames = self(images, widths)
        lengths = (labels != 0).sum(axis=1)
        loss = ctc_loss(logits.astype(jnp.float32), frames, labels, lengths)
        return Loss(loss.values, weights=loss.weights * (lengths > 0))

    def decode(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, ...]:
        """Return labels, confidences and, if it knows them, positions. By default, CTC's likeliest.

        The labels have shape (rows, steps) and run from left to right, and a line's text ends at
        its first 0. Each has a confidence from 0 to 1. The positions are the columns of `images`
        at which each starts and ends, shape (rows, steps, 2).

        It is compiled, so a loop in it is a `jax.lax.scan` or a `jax.lax.while_loop`.

        Args:
            images: As for `__call__`.
            widths: As for `__call__`.
        """
        logits, frames = self(images, widths)
        best = logits.argmax(-1)
        is_new = best != jnp.pad(best, ((0, 0), (1, 0)))[:, :-1]
        labels = jnp.where(is_new & (jnp.arange(best.shape[1]) < frames[:, None]), best, 0)
        order = jnp.argsort(labels == 0, stable=True)
        chances = jax.nn.softmax(logits.astype(jnp.float32)).max(-1)
        columns_a_frame = (widths / jnp.maximum(frames, 1))[:, None, None]
        return (
            jnp.take_along_axis(labels, order, axis=1),
            jnp.take_along_axis(chances, order, axis=1),
            jnp.stack([order, order + 1], axis=-1) * columns_a_frame,
        )
