"""A forecast does not change when weeks are dated by their other end."""

import holidays
import numpy as np
import pandas as pd
import pytest
from series import MIXER

import jaxtrain as jt

SIX_DAYS = pd.Timedelta(days=6)


def weekly_sales(first_day):
    """Two shops that shut on holidays, with each week dated by its first day."""
    days = pd.date_range("2019-01-01", "2024-04-30")
    is_open = ~days.isin(pd.to_datetime(list(holidays.DE(years=range(2019, 2025)))))
    usual = 100 + 20 * np.sin(days.day_of_year.to_numpy() / 58)
    sold = np.random.default_rng(0).poisson([usual * is_open, 3 * usual * is_open]).T
    daily = pd.DataFrame(sold, days, ["small", "large"])
    return daily.resample(f"W-{first_day}", closed="left", label="left").sum()[1:-1]


@pytest.mark.parametrize(("first_day", "code"), [("MON", "DE"), ("SUN", None)])
def test_a_forecast_does_not_depend_on_which_end_dates_a_week(first_day, code):
    by_start = weekly_sales(first_day)
    by_end = by_start.shift(freq=SIX_DAYS)
    options = MIXER | {"epochs": 1, "holidays": code}
    first, second = (jt.forecast.train(x, **options) for x in (by_start, by_end))
    assert first.config.calendar
    expected = first.predict(by_start)
    forecast = second.predict(by_end)
    pd.testing.assert_frame_equal(forecast.assign(ds=forecast["ds"] - SIX_DAYS), expected)
    # Nor need prediction's weeks be dated as training's were.
    np.testing.assert_array_equal(second.predict(by_start)["forecast"], expected["forecast"])
