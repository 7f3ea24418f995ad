"""`jt.Step` in a loop of one's own, and the `context` that an objective may ask for."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from machine import UP_TO_TWO
from regression import assert_same, fit, linear, mlp, snapshot, squared_error, table

import jaxtrain as jt

BATCH = table(8)
BATCHES = [table(7, seed) for seed in range(3)]


def errors(params, batch):
    return (batch["x"] @ params["kernel"] + params["bias"])[:, 0] - batch["y"]


@jax.jit
@jax.value_and_grad
def loss_and_gradient(params, batch):
    return (errors(params, batch) ** 2).mean()


def plain_loop(optimizer, batches=BATCHES):
    """Return each step's loss, its gradient's norm, and the parameters after it."""
    params, found = snapshot(linear()), []
    state = optimizer.init(params)
    for batch in batches:
        loss, grads = loss_and_gradient(params, batch)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        found.append((float(loss), float(optax.tree.norm(grads)), params))
    return found


def trained(model, objective=squared_error, optimizer=None, batches=BATCHES, **options):
    step = jt.Step(model, objective, optimizer or optax.sgd(0.1), **{"devices": 1} | options)
    state, found = step.init(), []
    for batch in batches:
        state, metrics = step(state, batch)
        found.append(metrics)
    step.write(state)
    return found


@pytest.fixture
def compilations():
    seen = []

    def listener(event, _, **details):
        if event.endswith(("backend_compile_duration", "jaxpr_trace_duration")):
            seen.append(details.get("fun_name", event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (4, 1), (2, 3)])
def test_steps_match_a_plain_loop_however_seven_rows_are_cut_up(devices, accumulate):
    model = linear()
    found = trained(model, optimizer=optax.adam(0.1), devices=devices, accumulate=accumulate)
    losses, norms, params = zip(*plain_loop(optax.adam(0.1)), strict=True)
    np.testing.assert_allclose([x["loss"] for x in found], losses, rtol=1e-5)
    np.testing.assert_allclose([x["grad_norm"] for x in found], norms, rtol=1e-5)
    assert_same(model, params[-1], 1e-5)


def test_batches_may_change_in_size_and_have_fewer_rows_than_there_are_devices():
    model, batches = linear(), [table(7), table(1, 1), table(7, 2)]
    trained(model, batches=batches, devices=4)
    assert_same(model, plain_loop(optax.sgd(0.1), batches)[-1][2], 1e-5)


def test_clipping_is_that_of_optax_and_the_norm_is_reported_unclipped():
    model = linear()
    found = trained(model, clip_norm=0.5, devices=UP_TO_TWO)
    expected = plain_loop(optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)))
    assert found[-1]["grad_norm"] == pytest.approx(expected[-1][1], rel=1e-5)
    assert_same(model, expected[-1][2], 1e-5)


def test_the_moving_average_is_what_is_evaluated_and_written():
    model = linear()
    step = jt.Step(model, squared_error, optax.sgd(0.1), ema=0.5, devices=1)
    state = step.init()
    for batch in BATCHES:
        state, _ = step(state, batch)
        step.write(state)
        state = step.read(state)  # The average in the model is no edit of the user's.
    path = [params for *_, params in plain_loop(optax.sgd(0.1))]
    average = {x: np.average([p[x] for p in path], axis=0, weights=[1, 2, 4]) for x in path[0]}
    assert_same(model, average, 1e-5)
    expected = np.mean(errors(average, BATCH) ** 2)
    assert step.evaluate(state, BATCH)["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_old_state_stays_usable_and_the_model_is_left_alone_until_it_is_written():
    model = mlp(dropout=0.5)
    before = snapshot(model)
    step = jt.Step(model, squared_error, optax.adam(0.1), devices=UP_TO_TWO)
    first = step.init(seed=3)
    second, metrics = step(first, BATCH)
    again, same = step(first, BATCH)
    assert metrics == same
    assert jax.tree.all(jax.tree.map(np.array_equal, second, again))
    assert step(step.init(seed=4), BATCH)[1]["loss"] != metrics["loss"]
    assert_same(model, before)

    step.write(second)
    assert not any(np.array_equal(x, before[name]) for name, x in snapshot(model).items())
    step.write(first)
    assert_same(model, before)


def test_evaluation_gives_weighted_metrics_without_dropout_or_batch_statistics():
    def objective(net, batch):
        error = net(batch["x"])[:, 0] - batch["y"]
        return jt.Loss(error**2, weights=batch["w"], metrics={"mae": abs(error)})

    model, batch = mlp(dropout=0.5), table(7) | {"w": np.arange(7.0)}
    p = snapshot(model)
    hidden = np.tanh(batch["x"] @ p["hidden/kernel"] / np.sqrt(1 + 1e-5))
    error = (hidden @ p["head/kernel"])[:, 0] - batch["y"]
    expected = {"loss": error**2, "mae": abs(error)}
    step = jt.Step(model, objective, devices=UP_TO_TWO)
    assert jax.tree.map(float, step.evaluate(step.init(), batch)) == pytest.approx(
        {name: np.average(x, weights=batch["w"]) for name, x in expected.items()}, rel=1e-4
    )


def test_an_edit_of_the_model_is_refused_until_it_is_read(caplog):
    model = linear()
    step = jt.Step(model, squared_error, optax.sgd(0.1), devices=1)
    state, _ = step(step.init(), BATCH)
    step.write(state)
    step(state, BATCH)
    assert caplog.messages == []

    model.module.bias[...] += 5
    for _ in range(2):
        with pytest.raises(jt.JaxtrainError, match=r"step\.read\(state\)"):
            step(state, BATCH)
    expected = np.mean(errors(snapshot(model), BATCH) ** 2)
    assert step(step.read(state), BATCH)[1]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_non_finite_batch_is_counted_and_changes_nothing():
    model, bad = linear(), BATCHES[0] | {"y": np.full(7, np.nan, np.float32)}
    step = jt.Step(model, squared_error, optax.adam(0.1), devices=1)
    state = step.init()
    for batch in (BATCHES[0], bad, *BATCHES[1:]):
        state, _ = step(state, batch)
    step.write(state)
    assert (state.step, state.updates) == (4, 3)
    assert_same(model, plain_loop(optax.adam(0.1))[-1][2], 1e-5)


def test_two_steps_on_two_models_each_see_what_the_other_last_wrote(compilations, caplog):
    models = [linear("first"), linear("second", seed=1)]
    params = [snapshot(model) for model in models]

    def beside(other):
        return lambda net, b: jt.Loss(((net(b["x"]) + other(b["x"]))[:, 0] - b["y"]) ** 2)

    steps = [
        jt.Step(models[i], beside(models[1 - i]), optax.sgd(0.1), devices=UP_TO_TWO) for i in (0, 1)
    ]
    states = [step.init() for step in steps]
    for turn in range(8):
        if turn == 4:
            compilations.clear()
        i = turn % 2
        states[i], _ = steps[i](states[i], BATCH)
        steps[i].write(states[i])

        error = errors(params[i], BATCH) + errors(params[1 - i], BATCH) + BATCH["y"]
        params[i]["kernel"] -= 0.2 * BATCH["x"].T @ error[:, None] / len(error)
        params[i]["bias"] -= 0.2 * error.mean()
    assert compilations == [] and caplog.messages == []
    for model, expected in zip(models, params, strict=True):
        assert_same(model, expected, 1e-5)


def test_another_model_is_read_afresh_however_it_was_changed(tmp_path):
    target, source = linear("target", seed=1), linear(seed=2)
    linear(seed=3).save_parameters(tmp_path / "weights")
    step = jt.Step(
        linear(), lambda net, b: jt.Loss(target(b["x"]) + 0 * net(b["x"])), devices=UP_TO_TWO
    )
    state = step.init()
    for change in (
        lambda: None,
        lambda: target.sync_from(source, tau=0.5),
        lambda: target.load_parameters(tmp_path / "weights"),
        lambda: target.module.bias.set_value(jnp.ones(1)),
        lambda: setattr(target.module, "bias", nnx.Param(jnp.full(1, 7.0))),
    ):
        change()
        expected = np.mean(errors(snapshot(target), BATCH) + BATCH["y"])
        assert step(state, BATCH)[1]["loss"] == pytest.approx(expected, abs=1e-5)
        assert step.evaluate(state, BATCH)["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_name_that_is_bound_to_a_new_copy_of_the_model_is_followed():
    model = linear()
    target = model.deepcopy("target")
    step = jt.Step(model, lambda net, b: jt.Loss(target(b["x"]) + 0 * net(b["x"])), devices=1)
    state, before = step(step.init(), BATCH)
    target = model.deepcopy("target", replace=True)
    target.module.bias[...] += 5
    assert step(state, BATCH)[1]["loss"] == pytest.approx(float(before["loss"]) + 5, abs=1e-5)


@pytest.mark.parametrize("devices", [1, 2])
def test_only_the_first_round_of_a_loop_traces_or_compiles(devices, compilations):
    step = jt.Step(mlp(dropout=0.1), squared_error, optax.adam(0.1), ema=0.9, devices=devices)
    state = step.init()
    for number, batch in enumerate(BATCHES):
        if number == 1:
            assert compilations
            compilations.clear()
        state, _ = step(state, batch)
        step.evaluate(state, batch)
        step.write(state)
        state = step.read(state)
    assert compilations == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nnx.Module()}, r"jt\.Model"),
        ({"objective": None}, "objective"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"optimizer": "adma"}, "adam"),
        ({"accumulate": 0}, "accumulate"),
        ({"clip_norm": -1}, "clip_norm"),
        ({"ema": 1}, "ema"),
        ({"precision": "float8"}, "bfloat16"),
        ({"devices": 99}, "99"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        step = jt.Step(**{"model": linear(), "objective": squared_error} | options)
        step(step.init(), BATCH)


def test_a_bad_batch_is_explained_before_and_after_a_good_one():
    step = jt.Step(linear(), squared_error, optax.sgd(0.1), devices=1)
    state = step.init()
    for _ in range(2):
        for batch, message in [
            (BATCH | {"y": BATCH["y"][:3]}, "same number of rows"),
            (BATCH | {"y": np.float32(1)}, "scalar"),
            (BATCH | {"y": jnp.float32(1)}, "scalar"),
            (BATCH | {"name": np.array(["a"] * 8)}, "name"),
            (BATCH | {"id": np.full(8, 2**40)}, "id"),
            (table(0), "no rows"),
        ]:
            with pytest.raises(jt.JaxtrainError, match=message):
                step(state, batch)
        step(state, BATCH)


def test_the_state_of_another_network_is_refused():
    step = jt.Step(linear(), squared_error, optax.sgd(0.1), devices=1)
    foreign = jt.Step(mlp(), squared_error, optax.sgd(0.1), devices=1).init()
    with pytest.raises(jt.JaxtrainError, match="state"):
        step(foreign, BATCH)


def test_what_is_not_a_state_is_refused():
    step = jt.Step(linear(), squared_error, optax.sgd(0.1), devices=1)
    with pytest.raises(jt.JaxtrainError, match="state"):
        step(step(step.init(), BATCH), BATCH)  # The metrics were not unpacked.


def test_the_key_differs_by_seed_step_device_micro_batch_and_mode():
    def objective(net, batch, *, context):
        draw = jax.random.uniform(context.key)
        return jt.Loss(net(batch["x"])[:, 0], metrics={"draws": 4 * draw * batch["row"]})

    batch = table(4) | {"row": np.eye(4, dtype=np.float32)}
    step = jt.Step(linear(), objective, optax.sgd(0.1), devices=2, accumulate=2)
    start = step.init(seed=0)
    state, first = step(start, batch)
    others = step(state, batch)[1], step(step.init(seed=1), batch)[1]
    draws = np.concatenate([x["draws"] for x in (first, *others)])
    evaluated = np.asarray(step.evaluate(start, batch)["draws"])[::2]  # It has no micro-batches.
    assert len({*draws, *evaluated}) == 14
    np.testing.assert_array_equal(step(start, batch)[1]["draws"], first["draws"])


def clock(net, batch, *, context):
    ones = jnp.ones(len(batch["x"]))
    metrics = {"now": context.step * ones, "training": ones if context.training else 0 * ones}
    return jt.Loss(net(batch["x"]) ** 2, metrics=metrics)


def test_the_context_counts_the_steps_so_far_and_tells_the_mode():
    step = jt.Step(linear(), clock, optax.sgd(0.1), devices=1)
    state = step.init()
    for count in range(3):
        state, metrics = step(state, BATCH)
        evaluated = step.evaluate(state, BATCH)
        assert (metrics["now"], metrics["training"]) == (count, 1)
        assert (evaluated["now"], evaluated["training"]) == (count + 1, 0)


def test_the_context_counts_steps_across_the_epochs_of_fit():
    data = jt.data.arrays(table(16), 4)
    run = fit(linear(), clock, data, valid=data, devices=1)
    found = [[x[name] for name in ("now", "val_now", "val_training")] for x in run.history]
    assert found == [[1.5, 4, 0], [5.5, 8, 0]]


@pytest.mark.parametrize(("devices", "rows"), [(1, 5), (2, 5), (4, 5), (4, 8)])
def test_a_gathered_contrastive_loss_and_its_gradient_are_the_whole_batchs(devices, rows, caplog):
    batch = {"a": table(rows)["x"], "b": table(rows, 1)["x"]}
    model = jt.Model("encoder", nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0)))

    def whole(kernel):
        logits = (batch["a"] @ kernel) @ (batch["b"] @ kernel).T
        return -jnp.diag(jax.nn.log_softmax(logits)).mean()

    def objective(net, batch, *, context):
        logits = net(batch["a"]) @ context.all_gather(net(batch["b"])).T
        logits = jnp.where(context.real, logits, -1e9)
        return jt.Loss(optax.softmax_cross_entropy_with_integer_labels(logits, context.rows))

    before = snapshot(model)["kernel"]
    loss, gradient = jax.jit(jax.value_and_grad(whole))(before)
    (metrics,) = trained(model, objective, optax.sgd(1.0), [batch], devices=devices)
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    np.testing.assert_allclose(before - snapshot(model)["kernel"], gradient, atol=1e-5)
    assert caplog.messages == []


def flag(batch, context):
    return jt.Loss(jnp.full(len(batch["x"]), float(hasattr(context, "all_gather"))))


class Task:
    def __call__(self, net, batch, *, context):
        return flag(batch, context)


@pytest.mark.parametrize(
    ("objective", "is_given"),
    [
        (lambda net, batch, context: flag(batch, context), True),
        (Task(), True),
        (functools.partial(lambda _, net, batch, *, context: flag(batch, context), 0), True),
        (lambda net, batch, context=24: flag(batch, context), False),
        (lambda net, batch, **more: flag(batch, more.get("context")), False),
        (lambda net, context: flag(context, context), False),
        (functools.partial(Task(), context=24), False),
    ],
    ids=["plain", "object", "partial", "default", "keywords", "batch-so-named", "bound"],
)
def test_only_an_objective_with_the_keyword_and_no_default_is_given_a_context(objective, is_given):
    step = jt.Step(linear(), objective, optax.sgd(0.1), devices=1)
    assert step.evaluate(step.init(), BATCH)["loss"] == is_given


def test_without_skipping_a_step_is_the_same_until_a_batch_is_not_finite():
    bad, found = BATCH | {"y": np.nan * BATCH["y"]}, {}
    for skips in (True, False):
        step = jt.Step(linear(), squared_error, optax.sgd(0.1), devices=1, skip_nonfinite=skips)
        state, metrics = step(step.init(), BATCH)
        found[skips] = state.params, set(metrics), np.isnan(step(state, bad)[0].params["bias"][0])
    assert_same(found[True][0], found[False][0], 1e-6)
    assert found[True][1:] == ({"loss", "grad_norm"}, False)
    assert found[False][1:] == ({"loss"}, True)


@pytest.mark.parametrize("how", ["file", "copy"])
def test_loading_the_values_that_a_state_started_from_rolls_it_back(how, tmp_path):
    model, file = linear(), tmp_path / "good.safetensors"
    step = jt.Step(model, squared_error, optax.sgd(0.1), ema=0.5, devices=1)
    state, first = step(step.init(), BATCH)
    if how == "file":
        model.save_parameters(file)
        model.load_parameters(file)
    else:
        model.sync_from(linear())
    with pytest.raises(jt.JaxtrainError, match=r"step\.read\(state\)"):
        step(state, BATCH)
    state = step.read(state)
    step.write(state)
    assert_same(model, linear())
    assert step(state, BATCH)[1]["loss"] == first["loss"]


def test_loading_back_what_was_just_written_is_no_rollback():
    model = linear()
    step = jt.Step(model, squared_error, optax.sgd(0.1), ema=0.5, devices=1)
    state, _ = step(step(step.init(), BATCH)[0], BATCH)
    step.write(state)
    average = model.deepcopy("average")
    model.sync_from(average)
    assert_same(step.read(state).params, state.params)
    model.sync_from(average)
    assert step(state, BATCH)[0].step == 3
