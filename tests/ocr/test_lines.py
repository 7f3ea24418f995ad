"""`jt.ocr.lines` and `jt.ocr.score`, for a training of one's own."""

import shutil

import numpy as np
import pandas as pd
import pytest
from flax import nnx
from lines import QUICK, drawn, glyph_lines, wired, write_lines
from pages import write_page

import jaxtrain as jt
from jaxtrain.data import epoch_rng
from jaxtrain.ocr import _train_network

LINES = glyph_lines(8)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def whole(batches):
    return [batch.take(np.arange(batch.rows)) for batch in batches]


def test_train_learns_from_the_very_batches_that_lines_gives(monkeypatch):
    def fit(model, objective, batches, **keywords):
        raise StopIteration(batches)

    monkeypatch.setattr(_train_network, "fit", fit)
    page = write_page("page", ["ab c", "ca b", "bb ac", "c"], baselines=True)
    with pytest.raises(StopIteration) as stopped:
        jt.ocr.train(page, **QUICK | {"augment": True})
    lines = jt.ocr.lines(page, batch_size=4, height=24, partition=0.9)
    ours, theirs = (whole(x.batches(epoch_rng(0, 9))) for x in (lines, stopped.value.value))
    np.testing.assert_equal(ours, theirs)
    assert len(lines.names) == 3 and not set(lines.names) & set(lines.valid.names)


def test_lines_without_a_transcription_have_no_labels_and_no_ctc_loss(tmp_path, caplog):
    folder = write_lines(tmp_path / "lines", [(drawn("ab"), "ab"), *LINES[:2]])
    (folder / "001.gt.txt").unlink()
    (folder / "002.gt.txt").write_text("")
    (batch,) = lines = jt.ocr.lines(folder, codec=wired().codec)
    assert lines.texts == ["ab", None, None] and not caplog.text
    assert lines.decode(batch.labels) == [lines.texts[x] or "" for x in batch.lines]
    net, is_first = wired().model.module, batch.lines == 0
    np.testing.assert_array_equal(
        net.loss(batch.images, batch.widths, batch.labels).weights, is_first
    )
    for labels in (
        jt.layers.ctc_decode(*net(batch.images, batch.widths)),
        net.decode(batch.images, batch.widths)[0],
    ):
        read = dict(zip(batch.lines, lines.decode(labels), strict=True))
        assert read == {0: "ab", 1: LINES[0][1], 2: LINES[1][1]}
    with pytest.raises(ValueError, match="ctc_decode makes labels of logits"):
        lines.decode(net(batch.images, batch.widths)[0])

    assert jt.ocr.lines(folder, transcriptions="required").texts == ["ab"]
    ignored = jt.ocr.lines(folder, transcriptions="ignored")
    assert (ignored.texts, ignored.codec) == ([None] * 3, None)


def test_a_models_reading_in_a_page_is_no_transcription():
    page = write_page("page", ["ab c", "ca b"], baselines=False)
    wired().predict(page, write="read")
    shutil.copy("read/p.xml", page)
    assert jt.ocr.lines(page).texts == [None, None]
    assert jt.ocr.lines(page, allow_uncorrected=True).texts == ["ab c", "ca b"]


