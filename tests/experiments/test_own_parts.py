import importlib
import sys

import numpy as np
import optax
import pytest
from series import weekly_sales

import jaxtrain as jt
from jaxtrain.experiments import _own_parts
from jaxtrain.experiments._benchmark._entrants import enter
from jaxtrain.experiments._made_from import Survey

BRIEFLY = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 8, "devices": 1, "refit": False}
PARTS = """
import dataclasses, jax.numpy as jnp, jaxtrain as jt, optax

LION = optax.lion(1e-4)

@dataclasses.dataclass(frozen=True)
class Wide(jt.zoo.Normal):
    power: float = 2.0

    def loss(self, output, y):
        return jnp.abs(y - self.parameters(output)[..., 0]) ** self.power

@dataclasses.dataclass(frozen=True)
class Shift:
    def fit(self, panel):
        return self

    def apply(self, panel, origins=None):
        return panel.with_values(panel.values + 3), lambda values: values - 3

def count(forecasts):
    return {"mine": 7}
"""


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the module `own_parts`, and imports it afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source=PARTS):
        (tmp_path / "own_parts.py").write_text(source)
        sys.modules.pop("own_parts", None)
        importlib.invalidate_caches()
        return importlib.import_module("own_parts")

    yield write
    sys.modules.pop("own_parts", None)


def own_options(parts, rate=1e-4, **fields):
    own = {"head": parts.Wide(**fields), "transforms": [parts.Shift()]}
    return own | {"optimizer": optax.lion(rate), "evaluate": parts.count, "monitor": "val_mine"}


def test_an_entrant_trains_with_its_parts_and_is_then_reused(define, tmp_path):
    task = jt.experiments.make_task(weekly_sales(), tmp_path / "t", horizon=3)
    seen = []

    def run():
        model = {"model": "dlinear", **own_options(define()), **BRIEFLY}
        model["on_epoch"] = lambda record: seen.append(record["val_mine"])
        return jt.experiments.benchmark(task, model, workdir=tmp_path / "out", progress=False)

    first = run()
    label = "dlinear head=Wide(power=2.0) transforms=Shift optimizer=own evaluate=count monitor="
    assert first["model"][0].startswith(label)
    forecaster = jt.forecast.load(first["run"][0])
    assert np.isfinite(first["mase"][0]) and "Wide head" in repr(forecaster)
    assert type(forecaster.config.transforms[-1]).__name__ == "Shift"
    assert run().equals(first) and seen == [7]


def sources(model):
    """What decides whether a result is reused: the entrant as data, and the digests of its code."""
    _, (entrant,) = enter(model, {"forecasting"})
    spec = {"class": "benchmark-entrant", "kwargs": vars(entrant) | {"seed": 0}}
    task = {"model": spec, "dataset": {"class": "series", "kwargs": {"data": "none.csv"}}}
    return entrant, Survey().of([task], None, {})


@pytest.mark.parametrize(
    ("edit", "settings"),
    [
        (("** self.power", "** self.power / 2"), {}),
        (("values - 3", "values - 4"), {}),
        (('"mine": 7', '"mine": 8'), {}),
        (("", ""), {"power": 1.0}),
        (("", ""), {"rate": 1e-3}),
    ],
)
def test_a_result_is_made_anew_if_a_parts_code_or_fields_change(edit, settings, define):
    before = sources({"model": "dlinear", **own_options(define())})
    assert sources({"model": "dlinear", **own_options(define(f"# A note.\n{PARTS}"))}) == before
    edited = define(PARTS.replace(*edit))
    assert sources({"model": "dlinear", **own_options(edited, **settings)}) != before


def test_parts_are_named_by_their_paths_in_text_and_their_code_counts(define):
    text = "dlinear head=own_parts:Wide transforms=own_parts:Shift,jaxtrain.forecast:BoxCox "
    text += "optimizer=own_parts:LION"
    parts = define()
    entrant, before = sources(text)
    options = _own_parts.restore_parts(entrant.options)
    assert options["head"] == parts.Wide() and options["optimizer"] is parts.LION
    assert [type(each) for each in options["transforms"]] == [parts.Shift, jt.forecast.BoxCox]
    for edit in [("1e-4", "1e-3"), ("power: float = 2.0", "power: float = 1.0")]:
        define(PARTS.replace(*edit))
        assert sources(text)[1] != before


def test_optimisers_that_differ_anywhere_are_stored_apart():
    def optimisers():
        rates = [optax.cosine_decay_schedule(0.1, steps) for steps in (10, 20)]
        return [
            *(optax.identity(), optax.zero_nans(), optax.adam(0.1), optax.adam(0.1, b1=0.8)),
            *(optax.adam(rate) for rate in rates),
            *(optax.MultiSteps(optax.sgd(0.1), k).gradient_transformation() for k in (2, 3)),
            *(optax.inject_hyperparams(optax.sgd)(rate) for rate in (0.1, 0.2)),
        ]

    first, again = (
        [str(_own_parts.store_parts({"optimizer": each})) for each in optimisers()] for _ in "12"
    )
    assert first == again and len(set(first)) == len(first)


def test_two_local_heads_of_one_name_stay_apart():
    def head(gain):
        class Local(jt.zoo.Normal):
            def loss(self, output, y):
                return gain * super().loss(output, y)

        return Local()

    heads = [head(1), head(2)]
    stored = [_own_parts.store_parts({"head": each}) for each in heads]
    assert [_own_parts.restore_parts(each)["head"] for each in stored] == heads


def test_a_pool_task_has_parts_and_only_its_own_process_trains_with_an_optimiser(
    define, tmp_path, monkeypatch
):
    weekly_sales().to_csv(tmp_path / "sales.csv", index=False)
    options = {"horizon": 3, "model": "dlinear", **own_options(define()), **BRIEFLY}
    task = {
        "model": {"class": "forecaster", "kwargs": options},
        "dataset": {"class": "series", "kwargs": {"data": tmp_path / "sales.csv"}},
    }
    pool = jt.experiments.PoolTrainer("parts", tmp_path, progress=False)
    (recorder,) = pool(task)
    assert recorder.metrics["val_mine"] == 7
    more = jt.experiments.grid(task, {"model.kwargs.optimizer": [optax.sgd(0.1), optax.sgd(0.2)]})
    pool.add(more)

    monkeypatch.setattr(_own_parts, "_kept", {})  # As in another process.
    with pytest.raises(ValueError, match=r"2 tasks were left .* optimizer can't be imported"):
        pool.worker()
    assert pool.status()["waiting"] == 2
    assert len(recorder.load_model().predict(weekly_sales())) == 9
