"""Run folders in a bucket, played by a local folder that can neither append nor rename."""

import json
import sys

import pytest
from lines import QUICK, glyph_lines
from regression import assert_same, fit, linear
from series import LINEAR, weekly_sales

import jaxtrain as jt
from jaxtrain._run import _storage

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


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    folder = tmp_path / "bucket [1]"
    folder.mkdir()
    monkeypatch.setattr(_storage, "is_bucket", lambda path: str(path).startswith(str(folder)))
    # A bucket has no folders, so a file can be written at any path.
    write = _storage.epath.Path.write_bytes
    monkeypatch.setattr(
        _storage.epath.Path,
        "write_bytes",
        lambda path, x: (path.parent.mkdir(parents=True, exist_ok=True), write(path, x)),
    )
    _WATCHED.append(str(folder))
    yield folder
    _WATCHED.clear()


def test_the_stand_in_does_forbid_appending_and_renaming(bucket, monkeypatch):
    monkeypatch.setattr(_storage, "is_bucket", lambda _: False)
    with pytest.raises(AssertionError, match="renamed"):
        _storage.write_file(_storage.run_path(bucket / "file"), b"")


def test_a_run_resumes_past_an_unfinished_checkpoint_and_is_overwritten(bucket):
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


def test_both_jobs_keep_their_own_files_there(bucket):
    sales = weekly_sales()
    for again in ({}, {"overwrite": True}):
        trained = jt.forecast.train(sales, workdir=bucket / "f", **LINEAR | {"refit": True} | again)
    assert jt.forecast.load(bucket / "f").predict(sales).equals(trained.predict(sales))
    pairs = glyph_lines(20)
    trained = jt.ocr.train(pairs, workdir=bucket / "o", epochs=1, **QUICK)
    loaded = jt.ocr.load(bucket / "o", devices=2)
    assert loaded.predict(pairs[0][0], ngram=2) == trained.predict(pairs[0][0], ngram=2)


def test_without_the_extra_the_error_says_how_to_get_it():
    with pytest.raises(ImportError, match=r"pip install 'etils\[epath-gcs\]'"):
        _storage.run_path("gs://never-opened")
