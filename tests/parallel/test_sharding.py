"""A model and its state, split over the devices. tests/laws has the equality with a plain loop."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from regression import assert_same

import jaxtrain as jt

pytestmark = pytest.mark.cpu_only

WIDTH = 8
X = np.random.default_rng(0).normal(size=(22, WIDTH)).astype(np.float32)


class Net(nnx.Module):
    def __init__(self, dropout=0.0, last=WIDTH):
        rngs = nnx.Rngs(0)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, last, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(jnp.tanh(self.up(x))))


class Parallel(nnx.Module):
    """Megatron's pair of layers: one is split by columns, and the next by rows."""

    def __init__(self, annotated=True):
        def init(*axes):
            usual = nnx.initializers.lecun_normal()
            return nnx.with_partitioning(usual, axes) if annotated else usual

        rngs, self.annotated = nnx.Rngs(0), annotated
        self.up = nnx.Linear(WIDTH, WIDTH, kernel_init=init(None, "model"), rngs=rngs)
        self.down = nnx.Linear(WIDTH, WIDTH, kernel_init=init("model", None), rngs=rngs)

    def __call__(self, x):
        return self.down(jnp.tanh(self.up(x)))


def objective(net, x):
    return jt.Loss((net(x) - 1) ** 2)


def share(tree):
    """Return the share of a pytree's bytes that the first device holds."""
    arrays = [x for x in jax.tree.leaves(tree) if x.ndim]
    return sum(x.addressable_data(0).nbytes for x in arrays) / sum(x.nbytes for x in arrays)


def fitted(model, **options):
    data = jt.data.arrays(X, 10, resident=options.pop("resident", True))
    options = {"optimizer": optax.adam(0.05), "epochs": 2, "progress": False} | options
    return jt.fit(model, options.pop("objective", objective), data, data, **options)


def mesh_of(axis_type=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"ema": 0.5, "accumulate": 2, "resident": False, "precision": "bfloat16"},
        {"gradient": "scott", "strata": np.arange(len(X)) % 2, "full_batch": True},
    ],
    ids=["average", "anchors"],
)
def test_a_sharded_run_equals_the_replicated_one_with_its_dropout_and_best_epoch(options):
    whole, split, shares = jt.Model("q", Net(0.3)), jt.Model("q", Net(0.3)), []
    options = options | {"stopper": jt.EarlyStopping(), "optimizer": optax.sgd(0.3)}
    expected = fitted(whole, **options)

    def on_epoch(_):
        shares.append(share(split.get_parameters()))

    run = fitted(split, shard=True, on_epoch=on_epoch, **options)
    tolerance = 2e-2 if "precision" in options else 1e-5
    assert_same(split, whole, tolerance)
    assert run.history == [pytest.approx(x, rel=tolerance) for x in expected.history]
    assert [*shares, share(split.get_parameters()), share(run._variables)] == [1 / 4] * 4


def test_frozen_weights_lora_a_teacher_and_all_gather_are_split_and_change_no_result():
    def trained(shard):
        model, teacher = jt.Model("q", Net()), jt.Model("teacher", Net())
        jt.layers.add_lora(model, rank=4)

        def distil(net, x, *, context):
            logits = net(x) @ context.all_gather(teacher(x)).T
            logits = jnp.where(context.real, logits, -1e9)
            return jt.Loss(-jax.nn.log_softmax(logits)[jnp.arange(len(x)), context.rows])

        step = jt.Step(model, distil, optax.sgd(0.1, momentum=0.9), ema=0.5, shard=shard)
        state = step.init()
        for _ in range(2):
            state, _ = step(state, X[:7])
        step.write(state)
        return model, share((state, model.get_parameters(False), teacher.get_parameters()))

    (whole, _), (split, held) = trained(False), trained(True)
    assert held == 1 / 4
    assert_same(split, whole, 1e-5)


def test_copies_loads_evaluation_and_prediction_keep_the_sharding(tmp_path):
    whole, model = jt.Model("q", Net()), jt.Model("q", jt.sharded(Net))
    assert_same(model, whole, 1e-6)
    whole.save_parameters(tmp_path / "weights")
    deep, shallow = model.deepcopy("deep"), model.shallowcopy()
    model.load_parameters(tmp_path / "weights")
    deep.sync_from(whole, tau=0.5)
    whole.sync_from(model)

    expected = np.asarray(whole(X))
    np.testing.assert_allclose(jt.predict(model, Net.__call__, X), expected, atol=1e-5)
    assert jt.evaluate(model, objective, X)["loss"] == pytest.approx(((expected - 1) ** 2).mean())
    jt.evaluate(model, objective, X, devices=1)
    assert [share(x.get_parameters()) for x in (model, deep, shallow, whole)] == [1 / 4] * 3 + [1]


