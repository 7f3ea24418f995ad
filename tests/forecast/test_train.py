import json

import numpy as np
import pandas as pd
import pytest
from series import DECILES, LINEAR, Linear, set_up, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain.forecast._train import _from_scratch

HISTORY, ACTUALS = split(weekly_sales(), 7)
REFITTING = LINEAR | {"refit": True, "epochs": 4}


def same_forecasts(first, second):
    pd.testing.assert_frame_equal(first.predict(HISTORY), second.predict(HISTORY), rtol=1e-5)


def test_the_validation_steps_do_not_change_what_is_learnt():
    options = LINEAR | {"validation": 7, "monitor": "loss"}
    changed = HISTORY.copy()
    changed.loc[split(HISTORY, 7)[1].index, "y"] *= 3
    first, second = (jt.forecast.train(data, **options) for data in (HISTORY, changed))
    assert [x["loss"] for x in first.run.history] == [x["loss"] for x in second.run.history]
    assert first.run.history[0]["val_loss"] < second.run.history[0]["val_loss"]


def test_one_device_and_four_learn_the_same():
    one, four = (jt.forecast.train(HISTORY, **LINEAR | {"devices": count}) for count in (1, 4))
    same_forecasts(one, four)


@pytest.mark.parametrize("metric", ["val_mase", "pearson", "coverage"])
def test_the_stopper_can_follow_any_metric(metric):
    run = jt.forecast.train(HISTORY, **LINEAR | {"monitor": metric, "epochs": 4}).run
    badness = {
        "val_mase": lambda line: line["val_mase"],
        "pearson": lambda line: -line["val_pearson"],
        "coverage": lambda line: abs(line["val_coverage"] - 0.8),
    }
    assert run.best == min(run.history, key=badness[metric])


def test_a_monitored_metric_is_the_one_that_test_reports():
    forecaster = jt.forecast.train(HISTORY, **LINEAR | {"monitor": "mase", "validation": 7})
    scores = forecaster.test(*split(HISTORY, 7), allow_learnt=True)
    assert scores["mase"] == pytest.approx(forecaster.run.best_value)


def test_the_refit_is_a_run_of_its_own_and_is_off_when_the_epochs_are_fixed(tmp_path):
    jt.forecast.train(HISTORY, workdir=tmp_path, **REFITTING)
    lines = (tmp_path / "refit/history.jsonl").read_text().splitlines()
    assert [json.loads(line)["epoch"] for line in lines] == [1, 2]
    fixed = jt.forecast.train(HISTORY, workdir=tmp_path, overwrite=True, quit="fixed", **REFITTING)
    assert not (tmp_path / "refit").exists()
    same_forecasts(jt.forecast.load(tmp_path), fixed)


def test_overwriting_after_correcting_the_last_value_refits_on_it(tmp_path):
    options = REFITTING | {"monitor": "loss"}
    corrected = HISTORY.copy()
    corrected.loc[HISTORY.index[-1], "y"] += 20
    jt.forecast.train(HISTORY, workdir=tmp_path, **options)
    jt.forecast.train(corrected, workdir=tmp_path, overwrite=True, **options)
    same_forecasts(jt.forecast.load(tmp_path), jt.forecast.train(corrected, **options))


def test_a_monitor_that_is_undefined_is_warned_of(caplog):
    repeating = HISTORY.assign(y=HISTORY["ds"].dt.day_of_week)
    assert jt.forecast.train(repeating, monitor="mase", **LINEAR).run.best_epoch is None
    assert "val_mase is undefined" in caplog.text


