"""A recogniser as one JAX program, from a line's pixels to its labels."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError, InputTypeError, note
from jaxtrain._model import move
from jaxtrain._parallel import Devices, without_outer_mesh
from jaxtrain.ocr import _bidi
from jaxtrain.ocr._batches import ladder_width
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._input._prepare import _LEAST_WIDTH, ImageSettings
from jaxtrain.ocr._objective import decoded
from jaxtrain.ocr._recognizer import Recognizer


@without_outer_mesh
def jax_export(
    recognizer: Recognizer,
    *,
    dewarp: bool | None = None,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> jax.export.Exported:
    """Return a program from images of lines to their labels, which needs only JAX to run.

    Its `call(images, widths)` takes any number of lines of any width. `images` are bytes of shape
    (lines, height, width, channels), with black 0 and white 255, which have been scaled to the
    model's height by Pillow's Lanczos filter. `widths` has each line's own columns. The result has
    a row for each line: the labels that `predict` reads, from left to right, and then zeros.

    Making text of them is left out: the codec, Unicode's normal form, merging spaces, and
    reordering right-to-left text. For a file that kraken reads, use `Recognizer.export`.

    Args:
        recognizer: From `train` or `load`.
        dewarp: With False, a model that dewarps its lines reads them as they are, as with that
            option of `predict`.
        platforms: Where the program can run.

    Raises:
        ValueError: For an ensemble, or a model that dewarps. The program can do neither.

    Examples:
        >>> lines = jt.ocr.synth(["one line"], "lines", count=2)
        >>> spec = "[1,16,0,1 Mp2,2 S1(1x0)1,3]"
        >>> recognizer = jt.ocr.train(lines, spec=spec, epochs=1, progress=False)
        >>> jt.ocr.jax_export(recognizer).in_avals
        (ShapedArray(uint8[lines,16,width,1]), ShapedArray(int32[lines]))
    """
    if not isinstance(recognizer, Recognizer):
        raise InputTypeError(
            f"Give a recogniser from jt.ocr.train or load; got {recognizer!r:.60}."
        )
    if isinstance(recognizer, Ensemble):
        raise InputError("An exported program can't vote. Export one of the ensemble's members.")
    recipe, network = recognizer._recipe, nnx.clone(recognizer.model.module)
    settings = recipe.image if dewarp is None else dataclasses.replace(recipe.image, dewarp=dewarp)
    if settings.dewarp:
        raise InputError(
            "This model dewarps its lines, which an exported program can't do. Train it with "
            "--no-dewarp, or pass dewarp=False if test(..., dewarp=False) scores well enough."
        )
    network.eval()
    move(network, Devices(1))  # The program has all the weights, and runs on one device.
    lines, width = jax.export.symbolic_shape("lines, width")
    shape = lines, settings.height, settings.width or width, settings.channels
    inputs = jax.ShapeDtypeStruct(shape, np.uint8), jax.ShapeDtypeStruct((lines,), np.int32)
    program = jax.jit(functools.partial(_read, network, settings))
    try:
        exported = jax.export.export(program, platforms=platforms)(*inputs)
    except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
        raise InputError(
            f"{type(network).__name__} can't be traced for any number and width of lines "
            f"({str(error).splitlines()[0]}). Write x.shape[0] for len(x), give sizes to jax.numpy "
            "and not to NumPy or range, and don't branch on them."
        ) from error
    if recipe.text.reorder and _bidi.usual_direction(recipe.codec.labels, share=1) != "L":
        note("The program's labels run from left to right. Only predict reorders them for reading.")
    return exported


def _read(
    network: nnx.Module, settings: ImageSettings, images: jax.Array, widths: jax.Array
) -> jax.Array:
    """Invert and pad as `ImageSettings.pixels` does, and decode."""
    margin, width = settings.margin, images.shape[2]
    is_real = jnp.arange(width) < widths[:, None]
    ink = jnp.where(is_real[:, None, :, None], 255 - images, 0)
    padded_width = jax.core.max_dim(width + 2 * margin, ladder_width(1))
    ink = jnp.pad(ink, ((0, 0), (0, 0), (margin, padded_width - width - margin), (0, 0)))
    widths = jnp.maximum(is_real.sum(1) + 2 * margin, _LEAST_WIDTH)
    labels, *_, lengths = decoded(nnx.clone(network), ink / 255, widths)
    return jnp.where(jnp.arange(labels.shape[1]) < lengths[:, None], labels, 0)
