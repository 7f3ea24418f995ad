"""A resumed run takes its recorded settings as its defaults, in whatever format they are."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.numpy
from lines import QUICK, drawn, glyph_lines, write_lines
from machine import UP_TO_TWO
from regression import assert_same

import jaxtrain as jt

RELEASED = Path(__file__).parents[1] / "released"
LINES = glyph_lines(16)
BARE = {"resume": True, "progress": False, "devices": UP_TO_TWO}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interrupt(record):
    raise KeyboardInterrupt


def test_a_resume_needs_only_the_training_lines(caplog):
    write_lines(Path("valid"), glyph_lines(2, seed=1))
    Path("codec.json").write_text('["c", "b", "a", "z"]')
    options = QUICK | {"valid": "valid", "codec": "codec.json", "padding": 8, "seed": 3}
    whole = jt.ocr.train(LINES, epochs=2, **options)
    with pytest.raises(KeyboardInterrupt):
        jt.ocr.train(LINES, epochs=2, workdir="run", on_epoch=interrupt, **options)
    jt.ocr.load("run")
    assert "run has not finished" in caplog.text
    Path("codec.json").unlink()
    assert jt.ocr.train(LINES, workdir="run", **BARE).run.history == whole.run.history
    with pytest.raises(ValueError, match="padding was 8"):
        jt.ocr.train(LINES, workdir="run", padding=4, **BARE)


@pytest.mark.parametrize("ensemble", [1, 2])
def test_a_run_resumes_after_the_model_that_it_started_from_is_gone(ensemble):
    jt.ocr.train(LINES[:8], workdir="base", epochs=1, **QUICK)
    options = QUICK | {"spec": None, "load": "base", "resize": "add", "ensemble": ensemble}
    whole = jt.ocr.train(LINES, epochs=2, **options)
    with pytest.raises(KeyboardInterrupt):
        jt.ocr.train(LINES, epochs=2, workdir="run", on_epoch=interrupt, **options)
    shutil.rmtree("base")
    for given in ({}, {"load": "base"}):
        resumed = jt.ocr.train(LINES, workdir="run", **BARE, **given)
        for ours, theirs in zip(resumed.run.members, whole.run.members, strict=True):
            assert ours.history == theirs.history
        assert_same(resumed.model, whole.model)
    with pytest.raises(ValueError, match="loaded was"):
        jt.ocr.train(LINES, workdir="run", load=whole, allow_learnt=True, **BARE)


def test_a_run_of_format_1_resumes_with_the_lines_that_it_held_out():
    shutil.copytree(RELEASED / "format-1/ocr", "run")
    before = jt.load_run("run").history
    lines = [(drawn(text), text) for _, text in glyph_lines(600)]
    run = jt.ocr.train(lines, workdir="run", epochs=2, resume=True, progress=False, devices=1).run
    assert run.history[:1] == before and run.history[1]["step"] == 2 * before[0]["step"]


def test_a_run_of_format_4_keeps_its_cut_and_a_run_that_starts_from_it_does_not():
    shutil.copytree(RELEASED / "format-4", ".", dirs_exist_ok=True)
    options = {"valid": "page", "devices": 1, "progress": False}
    resumed = jt.ocr.train("page", workdir="bands", epochs=61, resume=True, **options)
    assert len(resumed.run.history) == 61 and resumed.run.config["task"]["image"]["clip_band"]
    tuned = jt.ocr.train("page", load="bands", epochs=1, allow_learnt=True, **options)
    assert not tuned.run.config["task"]["image"]["clip_band"]


def test_a_file_that_format_4_exported_keeps_its_cut():
    jt.ocr.load(RELEASED / "format-4/bands").export("new.safetensors")
    with safetensors.safe_open("new.safetensors", "numpy") as file:
        models = json.loads(file.metadata()["kraken_meta"])
    for model in models.values():
        model["jaxtrain"] = {name: model["jaxtrain"][name] for name in ("padding", "band", "text")}
    tensors = safetensors.numpy.load_file("new.safetensors")
    safetensors.numpy.save_file(tensors, "old.safetensors", {"kraken_meta": json.dumps(models)})
    assert all(jt.ocr.load(f"{x}.safetensors")._recipe.image.clip_band for x in ("old", "new"))


def test_training_keeps_a_users_file_that_has_one_of_a_runs_names():
    for name in ("training-text.txt.gz", "learnt.json.gz", "loaded.msgpack"):
        Path(name).mkdir()
        Path(name, name).write_text("mine")
        with pytest.raises(OSError, match=name):
            jt.ocr.train(LINES, workdir=name, overwrite=True, epochs=1, **QUICK)
        assert Path(name, name).read_text() == "mine"


def test_other_validation_lines_and_a_users_file_stop_a_run_with_their_own_errors():
    jt.ocr.train(LINES[:2], valid=LINES[2:5], workdir="run", epochs=1, **QUICK)
    with pytest.raises(ValueError, match="can't be resumed"):
        jt.ocr.train(LINES[:2], valid=LINES[:2], workdir="run", **BARE)
    Path("run/loaded.msgpack").write_text("mine")
    with pytest.raises(jt.JaxtrainError, match="would replace"):
        jt.ocr.train(LINES, workdir="run", overwrite=True, epochs=1, **QUICK)
    assert Path("run/loaded.msgpack").read_text() == "mine"
