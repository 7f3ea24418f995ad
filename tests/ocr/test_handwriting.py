"""Synthetic handwriting, and the base model that was trained on it."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import jaxtrain as jt
from jaxtrain.ocr._base_model import FILE, names_the_base
from jaxtrain.ocr._defaults import suggest_the_base
from jaxtrain.ocr._design import Design
from jaxtrain.ocr._handwriting._glyphs import _thinned

TEXTS = ["the house stands near the river", "une lettre de ma mère", "wir haben das Buch gelesen"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_thinning_leaves_the_middle_of_a_stroke_in_one_piece():
    distances = np.hypot(*np.mgrid[-20:21, -20:21])
    line = _thinned(np.abs(distances - 14) < 4)
    assert np.abs(distances[line] - 14).max() < 2
    assert ndimage.label(line, np.ones((3, 3)))[1] == 1
    assert ndimage.label(~line)[1] == 2  # The ring is still closed.
    assert line.sum() < 1.1 * 2 * np.pi * 14


def test_handwritten_lines_are_seeded_and_each_is_different(caplog):
    text = ["mína q̃", "שלום", "\u200d"]
    first, again = (jt.ocr.synth(text, out, handwritten=True, count=3) for out in "ab")
    assert first[0].read_bytes() == again[0].read_bytes() != first[2].read_bytes()
    assert {Image.open(file).height for file in first} == {48}
    assert "line 2 needs shaping" in caplog.text


def test_the_base_is_small_and_reads_fonts_that_it_has_not_seen():
    assert FILE.stat().st_size < 6e6
    lines = jt.ocr.synth(TEXTS, "lines", handwritten=True, count=6)
    assert jt.ocr.load("handwriting", devices=1).test(lines)["cer"] < 0.15


def test_the_base_has_learnt_only_the_training_lines_of_its_manuscripts(real_data):
    base, froc = jt.ocr.load("handwriting", devices=1), real_data / "ocr/froc"
    lines = [froc / (froc / f"{x}.txt").read_text().split()[0] for x in ("train", "val", "test")]
    report = base.test(lines)
    assert (report["learnt_left_out"], report["lines"]) == (1, 2)


@pytest.mark.parametrize(
    ("form", "entries"), [(None, {"ł", "ź", "7", "é"}), ("NFD", {"ł", "\u0301", "7", "e\u0301"})]
)
def test_fine_tuning_adds_characters_resumes_and_exports(form, entries):
    lines = jt.ocr.synth(["the łódź", "the łąka"], "handwriting", handwritten=True)
    options = {"devices": 1, "workdir": "run", "progress": False, "optimizer": "sgd", "lr": 1e-6}
    start = {"valid": lines[1:], "load": "handwriting", "normalization": form, "epochs": 1}
    tuned = jt.ocr.train(lines[:1], **start, **options)
    assert entries <= set(tuned.codec.labels)
    assert json.loads(Path("run/run.json").read_text())["config"]["task"]["options"]["resize"]
    resumed = jt.ocr.train(lines[:1], resume=True, **options)
    assert resumed.codec == tuned.codec
    tuned.export("tuned.safetensors")
    assert jt.ocr.load("tuned.safetensors").codec == tuned.codec


def test_in_nfd_the_base_keeps_the_classes_of_its_accented_letters():
    base = jt.ocr.load("handwriting", devices=1)
    codec = Design(jt.ocr.OcrOptions(load=base, normalization="NFD")).loaded.codec
    assert codec.encode("e\u0301te\u0301") == base.codec.encode("\xe9t\xe9")
    assert all(unicodedata.is_normalized("NFD", entry) for entry in codec.labels)


def test_a_run_of_the_same_name_comes_before_the_base():
    Path("handwriting").mkdir()
    assert names_the_base("handwriting")
    assert not names_the_base("./handwriting")
    Path("handwriting/run.json").touch()
    assert not names_the_base("handwriting")


@pytest.mark.parametrize(
    ("texts", "options", "is_suggested"),
    [
        (TEXTS, {}, True),
        (TEXTS * 400, {}, False),
        (["ἐν ἀρχῇ ἦν ὁ λόγος"], {}, False),
        (TEXTS, {"spec": "small"}, False),
        (TEXTS, {"load": "handwriting"}, False),
    ],
)
def test_the_base_is_suggested_for_few_latin_lines(texts, options, is_suggested, capsys):
    suggest_the_base(jt.ocr.OcrOptions(**options), texts)
    assert ("--load handwriting" in capsys.readouterr().err) == is_suggested
