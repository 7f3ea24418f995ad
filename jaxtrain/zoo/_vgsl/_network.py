"""A recogniser built from a VGSL spec."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.zoo._recognition import RecognizerNet, RecognizerSpec
from jaxtrain.zoo._vgsl._layers import KINDS, Convolution, Dropout, Pooling, Shape
from jaxtrain.zoo._vgsl._syntax import Block, Group, Spec, blocks, parse

# Branches that agree on all of these widths agree on any.
_TRIAL_WIDTHS = np.arange(2048, 2560)
_MOST_WEIGHTS, _MOST_VALUES_A_COLUMN = 200_000_000, 1_000_000


class VGSL(RecognizerNet):
    """A network in the variable-size graph specification language of Tesseract and kraken.

    Its parameters are named `layers/NAME/...`. A line's output does not depend on its padding.

    Args:
        spec: The number of classes, or a `RecognizerSpec`. The VGSL gives the other sizes.
        vgsl: The spec, or a preset's name. The output layer is added.
        rngs: Draws the first weights, and dropout's keys.

    Raises:
        ValueError: Points at the block that is wrong.

    Examples:
        >>> net = jt.zoo.VGSL(4, vgsl="[1,16,0,1 Mp2,2 S1(1x0)1,3]", rngs=nnx.Rngs(0))
        >>> logits, frames = net(jnp.zeros((2, 16, 40, 1)), jnp.array([40, 24]))
        >>> logits.shape, frames.tolist()  # The pooling halves each width.
        ((2, 20, 4), [20, 12])
    """

    def __init__(
        self, spec: RecognizerSpec | int, *, vgsl: str | Spec = "default", rngs: nnx.Rngs
    ) -> None:
        classes = spec.classes if isinstance(spec, RecognizerSpec) else spec
        self.spec = (vgsl if isinstance(vgsl, Spec) else parse(vgsl)).with_output(classes)
        self.height, _, self.channels = self.spec.image
        self.layers: Any = nnx.Dict()
        self._weights = 0
        *hidden, output = self.spec.body.items
        shape, widths = Shape(self.spec.input[1], self.spec.input[3]), _TRIAL_WIDTHS
        shape, widths = self._build(Group(tuple(hidden)), shape, widths, rngs)
        if shape.height != 1:
            raise [*blocks(self.spec.body)][-2 if hidden else -1].error(
                f"the height is still {shape.height} here, and must end as 1. Fold it into the "
                "channels with S1(1x0)1,3 after the convolutions, or summarise it, as with Lfys64"
            )
        self._build(output, shape, widths, rngs)

    def _build(
        self, item: Block | Group, shape: Shape, widths: np.ndarray, rngs: nnx.Rngs
    ) -> tuple[Shape, np.ndarray]:
        if isinstance(item, Block):
            weights = KINDS[item.kind].count_weights(item, shape)
            self._weights += weights
            if self._weights > _MOST_WEIGHTS:
                raise item.error(
                    f"it brings the weights to {self._weights:,}, of at most {_MOST_WEIGHTS:,}"
                )
            if weights and max(item.numbers) > _MOST_VALUES_A_COLUMN:
                raise item.error(f"it has over {_MOST_VALUES_A_COLUMN:,} channels")
            layer = KINDS[item.kind](item, shape, rngs)
            if math.prod(layer.shape) > _MOST_VALUES_A_COLUMN:
                raise item.error(f"its height times its channels is over {_MOST_VALUES_A_COLUMN:,}")
            if layer.shape.height < 1:
                raise item.error(f"the height is only {shape.height} here, so nothing is left")
            self.layers[item.name] = layer
            return layer.shape, layer.widths(widths)
        if not item.parallel:
            for inner in item.items:
                shape, widths = self._build(inner, shape, widths, rngs)
            return shape, widths
        ends = [self._build(branch, shape, widths, rngs) for branch in item.items]
        shape, widths = ends[0]
        for branch, (other, other_widths) in zip(item.items, ends, strict=True):
            if other.height != shape.height or np.any(other_widths != widths):
                at = np.argmax(other_widths != widths)
                raise [*blocks(branch)][-1].error(
                    f"its branch ends at {other.height}x{other_widths[at]} where the first ends at "
                    f"{shape.height}x{widths[at]}. Parallel branches must agree in height and width"
                )
        return Shape(shape.height, sum(end.channels for end, _ in ends)), widths

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return logits of shape (rows, frames, classes), and each line's number of frames.

        Args:
            images: Shape (rows, height, width, channels), with white 0 and black 1.
            widths: Each line's real columns, shape (rows,).
        """
        if self.spec.input[1] != self.height:
            images = images.swapaxes(1, 3)
        logits, frames = self._apply(self.spec.body, images, widths)
        return logits[:, 0], frames

    def _apply(self, item: Block | Group, x: jax.Array, widths: Any) -> tuple[jax.Array, Any]:
        if isinstance(item, Block):
            layer = self.layers[item.name]
            return layer(x, widths), jnp.maximum(layer.widths(widths), 0)
        if item.parallel:
            ends = [self._apply(branch, x, widths) for branch in item.items]
            return _side_by_side([y for y, _ in ends]), ends[0][1]
        rest = list(item.items)
        while rest:
            if pool := self._early_pool(rest):
                convolution = self.layers[rest.pop(0).name]  # type: ignore[union-attr]
                x, widths = convolution.convolve(x, widths), convolution.widths(widths)
                x, widths = self._apply(rest.pop(pool - 1), x, widths)
                x = convolution.activate(x)
            else:
                x, widths = self._apply(rest.pop(0), x, widths)
        return x, widths

    def _early_pool(self, items: Sequence[Block | Group]) -> int | None:
        """Find a pooling that can come straight after the convolution that `items` start with.

        A bias, a rising activation and dropout of whole channels all leave a maximum in its place,
        and have less to do after it.
        """
        first, *rest = (self.layers[x.name] if isinstance(x, Block) else None for x in items)
        if isinstance(first, Convolution) and first.activation != "m":
            for index, layer in enumerate(rest, start=1):
                if not (isinstance(layer, Dropout) and layer.by_channel):
                    return index if isinstance(layer, Pooling) else None
        return None


def _side_by_side(branches: list[jax.Array]) -> jax.Array:
    """Join the channels. The widths are equal, but JAX can't always prove that of symbolic ones."""
    width = branches[0].shape[2]
    alike = [y if y.shape[2] == width else y[:, :, jnp.arange(width)] for y in branches]
    return jnp.concatenate(alike, axis=-1)
