"""LSTMs on top of each other, in one loop.

While the first layer works on step t, the second works on step t - 1, and so on. So a turn of the
loop has one product and one pass over the gates, however many layers there are.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxtrain._base import InputError
from jaxtrain.layers._back_ends import by_back_end
from jaxtrain.layers._recurrent import LSTM, State, loop, lstm_cell, project, recur

_SHUT = -1e4  # As an input of all gates, this keeps a state at zero.


def stacked_lstms(
    lstms: Sequence[LSTM], x: jax.Array, dropout: Callable[[jax.Array], jax.Array] | None = None
) -> jax.Array:
    """Apply forward LSTMs of one width in turn, with as few kernel launches as one would take.

    Args:
        lstms: Each starts from zeros, and reads the outputs of the one before.
        x: Shape (rows, time, in_features).
        dropout: A dropout layer for between them.

    Returns:
        The last one's outputs, shape (rows, time, features).

    Examples:
        >>> first, second = (jt.layers.LSTM(3, 3, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        >>> x = jnp.ones((2, 5, 3))
        >>> np.allclose(jt.layers.stacked_lstms([first, second], x), second(first(x)), atol=1e-3)
        True
    """
    kinds = {(type(each), each.features, each.direction, each.stateful) for each in lstms}
    if len(kinds) != 1 or kinds != {(LSTM, lstms[0].features, "forward", False)}:
        raise InputError("Only forward LSTMs of one width, with no state of their own, can stack.")
    weights = [(each.input_kernel[...], each.hidden_kernel[...], each.bias[...]) for each in lstms]
    ones = jnp.ones((*x.shape[:2], lstms[0].features), weights[0][0].dtype)
    kept = [dropout(ones) if dropout else ones for _ in lstms[1:]]
    if not kept:
        return _in_turn(weights, x, kept)
    return by_back_end(weights, x, kept, cpu=_in_turn, accelerator=_together)


def _in_turn(weights: list, x: jax.Array, kept: list[jax.Array]) -> jax.Array:
    for (input_kernel, kernel, bias), factor in zip(weights, [*kept, 1], strict=True):
        zeros = jnp.zeros((1, x.shape[0], kernel.shape[1]))
        projected = project(x, input_kernel, bias)
        x = recur(lstm_cell, projected, kernel, (zeros, zeros), None, (False,))[0] * factor
    return x


def _together(weights: list, x: jax.Array, kept: list[jax.Array]) -> jax.Array:
    input_kernels, hidden_kernels, biases = zip(*weights, strict=True)
    layers, (first,) = len(weights), project(x, input_kernels[0], biases[0])

    def delayed(sequences: list[jax.Array], fill: float) -> jax.Array:
        """Give (turns, sequences, rows, size), where the k-th starts at turn k."""
        margins = ([(k, layers - 1 - k), (0, 0), (0, 0)] for k in range(layers))
        pairs = zip(sequences, margins, strict=False)
        return jnp.stack([jnp.pad(*pair, constant_values=fill) for pair in pairs], axis=1)

    projected = [first, *(jnp.broadcast_to(bias, first.shape) for bias in biases[1:])]
    inputs = delayed(projected, _SHUT), delayed([each.swapaxes(0, 1) for each in kept], 0)
    kernel = jnp.concatenate([*hidden_kernels, *input_kernels[1:]])
    zeros = jnp.zeros((len(kernel), x.shape[0], kernel.shape[1]), kernel.dtype)
    hidden, _ = loop(_stacked_cell, inputs, kernel, (zeros, zeros[:layers]), None)
    return hidden[layers - 1 :, layers - 1].swapaxes(0, 1)


def _stacked_cell(state: State, inputs: State, products: jax.Array) -> State:
    """The hidden state has each layer's own, and then what each hands up to the next."""
    projected, kept = inputs
    own, from_below = jnp.split(products, [len(projected)])
    hidden, cell = lstm_cell(state, projected, own + jnp.pad(from_below, [(1, 0), (0, 0), (0, 0)]))
    return jnp.concatenate([hidden, hidden[:-1] * kept]), cell