def test_validation_has_the_same_codec_its_whole_texts_and_the_same_passes():
    lines = jt.ocr.lines(LINES, valid=[LINES[0], (drawn("ab"), "azb")], augment=lambda x, _: x // 2)
    assert len(lines.names) == 7 and lines.valid.codec == lines.codec == jt.ocr.Codec("abc")
    (batch,) = lines.valid
    assert lines.valid.texts[1] == "azb" and lines.decode(batch.labels)[1] == "ab"
    assert batch.pixels.max() == 255 and next(iter(lines)).pixels.max() == 127
    np.testing.assert_equal(list(lines.valid), [batch])
    assert next(iter(lines)).lines.tolist() != next(iter(lines)).lines.tolist()


def test_right_to_left_labels_run_as_the_image_does_and_decode_to_logical_order():
    (batch,) = lines = jt.ocr.lines([(drawn("ab"), "אב 12")])
    assert lines.codec.decode(batch.labels[0]) == "12 בא"
    assert lines.decode(batch.labels, batch.lines) == ["אב 12"]


def test_an_augmentation_may_change_its_copy_and_a_wider_line_is_squeezed():
    def doubled(image, rng):
        image[:4] = 9
        return np.repeat(image[..., 0], 2, axis=1)

    lines = jt.ocr.lines([(drawn("abca"), "abca")], augment=doubled)
    (batch,), (plain,) = lines, whole(lines.batches(None))
    assert batch.widths == batch.pixels.shape[2] == 96 and (batch.pixels[:, :4] == 9).all()
    assert not plain.pixels[:, :4].any()
    assert np.abs(batch.images - plain.images)[:, 4:].mean() < 0.01  # No letter was cut off.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": lambda x, rng: x / 255}, r"uint8 of shape \(48, any width, 1\).*got float64"),
        ({"augment": lambda x, rng: x[2:]}, r"got uint8 of shape \(46, 96, 1\)"),
        ({"augment": lambda x, rng: x[:, :0]}, r"got uint8 of shape \(48, 0, 1\)"),
        ({"augment": lambda x, rng: None}, "got None"),
        ({"augment": lambda x: x}, "takes two arguments"),
        ({"augment": "heavy"}, "True, False or a function"),
        ({"codec": ["a", "b"]}, r"lacks these characters.*\n  c"),
        ({"valid": LINES[:1], "partition": 0.5}, "not both"),
        ({"epochs": 3}, "no option 'epochs'"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        jt.ocr.lines(LINES, **options)


def test_a_run_of_ones_own_refuses_another_augmentation_and_owns_its_record(tmp_path):
    def fit(data, **options):
        model = jt.Model("q", nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
        objective = lambda net, batch: net(batch[0][:, 0, 0] / 255)  # noqa: E731
        jt.fit(model, objective, data, workdir="run", epochs=1, progress=False, **options)

    fit(jt.ocr.lines(LINES, augment=lambda x, rng: x // 2))
    with pytest.raises(ValueError, match="augment was"):
        fit(jt.ocr.lines(LINES, augment=lambda x, rng: x // 3), resume=True)
    assert (tmp_path / "run/learnt.json.gz").exists()
    fit([(np.zeros((8, 1, 1, 1)),)], overwrite=True)
    assert not (tmp_path / "run/learnt.json.gz").exists()


def test_score_counts_as_test_does(tmp_path):
    shown = ["ab c", "cab", "bb", "a", "c"]
    truths = [" ab  c\u200e", "c\u0327ab a", "ab", "", "c"]
    pairs = [(drawn(x), truth) for x, truth in zip(shown, truths, strict=True)]
    pairs[-1] = np.full((48, 64), np.nan), "c"
    tested = wired().test(pairs, normalization="NFC")
    report = jt.ocr.score(truths, wired().predict([x for x, _ in pairs]), normalization="NFC")
    assert report.items() <= tested.items() and report.readings == tested.readings
    assert [report[x] for x in ("errors", "chars", "lines", "skipped")] == [4, 11, 3, 2]
    assert jt.ocr.score(["e\u0301"], ["\xe9"])["chars"] == 2
    assert report.per_line["errors"].tolist() == [3, 1, 0]
    report.write_html(tmp_path / "report.html")
    with pytest.raises(ValueError, match="each of the 2 truths; got 1"):
        jt.ocr.score(["a", "b"], ["a"])
    assert jt.ocr.score(pd.Series(["ab", None]), pd.Series(["ac", "d"]))["cer"] == 0.5


@pytest.mark.parametrize("texts", ["ab", {"line": "ab"}, {"ab"}, pd.DataFrame({"text": ["ab"]})])
def test_score_refuses_what_is_not_a_list_of_texts(texts):
    with pytest.raises(TypeError, match="a text for each line"):
        jt.ocr.score(texts, texts)


@pytest.mark.parametrize("image", [np.zeros((48, 90), np.uint8), np.zeros((48, 90, 1))])
def test_distort_refuses_what_is_not_a_line_in_bytes(image):
    with pytest.raises(ValueError, match="takes uint8 of shape"):
        jt.ocr.distort(image, np.random.default_rng(0))
