"""Finding the season of series whose frequency does not give it."""

import numpy as np

from jaxtrain.forecast._series._panel import Panel

_MOST_SERIES, _MOST_POINTS = 100, 30_000
_FEWEST_POINTS = 48  # Fewer repeat by chance too often.
_CYCLES_SEEN = 3
# Values a season apart differ by at most this share of what nearer ones do, in mean squares.
_CLEAR = 0.5
_STANDARD_ERRORS = 6  # And by less still, where few pairs of values are that far apart.


def find_season(panel: Panel, usual: int) -> int:
    """Return the `usual` season, unless the values repeat far more exactly at another lag."""
    lengths = panel.observed_lengths()
    longest = min(int(np.median(lengths)), _MOST_POINTS) // _CYCLES_SEEN
    if longest < 3 or lengths.sum() < _FEWEST_POINTS:
        return usual
    chosen = np.flatnonzero(lengths >= 2 * longest)
    chosen = chosen[:: -(-len(chosen) // _MOST_SERIES)]
    ends = (panel.series(index)[: lengths[index]][-_MOST_POINTS:] for index in chosen.tolist())
    curves = [curve for end in ends if (curve := _changes(end, longest + 1)) is not None]
    if not curves:
        return usual
    changes, pairs = np.mean(curves, axis=0)
    lags = np.arange(len(changes))
    dips = changes / np.maximum(np.cumsum(changes) / np.maximum(lags, 1), 1e-12)
    dips[:2] = np.inf
    by_chance = np.exp(-_STANDARD_ERRORS * np.sqrt(2 / np.maximum(pairs * len(curves), 1)))
    # Multiples of a season repeat about as well as it does, so the shortest good lag is taken.
    good = dips <= np.minimum(by_chance, min(1.5 * dips.min() + 0.05, _CLEAR))
    if not good.any():
        return usual
    first = int(good.argmax())
    found = first + int(changes[first : first + first // 2 + 1].argmin())
    # A week of hours, or a year of days, is no reason to give up the day or the week.
    multiples = dips[usual : found + usual + 1 : usual]
    is_usual_as_good = usual > 1 and (_CLEAR * multiples <= dips[found] + 0.01).any()
    # A cycle that a known covariate shares may be its effect, and end when the plans change.
    is_planned = any(_repeats(column.values, found) for column in panel.known.values())
    return usual if is_usual_as_good or is_planned or found == longest + 1 else found


def _repeats(values: np.ndarray, lag: int) -> bool:
    recent = values[-_MOST_POINTS:].astype(float)
    curve = _changes(recent, lag + 1)
    return curve is not None and bool(curve[0, lag] <= _CLEAR * curve[0, 1 : lag + 1].mean())


def _changes(values: np.ndarray, lags: int) -> np.ndarray | None:
    """Return the mean squared change over each lag from 0 to `lags`, relative to its own mean.

    The second row has the number of pairs behind each.
    """
    seen = ~np.isnan(values)
    if len(values) <= lags + 1 or not seen.any():
        return None
    low, high = np.quantile(values[seen], [0.005, 0.995])
    if not low < high:
        return None
    x = np.where(seen, (values.clip(low, high) - low) / (high - low), 0)
    # Sums over the pairs of points that are both there, for all lags at once.
    ones, firsts, squares = np.fft.rfft([seen, x, x**2], 2 * len(x))
    spectra = [(squares * ones.conj()).real - abs(firsts) ** 2, abs(ones) ** 2]
    totals, pairs = np.fft.irfft(spectra)[:, : lags + 1]
    means = np.maximum(totals, 0) / np.maximum(pairs, 1)
    means = np.where(pairs > 0.5, means, means.max())
    return np.array([means / means.mean(), pairs]) if means.any() else None
