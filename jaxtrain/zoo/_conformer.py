"""A recogniser with no recurrence."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxtrain.layers import ConformerBlock, dense
from jaxtrain.zoo._recognition import RecognizerNet, RecognizerSpec
from jaxtrain.zoo._vgsl._network import VGSL


class Conformer(RecognizerNet):
    """A convolutional stem, written in VGSL, and then Conformer blocks.

    All frames are worked on at once, so an accelerator launches as few kernels for a long line as
    for a short one.
    """

    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 2e-3, "warmup": 300}

    def __init__(
        self,
        spec: RecognizerSpec,
        *,
        stem: str = "Cr3,3,16 Mp2,2 Gn4 Cr3,3,32 Mp2,2 Gn8 Cr3,3,64 Mp2,1 Gn8",
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        kernel: int = 9,
        hidden: int = 256,
        dropout: float = 0.1,
        rngs: nnx.Rngs,
    ) -> None:
        vgsl = f"[1,{spec.height},0,{spec.channels} {stem} S1(1x0)1,3]"
        self.stem = VGSL(width, vgsl=vgsl, rngs=rngs)  # Its output layer gives `width` features.
        sizes: dict[str, Any] = {"heads": heads, "kernel": kernel, "hidden": hidden}
        self.blocks = nnx.List(
            [ConformerBlock(width, **sizes, dropout=dropout, rngs=rngs) for _ in range(layers)]
        )
        self.output = dense(width, spec.classes, rngs)
        # Most frames are blank, and a network that starts without knowing so learns slowly.
        self.output.bias[0] = math.log(2 * spec.classes)  # type: ignore[index]

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, frames = self.stem(images, widths)
        for block in self.blocks:
            x = block(x, frames)
        return self.output(x), frames
