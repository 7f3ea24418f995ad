"""A change that a user makes, in a callback or between steps, takes effect or is an error."""

import collections
import contextlib
import dataclasses
import functools
import operator
import shutil
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from jax.experimental import io_callback
from regression import fit, mlp, snapshot, squared_error, table

import jaxtrain as jt
from jaxtrain._train import _changes

ONES = np.ones(4, np.float32)
SLOPE = 1.0


class Point(nnx.Module):
    """Its loss falls by `slope` along `a` and by 1 along `b`, so SGD moves at known speeds."""

    def __init__(self):
        self.a, self.b = nnx.Param(jnp.zeros(())), nnx.Param(jnp.zeros(()))
        self.slope = 1.0

    def __call__(self, ones):
        return -(self.slope * self.a[...] + self.b[...]) * ones


def point():
    return jt.Model("point", Point())


def downhill(net, ones):
    return jt.Loss(net(ones))


def train(model, objective=downhill, **options):
    options = {"optimizer": optax.sgd(1.0), "devices": 1} | options
    return fit(model, objective, jt.data.arrays(ONES, 4), **options)


def place(model):
    return [round(float(x), 4) for x in snapshot(model).values()]


def after_epochs(*changes):
    """An `on_epoch` that makes one change after each of the first epochs."""
    waiting = list(changes)
    return lambda _: waiting.pop(0)() if waiting else None


@dataclasses.dataclass(slots=True)
class Slotted:
    slope: float = 1.0


class Settings:
    factor = 1.0

    @property
    def slope(self):
        return self.factor


def set_slope(value):
    return lambda holder: setattr(holder, "slope", value)


def put(key):
    return lambda holder: operator.setitem(holder, key, 3.0)


