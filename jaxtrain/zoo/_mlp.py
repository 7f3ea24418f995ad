"""A stack of dense layers."""

import itertools
from collections.abc import Sequence

import jax
from flax import nnx

from jaxtrain.layers import dense


class MLP(nnx.Module):
    """Dense layers from `sizes[0]` to `sizes[-1]` features, with a ReLU between each two.

    Args:
        sizes: The features of the input, of each hidden layer, and of the output.
        rngs: Draws the first weights.

    Examples:
        >>> jt.zoo.MLP([4, 16, 2], rngs=nnx.Rngs(0))(jnp.ones((3, 4))).shape
        (3, 2)
    """

    def __init__(self, sizes: Sequence[int], *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([dense(*pair, rngs) for pair in itertools.pairwise(sizes)])

    def __call__(self, x: jax.Array) -> jax.Array:
        """Map shape (..., sizes[0]) to (..., sizes[-1])."""
        for index, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if index else x)
        return x
