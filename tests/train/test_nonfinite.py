"""Each test plants a fault in a known module and known rows, and reads the report on it."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from regression import fit, linear, squared_error, table

import jaxtrain as jt
from jaxtrain._train._replay import Replay


class Apply(nnx.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


class Net(nnx.Module):
    """`middle` gets the batch's own values, until training changes the scale."""

    def __init__(self, middle):
        self.scale = nnx.Param(jnp.ones(3))
        self.middle = middle
        self.head = nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(self.middle(self.scale * x))


def net_around(*middle, name="q"):
    layers = [x if isinstance(x, nnx.Module) else Apply(x) for x in middle]
    return jt.Model(name, Net(layers[0] if len(layers) == 1 else nnx.Sequential(*layers)))


def positive(rows=8, value=1.0, at=()):
    data = table(rows)
    data["x"] = np.abs(data["x"]) + 1
    data["x"][list(at), 1] = value
    return data


@pytest.fixture
def reports(caplog):
    return lambda: [x.getMessage() for x in caplog.records if x.getMessage().startswith("Step ")]


@pytest.fixture
def report(reports):
    """Returns the warning that one step on a batch gives."""

    def take_a_step(model, batch, objective=squared_error, **options):
        step = jt.Step(model, objective, optax.sgd(0.01), **({"devices": 1} | options))
        step(step.init(), batch)
        return reports()[-1]

    return take_a_step


@pytest.mark.parametrize("resident", [True, False])
def test_fit_names_the_step_the_module_and_the_rows(reports, resident):
    data = jt.data.arrays(positive(30, -1, [19, 22]), 12, shuffle=False, resident=resident)
    fit(net_around(jnp.tanh, jnp.log, jnp.tanh), train=data, epochs=1, accumulate=2)
    (text,) = reports()
    assert text.startswith("Step 2 was skipped. Its loss was not finite.")
    assert "`log` in module q/middle/layers/1 (test_nonfinite.py:" in text
    assert "Rows of the batch: 7, 10. Rows of the data set: 19, 22." in text
    assert "parameters of a later step" in text


def test_a_diverged_run_warns_a_few_times_and_its_error_names_the_cause(reports):
    model = linear()
    model.module.bias[...] = jnp.array([np.inf])
    with pytest.raises(FloatingPointError, match="The variable q/bias already held") as error:
        fit(model, epochs=10)
    assert len(reports()) == 3
    assert "Rows" not in str(error.value) and "later step" not in str(error.value)


def test_an_ensemble_names_the_member(reports):
    def make(seed):
        model = net_around(jnp.log)
        model.module.scale[...] = jnp.full(3, -1.0 if seed == 1 else 1.0)
        return model

    data = jt.data.arrays(positive(), 8)
    options = {"members": 2, "epochs": 1, "progress": False, "devices": 1}
    jt.fit_ensemble(make, squared_error, data, **options)
    (text,) = reports()
    assert "Step 1 of member 1 " in text and "`log` in module q/middle " in text


def test_the_field_that_holds_the_nan_is_named_and_not_one_with_harmless_ones(report):
    def objective(net, batch):
        extra = jnp.where(jnp.isnan(batch["a"]), 0, batch["a"] + net(batch["x"])[:, 0])
        return jt.Loss(squared_error(net, batch).values + extra)

    batch = table(8) | {"a": np.float32([np.nan, 1] * 4)}
    batch["y"][[2, 5]] = np.nan
    text = report(linear(), batch, objective)
    assert "The batch itself holds NaN or infinite values, in batch['y']." in text
    assert text.endswith("Rows of the batch: 2, 5.")


def test_the_objective_is_blamed_for_its_own_arithmetic_in_bfloat16(report):
    def objective(net, batch):
        return jt.Loss(net(batch["x"])[:, 0] / batch["x"][:, 1])

    text = report(linear(), positive(8, 0, [6]), objective, precision="bfloat16")
    assert "`div` in the objective's own arithmetic (test_nonfinite.py:" in text
    assert text.endswith("Rows of the batch: 6.")


