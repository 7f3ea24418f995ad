"""Pages that are written back, forced alignment, and the list of the worst lines."""

import functools
import itertools
import re
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from lines import drawn, wired
from lxml import etree
from pages import edit, write_page

from jaxtrain.ocr import Prediction, unsure_pages
from jaxtrain.ocr._alignment import best_path
from jaxtrain.ocr._input import _prepare

READER = wired()
SHOWN = ["ab c", "ca b", "bb ac"]
both_kinds = pytest.mark.parametrize("kind", ["alto", "page"])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(file="out/p.xml"):
    """Return each line's words, as their text, left, top, right and bottom."""

    def word(element):
        if element.tag.endswith("String"):
            x, y, w, h = (int(element.get(x, 0)) for x in ("HPOS", "VPOS", "WIDTH", "HEIGHT"))
            return element.get("CONTENT"), x, y, x + w, y + h
        points = np.array(re.split("[ ,]", element[0].get("points")), int).reshape(-1, 2)
        return element.findtext(".//{*}Unicode"), *points.min(0), *points.max(0)

    lines = ElementTree.parse(file).iterfind(".//{*}TextLine")
    return [[word(x) for x in line if x.tag.endswith(("String", "Word"))] for line in lines]


def transcriptions(file="out/p.xml"):
    return [reading.truth for reading in READER.test(file, allow_uncorrected=True).readings]


@both_kinds
def test_a_copy_has_each_word_where_its_ink_is(kind):
    file = write_page(kind, SHOWN, ["", "old", ""])
    before = file.read_bytes()
    READER.predict(file, write="out")
    assert transcriptions() == SHOWN and file.read_bytes() == before
    (first, *box), (second, *next_box) = words()[2]
    assert (first, second) == ("bb", "ac")
    assert 40 <= box[0] <= 43 and 68 <= box[2] < next_box[0] and 80 < next_box[0] <= 91
    assert box[1::2] == next_box[1::2] == [180, 228] and 116 <= next_box[2] <= 120
    confidences = re.findall(r'(?:WC|conf)="(.*?)"', Path("out/p.xml").read_text())
    assert len(confidences) >= 6 and all(0.9 < float(x) <= 1 for x in confidences)


@both_kinds
def test_all_but_the_text_stays_as_it_was(kind):
    def skeleton(file):
        inside = r"\s*(<(String|SP)[^>]*/>|<Word.*?</Word>|<TextEquiv.*?</TextEquiv>)"
        return re.sub(inside, "", re.sub(r"-->\s*(<!-- jaxtrain.*?-->)?", "-->", file.read_text()))

    file = write_page(kind, SHOWN)
    READER.predict(file, write="out")
    assert skeleton(Path("out/p.xml")) == skeleton(file)


@both_kinds
def test_right_to_left_words_are_in_logical_order_with_their_own_boxes(kind):
    wired(" אבג").predict(write_page(kind, ["ab c"]), write="out")
    (first, first_left, *_), (second, _, _, second_right, _) = words()[0]
    assert (first, second) == ("ג", "בא") and second_right < first_left


@both_kinds
def test_markup_in_a_reading_stays_text(kind):
    wired(' <&"').predict(write_page(kind, ["ab c"]), write="out")
    assert [word[0] for word in words()[0]] == ["<&", '"']


@both_kinds
def test_keep_text_fills_only_the_empty_lines(kind):
    READER.predict(write_page(kind, SHOWN, ["", "cc", ""]), write="out", keep_text=True)
    assert transcriptions() == ["ab c", "cc", "bb ac"]


def test_pages_are_ranked_by_doubt_without_the_lines_that_are_kept():
    # In a line that shows nothing, nothing is read.
    write_page("alto", ["abc", ""], ["", "typed"], Path("half"))
    write_page("alto", ["abc"] * 3 + [""], [""] * 4, Path("long"))
    write_page("alto", ["ab"], ["ab"], Path("done"))

    def ranked(**options):
        return list(unsure_pages(READER.predict(["done", "long", "half"], **options)).items())

    near = functools.partial(pytest.approx, abs=0.01)
    long = "long/p.xml", near(1 / 10)
    assert ranked() == [("half/p.xml", near(1 / 4)), long, ("done/p.xml", near(0))]
    assert ranked(write="out", keep_text=True) == [long, ("half/p.xml", near(0))]
    with pytest.raises(ValueError, match="no line is from an ALTO or PAGE file"):
        unsure_pages(READER.predict(drawn("ab")))
    with pytest.raises(ValueError, match="gives no confidences"):
        unsure_pages([Prediction("p.xml#1", "ab", page="p.xml")])