def test_a_split_model_stays_split_unless_it_is_told_to_be_gathered():
    model = jt.Model("q", jt.sharded(Net))
    assert share(jt.Step(model, objective).init()) == 1 / 4
    assert share(jt.Step(model, objective, devices=2).init()) == 1 / 2
    assert share(jt.Step(model, objective, shard=False).init()) == 1
    assert share(model.get_parameters()) == 1


def test_an_array_is_split_along_any_axis_that_divides_or_else_stays_whole():
    held = {
        x: y.addressable_data(0).shape
        for x, y in jt.Model("q", jt.sharded(lambda: Net(last=21))).get_parameters().items()
    }
    assert held == {
        "up/kernel": (8, 4),
        "up/bias": (4,),
        "down/kernel": (4, 21),
        "down/bias": (21,),
    }


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_under_set_mesh_an_annotated_model_trains_in_tensor_parallel(axis_type):
    plain = jt.Model("q", Parallel(annotated=False))
    fitted(plain, devices=1)
    with jax.set_mesh(mesh := mesh_of(axis_type)):
        model, seen = jt.Model("q", Parallel()), []
        fitted(model, on_epoch=lambda _: seen.append((jax.sharding.get_mesh(), model.module.up(X))))
        moments = jt.Step(model, objective, optax.adam(0.1), devices=mesh).init().optimizer
        found = jt.predict(model, Parallel.__call__, X)
    assert [outer for outer, _ in seen] == [mesh, mesh]
    assert_same(model, plain, 1e-4)
    np.testing.assert_allclose(found, plain(X), atol=1e-4)
    for tree in (model.get_parameters(), moments):
        kernels = [x.addressable_data(0).shape for x in jax.tree.leaves(tree) if x.ndim == 2]
        assert kernels[:2] == [(4, 8), (8, 4)]


def test_under_set_mesh_a_whole_model_trains_on_any_devices_and_can_still_be_called():
    plain = jt.Model("q", Net(0.3))
    fitted(plain, devices=2)
    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit)):
        model = jt.Model("q", Net(0.3))
        fitted(model, devices=2, evaluate=lambda x: {"mean": x(X).mean()})
        np.testing.assert_allclose(model(X), jt.predict(model, Net.__call__, X), atol=1e-5)
    assert_same(model, plain)


def test_a_linen_modules_annotations_and_a_constraint_on_its_activations_are_followed():
    class Wide(linen.Module):
        @linen.compact
        def __call__(self, x):
            init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
            return linen.Dense(WIDTH, kernel_init=init, name="wide")(x)

    def constrained(net, x):
        return jt.Loss(jax.lax.with_sharding_constraint(net(x), jax.P("data", "model")) ** 2)

    model = jt.Model("q", Wide(), X)
    run = fitted(model, objective=constrained, devices=mesh_of(), shard=True)
    assert run.history[1]["loss"] < run.history[0]["loss"]
    assert model.get_parameters()["wide/kernel"].sharding.spec == jax.P("data", "model")


def test_a_mesh_without_an_axis_for_the_rows_is_refused():
    with pytest.raises(jt.InputError, match='needs an axis called "data"'):
        jt.Step(jt.Model("q", Net()), objective, devices=jax.make_mesh((4,), ("batch",)))


def test_an_ensemble_is_not_sharded():
    with pytest.raises(jt.InputError, match="train the members one by one"):
        jt.fit_ensemble(lambda _: jt.Model("q", Net()), objective, [X], members=2, shard=True)


