"""What a network that reads text lines is given, and what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx


@dataclasses.dataclass(frozen=True)
class RecognizerSpec:
    """The sizes that a recogniser is built for.

    Args:
        height: Of a line, in pixels.
        channels: 1 for grey lines, or 3 for colour.
        classes: The codec's labels and CTC's blank, which is class 0.

    Examples:
        >>> jt.zoo.RecognizerSpec(height=48, channels=1, classes=jt.ocr.Codec("abc").classes)
        RecognizerSpec(height=48, channels=1, classes=4)
    """

    height: int
    channels: int
    classes: int


class RecognizerNet(nnx.Module):
    """The base of a recogniser, built as `Network(spec, *, rngs, **options)`.

    Attributes:
        height: Lines are scaled to this many pixels.
        channels: 1 for grey lines, or 3 for colour.
        train_defaults: The `lr`, `warmup`, `epochs` or `batch_size` that suit it, if the usual
            ones don't.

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
        raise NotImplementedError(f"{type(self).__name__} needs __call__(self, images, widths).")
