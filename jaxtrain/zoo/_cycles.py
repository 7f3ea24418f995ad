"""A small network to pretrain, which finds each window's periods for itself."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.layers import dense
from jaxtrain.zoo import ForecastNet, ForecastSpec, Output, Quantiles, Scaled, Window

_RECENT = 384  # Steps at the end of the history from which weights, levels and slopes come.
_CYCLES = 8  # How many earlier cycles are averaged.
_AVERAGES = 3  # Of each period: the last cycle, a recent mean, and a mean that ignores outliers.
# Each search finds one period. It looks at the changes over one of the lags, within a range.
_SEARCH_LAGS = (1, 9)
_SEARCHES = ((0, 2, 15), (0, 16, 63), (0, 64, np.inf), (1, 10, 100), (1, 101, np.inf))
_CALENDAR_PERIODS = (4, 7, 12, 24, 48, 52, 96, 144, 168, 288, 336, 364, 365, 672)
_PERIODS, _BASES = len(_SEARCHES), len(_SEARCHES) * _AVERAGES
_FIT_LAGS = (1, 5, 27)
_SPREAD_LAGS = (1, 2, 3, 4, 8, 16, 32, 64)
_MEMORIES = (2, 5, 12, 32, 128)  # Of the levels, the slopes and the season's amplitudes.
_SUMMARY = 223  # The width of `_summary`.
_ANCHORS = 10  # Leads at which the network decides. It interpolates between them.
_STEP_WIDTH = 32
_TINY = 1e-3


class RelativeQuantiles(Quantiles):
    """Quantiles whose pinball loss is relative to their own width, as a log-likelihood is.

    Otherwise the noisiest series would drown out those that have the most to teach.
    """

    def loss(self, output: Output, y: jax.Array) -> jax.Array:
        quantiles = jax.lax.stop_gradient(self.parameters(output))
        width = quantiles[..., -2] - quantiles[..., 1] + 0.02 * output.std
        # A calibrated forecast's pinball loss is about a tenth of its 80% interval.
        return super().loss(output, y) / width + jnp.log(width / output.std) / 10


class _Seasons(NamedTuple):
    """What a window's earlier cycles say. Each field has the rows as its first axis."""

    past: jax.Array  # (_BASES, _RECENT): each step's averages of the cycles before it.
    future: jax.Array  # (_BASES, horizon)
    spread: jax.Array  # (_PERIODS, horizon): the log of how much the cycles differ at that step.
    gram: jax.Array  # (lags, _BASES + 1, _BASES + 1): of the changes in `past` and in the history.
    evidence: jax.Array  # Features of how well each average has done.


