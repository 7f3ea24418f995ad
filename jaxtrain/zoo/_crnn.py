"""A convolutional recurrent network for text lines (Shi, Bai and Yao, 2015), sized for a CPU."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.layers import LSTM, max_pool

STRIDE = 4


class CRNN(nnx.Module):
    """Two convolutions, each followed by pooling, then a bidirectional LSTM."""

    def __init__(self, height: int, classes: int, *, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.he_uniform()
        self.first = nnx.Conv(1, 32, (3, 3), kernel_init=init, rngs=rngs)
        self.second = nnx.Conv(32, 64, (3, 3), kernel_init=init, rngs=rngs)
        self.lstm = LSTM(64 * (height // STRIDE), 100, direction="both", rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(200, classes, rngs=rngs)

    def __call__(self, images: jax.Array, widths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Map (rows, height, width, 1) to logits of (rows, frames, classes), and frame counts."""
        x = images
        for convolution in (self.first, self.second):
            real = jnp.arange(x.shape[2]) < widths[:, None]
            x = jax.nn.relu(max_pool(convolution(x * real[:, None, :, None]), (2, 2)))
            widths = widths // 2
        x = x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
        return self.output(self.dropout(self.lstm(x, widths))), widths
