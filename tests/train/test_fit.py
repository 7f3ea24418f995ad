import io
import signal
import subprocess
import sys

import numpy as np
import optax
import pytest
from regression import assert_same, fit, linear, mlp, scripted, snapshot, squared_error, table

import jaxtrain as jt


def test_fit_solves_a_regression_with_nothing_optional():
    model = linear()
    run = fit(model, epochs=40)
    np.testing.assert_allclose(snapshot(model)["kernel"][:, 0], [1, -2, 0.5], atol=1e-3)
    assert [line["epoch"] for line in run.history] == list(range(1, 41))
    assert run.history[0]["learning_rate"] == pytest.approx(0.05)
    assert run.best_epoch is None


def test_an_iterable_is_walked_once_an_epoch():
    class Batches:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return ((batch["x"], batch["y"]) for batch in (table(6), table(9, 1), table(2, 2)))

    batches = Batches()
    run = fit(linear(), lambda net, b: jt.Loss((net(b[0])[:, 0] - b[1]) ** 2), batches, epochs=3)
    assert batches.passes == 3
    assert run.history[-1]["gradient_evaluations"] == 3 * 17


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": iter([table()])}, "empty after one epoch"),
        ({"train": table()}, "jt.data.arrays"),
        ({"train": []}, "no batches"),
        ({"train": [table(), {"x": np.ones((2, 3)), "y": np.ones(3)}]}, "batch 2 of train"),
        ({"epochs": 0}, "epochs"),
        ({"seed": -1}, "seed"),
        pytest.param({"devices": 5}, "JAX_NUM_CPU_DEVICES=5", marks=pytest.mark.cpu_only),
        ({"optimizer": "adamx"}, "Did you mean"),
        ({"optimizer": optax.adam}, "optimizer must be"),
        ({"precision": "half"}, "bfloat16"),
        ({"resume": True}, "workdir"),
        ({"workdir": "ftp://bucket/run"}, "local"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        fit(linear(), **options)


def test_callbacks_see_the_current_model_and_do_not_change_the_result():
    watched, plain, steps, losses = mlp(dropout=0.2), mlp(dropout=0.2), [], []
    valid = table(9, 1)

    def on_epoch(record):
        copy = watched.shallowcopy()
        copy.module.eval()
        losses.append((record["val_loss"], float(squared_error(copy, valid).values.mean())))

    def on_step(record):
        steps.append((record["step"], snapshot(watched)["head/bias"].item()))

    run = fit(watched, valid=[valid], on_step=on_step, on_epoch=on_epoch)
    assert [step for step, _ in steps] == list(range(1, 9))
    assert len({bias for _, bias in steps}) == 8
    np.testing.assert_allclose(*zip(*losses, strict=True), rtol=1e-5)
    assert fit(plain, valid=[valid]).history == run.history
    assert_same(watched, plain)


def test_on_step_can_be_thinned():
    steps = []
    fit(linear(), on_step=lambda record: steps.append(record["step"]), on_step_every=3)
    assert steps == [3, 6]


def test_a_change_made_in_a_callback_is_trained_on():
    model, once = linear(), linear(seed=5)
    reset = lambda record: record["epoch"] == 1 and model.sync_from(linear(seed=5))  # noqa: E731
    fit(model, train=[table()], on_epoch=reset)
    fit(once, train=[table()], epochs=1)
    assert_same(model, once)


def test_a_target_network_in_the_objective_follows_its_syncs_and_resumes(tmp_path):
    batch = table(8)

    def train(**options):
        model = linear()
        target = model.deepcopy("target")

        def objective(net, batch):
            return jt.Loss((net(batch["x"]) - target(batch["x"]) - 1) ** 2)

        fit(model, objective, [batch], on_step=lambda _: target.sync_from(model, 0.5), **options)
        return model, target

    online = lagging = snapshot(linear())
    for _ in range(4):
        gap = {name: online[name] - lagging[name] for name in online}
        residual = 2 * (batch["x"] @ gap["kernel"] + gap["bias"] - 1) / 8
        grads = {"kernel": batch["x"].T @ residual, "bias": residual.sum(0)}
        online = {name: online[name] - 0.05 * grads[name] for name in online}
        lagging = {name: (online[name] + lagging[name]) / 2 for name in online}

    train(epochs=2, workdir=tmp_path)
    model, target = train(epochs=4, workdir=tmp_path, resume=True)
    assert_same(model, online, 1e-5)
    assert_same(target, lagging, 1e-5)


def test_an_objective_may_call_the_model_or_a_shallow_copy_instead_of_net():
    model, actor_model, expected = linear(), linear(), linear()
    actor = actor_model.shallowcopy()
    fit(expected)
    fit(model, lambda _, batch: squared_error(model, batch))
    fit(actor_model, lambda _, batch: squared_error(actor, batch))
    assert_same(model, expected)
    assert_same(actor_model, expected)


def test_evaluating_every_n_steps_runs_across_epochs_and_at_the_end():
    run = fit(linear(), valid=[table()], eval_every=3, epochs=2)
    assert [(line["epoch"], line["step"]) for line in run.history] == [(1, 3), (2, 6), (2, 8)]
    stopper = jt.EarlyStopping(patience=1)
    run = fit(linear(), eval_every=3, epochs=9, stopper=stopper, evaluate=scripted([2, 1, 3]))
    assert (run.history[-1]["step"], run.best["step"], run.best_epoch) == (9, 6, 2)


@pytest.mark.parametrize("with_workdir", [False, True])
@pytest.mark.parametrize("ending", ["stopper", "epochs", "error", "interrupt", "sigint"])
def test_the_model_ends_on_its_best_epoch_however_the_run_ends(ending, with_workdir, tmp_path):
    model, seen = mlp(), []

    def on_epoch(record):
        seen.append(snapshot(model))
        if record["epoch"] == 3 and ending == "sigint":
            signal.raise_signal(signal.SIGINT)
        elif record["epoch"] == 3 and ending in ("error", "interrupt"):
            raise KeyboardInterrupt if ending == "interrupt" else ZeroDivisionError

    def train():
        return fit(
            model,
            epochs=4,
            stopper=jt.EarlyStopping(patience=1 if ending == "stopper" else 9),
            evaluate=scripted([3, 1, 2, np.nan]),
            on_epoch=on_epoch,
            workdir=tmp_path if with_workdir else None,
        )

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if ending in ("stopper", "epochs"):
            run = train()
            assert (run.best_epoch, run.best_value) == (2, 1)
            assert run.stopped_early == (ending == "stopper")
        else:
            with pytest.raises(ZeroDivisionError if ending == "error" else KeyboardInterrupt):
                train()
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert len(seen) == (4 if ending == "epochs" else 3)
    assert_same(model, seen[1])


def test_without_restore_best_the_model_ends_on_its_last_epoch():
    model, seen = linear(), []
    run = fit(
        model,
        stopper=jt.EarlyStopping(restore_best=False),
        evaluate=scripted([1, 2]),
        on_epoch=lambda _: seen.append(snapshot(model)),
    )
    assert_same(model, seen[1])
    run.restore(model)
    assert_same(model, seen[0])


def test_an_interrupted_model_holds_its_latest_step():
    class Interrupted:
        def __iter__(self):
            yield table(8)
            raise KeyboardInterrupt

    model, expected = linear(), linear()
    with pytest.raises(KeyboardInterrupt):
        fit(model, train=Interrupted())
    fit(expected, train=[table(8)], epochs=1)
    assert_same(model, expected)


def test_the_training_loss_can_be_monitored():
    assert fit(linear(), stopper=jt.EarlyStopping("loss"), epochs=3).best_epoch == 3


@pytest.mark.parametrize("evaluate", [None, lambda model: {"mae": 1.0}])
@pytest.mark.parametrize(
    ("monitor", "problem"), [("val_accuracy", "is not produced"), ("val_errors", "is not a scalar")]
)
def test_an_unusable_monitor_lists_the_usable_ones(monitor, problem, evaluate):
    def objective(net, batch):
        return jt.Loss(squared_error(net, batch).values, metrics={"errors": batch["x"]})

    with pytest.raises(ValueError, match=f"{problem}.*loss, val_loss"):
        fit(
            linear(),
            objective,
            valid=[table()],
            stopper=jt.EarlyStopping(monitor),
            evaluate=evaluate,
        )


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_in_a_terminal_and_plain_lines_elsewhere(terminal, monkeypatch, capsys):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    fit(linear(), progress=True)
    assert ("\r" in screen.getvalue()) == ("100%" in screen.getvalue()) == terminal
    assert "epoch 2/2" in screen.getvalue()
    assert capsys.readouterr().out == ""


def test_importing_and_training_change_no_logger_or_jax_setting(tmp_path):
    program = f"""
import logging, sys
import jaxtrain as jt
assert "jax" not in sys.modules
import jax, numpy as np
from flax import nnx
before = dict(jax.config.values)
model = jt.Model("q", nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
batches = [np.ones((2, 1))]
jt.fit(model, lambda net, x: jt.Loss(net(x)), batches, epochs=1, workdir={str(tmp_path)!r})
jt.load_run({str(tmp_path)!r})
assert not logging.root.handlers
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
