"""`jt.forecast.windows`."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from series import weekly_sales

import jaxtrain as jt
from jaxtrain._base import InputError

SIZES = {"horizon": 4, "context": 16}


def first(sources, **options):
    return next(iter(jt.forecast.windows(sources, **SIZES | options)))


def history(batch):
    return np.where(batch.window.observed > 0, batch.unscale(batch.window.target), np.nan)


def future(batch):
    return np.where(batch.mask > 0, batch.unscale(batch.future), np.nan)


@pytest.mark.parametrize(("level", "step"), [(1e9, 1), (0, 1e-60), (0, 1e200)])
def test_a_window_is_a_stretch_of_one_series_in_any_units(level, step):
    batch = first([level + step * (1000 * n + np.arange(10.0 + 9 * n)) for n in range(4)])
    values = (np.hstack([history(batch), future(batch)]) - level) / step
    expected = np.round(values[:, 16:17]) + np.arange(-16, 4)
    series = np.round(values[:, 16:17]) // 1000
    expected[(expected < 1000 * series) | (expected >= 1009 * series + 10)] = np.nan
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_a_network_is_given_what_the_forecaster_gives_it():
    class Echo(jt.zoo.PretrainedNet):
        """Forecasts one unit above the window's centre."""

        def __init__(self, spec, *, rngs):
            self.unit = nnx.Param(jnp.ones(1))

        @classmethod
        def pin(cls):
            return jt.zoo.Pinned({}, (0.5,), context=16, reach=1)

        def __call__(self, window):
            return jnp.ones((len(window.zero), 1, 1)) * self.unit[...]

    # It is flat at first, then wild, and then so quiet that its earlier moves set the scale.
    sizes = np.repeat([0, 30, 0.01], [3, 20, 30])
    values = 500 + sizes * np.random.default_rng(0).normal(size=len(sizes))
    batch = first(values, horizon=1, outliers="keep")
    ends = np.abs(future(batch) - values).argmin(1)
    pasts = [values[:end] for end in ends]
    forecaster = jt.forecast.train(pasts, horizon=1, model=Echo, outliers="keep", progress=False)
    forecasts = forecaster.predict(pasts, quantiles=[0.5])["forecast"]
    np.testing.assert_allclose((batch.loc + batch.scale)[:, 0], forecasts, rtol=1e-6)
    assert ends.min() < 10 and ends.max() > 45


@pytest.mark.parametrize(
    ("sources", "count"),
    [
        ([np.arange(9.0), np.arange(9.0)], 1),
        ([[1, 2, 3, 4], [1, 2, 3, 4]], 1),
        ([1.0, 2.0, 3.0, 4.0], 1),
        ([{"target": [1, 2, 3]}, {"target": [1, 2, 3]}], 1),
        ([[np.arange(9.0)], [np.arange(9.0)]], 2),
        ([np.arange(9.0), weekly_sales(), jt.forecast.synthetic()], 3),
        ([{"a": [1, 2, 3]}, jt.forecast.read([1, 2, 3])], 2),
    ],
)
def test_only_a_list_of_nothing_but_series_is_one_data_set(sources, count):
    assert len(jt.forecast.windows(sources, **SIZES).data) == count


@pytest.mark.parametrize(("weights", "share"), [(None, 0.1), ([3, 1], 0.75), ([0, 1], 0)])
def test_data_sets_are_drawn_by_their_weights_or_by_the_roots_of_their_sizes(weights, share):
    sources = [{"low": -np.arange(1.0, 103)}, {"high": np.arange(1.0, 8103)}]
    batch = first(sources, weights=weights, batch_size=4000)
    is_low = future(batch)[:, 0] < 0
    assert is_low.mean() == pytest.approx(share, abs=0.02)
    np.testing.assert_equal(batch.source, ~is_low)


def test_each_data_set_is_read_with_its_own_options():
    table = pd.DataFrame({"up": np.arange(1.0, 30), "down": -np.arange(1.0, 30)})
    batch = first([jt.forecast.DataSet(table, target="down"), table], target="up")
    np.testing.assert_equal(batch.source, future(batch)[:, 0] > 0)


