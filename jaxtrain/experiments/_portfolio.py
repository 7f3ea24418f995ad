"""A backtest of the top-k, drop-n strategy."""

from typing import Any

import numpy as np

from jaxtrain._base import InputError, check_count, check_number, new_figure
from jaxtrain.experiments._periods import check_periods, horizons_per_year
from jaxtrain.experiments._signal import Analysis, by_date, long_frame, mean_over_deviation


def portfolio_backtest(
    predictions: Any,
    *,
    top: int = 10,
    drop: int = 2,
    buy_cost: float = 0.0005,
    sell_cost: float = 0.0015,
    periods_per_year: float | None = None,
    horizon: int = 1,
) -> Analysis:
    """Hold the `top` instruments by the previous period's scores, replacing up to `drop`.

    A holding is sold only for one with a higher score. What the sales bring is spent evenly on the
    purchases, and other holdings are left to drift. The benchmark holds all instruments evenly.

    Args:
        predictions: A frame with `date`, `instrument`, `score`, and `next_return`: the return over
            the period after that date. Without that column, `label` is taken to be it. Where a
            column `halted` is true, the instrument is neither bought nor sold.
        top: How many instruments to hold.
        drop: The most holdings to replace in a period.
        buy_cost: A share of the value that is bought.
        sell_cost: A share of the value that is sold.
        periods_per_year: Dates in a year, for the annual figures. By default it follows from the
            dates: 252 for trading days or numbered dates, 52 for weeks, and so on.
        horizon: How many dates' return that column is. A period is this many dates long.

    Returns:
        `return` (after costs), `cost`, `turnover`, `benchmark` and `excess`, by the date of the
        scores. The metrics are `annual_excess_return`, `information_ratio`, `max_drawdown` (of the
        summed excess return, at most 0), `annual_return`, `annual_cost` and `turnover`.

    Examples:
        >>> predictions = pd.DataFrame(
        ...     {
        ...         "date": pd.to_datetime(["2024-03-04"] * 2 + ["2024-03-05"] * 2),
        ...         "instrument": ["a", "b", "a", "b"],
        ...         "score": [2, 1, 1, 2],
        ...         "next_return": [0.04, 0.02, -0.01, 0.03],
        ...     }
        ... )
        >>> metrics, by_date = jt.experiments.portfolio_backtest(
        ...     predictions, top=1, drop=1, buy_cost=0, sell_cost=0
        ... )
        >>> by_date.round(2)  # It buys a, and then swaps it for b.
                    return  cost  turnover  benchmark  excess
        date
        2024-03-04    0.04   0.0       1.0       0.03    0.01
        2024-03-05    0.03   0.0       2.0       0.01    0.02
    """
    import pandas as pd

    check_settings(top, drop, buy_cost, sell_cost, periods_per_year, horizon)
    earned = "next_return" if "next_return" in long_frame(predictions) else "label"
    scores, returns = by_date(predictions, "score", earned)
    if not (known := returns.notna().any(axis=1)).any():
        raise InputError(f"The predictions' {earned} is missing on every date.")
    periods = horizons_per_year(scores.index, periods_per_year, horizon)
    dates = scores.index[known.argmax() :: horizon]
    dates = dates[known[dates]]
    halts = _halts(predictions).loc[dates].to_numpy()
    scores, returns = scores.loc[dates], returns.loc[dates]
    held, cash, rows = np.zeros(scores.shape[1]), 1.0, []
    for score, change, halted in zip(
        scores.to_numpy(), returns.fillna(0).to_numpy(), halts, strict=True
    ):
        before = held.sum() + cash
        sold, bought = _trades(held > 0, halted, score, top, drop)
        sales, held[sold] = held[sold].sum(), 0
        cash += sales * (1 - sell_cost)
        if (filled := np.count_nonzero(held) + len(bought)) > 1 and len(bought) > len(sold):
            # Places that stood empty are paid for by all that can be sold, in proportion.
            short = (held.sum() + cash) * len(bought) / filled - cash
            sellable = np.where(halted, 0, held)
            trimmed = sellable * np.clip(short / (sellable.sum() or 1), 0, 1)
            held -= trimmed
            sales += trimmed.sum()
            cash += trimmed.sum() * (1 - sell_cost)
        purchases = cash / (1 + buy_cost) if len(bought) else 0.0
        if len(bought):
            held[bought], cash = purchases / len(bought), 0.0
        held *= 1 + change
        cost = sales * sell_cost + purchases * buy_cost
        rows.append(np.array([held.sum() + cash - before, cost, sales + purchases]) / before)
    table = pd.DataFrame(rows, scores.index, ["return", "cost", "turnover"])
    table["benchmark"] = returns.mean(axis=1)
    table["excess"] = table["return"] - table["benchmark"]
    summed, yearly = np.r_[0, table["excess"].cumsum()], table.mean() * periods
    metrics = {
        "annual_excess_return": yearly["excess"],
        "information_ratio": mean_over_deviation(table["excess"]) * periods**0.5,
        "max_drawdown": (summed - np.maximum.accumulate(summed)).min(),
        "annual_return": yearly["return"],
        "annual_cost": yearly["cost"],
        "turnover": table["turnover"].mean(),
    }
    return Analysis({name: float(value) for name, value in metrics.items()}, table)


def check_settings(
    top: Any, drop: Any, buy_cost: Any, sell_cost: Any, periods_per_year: Any, horizon: Any
) -> None:
    check_count("top", top)
    check_count("drop", drop, 0)
    check_number("buy_cost", buy_cost, 0, 0.5)
    check_number("sell_cost", sell_cost, 0, 0.5)
    check_periods(periods_per_year, horizon)


def _halts(predictions: Any) -> Any:
    """Say, by date and instrument, where nothing can be traded."""
    frame = long_frame(predictions)
    is_halted = frame["halted"].eq(True) if "halted" in frame else False
    (halts,) = by_date(frame.assign(halted=is_halted), "halted")
    # A halt lasts over dates without a row. An instrument that never returns can be sold.
    return halts.ffill(limit_area="inside") == 1


def _trades(
    held: np.ndarray, halted: np.ndarray, score: np.ndarray, top: int, drop: int
) -> tuple[Any, Any]:
    """Return the instruments to sell and to buy. One without a score ranks last."""
    order = np.lexsort((~held, -np.nan_to_num(score, nan=-np.inf)))
    can_sell, can_buy = held & ~halted, ~held & ~halted & ~np.isnan(score)
    holdings, others = order[can_sell[order]], order[can_buy[order]]
    room = top - np.count_nonzero(held)
    rank = np.argsort(order)
    swaps = zip(holdings[::-1][:drop], others[room:], strict=False)
    sold = np.array([old for old, new in swaps if rank[new] < rank[old]], int)
    return sold, others[: room + len(sold)]


def draw(table: Any) -> Any:
    """Return a Matplotlib figure of a backtest's `by_date`."""
    figure = new_figure(8, 5)
    growth, excess = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    for name, label in (("return", "portfolio, after costs"), ("benchmark", "benchmark")):
        growth.plot((1 + table[name]).cumprod(), label=label)
    growth.set_ylabel("Value")
    excess.plot(100 * table["excess"].cumsum(), label="after costs")
    excess.plot(100 * (table["excess"] + table["cost"]).cumsum(), "C0:", label="before costs")
    excess.set_ylabel("Summed excess return, %")
    for axes in (growth, excess):
        axes.legend(frameon=False)
        axes.grid(alpha=0.3)
    figure.autofmt_xdate()
    return figure
