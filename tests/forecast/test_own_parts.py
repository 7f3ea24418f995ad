"""Heads, losses, optimisers, validation data, metrics and callbacks of the user's own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats
from series import LINEAR, Linear, split, weekly_sales

import jaxtrain as jt
from jaxtrain.forecast._model._head_check import check_head
from jaxtrain.forecast._train._holding_out import with_validation_data

SALES = weekly_sales()
HISTORY, ACTUALS = split(SALES, 7)
NOISE = 100 + np.random.default_rng(0).laplace(0, 5, 3000)


@dataclasses.dataclass(frozen=True)
class Laplace(jt.zoo.Head):
    floors: np.ndarray = dataclasses.field(default_factory=lambda: np.full(1, 1e-3))
    outputs = 2

    def parameters(self, output):
        loc = output.loc + output.scale * output.outputs[..., 0]
        scale = output.scale * (jax.nn.softplus(output.outputs[..., 1]) + self.floors[0])
        return jnp.stack([loc, scale], axis=-1)

    def loss(self, output, y):
        loc, scale = jnp.unstack(self.parameters(output), axis=-1)
        return jnp.abs(y - loc) / scale + jnp.log(2 * scale)

    def quantiles(self, parameters, levels):
        return stats.laplace.ppf(levels, parameters[..., :1], parameters[..., 1:])


def test_a_head_learns_its_distribution_and_comes_back_with_the_run(tmp_path):
    options = LINEAR | {"context": 100, "epochs": 4, "steps_per_epoch": 100, "lr": 0.01}
    trained = jt.forecast.train(NOISE, head=Laplace(), workdir=tmp_path, **options)
    frame = trained.backtest(NOISE, windows=100, quantiles=[0.05, 0.95], allow_learnt=True)
    expected = stats.laplace.ppf([0.05, 0.95], 100, 5)
    np.testing.assert_allclose(frame[["q0.05", "q0.95"]].mean(), expected, atol=1.5)
    pd.testing.assert_frame_equal(jt.forecast.load(tmp_path).predict(NOISE), trained.predict(NOISE))
    again = {"workdir": tmp_path, "resume": True, "epochs": 5, "progress": False}
    with pytest.raises(jt.JaxtrainError, match=r"head\.fields\.floors"):
        jt.forecast.train(NOISE, head=Laplace(np.ones(1)), **again)
    assert len(jt.forecast.train(NOISE, **again).run.history) == 5


class Unscaled(Laplace):
    def parameters(self, output):
        return jnp.stack([output.outputs[..., 0], jnp.exp(output.outputs[..., 1])], axis=-1)


class Crossing(Laplace):
    def quantiles(self, parameters, levels):
        return super().quantiles(parameters, 1 - levels)


class Narrow(Laplace):
    def draw(self, parameters, key):
        loc, scale = jnp.unstack(parameters, axis=-1)
        return loc + scale / 2 * jax.random.laplace(key, loc.shape)


class Unfinished(jt.zoo.Head):
    parameters = Laplace.parameters


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (Unscaled, "depends on the units"),
        (Crossing, "cross"),
        (Narrow, "draw must give"),
        (Unfinished, "the method loss"),
    ],
)
def test_a_head_that_would_give_wrong_forecasts_is_refused(head, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        check_head(head())


@pytest.mark.parametrize("head", [jt.zoo.Quantiles, jt.zoo.Point, jt.zoo.NegativeBinomial])
def test_a_sound_head_is_let_through(head):
    assert check_head(head()) is None


def test_an_ensemble_keeps_its_best_member_when_higher_is_better():
    def evaluate(forecasts, forecaster):
        errors = (forecaster.predict(HISTORY)["forecast"] - ACTUALS["y"].to_numpy()).abs()
        return {"good": 1000.0 * (errors.mean() < 3)}

    options = LINEAR | {"ensemble": 2, "member_lr": [0.03, 1e-7], "steps_per_epoch": 100}
    options |= {"evaluate": evaluate, "monitor": "good", "monitor_mode": "max", "head": "mae"}
    trained = jt.forecast.train(HISTORY, **options)
    assert [run.best_value for run in trained.run.members] == [1000, 0]
    assert len(trained.predictor.inner.inner.members) == 2


def test_a_loss_of_ones_own_moves_the_forecast_to_its_minimum():
    class Cautious(jt.zoo.Point):
        def loss(self, output, y):
            error = y - self.value(output)
            return jnp.maximum(0.9 * error, -0.1 * error)

    options = LINEAR | {"context": 100, "epochs": 4, "steps_per_epoch": 100, "lr": 0.01}
    frame = jt.forecast.backtest(NOISE, windows=100, head=Cautious, **options)
    assert (frame["y"] < frame["forecast"]).mean() == pytest.approx(0.9, abs=0.05)


class Penalised(Linear):
    def __call__(self, window):
        penalty = 10 * ((self.history.bias[...] - 3) ** 2).sum()
        return jt.zoo.WithLoss(super().__call__(window), penalty)


def test_a_networks_own_loss_is_trained_on_and_shown_apart():
    options = LINEAR | {"model": Penalised, "head": "mae", "optimizer": optax.sgd(0.025)}
    trained = jt.forecast.train(HISTORY, **options | {"clip_norm": 0, "monitor": "loss"})
    np.testing.assert_allclose(trained.model.module.net.history.bias[...], 3, atol=0.5)
    first = trained.run.history[0]
    assert first["loss"] > first["network_loss"] > 100 > first["val_loss"]


def test_an_optax_optimiser_is_used_as_it_is_and_must_be_given_again_to_resume(tmp_path):
    options = LINEAR | {"optimizer": optax.lion(1e-2), "refit": True}
    unbroken = jt.forecast.train(HISTORY, **options)
    for run in (unbroken.run, unbroken.refit_run):
        assert "scale_by_lion" in run.config["optimizer"]["parts"]
        assert run.history[-1]["learning_rate"] == pytest.approx(1e-2)
    jt.forecast.train(HISTORY, workdir=tmp_path, **options | {"epochs": 1})
    again = {"workdir": tmp_path, "resume": True, "epochs": 2, "progress": False}
    with pytest.raises(jt.JaxtrainError, match="optimizer= of your own"):
        jt.forecast.train(HISTORY, **again)
    resumed = jt.forecast.train(HISTORY, optimizer=optax.lion(1e-2), **again)
    pd.testing.assert_frame_equal(resumed.predict(HISTORY), unbroken.predict(HISTORY))
    with pytest.raises(jt.JaxtrainError, match="trained with an Optax optimiser"):
        jt.forecast.train(SALES, load=tmp_path)
    with pytest.raises(jt.JaxtrainError, match="Leave out lr"):
        jt.forecast.train(HISTORY, lr=0.1, **options)


def test_a_metric_of_ones_own_is_given_the_validation_data_and_chooses_the_epoch():
    (train, valid), frames = split(HISTORY, 10), []

    def evaluate(forecasts):
        frames.append(forecasts)
        return {"mine": [3, 1, 2][len(frames) - 1]}

    options = LINEAR | {"epochs": 3, "refit": None, "evaluate": evaluate, "monitor": "val_mine"}
    trained = jt.forecast.train(train, valid=valid, **options)
    assert (trained.run.best_epoch, trained.refit_run) == (2, None)
    scored = frames[0][["unique_id", "ds", "y"]].drop_duplicates()
    assert scored.to_numpy().tolist() == valid.to_numpy().tolist()
    with pytest.raises(jt.JaxtrainError, match="has learnt from the steps"):
        trained.test(train, valid)
    frames.clear()
    assert jt.forecast.train(train, monitor_mode="max", **options).run.best_epoch == 1


def joined(data, valid):
    panel, lengths = with_validation_data(jt.forecast.read(data), jt.forecast.read(valid))
    return {name: panel.series(i).tolist() for i, name in enumerate(panel.ids)}, lengths.tolist()


def days(first, **values):
    return {
        name: pd.Series(own, pd.date_range(f"2024-01-{first}", periods=len(own)), float)
        for name, own in values.items()
    }


def test_validation_data_may_overlap_leave_a_gap_or_have_other_series():
    data = days(1, a=[1, 2, 3], b=[4, 5, 6], c=[7, 8, 9])
    valid = days(6, b=[1, 2, 3]) | days(3, a=[3, 4, 5], d=[9, 8, 7])
    expected = {"a": [1, 2, 3, 4, 5], "b": [4, 5, 6, np.nan, np.nan, 1, 2, 3]}
    expected |= {"c": [7, 8, 9], "d": [9, 8, 7]}
    np.testing.assert_equal(joined(data, valid), (expected, [3, 3, 3, 0]))


@pytest.mark.parametrize("start", [0, 60, 80])
def test_an_array_that_starts_with_training_values_validates_only_after_them(start):
    assert joined(NOISE[:80], NOISE[start:100]) == ({"0": NOISE[:100].tolist()}, [80])


@pytest.mark.parametrize("pair", [(NOISE[:80], NOISE[40:80]), (HISTORY, split(HISTORY, 10)[1])])
def test_validation_data_that_is_all_trained_on_is_refused(pair):
    with pytest.raises(jt.JaxtrainError, match="no step after those that are trained on"):
        joined(*pair)


def test_callbacks_reach_the_model_as_it_is_now_also_in_the_refit():
    steps, epochs = [], []

    def on_step(record, forecaster):
        steps.append(record["refit"])
        forecaster.model.module.net.history.bias[...] = jnp.zeros(77)

    def on_epoch(record, forecaster):
        forecast = forecaster.predict(HISTORY)["forecast"].tolist()
        epochs.append((record["refit"], np.isnan(record["val_loss"]), forecast))

    options = LINEAR | {"refit": True, "on_step": on_step, "on_epoch": on_epoch}
    trained = jt.forecast.train(HISTORY, **options)
    assert steps == [False] * 10 + [True] * 5
    assert [epoch[:2] for epoch in epochs] == [(False, False), (False, False), (True, True)]
    assert epochs[0][2] != epochs[2][2]
    np.testing.assert_allclose(epochs[2][2], trained.predict(HISTORY)["forecast"], rtol=1e-6)
    assert not trained.model.module.net.history.bias[...].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": lambda frame: 1.0}, "give evaluate="),
        ({"monitor": "val_mine"}, "give the evaluate="),
        ({"on_epoch": lambda record, model: None}, "must be called forecaster"),
        ({"evaluate": "mase"}, "must be a function"),
        ({"head": lambda output, y: y}, "head must be one of"),
        ({"head": Laplace(), "model": "deepar"}, "define draw"),
        ({"valid": ACTUALS, "validation": 7}, "not both"),
    ],
)
def test_a_part_that_cant_be_used_is_refused(options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        jt.forecast.train(HISTORY, **LINEAR | options)
