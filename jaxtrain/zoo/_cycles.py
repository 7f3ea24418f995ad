"""A small network to pretrain, which finds each window's periods for itself."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.layers import dense
from jaxtrain.zoo import ForecastNet, ForecastSpec, RelativeQuantiles, Scaled, Window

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
_GATES = (len(_MEMORIES) + 2, len(_MEMORIES), len(_MEMORIES) + 1, 4)
_OUTLINE = 32  # The MLP sees the whole history as so many means.
_SUMMARY = 223  # The width of `_summary`.
_ANCHORS = 10  # Leads at which the network decides. It interpolates between them.
_STEP_WIDTH = 32
_TINY = 1e-3


class _Cycles(NamedTuple):
    """What a window's earlier cycles say. Each field has the rows as its first axis."""

    past: jax.Array  # (_BASES, _RECENT): each step's averages of the cycles before it.
    future: jax.Array  # (_BASES, horizon)
    spread: jax.Array  # (_PERIODS, horizon): the log of how much the cycles differ at that step.
    gram: jax.Array  # (lags, _BASES + 1, _BASES + 1): of the changes in `past` and in the history.
    evidence: jax.Array  # Features of how well each average has done.


class _Parts(NamedTuple):
    """A window's season, and statistics of the rest. Each field has shape (rows, something)."""

    season: jax.Array  # Over the horizon.
    rest: jax.Array  # The recent history less its season.
    levels: jax.Array  # The last value of the rest, and one level for each of `_MEMORIES`.
    usual_level: jax.Array  # The one that takes the forecast back to the whole history's mean.
    slopes: jax.Array
    amplitudes: jax.Array
    spreads: jax.Array
    unit: jax.Array  # The size of the rest's changes over a few steps.
    last: jax.Array  # The history's last value.
    floor: jax.Array  # Its lowest recent one.


