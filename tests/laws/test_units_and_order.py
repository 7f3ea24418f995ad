"""A forecast depends neither on the units of the data, nor on the order of its series."""

import functools

import numpy as np
import pandas as pd
import pytest
from series import LINEAR, MIXER, QUICK, split, weekly_sales, with_promotions

import jaxtrain as jt

COVARIATES = {"known": ["promo", "price"], "past": "visits", "static": ["region", "area"]}
# So few validation windows are a sample of them.
COMMON = COVARIATES | {"epochs": 1, "validation_windows": 16}
OPTIONS = {
    "the default": QUICK | COMMON | {"horizon": 7, "context": 14, "holidays": "US"},
    "one group": MIXER | COMMON,
    "a combination": LINEAR | COMMON | {"model": "series:Linear+seasonal-naive", "head": "mae"},
}


def sales():
    """Series of several sizes: with an outlier, slow, new or never sold."""
    rng = np.random.default_rng(0)
    frame = with_promotions(weekly_sales(["a", "b", "s9", "s10", "slow", "new", "unsold"], days=77))
    name = frame["unique_id"]
    frame["price"] = rng.choice([2.0, 2.5, 3.0], len(frame))
    frame["area"] = 100.0 * name.str.len()
    frame["y"] *= name.str.len() / frame["price"]
    frame.loc[name == "slow", "y"] = rng.poisson(0.4, 77)
    frame.loc[name == "new", "y"] = 12
    frame.loc[name == "unsold", "y"] = 0
    frame.loc[20, "y"] = 1e6
    return frame[(name != "new") | (frame["ds"] >= "2024-03-08")]


SALES = sales()


def forecasts(frame, name):
    """Train on the frame, and return the forecasts of its last week's days and of their total."""
    history, plan = split(frame, 7)
    forecaster = jt.forecast.train(history, **OPTIONS[name])
    each = [forecaster.predict(history, future=plan, mean=True, total=x) for x in (None, 7)]
    assert list(each[1]["unique_id"]) == list(frame["unique_id"].unique())
    return pd.concat([x.set_index(["unique_id", "ds"]) for x in each], keys=["day", "week"])


@functools.cache
def usual(name):
    return forecasts(SALES, name).sort_index()


@pytest.mark.parametrize("name", OPTIONS)
def test_the_order_of_the_series_changes_only_that_of_the_rows(name):
    order = {"slow": 0, "s10": 1, "b": 2, "new": 3, "a": 4, "unsold": 5, "s9": 6}
    shuffled = SALES.sort_values("unique_id", key=lambda ids: ids.map(order), kind="stable")
    pd.testing.assert_frame_equal(forecasts(shuffled, name).sort_index(), usual(name), atol=1e-4)


@pytest.mark.parametrize(("name", "factor"), [*((x, 1e-5) for x in OPTIONS), ("the default", 3e4)])
def test_other_units_give_the_same_forecast_in_those_units(name, factor):
    rescaled = SALES.copy()
    rescaled[["y", "visits"]] *= factor
    rescaled[["price", "area"]] /= factor
    found = forecasts(rescaled, name).sort_index() / factor
    pd.testing.assert_frame_equal(found, usual(name), rtol=1e-3, atol=1e-3)
