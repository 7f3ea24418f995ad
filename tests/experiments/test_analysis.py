import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxtrain.experiments import portfolio_backtest, signal_analysis


def long(**columns):
    """Each argument has a row a date, and a column an instrument."""
    shape = np.shape(columns["score"])
    index = pd.MultiIndex.from_product(map(range, shape), names=["date", "instrument"])
    return pd.DataFrame({name: np.ravel(x) for name, x in columns.items()}, index)


def test_correlations_match_scipy_with_ties_and_gaps():
    rng = np.random.default_rng(0)
    score = rng.integers(0, 6, (9, 12)).astype(float)
    label = np.where(rng.random(score.shape) < 0.2, np.nan, score + rng.normal(0, 3, score.shape))
    score[-1] = 0.1  # A date without a correlation.
    metrics, table = signal_analysis(long(score=score, label=label).sample(frac=1, random_state=0))
    pairs = [(x[~np.isnan(y)], y[~np.isnan(y)]) for x, y in zip(score[:-1], label, strict=False)]
    for name, measure in (("ic", stats.pearsonr), ("rank_ic", stats.spearmanr)):
        expected = np.array([measure(*pair).statistic for pair in pairs])
        np.testing.assert_allclose(table[name], [*expected, np.nan])
        assert metrics[name] == pytest.approx(expected.mean())
        assert metrics[f"{name}ir"] == pytest.approx(expected.mean() / expected.std(ddof=1))


def test_the_long_short_return_by_hand():
    frame = long(
        score=[[4, 3, 2, 1], [1, 1, 0, -1]], label=[[0.05, 0, 0, -0.01], [0.02, 0.04, 0, 0.05]]
    )
    metrics, table = signal_analysis(frame, quantile=0.25, periods_per_year=12)
    assert table["long_short"].tolist() == pytest.approx([0.06, 0.03 - 0.05])
    assert metrics["long_short_annual"] == pytest.approx(0.24)


@pytest.mark.parametrize(("freq", "count"), [("B", 252), ("D", 365), ("W", 52), ("ME", 12)])
def test_the_dates_say_how_many_make_a_year(freq, count):
    dates = pd.date_range("2024-01-01", periods=10, freq=freq)
    frame = long(score=[[2, 1]] * 10, label=[[0.01, 0]] * 10).rename(
        dict(enumerate(dates)), level=0
    )
    assert signal_analysis(frame).metrics["long_short_annual"] == pytest.approx(0.01 * count)


def test_the_backtest_by_hand():
    score = [[4, 3, 2, 1], [1, 2, 4, 3], [1, 4, 3, 2]]
    earned = np.array([[0.1, 0, 0, 0.1], [0.5, -0.1, 0.2, 0], [0, 0.1, 0, 0.3]])
    frame = long(score=score, next_return=earned, label=-earned)
    metrics, table = portfolio_backtest(
        frame, top=2, drop=1, buy_cost=0.01, sell_cost=0.02, periods_per_year=4
    )
    half = 0.5 / 1.01  # Buy the first two. Then swap only the first for the third, and then hold.
    third = half * 1.1 * 0.98 / 1.01
    values = np.array([1, half * 2.1, half * 0.9 + third * 1.2, half * 0.99 + third * 1.2])
    excess = values[1:] / values[:-1] - 1 - [0.05, 0.15, 0.1]
    np.testing.assert_allclose(table["excess"], excess)
    costs = [0.02 * half, (0.02 * half * 1.1 + 0.01 * third) / values[1], 0]
    np.testing.assert_allclose(table["cost"], costs)
    assert metrics["annual_excess_return"] == pytest.approx(4 * excess.mean())
    assert metrics["information_ratio"] == pytest.approx(2 * excess.mean() / excess.std(ddof=1))
    assert (excess < 0).all() and metrics["max_drawdown"] == pytest.approx(excess.sum())


def test_an_instrument_without_a_score_is_sold_and_never_bought():
    frame = long(score=[[2, np.nan, 1], [np.nan, np.nan, 1]], label=[[0.1, 9, 0], [9, 9, 0.2]])
    table = portfolio_backtest(frame, top=1, drop=1, buy_cost=0, sell_cost=0).by_date
    assert table["return"].tolist() == pytest.approx([0.1, 0.2])


def test_repeated_rows_are_refused():
    frame = long(score=[[1, 2]], label=[[1, 2]])
    with pytest.raises(ValueError, match="two rows for"):
        signal_analysis(pd.concat([frame, frame]))


def test_empty_places_are_filled_once_there_are_instruments_for_them():
    frame = long(score=[[1, np.nan], [2, 1]], label=[[0, 0], [0, 0.2]])
    table = portfolio_backtest(frame, top=2, drop=0, buy_cost=0, sell_cost=0).by_date
    assert table["return"].tolist() == pytest.approx([0, 0.1])
