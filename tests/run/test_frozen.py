"""Frozen parameters are neither copied nor written again and again."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from regression import assert_same, fit, scripted, snapshot, squared_error, table

import jaxtrain as jt

WIDTH = 300
BACKBONE = 4 * WIDTH**2  # In bytes.


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.head = nnx.Linear(3, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 1, rngs=rngs)
        self.backbone = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.backbone(self.first(x)))) / 10


def frozen(seed=0, **options):
    model = jt.Model("q", Net(seed))
    model.freeze("backbone", **options)
    return model


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def interrupt_at(epoch):
    def on_epoch(record):
        if record["epoch"] == epoch:
            raise KeyboardInterrupt

    return on_epoch


KEEPING = {"epochs": 3, "keep_every": 1, "ema": 0.5, "stopper": jt.EarlyStopping("loss")}


def test_a_run_holds_one_copy_and_restores_any_epoch_into_any_model(tmp_path):
    model = frozen()
    before = model.get_parameters(grad_only=False)["backbone/kernel"]
    fit(model, workdir=tmp_path, **KEEPING)
    assert model.get_parameters(grad_only=False)["backbone/kernel"] is before
    assert 0.8 * BACKBONE < size_of(tmp_path) < 1.6 * BACKBONE
    for epoch in ("best", "latest", 3):
        other = jt.Model("other", Net(seed=1))
        jt.load_run(tmp_path).restore(other, epoch)
        assert_same(other, model)
    fit(jt.Model("q", nnx.Linear(3, 1, rngs=nnx.Rngs(0))), workdir=tmp_path, overwrite=True)
    assert size_of(tmp_path) < 0.2 * BACKBONE


def test_a_resume_brings_the_frozen_values_back(tmp_path):
    expected, resumed = frozen(), frozen(seed=1)
    fit(expected, **KEEPING | {"keep_every": None})
    with pytest.raises(KeyboardInterrupt):
        fit(frozen(), workdir=tmp_path, on_epoch=interrupt_at(1), **KEEPING)
    fit(resumed, workdir=tmp_path, resume=True, **KEEPING)
    assert_same(resumed, expected)
    assert size_of(tmp_path) < 1.6 * BACKBONE


def test_pretrained_weights_can_be_left_out_and_are_then_checked(tmp_path):
    expected, resumed = frozen(), frozen(store=False)
    fit(expected, **KEEPING | {"keep_every": None})
    with pytest.raises(KeyboardInterrupt):
        fit(frozen(store=False), workdir=tmp_path, on_epoch=interrupt_at(1), **KEEPING)
    with pytest.raises(ValueError, match="other values for backbone/kernel"):
        fit(frozen(seed=1, store=False), workdir=tmp_path, resume=True, **KEEPING)
    fit(resumed, workdir=tmp_path, resume=True, **KEEPING)
    assert_same(resumed, expected)
    assert size_of(tmp_path) < 0.6 * BACKBONE
    for epoch in ("best", 3):
        jt.load_run(tmp_path).restore(fresh := frozen(), epoch)
        assert_same(fresh, expected)
        with pytest.raises(ValueError, match="load the weights that the run started from"):
            jt.load_run(tmp_path).restore(frozen(seed=1), epoch)


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("change", ["edit", "unfreeze"])
def test_the_best_epoch_keeps_frozen_values_that_change_later(change, store, tmp_path):
    model, seen = frozen(store=store), []

    def on_epoch(record):
        seen.append(snapshot(model))
        if change == "unfreeze":
            model.unfreeze()
        elif record["epoch"] == 1:
            model.module.backbone.kernel[...] *= 2

    options = {"evaluate": scripted([1.0, 2.0, 3.0]), "stopper": jt.EarlyStopping()}
    fit(model, workdir=tmp_path, epochs=3, keep_every=1, on_epoch=on_epoch, **options)
    assert not np.array_equal(seen[0]["backbone/kernel"], seen[2]["backbone/kernel"])
    assert_same(model, seen[0])
    for epoch, expected in {"best": seen[0], 2: seen[1], "latest": seen[2]}.items():
        jt.load_run(tmp_path).restore(fresh := frozen(), epoch)
        assert_same(fresh, expected)


def test_a_frozen_teacher_is_written_once(tmp_path):
    teacher, student = frozen(), jt.Model("student", nnx.Linear(3, 1, rngs=nnx.Rngs(0)))

    def distil(net, batch):
        return jt.Loss((net(batch["x"]) - teacher(batch["x"])) ** 2)

    for epochs in (1, 2):
        fit(student, distil, workdir=tmp_path, resume=True, epochs=epochs)
    assert size_of(tmp_path / "checkpoints/state") < 0.3 * BACKBONE


def test_a_loop_of_ones_own_does_not_write_them_in_each_checkpoint(tmp_path):
    step = jt.Step(frozen(), squared_error, optax.adam(0.01))
    state = step.init()
    with jt.Checkpoints(tmp_path, keep=None) as saved:
        for number in range(6):
            state, _ = step(state, table(8))
            saved.save(number, state)
    assert size_of(tmp_path) < 3 * BACKBONE
    other = jt.Step(fresh := frozen(seed=1), squared_error, optax.adam(0.01))
    other.write(jt.Checkpoints(tmp_path).latest(other.init()))
    assert_same(
        fresh, {name: np.array(x) for name, x in (state.params | state.non_trainable).items()}
    )


def test_evaluating_first_lets_the_stopper_keep_the_untouched_model(tmp_path):
    model = frozen()
    before = snapshot(model)
    options = {"evaluate": scripted([1.0, 2.0, 3.0]), "stopper": jt.EarlyStopping()}
    run = fit(model, workdir=tmp_path, evaluate_first=True, **options)
    assert [(x["epoch"], x["val_loss"]) for x in run.history] == [(0, 1), (1, 2), (2, 3)]
    assert run.best_epoch == jt.load_run(tmp_path).best_epoch == 0
    assert_same(model, before)
    assert len(run.plot().axes) == 1
