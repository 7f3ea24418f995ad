"""The exported program, from raw values to quantiles. It follows `_predict/_predictors.py`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain._base import InputError
from jaxtrain.forecast._export import _histories
from jaxtrain.forecast._export._dates import dated_features
from jaxtrain.forecast._features._covariates import Columns
from jaxtrain.forecast._model._batch import Batch, Features
from jaxtrain.forecast._model._config import ForecasterConfig, head_name
from jaxtrain.forecast._predict._network import Member, NetworkPredictor
from jaxtrain.forecast._predict._ridge import MIDDLE, Ridge
from jaxtrain.forecast._transforms._new_items import NewItems
from jaxtrain.forecast._transforms._slow_sellers import SlowSellers
from jaxtrain.forecast._transforms._support import Support
from jaxtrain.zoo import Head


def forecast(
    network: NetworkPredictor,
    levels: np.ndarray,
    keeps_outliers: bool,
    values: jax.Array,
    times: jax.Array | None = None,
) -> jax.Array:
    """Return shape (series, horizon, levels). `jax_export` describes the arguments."""
    config = network.config
    # However few steps are given, there is then a whole window and a whole season to slice.
    before = (0, 0), (max(config.spec.history, config.spec.season), 0)
    values = jnp.pad(values, before, constant_values=np.nan)
    times = None if times is None else jnp.pad(times, before)

    last, movement = values[:, -1:], jax.vmap(_histories.movement)(values)[:, None]
    largest = jnp.nanmax(jnp.abs(values), 1, keepdims=True)
    unit = jnp.where(movement > 0, movement, jnp.where(largest > 0, largest, 1))
    batch = _batch(config, values - last, times, last, unit)
    changes, needed = (values - last) / unit, np.append(levels, MIDDLE)
    each = [_of_member(config, x, batch, changes, needed) for x in network.members]
    quantiles, middle = jnp.split(sum(each) / len(each), [len(levels)], axis=-1)
    calibration = network.members[0].calibration
    if calibration is not None and calibration.ridge:
        ridge = Ridge(**calibration.ridge)
        lagged = changes[:, -config.context :][:, config.context - np.array(ridge.lags)]
        with jax.default_matmul_precision("highest"):
            quantiles += ridge.shifts(lagged, last / unit, middle)[..., None]
    quantiles = last[..., None] + movement[..., None] * quantiles

    is_refused = jnp.isnan(values[:, -1]) | jnp.isinf(values).any(1)
    if not keeps_outliers:
        is_refused |= jax.vmap(_histories.may_have_outliers)(values)
    for transform in reversed(config.transforms):
        if isinstance(transform, Support):
            quantiles = _supported(transform, values, quantiles)
        elif isinstance(transform, NewItems):
            is_refused |= jax.vmap(_histories.is_new)(values)
        elif isinstance(transform, SlowSellers) and transform.share:
            is_refused |= jax.vmap(_histories.is_mostly_zero)(values)
    return jnp.where(is_refused[:, None, None], np.nan, quantiles)


def _batch(
    config: ForecasterConfig, changes: jax.Array, times: Any, last: jax.Array, unit: jax.Array
) -> Batch:
    """Return what `PredictionWindows.batch` does. `changes` are the values less the last one."""
    rows, history = changes.shape[0], config.spec.history
    steps = history + config.horizon

    def no_columns(*shape: int) -> Columns:
        return Columns(*(jnp.zeros((rows, *shape, 0), kind) for kind in (np.float32, np.int32)))

    calendar, profile = jnp.zeros((rows, steps, 0), np.int8), None
    if config.calendar:
        calendar, profile = jax.vmap(lambda *row: dated_features(config, *row))(changes, times)
    return Batch(
        history=changes[:, -history:] / unit,
        future=None,
        movement=jnp.ones(rows, np.float32),
        zero=(-last / unit)[:, 0],
        unit=unit[:, 0].clip(1e-30, 1e30),
        std=None,
        features=Features(calendar, no_columns(steps), no_columns(history), no_columns(), profile),
    )


def _of_member(
    config: ForecasterConfig, member: Member, batch: Batch, values: jax.Array, levels: np.ndarray
) -> jax.Array:
    """Return what `NetworkPredictor.quantiles_of` does. `values` are in window units too."""
    wrapper, calibration = nnx.clone(member.model.module), member.calibration
    wrapper.eval()
    quantiles = _of_parameters(config.head, member, wrapper.parameters(batch), levels)
    if calibration is not None and calibration.naive_share:
        naive = jax.vmap(lambda row: _histories.seasonal_naive(row, config.spec, levels))(values)
        quantiles += calibration.naive_share * (naive - quantiles)
    return quantiles


def _of_parameters(head: Head, member: Member, parameters: Any, levels: np.ndarray) -> Any:
    try:
        with jax.default_matmul_precision("highest"):
            if member.calibration is None:
                return head.quantiles(parameters, levels)
            return member.calibration.quantiles(head, parameters, levels)
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"The {head_name(head)} head can't be exported, since it needs NumPy or SciPy for its "
            "quantiles. Train with another head, or write its quantiles() for JAX's arrays too."
        ) from error


def _supported(support: Support, values: jax.Array, quantiles: jax.Array) -> jax.Array:
    """Round and clip as `support` does."""
    lowest = jnp.nanmin(values, 1) if support.non_negative else jnp.full(values.shape[0], -np.inf)
    if support.exact_zeros:
        has_returns = (values < 0).any() & jax.vmap(_histories.is_sales_with_zeros)(values)
        lowest = jnp.where(has_returns, 0, lowest)
    lowest = lowest[:, None, None]
    if support.counts:
        quantiles = quantiles.round()
    quantiles = jnp.where(lowest >= 0, jnp.maximum(quantiles, 0), quantiles)
    if support.exact_zeros:
        least_sale = jnp.nanmin(jnp.where(values > 0, values, np.nan), 1)[:, None, None]
        quantiles = jnp.where((lowest == 0) & (jnp.abs(quantiles) < least_sale / 2), 0, quantiles)
    return quantiles
