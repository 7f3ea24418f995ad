"""Forecast two years of carbon dioxide."""

from pathlib import Path

import pandas as pd

import jaxtrain as jt

HORIZON = 104


def forecast_co2(folder: Path) -> list[str]:
    """Train, reload and test a forecaster. Returns the lines of a report."""
    co2 = pd.read_csv(Path(__file__).with_name("co2.csv"), parse_dates=["date"])
    history, held_out = co2[:-HORIZON], co2[-HORIZON:]
    jt.forecast.train(
        history, horizon=HORIZON, patience=3, workdir=folder / "forecast", overwrite=True
    )

    forecaster = jt.forecast.load(folder / "forecast")
    scores = forecaster.test(history, held_out)
    forecaster.plot(history, held_out, file=folder / "forecast.png")
    return [
        "Weekly CO2 at Mauna Loa (Keeling and Whorf), last two years held out",
        repr(forecaster.run),
        repr(scores),
        f"Plot: {folder / 'forecast.png'}",
    ]
