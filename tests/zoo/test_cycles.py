"""The network for pretraining, which is told no season."""

import pkgutil

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain as jt
from jaxtrain._base import describe_part
from jaxtrain.zoo._cycles import Cycles

CONTEXT, HORIZON = 500, 30


@pytest.fixture(scope="module")
def forecast():
    """Return a function from four histories to an untrained network's result."""
    spec = jt.zoo.ForecastSpec(context=CONTEXT, horizon=HORIZON)
    net, apply = Cycles(spec, width=4, depth=0, rngs=nnx.Rngs(0)), jax.jit(Cycles.__call__)

    def of(histories):
        target = np.nan_to_num(histories).astype(np.float32)
        return apply(net, jt.zoo.Window.of(target, ~np.isnan(histories), np.zeros(4), HORIZON))

    return of


@pytest.mark.parametrize("missing", [0, 0.15])
def test_it_finds_each_rows_own_period_without_training(forecast, missing):
    rng = np.random.default_rng(0)
    periods = [5, 12, 37, 131]
    clean = np.stack([np.resize(rng.normal(size=each), CONTEXT + HORIZON) for each in periods])
    history = clean[:, :CONTEXT] + rng.normal(0, 0.05, (4, CONTEXT))
    history[rng.random(history.shape) < missing] = np.nan
    errors = np.abs(forecast(history).loc - clean[:, CONTEXT:]).mean(1)
    assert errors.max() < 0.3  # The mean would be off by 0.8.


def test_empty_flat_and_old_histories_get_a_finite_forecast(forecast):
    histories = np.full((4, CONTEXT), np.nan)
    histories[1], histories[2, -1], histories[3, :9] = 0, 1, np.arange(9) / 4 - 1
    result = forecast(histories)
    assert all(np.isfinite(each).all() for each in result)
    assert result.scale.min() > 0
    np.testing.assert_allclose(result.loc[1], 0, atol=1e-6)


def test_its_head_learns_as_much_from_a_quiet_series_as_from_a_noisy_one():
    head = jt.zoo.RelativeQuantiles()

    def gradient(scale):
        def loss(outputs):
            return head.loss(jt.zoo.Output(outputs, 0 * scale, scale, 0, 1, std=1), scale / 3)

        return jax.jit(jax.grad(loss))(np.zeros(head.outputs, np.float32))[0].item()

    scales = np.float32(1), np.float32(100)
    quiet, noisy = (gradient(scale) for scale in scales)
    assert quiet < 0  # The median rises towards the value.
    assert noisy == pytest.approx(quiet, rel=0.02)


def test_its_head_reports_the_plain_pinball_loss():
    output = jt.zoo.Output(np.zeros(11, np.float32), *np.float32([0, 0.01, 0, 1, 1]))
    heads = jt.zoo.RelativeQuantiles(), jt.zoo.Quantiles()
    relative, plain = (jax.jit(head.loss)(output, np.float32(3)).item() for head in heads)
    assert relative == pytest.approx(plain)


def test_the_name_by_which_a_run_stores_its_head_can_be_imported():
    stored = describe_part(Cycles.default_head)["class"]
    assert pkgutil.resolve_name(stored) is type(Cycles.default_head)
