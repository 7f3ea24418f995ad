"""Checking tasks, reading them from files, and generating them."""

import json

import pandas as pd
import pytest
from toys import task

import jaxtrain as jt
from jaxtrain.experiments import PoolTrainer, grid, read_tasks, rolling, seeds

FORECASTER = {"class": "forecaster", "kwargs": {"horizon": 7, "epoch": 1}}


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"modle": {}}, r"there is no key 'modle'. Did you mean 'model'\?"),
        ({"dataset": None}, "dataset: give a class"),
        ({"model": {"class": "toys:Mean", "kwarg": {}}}, "model: there is no key 'kwarg'"),
        (task(shfit=1), r"model: there is no key 'shfit'. Did you mean 'shift'\?"),
        ({"model": "toys:Meen"}, r"model: toys:Meen can't be imported .* Did you mean 'Mean'\?"),
        ({"model": "toys:Numbers"}, "model: toys:Numbers is no model, since it has no method fit"),
        ({"model": "forcaster"}, "model: there is no built-in model 'forcaster'"),
        ({"model": FORECASTER}, r"model: There is no option 'epoch'. Did you mean 'epochs'\?"),
        ({"dataset": "series"}, "dataset: the key 'data' is missing"),
        (
            {"record": ["signal", {"class": "portfolio", "kwargs": {"topk": 1}}]},
            "record.1: .*'top'",
        ),
        (task(shift=pd.DataFrame()), "model.kwargs.shift is a DataFrame"),
        (task(log="postgresql://me:secret@127.0.0.1/db"), "model.kwargs.log holds a password"),
        ({"priority": "high"}, "priority must be a whole number"),
    ],
)
def test_a_mistake_is_refused_when_added_by_task_and_key(tmp_path, wrong, message):
    with pytest.raises(jt.JaxtrainError, match=f"^Task 2: {message}"):
        PoolTrainer(root=tmp_path).add([task(), task() | wrong])
    assert not list(tmp_path.iterdir())


def test_a_grid_and_seeds_vary_copies():
    base = {"model": "toys:Mean", "dataset": task()["dataset"]}
    made = seeds(grid(base, {"model.kwargs.shift": [1, 2], "dataset.kwargs.values": [[5]]}), 2)
    assert [x["model"]["kwargs"] for x in made] == [
        {"shift": shift, "seed": seed} for shift in (1, 2) for seed in (0, 1)
    ]
    assert made[0]["dataset"]["kwargs"] == {"values": [5]}
    assert base == {"model": "toys:Mean", "dataset": task()["dataset"]}
    with pytest.raises(ValueError, match="model has no 'shift'"):
        grid(base, {"model.shift": [1]})
    with pytest.raises(ValueError, match="needs a list"):
        grid(base, {"model.kwargs.shift": 1})


@pytest.mark.parametrize(
    ("options", "train", "valid"),
    [
        ({}, [[0, 9], [4, 13], [8, 17]], [[10, 14], [14, 18], [18, 22]]),
        (
            {"mode": "expanding", "gap": 2},
            [[0, 7], [0, 11], [0, 15]],
            [[10, 12], [14, 16], [18, 20]],
        ),
    ],
)
def test_rolling_windows_tile_the_test_segment_to_the_calendars_end(options, train, valid):
    segments = {"train": [None, 9], "valid": [10, 14], "test": [15, 99]}
    (base,) = grid(task(), {"dataset.kwargs.segments": [segments]})
    made = [
        x["dataset"]["kwargs"]["segments"]
        for x in rolling(base, step=4, calendar=range(25), **options)
    ]
    found = {part: [window[part] for window in made] for part in segments}
    assert found == {"train": train, "valid": valid, "test": [[15, 18], [19, 22], [23, 24]]}


def test_rolling_counts_the_calendars_own_dates():
    segments = {"train": ["2024-01-01", "2024-01-07"], "test": ["2024-01-08", "2024-01-15"]}
    (base,) = grid(task(), {"dataset.kwargs.segments": [segments]})
    made = rolling(base, step=5, gap=1, calendar=pd.bdate_range("2024-01-01", periods=30))
    assert made[-1]["dataset"]["kwargs"]["segments"] == {
        "train": ["2024-01-08", "2024-01-11"],
        "test": ["2024-01-15", "2024-01-15"],
    }


YAML = """
base:
  model: {class: "toys:Mean", kwargs: {log: NO, fault: 2024-03-01}}
  dataset: toys:Numbers
grid:
  model.kwargs.shift: [1e-3, 2]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_tasks_however_it_was_saved(tmp_path, encoding):
    expected = [task(log="NO", fault="2024-03-01", shift=shift) for shift in (0.001, 2)]
    for name, text in {"a.yaml": YAML, "B.JSON": json.dumps(expected, indent="\t")}.items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        assert read_tasks(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there are no tasks"),
        (YAML.replace("grid", "gird"), r"no key 'gird'. Did you mean 'grid'\?"),
        (YAML + "grid: {}", "line 7 gives the key 'grid' again"),
        ("- model: !!python/object/apply:builtins.print [1]", "not valid YAML"),
        ("- &a [*a]", "over 1,000,000 values"),
        ("base: [", "line 1"),
        (
            "{model: 'toys:Mean', dataset: {class: series, kwargs: {data: $NOT_SET/x}}}",
            "Set NOT_SET",
        ),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    (tmp_path / "tasks.yaml").write_text(text)
    with pytest.raises(jt.JaxtrainError, match=rf"(?s)tasks\.yaml.*{message}"):
        read_tasks(tmp_path / "tasks.yaml")
