import numpy as np
import pytest
from lines import glyph_lines, write_lines
from PIL import Image

import jaxtrain as jt

LINES, HELD_OUT = glyph_lines(64), glyph_lines(12, seed=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {"epochs": 6, "warmup": 10, "lr": 4e-3, "devices": 2, "progress": False}
    return jt.ocr.train(LINES, valid=HELD_OUT, workdir=folder, **options)


def test_a_recogniser_learns_to_read(trained):
    predictions = trained.predict([image for image, _ in HELD_OUT])
    assert [line.text for line in predictions] == [text for _, text in HELD_OUT]


def test_a_loaded_run_scores_files_as_validation_did(trained, tmp_path):
    write_lines(tmp_path, HELD_OUT)
    scores = jt.ocr.load(trained.run.workdir).test(tmp_path)
    assert scores["cer"] == trained.run.best_value
    assert (scores["lines"], scores["chars"]) == (12, sum(len(text) for _, text in HELD_OUT))


def test_an_unknown_character_is_an_error_and_a_bad_line_is_skipped(trained, tmp_path, caplog):
    (first, text), second = HELD_OUT[:2]
    write_lines(tmp_path, [(first, f"{text}é"), second, second])
    (tmp_path / "002.png").write_bytes(b"not an image")
    scores = trained.test(tmp_path)
    assert (scores["errors"], scores["lines"], scores["skipped"]) == (1, 2, 1)
    assert "002.png is not a readable image" in caplog.text


def test_every_kind_of_image_reads_alike(trained, tmp_path):
    pixels, text = HELD_OUT[0]
    grey = Image.fromarray(pixels)
    ink = Image.fromarray(np.dstack([0 * pixels] * 3 + [255 - pixels]))
    deep = Image.fromarray(pixels.astype(np.uint16) * 257)
    for index, image in enumerate([*map(grey.convert, ("1", "P", "RGB")), ink, deep]):
        image.save(tmp_path / f"{index}.png")
    assert [line.text for line in trained.predict(tmp_path)] == [text] * 5
