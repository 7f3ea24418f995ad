import numpy as np
import pandas as pd
import pytest
from series import LINEAR, set_up, weekly_sales, with_promotions

import jaxtrain as jt
from jaxtrain.data._policies import label_rows
from jaxtrain.forecast._windows._sampling import WindowSampler

SALES = with_promotions(weekly_sales()).drop(columns=["promo", "visits"])


def pool_of(data, policy=None, held_out=7):
    data, config = set_up(data, horizon=7, context=14, strata=policy)
    return WindowSampler.for_training(data.panel, config, data.panel.lengths - held_out)


def labelled(policy, data=SALES):
    """Return a row for each training window, with its stratum."""
    pool = pool_of(data, policy)
    series, positions = pool.origins()
    labels = label_rows(pool.sampled(4, 1).population(), policy)
    return pd.DataFrame(
        {"id": series, "ds": pool.panel.clock.times(series, positions), "x": labels}
    )


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("series", lambda w: w["id"]),
        ("Weekday", lambda w: w["ds"].dt.day_name()),
        ("season", lambda w: w["ds"] < "2024-03-01"),
        ("hour", lambda w: w["id"] * 0),
        ("region", lambda w: w["id"] == 0),
        ("series, time:2", lambda w: 2 * w["id"] + (w["ds"] >= "2024-03-01")),
        (["series", "time:1"], lambda w: w["id"]),
        ({"a": 1, "b": 2, "c": 1}, lambda w: w["id"] == 1),
        (["x", "x", "y"], lambda w: w["id"] == 2),
        (lambda frame: frame["ds"].dt.day > 10, lambda w: w["ds"].dt.day > 10),
        (("region", lambda x: x["unique_id"] == "c"), lambda w: w["id"]),
    ],
)
def test_a_policy_groups_the_windows(policy, expected):
    windows = labelled(policy)
    np.testing.assert_array_equal(windows["x"], pd.factorize(expected(windows))[0])


def test_clusters_follow_the_shape_of_a_window_and_never_its_validation_steps():
    steps = np.arange(100.0)
    data = {"up": steps, "steep": 1e6 + 50 * steps, "down": -steps}
    windows = labelled("cluster:2", data)
    np.testing.assert_array_equal(windows["x"], windows["id"] == 2)
    changed = {name: np.where(steps >= 93, 1e9, values) for name, values in data.items()}
    np.testing.assert_array_equal(*(labelled("cluster:9", x)["x"] for x in (data, changed)))


def test_the_odds_of_balanced_windows_are_those_of_their_draws():
    source = pool_of({"a": np.arange(20.0), "b": 9 * np.arange(30.0)}).sampled(
        1000, 200, balanced=True
    )
    _, counts = np.unique(source.plan(np.random.default_rng(0))[0][..., 1], return_counts=True)
    np.testing.assert_allclose(counts / counts.sum(), source.population().odds, atol=0.002)


@pytest.mark.parametrize(
    ("policy", "data", "message"),
    [
        (
            "serie",
            SALES,
            r"Did you mean 'series'\? Choose from time:N, cluster:N, series, .*weekday",
        ),
        ("weekday", np.arange(99.0), "has no dates"),
        ("region:3", SALES, "Only numbers"),
        ({"a": 1}, SALES, "no label for the series b, c"),
        ([1, 2], SALES, "each of the 3 series"),
    ],
)
def test_a_wrong_policy_is_named(policy, data, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        labelled(policy, data)


def test_a_scott_run_is_like_any_other(tmp_path):
    options = LINEAR | {"refit": True, "sampling": "balanced", "full_batch": True}
    trained = jt.forecast.train(
        SALES, gradient="scott", strata="region", workdir=tmp_path, **options
    )
    first, last = trained.run.history
    assert last["gradient_evaluations"] == 16 * (2 * 10 + 2 * last["anchor_refreshes"])
    assert last["full_loss"] < first["full_loss"]
    assert trained.refit_run.history[-1]["anchor_refreshes"] >= 1
    # A column that only the strata used is not needed again.
    plain = SALES.drop(columns="region")
    pd.testing.assert_frame_equal(jt.forecast.load(tmp_path).predict(plain), trained.predict(SALES))
