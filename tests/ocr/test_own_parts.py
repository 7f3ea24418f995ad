"""A recogniser with a user's optimiser, augmentation, metric, loss, decoding or first weights."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from lines import drawn, glyph_lines, write_lines
from lxml import etree
from machine import UP_TO_TWO
from pages import write_page
from regression import assert_same, snapshot

import jaxtrain as jt
from jaxtrain.ocr._decoding import Mark
from jaxtrain.ocr._voting import voted_labels

LINES, HELD_OUT = glyph_lines(32), glyph_lines(8, seed=1)
IMAGES, TEXTS = map(list, zip(*HELD_OUT, strict=True))
BARE = {"devices": UP_TO_TWO, "progress": False}
BRIEF = BARE | {"valid": HELD_OUT, "epochs": 1, "batch_size": 4, "augment": False}
SLOTS = 6


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Slots(jt.zoo.RecognizerNet):
    """Reads each 8 columns after the margin as one label, with no frames and no blanks."""

    height = 24

    def __init__(self, spec, *, rngs, start=None):
        self.body = nnx.Linear(24, 8, rngs=rngs)
        self.output = nnx.Linear(8, spec.classes, rngs=rngs)
        self.tokens = nnx.Param(jax.random.normal(rngs(), (spec.classes + 1,)))
        if start is not None and Path(start).is_dir():
            jt.load_run(start).restore(jt.Model("body", self.body))
        elif start is not None:
            jt.Model("body", self.body).load_parameters(start)

    def logits(self, images):
        return self.output(self.body(images[:, :, 20 : 20 + 8 * SLOTS : 8, 0].swapaxes(1, 2)))

    def loss(self, images, widths, labels):
        wanted = jnp.pad(labels, ((0, 0), (0, SLOTS)))[:, :SLOTS]
        logits = self.logits(images)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, wanted)
        return jt.Loss(losses, metrics={"accuracy": logits.argmax(-1) == wanted})

    def decode(self, images, widths):
        chances = jax.nn.softmax(self.logits(images))
        return chances.argmax(-1), chances.max(-1)


def train(lines=LINES, **options):
    return jt.ocr.train(lines, **BRIEF | {"model": Slots} | options)


def interrupt(record):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(workdir=tmp_path_factory.mktemp("run"), epochs=6, lr=0.1, warmup=2)


def test_a_network_with_its_own_loss_and_decoding_is_trained_loaded_and_tested(trained):
    assert trained.run.history[-1]["accuracy"] > 0.99 and trained.run.best_value == 0
    loaded = jt.ocr.load(trained.run.workdir, devices=UP_TO_TWO)
    for line, text in zip(loaded.predict(IMAGES), TEXTS, strict=True):
        assert (line.text, line.positions, len(line.confidences)) == (text, (), len(text))
    report = loaded.test([*HELD_OUT, (drawn("abc"), "aaz")], per_line="lines.csv")
    report.write_html("report.html")
    assert report["errors"] == 2 and Path("report.html").read_text().count("<img") == 1
    worst, losses = report.per_line.iloc[0], report.per_line["loss"]
    (batch,) = jt.ocr.lines([(drawn("abc"), "aa")], height=24, codec=loaded.codec)
    expected = loaded.model.module.loss(batch.images, batch.widths, batch.labels).values.sum()
    assert worst["truth"] == "aaz" and losses[0] == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("kind", ["alto", "page"])
def test_without_positions_a_page_gets_its_texts_and_no_word_boxes(trained, kind):
    read = trained.predict(write_page(kind, ["abca", "cbb"], ["old", ""]), write="out")
    assert [line.text for line in read] == ["abca", "cbb"]
    assert [x.truth for x in trained.test("out/p.xml").readings] == ["abca", "cbb"]
    copy = etree.parse("out/p.xml")
    boxes = [(x.get("HPOS"), x.get("WIDTH")) for x in copy.iter("{*}String", "{*}Word")]
    assert boxes == ([("40", "63")] * 2 if kind == "alto" else [])


def test_what_needs_ctcs_frames_is_refused(trained):
    for options in ({"beam": 2}, {"ngram": 2}):
        with pytest.raises(ValueError, match="Slots has its own decoding"):
            trained.predict(IMAGES, **options)
    with pytest.raises(ValueError, match="align needs CTC's frames"):
        trained.align(HELD_OUT)


def test_its_own_decoding_is_what_is_exported(trained):
    images = np.stack([drawn(text)[::2, ::2, None] for text in ("cab", "aabc")])
    labels = jt.ocr.jax_export(trained).call(images, np.int32([32, 32]))
    assert [trained.codec.decode(row) for row in np.asarray(labels)] == ["cab", "aabc"]


def test_its_positions_are_in_the_pixels_of_the_image(trained):
    class PlacedSlots(Slots):  # A class that can't be imported trains too.
        def decode(self, images, widths):
            columns = 16 + 8 * (jnp.arange(SLOTS)[:, None] + jnp.arange(2))
            return *super().decode(images, widths), jnp.broadcast_to(
                columns, (len(images), SLOTS, 2)
            )

    placed = train(model=PlacedSlots)
    placed.model.sync_from(trained.model)
    assert placed.predict([drawn("cab")])[0].positions == ((0, 16), (16, 32), (32, 48))


def test_no_line_is_too_long_for_it_and_new_characters_keep_the_old_weights(trained, caplog):
    lines = [*glyph_lines(3, seed=2), (drawn("a"), "z" * 70)]
    tuned = train(lines, model=None, load=trained, resize="add", lr=0.0, robust=True)
    assert "z" in tuned.codec.labels and not caplog.text
    old, new = snapshot(trained.model), snapshot(tuned.model)
    np.testing.assert_array_equal(new["output/kernel"][:, :4], old["output/kernel"])
    np.testing.assert_array_equal(new["tokens"][np.array([0, 1, 2, 3, 5])], old["tokens"])


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("loss", lambda x: x.mean(), r"loss must return values of shape \(3, ...\)"),
        ("decode", lambda x: x.argmax(-1), "decode must return whole-number labels and their"),
        ("decode", lambda x: (x.max(-1), x.argmax(-1)), r"each of shape \(3, steps\)"),
    ],
)
def test_a_wrong_result_is_refused_before_training(method, result, message, monkeypatch):
    monkeypatch.setattr(Slots, method, lambda self, images, *_: result(self.logits(images)))
    with pytest.raises(ValueError, match=message):
        train(workdir="run")
    assert not Path("run").exists()


def test_labels_are_voted_on_by_their_confidence():
    def vote(*readings):
        marks = [[Mark(int(x), 0, 0, chance) for x in text] for text, chance in readings]
        return "".join(str(mark.label) for mark in voted_labels(marks))

    assert vote(("2234", 0.4), ("124", 0.4), ("12344", 0.4)) == "1234"
    assert vote(("13", 0.4), ("13", 0.4), ("23", 0.9)) == "23"


def test_an_ensemble_votes_and_its_best_member_has_the_highest_of_a_metric_that_rises():
    values = iter([1.0, 3.0, 2.0])
    options = {"monitor": "val_mine", "monitor_mode": "max", "lr": 0.1, "warmup": 2}
    voters = train(LINES, ensemble=3, evaluate=lambda _: {"mine": next(values)}, **options)
    assert voters.best == 1 and voters.model is voters.members[1].model
    for member, bias in zip(voters.members, [1, 2, 2], strict=True):
        member.model.module.output.bias[...] = 99 * jnp.eye(4)[bias]
    assert voters.predict(IMAGES[:1])[0].text == "b" * SLOTS


def test_a_run_resumes_only_with_the_same_optimizer_augmentation_and_metric():
    images, steps = [], []

    def noise(amount, images):
        return lambda x, rng: images.append(1) or x ^ rng.integers(amount, size=x.shape, dtype="u1")

    def wrong(power):
        def evaluate(readings, recognizer):
            assert readings["truth"].tolist() == TEXTS and recognizer.codec.classes == 4
            return {"wrong": (readings["errors"] ** power).sum()}

        return evaluate

    own = {"optimizer": optax.adam(0.1), "augment": noise(9, images), "evaluate": wrong(2)}
    options = own | {"monitor": "val_wrong", "epochs": 2}
    whole = train(on_step=lambda x: steps.append(x["step"]), on_step_every=4, **options)
    assert steps == [4, 8, 12, 16] and len(images) == 1 + 2 * len(LINES)  # One is a trial.
    assert whole.run.best_value == min(record["val_wrong"] for record in whole.run.history)
    with pytest.raises(KeyboardInterrupt):
        train(workdir="run", on_epoch=interrupt, **options)

    def resume(parts, how=True):
        return jt.ocr.train(LINES, valid=HELD_OUT, workdir="run", resume=how, **BARE, **parts)

    others = {"optimizer": optax.adam(0.2), "augment": noise(8, []), "evaluate": wrong(3)}
    for name, other in others.items():
        with pytest.raises(ValueError, match=f"trained with {name}= of your own"):
            resume(own | {name: None})
        with pytest.raises(ValueError, match=f"(?s){name}.* was .*force-resume"):
            resume(own | {name: other})
    with pytest.raises(ValueError, match="augment was"):
        resume(own | {"augment": True})
    assert_same(resume(own).model, whole.model)
    assert len(resume(others | {"epochs": 3}, "force").run.history) == 3


def test_a_frozen_backbone_stays_with_an_optax_optimizer_and_its_masks(trained):
    def is_kernel(params):
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    decay_alone = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.1, is_kernel))
    options = {"model": None, "load": trained, "allow_learnt": True, "freeze_backbone": 7}
    old, new = snapshot(trained.model), snapshot(train(optimizer=decay_alone, **options).model)
    for name, steps in {"output/kernel": 8, "body/kernel": 1, "output/bias": 0}.items():
        np.testing.assert_allclose(new[name], old[name] * 0.9**steps, rtol=1e-5)
    with pytest.raises(ValueError, match="none can be held back"):
        train(optimizer=optax.contrib.schedule_free_adamw(0.1), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optax.sgd(0.1), "lr": 0.1}, "has its own settings. Leave out lr"),
        ({"monitor": len}, "evaluate=lambda readings"),
        ({"monitor": "val_mine"}, "val_cer"),
        ({"on_step": lambda record, model: None}, "must be called recognizer"),
        ({"evaluate": lambda readings: {"cer": 0}}, "has a val_cer already"),
    ],
)
def test_bad_parts_are_refused(options, message):
    with pytest.raises(jt.JaxtrainError, match=message):
        train(**options)


def test_a_run_loads_resumes_and_is_fine_tuned_when_its_networks_file_is_gone():
    body = jt.Model("body", nnx.Linear(24, 8, rngs=nnx.Rngs(7)))
    body.save_parameters("body.weights")
    options = {"model_options": {"start": "body.weights"}, "epochs": 2}
    whole = train(**options)
    with pytest.raises(KeyboardInterrupt):
        train(workdir="run", on_epoch=interrupt, **options)
    jt.Model("other", nnx.Linear(3, 3, rngs=nnx.Rngs(0))).save_parameters("body.weights")
    jt.ocr.load("run")
    Path("body.weights").unlink()
    jt.ocr.train(LINES, valid=HELD_OUT, workdir="run", resume=True, **BARE)
    train(model=None, load="run", workdir="tuned", lr=0.0)
    shutil.rmtree("run")
    jt.ocr.train(LINES, valid=HELD_OUT, workdir="tuned", resume=True, epochs=2, **BARE)
    loaded = jt.ocr.load("tuned", devices=UP_TO_TWO)
    assert_same(loaded.model, whole.model)
    assert not loaded.test(HELD_OUT)["learnt_is_known"]  # A file has no record of its lines.


def test_lines_whose_text_was_in_pretraining_count_as_learnt_and_no_others(tmp_path):
    unread = [(image, None) for image in IMAGES[2:]]
    batches = jt.ocr.lines([*HELD_OUT[:2], *unread], height=24, augment=False)
    body = jt.Model("body", nnx.Linear(24, 8, rngs=nnx.Rngs(7)))
    objective = lambda net, batch: net(batch.images[..., 0].swapaxes(1, 2)) ** 2  # noqa: E731
    jt.fit(body, objective, batches, epochs=1, workdir="body", **BARE)

    task = tmp_path / "task"
    for name, pairs in {"train": LINES, "val": HELD_OUT[2:4], "test": HELD_OUT[1::3]}.items():
        files = sorted(write_lines(task / name, pairs).glob("*.png"))
        (task / f"{name}.txt").write_text("\n".join(map(str, files)))
    own = {"model": Slots, "optimizer": optax.adam(0.1), "augment": lambda x, rng: x}
    own |= {"epochs": 4, "batch_size": 4, "devices": UP_TO_TWO}
    results = jt.experiments.benchmark(task, [own, own | {"start": "body"}], progress=False)
    assert results["cer"][0] == 0 and "has learnt 1 of the lines" in results["error"][1]
    with pytest.raises(ValueError, match="has its own decoding"):
        jt.experiments.benchmark(task, own | {"ngram": 3})

    train(model_options={"start": "body"}, workdir="run")
    shutil.rmtree("body")
    report = jt.ocr.load("run", devices=UP_TO_TWO).test(HELD_OUT)
    assert (report["learnt_left_out"], report["lines"], report["learnt_is_known"]) == (2, 6, True)
