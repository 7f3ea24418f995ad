"""Every head's intervals are calibrated, and its paths agree with its forecast."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from series import LINEAR

import jaxtrain as jt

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
    paths, mean = paths_of(forecaster, sales, 100), forecaster.predict(sales, mean=True)["mean"]
    assert paths.mean() == pytest.approx(mean.mean(), rel=0.04)
    assert (paths % 1 == 0).all() == (head == "negative-binomial")
