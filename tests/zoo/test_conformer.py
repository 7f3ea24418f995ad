import numpy as np
import pytest
from lines import QUICK, glyph_lines
from rounding import FORMATS, rounding_of
from series import Linear, weekly_sales

import jaxtrain as jt
from jaxtrain.zoo import _registry

SMALL = {"stem": "Mp4,4", "width": 16, "layers": 1, "heads": 2, "hidden": 16, "kernel": 3}


def test_a_conformer_learns_and_reads_alike_when_loaded_padded_or_rounded(tmp_path):
    options = QUICK | {"spec": None, "model": "conformer", "model_options": SMALL, "epochs": 12}
    jt.ocr.train(glyph_lines(60), workdir=tmp_path, **options)
    recognizer = jt.ocr.load(tmp_path)
    images, texts = zip(*glyph_lines(8, seed=1), strict=True)
    assert [x.text for x in recognizer.predict(images)] == list(texts)
    for chip in FORMATS:
        with rounding_of(chip):
            assert [x.text for x in recognizer.predict(images)] == list(texts)

    line = np.random.default_rng(0).random((1, 48, 40, 1), np.float32)
    padded = np.pad(line, [(0, 0), (0, 0), (0, 24), (0, 0)])
    (alone, _), (logits, frames) = (recognizer.model(x, np.array([40])) for x in (line, padded))
    np.testing.assert_allclose(logits[:, : frames[0]], alone, atol=1e-4)
    with pytest.raises(jt.JaxtrainError, match="kraken"):
        recognizer.export(tmp_path / "model.safetensors")


def test_a_conformer_is_no_forecaster():
    with pytest.raises(ValueError, match="conformer reads text lines"):
        jt.forecast.train(weekly_sales(), horizon=7, model="conformer")


def test_a_run_of_a_users_own_conformer_still_finds_that_class():
    assert _registry.find_network("conformer", "series:Linear") is Linear