# What holds a slope of 1, how an objective reads it, and how a user changes it to 3.
HOLDERS = {
    "attribute": (lambda: types.SimpleNamespace(slope=1.0), lambda x: x.slope, set_slope(3.0)),
    "slot": (Slotted, lambda x: x.slope, set_slope(3.0)),
    "property": (Settings, lambda x: x.slope, lambda x: setattr(x, "factor", 3.0)),
    "item": (lambda: {"slope": 1.0}, lambda x: x["slope"], lambda x: x.update(slope=3.0)),
    "new-key": (dict, lambda x: x.get("slope", 1.0), lambda x: x.update(slope=3.0)),
    "appended": (lambda: [1.0], lambda x: x[-1], lambda x: x.append(3.0)),
    "set": (set, lambda x: 3.0 if "steep" in x else 1.0, lambda x: x.add("steep")),
    "small-array": (lambda: np.ones(3), lambda x: x[0], lambda x: x.fill(3)),
    "class-weights": (lambda: np.ones(1000, "f"), lambda x: jnp.asarray(x)[0], lambda x: x.fill(3)),
    "64-bit": (lambda: np.ones(1000), lambda x: jnp.asarray(x)[7], put(7)),
    "large-array": (lambda: np.ones(300_001), lambda x: jnp.asarray(x)[7], put(7)),
    "one-of-many": (lambda: np.ones(300_001, "f"), lambda x: x[7], put(7)),
    "long-list": (lambda: [1.0] * 999, lambda x: jnp.asarray(x)[7], put(7)),
    "long-dict": (lambda: dict.fromkeys(range(999), 1.0), lambda x: x[7], put(7)),
    "rows": (lambda: [[1.0] for _ in range(999)], lambda x: x[7][0], lambda x: put(0)(x[7])),
    "series": (lambda: pd.Series([1.0, 1.0]), lambda x: x[1], put(1)),
    "deque": (lambda: collections.deque([1.0]), lambda x: x[0], put(0)),
    "reflection": (Slotted, lambda x: getattr(x, "SLOPE".lower()), set_slope(3.0)),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_value_that_the_objective_reads_takes_effect_when_it_is_changed(kind):
    make, read, change = HOLDERS[kind]
    model, holder = point(), make()
    on_epoch = after_epochs(lambda: change(holder))
    train(model, lambda net, x: jt.Loss(read(holder) * net(x)), on_epoch=on_epoch)
    assert place(model) == [1 + 3, 1 + 3]


@pytest.fixture
def no_time_for_data(monkeypatch):
    monkeypatch.setattr(_changes._DataBudget, "_is_within", lambda *_: False)


@pytest.mark.parametrize("table", [np.ones(300_001), [1.0] * 999], ids=["array", "list"])
def test_a_table_that_is_compiled_in_is_compared_before_every_step(table, no_time_for_data):
    step = jt.Step(
        point(), lambda net, x: jt.Loss(jnp.asarray(table)[7] * x + 0 * net(x)), devices=1
    )
    state = step.init()
    for value in (1.0, 1.0, 5.0, 1.0):
        table[7] = value
        state, metrics = step(state, ONES)
        assert metrics["loss"] == value


def test_an_edit_of_data_that_steps_have_ignored_is_an_error(no_time_for_data):
    data = np.ones(300_001, np.float32)
    on_epoch = after_epochs(lambda: None, lambda: put(7)(data))
    with pytest.raises(jt.JaxtrainError, match="data was edited in place"):
        train(point(), lambda net, x: jt.Loss(data[7] * net(x)), on_epoch=on_epoch, epochs=3)


def test_an_edit_of_data_that_changes_no_result_is_no_error(no_time_for_data):
    model, data = point(), np.ones(300_001, np.float32)
    on_epoch = after_epochs(lambda: None, lambda: put(7)(data))
    train(model, lambda net, x: jt.Loss(data[8] * net(x)), on_epoch=on_epoch, epochs=3)
    assert place(model) == [3, 3]


def test_a_64_bit_table_that_is_edited_between_two_runs_is_seen_by_the_second():
    model, weights = point(), np.ones(1000)
    for value in (1, 3):
        weights[7] = value
        train(model, lambda net, x: jt.Loss(jnp.asarray(weights)[7] * net(x)), epochs=1)
    assert place(model) == [1 + 3, 1 + 3]


def test_a_value_that_a_jit_function_reads_takes_effect():
    model, settings = point(), {"slope": 1.0}
    scaled = jax.jit(lambda x: settings["slope"] * x)
    on_epoch = after_epochs(lambda: settings.update(slope=3.0))
    train(model, lambda net, x: jt.Loss(scaled(net(x))), on_epoch=on_epoch)
    assert place(model) == [1 + 3, 1 + 3]


def test_a_setting_of_a_module_that_the_objective_imports_takes_effect(monkeypatch):
    module = types.ModuleType("own_settings")
    module.SLOPE = 1.0
    monkeypatch.setitem(sys.modules, "own_settings", module)

    def objective(net, ones):
        from own_settings import SLOPE

        return jt.Loss(SLOPE * net(ones))

    model = point()
    train(model, objective, on_epoch=after_epochs(lambda: setattr(module, "SLOPE", 3.0)))
    assert place(model) == [1 + 3, 1 + 3]


def test_the_trained_models_variable_is_refused_from_outside_but_its_first_value_is_not():
    model = point()
    module, start = model.module, model.get_parameters()
    with pytest.raises(jt.JaxtrainError, match=r"module\.a, a variable of a jt\.Model"):
        train(model, lambda net, x: jt.Loss(net(x) + module.a[...] ** 2))
    train(model, lambda net, x: jt.Loss(net(x) + (net.a[...] - start["a"]) ** 2 / 2))
    assert place(model) == [1, 2]


def test_a_value_that_only_a_custom_derivative_reads_takes_effect():
    model, settings = point(), {"reversal": 0.0}

    @functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
    def reverse(factor, x):
        return x

    reverse.defvjp(lambda factor, x: (x, None), lambda factor, _, slope: (-factor * slope,))
    on_epoch = after_epochs(lambda: settings.update(reversal=2.0))
    train(model, lambda net, x: jt.Loss(reverse(settings["reversal"], net(x))), on_epoch=on_epoch)
    assert place(model) == [0 - 2, 0 - 2]


def test_adam_moves_an_unfrozen_parameter_at_its_rate_and_keeps_its_schedule():
    model = point()
    model.freeze("a")
    optimizer = optax.adam(lambda step: jnp.where(step < 50, 1.0, 0.5))
    on_epoch = after_epochs(*[lambda: None] * 49, model.unfreeze)
    train(model, optimizer=optimizer, epochs=52, on_epoch=on_epoch)
    assert place(model) == pytest.approx([2 * 0.5, 50 + 2 * 0.5], abs=1e-2)


def test_freezing_everything_in_a_callback_is_reported(caplog):
    model = point()
    train(model, on_epoch=lambda _: model.freeze())
    assert place(model) == [1, 1] and "nothing is trained" in caplog.text


def test_a_call_under_nnx_jit_is_no_edit_but_an_unread_edit_is_refused(caplog):
    model = point()
    step = jt.Step(model, downhill, optax.sgd(1.0), devices=1)
    state = step.init()
    nnx.jit(lambda net, x: net(x))(model.module, ONES)
    step(state, ONES)
    assert caplog.messages == []
    model.module.a[...] = 5.0
    with pytest.raises(jt.JaxtrainError, match=r"step\.read\(state\)"):
        step(state, ONES)
    step.write(step(step.read(state), ONES)[0])
    assert place(model) == [6, 1]


@pytest.mark.parametrize("writes", [False, True])
def test_a_model_that_is_trained_but_never_written_is_refused_by_its_reader(writes):
    first, second = point(), point()
    steps = [
        jt.Step(first, downhill, devices=1),
        jt.Step(second, lambda net, x: jt.Loss(net(x) * first(x)), devices=1),
    ]
    states = [step.init() for step in steps]
    refusal = pytest.raises(jt.JaxtrainError, match="never written")
    with contextlib.nullcontext() if writes else refusal:
        for _ in range(110):
            states = [step(state, ONES)[0] for step, state in zip(steps, states, strict=True)]
            if writes:
                steps[0].write(states[0])


def test_members_may_differ_in_an_attribute_only_if_they_compute_alike():
    def ensemble(attribute):
        def make(seed):
            model = point()
            setattr(model.module, attribute, 1.0 + seed)
            return model

        options = {"members": 2, "epochs": 1, "optimizer": optax.sgd(1.0), "devices": 1}
        return jt.fit_ensemble(make, downhill, jt.data.arrays(ONES), progress=False, **options)

    assert list(map(place, ensemble("unused").models)) == [[1, 1], [1, 1]]
    with pytest.raises(jt.JaxtrainError, match=r"Member 1 differs.*compute otherwise"):
        ensemble("slope")


def test_a_run_whose_checkpoints_are_missing_is_not_cleared_by_a_resume(tmp_path):
    train(point(), workdir=tmp_path, keep_every=1)
    shutil.rmtree(tmp_path / "checkpoints/state")
    with pytest.raises(jt.JaxtrainError, match="checkpoints are missing"):
        train(point(), workdir=tmp_path, resume=True)
    assert len((tmp_path / "history.jsonl").read_text().splitlines()) == 2
    assert (tmp_path / "checkpoints/epochs/2").exists()


def test_a_monitor_that_is_never_finite_or_never_made_is_reported(caplog):
    train(point(), valid=[np.nan * ONES], stopper=jt.EarlyStopping())
    assert "val_loss was never finite" in caplog.text
    with pytest.raises(jt.JaxtrainError, match="pass full_batch=True"):
        train(point(), stopper=jt.EarlyStopping("full_loss"))


def global_slope():
    return SLOPE


def test_globals_closures_and_attributes_take_effect_in_training_and_validation(monkeypatch):
    model, factor = point(), 1.0

    def set_factor():
        nonlocal factor
        factor = 2.0

    def objective(net, ones):
        slope = factor * global_slope()
        return jt.Loss(slope * net(ones), metrics={"slope": slope * net.slope * ones})

    on_epoch = after_epochs(
        set_factor,
        lambda: monkeypatch.setattr(sys.modules[__name__], "SLOPE", 3.0),
        lambda: setattr(model.module, "slope", 5.0),
    )
    run = train(model, objective, valid=[ONES], epochs=4, on_epoch=on_epoch)
    assert [(x["slope"], x["val_slope"]) for x in run.history] == [(x, x) for x in (1, 2, 6, 30)]
    assert place(model) == [1 + 2 + 6 + 30, 1 + 2 + 6 + 6]


def test_a_flax_layers_attribute_takes_effect_from_the_next_step():
    def objective(net, batch):
        return jt.Loss(net(batch["x"]), metrics={"kept": net.dropout(batch["y"]) == batch["y"]})

    model, kept = mlp(dropout=0.5), []

    def on_step(record):
        kept.append(record["kept"])
        model.module.dropout.rate = 0.0

    fit(model, objective, jt.data.arrays(table(12), 4), epochs=1, devices=1, on_step=on_step)
    assert kept == [0, 1, 1]


def test_a_change_between_two_calls_of_a_step_takes_effect():
    model = point()
    step = jt.Step(model, downhill, optax.sgd(1.0), devices=1)
    state, _ = step(step.init(), ONES)
    model.module.slope = 3.0
    model.freeze("b")
    step.write(step(state, ONES)[0])
    assert place(model) == [1 + 3, 1]


def test_a_bare_module_in_an_objective_is_followed_and_reported_once(caplog):
    model, target = point(), Point()
    on_epoch = after_epochs(lambda: target.a.set_value(jnp.float32(2)))
    train(model, lambda net, x: jt.Loss((1 - target(x)) * net(x)), on_epoch=on_epoch)
    assert place(model) == [1 + 3, 1 + 3]
    assert len(caplog.messages) == 1 and "target.a outside a jt.Model" in caplog.text


def test_freezing_and_unfreezing_take_effect_and_the_rest_keeps_its_momentum():
    model, places = point(), []
    changes = after_epochs(lambda: model.freeze("a"), model.unfreeze)
    optimizer = optax.sgd(1.0, momentum=0.5)

    def on_epoch(record):
        places.append(place(model))
        changes(record)

    train(model, optimizer=optimizer, epochs=3, on_epoch=on_epoch)
    assert places == [[1, 1], [1, 1 + 1.5], [1 + 1, 1 + 1.5 + 1.75]]


def test_what_a_callback_froze_stays_frozen_after_a_resume(tmp_path, caplog):
    first, second = point(), point()
    train(first, workdir=tmp_path, on_epoch=after_epochs(lambda: first.freeze("a")))
    train(second, workdir=tmp_path, resume=True, epochs=3)
    assert place(second) == [1, 3] and caplog.messages == []


@pytest.mark.parametrize("name", ["c", "a"], ids=["new-parameter", "new-shape"])
def test_a_change_of_layers_is_refused_as_such(name):
    model = point()
    with pytest.raises(jt.JaxtrainError, match=r"layers .* were changed"):
        train(model, on_epoch=lambda _: setattr(model.module, name, nnx.Param(ONES)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ema": 1e-9},
        {"optimizer": optax.lookahead(optax.sgd(1.0), 1, 1.0)},
        {"optimizer": optax.contrib.schedule_free(optax.sgd(1.0), 1.0, b1=0.5)},
    ],
    ids=["plain", "average", "lookahead", "schedule-free"],
)
def test_training_goes_on_from_an_edited_parameter(options):
    unedited, model = point(), point()
    train(unedited, **options)
    replace = after_epochs(lambda: setattr(model.module, "a", nnx.Param(jnp.float32(10))))
    train(model, on_epoch=replace, **options)
    assert 10.5 <= place(model)[0] <= 11 and place(model)[1] == place(unedited)[1]


def test_an_edit_in_the_last_callback_is_in_the_model_and_in_the_run(tmp_path):
    model, restored = point(), point()
    edit = after_epochs(lambda: model.module.a.set_value(jnp.float32(10)))
    train(model, epochs=1, workdir=tmp_path, on_epoch=edit)
    jt.load_run(tmp_path).restore(restored)
    assert place(model) == place(restored) == [10, 1]


@pytest.mark.parametrize(
    "make",
    [
        optax.sgd,
        lambda rate: optax.inject_hyperparams(optax.sgd)(rate),
        lambda rate: optax.chain(optax.clip(9.0), optax.sgd(rate)),
        lambda rate: optax.MultiSteps(optax.chain(optax.clip(9.0), optax.sgd(rate)), 1),
    ],
    ids=["plain", "injected", "chained", "nested"],
)
def test_a_rate_that_a_schedule_reads_takes_effect_when_it_is_changed(make):
    model, settings = point(), {"rate": 1.0}
    on_epoch = after_epochs(lambda: settings.update(rate=3.0))
    run = train(model, optimizer=make(lambda _: settings["rate"]), on_epoch=on_epoch)
    assert place(model) == [1 + 3, 1 + 3]
    assert [x["learning_rate"] for x in run.history] == [1, 3]


def test_a_value_that_keeps_changing_is_followed_and_reported_once(caplog):
    model, settings = point(), {"slope": 1.0}
    step = jt.Step(model, lambda net, x: jt.Loss(settings["slope"] * net(x)), devices=1)
    state = step.init()
    model.module.a[...] = -1.0
    state = step.read(state)
    for slope in range(12):
        settings["slope"] = float(slope)
        assert step.evaluate(state, ONES)["loss"] == slope
    assert len(caplog.messages) == 1 and "settings['slope'] keeps changing" in caplog.text


@pytest.fixture
def compilations():
    seen = []

    def listener(event, _, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name", event))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


def test_an_objectives_own_side_effects_are_not_taken_for_changes(compilations, caplog):
    shapes, last, count, marks = [], {}, 0, []

    def objective(net, ones):
        nonlocal count
        count += 1
        shapes.append(ones.shape)
        last["output"] = net(ones)
        return jt.Loss(last["output"])

    def on_epoch(_):
        marks.append((count, len(compilations)))

    model = point()
    train(model, objective, valid=[ONES], epochs=15, on_epoch=on_epoch)
    assert place(model) == [15, 15] and caplog.messages == []
    assert marks[2] == marks[-1]


def test_a_callback_to_the_host_that_keeps_a_log_does_not_recompile(compilations):
    log, marks = [], []

    def objective(net, ones):
        io_callback(lambda x: log.append(float(x[0])), None, ones)
        return jt.Loss(net(ones))

    train(point(), objective, epochs=4, on_epoch=lambda _: marks.append(len(compilations)))
    assert log == [1] * 4 and marks[1] == marks[-1]


def test_objects_that_make_up_their_attributes_or_refuse_them_do_no_harm(tmp_path):
    class Strict:
        def __getattr__(self, name):
            raise KeyError(name)

        def __call__(self):
            pass

    model, helpers = point(), [mock.MagicMock(), Strict()]
    train(model, lambda net, x: jt.Loss(len(helpers) * net(x)), workdir=tmp_path)
    assert place(model) == [4, 4]


def test_bookkeeping_beside_the_objective_does_not_recompile_or_keep_warning(compilations, caplog):
    class Experiment:
        def __init__(self):
            self.config, self.marks, self.epochs = {"slope": 1.0, "epoch": 0}, [], 0

        def objective(self, net, ones):
            return jt.Loss(self.config["slope"] * net(ones))

        def on_epoch(self, record):
            self.epochs += 1
            self.config["epoch"] = record["epoch"]
            self.marks.append(len(compilations))

    experiment = Experiment()
    train(point(), experiment.objective, epochs=15, on_epoch=experiment.on_epoch)
    assert experiment.marks[1] == experiment.marks[-1]
    assert len(caplog.messages) <= 1


def test_an_attribute_changed_in_one_member_of_an_ensemble_is_refused():
    def evaluate(model):
        model.module.dropout.rate = float(snapshot(model)["head/kernel"].std() / 10)
        return {}

    with pytest.raises(jt.JaxtrainError, match=r"Member 1 differs.*rate"):
        jt.fit_ensemble(
            lambda seed: mlp(dropout=0.5, seed=seed),
            squared_error,
            jt.data.arrays(table(8), 8),
            members=2,
            epochs=2,
            devices=1,
            evaluate=evaluate,
            progress=False,
        )


@pytest.mark.parametrize("edited", ["train", "valid"])
def test_a_callbacks_edit_of_resident_arrays_is_refused(edited):
    data = {"train": np.ones((4, 3), np.float32), "valid": np.ones((4, 3), np.float32)}
    model = jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(0)))

    def relabel(record):
        if record["epoch"] == 2:
            data[edited] += 1

    with pytest.raises(jt.JaxtrainError, match=f"{edited} was edited.*resident=False"):
        jt.fit(
            model,
            lambda net, x: jt.Loss(net(x) ** 2),
            *map(jt.data.arrays, data.values()),
            epochs=3,
            on_epoch=relabel,
            progress=False,
        )