def test_plain_text_follows_the_reading_order():
    order = '<RegionRefIndexed index="1" regionRef="r"/><RegionRefIndexed index="0" regionRef="s"/>'
    file = edit(
        write_page("page", SHOWN),
        "<TextRegion",
        f"<ReadingOrder><OrderedGroup>{order}</OrderedGroup></ReadingOrder><TextRegion",
        '<TextLine id="l2">',
        '</TextRegion><TextRegion id="s"><TextLine id="l2">',
    )
    READER.predict(file, write="out", plain_text=True)
    assert Path("out/p.txt").read_text() == "bb ac\nab c\nca b\n"


def test_neither_an_input_nor_a_corrected_copy_is_replaced():
    file = write_page("alto", SHOWN, ["", "", ""])
    with pytest.raises(ValueError, match="input"):
        READER.predict(file, write=".", overwrite=True)
    for _ in range(2):
        READER.predict(file, write="out")
    corrected = edit(Path("out/p.xml"), '"ab"', '"cab"').read_text()
    with pytest.raises(ValueError, match="--overwrite"):
        READER.predict(file, write="out")
    assert Path("out/p.xml").read_text() == corrected
    READER.predict(file, write="out", overwrite=True)
    assert transcriptions() == SHOWN


def test_a_page_is_parsed_once_to_be_read_and_once_for_its_copy(monkeypatch):
    parsed, parse = [], etree.fromstring
    monkeypatch.setattr(etree, "fromstring", lambda *x: parsed.append(x) or parse(*x))
    READER.predict(write_page("alto", SHOWN))
    assert len(parsed) == 1
    READER.predict("p.xml", write="out")
    assert len(parsed) == 3


def test_no_copy_is_made_of_a_page_that_was_edited_while_its_lines_were_read(monkeypatch):
    file, open_image = write_page("alto", SHOWN), _prepare.open_image

    def edit_meanwhile(*arguments):
        edit(file, "<TextLine", '<TextLine ID="new"/><TextLine')
        return open_image(*arguments)

    monkeypatch.setattr(_prepare, "open_image", edit_meanwhile)
    with pytest.raises(ValueError, match=r"p\.xml has changed"):
        READER.predict(file, write="out")
    assert not Path("out").exists()


def test_pages_of_one_name_keep_their_folders():
    files = [write_page("page", [x], [""], Path(x)) for x in ("ab", "ca")]
    READER.predict(files, write="out")
    assert [words(f"out/{x}/p.xml")[0][0][0] for x in ("ab", "ca")] == ["ab", "ca"]
    with pytest.raises(ValueError, match="needs ALTO or PAGE files"):
        READER.predict("ab/p.png", write="out")


@pytest.mark.parametrize("method", ["predict", "align"])
@pytest.mark.parametrize("option", ["write", "line_type", "region_type"])
def test_a_damaged_page_is_named_rather_than_taken_for_no_page(method, option):
    Path("cut.xml").touch()
    with pytest.raises(ValueError, match=r"cut\.xml is not a readable page file"):
        getattr(READER, method)("cut.xml", **{option: "main"})


@both_kinds
def test_alignment_boxes_the_text_that_is_there_and_names_a_misfit(kind, caplog):
    file = write_page(kind, [*SHOWN, "abab"], ["ab c", "cb b", "bb aé", "ccc ccc"])
    results = READER.align(file, write="out")
    assert [bool(line.problem) for line in results] == [False, False, False, True]
    assert "p.xml#l3 has a text that doesn't fit" in caplog.text
    assert transcriptions() == transcriptions(file)
    for (_, left, _, right, _), (_, next_left, *_) in words()[:3]:
        assert 40 <= left < right <= next_left and 72 <= next_left <= 91