class Cycles(ForecastNet):
    """Averages of earlier cycles and smoothed levels, which an MLP weighs and corrects.

    It is made to be pretrained with little compute, and so is told no season:

    1. Autocorrelation finds five likely periods in the window.
    2. A ridge regression within the window, whose prior is learnt, mixes the averages of earlier
       cycles at those periods into one season.
    3. An MLP reads what the season leaves. For each lead it chooses a level, a slope and a scale.
    4. A small layer corrects each step, and gives its quantiles.

    Args:
        width: Of the MLP.
        depth: Its residual blocks.
    """

    default_head = RelativeQuantiles()
    train_defaults: ClassVar[Mapping[str, Any]] = {"lr": 2e-3, "batch_size": 64}
    exact_target = True

    def __init__(
        self, spec: ForecastSpec, *, width: int = 256, depth: int = 4, rngs: nnx.Rngs
    ) -> None:
        self.spec = spec
        lags, memories = len(_FIT_LAGS), len(_MEMORIES)
        self.judge = dense(lags * (2 * _BASES + 1) + 3 * _PERIODS + 1, width, rngs)
        self.prior = dense(width, 2 * _BASES + lags, rngs, gain=0)
        self.embed = dense(_SUMMARY + width, width, rngs)
        self.blocks = nnx.List([_Block(width, rngs) for _ in range(depth)])
        self.gate_sizes = (memories + 2, memories, memories + 1, 4)
        self.gates = dense(width, _ANCHORS * sum(self.gate_sizes), rngs, gain=0)
        self.decode = dense(width, _ANCHORS * _STEP_WIDTH, rngs)
        self.step = dense(2 * _PERIODS + 4, _STEP_WIDTH, rngs)
        self.output = dense(_STEP_WIDTH, spec.outputs + 2, rngs, gain=0)

    def __call__(self, window: Window) -> Scaled:
        horizon, rows = self.spec.horizon, len(window.target)
        padding = ((0, 0), (max(_RECENT - self.spec.history, -self.spec.history % 32), 0))
        history = jnp.pad(window.target, padding).astype(jnp.float32)
        observed = jnp.pad(window.observed, padding).astype(jnp.float32)
        x, seen, zero = history[:, -_RECENT:], observed[:, -_RECENT:], window.zero[:, None]

        seasons = jax.vmap(functools.partial(_seasons, horizon=horizon))(history, observed)
        judged = jax.nn.relu(self.judge(seasons.evidence))
        weights = _ridge(seasons.gram, self.prior(judged).astype(jnp.float32))
        explained = _exact("rb,rbt->rt", weights, seasons.past)
        season = _exact("rb,rbh->rh", weights, seasons.future)
        season_mean = season.mean(1, keepdims=True)

        rest = (x - explained) * seen
        levels, slopes = _levels(rest, seen), _slopes(rest, seen)
        amplitudes = jax.lax.stop_gradient(_amplitudes(rest, explained, seen))
        spreads = jax.lax.stop_gradient(_spreads(rest, seen))
        unit = spreads[:, :4].mean(1, keepdims=True)
        last = _levels(x, seen)[:, :1]
        floor = jnp.where(seen > 0, x, last).min(1, keepdims=True)
        sizes = [levels[:, 1:] - levels[:, :1], 4 * slopes, levels[:, :1]]
        sizes += [last - zero, last - floor, floor - zero]
        features = [
            *_shapes((rest - levels[:, :1]) * seen / unit, seen),
            _squash((x - last) * seen / unit)[:, -16:],
            _squash(jnp.hstack(sizes) / unit),
            *_overview(history, seen, x <= floor),
            jnp.log(spreads / unit),
            jnp.hstack([_log(unit), _squash(zero), last]),
            4 * amplitudes,
            weights.reshape(rows, _PERIODS, _AVERAGES).sum(-1),
        ]
        hidden = self.embed(jnp.hstack([jax.lax.stop_gradient(jnp.hstack(features)), judged]))
        for block in self.blocks:
            hidden = block(hidden)
        hidden = _normalised(hidden)

        leads, shares = np.arange(1, horizon + 1, dtype=np.float32), _anchor_shares(horizon)
        gates = self.gates(hidden).astype(jnp.float32).reshape(rows, _ANCHORS, -1)
        of_level, of_slope, of_gain, others = jnp.split(
            gates, np.cumsum(self.gate_sizes[:-1]), axis=-1
        )
        # The last level is that of the whole window, whose mean is 0.
        levels = jnp.hstack([levels, _levels(rest - x, seen)[:, -1:]])
        chosen = [
            _exact("rak,rk->ra", jax.nn.softmax(of_level), levels),
            _exact("rak,rk->ra", of_slope / 4, slopes),
            _exact("rak,rk->ra", of_gain / 2, jnp.hstack([amplitudes, jnp.ones_like(unit)])),
        ]
        by_lead = jnp.concatenate([jnp.stack(chosen, axis=-1), others], axis=-1)
        by_lead = _exact("rak,ah->rkh", by_lead, shares)
        level, slope, gain, shift, wider, growth, sinking = jnp.unstack(by_lead, axis=1)
        rivals = seasons.future[:, _AVERAGES - 1 :: _AVERAGES] - season[:, None]
        rivals -= rivals.mean(-1, keepdims=True)
        loc = level + slope * leads + season + gain * (season - season_mean)
        persistence = jnp.log(spreads[:, 5:6] / unit)
        log_scale = jnp.log(unit) + wider + (growth + np.log(leads) / 4) * persistence

        scale = jax.lax.stop_gradient(jnp.exp(log_scale.clip(-8, 6)))
        places = jnp.stack([loc - floor, loc - zero, loc - last, season], axis=1)
        places = jax.lax.stop_gradient(jnp.concatenate([places, rivals], axis=1))
        places = _squash(places / scale[:, None])
        per_step = jnp.concatenate([places, seasons.spread], axis=1).mT
        decoded = jnp.einsum("raw,ah->rhw", self.decode(hidden).reshape(rows, _ANCHORS, -1), shares)
        outputs = self.output(jax.nn.relu(decoded + self.step(per_step)))
        loc += scale * (shift + outputs[..., 0])
        # Series that are mostly at their floor, as sparse counts are, need it exactly.
        loc += jax.nn.sigmoid(2 * (outputs[..., -2] + sinking) - 4) * (floor - loc)
        scale = jnp.exp((log_scale + outputs[..., -1]).clip(-8, 6))
        return Scaled(outputs[..., :-2].at[..., 0].set(0), loc, scale)


