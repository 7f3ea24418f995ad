"""Every head's intervals are calibrated, and its paths agree with its forecast."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from scipy import stats
from series import LINEAR

import jaxtrain as jt
from jaxtrain.forecast import Support
from jaxtrain.forecast._predict._adapting import Adaptive
from jaxtrain.forecast._series._learnt import learnt_from

WALKS = np.random.default_rng(0).normal(size=(60, 200)).cumsum(0)
OPTIONS = LINEAR | {"horizon": 4, "epochs": 1, "steps_per_epoch": 1, "head": "normal"}


class Overconfident(jt.zoo.ForecastNet):
    """Forecasts the last value, with too small a spread. It learns nothing."""

    def __init__(self, spec, *, rngs):
        self.spec, self.unused = spec, nnx.Param(jnp.zeros(()))

    def describe(self, values):
        return jnp.stack([values + 0 * self.unused[...], jnp.full_like(values, -0.4)], axis=-1)

    def __call__(self, window):
        return self.describe(jnp.repeat(window.target[:, -1:], self.spec.horizon, axis=1))


class Walker(Overconfident):
    """The same, but each step starts from the one before it."""

    def __call__(self, window, future):
        return self.describe(jnp.hstack([window.target[:, -1:], future[:, :-1]]))

    def sample(self, window, draw, paths):
        values = [jnp.repeat(window.target[:, -1:], paths, axis=1)]
        for step in range(self.spec.horizon):
            values.append(draw(self.describe(values[-1]), step))
        return jnp.stack(values[1:], axis=-1)


def paths_of(forecaster, data, count):
    return forecaster.sample(data, count).filter(like="path").to_numpy()


@pytest.fixture(scope="module", params=[Overconfident, Walker])
def forecaster(request, tmp_path_factory):
    options = OPTIONS | {"model": request.param, "workdir": tmp_path_factory.mktemp("run")}
    return jt.forecast.train(WALKS[:-4], **options)


def test_a_distribution_that_is_too_narrow_comes_to_cover_80_percent(forecaster):
    assert forecaster.test(WALKS[:-4], WALKS[-4:])["coverage"] == pytest.approx(0.8, abs=0.05)
    loaded = jt.forecast.load(forecaster.run.workdir, devices=1)
    pd.testing.assert_frame_equal(loaded.predict(WALKS), forecaster.predict(WALKS))


def test_paths_have_the_calibrated_quantiles_and_go_together_as_a_walk_does(forecaster):
    paths, frame = paths_of(forecaster, WALKS, 100), forecaster.predict(WALKS)
    for column, share in {"q0.1": 0.1, "forecast": 0.5, "q0.9": 0.9}.items():
        assert (paths < frame[[column]].to_numpy()).mean() == pytest.approx(share, abs=0.015)
    errors = (paths - frame[["forecast"]].to_numpy()).reshape(200, 4, 100)
    correlation = np.corrcoef(errors[:, 2].ravel(), errors[:, 3].ravel())[0, 1]
    assert correlation == pytest.approx(np.sqrt(3 / 4), abs=0.07)


def test_a_single_path_is_calibrated_too(forecaster):
    frame, path = forecaster.predict(WALKS), paths_of(forecaster, WALKS, 1)[:, 0]
    is_inside = (frame["q0.1"] < path) & (path < frame["q0.9"])
    assert is_inside.mean() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize(
    ("model", "head"), [(Walker, "normal"), (Overconfident, "negative-binomial")]
)
def test_the_paths_of_rare_sales_average_to_the_mean_column(model, head):
    sales = np.random.default_rng(0).poisson(0.3, (60, 200))
    forecaster = jt.forecast.train(sales, **OPTIONS | {"model": model, "head": head})
    paths, mean = paths_of(forecaster, sales, 800), forecaster.predict(sales, mean=True)["mean"]
    assert paths.mean() == pytest.approx(mean.mean(), rel=0.04)
    assert not ((paths > 0) & (paths < 1)).any()
    totals = forecaster.predict(sales, total=4)[["q0.1", "forecast", "q0.9"]].to_numpy()
    summed = np.quantile(paths.reshape(200, 4, -1).sum(1), [0.1, 0.5, 0.9], axis=1).mean(1)
    np.testing.assert_allclose(summed, totals.mean(0), rtol=0.1, atol=0.05)
    for values in (paths, totals):
        assert (values % 1 == 0).all() == (head == "negative-binomial")


@dataclasses.dataclass
class StandardNormal:
    """A predictor that forecasts the same of every step."""

    horizon: int = 5
    has_samples = True

    def quantiles(self, panel, origins, levels, paths=0, seed=0):
        return np.tile(stats.norm.ppf(levels), (len(origins.series), self.horizon, 1))

    def sample(self, panel, origins, paths, seed=0):
        return np.random.default_rng(seed).normal(size=(len(origins.series), self.horizon, paths))


def adaptive(values, learnt_steps):
    panel = jt.forecast.read(values)
    history = panel.head(np.full(len(panel), learnt_steps))
    learnt = learnt_from(history, history.lengths)
    return Adaptive(StandardNormal(), learnt, 12, Support(non_negative=False)), panel


def at(position, series=200):
    return jt.forecast.Origins(np.arange(series), np.full(series, position))


@pytest.mark.parametrize("deviation", [0.8, 1, 2])
def test_intervals_and_paths_adapt_to_the_errors_since_training(deviation):
    predictor, panel = adaptive(np.random.default_rng(0).normal(0, deviation, (123, 200)), 40)
    fresh, stale = (predictor.quantiles(panel, at(x), [0.1, 0.9]) for x in (40, 123))
    np.testing.assert_allclose(fresh[..., 1], stats.norm.ppf(0.9))
    coverage = np.diff(stats.norm.cdf(stale / deviation)).mean()
    assert coverage == pytest.approx(0.8, abs=0.07)  # Without adapting: 89%, 80% and 48%.
    paths = predictor.sample(panel, at(123), 20)
    assert (paths < stale[..., 1:]).mean() == pytest.approx(0.9, abs=0.015)


def test_a_window_adapts_to_its_own_series_before_its_origin_alone():
    values = np.random.default_rng(0).normal(0, 2, (140, 2))
    predictor, panel = adaptive(values, 40)
    windows = jt.forecast.Origins(np.array([0, 0, 1, 1, 1]), np.array([43, 133, 30, 67, 118]))
    together = predictor.quantiles(panel, windows, [0.9])
    for row, (series, position) in enumerate(zip(*windows, strict=True)):
        history = panel.head(np.full(2, position)).take(np.array([series]))
        assert (predictor.quantiles(history, at(position, 1), [0.9]) == together[row]).all()
    assert len(np.unique(together)) == 5


def test_values_at_the_ends_of_a_right_interval_of_counts_leave_it_as_it_is():
    ends = stats.norm.ppf([0.1, 0.9])
    values = np.random.default_rng(0).choice(ends, (100, 200))
    predictor, panel = adaptive(values, 60)
    np.testing.assert_allclose(predictor.quantiles(panel, at(100), [0.1, 0.9])[:, 0] / ends, 1)


def test_a_forecaster_widens_its_intervals_after_a_run_of_misses(forecaster):
    """The shifted walks are series that it has not learnt, so it does not adapt to them."""
    walks = np.vstack([WALKS, WALKS[-1] + 2.0 ** np.arange(1, 13)[:, None]])
    known = forecaster.predict(walks)
    unknown = forecaster.predict(walks + 0.123)
    assert ((known["q0.9"] - known["q0.1"]) / (unknown["q0.9"] - unknown["q0.1"])).mean() > 1.1
    np.testing.assert_allclose(known["forecast"], unknown["forecast"] - 0.123, rtol=1e-4)
