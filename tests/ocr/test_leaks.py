"""No score comes from a line that the model has learnt, unless `allow_learnt` asks for it."""

import gzip
import io
import itertools
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from lines import QUICK, glyph_lines, wired, write_lines
from pages import edit, write_page
from PIL import Image

import jaxtrain as jt
from jaxtrain.ocr import _train, _train_ensemble
from jaxtrain.ocr._input._bands import with_bands
from jaxtrain.ocr._input._cache import with_pixels
from jaxtrain.ocr._input._digests import DigestSet
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._line import Line, Region
from jaxtrain.ocr._input._prepare import ImageSettings, prepared
from jaxtrain.ocr._learnt import learnt_from
from jaxtrain.ocr._passages import without_texts
from jaxtrain.ocr._splits import Splitter

LINES, OTHERS = glyph_lines(20), glyph_lines(4, seed=1)
SHOWN = ["ab c", "ab c", "bb ac"]
ONCE = QUICK | {"epochs": 1}
BOX = Region(np.zeros((4, 2)), None, None)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return jt.ocr.train(LINES, valid=OTHERS[:2], workdir=tmp_path_factory.mktemp("run"), **ONCE)


@pytest.fixture
def sides(monkeypatch):
    """Return a function that gives the names of the training and of the validation lines."""

    def train_one(job, *_):
        raise StopIteration([{line.name for line in x} for x in (job.displayed, job.held_out)])

    def sides(inputs, **options):
        with monkeypatch.context() as patch, pytest.raises(StopIteration) as stopped:
            for module in (_train, _train_ensemble):
                patch.setattr(module, "train_network", train_one)
            jt.ocr.train(inputs, **ONCE | options)
        return stopped.value.value

    return sides


def digests(inputs, **settings):
    return [line.digest for line in prepared(find_lines(inputs), ImageSettings(**settings))]


def pages_of(*sizes, folder="a"):
    return [
        Line(f"{folder}/{page}#{row}", group=f"{folder}/{page}", region=BOX).prepared_as(
            LINES[0][0], source_width=1, digest=f"{page}-{row}"
        )
        for page, size in enumerate(sizes)
        for row in range(size)
    ]


def test_a_line_image_is_known_in_any_lossless_form_and_under_any_settings():
    image = Image.fromarray(LINES[0][0])
    image.convert("RGB").save("one.tif")
    image.convert("P").save("other.png")
    forms = ["one.tif", "other.png", image, LINES[0][0] / 255]
    found = digests(forms) + digests(forms, height=20, channels=3, padding=0)
    for _ in ("written", "read"):
        cached = with_pixels(find_lines(forms), ImageSettings(dewarp=True), "training", "cache")
        found += [line.digest for line in cached]
    assert len(set(found)) == 1
    assert len(set(digests(glyph_lines(200)))) == 200  # Many of these have the same text.


def test_a_line_of_a_page_is_known_in_another_export_and_its_neighbours_are_not():
    first = digests(write_page("page", SHOWN, baselines=True), band=True)
    again = write_page("alto", SHOWN, ["corrected", "c", "b"], folder=Path("june"))
    edit(again, "40,20 103,20 103,67 40,67", "35.5,14 110,22 108,70 38,66")
    known = DigestSet(first)
    assert [known.matches(digest) for digest in digests(again)] == [[x] for x in first]
    other_page = digests(write_page("page", ["c", *SHOWN[1:]], folder=Path("other")))
    assert not any(digest in known for digest in other_page)


def slanted_digests(rows, *, outline=True, baseline=True):
    """The lines fall by 160 pixels and are 24 apart, so their upright boxes are nearly the same."""
    lines, page = [], Image.new("L", (900, 400), 255)
    for row in rows:
        course = np.array([[50.0, 60 + 24 * row], [850, 220 + 24 * row]])
        polygon = np.vstack([course - [0, 18], course[::-1] - [0, -6]])
        region = Region(polygon if outline else polygon[:0], course if baseline else None, None)
        lines.append(Line(str(row), page, region=region, group="page"))
    return [line.digest for line in prepared(with_bands(lines), ImageSettings())]


@pytest.mark.parametrize("form", [{}, {"outline": False}, {"baseline": False}])
def test_a_slanted_line_is_known_by_its_own_course_and_not_by_its_box(form):
    known = DigestSet(slanted_digests([0, 2, 4]))
    assert all(digest in known for digest in slanted_digests([0, 4], **form))
    assert not any(digest in known for digest in slanted_digests([1, 3], **form))


def test_a_split_is_seeded_and_as_near_to_its_share_as_pages_allow():
    lines = pages_of(*[10] * 10)
    kept, held = Splitter(0.8, 0).split(lines)
    assert (len(kept), len(held), len({line.group for line in held})) == (80, 20, 2)
    assert Splitter(0.8, 0).split(lines)[1] == held != Splitter(0.8, 1).split(lines)[1]
    assert [len(part) for part in Splitter(0.8).split(lines[:10])] == [8, 2]
    assert [len(part) for part in Splitter(0.5).split(lines[:11])] == [6, 5]
    for seed in range(6):
        assert len(Splitter(seed=seed).split(lines[:12])[1]) == 2
        assert len(Splitter(seed=seed).split(pages_of(23, 16, 19))[1]) == 16


