import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxtrain.forecast._predict._calibration import from_quantiles, from_residuals
from jaxtrain.zoo import HEADS, LEVELS, Output

DISTRIBUTIONS = {
    "normal": lambda p: stats.norm(p[0], p[1]),
    "student-t": lambda p: stats.t(p[2], p[0], p[1]),
    "negative-binomial": lambda p: stats.nbinom(p[1], p[1] / (p[0] + p[1])),
}


def output(values, loc=6.0, scale=2.0):
    values = jnp.asarray(values, float)
    return Output(values, *(jnp.full(values.shape[:-1], x) for x in (loc, scale, 0.0, 1.0, 2.0)))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_losses_quantiles_and_draws_are_those_of_scipy(name):
    head = HEADS[name]
    described = output([0.4, 0.3, -0.2][: head.outputs])
    parameters = np.asarray(jax.jit(head.parameters)(described), float)
    truth = DISTRIBUTIONS[name](parameters)
    density = truth.logpmf if name == "negative-binomial" else truth.logpdf
    assert jax.jit(head.loss)(described, 9.0) == pytest.approx(-density(9), rel=1e-4)
    levels = [0.05, 0.3, 0.5, 0.9]
    np.testing.assert_allclose(head.quantiles(parameters, levels), truth.ppf(levels), rtol=1e-6)
    draws = np.asarray(jax.jit(head.draw)(np.tile(parameters, (20_000, 1)), jax.random.key(0)))
    for point in truth.ppf(levels):
        assert (draws <= point).mean() == pytest.approx(truth.cdf(point), abs=0.012)


def test_quantiles_never_cross():
    head, wild = HEADS["quantiles"], np.random.default_rng(0).normal(0, 30, (500, len(LEVELS)))
    parameters = np.asarray(head.parameters(output(wild)), float)
    assert (np.diff(head.quantiles(parameters, np.linspace(0.001, 0.999, 57))) >= 0).all()


def test_blank_quantile_outputs_are_a_normal_distribution_at_any_level():
    head, levels = HEADS["quantiles"], [0.001, 0.25, 0.5, 0.95]
    parameters = np.asarray(head.parameters(output(np.zeros(len(LEVELS)))), float)
    expected = stats.norm(6, 2).ppf(levels)
    np.testing.assert_allclose(head.quantiles(parameters, levels), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "y", "loss"),
    [("mae", 10, 3), ("mse", 10, 2.25), ("huber", 10, 2.5), ("mape", 10, 0.3), ("mape", 0, 0)],
)
def test_point_losses(name, y, loss):
    assert HEADS[name].loss(output([0.5]), jnp.float32(y)) == pytest.approx(loss)


def test_a_point_model_takes_each_steps_band_from_its_residuals():
    y = np.random.default_rng(0).normal(5, [2, 6], (20_000, 2))
    parameters = np.broadcast_to([5.0, 2.0], (*y.shape, 2))
    bands = from_residuals(parameters, y).quantiles(HEADS["mae"], parameters[0], [0.1, 0.5, 0.9])
    np.testing.assert_allclose(bands, 5 + np.outer([2, 6], [-1.2816, 0, 1.2816]), atol=0.2)


@pytest.mark.parametrize("truth", [stats.norm(0, 2), stats.t(3)])
def test_each_interval_is_stretched_to_the_width_of_the_errors(truth):
    y = truth.rvs((40_000, 1), random_state=0)
    quantiles = np.broadcast_to(stats.norm.ppf(LEVELS), (*y.shape, len(LEVELS)))
    calibration = from_quantiles(quantiles, y, len(y))
    found = calibration.quantiles(HEADS["quantiles"], quantiles[0, 0], LEVELS)
    np.testing.assert_allclose(found, truth.ppf(LEVELS), rtol=0.04)


def test_stretched_quantiles_never_cross():
    y = np.random.default_rng(0).choice([-1.0, 1.0], (1000, 1))
    quantiles = np.broadcast_to(stats.norm.ppf(LEVELS), (*y.shape, len(LEVELS)))
    levels, calibration = np.linspace(0.001, 0.999, 57), from_quantiles(quantiles, y, len(y))
    assert (np.diff(calibration.quantiles(HEADS["quantiles"], quantiles[0, 0], levels)) > 0).all()


@pytest.mark.parametrize("rate", [0.05, 0.3, 1, 4])
def test_the_true_quantiles_of_counts_are_kept_though_ties_make_them_cover_more(rate):
    y = np.random.default_rng(0).poisson(rate, (20_000, 1))
    quantiles = np.broadcast_to(stats.poisson.ppf(LEVELS, rate), (*y.shape, len(LEVELS)))
    assert from_quantiles(quantiles, y, len(y)).stretches == [1] * 5


def test_the_student_t_loss_and_its_gradient_hold_from_few_to_many_degrees_of_freedom():
    head = HEADS["student-t"]
    outputs = np.array([[0.2, second, third] for second in (-3, 0, 20) for third in (-9, 0, 2, 40)])

    def truth(outputs):
        positive = 1e-3 + 0.999 * np.logaddexp(0, 2 * outputs) / np.log(2)
        return -stats.t.logpdf(9, 2 + 2 * positive[:, 2], 6 + 2 * outputs[:, 0], 2 * positive[:, 1])

    losses, pullback = jax.vjp(lambda x: head.loss(output(x), 9.0), jnp.asarray(outputs))
    np.testing.assert_allclose(losses, truth(outputs), rtol=1e-5)
    slopes = [(truth(outputs + step) - truth(outputs - step)) / 2e-5 for step in 1e-5 * np.eye(3)]
    np.testing.assert_allclose(pullback(jnp.ones(12))[0].T, slopes, rtol=1e-3, atol=1e-5)