class _Draft(NamedTuple):
    """A first forecast, and changes that wait for the last layer. Each is (rows, horizon)."""

    loc: jax.Array
    log_scale: jax.Array
    shift: jax.Array  # In units of the scale.
    sinking: jax.Array  # A logit of how far `loc` goes towards the floor.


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
        lags = len(_FIT_LAGS)
        self.judge = dense(lags * (2 * _BASES + 1) + 3 * _PERIODS + 1, width, rngs)
        self.prior = dense(width, 2 * _BASES + lags, rngs, gain=0)
        self.embed = dense(_SUMMARY + width, width, rngs)
        self.blocks = nnx.List([_Block(width, rngs) for _ in range(depth)])
        self.gates = dense(width, _ANCHORS * sum(_GATES), rngs, gain=0)
        self.decode = dense(width, _ANCHORS * _STEP_WIDTH, rngs)
        self.step = dense(2 * _PERIODS + 4, _STEP_WIDTH, rngs)
        self.output = dense(_STEP_WIDTH, spec.outputs + 2, rngs, gain=0)

    def __call__(self, window: Window) -> Scaled:
        lacking = max(_RECENT - self.spec.history, -self.spec.history % _OUTLINE)
        history = jnp.pad(window.target, ((0, 0), (lacking, 0))).astype(jnp.float32)
        observed = jnp.pad(window.observed, ((0, 0), (lacking, 0))).astype(jnp.float32)
        seen, zero = observed[:, -_RECENT:], window.zero[:, None]

        cycles = jax.vmap(functools.partial(_cycles, horizon=self.spec.horizon))(history, observed)
        judged = jax.nn.relu(self.judge(cycles.evidence))
        weights = _ridge(cycles.gram, self.prior(judged).astype(jnp.float32))
        parts = _decompose(history[:, -_RECENT:], seen, cycles, weights)

        summary = jax.lax.stop_gradient(_summary(parts, history, seen, zero, weights))
        hidden = self.embed(jnp.hstack([summary, judged]))
        for block in self.blocks:
            hidden = block(hidden)
        hidden = _normalised(hidden)
        return self._correct(self._draft(hidden, parts), hidden, parts, cycles, zero)

    def _draft(self, hidden: jax.Array, parts: _Parts) -> _Draft:
        """Choose a level, a slope, the season's amplitude and a scale for each lead."""
        gates = self.gates(hidden).astype(jnp.float32).reshape(hidden.shape[0], _ANCHORS, -1)
        edges = np.cumsum(_GATES[:-1])
        of_level, of_slope, of_gain, others = jnp.split(gates, edges, axis=-1)
        levels = jnp.hstack([parts.levels, parts.usual_level])
        gains = jnp.hstack([parts.amplitudes, jnp.ones_like(parts.unit)])
        chosen = [
            _exact("rak,rk->ra", jax.nn.softmax(of_level), levels),
            _exact("rak,rk->ra", of_slope / 4, parts.slopes),
            _exact("rak,rk->ra", of_gain / 2, gains),
        ]
        at_anchors = jnp.concatenate([jnp.stack(chosen, axis=-1), others], axis=-1)
        by_lead = _exact("rak,ah->rkh", at_anchors, _anchor_shares(self.spec.horizon))
        level, slope, gain, shift, wider, growth, sinking = jnp.unstack(by_lead, axis=1)

        leads = np.arange(1, self.spec.horizon + 1, dtype=np.float32)
        swing = parts.season - parts.season.mean(1, keepdims=True)
        loc = level + slope * leads + parts.season + gain * swing
        # The bands widen with the lead as much as long changes exceed short ones.
        persistence = jnp.log(parts.spreads[:, _SPREAD_LAGS.index(16), None] / parts.unit)
        log_scale = jnp.log(parts.unit) + wider + (growth + np.log(leads) / 4) * persistence
        return _Draft(loc, log_scale, shift, sinking)

    def _correct(
        self, draft: _Draft, hidden: jax.Array, parts: _Parts, cycles: _Cycles, zero: jax.Array
    ) -> Scaled:
        """Move and shape each step's forecast, given where it lies and what other cycles say."""
        loc, scale = draft.loc, jax.lax.stop_gradient(_scale(draft.log_scale))
        rivals = cycles.future[:, _AVERAGES - 1 :: _AVERAGES] - parts.season[:, None]
        rivals -= rivals.mean(-1, keepdims=True)
        places = jnp.stack([loc - parts.floor, loc - zero, loc - parts.last, parts.season], axis=1)
        places = jax.lax.stop_gradient(jnp.concatenate([places, rivals], axis=1))
        per_step = jnp.concatenate([_squash(places / scale[:, None]), cycles.spread], axis=1).mT
        decoded = self.decode(hidden).reshape(hidden.shape[0], _ANCHORS, -1)
        decoded = jnp.einsum("raw,ah->rhw", decoded, _anchor_shares(self.spec.horizon))
        outputs = self.output(jax.nn.relu(decoded + self.step(per_step)))

        loc += scale * (draft.shift + outputs[..., 0])
        # Series that are mostly at their floor, as sparse counts are, need it exactly.
        loc += jax.nn.sigmoid(2 * (outputs[..., -2] + draft.sinking) - 4) * (parts.floor - loc)
        scale = _scale(draft.log_scale + outputs[..., -1])
        return Scaled(outputs[..., :-2].at[..., 0].set(0), loc, scale)