@pytest.mark.parametrize("sizes", [(16, 19, 23), (30,), (1,) * 30])
def test_copies_stay_together_and_learnt_lines_are_not_held_out(sizes):
    lines = pages_of(*sizes) + pages_of(*sizes, folder="b")
    for seed in range(4):
        splitter = Splitter(seed=seed, learnt=learnt_from(lines[:16]))
        for held in (splitter.split(lines)[1], *splitter.folds(lines, 3)):
            seen = {line.digest for line in lines if line not in held} | splitter.learnt.lines
            assert held and not seen & {line.digest for line in held}


def test_folds_are_even_and_keep_pages_whole_where_they_can():
    lines = pages_of(*[10] * 6)
    assert [len({line.group for line in fold}) for fold in Splitter().folds(lines, 3)] == [2, 2, 2]
    parts = Splitter().folds(lines[:20], 5)
    assert [len(fold) for fold in parts] == [4] * 5 and set().union(*parts) == set(lines[:20])
    with pytest.raises(ValueError, match="smaller --ensemble"):
        Splitter().folds(lines[:2], 3)


def test_a_loaded_model_gets_to_learn_half_of_what_is_new_to_it():
    lines = pages_of(*[1] * 100)
    assert len(Splitter(learnt=learnt_from(lines[:94])).split(lines)[1]) == 3


def test_named_validation_lines_are_left_out_of_training(sides):
    write_lines(Path("all/a"), LINES[:6])
    write_lines(Path("all/b"), LINES[6:8])
    shutil.copytree("all/b", "copy")
    a, b = ({str(file) for file in Path("all", name).glob("*.png")} for name in "ab")
    assert sides("all", valid="all/b") == sides("all/a", valid="all") == [a, b]
    assert sides("all", valid="copy")[0] == a
    assert sides("all", valid="all/b", allow_learnt=True) == [a | b, b]
    for ensemble in (1, 2):
        assert sides("all", valid="all", ensemble=ensemble) == sides("all", ensemble=ensemble)


def test_a_single_line_that_is_to_validate_itself_gets_no_validation_score():
    recognizer = jt.ocr.train([LINES[0]] * 2, valid=LINES[:1], **ONCE)
    assert recognizer.run.best_epoch == 1 and "val_cer" not in recognizer.run.best
    recognizer.export("model.safetensors")
    with pytest.raises(ValueError, match="copies of it, can't be split"):
        jt.ocr.train([LINES[0]] * 2, **ONCE)


def test_what_a_loaded_model_has_learnt_does_not_validate(trained, sides):
    trained.export("model.safetensors")
    for start in (trained, trained.run.workdir, "model.safetensors"):
        options = {"spec": None, "load": start}
        assert sides(LINES + OTHERS, **options)[1] < {f"image {x}" for x in (21, 22, 23, 24)}
    assert sides(OTHERS[:2], valid=[LINES[0], OTHERS[3]], **options)[1] == {"image 2"}
    for more in ({}, {"ensemble": 2}, {"valid": LINES[5:7]}):
        with pytest.raises(ValueError, match=r"has learnt all .* --allow-learnt"):
            sides(LINES[:5], **options, **more)


def test_learnt_lines_are_counted_and_left_out_of_a_test(trained):
    tuned = jt.ocr.train(OTHERS[:1], valid=OTHERS[1:2], load=trained, **ONCE | {"spec": None})
    corrected = [(LINES[0][0], "cccc"), OTHERS[0], OTHERS[2]]
    report = tuned.test(corrected)
    assert [reading.name for reading in report.readings] == ["image 3"]
    assert (report["chars"], report["learnt_left_out"]) == (len(OTHERS[2][1]), 2)
    assert "2 lines that the model has learnt" in str(report)
    assert report.per_line.sort_values("name")["learnt"].tolist() == [True, True, False]


def test_learnt_lines_are_scored_only_on_purpose_and_the_report_says_so(trained):
    loaded = jt.ocr.load(trained.run.workdir, devices=QUICK["devices"])
    with pytest.raises(ValueError, match=r"learnt all 3 of these lines.*--allow-learnt"):
        loaded.test(LINES[:3])
    for purpose in ({"allow_learnt": True}, {"per_line": "lines.csv"}):
        report = loaded.test(LINES[:3], **purpose)
        assert report["lines"] == report["learnt_scored"] == 3 and "has learnt 3" in str(report)
    assert len(Path("lines.csv").read_text().splitlines()) == 4


