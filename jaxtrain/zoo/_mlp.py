"""A stack of dense layers."""

import itertools
from collections.abc import Sequence

import jax
from flax import nnx

from jaxtrain.layers import dense


class MLP(nnx.Module):
    """Dense layers from `sizes[0]` to `sizes[-1]` features, with a ReLU between each two."""

    def __init__(self, sizes: Sequence[int], *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([dense(*pair, rngs) for pair in itertools.pairwise(sizes)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for index, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if index else x)
        return x
