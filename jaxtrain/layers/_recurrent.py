"""Recurrent layers that ignore padding.

Only the products that need the previous step are inside the time loop. The input products, and the
gradient of the recurrent weights, are each one large product outside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError, check_choice
from jaxtrain._model import RecurrentState
from jaxtrain.layers._bits import uniform, zeros

State = tuple[jax.Array, ...]
"""The hidden state and, for an LSTM, the cell state. Each is (directions, rows, features)."""

Cell = Callable[[State, Any, jax.Array], State]
"""`cell(state, projected input, projected hidden state)` gives the next state."""

_REVERSED = {"forward": (False,), "reverse": (True,), "both": (False, True)}


class LSTM(nnx.Module):
    """A long short-term memory over a batch of padded sequences.

    The gates are in the order input, forget, cell, output.

    Args:
        in_features: The size of the input's last axis.
        features: The size of the hidden state in each direction.
        direction: `"forward"`, `"reverse"` or `"both"`.
        stateful: Carry the state from one call to the next, as `jt.RecurrentState`.
    """

    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        direction: str = "forward",
        stateful: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        check_choice("direction", direction, _REVERSED)
        if stateful and direction != "forward":
            raise InputError("Only a forward LSTM can carry its state from call to call.")
        self.features, self.direction, self.stateful = features, direction, stateful
        shape = (len(_REVERSED[direction]), 4 * features)
        self.input_kernel = nnx.Param(_uniform(rngs, (shape[0], in_features, shape[1])))
        self.hidden_kernel = nnx.Param(_uniform(rngs, (shape[0], features, shape[1])))
        # An open forget gate lets gradients reach far back from the first step.
        bias = np.tile(np.repeat(np.array([0, 1, 0, 0], np.float32), features), (shape[0], 1))
        self.bias = nnx.Param(jax.device_put(bias))
        if stateful:
            self.hidden = RecurrentState(jnp.zeros((1, features)))
            self.cell = RecurrentState(jnp.zeros((1, features)))

    def __call__(self, x: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Map (rows, time, in_features) to (rows, time, directions * features).

        Steps from each row's length on are padding: they give zeros and leave the state alone.
        """
        if not self.stateful:
            return self.run(x, lengths)[0]
        before = self.hidden.read(len(x))[None], self.cell.read(len(x))[None]
        y, (hidden, cell) = self.run(x, lengths, before)
        self.hidden[...], self.cell[...] = hidden[0], cell[0]
        return y

    def run(
        self, x: jax.Array, lengths: jax.Array | None = None, state: State | None = None
    ) -> tuple[jax.Array, State]:
        """Like a call, but from a given state, and also returning the last state."""
        projected = project(x, self.input_kernel[...], self.bias[...])
        if state is None:
            state = (jnp.zeros((len(projected), len(x), self.features)),) * 2
        kernel = self.hidden_kernel[...]
        return recur(_lstm_cell, projected, kernel, state, lengths, _REVERSED[self.direction])


def _lstm_cell(state: State, from_input: jax.Array, from_hidden: jax.Array) -> State:
    # A sigmoid is (1 + tanh(x / 2)) / 2, so one pass over the whole array serves all four gates.
    # In 16 bits, that sum would shut a gate for good.
    wide = jnp.promote_types(from_input.dtype, jnp.float32)
    slopes = np.repeat([0.5, 0.5, 1, 0.5], state[1].shape[-1]).astype(wide)
    enter, keep, candidate, show = jnp.split(jnp.tanh((from_input + from_hidden) * slopes), 4, -1)
    cell = ((1 + keep) * state[1] + (1 + enter) * candidate) / 2
    return ((1 + show) / 2 * jnp.tanh(cell)).astype(state[0].dtype), cell.astype(state[1].dtype)


