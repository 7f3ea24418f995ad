"""A resume refuses other code unless it is forced, and accepts the same code however it comes."""

import functools
import os
import shutil
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from regression import assert_same, fit, linear, mlp, table
from series import weekly_sales
from train.test_changes import ONES, after_epochs, downhill, place, point, train

import jaxtrain as jt
from jaxtrain._train import _code, _tracing


def objective_with(scale=1.0, weights=(1.0, 2.0), function=jnp.positive):
    """Makes new function objects each time, as running a notebook's cell again does."""
    weights = np.float32(weights)
    return lambda net, x: jt.Loss(scale * jnp.asarray(weights)[0] * function(net(x)))


def optimizer_with(start=1.0, until=10, clip=9.0):
    return optax.chain(optax.clip(clip), optax.sgd(lambda step: start * (1 - step / until)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(point(), objective_with(), optimizer=optimizer_with(), workdir=folder, epochs=1)
    return folder


@pytest.fixture
def resume(original, tmp_path):
    """Goes on with a run that has taken one step, from [0, 0] to [1, 1]."""
    options = {"workdir": shutil.copytree(original, tmp_path / "run"), "resume": True}
    return functools.partial(train, optimizer=optimizer_with(), **options)


@pytest.mark.parametrize(
    ("edit", "moved"),
    [({"scale": 2.0}, 1.8), ({"weights": (3.0, 2.0)}, 2.7), ({"function": jnp.negative}, -0.9)],
    ids=["number", "array", "code"],
)
def test_an_edited_objective_is_refused_until_it_is_forced_once(edit, moved, resume, caplog):
    model = point()
    with pytest.raises(jt.JaxtrainError, match=r'objective or the network changed.*resume="force"'):
        resume(model, objective_with(**edit))
    assert place(model) == [0, 0]
    resume(model, objective_with(**edit), resume="force")
    assert place(model) == pytest.approx([1 + moved] * 2)
    assert len(resume(point(), objective_with(**edit), epochs=3).history) == 3
    assert caplog.messages == []


def test_an_edited_attribute_is_refused_also_on_other_devices(resume):
    model = point()
    model.module.slope = 2.0
    with pytest.raises(jt.JaxtrainError, match="objective or the network changed"):
        resume(model, objective_with(), devices=2)


@pytest.mark.parametrize(("edit", "moved"), [({"start": 2.0}, 1.8), ({"until": 2}, 0.5)], ids=str)
def test_an_edited_schedule_is_refused_until_it_is_forced(edit, moved, resume):
    model = point()
    with pytest.raises(jt.JaxtrainError, match="optimiser or its schedule changed"):
        resume(model, objective_with(), optimizer=optimizer_with(**edit))
    resume(model, objective_with(), optimizer=optimizer_with(**edit), resume="force")
    assert place(model) == pytest.approx([1 + moved] * 2)


def test_an_edit_that_only_validation_sees_is_refused(tmp_path):
    def resume(scale):
        def objective(net, ones, *, context):
            return jt.Loss(net(ones) * (1 if context.training else scale))

        train(point(), objective, valid=[ONES], workdir=tmp_path, resume=True)

    resume(2.0)
    with pytest.raises(jt.JaxtrainError, match="objective or the network changed"):
        resume(3.0)


def test_force_does_not_excuse_other_settings_and_has_one_spelling(resume):
    with pytest.raises(jt.JaxtrainError, match="seed was 0"):
        resume(point(), objective_with(), resume="force", seed=1)
    with pytest.raises(jt.JaxtrainError, match="resume must be"):
        resume(point(), objective_with(), resume="no")


def test_a_resume_with_another_setting_of_the_optimiser_is_refused_by_name(resume):
    with pytest.raises(jt.JaxtrainError, match=r"max_delta was 9\.0, and is now 0\.5"):
        resume(point(), objective_with(), optimizer=optimizer_with(clip=0.5))


def test_a_resume_with_another_injected_setting_is_refused_by_name(tmp_path, caplog):
    def resume(epochs, **edit):
        settings = {"learning_rate": 1.0, "momentum": 0.5} | edit
        inner = optax.inject_hyperparams(optax.sgd)(**settings)
        optimizer, model = optax.chain(optax.clip(9.0), inner), point()
        train(model, optimizer=optimizer, epochs=epochs, workdir=tmp_path, resume=True)
        return place(model)

    resume(1)
    for name in ("learning_rate", "momentum"):
        with pytest.raises(jt.JaxtrainError, match=rf"{name} was .*, and is now 0\.25"):
            resume(2, **{name: 0.25})
    assert resume(2) == [2.5, 2.5] and caplog.messages == []


def test_an_unedited_resume_is_quiet_also_on_other_devices(tmp_path, caplog):
    def resume(epochs, devices):
        teacher = linear("teacher", seed=1)

        def objective(net, batch, *, context):
            noise = jax.random.normal(context.key, batch["y"].shape)
            guess = jax.nn.relu(net(batch["x"]) + teacher(batch["x"]))[:, 0]
            return jt.Loss(optax.huber_loss(guess, batch["y"] + noise))

        optimizer = optax.adamw(optax.cosine_decay_schedule(0.1, 10))
        options = {"workdir": tmp_path, "resume": True, "epochs": epochs, "devices": devices}
        return fit(mlp(dropout=0.1), objective, [table(8)], optimizer=optimizer, **options)

    assert [len(resume(*x).history) for x in ((1, 1), (2, 1), (3, 2))] == [1, 2, 3]
    assert caplog.messages == []


def test_a_finished_run_says_that_nothing_was_trained(resume, caplog):
    model, steps = point(), []
    run = resume(model, objective_with(), epochs=1, on_step=steps.append)
    assert (place(model), steps, len(run.history)) == ([1, 1], [], 1)
    assert len(caplog.messages) == 1 and "nothing was trained" in caplog.text


def test_a_finished_run_is_not_handed_back_for_other_code_even_after_a_forced_look(resume):
    model = point()
    resume(model, objective_with(scale=2.0), epochs=1, resume="force")
    assert_same(model, {"a": 1, "b": 1})
    with pytest.raises(jt.JaxtrainError, match="--force-resume"):
        resume(point(), objective_with(scale=2.0), epochs=1)


@pytest.fixture
def upgrade(monkeypatch):
    """Other libraries, which trace everything otherwise."""
    digest = _tracing.program_digest
    monkeypatch.setattr(_code, "libraries_fingerprint", lambda: "newer")
    monkeypatch.setattr(
        _tracing, "program_digest", lambda x: types.SimpleNamespace(text=digest(x).text[::-1])
    )


def test_after_an_upgrade_the_same_code_resumes_and_an_edit_is_still_refused(resume, upgrade):
    for edit in ({"scale": 2.0}, {"weights": (3.0, 2.0)}, {"function": jnp.negative}):
        with pytest.raises(jt.JaxtrainError, match="changed since it was trained"):
            resume(point(), objective_with(**edit))
    with pytest.raises(jt.JaxtrainError, match="changed since it was trained"):
        resume(point(), objective_with(), optimizer=optimizer_with(until=2))
    model = point()
    resume(model.eval(), objective_with())
    assert place(model) == pytest.approx([1.9, 1.9])


def annealed(folder, settings, epochs, slope=3.0, **options):
    """After its first epoch, a callback raises the slope and a weight, and freezes `b`."""
    model = point()

    def objective(net, ones):
        return jt.Loss(settings["slope"] * settings["weights"][0] * net(ones))

    def on_epoch(record):
        if record["epoch"] == 1:
            settings["slope"] = slope
            settings["weights"][0] = 2
            model.freeze("b")

    train(
        model, objective, epochs=epochs, on_epoch=on_epoch, workdir=folder, resume=True, **options
    )
    return place(model)


def first_settings(slope=1.0):
    return {"slope": slope, "weights": np.ones(2)}


def test_a_callbacks_edits_hold_in_a_script_run_again_and_in_a_notebook_that_goes_on(tmp_path):
    assert annealed(tmp_path, first_settings(), 2) == [1 + 6, 1]
    assert annealed(tmp_path, living := first_settings(), 3) == [1 + 12, 1]
    assert annealed(tmp_path, living, 4) == [1 + 18, 1]
    assert annealed(tmp_path, first_settings(), 5, devices=2) == [1 + 24, 1]
    with pytest.raises(jt.JaxtrainError, match="changed since it was trained"):
        annealed(tmp_path, edited := first_settings(slope=2.0), 6)
    assert edited["slope"] == 2 and edited["weights"].tolist() == [1, 1]


def test_a_function_that_a_callback_replaced_must_be_replaced_again_to_train_on(tmp_path):
    def resume(function, epochs):
        model, settings = point(), {"function": function}
        on_epoch = after_epochs(lambda: settings.update(function=jnp.negative))
        options = {"workdir": tmp_path, "resume": True, "epochs": epochs, "on_epoch": on_epoch}
        train(model, lambda net, x: jt.Loss(settings["function"](net(x))), **options)
        return place(model)

    assert resume(jnp.positive, 2) == resume(jnp.positive, 2) == [0, 0]
    with pytest.raises(jt.JaxtrainError, match="its callbacks had changed the objective"):
        resume(jnp.positive, 3)
    assert resume(jnp.negative, 3) == [-1, -1]


def test_a_model_that_fit_left_in_evaluation_mode_resumes_with_its_frozen_parts_dropout(tmp_path):
    def make():
        head = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        model = jt.Model("q", nnx.Sequential(mlp(dropout=0.5).module, head))
        model.freeze("layers/0")
        return model

    fit(expected := make(), devices=1)
    fit(model := make(), devices=1, epochs=1, workdir=tmp_path)
    fit(model, devices=1, workdir=tmp_path, resume=True)
    assert_same(model, expected)


def test_a_weakly_typed_parameter_resumes_after_a_callback(tmp_path):
    for epochs in (1, 2):
        model = point()
        model.module.a = nnx.Param(jnp.array(1.5))
        train(model, epochs=epochs, on_epoch=lambda _: None, workdir=tmp_path, resume=True)
    assert place(model) == [3.5, 2]


def test_other_batches_in_a_list_are_refused(tmp_path):
    def resume(batches, valid):
        options = {"workdir": tmp_path, "resume": "force", "epochs": 1, "devices": 1}
        return fit(point(), downhill, batches, valid=valid, **options)

    resume([ONES, 2 * ONES], [ONES])
    with pytest.raises(jt.JaxtrainError, match=r"batch_lists\.train was"):
        resume([ONES, 3 * ONES], [ONES])
    with pytest.raises(jt.JaxtrainError, match=r"batch_lists\.valid was"):
        resume([ONES, 2 * ONES], [2 * ONES])
    assert resume((2 * ONES, ONES), [ONES]).status == "finished"


def test_a_list_that_a_callback_renews_resumes_as_it_was_left(tmp_path):
    batches, model = [ONES], point()

    def on_epoch(_):
        batches[0] = 2 * batches[0]

    options = {"workdir": tmp_path, "resume": True, "devices": 1, "on_epoch": on_epoch}
    for epochs in (2, 3):
        fit(model, downhill, batches, optimizer=optax.sgd(1.0), epochs=epochs, **options)
    assert place(model) == [1 + 2 + 4] * 2


def test_a_model_that_callbacks_changed_resumes_in_memory_and_then_rebuilt(tmp_path):
    def resume(model, epochs):
        def on_epoch(record):
            if record["epoch"] == 1:
                model.freeze("b")
                model.module.dropout.rate = 0.25

        train(model, epochs=epochs, on_epoch=on_epoch, workdir=tmp_path, resume=True)
        return place(model)

    def make():
        model = point()
        model.module.dropout = nnx.Dropout(0.5)
        return model

    assert resume(model := make(), 2) == [2, 1]
    assert resume(model, 3) == [3, 1]
    assert resume(make(), 4) == [4, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda lr: optax.sgd(lr, momentum=0.5),
        lambda lr: optax.inject_hyperparams(optax.sgd)(learning_rate=lr, momentum=0.5),
        lambda lr: jt.optim.named("sgd", lr=lr, momentum=0.5, schedule="constant"),
    ],
    ids=["optax", "injected", "named"],
)
def test_force_goes_on_with_another_learning_rate_and_keeps_the_momentum(make, tmp_path):
    model = point()
    resume = functools.partial(train, model, workdir=tmp_path, resume=True, epochs=2)
    resume(optimizer=make(1.0), epochs=1)
    resume(optimizer=make(0.1), epochs=1, resume="force")  # It trains nothing, so records nothing.
    with pytest.raises(jt.JaxtrainError, match='resume="force"'):
        resume(optimizer=make(0.1))
    resume(optimizer=make(0.1), resume="force")
    assert place(model) == pytest.approx([1.15] * 2)
    assert resume(optimizer=make(0.1)).status == "finished"


def test_force_takes_a_new_weight_decay_but_no_optimiser_with_another_state(tmp_path):
    model, momentum = point(), optax.sgd(1.0, momentum=0.5)
    resume = functools.partial(train, model, workdir=tmp_path, resume="force", epochs=2)
    resume(optimizer=momentum, epochs=1)
    with pytest.raises(jt.JaxtrainError, match="the saved state does not fit"):
        resume(optimizer=optax.adam(1.0))
    resume(optimizer=optax.chain(optax.add_decayed_weights(0.25), momentum))
    assert place(model) == [1 + 0.5 + 1 - 0.25] * 2


def distil(student, teacher, folder, **options):
    def objective(net, batch):
        return jt.Loss((net(batch["x"]) - teacher(batch["x"])) ** 2)

    options = {"resume": True, "epochs": 1, "devices": 1} | options
    fit(student, objective, [table(8)], workdir=folder, **options)


def test_another_teacher_is_refused_until_it_is_forced(tmp_path, caplog):
    distil(linear(), linear("teacher", seed=1), tmp_path)
    teacher = linear("teacher", seed=2)
    with pytest.raises(jt.JaxtrainError, match="model 'teacher' has other weights"):
        distil(linear(), teacher, tmp_path, epochs=2)
    distil(linear(), teacher, tmp_path, epochs=2, resume="force")
    distil(linear(), teacher, tmp_path, epochs=3)
    assert_same(teacher, linear("teacher", seed=2))
    assert caplog.messages == []
    distil(linear(seed=3), unseeded := linear("teacher", seed=4), tmp_path, epochs=3)
    assert_same(unseeded, teacher)
    assert "taken for random ones" in caplog.text


@pytest.mark.parametrize("tau", [0.0, 0.5])
def test_a_teacher_that_is_a_copy_of_the_model_resumes(tau, tmp_path, caplog):
    def resume(student, epochs):
        teacher = student.deepcopy("teacher", replace=True)
        on_epoch = (lambda _: teacher.sync_from(student, tau=tau)) if tau else None
        distil(student, teacher, tmp_path, epochs=epochs, on_epoch=on_epoch)

    student = linear()
    student.module.bias[...] += 1
    resume(student, 1)
    resume(student, 2)
    resume(linear(seed=1), 3)
    assert caplog.messages == []


def test_other_weights_loaded_into_a_frozen_part_are_refused_until_forced(tmp_path):
    def resume(loaded, epochs, resume=True):
        model = point()
        model.module.b[...] = jnp.float32(loaded)
        model.freeze("b")
        train(model, epochs=epochs, workdir=tmp_path, resume=resume)
        return place(model)

    resume(5, 1)
    with pytest.raises(jt.JaxtrainError, match=r"frozen part .* has other weights.*\(b\)"):
        resume(7, 2)
    assert resume(7, 2, "force") == [2, 7]
    assert resume(7, 3) == [3, 7]


def test_a_snapshot_without_a_record_of_its_code_says_so(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(_code.RunCode, "as_data", lambda _: None)
        train(point(), epochs=1, workdir=tmp_path)
    train(point(), epochs=2, workdir=tmp_path, resume=True, progress=True)
    assert "has no record of its code" in capsys.readouterr().err


SCRIPT = """
import sys, jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx
import jaxtrain as jt

def objective(net, x):
    out = jax.checkpoint(lambda x: jnp.tanh(x), policy=lambda *_, **__: False)(net(x))
    total, _ = jax.lax.scan(lambda a, b: (a + jnp.sort(b), None), out[0], out)
    seen = jax.pure_callback(lambda x: np.float32(x), x, x)
    jax.debug.callback(lambda x: None, x)
    return jt.Loss(jax.nn.relu(out * seen + total), metrics={name: x for name in {"a", "b", "c"}})

model = jt.Model("q", nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
run = jt.fit(model, objective, [np.ones((2, 2))], optimizer=optax.adam(lambda _: 0.1),
             epochs=int(sys.argv[1]), workdir="run", resume=True, devices=1, progress=False)
assert len(run.history) == int(sys.argv[1])
"""


def test_a_script_that_was_moved_and_commented_resumes_in_another_process(tmp_path):
    edited = "# A comment.\n" + SCRIPT.replace("objective", "renamed")
    for epochs, (name, text) in enumerate([("first.py", SCRIPT), ("second.py", edited)], start=1):
        (tmp_path / name).write_text(text)
        environment = os.environ | {"PYTHONHASHSEED": str(epochs)}
        command = [sys.executable, name, str(epochs)]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    assert len(jt.load_run(tmp_path / "run").history) == 2


class Scaled(jt.zoo.ForecastNet):
    default_head, gain = "mae", 1.0

    def __init__(self, spec, *, rngs):
        self.layer = nnx.LinearGeneral(spec.history, (spec.horizon, spec.outputs), rngs=rngs)

    def __call__(self, window):
        return self.gain * self.layer(window.target)


def test_a_forecaster_with_an_edited_network_is_refused_and_force_reaches_its_refit(
    tmp_path, monkeypatch
):
    options = {"horizon": 2, "epochs": 1, "steps_per_epoch": 1, "devices": 1, "progress": False}
    resume = functools.partial(
        jt.forecast.train, weekly_sales(), model=Scaled, workdir=tmp_path, refit=True, **options
    )
    resume()
    resume(resume=True)
    monkeypatch.setattr(Scaled, "gain", 2.0)
    with pytest.raises(jt.JaxtrainError, match="--force-resume"):
        resume(resume=True)
    assert resume(resume="force").refit_run.status == "finished"