class Stack(nnx.Module):
    """Twelve square layers, in a list or in a scan."""

    def __init__(self, scanned):
        def layer(key):
            return nnx.Linear(64, 64, rngs=nnx.Rngs(key))

        self.scanned, keys = scanned, jax.random.split(jax.random.key(0), 12)
        self.layers = nnx.vmap(layer)(keys) if scanned else nnx.List(map(layer, keys))

    def __call__(self, x):
        def apply(x, layer):
            return x + jnp.tanh(layer(x))

        if not self.scanned:
            return functools.reduce(apply, self.layers, x)
        scan = nnx.scan(nnx.remat(apply), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(x, self.layers)


@pytest.mark.parametrize("scanned", [False, True])
def test_each_weight_is_gathered_where_it_is_used_and_again_for_the_backward_pass(scanned):
    x, whole, split = (
        np.ones((4, 64), np.float32),
        Stack(scanned),
        jt.sharded(lambda: Stack(scanned)),
    )
    step = jt.Step(jt.Model("q", split), objective, optax.sgd(1e-3))
    state = step.init()
    program = jax.jit(step).lower(state, x).as_text()
    gathered = re.findall(r"all_gather.*-> tensor<([\dx]+)xf32>", program)
    assert set(gathered) == {"64", "64x64"}
    assert gathered.count("64x64") >= 2 * (1 if scanned else 11)

    grads = nnx.jit(nnx.grad(lambda net: objective(net, x).values.mean()))(whole)
    nnx.update(whole, jax.tree.map(lambda x, y: x - 1e-3 * y, nnx.state(whole), grads))
    step.write(step(state, x)[0])
    assert_same(jt.Model("split", split), jt.Model("whole", whole), 1e-5)


def test_weights_that_no_axis_lets_be_split_are_warned_of(monkeypatch, caplog):
    monkeypatch.setattr("jaxtrain._model._placing._BYTES_WORTH_A_WARNING", 0)
    jt.Step(jt.Model("q", nnx.Linear(3, 5, rngs=nnx.Rngs(0))), objective, shard=True).init()
    assert "Every device holds all of kernel, bias, since no axis is a multiple of 4" in caplog.text


def test_a_device_that_is_out_of_memory_suggests_sharding():
    def fail(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 90 GiB")

    with pytest.raises(jt.JaxtrainError, match=r"90 GiB.*accumulate=2.*shard=True"):
        fitted(jt.Model("q", Net()), on_step=fail)


def test_a_module_with_plain_arrays_and_axes_that_the_mesh_lacks_is_built_split():
    class Shifted(Parallel):
        def __init__(self):
            super().__init__()
            self.shift = jnp.sin(jnp.arange(WIDTH))

    for devices, held in ((4, 1 / 4), (1, 1)):
        module = jt.sharded(Shifted, devices=devices)
        np.testing.assert_allclose(module.shift, np.sin(np.arange(WIDTH)), atol=1e-6)
        assert share(jt.Model("q", module).get_parameters()) == held
    rngs = nnx.Rngs(0)
    with pytest.raises(jt.InputError, match="made outside it"):
        jt.sharded(lambda: nnx.Linear(4, 4, rngs=rngs))


def test_a_state_is_restored_into_its_shards_without_being_made_first(tmp_path):
    model = jt.Model("q", Net())
    model.freeze("up")
    step = jt.Step(model, objective, optax.adam(0.1), shard=True)
    with pytest.raises(jt.InputError, match="abstract_state"):
        jax.eval_shape(step.init)
    abstract, (state, _) = step.abstract_state(), step(step.init(), X)
    with jt.Checkpoints(tmp_path) as saved:
        saved.save(1, state)
        restored = saved.latest(abstract)
    assert share(restored) == 1 / 4
    assert step(restored, X)[1] == step(state, X)[1]


def test_a_step_goes_on_after_another_has_moved_its_model():
    model = jt.Model("q", Net())
    first = jt.Step(model, objective, devices=4)
    state = first.init()
    expected = first(state, X)[1]
    jt.Step(model, objective, devices=2, shard=True).init()
    assert first(state, X)[1] == expected


def test_a_sharded_teacher_stays_split_on_a_mesh_and_is_gathered_only_with_a_warning(caplog):
    student, teacher = jt.Model("q", Net()), jt.Model("teacher", jt.sharded(Net))

    def distil(net, x):
        return jt.Loss((net(x) - teacher(x) - 1) ** 2)

    losses = []
    for devices in (4, jax.make_mesh((4,), ("data",))):  # These axes are Explicit.
        step = jt.Step(student, distil, devices=devices)
        losses.append(step(step.init(), X)[1]["loss"])
        assert share(teacher.get_parameters()) == 1 / 4
    np.testing.assert_allclose([*losses, (teacher(X) - student(X) + 1).mean()], 1, rtol=1e-5)
    assert len(caplog.messages) == 1 and "'teacher' is sharded, but this step is not" in caplog.text
