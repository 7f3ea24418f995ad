import numpy as np
import pandas as pd
import pytest
from series import LINEAR, split, weekly_sales, with_promotions

import jaxtrain as jt

SALES = with_promotions(weekly_sales())
HISTORY, _ = split(SALES, 3)
QUIET = {"devices": 1, "progress": False, "refit": False}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    options = LINEAR | {"known": "promo", "static": "region", "epochs": 12, "lr": 0.02}
    return jt.forecast.train(HISTORY, workdir=tmp_path_factory.mktemp("first"), **options)


def test_an_update_starts_from_the_runs_parameters_and_settings(first):
    update = jt.forecast.train(HISTORY, load=first.run.workdir, **QUIET)
    assert update.run.history[0]["val_loss"] == pytest.approx(first.run.best_value, rel=1e-5)
    assert (update.horizon, update.context) == (7, 14)
    assert update.run.history[-1]["epoch"] <= 3


def test_a_new_category_is_learnt_and_the_old_ones_keep_their_meaning(first, tmp_path, caplog):
    east = with_promotions(weekly_sales("d", seed=1)).assign(region="east")
    more = pd.concat([SALES, east], ignore_index=True)
    jt.forecast.train(more, load=first.run.workdir, workdir=tmp_path, lr=1e-9, **QUIET)
    update = jt.forecast.load(tmp_path)
    assert update.config.encodings["static"]["region"]["categories"] == ["north", "south", "east"]
    old, new = (
        x.backtest(SALES, windows=1, allow_learnt=True)["forecast"] for x in (first, update)
    )
    np.testing.assert_allclose(new, old, rtol=0.02)
    update.backtest(east, windows=1, allow_learnt=True)
    assert "east" not in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"horizon": 14}, "horizon is 14, but .* was trained with 7"),
        ({"model": "dlinear"}, "model is 'dlinear'"),
        ({"known": "visits"}, r"known is \['visits'\]"),
        ({"holidays": "US"}, "holidays is 'US'"),
        ({"freq": "W"}, "freq is 'W'"),
        ({"head": "normal"}, "head is 'normal'"),
        ({"model_options": {"width": 3}}, "width is 3"),
    ],
)
def test_a_setting_that_contradicts_the_run_is_named(first, setting, message):
    with pytest.raises(ValueError, match=message):
        jt.forecast.train(SALES, load=first.run.workdir, **setting, **QUIET)


def test_a_run_can_be_updated_in_its_own_folder_again_and_again(first, tmp_path):
    jt.forecast.train(HISTORY, load=first.run.workdir, workdir=tmp_path, **QUIET)
    for _ in range(2):
        update = jt.forecast.train(SALES, load=tmp_path, workdir=tmp_path, overwrite=True, **QUIET)
    assert update.run.config["epochs"] == 3
    loaded = jt.forecast.load(tmp_path)
    frames = (x.backtest(SALES, windows=1, allow_learnt=True) for x in (loaded, update))
    pd.testing.assert_frame_equal(*frames)


def test_an_interrupted_update_resumes_exactly(first, tmp_path):
    def interrupt(record):
        if record["epoch"] == 1:
            raise KeyboardInterrupt

    options = QUIET | {"load": first.run.workdir}
    with pytest.raises(KeyboardInterrupt):
        jt.forecast.train(SALES, workdir=tmp_path, on_epoch=interrupt, **options)
    resumed = jt.forecast.train(SALES, workdir=tmp_path, resume=True, **options)
    np.testing.assert_equal(resumed.run.history, jt.forecast.train(SALES, **options).run.history)


def test_an_option_that_is_given_wins_even_if_it_is_the_default(tmp_path):
    jt.forecast.train(HISTORY, workdir=tmp_path, optimizer="sgd", clip_norm=1, **LINEAR)
    config = jt.forecast.train(SALES, load=tmp_path, optimizer="adamw", **QUIET).run.config
    assert (config["optimizer"]["name"], config["clip_norm"]) == ("adamw", 1)
