import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from regression import assert_same, snapshot

import jaxtrain as jt

X = np.random.default_rng(0).normal(size=(8, 5, 6)).astype(np.float32)


class Own(nnx.Module):
    """Reads its layer's kernel itself, and has a weight that is tied and one of its own."""

    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(6, 6, rngs=rngs), nnx.Linear(6, 6, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.mix = nnx.Param(jnp.eye(6))

    def __call__(self, x):
        return jnp.tanh(self.first(x)) @ self.second.kernel[...] @ self.mix[...]


class Attending(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(3)(linen.MultiHeadDotProductAttention(2)(x))


class Recurring(nnx.Module):
    def __init__(self, rngs):
        self.lstm = jt.layers.LSTM(6, 4, rngs=rngs)

    def __call__(self, x):
        return jax.tree.leaves(self.lstm(x))[0]


MODELS = {
    "linear": lambda rngs: (nnx.Linear(6, 3, rngs=rngs), "*"),
    "attention": lambda rngs: (
        nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs),
        "*/query",
        "out",
    ),
    "convolution": lambda rngs: (nnx.Sequential(nnx.Conv(6, 4, 3, rngs=rngs)), "layers/0"),
    "own": lambda rngs: (Own(rngs), "first", "mix"),
    "linen": lambda rngs: (Attending(), "*/query", "Dense_0"),
    "recurrent": lambda rngs: (Recurring(rngs), "lstm"),
}


def objective(net, x):
    return jt.Loss((net(x) - 1) ** 2)


@pytest.mark.parametrize("kind", MODELS)
def test_only_the_corrections_learn_and_merging_keeps_the_outputs(kind):
    module, *paths = MODELS[kind](nnx.Rngs(0))
    model = jt.Model("q", module, X if kind == "linen" else None)
    weights, outputs = snapshot(model), model(X)
    jt.layers.add_lora(model, *paths, rank=2)
    np.testing.assert_allclose(model(X), outputs, atol=1e-6)
    assert all("_lora/" in name for name in model.get_parameters())

    run = jt.fit(model, objective, [X], optimizer=optax.adam(0.01), epochs=10, progress=False)
    assert run.history[-1]["loss"] < 0.98 * run.history[0]["loss"]
    assert_same({name: snapshot(model)[name] for name in weights}, weights)
    trained, twin, copy = model(X), model.shallowcopy(), model.deepcopy("copy")

    jt.layers.merge_lora(model)
    assert list(model.get_parameters()) == list(weights)
    for each in (model, twin, copy):
        np.testing.assert_allclose(each(X), trained, atol=1e-5)


def test_a_correction_is_alpha_over_rank_times_the_product_of_its_factors():
    model = jt.layers.add_lora(jt.Model("q", nnx.Linear(6, 3, rngs=nnx.Rngs(0))), rank=2, alpha=3)
    model.module.kernel_lora.up[...] = jnp.ones((2, 3))
    own = snapshot(model)
    kernel = own["kernel"] + 1.5 * own["kernel_lora/down"] @ own["kernel_lora/up"]
    np.testing.assert_allclose(nnx.jit(lambda net: net(X))(model.module), X @ kernel, atol=1e-5)


def test_a_dense_layer_never_computes_a_gradient_of_its_kernels_size():
    model = jt.layers.add_lora(jt.Model("q", nnx.Linear(6, 3, rngs=nnx.Rngs(0))), rank=2)
    step = jt.Step(model, objective, optax.adam(0.1), ema=0.9, devices=1)
    program = str(jax.make_jaxpr(lambda state: step(state, X))(step.init()))
    assert "dot_general" in program
    assert "f32[6,3] = dot_general" not in program and "f32[3,6] = dot_general" not in program


def test_what_the_user_froze_stays_frozen_after_merging():
    model = jt.Model("q", nnx.Linear(6, 3, rngs=nnx.Rngs(0)))
    model.freeze("bias")
    assert list(jt.layers.merge_lora(jt.layers.add_lora(model)).get_parameters()) == ["kernel"]


def test_a_path_without_a_weight_or_with_lora_is_refused_and_changes_nothing():
    model = jt.Model("q", Own(nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"no weight for LoRA at 'third'.*first/kernel"):
        jt.layers.add_lora(model, "first", "third")
    assert len(model.get_parameters()) == 4
    with pytest.raises(ValueError, match="already LoRA at 'first'"):
        jt.layers.add_lora(jt.layers.add_lora(model), "first")
