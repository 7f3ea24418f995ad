"""Dense layers whose first weights need no compiling."""

from flax import nnx

from jaxtrain.layers._bits import uniform, zeros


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
