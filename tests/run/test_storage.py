"""Run folders in a bucket, played by a local folder that can neither append nor rename.

`etils.epath` reaches a bucket through TensorFlow where that is installed, so a stand-in for its
file layer is put in front of the folder too.
"""

import contextlib
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from etils.epath import backend, gpath
from lines import QUICK, glyph_lines
from machine import UP_TO_TWO
from regression import assert_same, fit, linear
from series import LINEAR, weekly_sales

import jaxtrain as jt
from jaxtrain._run import _storage, _writer

_WATCHED = []
_EVENTS = {
    "open",
    "os.rename",
    "os.remove",
    "os.mkdir",
    "os.listdir",
    "os.scandir",
    "shutil.rmtree",
}


def _watch(event, arguments):
    if not _WATCHED or event not in _EVENTS or not str(arguments[0]).startswith(_WATCHED[0]):
        return
    frame, callers = sys._getframe(1), []
    while frame:
        callers.append(frame.f_globals.get("__name__", "").partition(".")[0])
        frame = frame.f_back
    if next((x for x in callers if x in ("jaxtrain", "orbax")), None) == "jaxtrain":
        assert "etils" in callers, f"{event} {arguments} went round epath"
        assert event != "os.rename", f"renamed {arguments}"
        assert event != "open" or "a" not in (arguments[1] or ""), f"appended to {arguments}"


sys.addaudithook(_watch)


class OpError(Exception):
    """As in TensorFlow, this is no OSError."""


class NotFoundError(OpError):
    pass


class FakeTensorFlow:
    """What epath uses of `tf.io.gfile`. It notes each request, and refuses those in `refused`."""

    def __init__(self):
        self.requests, self.refused = [], set()
        self.answers = threading.Event()
        self.answers.set()
        kinds = dict.fromkeys(["FailedPreconditionError", "AlreadyExistsError"], FileExistsError)
        self.errors = SimpleNamespace(OpError=OpError, NotFoundError=NotFoundError, **kinds)
        actions = {
            "GFile": self._open,
            "exists": os.path.exists,
            "isdir": os.path.isdir,
            "listdir": lambda path: [x.name + "/" * x.is_dir() for x in Path(path).iterdir()],
            "glob": backend.os_backend.glob,
            "mkdir": lambda path: Path(path).mkdir(exist_ok=True),
            "makedirs": lambda path: Path(path).mkdir(parents=True, exist_ok=True),
            "remove": os.remove,
            "rmtree": shutil.rmtree,
            "rename": lambda old, new, overwrite=False: Path(old).replace(new),
        }
        gfile = {name: self._request(name, action) for name, action in actions.items()}
        self.io = SimpleNamespace(gfile=SimpleNamespace(**gfile))

    def _open(self, path, mode):
        # TensorFlow opens a file at its first use, and only there does epath translate the error.
        if mode[0] == "r" and not Path(path).exists():
            return contextlib.nullcontext(SimpleNamespace(read=self._request("read", self._absent)))
        return Path(path).open(mode)

    def _absent(self):
        raise FileNotFoundError

    def _request(self, name, action):
        def call(*arguments, **keywords):
            self.requests.append(name)
            assert self.answers.wait(60), f"The steps waited for {name}{arguments}."
            if name in self.refused:
                raise OpError("HTTP response code 503")
            try:
                return action(*arguments, **keywords)
            except FileNotFoundError as error:
                raise NotFoundError(str(error)) from None

        return call


@pytest.fixture
def tensorflow(tmp_path, monkeypatch):
    fake, usual = FakeTensorFlow(), gpath._GPath._backend.fget

    def choose(path):
        return backend.tf_backend if str(path).startswith(f"{tmp_path}/bucket") else usual(path)

    monkeypatch.setattr(type(backend.tf_backend), "tf", fake)
    monkeypatch.setattr(gpath._GPath, "_backend", property(choose))
    return fake


@pytest.fixture(params=["plain", "tensorflow"])
def either_client(request):
    if request.param == "tensorflow":
        request.getfixturevalue("tensorflow")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    folder = tmp_path / "bucket [1]"
    folder.mkdir()
    monkeypatch.setattr(_storage, "is_bucket", lambda path: str(path).startswith(str(folder)))
    # A bucket has no folders, so a file can be written at any path.
    write = _storage.epath.Path.write_bytes

    def write_anywhere(path, content):
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        return write(path, content)

    monkeypatch.setattr(_storage.epath.Path, "write_bytes", write_anywhere)
    _WATCHED.append(str(folder))
    yield folder
    _WATCHED.clear()


