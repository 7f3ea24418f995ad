"""No score comes from steps that a model has learnt from, and no other score is refused."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from series import LINEAR, split, weekly_sales

import jaxtrain as jt
from jaxtrain._cli._main import run
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.forecast._series._learnt import learnt_from, learnt_lengths

SALES = weekly_sales()
HISTORY, _ = split(SALES, 14)  # It ends on 2024-04-15.
QUIET = {"devices": 1, "progress": False, "refit": False}
LEARNT = "has learnt from the steps to be scored"
NOISE = np.random.default_rng(0).normal(50, 5, 400)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    jt.forecast.train(HISTORY, workdir=folder, **LINEAR)
    return folder


def test_a_test_on_learnt_steps_is_refused_unless_it_is_asked_for(base):
    forecaster, learnt = jt.forecast.load(base), split(HISTORY, 7)
    with pytest.raises(ValueError, match=f"{LEARNT}.*'a' up to 2024-04-15.*--allow-learnt"):
        forecaster.test(*learnt)
    assert forecaster.test(*learnt, allow_learnt=True)["mae"] > 0


def test_the_command_has_a_flag_for_that(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frame in zip(["history", "actuals"], split(HISTORY, 7), strict=True):
        frame.to_csv(f"{name}.csv", index=False)
    words = ["forecast", "test", str(base), "history.csv", "actuals.csv"]
    assert run(words) != 0
    assert run([*words, "--allow-learnt"]) == 0


def test_later_steps_and_other_series_are_scored_in_silence(base, caplog):
    forecaster = jt.forecast.load(base)
    assert forecaster.test(*split(split(SALES, 7)[0], 7))["mae"] > 0
    assert forecaster.test(*split(weekly_sales("xyz", days=60, seed=1), 7))["mae"] > 0
    assert not caplog.text


def test_a_backtest_leaves_out_the_windows_that_were_learnt(base, caplog):
    forecaster = jt.forecast.load(base)
    frame = forecaster.backtest(SALES, windows=5)
    assert set(frame["cutoff"].astype(str)) == {"2024-04-15", "2024-04-22"}
    assert "9 of the 15 windows are left out" in caplog.text
    assert forecaster.backtest(SALES, windows=5, allow_learnt=True)["cutoff"].nunique() == 5


def test_so_does_one_that_starts_from_a_run(base):
    frame = jt.forecast.backtest(SALES, windows=5, load=base, **QUIET)
    assert set(frame["cutoff"].astype(str)) == {"2024-04-15", "2024-04-22"}
    with pytest.raises(ValueError, match=LEARNT):
        jt.forecast.backtest(HISTORY, windows=2, load=base, **QUIET)


def test_an_update_on_other_series_remembers_what_its_start_had_learnt(base, tmp_path):
    jt.forecast.train(weekly_sales("xyz", days=106, seed=1), load=base, workdir=tmp_path, **QUIET)
    with pytest.raises(ValueError, match=LEARNT):
        jt.forecast.load(tmp_path).test(*split(HISTORY, 7))


def test_an_update_does_not_validate_on_what_its_start_was_trained_on(base, tmp_path):
    with pytest.raises(ValueError, match="none can validate"):
        jt.forecast.train(split(HISTORY, 30)[0], load=base, **QUIET)
    # The start held out 21 days, and was trained on those before them.
    jt.forecast.train(HISTORY, load=base, workdir=tmp_path, validation=40, **QUIET)
    assert jt.load_run(tmp_path).config["valid"] == jt.load_run(base).config["valid"]


def test_a_combination_knows_what_it_has_learnt(tmp_path):
    options = LINEAR | {"model": "series:Linear+seasonal-naive"}
    trained = jt.forecast.train(HISTORY, workdir=tmp_path, **options)
    loaded = jt.forecast.load(tmp_path)
    for forecaster in (trained, loaded, loaded.members[0]):
        with pytest.raises(ValueError, match=LEARNT):
            forecaster.backtest(HISTORY, windows=1)


def test_a_pretrained_network_has_learnt_nothing_until_it_is_fine_tuned(tiny_chronos):
    options = tiny_chronos | {"horizon": 7, "devices": 1}
    assert len(jt.forecast.train(HISTORY, **options).backtest(HISTORY, windows=1)) == 21
    tuned = jt.forecast.train(HISTORY, epochs=1, steps_per_epoch=1, **options)
    with pytest.raises(ValueError, match=LEARNT):
        tuned.backtest(HISTORY, windows=1)


def dated(values, start):
    return pd.Series(values, pd.date_range(start, periods=len(values)))


@pytest.mark.parametrize(
    ("trained", "given", "expected"),
    [
        (NOISE[:300], NOISE, 300),
        (NOISE[:300], NOISE[:100], 100),
        (NOISE[:300], NOISE[250:], 50),
        (NOISE[:300], NOISE[100:200], 100),
        (NOISE[:300], NOISE.astype(np.float32), 300),
        (NOISE[:300], NOISE[::-1], 0),
        (NOISE[:300], NOISE[300:], 0),
        (np.tile([1.0, 2, 3, 4], 16), np.tile([1.0, 2, 3, 4], 32), 64),
        (dated(NOISE[:300], "2024-01-01"), dated(NOISE[10:], "2024-01-11"), 290),
        (dated(NOISE[:300], "2024-01-01").rename("sales"), NOISE, 300),
        (dated(NOISE[:300], "2024-01-01").rename("a"), dated(NOISE, "2024-01-01").rename("A"), 300),
        (dated(NOISE[:300], "2024-01-01"), dated(NOISE[::-1], "2024-01-01"), 0),
    ],
)
def test_a_series_without_a_name_or_dates_is_known_by_its_values(trained, given, expected):
    trained, given = (read_panel(x, DataOptions()) for x in (trained, given))
    assert learnt_lengths(learnt_from(trained, trained.lengths), given).tolist() == [expected]


def test_a_run_without_a_record_recognises_its_data(tmp_path, caplog):
    stored = shutil.copytree(Path(__file__).parents[1] / "released/format-1", tmp_path / "stored")
    history, actuals = (pd.read_csv(stored / f"{name}.csv") for name in ("history", "actuals"))
    later = actuals.assign(ds=(pd.to_datetime(actuals["ds"]) + pd.Timedelta(days=3)).astype(str))
    forecaster = jt.forecast.load(stored / "forecast/seasonal-naive")
    assert forecaster.test(history, actuals)["mae"] > 0
    assert len(forecaster.backtest(pd.concat([history, actuals, later]), windows=1)) == 6
    assert not caplog.text
    frame = forecaster.backtest(pd.concat([history, actuals]), windows=4)
    assert set(frame["cutoff"].astype(str)) == {history["ds"].max()}
