import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from regression import assert_same, fit, linear, mlp, scripted, snapshot, table

import jaxtrain as jt


def train(workdir=None, *, resident=True, **options):
    model = mlp(dropout=0.2)
    defaults = {
        "train": jt.data.arrays(table(), 12, resident=resident),
        "valid": jt.data.arrays(table(9, 1), 4),
        "optimizer": jt.optim.named("adamw", lr=0.05, schedule="one-cycle"),
        "stopper": jt.EarlyStopping(restore_best=False),
        "epochs": 4,
    }
    return model, fit(model, workdir=workdir, **(defaults | options))


def interrupt_at(step):
    def on_step(record):
        if record["step"] == step:
            raise KeyboardInterrupt

    return on_step


def logged(workdir):
    return [json.loads(line) for line in (workdir / "history.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("options", [{}, {"resident": False}, {"eval_every": 7}])
def test_a_resumed_run_is_bit_identical(options, tmp_path):
    expected_model, expected = train(**options)
    # In mid-epoch, and after an epoch's last step but before its evaluation.
    for step in (7, 10):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, resume=True, on_step=interrupt_at(step), **options)
        assert jt.load_run(tmp_path).status == "interrupted"
    model, run = train(tmp_path, resume=True, **options)
    assert_same(model, expected_model)
    assert run.history == expected.history == logged(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_process_resumes_bit_identically(number, tmp_path):
    program = f"""
import os, sys, time
from train.test_resume import train
def on_step(record):
    if record["step"] == 12:
        while not os.path.exists({str(tmp_path / "checkpoints/state/1")!r}):
            time.sleep(0.01)
        os.kill(os.getpid(), {int(number)})
train({str(tmp_path)!r}, on_step=on_step)
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=tests, env=environment, timeout=300)
    assert done.returncode == (-number if number == signal.SIGKILL else 128 + number)
    expected_model, expected = train()
    model, _ = train(tmp_path, resume=True)
    assert_same(model, expected_model)
    assert logged(tmp_path) == expected.history


def test_patience_and_the_best_epoch_carry_over_and_a_stopped_run_stays_stopped(tmp_path):
    values = [3, 1, 2, 2, 2, 0, 0]
    options = {"stopper": jt.EarlyStopping(patience=3), "workdir": tmp_path, "resume": True}
    best = linear()
    fit(best, epochs=2)
    fit(linear(), epochs=4, evaluate=scripted(values), **options)
    for epochs, start in ((7, 4), (20, 5)):
        model = linear(seed=9)
        run = fit(model, epochs=epochs, evaluate=scripted(values, start), **options)
        assert (len(run.history), run.best_epoch, run.stopped_early) == (5, 2, True)
        assert_same(model, best)


def test_a_finished_run_resumes_as_it_is_and_an_extended_one_holds_its_final_rate(tmp_path):
    finished_model, finished = train(tmp_path)
    model, run = train(tmp_path, resume=True)
    assert_same(model, finished_model)
    assert run.history == finished.history
    for epochs in (5, 7):
        _, run = train(tmp_path, resume=True, epochs=epochs)
    assert [line["learning_rate"] for line in run.history[3:]] == pytest.approx([0.0005] * 4)


def test_a_moved_run_resumes_on_other_devices_and_by_default_on_as_many(tmp_path):
    fit(linear(), workdir=tmp_path / "a", devices=4)
    moved = shutil.move(tmp_path / "a", tmp_path / "b é [*?]")
    fit(linear(), workdir=moved, resume=True, devices=2, epochs=3)
    model, expected = linear(), linear()
    fit(model, workdir=moved, resume=True, epochs=4)
    fit(expected, epochs=4)
    assert_same(model, expected, 1e-5)
    assert json.loads((Path(moved) / "run.json").read_text())["devices"] == 2


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    fit(mlp(), workdir=workdir, config={"note": "a"})
    return workdir


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"optimizer": optax.sgd(0.5)}, "learning_rate was 0.05, and is now 0.5"),
        ({"optimizer": optax.adam(0.05)}, "optimizer.parts"),
        ({"train": jt.data.arrays(table(), 8)}, "train.batch_size was 16, and is now 8"),
        ({"train": jt.data.arrays(table(seed=1), 16)}, "train.checksum"),
        ({"stopper": jt.EarlyStopping("loss")}, "stopper.monitor"),
        ({"config": {"note": "b"}}, 'note was "a"'),
        ({"model": {"width": 7}}, "hidden/kernel"),
        ({"model": {"dropout": 0.5}}, "dropout/rate"),
    ],
)
def test_resuming_with_another_configuration_names_what_differs(finished, changes, message):
    before = (finished / "run.json").read_text()
    options = {"config": {"note": "a"}} | changes
    with pytest.raises(ValueError, match=message):
        fit(mlp(**options.pop("model", {})), workdir=finished, resume=True, **options)
    assert (finished / "run.json").read_text() == before


def test_reduce_on_plateau_cuts_a_flat_negative_loss_and_resumes(tmp_path):
    options = {
        "optimizer": jt.optim.named(
            "sgd", lr=0.1, momentum=0, schedule="reduce-on-plateau", patience=2
        ),
        "stopper": jt.EarlyStopping(restore_best=False),
        "evaluate": lambda _: {"loss": -1.0},
        "objective": lambda net, batch: jt.Loss(net.bias[0] + 0 * batch["y"]),
        "train": [table(4)],
        "workdir": tmp_path,
    }
    fit(linear(), epochs=4, **options)
    model = linear()
    run = fit(model, epochs=6, resume=True, **options)
    rates = [0.1, 0.1, 0.1, 0.01, 0.01, 0.001]
    assert [line["learning_rate"] for line in run.history] == pytest.approx(rates)
    np.testing.assert_allclose(snapshot(model)["bias"], -sum(rates), rtol=1e-5)


def test_a_moving_average_is_what_the_model_ends_on_and_it_resumes_exactly(tmp_path):
    steps, plain, averaged, resumed = [], linear(), linear(), linear()
    fit(plain, on_step=lambda _: steps.append(snapshot(plain)))
    fit(averaged, ema=0.7)
    weights = 0.7 ** np.arange(len(steps))[::-1]
    expected = {name: np.average([x[name] for x in steps], 0, weights) for name in steps[0]}
    assert_same(averaged, expected, 1e-5)
    fit(linear(), ema=0.7, epochs=1, workdir=tmp_path)
    fit(resumed, ema=0.7, workdir=tmp_path, resume=True)
    assert_same(resumed, averaged)


def test_a_callback_that_writes_to_an_averaged_model_moves_only_what_it_changes():
    model, expected = linear(), linear()
    fit(model, ema=0.9, on_step=lambda _: model.sync_from(model))
    fit(expected, ema=0.9)
    assert_same(model, expected)
