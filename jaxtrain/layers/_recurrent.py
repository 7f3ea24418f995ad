"""Recurrent layers that ignore padding.

Only the products that need the previous step are inside the time loop. The input products, and the
gradient of the recurrent weights, are each one large product outside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError, check_choice
from jaxtrain._model import RecurrentState
from jaxtrain.layers._back_ends import by_back_end, scan
from jaxtrain.layers._bits import uniform

State = tuple[jax.Array, ...]
"""The hidden state and, for an LSTM, the cell state. Each is (directions, rows, features)."""

Cell = Callable[[State, Any, jax.Array], State]
"""`cell(state, projected input, projected hidden state)` gives the next state."""

_REVERSED = {"forward": (False,), "reverse": (True,), "both": (False, True)}


class _Recurrent(nnx.Module):
    """What an LSTM and a GRU share. They differ in their gates and in the parts of their state."""

    _GATE_BIASES: ClassVar[tuple[float, ...]]  # The first value of each gate's bias.
    _STATE_NAMES: ClassVar[tuple[str, ...]]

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
            name = type(self).__name__
            raise InputError(f"Only a forward {name} can carry its state from call to call.")
        self.features, self.direction, self.stateful = features, direction, stateful
        directions = len(_REVERSED[direction])
        bias = np.repeat(np.array(self._GATE_BIASES, np.float32), features)
        self.input_kernel = nnx.Param(_uniform(rngs, (directions, in_features, len(bias))))
        self.hidden_kernel = nnx.Param(_uniform(rngs, (directions, features, len(bias))))
        self.bias = nnx.Param(jax.device_put(np.tile(bias, (directions, 1))))
        if stateful:
            for name in self._STATE_NAMES:
                setattr(self, name, RecurrentState(jnp.zeros((1, features))))

    def __call__(self, x: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
        """Map (rows, time, in_features) to (rows, time, directions * features).

        `lengths` has shape (rows,). Steps from each row's length on are padding: they give zeros
        and leave the state alone.
        """
        if not self.stateful:
            return self.run(x, lengths)[0]
        variables = [getattr(self, name) for name in self._STATE_NAMES]
        before = tuple(variable.read(x.shape[0])[None] for variable in variables)
        y, after = self.run(x, lengths, before)
        for variable, part in zip(variables, after, strict=True):
            variable[...] = part[0]
        return y

    def run(
        self, x: jax.Array, lengths: jax.Array | None = None, state: State | None = None
    ) -> tuple[jax.Array, State]:
        """Like a call, but from a given state, and also returning the last state.

        The state that a stateful layer carries is neither read nor changed.

        Args:
            x: Shape (rows, time, in_features).
            lengths: Each row's real steps, shape (rows,). By default, all of them.
            state: `(hidden, cell)` for an LSTM and `(hidden,)` for a GRU, each of shape
                (directions, rows, features). By default, zeros.

        Returns:
            The outputs, shape (rows, time, directions * features), and the last state.
        """
        projected = project(x, self.input_kernel[...], self.bias[...])
        if state is None:
            state = (jnp.zeros((len(projected), x.shape[0], self.features)),) * len(
                self._STATE_NAMES
            )
        kernel = self.hidden_kernel[...]
        return recur(self._cell(), projected, kernel, state, lengths, _REVERSED[self.direction])

    def _cell(self) -> Cell:
        raise NotImplementedError


class LSTM(_Recurrent):
    """A long short-term memory over a batch of padded sequences.

    A call maps (rows, time, in_features), and optionally each row's length, to
    (rows, time, directions * features). The gates are in the order input, forget, cell, output.

    Args:
        in_features: The size of the input's last axis.
        features: The size of the hidden state in each direction.
        direction: `"forward"`, `"reverse"` or `"both"`.
        stateful: Carry the state from one call to the next, as the `jt.RecurrentState`s `hidden`
            and `cell`. Only a forward layer can.
        rngs: Draws the first weights.

    Examples:
        >>> lstm = jt.layers.LSTM(3, 4, direction="both", rngs=nnx.Rngs(0))
        >>> x, lengths = jnp.ones((2, 5, 3)), jnp.array([5, 2])
        >>> y = lstm(x, lengths)
        >>> y.shape
        (2, 5, 8)
        >>> bool(y[1, 2:].any())  # Padding gives zeros.
        False
        >>> y, (hidden, cell) = lstm.run(x, lengths)
        >>> hidden.shape
        (2, 2, 4)
    """

    # An open forget gate lets gradients reach far back from the first step.
    _GATE_BIASES = (0, 1, 0, 0)
    _STATE_NAMES = ("hidden", "cell")

    def _cell(self) -> Cell:
        return lstm_cell


def lstm_cell(state: State, from_input: jax.Array, from_hidden: jax.Array) -> State:
    # In 16 bits, a nearly shut gate would be shut for good.
    inputs = (from_input + from_hidden).astype(jnp.promote_types(from_input.dtype, jnp.float32))
    enter, keep, candidate, show = by_back_end(inputs, cpu=_gates_at_once, accelerator=_gates)
    cell = keep * state[1] + enter * candidate
    return (show * jnp.tanh(cell)).astype(state[0].dtype), cell.astype(state[1].dtype)


def _gates(inputs: jax.Array) -> State:
    enter, keep, candidate, show = jnp.split(inputs, 4, axis=-1)
    return jax.nn.sigmoid(enter), jax.nn.sigmoid(keep), jnp.tanh(candidate), jax.nn.sigmoid(show)


def _gates_at_once(inputs: jax.Array) -> State:
    """The same, since a sigmoid is (1 + tanh(x / 2)) / 2. On a GPU it would take a kernel more."""
    slopes = np.repeat([0.5, 0.5, 1, 0.5], inputs.shape[-1] // 4).astype(inputs.dtype)
    enter, keep, candidate, show = jnp.split(jnp.tanh(inputs * slopes), 4, axis=-1)
    return (1 + enter) / 2, (1 + keep) / 2, candidate, (1 + show) / 2


class GRU(_Recurrent):
    """A gated recurrent unit over a batch of padded sequences.

    A call maps (rows, time, in_features), and optionally each row's length, to
    (rows, time, directions * features). The gates are in the order reset, update, candidate. The
    reset gate follows the hidden product.

    Args:
        in_features: The size of the input's last axis.
        features: The size of the hidden state in each direction.
        direction: `"forward"`, `"reverse"` or `"both"`.
        stateful: Carry the state from one call to the next, as the `jt.RecurrentState` `hidden`.
            Only a forward layer can.
        rngs: Draws the first weights.

    Examples:
        >>> gru = jt.layers.GRU(3, 4, stateful=True, rngs=nnx.Rngs(0))
        >>> x = jnp.ones((2, 6, 3))
        >>> whole, (hidden,) = gru.run(x)
        >>> whole.shape, hidden.shape
        ((2, 6, 4), (1, 2, 4))
        >>> first, second = gru(x[:, :3]), gru(x[:, 3:])  # The second call goes on from the first.
        >>> np.allclose(second, whole[:, 3:], atol=1e-3)
        True
    """

    _GATE_BIASES = (0, 0, 0)
    _STATE_NAMES = ("hidden",)

    def _cell(self) -> Cell:
        return _gru_cell


def _gru_cell(state: State, from_input: jax.Array, from_hidden: jax.Array) -> State:
    given, held = jnp.split(from_input, 3, axis=-1), jnp.split(from_hidden, 3, axis=-1)
    reset, keep = jax.nn.sigmoid(given[0] + held[0]), jax.nn.sigmoid(given[1] + held[1])
    return (keep * state[0] + (1 - keep) * jnp.tanh(given[2] + reset * held[2]),)


def _uniform(rngs: nnx.Rngs, shape: tuple[int, int, int]) -> jax.Array:
    return uniform((6 / (shape[1] + shape[2])) ** 0.5)(rngs.params(), shape)


def project(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> list[jax.Array]:
    """Map (rows, time, in_features) to one array of (time, rows, gates) for each direction."""
    x = jnp.swapaxes(jnp.asarray(x, kernel.dtype), 0, 1)
    if jax.export.is_symbolic_dim(x.shape[0]):  # JAX can't prove that `rows * (w - 1)` is a size.
        return [x @ kernel[i] + bias[i] for i in range(len(kernel))]
    # As a plain matrix, or a CPU transposes the whole gradient to find the kernel's.
    flat, shape = jax.lax.collapse(x, 0, 2), (*x.shape[:2], kernel.shape[-1])
    return [(flat @ kernel[i] + bias[i]).reshape(shape) for i in range(len(kernel))]


# With `jit`, a call outside any step does not compile its loop anew each time.
@partial(jax.jit, static_argnames=("cell", "reverse"), inline=True)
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
        steps = jnp.arange(projected[0].shape[0])[:, None, None] < jnp.asarray(lengths)[:, None]
        real = jnp.stack(in_order([steps] * len(reverse)), axis=1)
    state = tuple(part.astype(kernel.dtype) for part in state)
    hidden, state = loop(cell, jnp.stack(in_order(projected), axis=1), kernel, state, real)
    if real is not None:
        hidden = jnp.where(real, hidden, 0)
    return jnp.concatenate(in_order(jnp.unstack(hidden, axis=1)), axis=-1).swapaxes(0, 1), state


def _masked(cell: Cell, state: State, x: jax.Array, from_hidden: jax.Array, is_real: Any) -> State:
    new = cell(state, x, from_hidden)
    return new if is_real is None else jax.tree.map(partial(jnp.where, is_real), new, state)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def loop(cell: Cell, xs: Any, kernel: jax.Array, state: State, real: Any) -> Any:
    """Return the hidden state after each step, and the last state."""

    def step(state: State, inputs: Any) -> tuple[State, jax.Array]:
        x, is_real = inputs
        state = _masked(cell, state, x, state[0] @ kernel, is_real)
        return state, state[0]

    last, hidden = scan(step, state, (xs, real))
    return hidden, last


def _loop_forward(cell: Cell, xs: jax.Array, kernel: jax.Array, state: State, real: Any) -> Any:
    def step(state: State, inputs: Any) -> tuple[State, Any]:
        x, is_real = inputs
        from_hidden = state[0] @ kernel
        return _masked(cell, state, x, from_hidden, is_real), (state, from_hidden)

    last, (before, from_hidden) = scan(step, state, (xs, real))
    hidden = jnp.concatenate([before[0], last[0][None]])[1:]
    return (hidden, last), (xs, kernel, real, before, from_hidden)


def _loop_backward(cell: Cell, saved: Any, cotangents: Any) -> Any:
    (xs, kernel, real, before, from_hidden), (d_hidden, d_last) = saved, cotangents
    transposed = kernel.mT  # A CPU is four times quicker if this is ready before the loop.

    def step(d_state: State, inputs: Any) -> tuple[State, Any]:
        d_output, is_real, *arguments = inputs
        # Working the gates out again is quicker than storing each of them.
        _, pullback = jax.vjp(partial(_masked, cell, is_real=is_real), *arguments)
        d_state, d_x, d_product = pullback((d_state[0] + d_output, *d_state[1:]))
        d_state = d_state[0] + d_product @ transposed, *d_state[1:]
        # An LSTM just adds its two products, so they have one gradient.
        return d_state, (d_x,) if cell is lstm_cell else (d_x, d_product)

    inputs = d_hidden, real, before, xs, from_hidden
    d_state, d_products = scan(step, d_last, inputs, reverse=True)
    d_kernel = jnp.einsum("tdrh,tdrg->dhg", before[0], d_products[-1])
    return d_products[0], d_kernel, d_state, None


loop.defvjp(_loop_forward, _loop_backward)
