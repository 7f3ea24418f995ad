"""`jt.forecast.windows`: batches of scaled windows from any mix of data sets."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain._base import (
    InputError,
    check_count,
    check_limit,
    check_memory,
    check_number,
    check_seed,
)
from jaxtrain.data import Lazy, Rng, Stream, checksum, epoch_rng
from jaxtrain.forecast._model._wrapper import scaling_of
from jaxtrain.forecast._pretraining._corpus import (
    Corpus,
    Cut,
    Points,
    Pool,
    SyntheticPool,
    stored_corpus,
    synthetic_corpus,
)
from jaxtrain.forecast._pretraining._covariates import Covariates
from jaxtrain.forecast._pretraining._data_sets import (
    DataSet,
    covariates_of,
    data_sets_in,
    panels_of,
    refuse_covariates,
)
from jaxtrain.forecast._pretraining._synthetic import Synthetic
from jaxtrain.forecast._series._panel import Panel
from jaxtrain.forecast._series._statistics import movement
from jaxtrain.zoo import ForecastSpec, Window

_VALIDATION_WINDOWS = 2048
_VALIDATION_SEED = 0, 0  # No epoch has this number.
_SHORTENED_SYNTHETIC = 0.5
_SHORTEST_HISTORY = 4
_MOST_DRAWS, _MOST_AT_ONCE = 200, 1024
_BYTES_A_STEP = 64  # Of a window, while its batch is made.
_LARGEST = 1e30  # Of a scaled value, so that float32 holds it.


class WindowBatch(NamedTuple):
    """A batch of windows, each scaled by its own history as the forecaster scales it.

    Attributes:
        window: What a network is given, as a `jt.zoo.Window`.
        future: The steps to forecast on the window's scale, shape (rows, horizon). 0 where missing.
        mask: 1 where `future` has a value, and otherwise 0.
        loc: Shape (rows, 1). A scaled value `x` is `loc + scale * x` in the data's units.
        scale: Shape (rows, 1). These two are float64 until JAX is given them.
        source: Which data set each row is from, shape (rows,).

    Examples:
        >>> batches = jt.forecast.windows(1e9 + np.arange(50.0), horizon=1, context=8)
        >>> batch = next(iter(batches))
        >>> steps = batch.unscale(batch.future) - batch.unscale(batch.window.target[:, -1:])
        >>> bool(np.allclose(steps, 1, atol=1e-4))
        True
    """

    window: Window
    future: Any
    mask: Any
    loc: Any
    scale: Any
    source: Any

    def unscale(self, values: Any) -> np.ndarray:
        """Return values of shape (rows, ...) in the data's units, in float64, on the host."""
        values = np.asarray(values, float)
        shape = (-1, *[1] * (values.ndim - 1))
        loc, scale = (np.asarray(x, float).reshape(shape) for x in (self.loc, self.scale))
        return loc + scale * values


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Windows(Stream):
    """What `windows` returns. Give it to `jt.fit`, or iterate over it for an epoch of batches.

    Attributes:
        spec: The sizes to build a network for, with one output a step.
        valid: The validation batches, which are the same at each pass. None without `validation`.
        data: For each data set, a dict with its `name`, `source` number, `weight` and size.

    Examples:
        >>> sales = np.arange(100.0) % 7
        >>> batches = jt.forecast.windows(sales, horizon=4, context=16, validation=8)
        >>> len(batches), batches.spec.history, batches.data[0]["points"]
        (100, 16, 100)
        >>> next(iter(batches.valid)).future.shape
        (128, 4)
    """

    spec: ForecastSpec
    valid: "Windows | None" = None
    data: list[dict[str, Any]]
    _passes: Iterator[Rng]

    def __len__(self) -> int:
        return self.steps or 0

    def __iter__(self) -> Iterator[WindowBatch]:
        return (batch.take(np.arange(batch.rows)) for batch in self.batches(next(self._passes)))


