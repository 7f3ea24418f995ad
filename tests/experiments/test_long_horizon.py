import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import jaxtrain as jt
from jaxtrain.experiments import run_benchmark
from jaxtrain.experiments._benchmark import _long_horizon
from jaxtrain.experiments._benchmark._tasks import find_tasks

BRIEFLY = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 8, "devices": 1, "context": 8}


class Last(jt.zoo.ForecastNet):
    """Forecasts each series' last value, whatever it is trained on."""

    multivariate, default_head = True, "mse"

    def __init__(self, spec, *, rngs):
        self.horizon, self.unused = spec.horizon, nnx.Param(jnp.zeros(1))

    def __call__(self, window):
        return jnp.repeat(window.target[..., -1:], self.horizon, axis=-1)[..., None]


def benchmark(*arguments, **settings):
    return jt.experiments.benchmark(*arguments, progress=False, **settings)


@pytest.fixture
def table():
    values = np.random.default_rng(0).normal(size=(130, 3)).cumsum(0) * [1, 100, 0.01]
    values[90, 0] = 1e4  # It is no outlier here.
    times = pd.date_range("2024-01-01", periods=130, freq="h", name="date")
    return pd.DataFrame(values, times, ["a", "b", "c"]).reset_index()


def by_the_papers(table, start, stop, horizon, training=60, season=1):
    """Standardise the table, and repeat the last season at each origin in turn."""
    values = table.drop(columns="date").to_numpy()
    values = (values - values[:training].mean(0)) / values[:training].std(0)
    errors = [
        values[t : t + horizon] - np.tile(values[t - season : t], (horizon, 1))[:horizon]
        for t in range(start, stop - horizon + 1)
    ]
    return [np.square(errors).mean(), np.abs(errors).mean()]


def test_every_origin_of_the_test_part_is_scored_in_training_deviations(
    table, tmp_path, monkeypatch
):
    monkeypatch.setattr(_long_horizon, "_STEPS_AT_ONCE", 200)
    task = jt.experiments.make_task(table, tmp_path / "t", horizon=4, split=(60, 20, 40), season=3)
    models = [{"model": Last, **BRIEFLY}, "seasonal-naive"]
    results = benchmark(task, models, workdir=tmp_path / "out")
    expected = [by_the_papers(table, 80, 120, 4, season=season) for season in (1, 3)]
    np.testing.assert_allclose(results[["mse", "mae"]], expected, rtol=1e-4)
    assert results["variates"][0] == 3
    assert "forecast 3 series on t/4" in (tmp_path / "out/table.md").read_text()


def test_validation_scores_the_validation_part_at_each_horizon(table, tmp_path):
    task = jt.experiments.make_task(
        table, tmp_path / "t", horizon=[2, 5], split=(60, 20, 40), season=1
    )
    results = benchmark(task, "seasonal-naive", validation=True)
    assert results["task"].tolist() == ["t/2", "t/5"]
    expected = [by_the_papers(table, 60, 80, horizon) for horizon in (2, 5)]
    np.testing.assert_allclose(results[["mse", "mae"]], expected)
    assert benchmark(task, "seasonal-naive", horizons=5)["task"].tolist() == ["t/5"]
    with pytest.raises(ValueError, match=r"No task has the horizon 3\. They have 2, 5"):
        benchmark(task, "seasonal-naive", horizons=3)


def test_nothing_after_the_training_part_changes_the_parameters(table, tmp_path):
    table.loc[:39, "c"] = np.nan  # A late start must not move its cut.
    parameters = []
    for name, factor in (("same", 1), ("spoilt", -9)):
        table.loc[60:, ["a", "b", "c"]] *= factor
        task = jt.experiments.make_task(table, tmp_path / name, horizon=4, split=(60, 30, 30))
        (run,) = benchmark(task, {"model": "dlinear", **BRIEFLY}, workdir=tmp_path / "out")["run"]
        parameters.append(jt.forecast.load(run).model.get_parameters())
    jax.tree.map(np.testing.assert_array_equal, *parameters)
    (error,) = benchmark(task, "dlinear refit=true")["error"]
    assert "never trained on. Leave out refit" in error


def test_shares_are_rounded_down_for_training_and_test(table, tmp_path):
    task = jt.experiments.make_task(table[:129], tmp_path / "t", horizon=4, split=(0.7, 0.1, 0.2))
    assert json.loads((task / "task.json").read_text())["split"] == [90, 14, 25]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": (60, 40, 40)}, "takes up 140 steps, but there are 130"),
        ({"split": (60, 3, 40)}, "must hold the horizon of 4"),
        ({"split": (30, 40, 40)}, "can't be longer than the training part"),
        ({"split": (0.6, 0.2, 0.1)}, "add up to 1"),
        ({"split": (60, 20)}, "training, validation and test parts"),
        ({"split": (60, 20, 20), "windows": 2}, "with a split has no windows"),
    ],
)
def test_a_wrong_split_is_refused(settings, message, table, tmp_path):
    with pytest.raises(ValueError, match=message):
        jt.experiments.make_task(table, tmp_path / "t", horizon=4, **settings)
    assert not (tmp_path / "t").exists()


def test_etth1_has_the_papers_windows_and_only_their_split_gets_their_figures(real_data, tmp_path):
    file = real_data / "series/ett/ETTh1.csv"
    tasks = find_tasks([file.parent])
    panel = tasks[0].read()
    windows = [len(task.origins(panel, validation=False).series) / 7 for task in tasks]
    assert windows == [2785, 2689, 2545, 2161]

    settings = {"horizons": 96, "progress": False}
    report = run_benchmark(file, "seasonal-naive", 1, None, **settings)
    expected = by_the_papers(pd.read_csv(file), 11520, 14400, 96, training=8640, season=24)
    np.testing.assert_allclose(report.results[["mse", "mae"]], [expected])
    assert "iTransformer context=96 (published)  0.386  0.405" in str(report)
    other = jt.experiments.make_task(file, tmp_path / "ETTh1", horizon=96, split=(0.7, 0.1, 0.2))
    assert "published" not in str(run_benchmark(other, "seasonal-naive", 1, None, **settings))
