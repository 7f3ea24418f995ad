"""Small series, and a small network that trains on them in a moment."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import nnx

import jaxtrain as jt
from jaxtrain._run import Learnt
from jaxtrain.forecast import check_options, read_for_training
from jaxtrain.forecast._train._from_scratch import configured
from jaxtrain.forecast._train._job import Job

QUICK = {"epochs": 2, "steps_per_epoch": 5, "batch_size": 16, "devices": 1, "progress": False}
LINEAR = QUICK | {"model": "series:Linear", "context": 14, "horizon": 7, "refit": False, "ema": 0}
MIXER = LINEAR | {"model": "series:Mixer"}
DECILES = [f"q0.{level}" for level in range(1, 10)]


class Linear(jt.zoo.ForecastNet):
    """Linear in the history, and in each step's known covariates."""

    covariates = ("known", "past", "static")

    def __init__(self, spec, *, rngs):
        self.spec = spec
        seen = spec.context * (1 + spec.past) + spec.static
        self.history = nnx.Linear(seen, spec.horizon * spec.outputs, rngs=rngs)
        self.known = nnx.Linear(spec.known, spec.outputs, rngs=rngs) if spec.known else None

    def __call__(self, window):
        rows = len(window.target)
        seen = jnp.hstack([window.target, window.past.reshape(rows, -1), window.static])
        outputs = self.history(seen).reshape(rows, self.spec.horizon, -1)
        return (
            outputs + self.known(window.known[:, -self.spec.horizon :]) if self.known else outputs
        )


class Bins(jt.zoo.Point):
    """A head with a field, which a stored run names. It mixes a few fixed values."""

    outputs = 3

    def __init__(self, centres):
        self.centres = centres

    def value(self, output):
        return output.loc + output.scale * (nnx.softmax(output.outputs) @ self.centres)


class Copier(jt.zoo.ForecastNet):
    """Forecasts each series as the last scaled value of the slot before it. It learns nothing."""

    multivariate = True
    default_head = "normal"
    covariates = ("static",)

    def __init__(self, spec, *, rngs):
        self.spec, self.spread = spec, nnx.Param(jnp.zeros(()))

    def __call__(self, window):
        last = jnp.roll(window.target[..., -1], 1, axis=1)
        outputs = jnp.stack([last, jnp.full_like(last, self.spread[...])], axis=-1)
        return jnp.repeat(outputs[:, :, None], self.spec.horizon, axis=2)


class Mixer(jt.zoo.ForecastNet):
    """Linear in all that it is given of all the series of a group."""

    multivariate = True
    covariates = ("known", "calendar", "past", "static")

    def __init__(self, spec, *, rngs):
        ahead = (spec.history + spec.horizon) * (spec.known + spec.calendar)
        seen = spec.history * (2 + spec.past) + 1 + ahead + spec.static
        self.shape = spec.series, spec.horizon, spec.outputs
        self.layer = jt.layers.dense(spec.series * seen, math.prod(self.shape), rngs)

    def __call__(self, window):
        rows = len(window.target)
        fields = window._replace(zero=jnp.tanh(window.zero))
        seen = jnp.hstack([field.reshape(rows, -1) for field in fields])
        return self.layer(seen).reshape(rows, *self.shape)


def weekly_sales(names=("a", "b", "c"), days=120, noise=0.5, seed=0):
    """A long frame of daily series, each with its own level and weekly pattern."""
    rng = np.random.default_rng(seed)
    return pd.concat(
        [
            pd.DataFrame(
                {
                    "unique_id": name,
                    "ds": pd.date_range("2024-01-01", periods=days),
                    "y": rng.uniform(50, 100)
                    + np.resize(rng.normal(0, 10, 7), days)
                    + rng.normal(0, noise, days),
                }
            )
            for name in names
        ],
        ignore_index=True,
    )


def with_promotions(frame, seed=0):
    """Add a known `promo` that lifts sales by 30, a past `visits` and a static `region`."""
    rng = np.random.default_rng(seed)
    promo = rng.random(len(frame)) < 0.2
    return frame.assign(
        y=frame["y"] + 30 * promo,
        promo=np.where(promo, "on", "off"),
        visits=rng.normal(size=len(frame)),
        region=frame["unique_id"].map(lambda name: "north" if name < "b" else "south"),
    )


def split(frame, steps):
    """Return all but the last steps of each series, and those steps."""
    last = frame.groupby("unique_id").cumcount(ascending=False) < steps
    return frame[~last], frame[last]


def set_up(data, **keywords):
    """Return the series as `jt.forecast.train` would prepare them, and its configuration."""
    options = check_options({"progress": False} | keywords, None)
    return configured(read_for_training(data, options), Job(options, None, {}, Learnt()))
