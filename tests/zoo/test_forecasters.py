import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from series import QUICK, split, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain.zoo import _registry
from jaxtrain.zoo._feedforward import FeedForward

HISTORY, ACTUALS = split(with_promotions(weekly_sales(list("abcdefgh"))), 7)
ALL = {"known": "promo", "past": "visits", "static": "region"}
SMALL = {
    "deepar": ({"width": 16}, {}),
    "dlinear": ({}, {}),
    "feedforward": ({}, {}),
    "nbeats": ({"width": 32, "blocks": 2}, {}),
    "nbeats-interpretable": ({"trend_width": 16, "season_width": 32, "blocks": 1}, {}),
    "nhits": ({"width": 32, "pools": [2, 1], "strides": [3, 1]}, ALL),
    "patchtst": ({"patch": 7, "stride": 7, "layers": 1, "hidden": 16, "dropout": 0.05}, {}),
    "tide": ({"width": 32}, ALL),
}


def build(name, spec, **options):
    net = _registry.find_network(name)(spec, rngs=nnx.Rngs(0), **options)
    net.eval()
    return net


def window_of(target):
    rows = len(target)
    empty = [jnp.zeros((rows, 1000, 0))] * 3
    return jt.zoo.Window(
        target, jnp.ones_like(target), jnp.zeros(rows), *empty, jnp.zeros((rows, 0))
    )


@pytest.mark.parametrize("name", SMALL)
def test_each_network_learns_a_weekly_pattern(name):
    sizes, covariates = SMALL[name]
    history, actuals = (
        (HISTORY, ACTUALS) if covariates else split(weekly_sales(list("abcdefgh")), 7)
    )
    options = QUICK | {
        "epochs": 4,
        "steps_per_epoch": 100,
        "lr": 0.01,
        "context": 21,
        "refit": False,
        "ema": 0,
    }
    forecaster = jt.forecast.train(
        history, horizon=7, model=name, model_options=sizes, **options, **covariates
    )
    # The pattern's size is 10, and a promotion's is 30.
    assert forecaster.test(history, actuals)["mae"] < (4 if covariates else 2)


def test_seasonal_naive_repeats_the_last_cycle():
    data = HISTORY.drop(index=HISTORY.index[-3])
    forecaster = jt.forecast.train(data, horizon=9, model="seasonal-naive", **QUICK)
    expected = HISTORY["y"].to_numpy()[[-7, -6, -5, -4, -10, -2, -1, -7, -6]]
    np.testing.assert_allclose(forecaster.predict(data)["forecast"][-9:], expected, rtol=1e-6)


def test_deepar_samples_what_it_would_have_been_taught():
    spec = jt.zoo.ForecastSpec(context=5, horizon=9, season=2, outputs=2, lookback=15)
    net = build("deepar", spec, width=8)
    blank = jnp.zeros((3, 29, 0))
    window = window_of(jax.random.normal(jax.random.key(0), (3, 20)))
    window = window._replace(known=blank, calendar=blank)
    offsets = jnp.array([0.0, 1.0])
    paths = net.sample(window, lambda outputs, step: outputs[..., 0] + offsets, 2)
    for path, offset in enumerate(offsets):
        taught = net(window, paths[:, path])[:, -9:, 0]
        np.testing.assert_allclose(paths[:, path], taught + offset, atol=1e-5)


def test_sample_paths_depend_on_the_seed_and_the_series_alone():
    forecaster = jt.forecast.train(
        HISTORY, horizon=7, model="deepar", static="region", quit="fixed", **QUICK
    )
    paths = forecaster.sample(HISTORY)
    assert paths.shape == (56, 102)
    pd.testing.assert_frame_equal(forecaster.sample(HISTORY), paths, check_exact=True)
    assert not np.allclose(forecaster.sample(HISTORY, seed=1)["path0"], paths["path0"])
    alone = forecaster.sample(HISTORY[HISTORY["unique_id"] == "h"])
    np.testing.assert_allclose(alone["path3"], paths["path3"][-7:], rtol=1e-5)
    np.testing.assert_allclose(
        forecaster.predict(HISTORY)["forecast"], paths.iloc[:, 2:].median(axis=1), rtol=1e-5
    )


def test_the_trend_of_interpretable_nbeats_is_a_quadratic():
    spec = jt.zoo.ForecastSpec(context=12, horizon=8)
    net = build("nbeats-interpretable", spec, **SMALL["nbeats-interpretable"][0])
    window = window_of(10 * jax.random.normal(jax.random.key(0), (2, 12)))
    trend, seasonal = net.components(window)
    np.testing.assert_allclose(np.diff(trend, 3, axis=1), 0, atol=1e-6)
    assert np.abs(np.diff(seasonal, 3, axis=1)).max() > 1e-3
    np.testing.assert_allclose(trend + seasonal, net(window), atol=1e-6)


@pytest.mark.parametrize("season", [1, 6])
def test_an_untrained_blend_continues_a_trend_and_a_cycle(season):
    spec = jt.zoo.ForecastSpec(context=48, horizon=12, season=season)
    steps = np.arange(60)
    series = 0.05 * steps + np.sin(2 * np.pi * steps / season) - 1
    empty = jnp.zeros((1, 60, 0))
    window = window_of(jnp.array(series[None, :48]))
    window = window._replace(known=empty, calendar=empty, past=empty[:, :48])
    net = build("blend", spec)
    np.testing.assert_allclose(jax.jit(lambda w: net(w).loc)(window)[0], series[48:], atol=0.06)


def test_the_feed_forward_network_is_its_layers_applied_in_turn():
    spec = jt.zoo.ForecastSpec(context=6, horizon=4, season=1, outputs=3)
    net, rng = FeedForward(spec, hidden=(5, 2), rngs=nnx.Rngs(0)), np.random.default_rng(0)
    net.step_bias[...], net.output.bias[...] = rng.normal(size=(2, 4)), rng.normal(size=3)
    x = rng.normal(size=(7, 6)).astype("f")

    def in_turn(net):
        first, kernel = jax.nn.relu(net.body[0](x)), net.step_kernel[...].reshape(2, 5, 4)
        return net.output((jnp.einsum("ri,uit->rut", first, kernel) + net.step_bias[...]).mT)

    found, expected = (
        jax.value_and_grad(lambda net, apply=apply: jnp.sin(apply(net)).sum())(net)
        for apply in (lambda net: net(jt.zoo.Window(x, *[None] * 6)), in_turn)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)
