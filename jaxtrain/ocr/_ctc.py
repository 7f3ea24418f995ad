"""The frames of a network that CTC trains or decodes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain._parallel import jit

_WIDTHS_AT_ONCE = 64


def read(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Return a batch's logits, shape (rows, frames, classes), and each line's number of frames."""
    logits, frames = net(batch["images"] / 255, batch["widths"])
    return logits.astype(jnp.float32), frames


def frames_given(
    build: Callable[[], Any], widths: np.ndarray, shape: tuple[int, int], classes: int
) -> np.ndarray:
    """Return how many frames a network makes of lines of these widths and (height, channels)."""
    distinct, places = np.unique(widths, return_inverse=True)
    size = (_WIDTHS_AT_ONCE, shape[0], -(-int(distinct[-1]) // 16) * 16, shape[1])

    @jit  # The compiler drops all but the arithmetic on the widths.
    def count(widths: jax.Array) -> jax.Array:
        net = build()
        net.eval()
        result = net(jnp.zeros(size), widths)
        found = jax.tree.map(jnp.shape, result)
        fits = isinstance(result, tuple) and len(result) == 2 and found[1] == size[:1]
        if not fits or len(found[0]) != 3 or found[0][::2] != (size[0], classes):
            raise InputError(
                f"{type(net).__name__} must return logits of shape ({size[0]}, frames, {classes}) "
                f"and frames of shape ({size[0]},) for {size[0]} lines; got {found}."
            )
        return jnp.minimum(result[1], found[0][1])

    groups = np.resize(distinct, (-(-len(distinct) // size[0]), size[0]))
    return np.concatenate([count(group) for group in groups])[places]