def windows(
    sources: Any,
    *,
    horizon: int,
    context: int,
    batch_size: int = 128,
    weights: Sequence[float] | None = None,
    validation: int | None = None,
    steps_per_epoch: int = 100,
    shorten: float = 0.0,
    seed: int = 0,
    **columns: Any,
) -> Windows:
    """Return random windows of some data sets, as batches for `jt.fit` or for a loop of your own.

    Each batch is a `WindowBatch`. Large Parquet and Arrow files are never in memory at once.

    Args:
        sources: A data set, or a list of them. Each is anything that `train` reads, a `DataSet`
            with its own options, or `synthetic()`. A list of nothing but series is one data set.
        horizon: Steps to forecast.
        context: Steps of history. A series that has fewer is missing before its start.
        batch_size: Windows in a batch.
        weights: How often each data set is drawn from. By default, as the square root of its
            number of windows. A synthetic one then has the mean of the others' weights.
        validation: Hold out so many steps at the end of each series, for the result's `valid`.
        steps_per_epoch: Batches in an epoch. Each epoch has new ones.
        shorten: The share of histories that lose their start, so that a network learns short ones
            too. At least half of the synthetic ones do.
        seed: Seeds a loop of your own. `jt.fit` uses its own seed.
        **columns: How to read each data set, such as `id`, `time` and `target`. A lone data set
            may have `known`, `past` and `static` covariates, and is then read whole.

    Examples:
        >>> sales = np.arange(100.0) % 7
        >>> batches = jt.forecast.windows([sales, jt.forecast.synthetic()], horizon=4, context=16)
        >>> def objective(net, batch):
        ...     errors = net(batch.window.target) - batch.future
        ...     return jt.Loss(jnp.abs(errors), weights=batch.mask)
        >>> model = jt.Model("linear", nnx.Linear(16, 4, rngs=nnx.Rngs(0)))
        >>> jt.fit(model, objective, batches, steps=5, progress=False).status
        'finished'
    """
    check_seed(seed)
    sizes = Sizes(horizon, context, batch_size, steps_per_epoch, validation, shorten)
    return make_windows(data_sets_in(sources, columns), sizes, weights, seed)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Those arguments of `windows`."""

    horizon: int
    context: int
    batch_size: int
    steps_per_epoch: int
    validation: int | None
    shorten: float

    def __post_init__(self) -> None:
        check_count("horizon", self.horizon)
        check_count("context", self.context, 2)
        check_count("batch_size", self.batch_size)
        check_limit("steps_per_epoch", self.steps_per_epoch, 10**7)
        check_count("validation", 1 if self.validation is None else self.validation)
        check_number("shorten", self.shorten, 0, 1)
        size = _BYTES_A_STEP * self.batch_size * (self.context + self.horizon)
        check_memory(size, "A batch", "Give a smaller --batch-size, --context or --horizon.")


def make_windows(
    data_sets: list[DataSet | Synthetic],
    sizes: Sizes,
    weights: Sequence[float] | None,
    seed: int,
    watch: Callable[[Iterable[Panel]], Iterable[Panel]] = iter,
) -> Windows:
    """Read the data sets, but for those of weight 0. Their panels pass through `watch`."""
    given = _checked_weights(weights, len(data_sets))
    if len(data_sets) > 1:
        refuse_covariates(data_sets, "windows from several data sets")
    used = {index: x for index, x in enumerate(data_sets) if given is None or given[index]}
    corpora, covariates = _read(used, sizes, watch)
    odds = _usual_weights(corpora.values()) if given is None else given[given > 0]
    odds = odds / odds.sum()

    spec = ForecastSpec(context=sizes.context, horizon=sizes.horizon)
    data: list[dict[str, Any]] = []
    described: dict[str, Any] = vars(sizes) | {"data_set": {}}
    for (index, corpus), weight in zip(corpora.items(), odds.tolist(), strict=True):
        facts = corpus.facts | {"weight": weight}
        data.append({"name": corpus.train.name, "source": index} | facts)
        described["data_set"][str(index + 1)] = facts  # Without its name, so that it may move.
    if covariates:
        spec = dataclasses.replace(spec, **covariates.widths)
        described["covariates"] = checksum(covariates.features)

    def as_windows(mix: _Mix, valid: Windows | None) -> Windows:
        return Windows(
            batches=mix.epoch,
            example=lambda: next(mix.epoch(None)),
            batch_size=sizes.batch_size,
            steps=mix.sizes.steps_per_epoch,
            describe=lambda: described,
            spec=spec,
            valid=valid,
            data=data,
            _passes=map(functools.partial(epoch_rng, seed), itertools.count(1)),
        )

    valid = None
    if sizes.validation:
        steps = math.ceil(_VALIDATION_WINDOWS / sizes.batch_size)
        own_sizes = dataclasses.replace(sizes, steps_per_epoch=steps, shorten=0)
        held_out = {index: x.valid for index, x in corpora.items() if x.valid}
        valid = as_windows(_Mix(held_out, odds, own_sizes, covariates, is_fixed=True), None)
    pools = {index: x.train for index, x in corpora.items()}
    return as_windows(_Mix(pools, odds, sizes, covariates), valid)


def _read(
    data_sets: dict[int, DataSet | Synthetic],
    sizes: Sizes,
    watch: Callable[[Iterable[Panel]], Iterable[Panel]],
) -> tuple[dict[int, Corpus], Covariates | None]:
    corpora, points, covariates = {}, Points(), None
    for index, each in data_sets.items():
        if isinstance(each, Synthetic):
            corpora[index] = synthetic_corpus(each, sizes.validation)
            continue
        panels, name = watch(panels_of(each)), str(each.name)
        if covariates_of(each):
            panels = list(panels)
            covariates = Covariates.of(panels[0], sizes.validation)
        corpora[index] = stored_corpus(name, panels, points, sizes.horizon, sizes.validation)
    return corpora, covariates


def _checked_weights(weights: Any, count: int) -> np.ndarray | None:
    if weights is None:
        return None
    try:
        given = np.array(weights, float)
    except (TypeError, ValueError):
        raise InputError(f"weights must be a list of numbers; got {weights!r:.60}.") from None
    if given.shape != (count,):
        raise InputError(
            f"Give one weight for each of the {count} data sets; got {weights!r:.60}. A list of "
            "nothing but series is one data set, unless each is in a jt.forecast.DataSet."
        )
    if not (np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
        raise InputError(f"weights must be at least 0, and not all 0; got {weights!r:.60}.")
    return given


def _usual_weights(corpora: Iterable[Corpus]) -> np.ndarray:
    """In proportion, a large data set would drown the others. Equally, a small one is memorised."""
    roots = np.sqrt([corpus.windows or 0 for corpus in corpora])
    return np.where(roots > 0, roots, roots[roots > 0].mean() if roots.any() else 1)


@dataclasses.dataclass(frozen=True)
class _Mix:
    """The pools by their data sets' numbers, and how likely each is."""

    pools: dict[int, Pool]
    odds: np.ndarray
    sizes: Sizes
    covariates: Covariates | None
    is_fixed: bool = False  # Every epoch is the same.

    def epoch(self, rng: Rng) -> Iterator[Lazy]:
        """Each batch has a seed of its own, so a resume skips some without making them."""
        if rng is None or self.is_fixed:
            rng = epoch_rng(*_VALIDATION_SEED)
        for seed in rng.integers(2**63, size=self.sizes.steps_per_epoch):
            yield Lazy(self.sizes.batch_size, functools.partial(self._rows, seed))

    def _rows(self, seed: int, places: np.ndarray) -> WindowBatch:
        return jax.tree.map(lambda x: x[places], self._batch(np.random.default_rng(seed)))

    def _batch(self, rng: np.random.Generator) -> WindowBatch:
        pools, sizes = self.pools, self.sizes
        counts = rng.multinomial(sizes.batch_size, self.odds)
        pairs = zip(pools.values(), counts.tolist(), strict=True)
        cuts = [cut for pool, rows in pairs for cut in _usable(pool, rows, sizes, rng)]
        order = rng.permutation(sizes.batch_size)
        cut = Cut(*(np.concatenate(parts)[order] for parts in zip(*cuts, strict=True)))
        batch = _scaled(cut, np.repeat(list(pools), counts)[order].astype(np.int32))
        if self.covariates is None:
            return batch
        return batch._replace(window=self.covariates.added_to(batch.window, cut.origins))


