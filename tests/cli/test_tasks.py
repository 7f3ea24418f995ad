import json
from pathlib import Path

import numpy as np
import pandas as pd
from toys import task

EMPTY = dict.fromkeys(["waiting", "running", "part_done", "done", "failed"], 0)


def test_tasks_are_added_worked_retried_and_tabled(jaxtrain):
    assert jaxtrain("tasks status --json").json == EMPTY
    assert not Path("runs").exists()
    Path("t.json").write_text(json.dumps([task(shift=1), task(shift=2, fault="raise", times=1)]))
    assert jaxtrain("tasks add t.json --attempts 1 --json").json["added"] == 2
    assert jaxtrain("tasks add t.json --attempts 1 --json").json == {"added": 0, "already_there": 2}
    assert jaxtrain("tasks worker --json").json == {"attempts": 2}
    status = jaxtrain("tasks status --json")
    assert status.json == EMPTY | {"done": 1, "failed": 1} and "No luck" in status.err
    assert jaxtrain("tasks run t.json").status == 1
    assert jaxtrain("tasks retry --json").json == {"retried": 1}
    assert [x["fits"] for x in jaxtrain("tasks run t.json --json").json["recorders"]] == [1, 2]
    header = jaxtrain("tasks table").out.splitlines()[0].split()
    assert "model.shift" in header and "model.class" not in header
    assert "model.class" in jaxtrain("tasks table --csv").out


def test_a_misspelt_task_is_bad_input(jaxtrain):
    Path("t.yaml").write_text("- {name: mine, model: 'toys:Mean', datset: 'toys:Numbers'}")
    outcome = jaxtrain("tasks add t.yaml")
    assert outcome.status == 2
    assert "t.yaml: Task 1 (mine): there is no key 'datset'" in outcome.err


def test_a_rolling_study_ends_with_the_records_of_its_joined_windows(jaxtrain):
    x = np.random.default_rng(0).normal(size=150)
    keys = {"date": np.arange(150) // 5, "instrument": list("abcde") * 30}
    Path("study").mkdir()
    pd.DataFrame(keys | {"x": x, "label": np.sin(x)}).to_csv("study/market.csv", index=False)
    Path("study/t.yaml").write_text("""
        model: {class: ranker, kwargs: {hidden: [], epochs: 1, devices: 1}}
        dataset:
          class: cross-section
          kwargs: {data: market.csv, segments: {train: [0, 19], test: [20, null]}}
        record: [predictions, signal]
        rolling: {step: 7}
    """)
    first, second, joined = jaxtrain("tasks run study/t.yaml --json").json["recorders"]
    assert joined["name"] == "ranker, joined"
    assert np.isclose(joined["ic"], 0.7 * first["ic"] + 0.3 * second["ic"])
