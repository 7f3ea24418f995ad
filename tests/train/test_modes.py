"""Which mode a model runs in, what is never cast, and warnings of what would train wrongly."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from machine import UP_TO_TWO
from regression import MLP, assert_same, fit, linear, mlp, snapshot, squared_error, table

import jaxtrain as jt

BATCH = table(8)
X = BATCH["x"]


class LinenMLP(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return linen.Dense(1)(linen.Dropout(0.5, deterministic=not train)(x))


class TwoParts(nnx.Module):
    def __init__(self):
        self.body, self.top = (MLP(dropout=0.5, seed=seed) for seed in (0, 1))

    def __call__(self, x):
        return self.body(x) + self.top(x)


NOISY = {
    "jaxtrain": lambda name="q": mlp(name, dropout=0.5),
    "nnx": lambda name="q": mlp(name, dropout=0.5, norm=nnx.BatchNorm),
    "linen": lambda name="q": jt.Model(name, LinenMLP(), X),
}


def train(model, objective=squared_error, **options):
    return fit(model, objective, [BATCH], **{"devices": 1} | options)


def noise(net):
    """Dropout makes two calls differ."""
    return abs(net(X) - net(X))[:, 0]


def in_evaluation_mode(model):
    before, is_quiet = snapshot(model), not noise(model).any()
    return is_quiet and all(np.array_equal(x, before[k]) for k, x in snapshot(model).items())


def measuring(**parts):
    """An objective that also reports the noise of each `part(net)`."""

    def objective(net, batch):
        metrics = {name: noise(part(net)) for name, part in parts.items()}
        return jt.Loss(squared_error(net, batch).values, metrics=metrics)

    return objective


@pytest.mark.parametrize("kind", NOISY)
def test_a_model_is_in_training_mode_in_steps_and_nowhere_else(kind):
    model, seen = NOISY[kind]().train(), []

    def look(_):
        seen.append(in_evaluation_mode(model))
        return {}

    callbacks = dict.fromkeys(("on_step", "on_epoch", "evaluate"), look)
    run = train(model, measuring(noise=lambda net: net), valid=[BATCH], **callbacks)
    assert seen == [True] * 6 and in_evaluation_mode(model)
    assert all(x["noise"] > 0 and x["val_noise"] == 0 for x in run.history)
    assert not in_evaluation_mode(model.train())
    assert in_evaluation_mode(model.eval())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError, jt.Stop])
def test_a_model_is_left_in_evaluation_mode_however_fit_ends(error):
    model = NOISY["nnx"]()

    def on_step(_):
        model.train()
        raise error

    with contextlib.suppress(KeyboardInterrupt, ZeroDivisionError):
        train(model, on_step=on_step)
    assert in_evaluation_mode(model)


def test_the_members_of_an_ensemble_are_in_evaluation_mode_in_callbacks_and_afterwards():
    ensemble = jt.fit_ensemble(
        lambda seed: mlp(dropout=0.5, seed=seed),
        squared_error,
        jt.data.arrays(BATCH, 8),
        members=2,
        epochs=1,
        devices=1,
        evaluate=lambda model: {"quiet": in_evaluation_mode(model)},
        progress=False,
    )
    assert ensemble.run.history[0]["val_quiet"] == 1
    assert all(map(in_evaluation_mode, ensemble.models))


def test_writing_a_state_gives_evaluation_mode_unless_training_mode_was_asked_for():
    model = NOISY["nnx"]()
    step = jt.Step(model, squared_error, optax.sgd(0.05), devices=1)
    state = step.init()
    step.write(state)
    assert in_evaluation_mode(model)
    model.train()
    step.write(state)
    assert not in_evaluation_mode(model)


@pytest.mark.parametrize("call", ["model", "shallow copy", "training mode"])
def test_calls_in_callbacks_leave_the_running_mean_to_the_steps(call):
    model = NOISY["nnx"]()
    model.freeze("hidden")
    actor = model.shallowcopy()
    called = {"model": lambda: model, "shallow copy": lambda: actor, "training mode": model.train}
    train(model, on_step=lambda _: called[call]()(X + 100))
    # Two steps with a momentum of a half.
    expected = 0.75 * (X @ snapshot(model)["hidden/kernel"]).mean(axis=0)
    np.testing.assert_allclose(snapshot(model)["norm/mean"], expected, atol=1e-5)


def test_evaluate_and_predict_run_in_evaluation_mode_and_leave_the_model_as_it_was():
    model = NOISY["nnx"]().train()
    before = snapshot(model)
    expected = model.deepcopy("quiet").eval()(X)
    predicted = jt.predict(model, lambda net, batch: net(batch["x"]), [BATCH], devices=1)
    np.testing.assert_allclose(predicted, expected, atol=1e-5)
    loss = jt.evaluate(model, squared_error, [BATCH], devices=1)["loss"]
    assert loss == pytest.approx(np.mean((predicted[:, 0] - BATCH["y"]) ** 2), rel=1e-5)
    assert_same(model, before)
    assert not in_evaluation_mode(model)


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_another_model_runs_in_evaluation_mode_unless_it_was_put_in_training_mode(kind):
    usual, chosen = NOISY[kind]("usual"), NOISY[kind]("chosen").train()
    before, seen = [snapshot(usual), snapshot(chosen)], []

    def on_epoch(_):
        seen.append(in_evaluation_mode(usual))
        chosen(X + 100)

    objective = measuring(usual=lambda _: usual, chosen=lambda _: chosen)
    run = train(linear(), objective, valid=[BATCH], on_epoch=on_epoch)
    assert all(x["usual"] == x["val_usual"] == 0 < x["chosen"] for x in run.history)
    assert seen == [True, True]
    assert_same(usual, before[0])
    assert_same(chosen, before[1])


def test_a_change_of_another_models_mode_takes_effect_at_the_next_step():
    teacher = NOISY["nnx"]("teacher")
    changes = iter([teacher.train, teacher.eval, teacher.eval])
    objective = measuring(noise=lambda _: teacher)
    run = train(linear(), objective, epochs=3, on_epoch=lambda _: next(changes)())
    assert [x["noise"] > 0 for x in run.history] == [False, True, False]


@pytest.mark.parametrize("in_eval", [True, False])
def test_a_frozen_part_keeps_its_statistics_and_the_mode_that_it_was_given(in_eval, caplog):
    model = jt.Model("q", TwoParts())
    model.freeze("body")
    if in_eval:
        model.module.body.eval()
    before = snapshot(model)
    objective = measuring(body=lambda net: net.body, top=lambda net: net.top)
    run = train(model, objective, on_step=lambda _: None)
    assert [(x["body"] == 0, x["top"] == 0) for x in run.history] == [(in_eval, False)] * 2
    for name, x in snapshot(model).items():
        assert np.array_equal(x, before[name]) == name.startswith("body"), name
    assert caplog.messages == []


@pytest.mark.parametrize("told_to_train", [False, True])
def test_a_part_in_evaluation_mode_that_steps_will_overrule_is_named(told_to_train, caplog):
    model = jt.Model("q", TwoParts())
    if told_to_train:
        model.train()
    model.module.body.eval()
    train(model, epochs=1)
    assert len(caplog.messages) == 1 and "body/dropout" in caplog.text


def test_bfloat16_leaves_the_inputs_and_outputs_of_a_linen_module_to_its_own_code():
    dtypes = set()

    class Clock(linen.Module):
        @linen.compact
        def __call__(self, x, *, times):
            hidden = linen.Dense(1)(x)
            dtypes.add((x.dtype.name, times.dtype.name, hidden.dtype.name))
            return hidden[:, 0], times - 1000

    class Outer(linen.Module):
        @linen.compact
        def __call__(self, batch):
            return Clock()(batch["x"], times=batch["times"])

    def objective(net, batch):
        hidden, elapsed = net(batch)
        return jt.Loss(hidden**2, metrics={"elapsed": elapsed})

    batch = BATCH | {"times": np.full(8, 1001, np.float32)}  # In bfloat16 that is 1000.
    model = jt.Model("q", Outer(), batch)
    dtypes.clear()
    run = fit(model, objective, [batch], precision="bfloat16", devices=1)
    assert dtypes == {("float32", "float32", "bfloat16")}
    assert run.history[0]["elapsed"] == 1
    assert {x.dtype.name for x in snapshot(model).values()} == {"float32"}


def test_integer_inputs_reach_the_objective_as_they_are():
    seen = set()

    def objective(net, batch):
        seen.update((name, x.dtype.name) for name, x in batch.items())
        return jt.Loss(net(batch["x"]), metrics={"pixel": batch["pixels"]})

    batch = {"x": X, "pixels": np.full(8, 255, np.uint8), "flag": np.ones(8, bool)}
    run = fit(linear(), objective, jt.data.arrays(batch, 8), precision="bfloat16", devices=1)
    assert seen == {("x", "float32"), ("pixels", "uint8"), ("flag", "bool")}
    assert run.history[0]["pixel"] == 255


@pytest.mark.parametrize("how", [{}, {"reduce_fn": jnp.add, "init_fn": lambda: 0.0}], ids=len)
def test_what_a_linen_module_sows_can_join_the_loss_and_does_not_pile_up(how):
    class Sower(linen.Module):
        @linen.compact
        def __call__(self, x):
            y = linen.Dense(1, name="out")(x)
            self.sow("intermediates", "y", y)
            self.sow("losses", "size", (y**2)[:, 0], **how)
            return y

    def objective(net, batch):
        _, sown = net(batch["x"], mutable="losses")
        return jt.Loss(sum(jax.tree.leaves(sown)))

    model = jt.Model("q", Sower(), X[:1])
    kernel, bias, expected = snapshot(model)["out/kernel"], 0, []
    for _ in range(3):
        y = X @ kernel + bias
        expected.append(np.mean(y**2))
        kernel, bias = kernel - 0.1 * X.T @ y / len(X), bias - 0.1 * y.mean()
    run = train(model, objective, epochs=3, devices=UP_TO_TWO, on_step=lambda _: model(X[:3]))
    np.testing.assert_allclose([x["loss"] for x in run.history], expected, rtol=1e-4)


def one_step(batch):
    step = jt.Step(linear(), squared_error, optax.sgd(0.05), devices=1)
    step(step.init(), batch)


@pytest.mark.parametrize(
    "use",
    [
        jt.data.arrays,
        one_step,
        lambda batch: fit(linear(), train=[batch, batch], devices=1),
        lambda batch: jt.evaluate(linear(), squared_error, [batch], devices=1),
        lambda batch: jt.predict(linear(), lambda net, b: net(b["x"]), [batch], devices=1),
    ],
    ids=["arrays", "step", "loader", "evaluate", "predict"],
)
def test_float64_that_rounding_would_blur_is_named_once_and_refused_if_ruined(use, caplog):
    harmless = np.random.default_rng(0).normal(size=8)
    use(
        BATCH
        | {"time": 1.7e9 + 1e4 * np.arange(8.0), "harmless": harmless, "same": np.full(8, 0.1)}
    )
    assert len(caplog.messages) == 1 and "['time'] is float64" in caplog.text
    with pytest.raises(jt.JaxtrainError, match=r"\['time'\] is float64"):
        use(BATCH | {"time": 1.7e9 + np.arange(8.0)})