def test_an_interrupted_refit_is_not_used_until_it_is_resumed(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    def fit(*arguments, kind, on_epoch=None, **keywords):
        on_epoch = interrupt if kind == "refit" else on_epoch
        return jt.fit(*arguments, kind=kind, on_epoch=on_epoch, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_from_scratch, "fit", fit)
        jt.forecast.train(HISTORY, workdir=tmp_path, **REFITTING)
    unrefitted = jt.forecast.train(HISTORY, **REFITTING | {"refit": False})
    same_forecasts(jt.forecast.load(tmp_path), unrefitted)

    resumed = jt.forecast.train(HISTORY, workdir=tmp_path, resume=True, **REFITTING)
    whole = jt.forecast.train(HISTORY, **REFITTING)
    pd.testing.assert_frame_equal(
        resumed.predict(HISTORY), whole.predict(HISTORY), check_exact=True
    )


def test_an_extended_run_gets_a_new_refit(tmp_path):
    options = REFITTING | {"schedule": "constant"}
    jt.forecast.train(HISTORY, workdir=tmp_path, **options)
    jt.forecast.train(HISTORY, workdir=tmp_path, resume=True, **options | {"epochs": 6})
    same_forecasts(
        jt.forecast.load(tmp_path), jt.forecast.train(HISTORY, **options | {"epochs": 6})
    )


def test_resuming_with_other_data_or_settings_names_the_difference(tmp_path):
    jt.forecast.train(HISTORY, workdir=tmp_path, **LINEAR)
    with pytest.raises(ValueError, match="context was 14, and is now 15"):
        jt.forecast.train(HISTORY, workdir=tmp_path, resume=True, **LINEAR | {"context": 15})
    with pytest.raises(ValueError, match="checksum"):
        jt.forecast.train(weekly_sales(days=113, seed=1), workdir=tmp_path, resume=True, **LINEAR)


def test_a_point_model_keeps_its_bands_with_the_run(tmp_path):
    options = LINEAR | {"head": "mae", "epochs": 20, "steps_per_epoch": 50, "lr": 0.02}
    history, actuals = split(weekly_sales(list("abcdefghijklmnopqrst"), noise=3), 7)
    trained = jt.forecast.train(history, workdir=tmp_path, **options)
    assert 0.7 < trained.test(history, actuals)["coverage"] < 0.9
    same_forecasts(jt.forecast.load(tmp_path), trained)


def test_a_count_head_gives_counts():
    data = HISTORY.assign(y=np.random.default_rng(0).poisson(4, len(HISTORY)))
    options = LINEAR | {"head": "negative-binomial", "epochs": 6, "steps_per_epoch": 50, "lr": 0.02}
    forecaster = jt.forecast.train(data, **options)
    frame, paths = forecaster.predict(data), forecaster.sample(data, 200).iloc[:, 2:]
    assert (frame[DECILES] % 1 == 0).all(axis=None) and (paths % 1 == 0).all(axis=None)
    assert paths.mean(axis=None) == pytest.approx(4, abs=0.6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 500}, r"no series is long enough.*'a', has 113 points"),
        ({"horizon": 0}, "horizon must be a whole number"),
        ({"model": "dlinear", "known": "promo", "effects": False}, r"can't use known.*promo"),
        ({"model": "deepar", "past": "visits"}, "can't use past"),
        ({"model": "deepar", "head": "mae"}, "normal, student-t, negative-binomial"),
        ({"model": "deeper"}, "Did you mean 'deepar'"),
        ({"model": "tide", "model_options": {"depth": 2}}, "no option 'depth'"),
        ({"model": "tide", "model_options": {"width": "wide"}}, "like its default, 256"),
        ({"head": "negative-binomial"}, r"series 'a'"),
        ({"monitor": "val_mape"}, "Choose loss, val_loss or one of mase"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(jt.JaxtrainError, match=message):
        jt.forecast.train(with_promotions(HISTORY), workdir=tmp_path / "run", **LINEAR | options)
    assert not (tmp_path / "run").exists()


def test_a_day_of_seconds_does_not_become_the_context():
    _, config = set_up(np.arange(200_000.0), horizon=60, season=86_400)
    assert config.context < 1000


class Slow(Linear):
    fewest_steps = 20


def test_a_network_may_ask_for_more_steps_but_a_resumed_run_keeps_those_it_had(tmp_path):
    sales, options = weekly_sales("a", days=60), LINEAR | {"model": Slow, "steps_per_epoch": None}
    assert jt.forecast.train(sales, **options).run.history[0]["step"] == 20
    jt.forecast.train(sales, workdir=tmp_path, **options | {"epochs": 1, "steps_per_epoch": 2})
    resumed = jt.forecast.train(sales, workdir=tmp_path, resume=True, **options)
    assert [record["step"] for record in resumed.run.history] == [2, 4]