class _Block(nnx.Module):
    """A residual layer with a gated unit (SwiGLU)."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.up, self.down = dense(width, 2 * width, rngs, gain=1.7), dense(width, width, rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        gate, value = jnp.split(self.up(_normalised(hidden)), 2, axis=-1)
        return hidden + self.down(jax.nn.silu(gate) * value)


def _seasons(x: jax.Array, seen: jax.Array, horizon: int) -> _Seasons:
    """Return what the earlier cycles of one history say. Nothing here is learnt."""
    periods, correlations = _find_periods(x, seen)
    of_a_period = functools.partial(_average_cycles, x, seen, horizon)
    past, future, spread = jax.vmap(of_a_period)(periods)
    past, future = past.reshape(_BASES, -1), future.reshape(_BASES, -1)

    # Changes are compared, not values, so that a trend is not taken for a season.
    changes, pairs = _changes(jnp.vstack([past, x[-_RECENT:]]), seen[None, -_RECENT:], _FIT_LAGS)
    own = jnp.abs(changes[:, -1:])
    size = own.sum(-1, keepdims=True) / (pairs.sum(-1, keepdims=True) + _TINY) + _TINY
    changes *= _recency(_RECENT) * jax.lax.rsqrt(size**2 + own**2 / 16)
    gram = _exact("lat,lbt->lab", changes, changes)

    squares = jnp.diagonal(gram, axis1=1, axis2=2) + 1
    evidence = [
        2 * gram[:, -1, :-1] * jax.lax.rsqrt(squares[:, :-1] * squares[:, -1:]),
        _log(squares[:, :-1] / squares[:, -1:]),
        _log(size),
        _log(periods) - 2,
        2 * correlations.clip(-1, 1),
        jnp.tanh(seen.sum() / periods / 4),
        _log(seen.sum()) - 2,
    ]
    return _Seasons(past, future, spread, gram, jnp.concatenate(evidence, axis=None))


def _find_periods(x: jax.Array, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the best period of each search, and the autocorrelation at its multiples."""
    length, span = len(x), len(x) - seen.argmax()
    changes, pairs = _changes(x, seen, _SEARCH_LAGS)
    count = pairs.sum(1, keepdims=True) + _TINY
    changes = (changes - changes.sum(1, keepdims=True) / count) * pairs
    changes = _squash(changes / (2 * jnp.abs(changes).sum(1, keepdims=True) / count + 1e-6))
    spectrum = jnp.fft.rfft(changes, 2 * length)
    products = jnp.fft.irfft(spectrum.real**2 + spectrum.imag**2)[:, :length]
    overlap = jnp.maximum(1 - np.arange(length, dtype=np.float32) / span, 0)

    periods = np.arange(1, length // 2 + 1)
    by_lag = jnp.vstack([products / (products[:, :1] + _TINY), overlap])
    by_lag = jnp.pad(by_lag, ((0, 0), (0, _CYCLES * length)))
    sums = sum(0.8**age * by_lag[:, :: age + 1][:, 1 : len(periods) + 1] for age in range(_CYCLES))
    overlaps = sums[-1] + _TINY
    correlations = sums[:-1] / overlaps

    # Few cycles make a noisy average, and an unusual period needs more proof.
    cycles = jnp.clip(span / periods - 1, 0.1, _CYCLES)
    doubt = 1.5 * ~np.isin(periods, _CALENDAR_PERIODS) * jax.lax.rsqrt(count * overlaps)
    errors = (1.02 - correlations) * (1 + 0.3 / cycles + doubt)
    errors = jnp.where(1.3 * periods < span, errors, 1e6)
    lags = np.array([lag for lag, _, _ in _SEARCHES])
    is_sought = np.array([(low <= periods) & (periods <= high) for _, low, high in _SEARCHES])
    best = jnp.where(is_sought, errors[lags], np.inf).argmin(1)
    return best + 1, correlations[lags, best]


def _average_cycles(
    x: jax.Array, seen: jax.Array, horizon: int, period: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the fields `past`, `future` and `spread` of `_Seasons`, for one period."""
    length, steps = len(x), _RECENT + horizon
    running = jnp.pad(jnp.stack([x, seen]).cumsum(1), ((0, 0), (length, 0)))
    cycle_ago = jax.lax.dynamic_slice_in_dim(running, length - period, length, axis=1)
    total, count = running[:, length:] - cycle_ago
    level = total / jnp.maximum(count, 1)  # The mean of the cycle that ends at each step.
    first = jnp.minimum(seen.argmax() + period, length) - 1
    level = jnp.where(np.arange(length) < first, level[first], level)

    swings = jnp.pad(
        jnp.where(seen > 0, x - level, np.nan), (steps, horizon), constant_values=np.nan
    )
    ages = np.arange(_CYCLES)
    starts = jnp.maximum(length + horizon - period * (ages + 1), 0)
    earlier = jax.vmap(lambda start: jax.lax.dynamic_slice(swings, [start], [steps]))(starts)
    known = ~jnp.isnan(earlier)
    earlier = jnp.where(known, earlier, 0)

    def mean(values: jax.Array, weights: jax.Array) -> jax.Array:
        return sum(values * weights) / (sum(weights) + 1e-20)

    misses = jnp.abs(earlier - mean(earlier, known))
    spread = mean(misses, known)
    trusts = (
        0.02 ** ages[:, None],
        0.65 ** ages[:, None],
        1 / (1 + (2 * misses / (spread + 1e-6)) ** 2),
    )
    averages = jnp.stack([mean(earlier, known * trust) for trust in trusts])
    ahead = _RECENT + np.arange(horizon) % period
    typical = spread[ahead].mean()
    log_spread = jnp.log((spread[ahead] + 0.1 * typical + _TINY) / (1.1 * typical + _TINY))
    return averages[:, :_RECENT], averages[:, ahead], log_spread


def _ridge(gram: jax.Array, prior: jax.Array) -> jax.Array:
    """Return the averages' weights. `prior` has their centres and penalties, and each lag's say."""
    centre, penalty, say = jnp.split(prior, [_BASES, 2 * _BASES], axis=1)
    gram = _exact("rl,rlab->rab", jax.nn.softmax(2 * say), gram)
    squares, products = gram[:, :-1, :-1], gram[:, :-1, -1]
    # The second term keeps equal averages from making the matrix singular in float32.
    penalty = 30 * jnp.exp(6 * jnp.tanh(penalty / 3)) + _TINY * squares.diagonal(axis1=1, axis2=2)
    squares += penalty[..., None] * np.eye(_BASES, dtype=np.float32)
    return jnp.linalg.solve(squares, (products + penalty * centre / 4)[..., None])[..., 0]


def _levels(x: jax.Array, seen: jax.Array) -> jax.Array:
    """Return the last value, and a smoothed level for each of `_MEMORIES`."""
    ages = np.arange(_RECENT, 0, -1.0)[:, None]
    last = ages**-8  # It picks the last value, however long ago that was.
    weights = np.hstack([last, last + np.exp(-ages / _MEMORIES)])
    return _filter(x * seen, weights) / (_filter(seen, weights) + 1e-24)


def _slopes(x: jax.Array, seen: jax.Array) -> jax.Array:
    (changes,), (pairs,) = _changes(x, seen, [1])
    ages = np.arange(_RECENT, 0, -1.0)[:, None] / _MEMORIES
    weights = ages * np.exp(-ages)
    return _filter(changes, weights) / (_filter(pairs, weights) + 0.1)


def _amplitudes(rest: jax.Array, season: jax.Array, seen: jax.Array) -> jax.Array:
    """Return by what share the season has lately been larger than expected."""
    changes, _ = _changes(jnp.stack([rest, season]), seen[None], [1])
    rest, season = changes[0]
    weights = np.stack([_recency(2 * memory) for memory in _MEMORIES], axis=1)
    return _filter(rest * season, weights) / (_filter(season**2 + rest**2, weights) + _TINY**2)


def _spreads(x: jax.Array, seen: jax.Array) -> jax.Array:
    """Return the mean size of recent changes over each of `_SPREAD_LAGS`."""
    changes, pairs = _changes(x, seen, _SPREAD_LAGS)
    totals, counts = (_exact("lrt,t->rl", each, _recency(64)) for each in (abs(changes), pairs))
    usual = (totals.sum(1, keepdims=True) + _TINY) / (counts.sum(1, keepdims=True) + _TINY)
    return (totals + 0.02 * usual) / (counts + 0.02) + _TINY


def _shapes(x: jax.Array, seen: jax.Array) -> list[jax.Array]:
    """Return values and the sizes of their changes, in less detail the older they are."""
    (changes,), _ = _changes(x, seen, [1])
    values = [x[:, -32:], _pool(x[:, -96:], 24), _pool(x, 16)]
    sizes = [_pool(abs(changes), 16), _pool(abs(changes[:, -32:]), 8)]
    return [_squash(jnp.hstack([*values, *sizes])), _pool(_squash(changes), 4)]


def _overview(history: jax.Array, seen: jax.Array, is_lowest: jax.Array) -> list[jax.Array]:
    """Return the whole history's outline, its skew, its gaps, and its times at the floor."""
    skew = _squash(_pool(history[:, -_RECENT:] ** 3, 1))
    lowest = seen * is_lowest
    gaps = [_pool(seen, 16), seen[:, -8:]]
    return [_pool(history, 32), skew, *gaps, _pool(lowest, 8), _pool(lowest[:, -28:], 7)]


def _changes(x: jax.Array, seen: jax.Array, lags: Any) -> tuple[jax.Array, jax.Array]:
    """Return the changes over each lag, and where they are known. The lags are the first axis."""

    def delayed(values: jax.Array) -> jax.Array:
        others = [(0, 0)] * (values.ndim - 1)
        return jnp.stack([jnp.pad(values[..., :-lag], [*others, (lag, 0)]) for lag in lags])

    pairs = seen * delayed(seen)
    return pairs * (x - delayed(x)), pairs


def _anchor_shares(horizon: int) -> np.ndarray:
    """Return how each lead is shared between anchors that thin out, shape (_ANCHORS, horizon)."""
    places = np.log1p(np.arange(horizon) / 2)
    places *= (_ANCHORS - 1) / max(places[-1], 1)
    return np.maximum(1 - np.abs(places - np.arange(_ANCHORS)[:, None]), 0).astype(np.float32)


def _recency(memory: float) -> np.ndarray:
    return np.exp(np.arange(-_RECENT, 0, dtype=np.float32) / memory)


def _exact(subscripts: str, *arrays: Any) -> jax.Array:
    """An accelerator would otherwise round values by more than their changes."""
    return jnp.einsum(subscripts, *arrays, precision="highest")


def _filter(x: jax.Array, weights: np.ndarray) -> jax.Array:
    return _exact("rt,tk->rk", x, weights.astype(np.float32))


def _pool(x: jax.Array, parts: int) -> jax.Array:
    return x.reshape(len(x), parts, -1).mean(-1)


def _squash(x: jax.Array) -> jax.Array:
    """Return about `x` near 0, and never more than 4 in size."""
    return x * jax.lax.rsqrt(1 + jnp.abs(x) + x**2 / 16)


def _log(x: jax.Array) -> jax.Array:
    return jnp.log(x + _TINY) / 2


def _normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)