class _Block(nnx.Module):
    """A residual layer with a gated unit (SwiGLU)."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.up, self.down = dense(width, 2 * width, rngs, gain=1.7), dense(width, width, rngs)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        gate, value = jnp.split(self.up(_normalised(hidden)), 2, axis=-1)
        return hidden + self.down(jax.nn.silu(gate) * value)


def _cycles(x: jax.Array, seen: jax.Array, horizon: int) -> _Cycles:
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
    return _Cycles(past, future, spread, gram, jnp.concatenate(evidence, axis=None))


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
    multiples = [by_lag[:, :: age + 1][:, 1 : len(periods) + 1] for age in range(_CYCLES)]
    sums = _total(0.8**age * each for age, each in enumerate(multiples))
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
    """Return the fields `past`, `future` and `spread` of `_Cycles`, for one period."""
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
    known = jnp.isfinite(earlier).astype(jnp.float32)
    earlier = jnp.where(known > 0, earlier, 0)

    def mean(values: jax.Array, weights: jax.Array) -> jax.Array:
        return _total(values * weights) / (_total(weights) + 1e-20)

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


def _decompose(x: jax.Array, seen: jax.Array, cycles: _Cycles, weights: jax.Array) -> _Parts:
    explained = _exact("rb,rbt->rt", weights, cycles.past)
    rest = (x - explained) * seen
    spreads = jax.lax.stop_gradient(_spreads(rest, seen))
    last = _levels(x, seen)[:, :1]
    return _Parts(
        season=_exact("rb,rbh->rh", weights, cycles.future),
        rest=rest,
        levels=_levels(rest, seen),
        usual_level=-_levels(explained, seen)[:, -1:],
        slopes=_slopes(rest, seen),
        amplitudes=jax.lax.stop_gradient(_amplitudes(rest, explained, seen)),
        spreads=spreads,
        unit=spreads[:, :4].mean(1, keepdims=True),
        last=last,
        floor=jnp.where(seen > 0, x, last).min(1, keepdims=True),
    )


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


def _summary(
    parts: _Parts, history: jax.Array, seen: jax.Array, zero: jax.Array, weights: jax.Array
) -> jax.Array:
    """Return what the MLP reads. It has the history in less detail the older it is."""
    x, level, unit = history[:, -_RECENT:], parts.levels[:, :1], parts.unit
    rest = (parts.rest - level) * seen / unit
    (changes,), _ = _changes(rest, seen, [1])
    values = [rest[:, -32:], _pool(rest[:, -96:], 24), _pool(rest, 16)]
    volatility = [_pool(abs(changes), 16), _pool(abs(changes[:, -32:]), 8)]
    distances = [parts.levels[:, 1:] - level, 4 * parts.slopes, level]
    distances += [parts.last - zero, parts.last - parts.floor, parts.floor - zero]
    at_floor = seen * (x <= parts.floor)
    features = [
        _squash(jnp.hstack([*values, *volatility])),
        _pool(_squash(changes), 4),
        _squash((x - parts.last) * seen / unit)[:, -16:],
        _squash(jnp.hstack(distances) / unit),
        _pool(history, _OUTLINE),
        _squash(_pool(x**3, 1)),
        _pool(seen, 16),
        seen[:, -8:],
        _pool(at_floor, 8),
        _pool(at_floor[:, -28:], 7),
        jnp.log(parts.spreads / unit),
        _log(unit),
        _squash(zero),
        parts.last,
        4 * parts.amplitudes,
        weights.reshape(-1, _PERIODS, _AVERAGES).sum(-1),
    ]
    return jnp.hstack(features)


def _changes(x: jax.Array, seen: jax.Array, lags: Sequence[int]) -> tuple[jax.Array, jax.Array]:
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


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    """On a CPU, a few additions are faster than a sum over an axis."""
    return functools.reduce(jnp.add, terms)


def _pool(x: jax.Array, parts: int) -> jax.Array:
    return x.reshape(x.shape[0], parts, -1).mean(-1)


def _squash(x: jax.Array) -> jax.Array:
    """Return about `x` near 0, and never more than 4 in size."""
    return x * jax.lax.rsqrt(1 + jnp.abs(x) + x**2 / 16)


def _scale(log_scale: jax.Array) -> jax.Array:
    return jnp.exp(log_scale.clip(-8, 6))


def _log(x: jax.Array) -> jax.Array:
    return jnp.log(x + _TINY) / 2


def _normalised(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)
