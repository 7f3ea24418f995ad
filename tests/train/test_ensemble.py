import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from machine import UP_TO_TWO
from regression import assert_same, fit, linear, mlp, squared_error, table

import jaxtrain as jt

OPTIONS = {
    "valid": jt.data.arrays(table(9, 1), 4),
    "epochs": 6,
    "progress": False,
    "devices": UP_TO_TWO,
}


def together(make=lambda seed: linear(seed=seed), **options):
    train = options.pop("train", jt.data.arrays(table(), 16))
    return jt.fit_ensemble(make, squared_error, train, **OPTIONS | options)


def column(run, name):
    return [line[name] for line in run.history]


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda lr: optax.adam(lr),
        lambda lr: jt.optim.named(lr=lr, schedule="reduce-on-plateau", patience=1),
    ],
    ids=["optax", "named"],
)
def test_each_member_matches_a_lone_run_with_its_seed_and_rate(optimizer):
    rates = [0.02, 0.6, 0.0]
    options = {"stopper": jt.EarlyStopping(patience=2), "ema": 0.5, "full_batch": True}

    def make(seed):
        return mlp(seed=seed, dropout=0.2)

    found = together(make, seed=5, learning_rates=rates, optimizer=optimizer(0.1), **options)
    for seed, rate, model, run in zip(range(5, 8), rates, found.models, found.runs, strict=True):
        alone = make(seed)
        expected = fit(alone, seed=seed, optimizer=optimizer(rate), **OPTIONS | options)
        assert_same(model, alone, 1e-3)
        assert (run.best_epoch, run.stopped_early) == (expected.best_epoch, expected.stopped_early)
        for name in ("loss", "val_loss", "full_loss", "learning_rate", "gradient_evaluations"):
            assert column(run, name) == pytest.approx(column(expected, name), rel=1e-3)


def test_a_member_is_frozen_once_it_has_stopped():
    def evaluate(model):
        first = model.module is found[0].module
        seen.append((first, np.array(model.get_parameters()["kernel"])))
        return {"loss": 1.0 if first else 1 / len(seen)}

    found, seen = [linear(seed=0), linear(seed=1)], []
    stopper = jt.EarlyStopping(patience=1, restore_best=False)
    ensemble = together(found.__getitem__, members=2, evaluate=evaluate, stopper=stopper)
    assert [len(run.history) for run in ensemble.runs] == [2, 6]
    assert column(ensemble.run, "members") == [2, 2, 1, 1, 1, 1]
    assert column(ensemble.run, "gradient_evaluations") == [100, 200, 250, 300, 350, 400]
    np.testing.assert_array_equal(found[0].get_parameters()["kernel"], seen[2][1])


def test_one_members_nan_does_not_touch_the_others(caplog):
    def make(seed):
        model = linear(seed=seed)
        model.module.bias[...] += np.nan if seed == 1 else 0
        return model

    found, sound = together(make, members=3, max_nonfinite=5), together(members=3)
    assert [run.status for run in found.runs] == ["finished", "failed", "finished"]
    assert "Member 1 diverged in epoch 2" in caplog.text
    assert np.isfinite(column(found.run, "val_loss")).all()
    for index in (0, 2):
        assert_same(found.models[index], sound.models[index])
    with pytest.raises(FloatingPointError, match="Every member"):
        together(lambda _: make(1), members=3, max_nonfinite=5)


def test_an_ensemble_resumes_exactly_and_each_member_restores(tmp_path):
    def interrupt(line):
        if line["step"] == 14:
            raise KeyboardInterrupt

    options = {"learning_rates": [0.0, 0.1], "stopper": jt.EarlyStopping(patience=1)}
    expected = together(**options)
    with pytest.raises(KeyboardInterrupt):
        together(workdir=tmp_path, on_step=interrupt, **options)
    found = together(workdir=tmp_path, resume=True, **options)
    for index, run in enumerate(jt.load_run(tmp_path).members):
        run.restore(loaded := linear(seed=9))
        assert_same(loaded, expected.models[index])
        assert_same(found.models[index], loaded)
        assert run.history == expected.runs[index].history


def with_constant(seed):
    model = linear()
    model.module.projection = nnx.data(jnp.full(3, seed))
    return model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient": "scott"}, "An ensemble can't use the scott gradient"),
        ({"train": [table()]}, "streamed"),
        ({"learning_rates": [0.1]}, "each of 2 members"),
        ({"learning_rates": [1, 2], "optimizer": optax.sgd(lambda _: 1.0)}, "jt.optim.named"),
        ({"make": lambda _, one=linear(): one}, "share parameters"),  # noqa: B008
        ({"make": lambda seed: mlp(dropout=0.1 * seed)}, "dropout/rate"),
        ({"make": with_constant}, "projection"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        together(members=2, **options)
