"""How well scores rank instruments, date by date."""

from typing import Any, NamedTuple

import numpy as np

from jaxtrain._base import InputError, InputTypeError, check_number
from jaxtrain.experiments._periods import check_periods, horizons_per_year


class Analysis(NamedTuple):
    """Summary figures, and the pandas frame, with a row a date, that they come from."""

    metrics: dict[str, float]
    by_date: Any


def signal_analysis(
    predictions: Any,
    *,
    quantile: float = 0.2,
    periods_per_year: float | None = None,
    horizon: int = 1,
) -> Analysis:
    """Correlate scores with labels on each date.

    Args:
        predictions: A frame with `date`, `instrument`, `score` and `label`, as columns or index
            levels. Rows without a score or a label are left out.
        quantile: The long-short return is the mean label of this share of the instruments at the
            top, less that of the same share at the bottom.
        periods_per_year: Dates in a year, for the annual figures. By default it follows from the
            dates: 252 for trading days or numbered dates, 52 for weeks, and so on.
        horizon: How many dates' return a label is.

    Returns:
        `ic`, `rank_ic` and `long_short` by date. The metrics are their means, and `icir`,
        `rank_icir` (mean over standard deviation), `long_short_annual` and `long_short_sharpe`.

    Examples:
        >>> predictions = pd.DataFrame(
        ...     {
        ...         "date": pd.to_datetime(["2024-03-04"] * 3 + ["2024-03-05"] * 3),
        ...         "instrument": ["a", "b", "c"] * 2,
        ...         "score": [1, 2, 3] * 2,
        ...         "label": [0.01, 0.02, 0.03, 0.02, 0.01, 0.03],
        ...     }
        ... )
        >>> metrics, by_date = jt.experiments.signal_analysis(predictions)
        >>> by_date.round(2)
                     ic  rank_ic  long_short
        date
        2024-03-04  1.0      1.0        0.02
        2024-03-05  0.5      0.5        0.01
        >>> round(metrics["rank_ic"], 2)
        0.75
    """
    import pandas as pd

    check_number("quantile", quantile, 1e-9, 0.5)
    check_periods(periods_per_year, horizon)
    scores, labels = by_date(predictions, "score", "label")
    labels_per_year = horizons_per_year(scores.index, periods_per_year, horizon)
    both = scores.notna() & labels.notna()
    if not both.any(axis=None):
        raise InputError("No row of the predictions has both a score and a label.")
    scores, labels = (x.where(both)[both.any(axis=1)] for x in (scores, labels))
    ranks = scores.rank(axis=1)
    count = np.maximum(np.floor(scores.count(axis=1) * quantile + 1e-9), 1)
    table = pd.DataFrame(
        {
            "ic": _correlation(scores, labels),
            "rank_ic": _correlation(ranks, labels.rank(axis=1)),
            "long_short": _top_mean(scores, labels, count) - _top_mean(-scores, labels, count),
        }
    )
    metrics = table.mean().to_dict() | {
        "icir": mean_over_deviation(table["ic"]),
        "rank_icir": mean_over_deviation(table["rank_ic"]),
        "long_short_annual": float(table["long_short"].mean() * labels_per_year),
        "long_short_sharpe": mean_over_deviation(table["long_short"]) * labels_per_year**0.5,
    }
    return Analysis(metrics, table)


def by_date(predictions: Any, *columns: str) -> list[Any]:
    """Return each column as a frame with a row a date, and a column an instrument."""
    frame = long_frame(predictions)
    if missing := [x for x in ("date", "instrument", *columns) if x not in frame]:
        raise InputError(
            f"The predictions have no column {missing[0]!r}. They need date, instrument and "
            f"{' and '.join(columns)}, and have {', '.join(map(str, frame.columns))}."
        )
    frame = frame.set_index(["date", "instrument"])
    if frame.index.has_duplicates:
        date, instrument = frame.index[frame.index.duplicated()][0]
        raise InputError(f"The predictions have two rows for {instrument!r} on {date}. Keep one.")
    finite = frame[list(columns)].astype(float).replace([np.inf, -np.inf], np.nan)
    return [finite[name].unstack().sort_index() for name in columns]


def long_frame(predictions: Any) -> Any:
    """Move a named index into columns. Qlib's `datetime` becomes `date`."""
    if not hasattr(predictions, "reset_index"):
        raise InputTypeError(f"The predictions must be a pandas frame; got {predictions!r:.60}.")
    frame = predictions.to_frame("score") if predictions.ndim == 1 else predictions
    frame = frame.reset_index(drop=not any(frame.index.names))
    return frame if "date" in frame else frame.rename(columns={"datetime": "date"})


def mean_over_deviation(values: Any) -> float:
    return float(values.mean() / values.std()) if values.std() > 0 else float("nan")


def _correlation(first: Any, second: Any) -> Any:
    """Pearson's, row by row. It is NaN where either row is constant."""
    varies = (first.nunique(axis=1) > 1) & (second.nunique(axis=1) > 1)
    first, second = (x.sub(x.mean(axis=1), axis=0) for x in (first, second))
    spread = np.sqrt((first**2).sum(axis=1) * (second**2).sum(axis=1))
    return (first * second).sum(axis=1) / spread.where(varies)


def _top_mean(scores: Any, labels: Any, count: Any) -> Any:
    """Instruments that tie for the last places share them."""
    first, last = (scores.rank(axis=1, ascending=False, method=x) for x in ("min", "max"))
    share = ((1 - first).add(count, axis=0) / (last - first + 1)).clip(0, 1)
    return (share * labels).sum(axis=1) / count
