"""Dense layers whose first weights need no compiling."""

from flax import nnx

from jaxtrain.layers._bits import uniform, zeros


def dense(
    inputs: int, outputs: int, rngs: nnx.Rngs, gain: float = 1.0, *, precision: str | None = None
) -> nnx.Linear:
    """Return a layer whose weights are uniform within `gain / sqrt(inputs)`, as in PyTorch.

    Args:
        inputs: The size of the input's last axis.
        outputs: That of the output's.
        rngs: Draws the first weights. The bias starts at 0.
        gain: With 0, the layer starts by returning zeros.
        precision: A layer that leads from the history straight to the forecast learns sums and
            differences of the data, and so needs `"highest"` on an accelerator.

    Examples:
        >>> layer = jt.layers.dense(4, 2, nnx.Rngs(0))
        >>> layer(jnp.ones((3, 4))).shape
        (3, 2)
    """
    init = uniform(gain / inputs**0.5)
    return nnx.Linear(
        inputs, outputs, kernel_init=init, bias_init=zeros, precision=precision, rngs=rngs
    )