def test_the_stand_in_does_forbid_appending_and_renaming(bucket, monkeypatch):
    monkeypatch.setattr(_storage, "is_bucket", lambda _: False)
    with pytest.raises(AssertionError, match="renamed"):
        _storage.write_file(_storage.run_path(bucket / "file"), b"")


def test_a_run_resumes_past_an_unfinished_checkpoint_and_is_overwritten(bucket, either_client):
    fit(linear(), workdir=bucket, epochs=3, keep_every=1)
    unfinished = bucket / "checkpoints/state/99"
    unfinished.mkdir()
    (unfinished / "arrays").write_text("half")
    model, expected = linear(), linear()
    fit(model, workdir=bucket, epochs=5, resume=True, keep_every=1)
    fit(expected, epochs=5)
    assert_same(model, expected)
    lines = (bucket / "history.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == jt.load_run(bucket).history
    assert len(lines) == 5 and not unfinished.exists()
    fit(linear(), workdir=bucket, epochs=1, overwrite=True)
    assert len(jt.load_run(bucket).history) == len(list((bucket / "tensorboard").iterdir())) == 1


@pytest.mark.cpu_only
def test_a_sharded_run_resumes_there(bucket, tensorflow):
    options = {"devices": 3, "shard": True}
    fit(linear(), workdir=bucket, epochs=1, **options)
    fit(model := linear(seed=1), workdir=bucket, resume=True, **options)
    fit(expected := linear(), **options)
    assert_same(model, expected)


def test_both_jobs_keep_their_own_files_there(bucket, tensorflow):
    sales = weekly_sales()
    for again in ({}, {"overwrite": True}):
        trained = jt.forecast.train(sales, workdir=bucket / "f", **LINEAR | {"refit": True} | again)
    assert jt.forecast.load(bucket / "f").predict(sales).equals(trained.predict(sales))
    pairs = glyph_lines(20)
    trained = jt.ocr.train(pairs, workdir=bucket / "o", epochs=1, **QUICK)
    loaded = jt.ocr.load(bucket / "o", devices=UP_TO_TWO)
    assert loaded.predict(pairs[0][0], ngram=2) == trained.predict(pairs[0][0], ngram=2)


def test_steps_go_on_while_the_bucket_does_not_answer(bucket, tensorflow, monkeypatch):
    def on_step(record):
        tensorflow.answers.set() if record["step"] == 12 else tensorflow.answers.clear()

    monkeypatch.setattr(_writer, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(_storage, "_SECONDS_BETWEEN_REWRITES", 0)
    run = fit(linear(), workdir=bucket, epochs=3, on_step=on_step)
    assert jt.load_run(bucket).history == run.history
    assert len((bucket / "history.jsonl").read_text().splitlines()) == 3


def test_asking_whether_a_save_is_under_way_makes_no_request(bucket, tensorflow):
    with jt.Checkpoints(bucket) as saved:
        saved.save(1, {"number": 1})
        saved._wait()
        tensorflow.requests.clear()
        assert not saved._is_busy() and not tensorflow.requests


def test_a_bucket_that_fails_is_named_and_never_taken_for_an_empty_one(bucket, tensorflow):
    fit(linear(), workdir=bucket)
    before = sorted(bucket.rglob("*"))
    for request in ("exists", "listdir", "GFile"):
        tensorflow.refused = {request}
        with pytest.raises(jt.JaxtrainError, match=r"bucket \[1\].*503"):
            fit(linear(), workdir=bucket, resume=True, epochs=3)
    assert sorted(bucket.rglob("*")) == before
    tensorflow.refused = {"remove"}
    with pytest.raises(jt.JaxtrainError, match=r"bucket \[1\].*503"):
        fit(linear(), workdir=bucket, overwrite=True)


def test_an_upload_that_fails_in_the_background_ends_the_run(bucket, tensorflow):
    with pytest.raises(jt.JaxtrainError, match="503"):
        fit(linear(), workdir=bucket, on_step=lambda _: tensorflow.refused.add("makedirs"))
    assert json.loads((bucket / "run.json").read_text())["status"] == "failed"


def test_without_the_extra_the_error_says_how_to_get_it():
    with pytest.raises(ImportError, match=r"pip install 'etils\[epath-gcs\]'"):
        _storage.run_path("gs://never-opened")
