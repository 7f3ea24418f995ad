import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from regression import assert_same, fit, linear, mlp, scripted, snapshot, table

import jaxtrain as jt

X = table(5)["x"]


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(3, 3, rngs=rngs)
        self.second = nnx.Linear(3, 3, rngs=rngs)
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(self.first(x))


class Summer(nnx.Module):
    """Outputs the running sum of its scaled inputs."""

    def __init__(self):
        self.gain = nnx.Param(jnp.ones(3))
        self.total = jt.RecurrentState(jnp.zeros((1, 3)))

    def __call__(self, x):
        self.total[...] = self.total.read(len(x)) + self.gain * x
        return self.total[...]


def test_parameters_are_named_by_path_without_the_scope():
    model = mlp()
    trainable = {"hidden/kernel", "norm/scale", "norm/bias", "head/kernel", "head/bias"}
    assert set(model.get_parameters()) == trainable
    assert set(model.get_parameters(grad_only=False)) == trainable | {"norm/mean", "norm/var"}
    assert repr(model) == "Model('q', MLP, 37 trainable parameters)"


@pytest.mark.parametrize("arguments", [("", nnx.Module()), (nnx.Module(), "q"), ("q", jnp.tanh)])
def test_a_bad_name_or_module_is_refused(arguments):
    with pytest.raises(jt.JaxtrainError):
        jt.Model(*arguments)


def test_a_deep_copy_stays_intact_when_the_original_trains():
    model = mlp()
    target = model.deepcopy("target")
    before = snapshot(model)
    fit(model)
    assert target.scope_name == "target"
    assert_same(target, before)
    assert not np.allclose(snapshot(model)["norm/mean"], before["norm/mean"])


def test_a_deep_copy_survives_donation_of_the_original():
    model = linear()
    target, before = model.deepcopy("target"), snapshot(model)
    jax.jit(lambda p: jax.tree.map(jnp.negative, p), donate_argnums=0)(model.get_parameters())
    assert_same(target, before)


def test_tied_weights_stay_tied_through_copying_and_training():
    model = jt.Model("q", Tied())
    target = model.deepcopy("target")
    fit(target)
    assert target.module.first.kernel is target.module.second.kernel
    assert not np.allclose(target.module.first.kernel[...], model.module.first.kernel[...])
    assert set(target.get_parameters()) == {"first/kernel", "first/bias", "second/bias"}


def test_scope_names_are_unique_among_copies():
    model = linear()
    target = model.deepcopy("target")
    for source, name in [(model, "q"), (model, "target"), (target, "q"), (target, "target")]:
        with pytest.raises(ValueError, match=name):
            source.deepcopy(name)
    with pytest.raises(ValueError, match="taken"):
        model.shallowcopy().deepcopy("target")
    with pytest.raises(ValueError, match="own scope"):
        model.deepcopy("q", replace=True)
    assert model.deepcopy("target", replace=True).scope_name == "target"
    assert linear().deepcopy("target").scope_name == "target"


