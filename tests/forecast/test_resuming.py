"""A forecaster's run goes on from what it has recorded."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from series import LINEAR, split, weekly_sales

import jaxtrain as jt
from jaxtrain.forecast._train._job import Job

SALES = weekly_sales()
HISTORY, _ = split(SALES, 7)
QUIET = {"devices": 1, "progress": False}
RELEASED = Path(__file__).parents[1] / "released"


def interrupt(record):
    if record["epoch"] == 1:
        raise KeyboardInterrupt


def assert_same_forecasts(first, second):
    pd.testing.assert_frame_equal(first.predict(SALES), second.predict(SALES), check_exact=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    options = LINEAR | {"epochs": 8, "refit": True, "lr": 0.01, "seed": 3}
    jt.forecast.train(HISTORY, workdir=folder, **options)
    return folder


@pytest.mark.parametrize(
    ("model", "resume"), [("series:Linear", True), ("series:Linear+seasonal-naive", "force")]
)
def test_a_run_resumes_without_being_told_its_settings_again(model, resume, tmp_path):
    options = LINEAR | {"model": model, "lr": 0.02, "seed": 5, "validation": 9, "head": "mae"}
    with pytest.raises(KeyboardInterrupt):
        jt.forecast.train(SALES, workdir=tmp_path, on_epoch=interrupt, **options)
    resumed = jt.forecast.train(SALES, workdir=tmp_path, resume=resume, **QUIET)
    assert_same_forecasts(resumed, jt.forecast.train(SALES, **options))


@pytest.mark.parametrize(
    "change", [{"horizon": 3}, {"context": 9}, {"model": "dlinear"}, {"lr": 1}, {"head": "mae"}]
)
def test_a_setting_that_is_given_must_be_the_runs(change, base):
    with pytest.raises(ValueError, match=f"(?s)can't be resumed.*{next(iter(change))}"):
        jt.forecast.train(HISTORY, workdir=base, resume=True, **change, **QUIET)


def test_an_update_resumes_after_its_start_is_deleted(base, tmp_path):
    start = shutil.copytree(base, tmp_path / "start")
    options = QUIET | {"load": start, "workdir": tmp_path / "update"}
    with pytest.raises(KeyboardInterrupt):
        jt.forecast.train(SALES, on_epoch=interrupt, **options)
    shutil.rmtree(start)
    resumed = jt.forecast.train(SALES, resume=True, **options)
    assert_same_forecasts(resumed, jt.forecast.train(SALES, load=base, **QUIET))


def test_a_run_serves_until_its_update_in_place_has_finished(base, tmp_path, monkeypatch, caplog):
    def stop(*_):
        raise KeyboardInterrupt

    folder = shutil.copytree(base, tmp_path / "run")
    options = QUIET | {"load": folder, "workdir": folder}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jaxtrain.forecast._train._from_scratch._refit", stop)
        jt.forecast.train(SALES, overwrite=True, **options)
    serving = jt.forecast.load(folder)
    assert "the one that it replaces is used" in caplog.text
    assert_same_forecasts(serving, jt.forecast.load(base))
    assert serving.test(*split(SALES, 7))["mae"] > 0  # Only the update has learnt those days.

    jt.forecast.train(SALES, resume=True, **options)
    assert_same_forecasts(jt.forecast.load(folder), jt.forecast.train(SALES, load=base, **QUIET))


def test_loading_says_so_if_and_only_if_training_did_not_finish(base, tmp_path, caplog):
    jt.forecast.load(base)
    assert not caplog.text
    with pytest.raises(KeyboardInterrupt):
        jt.forecast.train(SALES, workdir=tmp_path, on_epoch=interrupt, **LINEAR)
    jt.forecast.load(tmp_path)
    assert "has not finished training" in caplog.text


@pytest.mark.parametrize(
    ("release", "name", "data"),
    [
        ("format-1", "deepar", "history.csv"),
        ("format-1", "dlinear", "history.csv"),
        ("format-2", "days", "days.parquet"),
        ("format-3", "combination", "sales.csv"),
        ("format-3", "update", "hours.csv"),
    ],
)
def test_a_released_run_opens_in_silence_and_resumes(
    release, name, data, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(shutil.copytree(RELEASED / release, tmp_path / "moved"))
    before = jt.forecast.load(f"forecast/{name}")
    assert not caplog.text
    refit = before.refit_run is not None  # These formats did not record whether to.
    jt.forecast.train(data, workdir=f"forecast/{name}", resume=True, refit=refit, **QUIET)
    after = jt.forecast.load(f"forecast/{name}")
    np.testing.assert_equal(*(jax.device_get(x.model.get_parameters()) for x in (after, before)))


def test_a_run_of_format_6_goes_on_with_its_series_in_the_order_of_the_data(tmp_path, monkeypatch):
    sales = weekly_sales("cab", days=60)
    with monkeypatch.context() as earlier:
        earlier.setattr(Job, "keeps_order", True)
        unbroken = jt.forecast.train(sales, **LINEAR | {"epochs": 3, "schedule": "constant"})
        jt.forecast.train(sales, workdir=tmp_path, **LINEAR | {"epochs": 1, "schedule": "constant"})
    info = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(info | {"format": 6}))
    for epochs in (2, 3):  # The first resume writes it in the newest format.
        resumed = jt.forecast.train(sales, workdir=tmp_path, resume=True, epochs=epochs)
    pd.testing.assert_frame_equal(resumed.predict(sales), unbroken.predict(sales))