def test_a_lone_data_set_brings_its_covariates_in_step_with_its_values():
    steps = np.tile(np.arange(1.0, 41), 2)
    frame = pd.DataFrame({"unique_id": np.repeat(["a", "b"], 40), "ds": steps, "visits": steps})
    frame["y"] = np.where(frame["unique_id"] == "a", steps, -steps)
    frame["shop"] = frame["unique_id"]
    frame["day"] = np.where(steps % 2, "odd", "even")
    batches = jt.forecast.windows(frame, known="day", past="visits", static="shop", **SIZES)
    batch, spec = next(iter(batches)), batches.spec
    values, window = np.round(np.hstack([history(batch), future(batch)])), batch.window
    assert (spec.known, spec.past, spec.static) == (2, 1, 2)
    np.testing.assert_equal(window.known, np.stack([values % 2 == 0, values % 2 == 1], axis=-1))
    np.testing.assert_equal(window.static[:, 0], values[:, 16] > 0)
    visits = np.nan_to_num((np.abs(values[:, :16]) - steps.mean()) / steps.std())
    np.testing.assert_allclose(window.past[..., 0], visits, atol=1e-6)


def test_no_training_window_reaches_the_steps_that_are_held_out():
    series = [np.arange(-float(length), 0) for length in (5, 30, 50)]
    batches = jt.forecast.windows(series, validation=10, steps_per_epoch=5, **SIZES)
    trained, held = (np.round([future(batch) for batch in x]) for x in (batches, batches.valid))
    assert np.nanmax(trained) == -11
    assert (np.nanmin(held), np.nanmax(held)) == (-10, -1)
    np.testing.assert_equal(held, np.round([future(batch) for batch in batches.valid]))


def test_each_pass_is_new_and_a_seed_repeats_them():
    def two_passes(seed):
        batches = jt.forecast.windows(weekly_sales(), seed=seed, **SIZES)
        return [next(iter(batches)).future.tolist() for _ in range(2)]

    one, two = two_passes(0)
    assert one != two and two_passes(0) == [one, two] != two_passes(1)


@pytest.mark.parametrize(
    ("source", "shorten"), [(jt.forecast.synthetic(), 0), (np.sin(np.arange(50_000)), 0.5)]
)
def test_histories_of_all_lengths_occur(source, shorten):
    lengths = first(source, context=64, batch_size=512, shorten=shorten).window.observed.sum(1)
    assert np.histogram(lengths, [1, 8, 16, 32, 64, 65])[0].min() > 20


def test_flat_stretches_and_long_gaps_give_only_windows_that_can_be_learnt():
    gap = np.r_[1, 2, 3, np.full(500, np.nan), 4, 5]
    batch = first([np.ones(99), np.r_[np.zeros(50), 1, 0, 2], gap])
    assert batch.mask.any(1).all() and batch.window.observed.any(1).all()
    assert np.abs(batch.future).max() < 20


def test_a_model_learns_from_them_in_fit():
    sales = np.tile([1.0, 5, 2, 9], 100)
    batches = jt.forecast.windows(sales, validation=8, batch_size=512, **SIZES)
    model = jt.Model("linear", nnx.Linear(16, 4, rngs=nnx.Rngs(0)))

    def objective(net, batch):
        return jt.Loss((net(batch.window.target) - batch.future) ** 2, weights=batch.mask)

    optimizer = jt.optim.named("adam", lr=0.03)
    jt.fit(model, objective, batches, batches.valid, epochs=1, optimizer=optimizer, progress=False)
    batch = next(iter(batches.valid))
    np.testing.assert_allclose(batch.unscale(model(batch.window.target)), future(batch), atol=0.3)


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([], {}, "list of data sets is empty"),
        ([np.arange(9.0), np.arange(9.0)], {"weights": [1, 2]}, "is one data set"),
        (np.arange(9.0), {"weights": [-1]}, "at least 0"),
        (np.ones(9), {}, "data set 1 has no window"),
        (np.arange(9.0), {"validation": 9}, "smaller --validation"),
        (np.arange(9.0), {"context": 1}, "context"),
        ([weekly_sales()] * 2, {"known": "price"}, r"can't have covariates \(price\)"),
        (weekly_sales(), {"together": "store"}, "multivariate network"),
        ([weekly_sales(), weekly_sales().assign(y="x")], {}, "In data set 2"),
        (np.arange(9.0), {"taget": "y"}, "Did you mean 'target'"),
    ],
)
def test_what_cant_be_used_is_refused(sources, options, message):
    with pytest.raises((InputError, TypeError), match=message):
        jt.forecast.windows(sources, **SIZES | options)
