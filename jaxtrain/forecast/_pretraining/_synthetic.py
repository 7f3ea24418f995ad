"""Random series to pretrain on.

A series is a sum of parts: a trend, seasons, a Gaussian process, spikes and noise. Each part is
left out of some series, and its size varies over orders of magnitude, so any of them may dominate.
The sum is then measured as real things are: as a positive amount, a count or a running total.

Arrays have shape (rows, length), or (rows, 1) for what is drawn once a series.
"""

import dataclasses

import numpy as np
import scipy.fft

from jaxtrain._base import InputError, check_count, check_seed

_FIXED_LENGTH = 4096  # Of each series of a source that has a count.
_BLOCK = 32  # Such series are made so many at a time, from one seed.
_REUSE = 4  # Of endless series, so many in a draw share each part, in other sizes and mixes.
_SHORTEST = 80  # Steps of a series that starts late.
_PROFILE_POINTS = 576
# A cycle of the calendar in steps, the cycle that holds it, and how common the pair is.
_CALENDAR = np.array(
    [
        (4, 4, 2),
        (5, 261, 1),
        (7, 365.25, 5),
        (7, 30.44, 1),
        (12, 12, 7),
        (24, 168, 7),
        (48, 336, 1.5),
        (52.18, 52.18, 4),
        (60, 1440, 0.5),
        (96, 672, 1.5),
        (144, 1008, 1),
        (288, 2016, 1),
        (365.25, 365.25, 1.5),
    ]
)


