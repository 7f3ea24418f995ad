"""The zoo's networks at the precision of a TPU's and a GPU's products."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from lines import QUICK as QUICK_LINES
from lines import glyph_lines
from rounding import FORMATS, rounding_of
from series import QUICK, split

import jaxtrain as jt
from jaxtrain.zoo._heads import HEADS, LEVELS, Output, normal_scores
from jaxtrain.zoo._registry import _BUILT_IN, find_network

each_chip = pytest.mark.parametrize("chip", FORMATS)
CONTEXT, HORIZON = 240, 12


def counters(series, steps):
    """Meters that rise by about 1,000 an hour, more by day, with a noise of 1."""
    rng = np.random.default_rng(1)
    rates = rng.uniform(700, 1300, (series, 1)) * (1 + np.cos(np.arange(steps) * np.pi / 12) / 3)
    return 1e6 + np.cumsum(rates + rng.normal(size=rates.shape), axis=1)


def on_counters(name, **options):
    """Return an untrained network, standardised windows, and the values that follow them."""
    network = find_network(name)
    spec = jt.zoo.ForecastSpec(
        context=CONTEXT, horizon=HORIZON, season=24, lookback=network.lookback(24), series=2
    )
    net = network(spec, rngs=nnx.Rngs(0), **options)
    net.eval()
    values = counters(4, spec.history + HORIZON)
    seen = values[:, : spec.history]
    scaled = np.float32((values - seen.mean(1, keepdims=True)) / seen.std(1, keepdims=True))
    target, future = np.split(scaled, [spec.history], axis=1)
    none = np.zeros((*values.shape, 0), np.float32)
    parts = target, np.ones_like(target), -np.ones(4, "f"), none, none, none[:, :-HORIZON]
    window = jt.zoo.Window(*parts, static=none[:, 0])
    if network.multivariate:
        window = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), window)
    return net, window, future


@jax.jit
def centre(net, window):
    if hasattr(net, "sample"):
        return net.sample(window, lambda outputs, step: outputs[..., 0], 1)[:, 0]
    result = net(window)
    return result.loc if isinstance(result, jt.zoo.Scaled) else result[..., 0]


@pytest.mark.parametrize(("chip", "kept", "lost"), [("tpu", 2**-7, 2**-9), ("gpu", 2**-10, 2**-12)])
def test_the_emulator_rounds_products_convolutions_and_gradients_until_it_is_left(chip, kept, lost):
    x, one = np.float32([[1 + kept + lost]]), np.ones((1, 1), np.float32)

    @jax.jit
    def results(x):
        in_a_loop = jax.lax.map(lambda row: row @ one, x)
        convolved = jax.lax.conv(x[None], one[None], (1,), "VALID")[0]
        gradient = jax.grad(lambda w: (x @ w).sum())(one)
        return jnp.hstack([in_a_loop, convolved, gradient, jnp.dot(x, one, precision="highest")])

    np.testing.assert_array_equal(results(x)[0], [x.item()] * 4)
    with rounding_of(chip):
        np.testing.assert_array_equal(results(x)[0], [1 + kept] * 3 + [x.item()])
    np.testing.assert_array_equal(results(x)[0], [x.item()] * 4)


@pytest.mark.parametrize(
    "name",
    sorted(_BUILT_IN.keys() - {"chronos-2", "chronos-3", "conformer", "ppocrv6", "timesfm-2.5"}),
)
def test_rounding_moves_no_networks_forecast_by_more_than_it_moves_the_inputs(name):
    net, window, _ = on_counters(name)
    rng = np.random.default_rng(0)
    for _, weights in nnx.iter_graph(net):
        if isinstance(weights, nnx.Param) and not np.any(weights[...]):  # Or some would give 0.
            weights[...] = np.float32(rng.normal(0, 0.01, weights.shape))
    expected = centre(net, window)
    assert np.ptp(expected) > 0.01
    for chip, (_, bits) in FORMATS.items():
        with rounding_of(chip):
            np.testing.assert_allclose(centre(net, window), expected, atol=4 * 2.0**-bits)


@each_chip
def test_blend_follows_a_counter_and_knows_how_well(chip):
    net, window, future = on_counters("blend")
    apply = jax.jit(lambda window: net(window))
    expected = apply(window)
    with rounding_of(chip):
        found = apply(window)
    assert np.abs(found.loc - expected.loc).max() < 0.1 * np.abs(expected.loc - future).mean()
    np.testing.assert_allclose(found.scale, expected.scale, rtol=1e-4)


@each_chip
@pytest.mark.parametrize("name", ["dlinear", "tide"])
def test_a_linear_map_of_the_history_can_difference_a_counter(name, chip):
    net, window, future = on_counters(name)
    net = jax.tree.map(lambda x: x if x.dtype != np.float32 else np.zeros_like(x), net)
    # The last value, and the rise that followed it a day before.
    kernel = np.eye(CONTEXT, HORIZON, 24 - CONTEXT, np.float32)
    kernel[-1], kernel[-25] = 1, -1
    for layer in [net.skip] if name == "tide" else [net.trend, net.remainder]:
        layer.kernel = nnx.Param(jnp.asarray(kernel))
    with rounding_of(chip):
        np.testing.assert_allclose(centre(net, window), future, atol=2e-4)


@each_chip
def test_the_trend_of_interpretable_nbeats_stays_a_quadratic(chip):
    net, window, _ = on_counters("nbeats-interpretable", blocks=1, season_width=8)
    with rounding_of(chip):
        trend = jax.jit(lambda net: net.components(window)[0])(net)
    assert np.abs(np.diff(trend, 3, axis=1)).max() < 1e-5 * np.abs(trend).max()


@each_chip
def test_nhits_stays_straight_between_its_knots(chip):
    net, window, _ = on_counters("nhits", pools=[4], strides=[HORIZON // 2], width=8)
    with rounding_of(chip):
        line = centre(net, window)
    assert np.abs(np.diff(line, 2, axis=1)).max() < 1e-5 * np.abs(line).max()


@each_chip
def test_the_quantile_head_adds_its_gaps_exactly(chip):
    output = Output(jnp.zeros((2, len(LEVELS))), jnp.zeros(2), jnp.ones(2), 0.0, 1.0)
    with rounding_of(chip):
        found = HEADS["quantiles"].parameters(output)
    np.testing.assert_allclose(found[0], normal_scores(LEVELS), atol=1e-6)


def test_the_default_learns_counters_as_well_in_mixed_precision_on_a_tpu():
    hours = pd.date_range("2024-01-01", periods=300, freq="h")
    frames = [
        pd.DataFrame({"unique_id": index, "ds": hours, "y": y})
        for index, y in enumerate(counters(4, len(hours)))
    ]
    history, actuals = split(pd.concat(frames), HORIZON)

    def loss_and_error(**options):
        options |= QUICK | {"context": 96, "refit": False, "model_options": {"width": 16}}
        forecaster = jt.forecast.train(history, horizon=HORIZON, **options)
        return forecaster.run.history[-1]["val_loss"], forecaster.test(history, actuals)["mae"]

    expected = loss_and_error()
    with rounding_of("tpu"):
        np.testing.assert_allclose(loss_and_error(precision="bfloat16"), expected, rtol=0.05)


@each_chip
def test_chronos_keeps_the_small_changes_of_large_values(chip, tiny_chronos):
    def forecast():
        series = list(1e9 + counters(4, 60))
        forecaster = jt.forecast.train(series, horizon=HORIZON, **tiny_chronos)
        return forecaster.predict(series, quantiles=[0.1, 0.9]).to_numpy()[:, 2:].astype(float)

    expected = forecast()
    with rounding_of(chip):
        errors = np.abs(forecast() - expected) / (expected[:, 2:] - expected[:, 1:2])
    assert 0 < errors.max() < 8 * 2.0 ** -FORMATS[chip][1]


def test_chronos_is_fine_tuned_as_well_in_mixed_precision_on_a_tpu(tiny_chronos):
    def losses(**options):
        options |= {"horizon": 6, "epochs": 1, "batch_size": 8, "lr": 1e-2, **tiny_chronos}
        return [
            x["val_loss"] for x in jt.forecast.train(list(counters(4, 90)), **options).run.history
        ]

    expected = losses()
    with rounding_of("tpu"):
        np.testing.assert_allclose(losses(precision="bfloat16"), expected, rtol=0.05)
    assert expected[1] < 0.9 * expected[0]


@each_chip
def test_a_recogniser_learns_and_reads(chip):
    spec = "[1,24,0,1 Cr3,3,8 Gn2 Mp2,2 S1(1x0)1,3 Lbx8]"
    images, texts = zip(*glyph_lines(8, seed=1), strict=True)
    with rounding_of(chip):
        recognizer = jt.ocr.train(glyph_lines(60), **QUICK_LINES | {"spec": spec, "epochs": 12})
        assert [x.text for x in recognizer.predict(images)] == list(texts)