def test_a_failed_copy_does_not_take_its_name(monkeypatch):
    model = linear()
    with monkeypatch.context() as patch:
        patch.setattr(nnx, "clone", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.deepcopy("target")
    assert model.deepcopy("target").scope_name == "target"


def test_a_shallow_copy_sees_every_later_change(tmp_path):
    model = mlp()
    actor = model.shallowcopy()
    assert actor.scope_name == "q"
    other = mlp(seed=1)
    other.save_parameters(tmp_path / "other.safetensors")
    changes = [
        lambda: fit(model),
        lambda: model.load_parameters(tmp_path / "other.safetensors"),
        lambda: model.sync_from(mlp(seed=2), 0.5),
        lambda: fit(model, stopper=jt.EarlyStopping(), evaluate=scripted([1, 2])),
        lambda: fit(actor),
    ]
    for change in changes:
        before = snapshot(actor)
        change()
        assert_same(actor, model)
        assert not np.allclose(snapshot(actor)["head/kernel"], before["head/kernel"])


def test_copies_own_their_random_state_and_draw_other_masks():
    def dropper():
        return jt.Model("d", nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    model, ones = dropper(), jnp.ones(64)
    copies = [model.shallowcopy(), model.shallowcopy(), model.deepcopy("e")]
    masks = [tuple(np.asarray(m(ones))) for m in (*copies, model)]
    assert len(set(masks)) == 4
    assert masks[-1] == tuple(np.asarray(dropper()(ones)))


def test_sync_blends_parameters_and_statistics():
    source, target = mlp(seed=1), mlp("target", seed=2)
    source(X)
    new, old = snapshot(source), snapshot(target)
    target.sync_from(source, tau=0)
    assert_same(target, old)
    target.sync_from(source, tau=0.25)
    assert_same(target, {name: 0.25 * new[name] + 0.75 * old[name] for name in new}, 1e-6)
    target.module.head.bias[...] = jnp.full(1, jnp.nan)
    target.sync_from(source)
    assert_same(target, new)


@pytest.mark.parametrize("tau", [-0.1, 1.1, float("nan"), "1"])
def test_tau_must_be_between_0_and_1(tau):
    with pytest.raises(ValueError, match="tau"):
        linear().sync_from(linear(), tau)


def test_sync_from_another_shape_is_refused():
    with pytest.raises(ValueError, match="hidden/kernel"):
        mlp().sync_from(mlp(width=7))


def test_frozen_parts_are_left_alone_even_by_weight_decay():
    model = mlp()
    model.freeze("hidden", "norm")
    target, before = model.deepcopy("target"), snapshot(model)
    assert set(target.get_parameters()) == {"head/kernel", "head/bias"}
    fit(target, optimizer=jt.optim.named("adamw", weight_decay=0.5))
    moved = {name for name, x in snapshot(target).items() if not np.array_equal(x, before[name])}
    assert moved == {"head/kernel", "head/bias"}
    target.unfreeze()
    assert len(target.get_parameters()) == 5
    assert len(model.get_parameters()) == 2


def test_freezing_takes_patterns_and_refuses_unknown_paths():
    model = mlp()
    with pytest.raises(ValueError, match="nothing at 'hid'"):
        model.freeze("head", "hid")
    model.freeze("*/bias")
    assert set(model.get_parameters()) == {"hidden/kernel", "norm/scale", "head/kernel"}
    model.freeze()
    with pytest.raises(ValueError, match="no trainable"):
        fit(model)


def test_recurrent_state_can_be_read_set_and_reset():
    model = jt.Model("r", Summer())
    assert model.is_recurrent()
    assert not linear().is_recurrent()
    model(X)
    assert model.internal_state_shapes() == {"total": (3,)}
    assert "total" not in model.get_parameters(grad_only=False)
    saved = model.get_internal_states()
    np.testing.assert_allclose(model(X), 2 * X)
    model.set_internal_states(saved)
    np.testing.assert_allclose(model(X), 2 * X)
    with pytest.raises(ValueError, match="reset_internal_states"):
        model(X[:2])
    model.reset_internal_states()
    np.testing.assert_allclose(model(X[:2]), X[:2])


@pytest.mark.parametrize("states", [{}, {"total": np.ones(3)}, {"other": np.ones((2, 3))}])
def test_states_of_the_wrong_name_or_shape_are_refused(states):
    with pytest.raises(ValueError, match="total"):
        jt.Model("r", Summer()).set_internal_states(states)


def test_a_shallow_copy_owns_its_recurrent_state():
    model = jt.Model("r", Summer())
    actor = model.shallowcopy()
    actor(X)
    assert not model.get_internal_states()["total"].any()


def test_fit_resets_recurrent_state_for_each_batch_and_leaves_the_models_own():
    model = jt.Model("r", Summer())
    model(X)
    data = table()
    run = fit(
        model,
        lambda net, batch: jt.Loss(net(batch["x"])[:, 0]),
        jt.data.arrays(data, 8),
        optimizer=jt.optim.named("sgd", lr=0),
    )
    assert run.history[-1]["loss"] == pytest.approx(data["x"][:, 0].mean(), abs=1e-6)
    np.testing.assert_array_equal(model.get_internal_states()["total"], X)


def test_a_sequence_fed_step_by_step_equals_the_whole():
    model = jt.Model("r", jt.layers.LSTM(3, 4, stateful=True, rngs=nnx.Rngs(0)))
    x = np.random.default_rng(0).normal(size=(2, 5, 3))
    whole = model(x)
    model.reset_internal_states()
    stepwise = np.concatenate([model(x[:, t : t + 1]) for t in range(5)], axis=1)
    np.testing.assert_allclose(stepwise, whole, atol=1e-6)


def test_saved_parameters_come_back_exactly(tmp_path):
    model, other = mlp(), mlp("other", seed=1)
    model(X)
    model.save_parameters(tmp_path / "new folder" / "q.safetensors")
    other.load_parameters(tmp_path / "new folder" / "q.safetensors")
    assert_same(model, other)


def test_a_failed_load_lists_what_differs_and_changes_nothing(tmp_path):
    saved = mlp(seed=1)
    saved.module.head = nnx.Linear(6, 2, use_bias=False, rngs=nnx.Rngs(0))
    saved.module.extra = nnx.Param(jnp.ones(()))
    saved.module.norm.scale = nnx.Param(jnp.ones(6, jnp.bfloat16))
    saved.save_parameters(tmp_path / "p")
    model = mlp()
    with pytest.raises(ValueError, match="does not fit") as raised:
        model.load_parameters(tmp_path / "p")
    for line in (
        "head/bias is missing",
        "extra is not in the model",
        "head/kernel is float32[6, 2], but float32[6, 1]",
        "norm/scale is bfloat16[6], but float32[6]",
    ):
        assert line in str(raised.value)
    assert_same(model, mlp())


def test_missing_and_damaged_parameter_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        linear().load_parameters(tmp_path / "nowhere")
    (tmp_path / "junk").write_bytes(b"not tensors")
    with pytest.raises(jt.JaxtrainError, match="junk is damaged"):
        linear().load_parameters(tmp_path / "junk")


def test_two_variables_that_would_share_a_name_are_refused():
    inner, outer = (nnx.Param(jnp.zeros(1)) for _ in range(2))
    with pytest.raises(jt.JaxtrainError, match="would both be called 'a/b'"):
        jt.Model("q", nnx.Dict({"a": nnx.Dict({"b": inner}), "a/b": outer})).get_parameters()