@dataclasses.dataclass(frozen=True)
class Synthetic:
    """A source of random series, which `synthetic` returns.

    Attributes:
        count: How many series there are, of up to 4,096 steps. With None they never end.
        seed: Another seed gives other series.

    Examples:
        >>> source = jt.forecast.synthetic()
        >>> source.draw(np.random.default_rng(0), rows=4, length=100).shape
        (4, 100)
    """

    count: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.count is not None:
            check_count("count", self.count)
        check_seed(self.seed)

    def draw(self, rng: np.random.Generator, rows: int, length: int) -> np.ndarray:
        """Return stretches of series, shape (rows, length), with NaN where a value is missing."""
        check_count("rows", rows)
        check_count("length", length)
        if self.count is None:
            seeded = np.random.default_rng([self.seed, int(rng.integers(2**63))])
            return _generate(seeded, rows, length, _REUSE)
        stretches: list[np.ndarray] = []
        while len(stretches) < rows:
            block = self._block(int(rng.integers(self.count)) // _BLOCK)
            for series in block[rng.permutation(len(block))]:
                first = np.isfinite(series).argmax()
                end = rng.integers(min(first + length, _FIXED_LENGTH), _FIXED_LENGTH + 1)
                padded = np.concatenate([np.full(length, np.nan), series[:end]])
                stretches.append(padded[-length:])
        return np.stack(stretches[:rows])

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the series by name, as `jt.forecast.train` takes them. It needs a `count`."""
        if self.count is None:
            raise InputError("Endless series can't be listed. Give a count, as in synthetic(100).")
        blocks = (self._block(index) for index in range(-(-self.count // _BLOCK)))
        rows = (series[np.isfinite(series).argmax() :] for block in blocks for series in block)
        return {f"synthetic_{index}": series for index, series in enumerate(rows)}

    def _block(self, index: int) -> np.ndarray:
        assert self.count is not None
        block = _generate(np.random.default_rng([self.seed, index]), _BLOCK, _FIXED_LENGTH)
        return block[: self.count - index * _BLOCK]


def synthetic(count: int | None = None, *, seed: int = 0) -> Synthetic:
    """Return a source of random series for `pretrain`, which are made as they are needed.

    They mix trends, seasons of common and arbitrary periods, Gaussian processes, steps, spikes and
    noise. Some are positive, counts or running totals, and some start late or have gaps.

    Args:
        count: Draw from only so many series, of up to 4,096 steps. By default each one is new.
        seed: Another seed gives other series.

    Examples:
        >>> series = jt.forecast.synthetic(3, seed=1).to_dict()
        >>> list(series)
        ['synthetic_0', 'synthetic_1', 'synthetic_2']
    """
    return Synthetic(count, seed)


@dataclasses.dataclass(frozen=True)
class _Dice:
    """Random numbers for `rows` series of `length` steps."""

    rng: np.random.Generator
    rows: int
    length: int

    def chance(self, probability: float) -> np.ndarray:
        return self.rng.random((self.rows, 1)) < probability

    def uniform(self, low: float, high: float) -> np.ndarray:
        return self.rng.uniform(low, high, (self.rows, 1)).astype(np.float32)

    def size(self, low: float, high: float, probability: float = 1) -> np.ndarray:
        """Return a log-uniform number for each series, or 0 for those that lack the part."""
        return np.exp(self.uniform(np.log(low), np.log(high))) * self.chance(probability)

    def sign(self, positive: float = 0.5) -> np.ndarray:
        return np.where(self.chance(positive), np.float32(1), np.float32(-1))

    def noise(self, length: int | None = None) -> np.ndarray:
        return self.rng.standard_normal((self.rows, length or self.length), np.float32)

    def events(self, rate: np.ndarray) -> np.ndarray:
        """Return zeros, with positive values of a long tail at `rate` a step."""
        rows = np.repeat(np.arange(self.rows), self.rng.poisson(rate[:, 0] * self.length))
        events = np.zeros((self.rows, self.length), np.float32)
        steps = self.rng.integers(self.length, size=len(rows))
        events[rows, steps] = self.rng.lognormal(0, 0.7, len(rows))
        return events

    def wander(self, stride: int) -> np.ndarray:
        """Return a slow process of variance 1, which is straight for `stride` steps at a time."""
        memory = np.exp(-self.size(0.01, 1.5))
        knots = self.noise(self.length // stride + 3)
        knots[:, 1:] *= np.sqrt(1 - memory**2)
        knots = _decay(knots, memory)
        shares = np.arange(stride, dtype=np.float32) / stride
        lines = knots[:, :-1, None] + np.diff(knots)[..., None] * shares
        start = self.rng.integers(stride)
        return lines.reshape(self.rows, stride * lines.shape[1])[:, start : start + self.length]


def _generate(rng: np.random.Generator, rows: int, length: int, reuse: int = 1) -> np.ndarray:
    """Return new series. To save time, each part may serve about `reuse` of them."""
    dice, parts = _Dice(rng, rows, length), _Dice(rng, -(-rows // reuse), length)

    def deal() -> np.ndarray:
        return rng.permutation(rows) % parts.rows

    period, outer = _periods(parts)
    has_season = parts.chance(0.7)
    same_period = deal()
    season = (has_season * _season(parts, period, outer))[same_period]
    process = _gaussian_process(parts, period, has_season)[same_period]
    volatility = dice.size(0.1, 0.8, 0.5) * parts.wander(12)[deal()]
    volatility += dice.size(0.15, 0.7, 0.4) * np.clip(season, -2, 2)

    noise = dice.size(0.3, 2, 0.8) * parts.noise()[deal()] + _spikes(parts)[deal()]
    noise += dice.sign() * dice.size(0.5, 12, 0.75) * process
    total = dice.size(0.7, 50) * season + _trend(parts)[deal()] + np.exp(volatility) * noise

    lives = np.where(dice.chance(0.2), dice.size(_SHORTEST, 5 * _SHORTEST), length)
    is_alive = np.arange(length, 0, -1) <= lives
    values = _measure(dice, total, is_alive)
    gaps = _decay(dice.events(dice.size(0.001, 0.05, 0.08)), np.exp(-dice.size(0.03, 3))) > 0.5
    values[gaps | ~is_alive] = np.nan
    return values


def _decay(x: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """Return `y[t] = memory * y[t - 1] + x[t]`, in passes that each double the reach."""
    y, lag = x.copy(), 1
    active = np.flatnonzero(x.any(1))
    while lag < x.shape[1] and len(active):
        y[active, lag:] += memory[active] ** lag * y[active, :-lag]
        lag *= 2
        active = active[memory[active, 0] ** lag > 1e-4]
    return y


def _periods(dice: _Dice) -> tuple[np.ndarray, np.ndarray]:
    """Return each series' period, and a longer one or the same again."""
    shares = _CALENDAR[:, 2] / _CALENDAR[:, 2].sum()
    period, outer, _ = dice.rng.choice(_CALENDAR, dice.rows, p=shares).T[..., None]
    arbitrary = dice.size(2.5, 500)
    arbitrary = np.where(dice.chance(0.7), np.round(arbitrary), arbitrary)
    is_arbitrary = dice.chance(0.25)
    period = np.where(is_arbitrary, arbitrary, period)
    outer = np.where(is_arbitrary, arbitrary * np.round(dice.size(1, 12)), outer)
    return period.astype(np.float32), outer.astype(np.float32)


def _season(dice: _Dice, period: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """Return a cycle of about variance 1 that changes slowly, inside a longer cycle."""
    steps = np.arange(dice.length, dtype=np.float32) + np.floor(dice.uniform(0, 1) * outer)
    cycles = (steps + 0.25) / period
    usual, other = _profile(dice, cycles), _profile(dice, cycles)
    season = usual + dice.size(0.05, 0.6, 0.6) * dice.wander(48) * other
    season *= np.exp(dice.size(0.03, 0.4, 0.6) * dice.wander(32))

    # The last cycles of the longer one differ, as a weekend's days do.
    longer = (steps + 0.25) / outer
    is_nested = outer > period
    days_off = dice.uniform(1.7, 3).astype(int)
    is_rest = (longer - np.floor(longer)) * outer >= outer - period * days_off
    rest = dice.uniform(-0.9, 0.1) * (usual + dice.uniform(0, 2)) + dice.uniform(0, 0.6) * other
    season += (is_nested & (outer % period == 0) & dice.chance(0.65)) * is_rest * rest
    return season + is_nested * dice.size(0.1, 1.5, 0.5) * _profile(dice, longer)


def _profile(dice: _Dice, cycles: np.ndarray) -> np.ndarray:
    """Return a random shape of variance 1, smooth or jagged, peaked or flat, at these phases."""
    harmonics = np.arange(1, 25, dtype=np.float32)
    weights = harmonics ** -dice.uniform(0.3, 2.5) * np.exp(-harmonics / dice.size(2, 60))
    spectrum = weights * dice.noise(2 * len(harmonics)).view(np.complex64)
    shape = _standardised(scipy.fft.irfft(np.pad(spectrum, ((0, 0), (1, 0))), _PROFILE_POINTS))
    is_flat = dice.chance(0.3)
    flattened = np.tanh(dice.size(1, 12) * (shape + dice.uniform(-1.3, 1.3)))
    shape = np.where(is_flat, flattened, shape)
    shape = _standardised(shape + dice.size(0.1, 1, 0.25) * np.exp(shape))
    places = ((cycles - np.floor(cycles)) * _PROFILE_POINTS).astype(np.intp)
    return shape.take(places + _PROFILE_POINTS * np.arange(dice.rows)[:, None], mode="clip")


def _trend(dice: _Dice) -> np.ndarray:
    """Return a random walk with steps, and a slope that is constant, wanders or breaks."""
    slope = dice.sign(0.7) * dice.uniform(0, 1.5) + dice.size(0.1, 1.5, 0.5) * dice.wander(16)
    turns = dice.size(0.1, 1, 0.4) * dice.noise() + dice.events(dice.size(0.002, 0.03, 0.3))
    slope += dice.sign() * _decay(turns, 1 - dice.size(0.01, 0.6))
    shocks = dice.noise()
    changes = dice.size(0.005, 3, 0.5) * slope + dice.size(0.05, 3, 0.6) * shocks
    steps = dice.size(1, 20) * dice.events(dice.size(0.001, 0.02, 0.25)) * np.sign(shocks)
    return np.cumsum(changes + steps, axis=1)


def _gaussian_process(dice: _Dice, period: np.ndarray, has_season: np.ndarray) -> np.ndarray:
    """Return a draw of variance 1 from a Matérn kernel, which may oscillate or echo each period.

    It is made from its spectrum, and so is circular. A part is cut off, lest the end foretell the
    start or the start the end.
    """
    size = 2 * scipy.fft.next_fast_len(dice.length * 5 // 8 + 32, real=True)
    angles = np.linspace(0, np.pi, size // 2 + 1, dtype=np.float32)
    centre = dice.size(0.03, 1.5, 0.12)
    distance = 2 * np.sin((angles - centre) / 2) * dice.size(0.7, 60)
    smoothness = np.where(dice.chance(0.5), np.float32(0.5), dice.size(0.25, 2))
    amplitude = np.exp(-smoothness * np.log(1 + distance**2))
    echo = (1 - dice.size(0.04, 0.8)) * (has_season & dice.chance(0.5))
    amplitude /= np.sqrt(1 + echo**2 - 2 * echo * np.cos(angles * period))
    spectrum = amplitude * dice.noise(size + 2).view(np.complex64)
    return _standardised(scipy.fft.irfft(spectrum))[:, : dice.length]


def _spikes(dice: _Dice) -> np.ndarray:
    """Return outliers, unusual spells, and surges that rise quickly and ebb slowly."""
    outliers = dice.sign(0.65) * dice.size(2, 15) * dice.events(dice.size(0.003, 0.06, 0.3))
    surges = _decay(dice.events(dice.size(0.005, 0.15, 0.2)), 1 - dice.size(0.03, 0.6))
    is_unusual = _decay(dice.events(dice.size(0.002, 0.03, 0.25)), 1 - dice.size(0.03, 0.4)) > 0.4
    outliers += dice.sign(0.4) * dice.size(2, 15) * is_unusual
    return outliers + dice.sign(0.85) * dice.size(2, 40) * _decay(surges, dice.uniform(0, 0.6))


def _measure(dice: _Dice, total: np.ndarray, is_alive: np.ndarray) -> np.ndarray:
    """Return the sums as they are, or as amounts that grow in proportion, have a floor or count."""
    shares = is_alive / is_alive.sum(1, keepdims=True, dtype=np.float32)
    total = (total - (total * shares).sum(1, keepdims=True)) * is_alive
    z = total / np.sqrt((total**2 * shares).sum(1, keepdims=True) + 1e-12)

    kind = dice.uniform(0, 1)
    values = z + dice.size(2, 30, 0.8) + dice.uniform(-1, 1)
    proportional = np.exp(np.minimum(dice.size(0.1, 1.5) * z, 8))
    values = np.where(kind < 0.45, proportional, values)
    floored = np.clip(z + dice.uniform(-0.5, 1.5), 0, dice.size(1.5, 50))
    values = np.where(kind > 0.9, floored, values).astype(float)

    is_positive = (kind < 0.45) | (kind > 0.9)
    # Waves come and go, as products and epidemics do. Their running totals saturate.
    has_waves = is_positive & dice.chance(0.25)
    waves = _Dice(dice.rng, has_waves.sum(), dice.length)
    values[has_waves[:, 0]] *= np.exp(waves.size(0.3, 3) * waves.wander(40))
    counted = np.flatnonzero(is_positive & dice.chance(0.35))
    rates = np.minimum(values[counted] * dice.size(0.05, 200)[counted], 1e12)
    bursts = 1 + dice.size(0.2, 3, 0.4)[counted]
    values[counted] = np.round(dice.rng.poisson(rates / bursts) * bursts)
    summed = np.flatnonzero(is_positive & dice.chance(0.04) | has_waves & dice.chance(0.3))
    values[summed] = np.cumsum(values[summed] * is_alive[summed], axis=1)
    return values


def _standardised(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-12)