def _scaled(cut: Cut, source: np.ndarray) -> WindowBatch:
    # In these units, squares of the values can neither overflow nor vanish.
    unit = cut.movement[:, None]
    scaling = scaling_of(cut.history / unit, np.ones(len(unit)))

    def scaled(values: np.ndarray) -> np.ndarray:
        return scaling.apply(values / unit).clip(-_LARGEST, _LARGEST).astype(np.float32)

    zero = scaled(np.zeros_like(unit))[:, 0]
    return WindowBatch(
        window=Window.of(scaled(cut.history), ~np.isnan(cut.history), zero, cut.future.shape[1]),
        future=scaled(cut.future),
        mask=(~np.isnan(cut.future)).astype(np.float32),
        loc=scaling.loc * unit,
        scale=scaling.scale * unit,
        source=source,
    )


def _usable(pool: Pool, rows: int, sizes: Sizes, rng: np.random.Generator) -> Iterator[Cut]:
    """Yield so many windows in all, whose history has a scale and whose future has a value."""
    share = sizes.shorten
    if isinstance(pool, SyntheticPool):
        share = max(share, _SHORTENED_SYNTHETIC)
    for attempt in range(_MOST_DRAWS):
        if not rows:
            return
        # A few spare ones usually save a second draw.
        count = rows + rows // 8 + min(2**attempt, _MOST_AT_ONCE)
        cut = _shortened(pool.draw(rng, count, sizes.context, sizes.horizon), share, rng)
        has_values = ~np.isnan(cut.history).all(1) & ~np.isnan(cut.future).all(1)
        kept = np.flatnonzero(has_values & (cut.movement > 0))[:rows]
        rows -= len(kept)
        yield Cut(*(part[kept] for part in cut))
    if rows:
        raise InputError(
            f"{pool.name} has hardly a window with values in both its context and its horizon. "
            "Check its --freq, give a longer --context, or leave it out."
        )


def _shortened(cut: Cut, share: float, rng: np.random.Generator) -> Cut:
    """Make some series start late. Each doubling of the history's length is equally likely."""
    rows, context = cut.history.shape
    chosen = np.flatnonzero(rng.random(rows) < share)
    shortest, longest = np.log([min(_SHORTEST_HISTORY, context), context])
    lengths = np.exp(rng.uniform(shortest, longest, len(chosen)))
    history, moves = cut.history.copy(), cut.movement.copy()
    is_kept = np.arange(context, 0, -1) <= np.round(lengths)[:, None]
    history[chosen] = np.where(is_kept, history[chosen], np.nan)
    moves[chosen] = movement(history[chosen])[:, -1]
    return cut._replace(history=history, movement=moves)
