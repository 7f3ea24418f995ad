"""Connectionist temporal classification (Graves, Fernández, Gomez and Schmidhuber, 2006).

A row's labels, with a blank before, between and after them, are its *states*. A path spends each
frame in one state. From one frame to the next it stays, moves on by one, or skips the blank between
two labels that differ. The loss is the negative log of the total probability of all paths.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import InputError
from jaxtrain._train import Loss
from jaxtrain.layers._back_ends import scan

_NEVER = -1e30  # The log of a probability of 0. Infinity would make NaNs.


def ctc_loss(logits: Any, frames: Any, labels: Any, lengths: Any) -> Loss:
    """Return the negative log-likelihood of each row's labels, for any sequence of features.

    A row with too few frames for its labels gets a loss and a weight of 0. It needs a frame for
    each label, and one more between two equal labels.

    Args:
        logits: Shape (rows, time, classes), before the softmax. Class 0 is the blank.
        frames: Each row's real frames, shape (rows,). The rest are padding, and may hold anything.
        labels: Integers from 1 to `classes - 1`, shape (rows, longest).
        lengths: Each row's real labels, shape (rows,). The rest are padding too.

    Returns:
        A `jt.Loss` whose values and weights have shape (rows,), in at least float32.

    Raises:
        ValueError: If the shapes disagree, or a label or a length is out of range. In a compiled
            step, where values can't raise, that row's loss is NaN.

    Examples:
        Of the four paths through two frames, three spell the label 1:

        >>> loss = jt.layers.ctc_loss(np.zeros((1, 2, 2)), frames=[2], labels=[[1]], lengths=[1])
        >>> round(float(np.exp(-loss.values[0])), 2)
        0.75
    """
    logits, frames, labels, lengths = map(jnp.asarray, (logits, frames, labels, lengths))
    _check_shapes(logits, frames=frames, lengths=lengths)
    if labels.ndim != 2 or labels.shape[0] != logits.shape[0]:
        raise InputError(
            f"labels must have shape ({logits.shape[0]}, longest); got {labels.shape}."
        )
    losses, possible, in_range = _losses(logits, frames, labels, lengths)
    if not isinstance(in_range, jax.core.Tracer) and not in_range.all():
        row = int(in_range.argmin())
        raise InputError(
            f"Row {row} has the labels {labels[row].tolist()!s:.80} and the length {lengths[row]}. "
            f"Labels go from 1 to {logits.shape[2] - 1}, since 0 is the blank, and a length from 0 "
            f"to {labels.shape[1]}."
        )
    return Loss(losses, weights=possible.astype(losses.dtype))


def ctc_decode(logits: Any, frames: Any) -> list[np.ndarray]:
    """Take each frame's likeliest class, merge repeats and drop blanks. It runs on the host.

    Args:
        logits: Shape (rows, time, classes). Class 0 is the blank.
        frames: Each row's real frames, shape (rows,).

    Returns:
        Each row's labels.

    Examples:
        >>> logits = np.eye(3)[[[1, 1, 0, 1, 2, 2], [2, 0, 1, 1, 1, 1]]]
        >>> [labels.tolist() for labels in jt.layers.ctc_decode(logits, frames=[6, 2])]
        [[1, 1, 2], [2]]
    """
    logits, frames = np.asarray(logits), np.asarray(frames)
    _check_shapes(logits, frames=frames)
    best = logits.argmax(axis=-1)
    is_new = np.diff(best, axis=1, prepend=0) != 0
    kept = is_new & (best != 0) & (np.arange(best.shape[1]) < frames[:, None])
    return [row[keep] for row, keep in zip(best, kept, strict=True)]


def frames_needed(labels: Any) -> Any:
    """Return the fewest frames in which CTC can emit `labels`, shape (..., length), 0-padded."""
    repeats = (labels[..., 1:] == labels[..., :-1]) & (labels[..., 1:] != 0)
    return (labels != 0).sum(axis=-1) + repeats.sum(axis=-1)


def _check_shapes(logits: Any, **counts: Any) -> None:
    if logits.ndim != 3:
        raise InputError(f"logits must have shape (rows, time, classes); got {logits.shape}.")
    for name, count in counts.items():
        if count.shape != logits.shape[:1]:
            raise InputError(
                f"{name} must be a count for each of the {logits.shape[0]} rows, not a mask of the "
                f"padding; got shape {count.shape}."
            )


@jax.jit
def _losses(logits: jax.Array, frames: jax.Array, labels: jax.Array, lengths: jax.Array) -> Any:
    """Return each row's loss, whether it has a path at all, and whether its labels are in range."""
    _, time, classes = logits.shape
    is_label = jnp.arange(labels.shape[1]) < lengths[:, None]
    in_range = jnp.all((labels > 0) & (labels < classes), axis=1, where=is_label)
    in_range &= is_label.sum(axis=1) == lengths
    labels = jnp.where(is_label, labels, 0)
    possible = jnp.minimum(frames, time) >= frames_needed(labels)

    states = _with_blanks(labels, jnp.zeros_like(labels, shape=(labels.shape[0], 1)))
    last_state = 2 * is_label.sum(axis=1)
    losses = -_log_likelihood(_emissions(logits, frames, labels), states, last_state)
    losses = jnp.where(possible, losses, 0)
    return jnp.where(in_range, losses, jnp.nan), possible | ~in_range, in_range


