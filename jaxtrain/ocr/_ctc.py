"""The CTC objective."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain._core._loss import Loss


def frames_needed(labels: Any) -> Any:
    """Return the fewest frames in which CTC can emit `labels`, shape (..., length), 0-padded."""
    # Equal neighbours need a blank between them.
    repeats = (labels[..., 1:] == labels[..., :-1]) & (labels[..., 1:] != 0)
    return np.sum(labels != 0, axis=-1) + np.sum(repeats, axis=-1)


def read(net: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Return a batch's logits, shape (rows, frames, classes), and each line's number of frames."""
    logits, frames = net(batch["images"] / 255, batch["widths"])
    return logits.astype(jnp.float32), frames


def objective(net: Any, batch: dict[str, jax.Array]) -> Loss:
    """The negative log-likelihood of each line's labels."""
    logits, frames = read(net, batch)
    labels = batch["labels"]
    past_the_end = jnp.arange(logits.shape[1]) >= frames[:, None]
    losses = optax.ctc_loss(logits, past_the_end.astype(float), labels, (labels == 0).astype(float))
    # Optax gives an impossible alignment a large finite loss, and real gradients.
    return Loss(losses, weights=frames >= frames_needed(labels))