def test_a_correction_counts_in_a_file_that_numbers_its_readings():
    file = write_page("page", SHOWN, ["ab c", "", ""])
    READER.predict(edit(file, "<TextEquiv>", '<TextEquiv index="0">'), write="out", keep_text=True)
    edit(Path("out/p.xml"), ">ca b<", ">cab<", ">bb ac<", "><")
    assert transcriptions() == ["ab c", "cab"]


def test_a_blank_page_is_copied_and_a_file_that_was_left_out_is_still_an_input():
    for kind in ("alto", "page"):
        write_page(kind, SHOWN, folder=Path(kind)).with_name("p.png").rename("p.png")
    write_page("page", [], folder=Path("blank")).rename("blank/q.xml")
    with pytest.raises(ValueError, match="would replace the input"):
        READER.predict(["alto", "page"], write="page", overwrite=True)
    READER.predict(["alto", "page", "blank"], write="out")
    assert sorted(file.name for file in Path("out").iterdir()) == ["p.xml", "q.xml"]


def test_plain_text_has_each_line_once_in_its_stated_order():
    file = write_page("page", SHOWN)
    edit(file, '"l0"', '"l0" index="2"', '"l1"', '"l1" custom="readingOrder {index:1;}"')
    READER.predict([file, file], write="out", plain_text=True)
    assert Path("out/p.txt").read_text() == "bb ac\nca b\nab c\n"


@pytest.mark.parametrize(
    ("alphabet", "shown", "text", "columns"),
    [
        (" א1x", "a cc bb aa", "אא 11 xx א", [8, 5, 2, 0]),
        (" abc", "ab ca bb", "\u200e ab ca \u200e bb", [0, 0, 3, 6, 6]),
        (" abc", "a", "\u200f", []),
    ],
)
def test_alignment_follows_the_known_order_of_a_mixed_line(alphabet, shown, text, columns):
    wired(alphabet).align(write_page("page", [shown], [text]), write="out")
    assert [round((word[1] - 40) / 16) for word in words()[0]] == columns


def test_a_whole_line_that_is_split_keeps_its_markup():
    READER.align(edit(write_page("alto", ["ab c"]), "<String", '<String LANG="fr"'), write="out")
    assert Path("out/p.xml").read_text().count('LANG="fr"') == 2


@pytest.mark.parametrize("labels", [[1], [1, 2], [2, 2], [1, 2, 1], [1, 1, 1]])
def test_alignment_agrees_with_trying_every_path(labels):
    chances = np.random.default_rng(0).dirichlet([1, 1, 1], 4)
    paths = {
        path: chances[range(4), path].prod()
        for path in itertools.product(range(3), repeat=4)
        if [label for label, _ in itertools.groupby(path) if label] == labels
    }
    marks, loss = best_path(np.log(chances), labels)
    assert np.exp(-loss) == pytest.approx(sum(paths.values()))
    found = np.zeros(4, int)
    for mark in marks or ():
        found[mark.start : mark.end] = mark.label
    assert (marks and tuple(found)) == max(paths, key=paths.get, default=None)


def test_a_text_with_more_labels_than_frames_takes_no_memory_to_refuse():
    log_chances, labels = np.zeros((1000, 3)), [1, 2] * 5000
    tracemalloc.start()
    try:
        assert best_path(log_chances, labels) == (None, np.inf)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_the_list_of_lines_starts_with_wrong_transcriptions():
    pairs = [("abc", "abc"), ("abca", "ab"), ("cab", "cab"), ("bbca", "=acab")]
    READER.test([(drawn(shown), text) for shown, text in pairs]).write_per_line("lines.csv")
    frame = pd.read_csv("lines.csv")
    assert list(frame) == ["name", "truth", "text", "errors", "loss"]
    assert set(frame["truth"][:2]) == {"ab", "'=acab"} and list(frame["errors"][2:]) == [0, 0]
    assert frame["loss"][1] > 5 > 1 > frame["loss"][2]