def _emissions(logits: jax.Array, frames: jax.Array, labels: jax.Array) -> jax.Array:
    """Return the log-probability of each state at each frame, shape (time, rows, states).

    Padding frames are blanks for certain, so they change no path's probability. One more is added,
    after which every whole path is in the last state.
    """
    logits = jnp.pad(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)), _ONE_MORE_FRAME)
    _, time, classes = logits.shape
    is_real = jnp.arange(time) < jnp.minimum(frames, time - 1)[:, None]
    logits = jnp.where(is_real[..., None], logits, jnp.where(jnp.arange(classes) == 0, 0, _NEVER))
    log_probs = jnp.maximum(jax.nn.log_softmax(logits), _NEVER)
    # A product, since a TPU gathers slowly, and a GPU's scatter for the gradient is not repeatable.
    chosen = jax.nn.one_hot(labels, classes, dtype=logits.dtype)
    of_labels = jnp.einsum("rtc,rlc->rtl", log_probs, chosen, precision="highest")
    return _with_blanks(of_labels, log_probs[..., :1]).swapaxes(0, 1)


_ONE_MORE_FRAME = (0, 0), (0, 1), (0, 0)


def _with_blanks(of_labels: jax.Array, of_blank: jax.Array) -> jax.Array:
    """Put the blank's value before, between and after the labels' values, on the last axis."""
    *lead, longest = of_labels.shape
    pairs = jnp.stack([jnp.broadcast_to(of_blank, of_labels.shape), of_labels], axis=-1)
    return jnp.concatenate([pairs.reshape(*lead, 2 * longest), of_blank], axis=-1)


@jax.custom_jvp
def _log_likelihood(emissions: jax.Array, states: jax.Array, last_state: jax.Array) -> jax.Array:
    alpha = _sum_over_paths(emissions, states, jnp.zeros_like(last_state))
    return _at(alpha[-1] + emissions[-1], last_state)


@_log_likelihood.defjvp
def _log_likelihood_and_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """An emission's derivative is the share of the probability whose paths go through it."""
    emissions, states, last_state = primals
    # The paths from the end are those of the mirrored problem, so one loop finds both.
    both = _sum_over_paths(
        jnp.concatenate([emissions, emissions[::-1, :, ::-1]], axis=1),
        jnp.concatenate([states, states[:, ::-1]]),
        jnp.concatenate([jnp.zeros_like(last_state), states.shape[1] - 1 - last_state]),
    )
    alpha, mirrored = jnp.split(both, 2, axis=1)
    # Dividing by each frame's own total cancels most of the rounding of a long sequence.
    shares = jax.nn.softmax(alpha + emissions + mirrored[::-1, :, ::-1])
    return _at(alpha[-1] + emissions[-1], last_state), (shares * tangents[0]).sum(axis=(0, 2))


def _sum_over_paths(emissions: jax.Array, states: jax.Array, first_state: jax.Array) -> jax.Array:
    """Return the log-probability of reaching each state at each frame, before it emits."""
    may_skip = states != _shifted(states, 2, 0)

    def advance(before: jax.Array, emitted: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved = _shifted(before, 1, _NEVER)
        skipped = jnp.where(may_skip, _shifted(before, 2, _NEVER), _NEVER)
        top = jnp.maximum(before, jnp.maximum(moved, skipped))
        total = jnp.exp(before - top) + jnp.exp(moved - top) + jnp.exp(skipped - top)
        reached = top + jnp.log(total)
        return reached + emitted, reached

    is_first = jnp.arange(states.shape[1]) == first_state[:, None]
    return scan(advance, jnp.where(is_first, 0, _NEVER).astype(emissions.dtype), emissions)[1]


def _shifted(x: jax.Array, places: int, fill: float) -> jax.Array:
    return jnp.pad(x, ((0, 0), (places, 0)), constant_values=fill)[:, :-places]


def _at(values: jax.Array, state: jax.Array) -> jax.Array:
    return jnp.sum(values, axis=1, where=jnp.arange(values.shape[1]) == state[:, None])
