"""`jt.Stop`, `jt.evaluate`, `jt.predict`, the jobs' callbacks, and loading a part of a model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from lines import QUICK, glyph_lines
from machine import UP_TO_TWO
from regression import assert_same, fit, linear, mlp, scripted, snapshot, squared_error, table
from series import LINEAR, weekly_sales

import jaxtrain as jt

DATA = table(11)
TRAIN = jt.data.arrays(DATA, 4)  # An epoch has 3 steps.


def train(model, **options):
    return fit(model, train=TRAIN, **{"epochs": 9, "devices": 1} | options)


def after(steps):
    model = linear()
    train(model, steps=steps)
    return model


def stop_at(call, otherwise=lambda _: {}):
    """A callback that raises `Stop` when it is called for that time."""
    calls = []

    def callback(given):
        calls.append(given)
        if len(calls) == call:
            raise jt.Stop
        return otherwise(given)

    return callback


def outputs(model, x=DATA["x"]):
    params = snapshot(model)
    return x @ params["kernel"] + params["bias"]


def in_batches(*sizes):
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    return [{name: x[rows] for name, x in DATA.items()} for rows in parts]


@pytest.mark.parametrize(
    ("callback", "call", "records"),
    [
        ("on_step", 4, [(1, 3), (2, 4)]),
        ("on_step", 6, [(1, 3), (2, 6)]),
        ("on_epoch", 2, [(1, 3), (2, 6)]),
        ("evaluate", 2, [(1, 3), (2, 6)]),
    ],
)
def test_stop_ends_the_run_at_once_with_its_last_steps_evaluated(callback, call, records, caplog):
    model = linear()
    run = train(model, valid=TRAIN, **{callback: stop_at(call)})
    assert (run.status, run.stopped_early, run.best) == ("finished", True, None)
    assert [(x["epoch"], x["step"]) for x in run.history] == records
    assert_same(model, after(records[-1][1]))
    expected = np.mean((outputs(model)[:, 0] - DATA["y"]) ** 2)
    assert run.history[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert caplog.messages == []


@pytest.mark.parametrize("callback", ["on_step", "on_epoch", "evaluate"])
def test_stop_leaves_the_best_epoch_and_the_run_stays_stopped(callback, tmp_path, caplog):
    options = {"stopper": jt.EarlyStopping(), "workdir": tmp_path, "resume": True}
    scores = scripted([3, 1, 2])
    callbacks = {
        "on_step": {"evaluate": scores, "on_step": stop_at(8)},
        "on_epoch": {"evaluate": scores, "on_epoch": stop_at(3)},
        "evaluate": {"evaluate": stop_at(3, scores)},
    }
    model, resumed, best = linear(), linear(seed=9), after(6)
    runs = [train(model, **callbacks[callback], **options), jt.load_run(tmp_path)]
    assert caplog.messages == []
    runs.append(train(resumed, evaluate=scripted([]), **options))
    assert "nothing was trained" in caplog.text
    for run in runs:
        assert (run.status, run.stopped_early, run.best_epoch) == ("finished", True, 2)
    assert_same(model, best)
    assert_same(resumed, best)


def test_a_run_without_a_stopper_is_saved_where_it_was_stopped(tmp_path, caplog):
    options = {"workdir": tmp_path, "resume": True, "epochs": None, "steps": 20}
    train(linear(), on_step=stop_at(4), **options)
    assert caplog.messages == []
    model = linear(seed=9)
    assert train(model, **options).stopped_early and "nothing was trained" in caplog.text
    assert_same(model, after(4))


def test_a_callback_may_raise_stop_each_time_it_is_called():
    def stop(_):
        raise jt.Stop

    run = train(linear(), on_step=stop, on_epoch=stop, evaluate=stop)
    assert run.stopped_early and [x["step"] for x in run.history] == [1]


@pytest.mark.parametrize(
    ("callback", "call", "steps"), [("on_step", 4, 4), ("on_epoch", 2, 6), ("evaluate", 4, 6)]
)
def test_stop_ends_every_member_of_an_ensemble(callback, call, steps):
    ensemble = jt.fit_ensemble(
        lambda seed: linear(seed=seed),
        squared_error,
        TRAIN,
        members=2,
        optimizer=optax.sgd(0.05),
        stopper=jt.EarlyStopping("loss", restore_best=False),
        devices=1,
        progress=False,
        **{callback: stop_at(call)},
    )
    for run in (ensemble.run, *ensemble.runs):
        assert run.stopped_early and [x["step"] for x in run.history] == [3, steps]
    assert_same(ensemble.models[0], after(steps), 1e-6)


SOURCES = {
    "dict": lambda: DATA,
    "shuffled-arrays": lambda: jt.data.arrays(DATA, 4),
    "streamed-arrays": lambda: jt.data.arrays(DATA, 4, resident=False),
    "uneven-list": lambda: in_batches(3, 7, 1),
    "iterator": lambda: iter(in_batches(4, 4, 3)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_evaluate_counts_each_row_once_by_its_weight(source):
    def objective(net, batch):
        error = net(batch["x"])[:, 0] - batch["y"]
        return jt.Loss(error**2, weights=abs(batch["y"]), metrics={"x": batch["x"]})

    model = linear()
    model.freeze()
    found = jt.evaluate(model, objective, SOURCES[source](), devices=UP_TO_TWO)
    expected = {"loss": (outputs(model)[:, 0] - DATA["y"]) ** 2, "x": DATA["x"]}
    assert found.keys() == expected.keys() and type(found["loss"]) is float
    for name, values in expected.items():
        mean = np.average(values, axis=0, weights=abs(DATA["y"]))
        np.testing.assert_allclose(found[name], mean, atol=1e-5)


@pytest.mark.parametrize("source", SOURCES)
def test_predict_gives_a_pytree_with_each_row_once_and_in_order(source):
    def function(net, batch):
        return {"output": net(batch["x"]), "given": (batch["y"], batch["y"] > 0)}

    model = linear()
    found = jt.predict(model, function, SOURCES[source](), devices=4)
    expected = {"output": outputs(model), "given": (DATA["y"], DATA["y"] > 0)}
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(got) is np.ndarray and got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_predict_takes_a_bare_array_of_many_batches():
    model, x = linear(), table(601)["x"]
    found = jt.predict(model, lambda net, x: net(x), x, devices=UP_TO_TWO)
    np.testing.assert_allclose(found, outputs(model, x), atol=1e-5)


def test_evaluate_and_predict_use_other_models_as_they_are_now():
    model, other = linear(), linear("other", seed=1)

    def gap(net, batch):
        return (net(batch["x"]) - other(batch["x"]))[:, 0]

    for _ in range(2):
        expected = (outputs(model) - outputs(other))[:, 0]
        np.testing.assert_allclose(
            jt.predict(model, gap, TRAIN, devices=UP_TO_TWO), expected, atol=1e-5
        )
        found = jt.evaluate(model, lambda *given: jt.Loss(gap(*given)), TRAIN, devices=UP_TO_TWO)
        assert found["loss"] == pytest.approx(expected.mean(), abs=1e-5)
        other.sync_from(model, tau=0.5)


def test_predict_draws_other_noise_for_each_batch_and_device():
    def draw(net, batch, *, context):
        return jax.random.uniform(context.key, batch["y"].shape)

    assert len(set(jt.predict(linear(), draw, TRAIN, devices=UP_TO_TWO))) == 11


def test_evaluate_and_predict_work_inside_a_callback_and_change_nothing():
    def evaluate(model):
        predicted = jt.predict(model, lambda net, batch: net(batch["x"]), TRAIN, devices=1)
        error = np.mean((predicted[:, 0] - DATA["y"]) ** 2)
        return {"predicted": error, "own": jt.evaluate(model, squared_error, TRAIN)["loss"]}

    model = linear()
    for x in train(model, epochs=2, valid=TRAIN, evaluate=evaluate).history:
        assert [x["val_predicted"], x["val_own"]] == pytest.approx([x["val_loss"]] * 2, rel=1e-5)
    assert_same(model, after(6))


@pytest.mark.parametrize(
    ("function", "data", "message"),
    [
        (lambda net, batch: net(batch["x"]).mean(), DATA, "for each of the .* rows"),
        (lambda net, batch: batch["x"], [], "no batches"),
        (lambda net, batch: batch["x"], "table.csv", "iterable of batches"),
        (lambda net, batch: batch["x"], DATA | {"y": np.ones(2)}, "same number of rows"),
    ],
)
@pytest.mark.parametrize("call", [jt.evaluate, jt.predict])
def test_what_cannot_be_evaluated_or_predicted_is_explained(call, function, data, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        call(linear(), function, data, devices=1)


def test_predictions_of_different_widths_are_refused():
    with pytest.raises(jt.JaxtrainError, match="differ in shape"):
        jt.predict(linear(), lambda net, x: x, [jnp.ones((2, 3)), jnp.ones((2, 4))], devices=1)


def test_a_forecaster_reports_its_epochs_and_is_usable_after_a_stop(tmp_path):
    seen, sales = [], weekly_sales()
    options = LINEAR | {"epochs": 9, "refit": True, "workdir": tmp_path}
    stop = stop_at(2)
    forecaster = jt.forecast.train(sales, on_epoch=lambda x: seen.append(x) or stop(x), **options)
    assert seen == forecaster.run.history and len(seen) == 2 and forecaster.run.stopped_early
    forecasts = forecaster.predict(sales)
    assert len(forecasts) == 21 and forecasts.notna().all(axis=None)
    assert jt.load_run(tmp_path).stopped_early


def test_a_recogniser_reports_its_epochs_and_ends_on_its_best_after_a_stop():
    seen, lines = [], glyph_lines(8)
    options = QUICK | {"epochs": 9, "valid": lines[:2]}
    stop = stop_at(2)
    recognizer = jt.ocr.train(lines, on_epoch=lambda x: seen.append(x) or stop(x), **options)
    assert seen == recognizer.run.history and len(seen) == 2 and recognizer.run.stopped_early
    assert recognizer.test(lines[:2])["cer"] == pytest.approx(min(x["val_cer"] for x in seen))


def test_loading_what_fits_lists_the_rest_and_leaves_it_alone(tmp_path):
    source, model = mlp(seed=1), mlp()
    source.module.norm.mean[...] += 1
    source.module.head = nnx.Linear(6, 2, rngs=nnx.Rngs(1))
    source.module.norm.scale = nnx.Param(jnp.full(6, 2, jnp.bfloat16))
    source.module.old, model.module.new = nnx.Param(jnp.ones(1)), nnx.Param(jnp.ones(1))
    source.save_parameters(tmp_path / "weights")
    before, actor = snapshot(model), model.shallowcopy()
    with pytest.raises(jt.JaxtrainError, match="head/kernel"):
        model.load_parameters(tmp_path / "weights")
    assert_same(model, before)

    found = model.load_parameters(tmp_path / "weights", strict=False)
    assert sorted(found.loaded) == ["hidden/kernel", "norm/bias", "norm/mean", "norm/var"]
    assert (found.missing, found.unused) == (["new"], ["old"])
    assert sorted(found.mismatched) == ["head/bias", "head/kernel", "norm/scale"]
    assert_same(actor, before | {name: snapshot(source)[name] for name in found.loaded})


def test_loading_a_file_of_which_nothing_fits_is_reported(tmp_path, caplog):
    mlp().save_parameters(tmp_path / "weights")
    model = linear()
    assert model.load_parameters(tmp_path / "weights", strict=False).loaded == []
    assert "Nothing in" in caplog.text
    assert_same(model, linear())
