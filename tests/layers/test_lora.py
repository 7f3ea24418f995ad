from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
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


class Bare(nnx.Module):
    def __init__(self, rngs):
        self.weight = nnx.Param(jax.random.normal(rngs.params(), (6, 6)) / 3)
        self.gain = nnx.Param(jnp.ones(6))

    def __call__(self, x):
        return self.gain[...] * (x @ self.weight[...])


def block(rngs):
    attention = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)
    return nnx.Sequential(
        nnx.LayerNorm(6, rngs=rngs), attention, nnx.Conv(6, 6, 3, rngs=rngs), Bare(rngs)
    )


class Scanned(nnx.Module):
    """Layers that are stacked along `axes`, and one that is not."""

    def __init__(self, make, axes, rngs):
        for size in reversed(axes):
            make = nnx.split_rngs(splits=size)(nnx.vmap(make))
        self.axes, self.blocks, self.last = axes, make(rngs), nnx.Linear(6, 6, rngs=rngs)

    def __call__(self, x):
        through = lambda x, layer: jnp.tanh(layer(x))  # noqa: E731
        for _ in self.axes:
            through = nnx.scan(through, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.last(through(x, self.blocks))


MODELS = {
    "scanned": lambda rngs: (Scanned(block, (2,), rngs), "*"),
    "scanned twice": lambda rngs: (Scanned(lambda r: nnx.Linear(6, 6, rngs=r), (3, 2), rngs), "*"),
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


def factor_shapes(module, **options):
    model = jt.layers.add_lora(jt.Model("q", module), rank=1, **options)
    return {name: x.shape for name, x in model.get_parameters().items() if name.endswith("down")}


def test_each_layer_of_a_stack_has_a_correction_of_its_own_and_its_vectors_have_none():
    stacked = factor_shapes(Scanned(block, (3,), nnx.Rngs(0)))
    single = factor_shapes(block(nnx.Rngs(0)))
    expected = {f"blocks/{name}": (3, *shape) for name, shape in single.items()}
    assert stacked == expected | {"last/kernel_lora/down": (6, 1)}


def test_a_stack_of_bare_parameters_is_told_by_their_shapes_unless_its_axes_are_given():
    name = "blocks/weight_lora/down"
    assert factor_shapes(Scanned(Bare, (3,), nnx.Rngs(0)))[name] == (3, 6, 1)
    assert factor_shapes(Scanned(Bare, (3,), nnx.Rngs(0)), stacked_axes=0)[name] == (18, 1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_weights_have_32_bit_corrections_and_keep_their_dtype(dtype, tmp_path):
    def adapted():
        layer = nnx.Linear(6, 3, param_dtype=dtype, rngs=nnx.Rngs(0))
        return jt.layers.add_lora(jt.Model("q", layer), rank=2)

    model, x = adapted(), X.astype(dtype)
    before = snapshot(model)
    options = {"optimizer": optax.adam(1e-4), "epochs": 2, "progress": False}
    jt.fit(model, objective, [X], workdir=tmp_path / "run", **options)
    # A step of this size is under half the spacing of 16-bit numbers near 0.3.
    assert (snapshot(model)["kernel_lora/down"] != before["kernel_lora/down"]).all()
    model.save_parameters(tmp_path / "file")
    jt.load_run(tmp_path / "run").restore(restored := adapted())
    (loaded := adapted()).load_parameters(tmp_path / "file")
    assert_same(snapshot(restored), snapshot(model))
    assert_same(snapshot(loaded), snapshot(model))

    model.module.kernel_lora.up[...] = jnp.full((2, 3), 0.1)
    trained = model(x)
    merged = jt.layers.merge_lora(model)(x)
    assert trained.dtype == merged.dtype == model.module.kernel.dtype == dtype
    np.testing.assert_allclose(np.float32(merged), np.float32(trained), atol=0.04)


@pytest.mark.parametrize("way", ["run", "folder", "file", "copy"])
def test_what_was_learnt_with_another_alpha_gives_the_same_outputs(way, tmp_path):
    def adapted(alpha):
        return jt.layers.add_lora(jt.Model("q", nnx.Linear(6, 3, rngs=nnx.Rngs(0))), alpha=alpha)

    trained, other, folder = adapted(2), adapted(16), tmp_path / "run" if way == "folder" else None
    options = {"optimizer": optax.adam(0.1), "epochs": 2, "progress": False}
    run = jt.fit(trained, objective, [X], workdir=folder, **options)
    if way == "file":
        trained.save_parameters(tmp_path / "file")
        other.load_parameters(tmp_path / "file")
    elif way == "copy":
        other.sync_from(trained)
    else:
        (jt.load_run(folder) if folder else run).restore(other)
    np.testing.assert_allclose(other(X), trained(X), atol=1e-5)


def test_an_earlier_file_with_16_bit_corrections_is_read(tmp_path):
    layer = nnx.Linear(6, 3, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    model = jt.layers.add_lora(jt.Model("q", layer), rank=2)
    arrays = {name: np.full(x.shape, 0.25, np.float16) for name, x in snapshot(model).items()}
    safetensors.numpy.save_file(arrays, tmp_path / "file", {"jaxtrain_format": "1"})
    model.load_parameters(tmp_path / "file")
    up = snapshot(model)["kernel_lora/up"]
    assert up.dtype == np.float32 and (up == 0.25).all()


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


def small(alpha=None):
    model = jt.Model("q", nnx.Linear(6, 6, rngs=nnx.Rngs(0)))
    return jt.layers.add_lora(model, rank=1, alpha=alpha) if alpha else model


def test_an_earlier_shallow_copy_follows_adding_and_merging():
    model = small()
    actor, target, before = model.shallowcopy(), model.deepcopy("target"), model(X)
    jt.layers.add_lora(model, rank=1)
    model.module.kernel_lora.up[...] += 1
    adapted = model(X)
    assert not np.allclose(adapted, before)
    np.testing.assert_array_equal(actor(X), adapted)
    np.testing.assert_array_equal(target(X), before)
    jt.layers.merge_lora(deepcopy(model))
    assert "kernel_lora/up" in actor.get_parameters()
    jt.layers.merge_lora(actor)
    assert list(model.get_parameters()) == list(actor.get_parameters()) == ["bias", "kernel"]
    np.testing.assert_allclose(model(X), adapted, atol=1e-4)


def test_a_saved_state_opens_only_with_its_own_alpha(tmp_path):
    first, same, other = (jt.Step(small(x), objective, "sgd", devices=1) for x in (1, 1, 16))
    state, _ = first(first.init(), X)
    with jt.Checkpoints(tmp_path) as saved:
        saved.save(1, {"state": state})
        assert_same(saved.latest({"state": same.init()})["state"].params, state.params)
        with pytest.raises(jt.JaxtrainError, match="was 1, and is now 16"):
            saved.latest({"state": other.init()})
        saved.save(2, state._replace(extras={}))  # As earlier releases saved it.
        assert_same(saved.latest(same.init()).params, state.params)
