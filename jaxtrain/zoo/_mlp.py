"""A stack of dense layers."""

import itertools
from collections.abc import Sequence

import jax
from flax import nnx

from jaxtrain.layers import uniform, zeros


class MLP(nnx.Module):
    """Dense layers from `sizes[0]` to `sizes[-1]` features, with a ReLU between each two."""

    def __init__(self, sizes: Sequence[int], *, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([dense(*pair, rngs) for pair in itertools.pairwise(sizes)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for index, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if index else x)
        return x


def dense(
    inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = 1.0, *, precision: str | None = None
) -> nnx.Linear:
    """Return a layer whose weights are uniform within `gain / sqrt(inputs)`, as in PyTorch.

    One that leads from the history straight to the forecast learns sums and differences of the
    data, and so needs `precision="highest"` on an accelerator.
    """
    init = uniform(gain / inputs**0.5)
    return nnx.Linear(
        inputs, outputs, kernel_init=init, bias_init=zeros, precision=precision, rngs=rngs
    )
