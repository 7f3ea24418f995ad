"""What both trainers do, and the recorders that they leave."""

import os
import socket
from functools import partial

import numpy as np
import pandas as pd
import pytest
import toys
from toys import means, task

import jaxtrain as jt
from jaxtrain.experiments import Experiment, LocalTrainer, PoolTrainer, Recorder, list_experiments


@pytest.fixture(params=[LocalTrainer, PoolTrainer])
def make(request, tmp_path):
    return partial(request.param, "study", root=tmp_path, progress=False)


def phases(recorders):
    return [(x.status, x.tags["train_status"]) for x in recorders]


def test_train_fits_in_order_and_end_train_only_tags(make):
    trainer = make()
    recorders = trainer.train([task(shift=10), task(shift=0) | {"priority": 5}])
    assert means(recorders) == [12, 2]
    assert phases(recorders) == [("finished", "begun")] * 2
    assert trainer.end_train(recorders[0]) == recorders[:1]
    assert phases(recorders) == [("finished", "ended"), ("finished", "begun")]
    assert (trainer.is_delay(), trainer.has_worker()) == (False, make.func is PoolTrainer)


def test_with_delay_only_end_train_fits_and_only_once(make):
    trainer = make(delay=True)
    with pytest.raises(TypeError, match="Give scale to end_train"):
        trainer.train(task(), scale=3)
    recorders = trainer.train(task())
    assert phases(recorders) == [("scheduled", "begun")]
    assert not recorders[0].workdir.exists()
    trainer.end_train(trainer.end_train(recorders, scale=3))
    assert phases(recorders) == [("finished", "ended")]
    assert (means(recorders), recorders[0].metrics["fits"]) == ([6], 1)


@pytest.mark.parametrize("delay", [False, True])
def test_a_call_does_both_and_passes_keywords_to_fit(make, delay):
    recorders = make(delay=delay)([task(), task(shift=1)], scale=2)
    assert (means(recorders), phases(recorders)) == ([4, 5], [("finished", "ended")] * 2)


@pytest.mark.parametrize("delay", [False, True])
def test_replacement_functions_get_their_keywords(make, delay):
    trainer, calls = make(delay=delay), []
    recorders = trainer.train(task(shift=1), lambda *x, **more: calls.append((*x, more)), a=1)
    trainer.end_train(recorders, toys.mark, word="two")
    assert calls == [
        ({"model": task(shift=1)["model"], "dataset": task()["dataset"]}, *recorders, {"a": 1})
    ]
    assert recorders[0].tags["marked"] == "two"
    assert phases(recorders) == [("finished", "ended")]
    assert not recorders[0].workdir.exists()


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_failure_is_reported_and_the_rest_go_on(make, caplog, fault):
    bad, good = make()([task(fault=fault), task()])
    assert phases([bad, good]) == [("failed", "begun"), ("finished", "ended")]
    assert "in fit" in bad.error
    assert "1 of 2 tasks failed" in caplog.text
    assert ("RuntimeError: No luck." if fault == "raise" else "SystemExit") in caplog.text


def test_ctrl_c_stops_the_list_without_failing_the_task(make, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        make()([task(fault="interrupt"), task()])
    assert [x.status for x in Experiment("study", tmp_path).recorders()] == ["scheduled"] * 2


def test_a_recorder_has_the_task_its_origin_and_its_records(make):
    given = {"model": "<MODEL>", "data": ["<DATASET>"], "pred": "<PRED>"}
    records = ["predictions", {"class": toys.Inspect, "kwargs": {"given": given}}]
    more = {"reweighter": "toys:LastOnly", "record": records, "name": "last"}
    (recorder,) = make()(task(shift=np.int64(1)) | more)
    recorder = Recorder(recorder.path)
    assert (recorder.name, recorder.id) == ("last", recorder.path.name)
    assert recorder.params["model.kwargs.shift"] == 1
    assert recorder.params["record.1.class"] == "toys:Inspect"
    assert recorder.tags["hostname"] == socket.gethostname()
    assert recorder.tags["versions"]["jaxtrain"] == jt.__version__
    assert "git_commit" in recorder.tags
    assert (recorder.metrics["first"], recorder.metrics["before"]) == (4, ["predictions.parquet"])
    assert recorder.load_artifact("predictions")["score"].tolist() == [4] * 3
    assert recorder.load_model().predict(recorder.load_dataset()) == [4] * 3


def test_a_model_without_save_says_so(make):
    (recorder,) = make()(task() | {"model": "toys:Unsaved"})
    with pytest.raises(FileNotFoundError, match="Only the spec of toys:Unsaved"):
        recorder.load_model()


def test_spawned_tasks_have_their_own_process_and_may_die(tmp_path):
    dead, alive = LocalTrainer(root=tmp_path, spawn=True)([task(fault="kill"), task()])
    assert (dead.status, dead.error) == ("failed", "The task's process died with exit code -9.")
    assert alive.metrics["pid"] != os.getpid()
    with pytest.raises(TypeError, match="top level of a module"):
        LocalTrainer(root=tmp_path, spawn=True).train(task(), lambda *_: None)


def test_experiments_are_listed_filtered_and_collected(tmp_path):
    LocalTrainer("b", tmp_path)([task(shift=1), task(shift=2), task(shift=3, fault="raise")])
    LocalTrainer("a", tmp_path)(task())
    assert [x.name for x in list_experiments(tmp_path)] == ["a", "b"]
    experiment = Experiment("b", tmp_path)
    table = experiment.table(status="finished", where=lambda x: x.params["model.kwargs.shift"] > 1)
    assert table[["status", "model.kwargs.shift", "fits"]].values.tolist() == [["finished", 2, 1]]
    assert experiment.table()["model.kwargs.shift"].tolist() == [1, 2, 3]


def test_artifacts_come_back_as_they_were(tmp_path):
    (recorder,) = LocalTrainer(root=tmp_path, delay=True).train(task())
    frame = pd.DataFrame({"x": [1.5]}, pd.Index(["é"], name="key"))
    values = {"f": frame, "a": np.eye(2), "t": "é\r\n", "b.bin": b"\0", "j": {"k": [1, None]}}
    for name, value in values.items():
        recorder.save_artifact(name, value)
    pd.testing.assert_frame_equal(recorder.load_artifact("f"), values.pop("f"))
    np.testing.assert_equal({name: recorder.load_artifact(name) for name in values}, values)
    with pytest.raises(TypeError, match="Only text"):
        recorder.save_artifact("object", object())


@pytest.mark.parametrize("name", ["../x", "a/b", "a\\b", "", "..", "a\0"])
def test_a_name_cannot_steer_a_path(tmp_path, name):
    (recorder,) = LocalTrainer(root=tmp_path, delay=True).train(task())
    for use in (partial(LocalTrainer, name), partial(recorder.save_artifact, name, b"")):
        with pytest.raises(ValueError, match="can't be called"):
            use()
