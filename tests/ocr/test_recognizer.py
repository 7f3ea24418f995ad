import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx
from lines import QUICK, TINY, glyph_lines, write_lines
from machine import UP_TO_TWO
from regression import assert_same, snapshot

import jaxtrain as jt
from jaxtrain.ocr._predictions import Reading
from jaxtrain.ocr._report import make_report

LINES, HELD_OUT = glyph_lines(64), glyph_lines(12, seed=1)
IMAGES, TEXTS = map(list, zip(*HELD_OUT, strict=True))
OTHERS = glyph_lines(16, seed=2, shapes={"c": (30, 42), "d": (8, 42), "A": (0, 8)})
KERNEL, BIAS = "layers/O_3/kernel", "layers/O_3/bias"


def train(lines=LINES, **options):
    return jt.ocr.train(lines, **QUICK | {"valid": HELD_OUT[:2], "epochs": 1} | options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(valid=HELD_OUT, workdir=tmp_path_factory.mktemp("run"), epochs=12)


def test_a_recogniser_reads_each_letter_where_it_stands(trained):
    predictions = trained.predict(IMAGES)
    assert [line.text for line in predictions] == TEXTS
    for line in predictions:
        assert all(0.3 < confidence <= 1 for confidence in line.confidences)
        middles = np.mean(line.positions, axis=1)
        np.testing.assert_allclose(middles, 16 * np.arange(len(line.text)) + 7.5, atol=12)


def test_a_moved_run_scores_as_validation_did_and_keeps_its_text(trained, tmp_path):
    loaded = jt.ocr.load(
        shutil.copytree(trained.run.workdir, tmp_path / "moved"), devices=UP_TO_TWO
    )
    report = loaded.test(write_lines(tmp_path / "lines", HELD_OUT))
    assert report["cer"] == pytest.approx(trained.run.best_value)
    assert (report["lines"], report["chars"]) == (12, len("".join(TEXTS)))
    assert [line.text for line in loaded.predict(IMAGES, ngram=3)] == TEXTS
    (events,) = (tmp_path / "moved/tensorboard").iterdir()
    assert all(x in events.read_bytes() for x in (b"\x89PNG", f"read   {TEXTS[0]}".encode()))


def test_an_unknown_character_is_an_error_and_a_bad_line_is_listed(trained, tmp_path):
    write_lines(tmp_path, [(IMAGES[0], f"{TEXTS[0]}<"), HELD_OUT[1], HELD_OUT[1]])
    (tmp_path / "002.png").write_bytes(b"not an image")
    report = trained.test(tmp_path)
    assert (report["deletions"], report["errors"], report["lines"], report["skipped"]) == (
        1,
        1,
        2,
        1,
    )
    report.write_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 1 and "<del>&lt;</del>" in page
    assert "002.png" in page and "002.png" in str(report)
    assert [bool(line.problem) for line in trained.predict(tmp_path)] == [False, False, True]


def test_the_report_counts_each_kind_of_error():
    pairs = [("cat αβ", "cut α"), ("a b", "a bb")]
    report = make_report([Reading("", *pair, 0) for pair in pairs], [], list)
    counts = {"chars": 9, "errors": 3, "insertions": 1, "deletions": 1, "substitutions": 1}
    assert (counts | {"cer": 1 / 3, "wer": 3 / 4}).items() <= dict(report).items()
    assert report["scripts"]["Greek"] == {"chars": 2, "missed": 1, "accuracy": 0.5}
    assert {"truth": "a", "read": "u", "count": 1} in report["confusions"]


def test_an_export_records_the_history_up_to_the_best_epoch(trained, tmp_path):
    trained.export(tmp_path / "model.safetensors")
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        (metadata,) = json.loads(file.metadata()["kraken_meta"]).values()
    best = trained.run.best
    assert (
        metadata["hyper_params"]["completed_epochs"] == len(metadata["accuracy"]) == best["epoch"]
    )
    assert metadata["accuracy"][-1] == [best["step"], 1 - best["val_cer"]]


def test_right_to_left_lines_come_back_in_logical_order():
    def hebrew(pairs):
        return [(x, text[::-1].translate(str.maketrans("abc", "אב("))) for x, text in pairs]

    recognizer = train(hebrew(LINES), valid=hebrew(HELD_OUT), epochs=12)
    assert ")" in recognizer.codec.labels and "(" not in recognizer.codec.labels
    assert [line.text for line in recognizer.predict(IMAGES)] == [x for _, x in hebrew(HELD_OUT)]


def test_epochs_that_read_nothing_do_not_use_up_the_patience():
    run = train(LINES[:4], lr=0.0, patience=1, epochs=4, valid=[(IMAGES[0], "zz")]).run
    assert len(run.history) == 4


def test_a_text_too_long_for_its_frames_is_skipped_and_leaves_no_label(caplog):
    sliver = np.zeros((48, 4), np.uint8)  # Padded to 33 columns, of which the pooling makes 4.
    lines = [*LINES[:4], (sliver, "zzz"), (sliver, "aab")]
    recognizer = train(lines, spec="[1,12,0,1 Mp12,8]")
    assert "image 5 has a text too long for its image (5 frames needed, 4 made)" in caplog.text
    assert "Skipped 1 of 6" in caplog.text and "z" not in recognizer.codec.labels


def test_a_resumed_run_with_augmentation_ends_bit_identical(tmp_path):
    options = {"augment": True, "schedule": "constant", "valid": None, "resume": True}
    whole = train(workdir=tmp_path / "whole", epochs=2, **options)
    train(workdir=tmp_path / "parts", epochs=1, **options)
    parts = train(workdir=tmp_path / "parts", epochs=2, **options)
    assert parts.run.history == whole.run.history
    with pytest.raises(ValueError, match="checksum"):
        train([(LINES[0][0], "cab"), *LINES[1:]], workdir=tmp_path / "parts", **options)


def test_unknown_characters_are_named_with_a_file_before_training(trained, tmp_path):
    write_lines(tmp_path / "lines", [LINES[0], (IMAGES[5], "ad")])
    with pytest.raises(ValueError, match=r"d \(U\+0064\) in .*001.png\n.*--resize add"):
        train([tmp_path / "lines"], spec=None, load=trained, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("resize", "alphabet"), [("add", "abcAd"), ("union", "abcAd"), ("new", "cAd")]
)
def test_resizing_keeps_the_weights_of_the_labels_that_stay(trained, resize, alphabet):
    tuned = train(OTHERS, spec=None, load=trained.run.workdir, resize=resize, lr=0.0)
    assert tuned.codec == jt.ocr.Codec(alphabet)
    old, new = snapshot(trained.model), snapshot(tuned.model)
    stay = sorted(set(alphabet) & set("abc"))
    was, now = ([0, *x.codec.encode("".join(stay))] for x in (trained, tuned))
    for name in (KERNEL, BIAS):
        old[name], new[name] = old[name][..., was], new[name][..., now]
    assert_same(old, new)


def test_a_frozen_backbone_stays_while_appended_layers_learn(trained):
    tuned = train(OTHERS, load=trained, append=2, spec="[Lfys4]", freeze_backbone=99)
    assert tuned.spec == "[1,24,0,1 Cr{C_0}3,3,8 Mp{Mp_1}2,2 Lfys{L_2}4 O{O_3}1c4]"
    old, new = snapshot(trained.model), snapshot(tuned.model)
    np.testing.assert_array_equal(old["layers/C_0/kernel"], new["layers/C_0/kernel"])
    assert new[BIAS][1:].any()
    with pytest.raises(ValueError, match="3 S"):
        train(OTHERS, load=trained, append=9, spec=TINY)


def test_a_frozen_backbone_stays_while_the_output_learns(trained):
    old = snapshot(trained.model)
    new = snapshot(train(spec=None, load=trained, freeze_backbone=99).model)
    assert {name for name in old if not np.array_equal(old[name], new[name])} == {KERNEL, BIAS}


def test_training_reports_its_alphabet_and_what_only_validation_has(capsys):
    lines = [(IMAGES[0], "a b"), (IMAGES[1], "aa")]
    train(lines, valid=[(IMAGES[2], "az")], verbose=True)
    told = " ".join(capsys.readouterr().err.split())
    assert "2 lines with 3 different characters" in told
    assert "3 a 1 SPACE 1 b Only in the validation lines: z" in told


def test_an_ngram_model_of_another_text_steers_the_reading(trained, tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("\n".join(["abab"] * 200))
    plain = trained.predict(IMAGES, ngram=3)
    steered = trained.predict(IMAGES, ngram=3, ngram_weight=10, ngram_text=file)
    count_c = [sum(line.text.count("c") for line in lines) for lines in (plain, steered)]
    assert count_c[1] < count_c[0] / 2
    file.write_text("xyz")
    with pytest.raises(ValueError, match="has no text in the model's alphabet"):
        trained.predict(IMAGES, ngram=3, ngram_text=file)


@jt.zoo.register("columns")
class Columns(jt.zoo.RecognizerNet):
    height = 12

    def __init__(self, spec, *, rngs, extra=0):
        self.head = nnx.Linear(spec.height, spec.classes + extra, rngs=rngs)

    def __call__(self, images, widths):
        return self.head(jnp.swapaxes(images[..., 0], 1, 2)), widths


def test_a_users_network_trains_reloads_and_is_resized(tmp_path):
    codec = {"a": [1], "b": [2], "c": [3], "ab": [4]}
    first = train(spec=None, model="columns", codec=codec, workdir=tmp_path)
    assert_same(jt.ocr.load(tmp_path).model, first.model)
    tuned = train(OTHERS, spec=None, load=tmp_path, resize="add", lr=0.0)
    np.testing.assert_array_equal(tuned.model.module.head.bias[:5], first.model.module.head.bias[:])
    with pytest.raises(ValueError, match="must return logits of shape"):
        train(spec=None, model=Columns, model_options={"extra": 1})
    with pytest.raises(ValueError, match="only VGSL"):
        first.export(tmp_path / "model.safetensors")
