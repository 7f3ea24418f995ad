"""The whole network, in its three sizes."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import check_choice
from jaxtrain._model import RowMask
from jaxtrain.layers import computed_once, dense
from jaxtrain.zoo._ppocr._backbone import Block, BranchedStem, PlainStem, after_stride
from jaxtrain.zoo._ppocr._layers import real_columns
from jaxtrain.zoo._ppocr._necks import AttentionNeck, LocalNeck
from jaxtrain.zoo._recognition import RecognizerNet, RecognizerSpec


class Stage(NamedTuple):
    channels: int
    blocks: int
    gated: tuple[int, ...]  # The blocks that have squeeze and excitation.
    stride: int = 1  # Of the first block, down the height.


class Variant(NamedTuple):
    stem: type
    stages: tuple[Stage, ...]
    neck: Any
    features: int  # Of each frame, after the neck.


USUAL_VARIANT = "small"  # As in kraken.
PPOCR_VARIANTS = {
    "tiny": Variant(
        PlainStem,
        (Stage(48, 1, (0,)), Stage(48, 1, ()), Stage(96, 3, (1,), 2), Stage(160, 4, (1,), 2)),
        LocalNeck,
        features=80,
    ),
    "small": Variant(
        BranchedStem,
        (Stage(96, 1, (0,)), Stage(96, 2, ()), Stage(192, 7, (1, 3, 5), 2), Stage(384, 3, (1,), 2)),
        functools.partial(AttentionNeck, hidden=240),
        features=120,
    ),
    "medium": Variant(
        BranchedStem,
        (
            Stage(128, 1, (0,)),
            Stage(256, 3, (2,)),
            Stage(512, 7, (1, 3, 5), 2),
            Stage(768, 3, (1,), 2),
        ),
        functools.partial(AttentionNeck, hidden=768),
        features=192,
    ),
}


class PPOCRv6(RecognizerNet):
    """PaddleOCR's PP-OCRv6 recogniser, which makes a frame of every eight columns.

    A line's logits are those that kraken 7.1 gives for it in a batch of one, however it is padded.

    Args:
        spec: The sizes to build it for.
        variant: `tiny`, `small` or `medium`.
        height: Lines are scaled to this many pixels. The weights suit any height.
        rngs: Draws the first weights, and dropout's keys.
    """

    height, channels = 96, 3
    train_defaults: ClassVar[Mapping[str, Any]] = {"optimizer": "muon", "lr": 3e-3, "batch_size": 4}

    def __init__(
        self,
        spec: RecognizerSpec,
        *,
        variant: str = USUAL_VARIANT,
        height: int = 96,
        rngs: nnx.Rngs,
    ) -> None:
        check_choice("variant", variant, PPOCR_VARIANTS)
        stem, stages, neck, features = PPOCR_VARIANTS[variant]
        self.height, self.rows = spec.height, RowMask()
        channels = stages[0].channels
        self.stem = stem(spec.channels, channels, rngs)
        self.stages: Any = nnx.List()
        for stage in stages:
            self.stages.append(_blocks(stage, channels, rngs))
            channels = stage.channels
        self.neck = neck(channels, features, rngs=rngs)
        self.output = dense(features, spec.classes, rngs)
        # Most frames are blank, and a network that starts without knowing so learns slowly.
        self.output.bias[0] = math.log(2 * spec.classes)  # type: ignore[index]

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A row that only fills up a batch has no real columns, so no statistic counts it.
        own_widths = jnp.where(self.rows.read(images.shape[0]), widths, 0)
        x = computed_once(self.stem(images, own_widths))
        real = real_columns(after_stride(own_widths, 4), x.shape[2])
        for stage in self.stages:
            for block in stage:
                x = block(x, real)

        rows, size, channels = x.shape[0], x.shape[2] // 2, x.shape[3]
        x = x.mean(axis=1)[:, : 2 * size].reshape(rows, 1, size, 2, channels).mean(axis=3)
        real = real_columns(_frames(own_widths), size)
        read = real_columns(_frames_read(own_widths), size)
        return self.output(self.neck(jnp.where(real, x, 0), real, read)), _frames_read(widths)


def _blocks(stage: Stage, inputs: int, rngs: nnx.Rngs) -> nnx.List:
    blocks, stride = [], stage.stride
    for index in range(stage.blocks):
        is_gated = index in stage.gated
        blocks.append(Block(inputs, stage.channels, rngs, stride=stride, is_gated=is_gated))
        inputs, stride = stage.channels, 1
    return nnx.List(blocks)


def _frames(widths: Any) -> Any:
    return (widths + 3) // 8


def _frames_read(widths: jax.Array) -> jax.Array:
    """kraken rounds down `width * (frames / width)` in float32, and so can lose the last frame."""
    lost = jnp.take(_lost_frames(), widths, mode="fill", fill_value=0)
    return _frames(widths) - lost


@functools.cache
def _lost_frames() -> np.ndarray:
    """Return 0 or 1 for each width that a line can have. An accelerator would round otherwise."""
    widths = np.arange(20_000)
    frames = _frames(widths)
    product = np.float32(widths) * np.float32(frames / widths.clip(1))
    return ((product < frames) & (frames > 1)).astype(np.int8)
