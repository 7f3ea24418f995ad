import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from series import weekly_sales

import jaxtrain as jt


def test_a_table_becomes_a_task_and_is_scored(jaxtrain):
    weekly_sales().to_csv("sales.csv", index=False)
    assert jaxtrain("forecast make-task sales.csv --horizon 7 --out tasks/sales").status == 0
    found = jaxtrain("benchmark tasks --model seasonal-naive --seeds 2 --json").json
    fields = {"task", "model", "seed", "mase", "wql", "coverage", "seconds"}
    assert [row["seed"] for row in found["results"]] == [0, 1] and fields < set(found["results"][0])
    expected = {"model": "seasonal-naive", "relative_mase": 1, "relative_wql": 1}
    assert expected.items() <= found["summary"][0].items()
    names = {"results.csv", "table.csv", "table.md", "table.tex", "table.png"}
    assert names < {file.name for file in Path("runs/benchmark").iterdir()}
    assert "1 forecasting task" in jaxtrain("benchmark tasks/sales --model seasonal-naive").out
    assert jaxtrain("benchmark sales.csv").status == 2


def test_a_killed_benchmark_goes_on_where_it_was(tmp_path):
    jt.experiments.make_task(weekly_sales(), tmp_path / "task", horizon=7)
    models = ["seasonal-naive", "dlinear epochs=2 steps_per_epoch=3 devices=1"]
    script = f"""
import os, jaxtrain as jt, jaxtrain.forecast._train._from_scratch as training
training._refit = lambda *_: os.kill(os.getpid(), {signal.SIGKILL})
jt.experiments.benchmark("task", {models}, workdir="out", lease=2)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    assert done.returncode == -signal.SIGKILL
    (finished,) = tmp_path.glob("out/recorders/*/metrics.json")

    found = jt.experiments.benchmark(tmp_path / "task", models, workdir=tmp_path / "out")
    assert found["seconds"][0] == json.loads(finished.read_text())["seconds"]
    unbroken = jt.experiments.benchmark(tmp_path / "task", models)
    assert found["mase"].tolist() == pytest.approx(unbroken["mase"].tolist(), rel=1e-6)


def test_a_split_makes_a_long_horizon_task_of_each_horizon(jaxtrain):
    weekly_sales().to_csv("sales.csv", index=False)
    made = jaxtrain("forecast make-task sales.csv --split 0.6,0.2,0.2 --horizon 3,7 --out sales")
    assert made.status == 0
    found = jaxtrain("benchmark sales --model seasonal-naive --horizon 7 --json").json
    assert [row["task"] for row in found["results"]] == ["sales/7"]
    assert found["summary"][0]["mse"] == found["results"][0]["mse"] > 0