def test_a_run_without_a_record_takes_its_training_texts_for_its_lines(trained):
    folder = shutil.copytree(trained.run.workdir, Path("old"))
    (folder / "learnt.json.gz").unlink()
    (folder / "training-text.txt.gz").write_bytes(gzip.compress(b"12\nthe quick brown fox jumps"))
    old, image = jt.ocr.load(folder, devices=QUICK["devices"]), OTHERS[0][0]
    lines = [(image, text) for text in ("12", "abc", "the quick  brown fox jumps")]
    assert [reading.name for reading in old.test(lines).readings] == ["image 2"]
    report = old.test(lines[:2])
    assert report["lines"] == 2  # A short text alone shows nothing.
    assert not report["learnt_is_known"] and "no full record" in str(report)
    assert trained.test(lines[:2])["learnt_is_known"]


@pytest.mark.parametrize("kind", ["alto", "page"])
def test_a_models_readings_are_no_truth_until_their_page_is_corrected(kind, sides):
    reader, copy = wired(), Path("read/p.xml")
    reader.predict(write_page(kind, SHOWN, ["cc", "", ""]), write="read", keep_text=True)
    reader.align(copy, write="aligned")
    for each in (copy, "aligned"):
        report = reader.test(each)
        assert (report["lines"], report["skipped"], report["uncorrected"]) == (1, 2, 0)
    assert len(sides(copy, valid=OTHERS)[0]) == 1
    assert reader.test(copy, allow_uncorrected=True)["uncorrected"] == 2
    copy.write_text(copy.read_text().replace("ac", "aa"))
    assert reader.test(copy)["lines"] == 3  # The line that was right counts too.
    reader.predict(copy, write="again")
    assert "agreement, not accuracy" in str(reader.test("again"))
    with pytest.raises(ValueError, match="only a model's reading"):
        sides("again")
    assert len(sides("again", valid=OTHERS)[0]) == 3


def test_the_training_text_has_no_validation_line():
    lines = [(image, text) for (image, _), text in zip(LINES, ["a", "b", "ca"], strict=False)]
    jt.ocr.train(lines, valid=lines[2:], workdir="run", **ONCE)
    assert gzip.decompress(Path("run/training-text.txt.gz").read_bytes()) == b"a\nb"


def test_the_test_lines_are_cut_out_of_an_ngram_text():
    rows = ["Call me", "Ishmael. Some years ago, never", "mind how long, I", "years"]
    tested = ["Some years ago, never mind", "Call me", "I"]
    assert without_texts(rows, tested) == (["Ishmael. ", " how long, I", "years"], 2)
    Path("text.txt").write_text(f"{LINES[0][1]}\n")
    with pytest.raises(ValueError, match="test lines apart"):
        wired().test(LINES[:1], ngram=3, ngram_text="text.txt")
    assert wired().test(LINES[:1], ngram=3, ngram_text="text.txt", allow_learnt=True)["cer"] == 0


@pytest.mark.parametrize(
    "edition",
    [
        "Qu'avez-vous vu chez vostre Majesté",
        "QU'AVEZ VOUS VU CHEZ VOS-\nTRE MAJESTE",
        "Qu'avez-vous vu chez votre Majesté",
    ],
)
def test_a_test_line_is_cut_out_of_an_ngram_text_that_spells_it_otherwise(edition):
    other = "Qu'avez-vous fait de votre jeunesse"
    rows = [other, *edition.split("\n"), "C'est lui."]
    remaining, found = without_texts(
        rows, ["Qu\u2019auez vous veu chez vo\u017ftre Maieste", "Ceſt lui"]
    )
    assert found == 2 and remaining[0].startswith(other[:-3])
    assert len("".join(remaining)) <= len(other)


def test_a_line_that_is_made_of_common_phrases_is_still_found():
    words = ["abcdefgh", "ijklmnop", "qrstuvwx"]
    texts = [" ".join(each) for each in itertools.product(words, repeat=5)]
    for text in texts[::40]:
        remaining, _ = without_texts([f"123 {text} 456"], texts)
        assert set("".join(remaining)) <= set("123 456")


def test_the_marks_of_a_ketos_data_set_are_followed(sides):
    rows, parts = [], ["train", "test", "train", "validation", "train"]
    for image, text in LINES[:5]:
        Image.fromarray(image).save(png := io.BytesIO(), "PNG")
        rows.append({"im": png.getvalue(), "text": text})
    marks = {name: [part == name for part in parts] for name in parts}
    table = pa.table({"lines": rows, **marks}, metadata={"lines": '{"type": "bbox"}'})
    with pa.ipc.new_file("set.arrow", table.schema) as writer:
        writer.write(table)
    expected = [{"set.arrow#1", "set.arrow#3", "set.arrow#5"}, {"set.arrow#4"}]
    assert sides("set.arrow") == sides("set.arrow", valid="set.arrow") == expected
    assert sides("set.arrow", valid=OTHERS)[0] == expected[0]
    assert len(sides("set.arrow", valid=OTHERS, fixed_splits=False)[0]) == 5
    assert [reading.name for reading in wired().test("set.arrow").readings] == ["set.arrow#2"]
