import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain as jt
from jaxtrain.layers._conformer import _add_shifts, _depthwise

X = np.random.default_rng(0).normal(size=(3, 9, 8)).astype("f")
LAYERS = {
    "attention": lambda: jt.layers.SelfAttention(8, 2, rngs=nnx.Rngs(0)),
    "convolution": lambda: jt.layers.GatedConvolution(8, 5, rngs=nnx.Rngs(0)),
    "block": lambda: jt.layers.ConformerBlock(8, heads=2, dropout=0, rngs=nnx.Rngs(0)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_padding_reaches_no_output_and_no_gradient(name):
    @jax.jit
    def outputs_and_grads(layer, x, lengths):
        y, pullback = jax.vjp(lambda layer: layer(x, lengths)[0, :4], layer)
        return y, nnx.state(pullback(jnp.cos(y))[0], nnx.Param)

    lengths = np.array([4, 9, 0])
    dirty = np.where(np.arange(9)[:, None] < lengths[:, None, None], X, np.nan)
    found = outputs_and_grads(LAYERS[name](), dirty, lengths)
    alone = outputs_and_grads(LAYERS[name](), X[:1, :4], None)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, alone)


def test_attention_is_jaxs_own_on_queries_and_keys_turned_as_complex_numbers():
    layer = LAYERS["attention"]()
    queries, keys, values = np.moveaxis(np.reshape(layer.project(X), (3, 9, 3, 2, 4)), 2, 0)
    turns = np.exp(1j * np.arange(9)[:, None, None] * [1, 0.01])

    def turned(x):
        z = (x[..., :2] + 1j * x[..., 2:]) * turns
        return np.concatenate([z.real, z.imag], axis=-1).astype("f")

    expected = jax.nn.dot_product_attention(turned(queries), turned(keys), values)
    np.testing.assert_allclose(layer(X), layer.merge(expected.reshape(X.shape)), atol=1e-5)


@pytest.mark.parametrize("convolve", [_add_shifts, _depthwise])
def test_both_back_ends_convolve_each_feature_as_numpy_does(convolve):
    kernel = np.random.default_rng(1).normal(size=(5, 8)).astype("f")
    expected = [np.correlate(X[1, :, k], kernel[:, k], "same") for k in range(8)]
    np.testing.assert_allclose(convolve(X, kernel)[1].T, expected, atol=1e-5)


def test_sizes_that_cannot_work_say_what_would():
    with pytest.raises(ValueError, match="multiple of twice the heads"):
        jt.layers.ConformerBlock(12, heads=4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="must be odd; got 4"):
        jt.layers.ConformerBlock(8, kernel=4, rngs=nnx.Rngs(0))