def test_a_nan_that_where_hides_is_traced_to_its_backward_pass(report):
    model = net_around(jnp.tanh, lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), jnp.tanh)
    text = report(model, positive(8, -1, [1, 6]))
    assert "Its loss was finite, but not the gradient of scale." in text
    assert "backward pass of module q/middle/layers/1 " in text
    assert text.endswith("Rows of the batch: 1, 6.")


def test_an_attention_mask_is_not_blamed(report):
    def masked(x):
        return x + jnp.log(jnp.array([1.0, 1, 0]))

    model = net_around(masked, lambda x: x + jnp.exp(x), jax.nn.softmax)
    text = report(model, positive(8, 200, [3]))
    assert "`exp` in module q/middle/layers/1 " in text and text.endswith("batch: 3.")


def test_a_softmax_of_nothing_but_a_mask_is_blamed(report):
    model = net_around(lambda x: jnp.where(x[:, 1:2] > 0, x, -jnp.inf), jax.nn.softmax)
    assert "in module q/middle/layers/1 " in report(model, positive(8, -1, [3]))


def test_the_row_that_spoils_a_whole_batch_is_found(report):
    model = net_around(jnp.log, nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
    text = report(model, positive(7, -1, [5]), devices=None)
    assert "q/middle/layers/0 " in text and text.endswith("Rows of the batch: 5.")


@pytest.mark.parametrize("shard", [False, True])
def test_a_replay_draws_the_steps_own_dropout_masks(reports, shard):
    def objective(net, batch):
        dropped = net.middle(jnp.ones(len(batch))) == 0
        seen = {"dropped": jnp.eye(8)[batch] * dropped[:, None]}
        return jt.Loss(net.scale[0] + jnp.log(1.0 - dropped), metrics=seen)

    model = net_around(nnx.Dropout(0.4, rngs=nnx.Rngs(0)))
    model.module.scale = nnx.Param(jnp.ones(4))  # This can be split.
    step = jt.Step(model, objective, optax.sgd(0.01), shard=shard)
    state, expected = step.init(seed=3), []
    for _ in range(3):
        state, metrics = step(state, np.arange(8))
        expected.append(", ".join(map(str, np.flatnonzero(metrics["dropped"]))))
    step.write(state)
    assert len(set(expected)) == 3
    assert [text.split("batch: ")[1].split(".")[0] for text in reports()] == expected


def test_another_model_is_named_by_its_own_scope_and_left_as_it_was(report):
    teacher = net_around(jnp.log, name="teacher")
    before = nnx.graphdef(teacher.module), sys.gettrace()

    def objective(net, batch):
        return jt.Loss((net(batch["x"]) - teacher(batch["x"])) ** 2)

    assert "module teacher/middle " in report(linear(), positive(8, -1, [0]), objective)
    assert (nnx.graphdef(teacher.module), sys.gettrace()) == before


def test_a_linen_module_is_named_by_its_inner_path(report):
    class Inner(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(1)(jnp.log(x))

    class Outer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.remat(Inner)(name="inner")(x)

    model = jt.Model("q", Outer(), example_inputs=np.ones((1, 3)))
    assert "inner/Dense_0/kernel" in model.get_parameters()
    assert "`log` in module q/inner " in report(model, positive(8, -1, [0]))


class Stack(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda _: Block())(jnp.arange(2))

    def __call__(self, x):
        turn = nnx.remat(nnx.jit(lambda x, block: block(x)))
        return nnx.scan(turn, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)


class Block(nnx.Module):
    def __init__(self):
        self.shift, self.root = nnx.Param(jnp.ones(3)), Apply(jnp.sqrt)

    def __call__(self, x):
        return self.root(x - self.shift) + 1


@pytest.mark.parametrize(("value", "where"), [(0, "`sqrt` in"), (1, "backward pass of")])
def test_a_module_under_scan_remat_and_jit_is_named(report, value, where):
    text = report(net_around(Stack()), positive(8, value, [4]))
    assert f"{where} module q/middle/blocks/root " in text and text.endswith("batch: 4.")


def test_a_gradient_without_a_finite_norm_is_explained(report):
    text = report(linear(), positive(8, 8e30, [2]), lambda net, batch: net(batch["x"]))
    assert "too large to have a norm: that of kernel reached 1.0e+30." in text


@pytest.mark.parametrize("later", [[5, 5], [1e-5, 5]], ids=["sound", "diverged"])
def test_nothing_is_blamed_on_the_word_of_later_parameters(reports, later):
    def objective(net, batch):  # Only the first batch has a pole, at the first bias.
        return jt.Loss(1 / (net.bias[0] + batch))

    data = jt.data.arrays(np.float32([0, *later]), 1, shuffle=False)
    fit(linear(), objective, data, epochs=1, devices=1, optimizer=optax.sgd(1e30))
    assert reports()[0].startswith("Step 1 ") and "no module is named" in reports()[0]


def log_error(net, batch):
    return jt.Loss((net(batch["x"])[:, 0] - jnp.log(batch["y"])) ** 2)


@pytest.mark.parametrize("is_in_the_batch", [False, True])
def test_a_run_that_has_diverged_since_blames_only_what_no_parameter_changes(
    reports, is_in_the_batch
):
    data = positive(12) | {"y": np.ones(12, np.float32)}
    data["y"][2] = np.nan if is_in_the_batch else -1
    data["x"][3] = 0  # Whatever the scale becomes, this row stays sound.
    model = net_around(lambda x: jnp.exp(x * x / 9))
    train = jt.data.arrays(data, 4, shuffle=False)
    fit(model, log_error, train, epochs=1, devices=1, optimizer=optax.sgd(1e3))
    text = reports()[0]
    assert text.startswith("Step 1 ") and "q/middle" not in text
    if is_in_the_batch:
        assert "in batch['y']. Rows of the batch: 2. " in text and "later" not in text
    else:
        assert "Rows" not in text and "on_step" in text


class Conv(nnx.Conv):
    def __init__(self):
        super().__init__(1, 1, 3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return super().__call__(x[..., None])[..., 0]


def test_rows_that_fail_for_another_reason_are_not_listed(report):
    batch = positive(8, -1, [1, 6])
    batch["x"][3, 1] = 0.5
    text = report(net_around(jnp.log, jnp.sqrt, Conv()), batch)
    assert "`log` in module q/middle/layers/0 " in text and text.endswith("batch: 1, 6.")


def test_a_method_may_call_its_module_anything(report):
    class Log(nnx.Module):
        def __call__(this, x):
            return jnp.log(x)

    assert "`log` in module q/middle " in report(net_around(Log()), positive(8, -1, [0]))


def padded(net, batch):
    return jt.Loss(net.middle(net.scale * batch["x"]) ** 2, jnp.array([[1, 1, 0]]))


UNMASKED = {
    "padded": (Conv, np.nan, padded),
    "saturated": (lambda: jnp.tanh, np.inf, squared_error),
    "activation": (lambda: lambda x: jnp.where(x > 0, x, 0), np.nan, squared_error),
    "dropout": (lambda: nnx.Dropout(0.999, rngs=nnx.Rngs(0)), np.nan, squared_error),
    "large": (lambda: jnp.abs, np.nan, lambda net, b: jt.Loss((net(b["x"]) - 1e9) ** 2)),
    "zero": (lambda: jnp.abs, np.nan, lambda net, b: jt.Loss(net(b["x"]) * net.head.bias[...])),
}


@pytest.mark.parametrize("name", UNMASKED)
def test_a_bad_value_that_no_mask_covers_is_reported_and_is_no_error(report, name):
    middle, value, objective = UNMASKED[name]
    text = report(net_around(middle()), positive(8, value, [5]), objective)
    assert "in batch['x']." in text and text.endswith("Rows of the batch: 5.")


def test_a_nan_that_a_test_of_the_error_masks_is_refused(report):
    def objective(net, batch):
        return jt.Loss(jnp.nansum((net(batch["x"]) - batch["y"]) ** 2, axis=1))

    with pytest.raises(jt.JaxtrainError, match=r"batch\['y'\] has NaN .* only masked"):
        report(linear(), table(8) | {"y": np.float32([[1, np.nan]] * 8)}, objective)


def test_a_replay_that_fails_does_not_end_the_training(reports, monkeypatch):
    monkeypatch.setattr(Replay, "_find", lambda *_: 1 / 0)
    assert fit(linear(), train=[positive(8, np.nan, [0]), positive()]).skipped_steps == 2
    assert "Its loss was not finite. Its replay failed: ZeroDivisionError" in reports()[0]
