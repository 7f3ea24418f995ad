import numpy as np
import pytest
from lines import QUICK, glyph_lines
from machine import UP_TO_TWO
from regression import assert_same

import jaxtrain as jt
from jaxtrain.ocr._decoding import greedy
from jaxtrain.ocr._voting import voted

LINES, HELD_OUT = glyph_lines(64), glyph_lines(12, seed=1)
OPTIONS = QUICK | {"ensemble": 2, "epochs": 20, "quit": "fixed"}
CLASSES = "-abc"


def output(*frames):
    """A frame is a class, or a dict of chances. `-` is the blank."""
    frames = [frame if isinstance(frame, dict) else {frame: 1} for frame in frames]
    chances = np.array([[frame.get(name, 0) for name in CLASSES] for frame in frames], float)
    return np.argsort(-chances), -np.sort(-chances)


def vote(*outputs):
    return "".join(CLASSES[mark.label] for mark in voted(outputs, greedy))


def test_voting_mends_what_each_member_gets_wrong_wherever_its_frames_lie():
    readings = "c-b-c-c--", "-a--c-c--", "-a-b--c-c", "a-bc-c-a-", "ab-c-----"
    assert vote(*(output(*reading) for reading in readings)) == "abcc"
    assert vote(output(*"---"), output(*"---")) == ""


def test_one_sure_member_outvotes_two_unsure_ones():
    unsure = output("a", {"b": 0.6, "c": 0.4}, "a", "c", {"-": 0.6, "b": 0.4}, "-", "a")
    assert vote(unsure, unsure, output(*"acacb-a")) == "acacba"
    assert vote(unsure, unsure, output(*"abac--a")) == "abaca"


def test_a_voted_label_lies_between_its_voters_and_has_their_mean_chance():
    (mark,) = voted([output("-", "a", *"---"), output(*"---", {"a": 0.8, "-": 0.2}, "-")], greedy)
    assert mark == pytest.approx((1, 2, 3, 0.9))


def test_an_ensemble_reads_resumes_exports_and_is_overwritten(tmp_path, caplog, capsys):
    whole = jt.ocr.train(LINES, workdir=tmp_path / "whole", **OPTIONS)
    first, second = (member.run.config["task"]["validation"] for member in whole.members)
    assert first["lines"] == second["lines"] == 32 and first["checksum"] != second["checksum"]
    assert jt.ocr.load(tmp_path / "whole").test(HELD_OUT, ngram=3)["errors"] == 0
    for ensemble in (whole, jt.ocr.load(tmp_path / "whole")):
        assert ensemble.test(LINES + HELD_OUT)["learnt_left_out"] == 64
    assert whole.members[0].test(LINES)["lines"] == 32

    epochs = []

    def interrupt(record):
        epochs.append(record["epoch"])
        if len(epochs) == 23:
            raise KeyboardInterrupt

    parts = tmp_path / "parts"
    with pytest.raises(KeyboardInterrupt):
        jt.ocr.train(LINES, workdir=parts, on_epoch=interrupt, **OPTIONS)
    assert len(jt.ocr.load(parts).members) == 1 and "Only 1 of the 2 members" in caplog.text
    with pytest.raises(ValueError, match="can't be resumed"):
        jt.ocr.train(LINES, workdir=parts, resume=True, **OPTIONS | {"lr": 0.5})
    text = (parts / "training-text.txt.gz").read_bytes()
    with pytest.raises(ValueError, match="can't be resumed"):
        jt.ocr.train(LINES[:40], workdir=parts, resume=True, **OPTIONS)
    assert (parts / "training-text.txt.gz").read_bytes() == text
    assert jt.load_run(parts).status == "interrupted"
    resumed = jt.ocr.train(LINES, workdir=parts, resume=True, progress=False, devices=UP_TO_TWO)
    for ours, theirs in zip(resumed.members, whole.members, strict=True):
        assert_same(ours.model, theirs.model)
    for count in (1, 3):
        with pytest.raises(ValueError, match="began with --ensemble 2"):
            jt.ocr.train(LINES, workdir=parts, resume=True, **OPTIONS | {"ensemble": count})

    whole.export(tmp_path / "best.safetensors")
    assert f"Wrote member {whole.best}," in capsys.readouterr().err
    jt.ocr.train(LINES, workdir=parts, overwrite=True, **QUICK, epochs=1)
    assert not (parts / "checkpoints/members").exists()
    assert not isinstance(jt.ocr.load(parts), jt.ocr.Ensemble)


def test_an_unfinished_ensemble_predicts_and_outlives_an_overwrite_that_fails(tmp_path):
    def interrupt(record):
        raise KeyboardInterrupt

    def refuse(frame):
        raise ValueError("no weights")

    with pytest.raises(KeyboardInterrupt):
        jt.ocr.train(LINES, workdir=tmp_path, on_epoch=interrupt, **OPTIONS)
    before = jt.ocr.load(tmp_path).test(HELD_OUT, ngram=3)
    with pytest.raises(ValueError, match="no weights"):
        jt.ocr.train(LINES, workdir=tmp_path, overwrite=True, weights=refuse, **OPTIONS)
    assert jt.ocr.load(tmp_path).test(HELD_OUT, ngram=3) == before
