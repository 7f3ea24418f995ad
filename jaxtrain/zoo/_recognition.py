"""What a network that reads text lines is given, and what it returns."""

import dataclasses

import jax
from flax import nnx


@dataclasses.dataclass(frozen=True)
class RecognizerSpec:
    """The sizes that a recogniser is built for."""

    height: int
    channels: int
    classes: int  # The codec's labels and CTC's blank, which is class 0.


class RecognizerNet(nnx.Module):
    """The base of a recogniser, built as `Network(spec, *, rngs, **options)`.

    Attributes:
        height: Lines are scaled to this many pixels.
        channels: 1 for grey lines, or 3 for colour.
    """

    height: int = 48
    channels: int = 1

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return logits of shape (rows, frames, classes), and each line's number of frames.

        Args:
            images: Shape (rows, height, width, channels), with white 0 and black 1.
            widths: Shape (rows,). Each line's columns from here on are padding, and are 0.
        """
        raise NotImplementedError(f"{type(self).__name__} needs __call__(self, images, widths).")
