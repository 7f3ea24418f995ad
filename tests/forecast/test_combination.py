import shutil

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from series import Linear, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain.forecast import DECILES
from jaxtrain.forecast._model._config import head_name
from jaxtrain.forecast._predict._predictors import mixed
from jaxtrain.forecast._train._combining import weigh
from jaxtrain.zoo import normal_scores

HISTORY, ACTUALS = split(weekly_sales(), 7)
BOTH = {"horizon": 7, "model": ["seasonal-naive", Linear], "epochs": 2, "progress": False}


def weights_of(errors, *, horizons=1000, pretrained=(False, False), spreads=None):
    """Members that miss 0 by independent errors of these sizes, and know it."""
    noise = np.random.default_rng(0).normal(size=(len(errors), 1000, 4, 1))
    sizes = np.array(errors, float)[:, None, None, None]
    forecasts = sizes * noise + (spreads or sizes) * normal_scores(DECILES)
    return weigh(forecasts, np.zeros((1000, 4)), np.ones(1000), horizons, np.array(pretrained))


def test_equally_good_members_share_equally_and_a_bad_one_gets_nothing():
    np.testing.assert_allclose(
        weights_of([1, 1, 2], pretrained=[False] * 3), [0.5, 0.5, 0], atol=0.03
    )
    assert weights_of([1, 4], horizons=2).tolist() == [1, 0]
    assert weights_of([3, 1], horizons=30, pretrained=[False, True]).tolist() == [0, 1]
    assert weights_of([1, np.nan]).tolist() == weights_of([0, 1]).tolist() == [1, 0]


def test_few_windows_and_a_pretrained_lead_move_the_weights_less():
    many, few = (weights_of([1, 1.25], horizons=n, spreads=1)[0] for n in (1000, 2))
    doubted = weights_of([1, 1.25], pretrained=[True, False], spreads=1)[0]
    assert 0.5 < few < doubted < many and many == pytest.approx(1.25**2 / (1 + 1.25**2), abs=0.03)


def test_at_each_step_the_surer_member_counts_for_more():
    forecasts = np.array([[[[9.0, 10, 11], [5, 5, 5]]], [[[17, 20, 23], [7, 7, 7]]]])
    medians = mixed(forecasts, [0.1, 0.5, 0.9], np.array([0.5, 0.5]))[0, :, 1]
    np.testing.assert_allclose(medians, [10 + 10 * 0.55 / (0.55 + 1.55), 6])


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return jt.forecast.train(HISTORY, workdir=tmp_path_factory.mktemp("both"), **BOTH)


def test_a_users_network_combines_and_the_run_opens_where_it_is_moved(both, tmp_path):
    moved = shutil.copytree(both.run.workdir, tmp_path / "moved")
    loaded = jt.forecast.load(moved)
    assert loaded.weights == both.weights and len(loaded.run.members) == 2
    pd.testing.assert_frame_equal(loaded.predict(HISTORY), both.predict(HISTORY))
    assert loaded.test(HISTORY, ACTUALS)["mase"] < 1.5
    assert len(loaded.backtest(HISTORY, windows=2, allow_learnt=True)) == 42
    assert len(loaded.plot(HISTORY).axes) == 3
    shutil.rmtree(moved / "checkpoints/members/0")
    with pytest.raises(ValueError, match=r"has lost .*members/0"):
        jt.forecast.load(moved)


def test_each_member_is_what_it_would_be_alone(both):
    alone = jt.forecast.train(HISTORY, **BOTH | {"model": Linear})
    pd.testing.assert_frame_equal(both.members[1].predict(HISTORY), alone.predict(HISTORY))


def test_an_interrupted_overwrite_keeps_the_old_run_and_resumes(both, tmp_path):
    workdir, records = shutil.copytree(both.run.workdir, tmp_path / "run"), []

    def interrupt(record):
        records.append(record)
        if len(records) == 3:  # In the second member.
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        jt.forecast.train(
            HISTORY, workdir=workdir, overwrite=True, on_epoch=interrupt, seed=1, **BOTH
        )
    pd.testing.assert_frame_equal(jt.forecast.load(workdir).predict(HISTORY), both.predict(HISTORY))
    with pytest.raises(ValueError, match="can't be resumed"):
        jt.forecast.train(HISTORY, workdir=workdir, resume=True, **BOTH | {"model": Linear})
    jt.forecast.train(HISTORY, workdir=workdir, resume=True, seed=1, **BOTH)
    expected = jt.forecast.train(HISTORY, seed=1, **BOTH).predict(HISTORY)
    pd.testing.assert_frame_equal(jt.forecast.load(workdir).predict(HISTORY), expected)
    assert [x.name for x in (workdir / "checkpoints").iterdir()] == ["members"]
    jt.forecast.train(HISTORY, workdir=workdir, overwrite=True, **BOTH | {"model": Linear})
    assert [x.name for x in (workdir / "checkpoints").iterdir()] == ["state"]


class Broken(jt.zoo.ForecastNet):
    def __init__(self, spec, *, rngs):
        self.outputs = nnx.Param(jnp.full((spec.horizon, spec.outputs), np.nan))

    def __call__(self, window):
        return window.target[:, -1:, None] + self.outputs[...]


def test_a_member_that_diverges_is_left_out(tmp_path, caplog):
    options = BOTH | {"model": [Broken, "seasonal-naive"], "steps_per_epoch": 20}
    trained = jt.forecast.train(HISTORY, workdir=tmp_path, **options)
    assert "Broken is left out" in caplog.text and trained.weights == [1]
    pd.testing.assert_frame_equal(
        jt.forecast.load(tmp_path).predict(HISTORY), trained.predict(HISTORY)
    )


def test_each_member_gets_the_options_and_covariates_that_it_can_use(tiny_chronos, tmp_path):
    history, actuals = split(with_promotions(weekly_sales()), 7)
    options = tiny_chronos | {"model": "seasonal-naive+chronos-2", "together": 3, "head": "mae"}
    trained = jt.forecast.train(history, horizon=7, known="promo", workdir=tmp_path, **options)
    naive, chronos = (member.config for member in trained.members)
    assert (head_name(naive.head), naive.together, naive.spec.known) == ("mae", 1, 0)
    assert (head_name(chronos.head), chronos.together, chronos.spec.known) == ("quantiles", 3, 1)
    assert jt.forecast.load(tmp_path).test(history, actuals) == trained.test(history, actuals)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "dlinear+blnd"}, "no network 'blnd'"),
        ({"model_options": {"depth": 2}}, "No network of the combination has the option 'depth'"),
        ({"past": "promo"}, "No network of the combination can use --past"),
    ],
)
def test_what_no_member_can_follow_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jt.forecast.train(HISTORY, **{"horizon": 7, "model": "dlinear+seasonal-naive"} | options)


def test_a_benchmark_takes_a_combination(tiny_chronos, tmp_path):
    task = jt.experiments.make_task(weekly_sales(), tmp_path / "sales", horizon=7)
    text = f"seasonal-naive+chronos-2 repository={tiny_chronos['model_options']['repository']}"
    own = {"model": [Linear, "seasonal-naive"], "epochs": 1}
    results = jt.experiments.benchmark(task, [text, own, "seasonal-naive"], progress=False)
    assert results["error"].isna().all() and results["model"][1] == "Linear+seasonal-naive epochs=1"
    np.testing.assert_allclose(results["mase"], results["mase"][2], rtol=1e-4)  # The rest are bad.
