"""What `--holidays` takes for a holiday, and the effects that it measures."""

import numpy as np
import pandas as pd
from series import QUICK

import jaxtrain as jt
from jaxtrain.forecast._transforms._holidays import holiday_names, without_holidays

NAIVE = QUICK | {"model": "seasonal-naive", "epochs": 1}


def test_a_forecast_without_holidays_is_that_of_ordinary_days():
    days = pd.date_range("2021-01-01", "2024-07-01")
    sales = pd.Series(np.where((days.month == 7) & (days.day == 4), 0.0, 100), days)
    predictor = jt.forecast.train(sales, horizon=7, holidays="US", **NAIVE).predictor
    origins = jt.forecast.Origins(np.array([0]), np.array([len(days)]))
    panel = jt.forecast.read(sales).extended(7)
    usual, without = (
        predictor.quantiles(x, origins, [0.5]).ravel()
        for x in (panel, without_holidays(panel, origins, "US"))
    )
    np.testing.assert_allclose(usual, [100, 100, 0, 100, 100, 100, 100], atol=0.1)
    np.testing.assert_allclose(without, 100, atol=0.1)
    assert holiday_names(panel, "US")[-7:].tolist() == ["", "", "Independence Day", "", "", "", ""]
