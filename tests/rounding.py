"""A CPU that rounds the operands of float32 products and convolutions, as accelerators do."""

import contextlib
from unittest import mock

import jax
import numpy as np

# The format that each rounds to unless it is asked for more, and the bits of its fraction.
FORMATS = {"tpu": ("bfloat16", 7), "gpu": ("tensorfloat32", 10)}
_FULL = (jax.lax.Precision.HIGHEST,) * 2


@contextlib.contextmanager
def rounding_of(chip):
    """Round in all that is traced inside, but for what asks for `precision="highest"`.

    Gradients are rounded as they leave a product too, which is a little harsher than the chips.
    """
    name, bits = FORMATS[chip]
    before = jax.config.jax_default_matmul_precision
    with contextlib.ExitStack() as stack:
        for primitive in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p):
            stack.enter_context(mock.patch.object(primitive, "bind", _rounded(primitive, bits)))
        # A CPU ignores this setting, but JAX's caches keep the traces of each value apart.
        jax.config.update("jax_default_matmul_precision", name)
        stack.callback(jax.config.update, "jax_default_matmul_precision", before)
        yield


def _rounded(primitive, bits):
    bind = primitive.bind

    def shorten(x):
        return jax.lax.reduce_precision(x, 8, bits) if x.dtype == np.float32 else x

    def rounding_bind(*operands, precision, **settings):
        if precision != _FULL:
            operands = map(shorten, operands)
        return bind(*operands, precision=precision, **settings)

    return rounding_bind
