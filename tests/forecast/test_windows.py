import jax
import numpy as np
import pytest
from series import set_up, weekly_sales, with_promotions

from jaxtrain.forecast._windows._choosing import validation_origins
from jaxtrain.forecast._windows._prediction import PredictionWindows
from jaxtrain.forecast._windows._sampling import WindowSampler


def windows_of(data, most=2048, **keywords):
    """Return the training windows and the validation windows."""
    data, config = set_up(data, **{"horizon": 4, "context": 6} | keywords)
    training = WindowSampler.for_training(data.panel, config, data.lengths)
    return training, training.at(validation_origins(data.panel, config.spec, data.lengths, most))


def gathered(windows):
    source = windows.in_order()
    indices, weights = source.plan(None)
    return jax.device_get(jax.jit(source.gather)(source.data, indices[weights > 0]))


def in_data_units(batch, values):
    return (values - batch.zero[:, None]) * batch.unit[:, None]


def test_no_training_window_reaches_the_validation_steps_or_another_series():
    data = {"long": np.arange(40.0), "short": 100 + np.arange(7.0)}
    training, validation = windows_of(data, validation=5)
    batch = gathered(training)
    values = np.round(in_data_units(batch, np.hstack([batch.history, batch.future])))
    assert set(values[~np.isnan(values)]) == {*range(35), *range(100, 104)}
    assert np.nanmax(np.abs(np.diff(values) - 1)) == 0

    batch = gathered(validation)
    values = np.round(in_data_units(batch, batch.future))
    assert set(values[~np.isnan(values)]) == {*range(35, 40), *range(104, 107)}


def test_validation_ends_at_the_last_value_rather_than_the_last_row():
    _, validation = windows_of({"a": [*range(30), *[np.nan] * 10]}, validation=4)
    batch = gathered(validation)
    np.testing.assert_allclose(in_data_units(batch, batch.future), [[26, 27, 28, 29]], atol=1e-4)


def test_training_and_prediction_cut_the_same_windows():
    frame = with_promotions(weekly_sales(days=30)).drop(index=[5, 6, 40])
    data, config = set_up(
        frame, horizon=4, context=6, known="promo", past="visits", static="region"
    )
    windows = WindowSampler.for_training(data.panel, config)
    device = gathered(windows)
    host = PredictionWindows(data.panel, windows.origins(), config).batch(
        np.arange(len(windows)), 6
    )
    assert np.isnan(host.history).any()
    for mine, theirs in [
        (in_data_units(host, host.history), in_data_units(device, device.history)),
        (host.movement * host.unit, device.movement * device.unit),
    ]:
        np.testing.assert_allclose(mine, theirs, rtol=1e-4)
    jax.tree.map(np.testing.assert_array_equal, host.features, device.features)


@pytest.mark.parametrize("context", [8, 400])
def test_memory_follows_the_data_and_not_the_windows(context):
    data = np.random.default_rng(0).normal(size=(1000, 50))
    windows = windows_of(data, context=context)[0]
    assert sum(x.nbytes for x in jax.tree.leaves((windows.data, windows.places))) < 13 * data.size


def test_balanced_sampling_evens_out_lengths_and_favours_recent_windows():
    windows = windows_of({"long": np.arange(2000.0) % 10, "short": np.arange(100.0) % 10})[0]
    uniform, balanced = (
        windows.sampled(100, 100, balanced=each).plan(np.random.default_rng(0))[0].reshape(-1, 2)
        for each in (False, True)
    )
    assert set(balanced[:, 1]) <= set(windows.places)
    assert uniform[:, 0].mean() == pytest.approx(0.04, abs=0.01)
    assert balanced[:, 0].mean() == pytest.approx(0.5, abs=0.02)
    newer_half = 1 / (1 + np.exp(-1.5))
    assert (balanced[balanced[:, 0] == 0, 1] > 806).mean() == pytest.approx(newer_half, abs=0.02)


@pytest.mark.parametrize(("most", "counts"), [(10, [1] * 31), (90, [3] * 30 + [1])])
def test_validation_scores_some_windows_of_every_series(most, counts):
    walks = [*np.random.default_rng(0).normal(size=(30, 200)), np.arange(12.0)]
    places = windows_of(walks, most)[1].origins()
    assert np.bincount(places.series).tolist() == counts