class GRU(nnx.Module):
    """A gated recurrent unit over a batch of padded sequences, with the arguments of `LSTM`.

    The gates are in the order reset, update, candidate. The reset gate follows the hidden product.
    """

    def __init__(
        self, in_features: int, features: int, *, direction: str = "forward", rngs: nnx.Rngs
    ) -> None:
        check_choice("direction", direction, _REVERSED)
        self.features, self.direction = features, direction
        shape = (len(_REVERSED[direction]), 3 * features)
        self.input_kernel = nnx.Param(_uniform(rngs, (shape[0], in_features, shape[1])))
        self.hidden_kernel = nnx.Param(_uniform(rngs, (shape[0], features, shape[1])))
        self.bias = nnx.Param(zeros(None, shape))

    def __call__(self, x: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Map (rows, time, in_features) to (rows, time, directions * features)."""
        projected = project(x, self.input_kernel[...], self.bias[...])
        state = (jnp.zeros((len(projected), len(x), self.features)),)
        kernel = self.hidden_kernel[...]
        return recur(_gru_cell, projected, kernel, state, lengths, _REVERSED[self.direction])[0]


def _gru_cell(state: State, from_input: jax.Array, from_hidden: jax.Array) -> State:
    given, held = jnp.split(from_input, 3, axis=-1), jnp.split(from_hidden, 3, axis=-1)
    reset, keep = jax.nn.sigmoid(given[0] + held[0]), jax.nn.sigmoid(given[1] + held[1])
    return (keep * state[0] + (1 - keep) * jnp.tanh(given[2] + reset * held[2]),)


def _uniform(rngs: nnx.Rngs, shape: tuple[int, int, int]) -> jax.Array:
    return uniform((6 / (shape[1] + shape[2])) ** 0.5)(rngs.params(), shape)


def project(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> list[jax.Array]:
    """Map (rows, time, in_features) to one array of (time, rows, gates) for each direction."""
    x = jnp.swapaxes(jnp.asarray(x, kernel.dtype), 0, 1)
    # As a plain matrix, or a CPU transposes the whole gradient to find the kernel's.
    flat, shape = jax.lax.collapse(x, 0, 2), (*x.shape[:2], kernel.shape[-1])
    return [(flat @ kernel[i] + bias[i]).reshape(shape) for i in range(len(kernel))]


def recur(
    cell: Cell,
    projected: list[jax.Array],
    kernel: jax.Array,
    state: State,
    lengths: jax.Array | None,
    reverse: tuple[bool, ...],
) -> tuple[jax.Array, State]:
    """Run all directions in one loop. Gives (rows, time, directions * features) and the state."""

    def in_order(sequences: Any) -> list[jax.Array]:
        return [x[::-1] if flip else x for x, flip in zip(sequences, reverse, strict=True)]

    real = None
    if lengths is not None:
        steps = jnp.arange(len(projected[0]))[:, None, None] < jnp.asarray(lengths)[:, None]
        real = jnp.stack(in_order([steps] * len(reverse)), axis=1)
    state = tuple(part.astype(kernel.dtype) for part in state)
    hidden, state = _loop(cell, jnp.stack(in_order(projected), axis=1), kernel, state, real)
    if real is not None:
        hidden = jnp.where(real, hidden, 0)
    return jnp.concatenate(in_order(jnp.unstack(hidden, axis=1)), axis=-1).swapaxes(0, 1), state


def _scan(
    cell: Cell, xs: jax.Array, kernel: jax.Array, state: State, real: Any, nudges: Any = None
) -> tuple[jax.Array, State]:
    # Working the gates out again for the gradient is quicker than storing each of them.
    cell, transposed = jax.checkpoint(cell, prevent_cse=False), kernel.mT

    def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
        x, is_real, nudge = inputs
        from_hidden = _hidden_product(state[0], kernel, transposed)
        new = cell(state, x, from_hidden if nudge is None else from_hidden + nudge)
        if is_real is not None:
            new = jax.tree.map(partial(jnp.where, is_real), new, state)
        return new, new[0]

    state, hidden = jax.lax.scan(step, state, (xs, real, nudges))
    return hidden, state


@jax.custom_vjp
def _hidden_product(hidden: jax.Array, kernel: jax.Array, transposed: jax.Array) -> jax.Array:
    """`hidden @ kernel`. Its gradient is four times quicker on a CPU if the transpose is ready."""
    return hidden @ kernel


_hidden_product.defvjp(
    lambda hidden, kernel, transposed: (hidden @ kernel, transposed),
    lambda transposed, d_product: (d_product @ transposed, None, None),
)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _loop(cell: Cell, xs: jax.Array, kernel: jax.Array, state: State, real: Any) -> Any:
    return _scan(cell, xs, kernel, state, real)


def _loop_forward(cell: Cell, xs: jax.Array, kernel: jax.Array, state: State, real: Any) -> Any:
    # The gradient of a zero added to each hidden product is all that the kernel's gradient needs.
    # An LSTM just adds that product to its input, which then serves as that zero.
    (hidden, last), pullback = jax.vjp(
        lambda xs, state, nudges: _scan(cell, xs, kernel, state, real, nudges),
        xs,
        state,
        None if cell is _lstm_cell else jnp.zeros_like(xs),
    )
    return (hidden, last), (pullback, jnp.concatenate([state[0][None], hidden[:-1]]))


def _loop_backward(cell: Cell, saved: Any, cotangents: Any) -> Any:
    pullback, previous = saved
    d_xs, d_state, d_products = pullback(cotangents)
    d_products = d_xs if d_products is None else d_products
    return d_xs, jnp.einsum("tdrh,tdrg->dhg", previous, d_products), d_state, None


_loop.defvjp(_loop_forward, _loop_backward)
