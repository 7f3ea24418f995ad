"""Whole pages and documents that are given as lines."""

import glob
import shlex
from pathlib import Path

import numpy as np
import pytest
from lines import glyph_lines, write_lines
from pages import edit, write_page
from PIL import Image, ImageDraw, ImageFont, ImageOps

import jaxtrain as jt
from jaxtrain.ocr._input._find import find_lines

ROW = "the quick brown fox jumps over it"


def written(text, size=(240, 340), letters=12):
    image = Image.new("L", size, 235)
    ImageDraw.Draw(image).text((20, 20), text, 30, ImageFont.load_default(letters))
    return image


PAGE = written("\n".join([ROW] * 20))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(inputs):
    with pytest.raises(jt.InputError, match="not a line") as raised:
        find_lines(inputs)
    return str(raised.value)


def commands(message):
    """Return the words of each command, as a shell sees them."""
    return [shlex.split(x) for row in message.split("\n")[1:] for x in row.split(" && ")]


def test_pages_of_all_kinds_are_refused():
    on_a_desk = ImageOps.expand(PAGE, 40, 50).rotate(6, Image.Resampling.BILINEAR, fillcolor=50)
    pages = [
        PAGE.point(lambda x: 255 * (x > 150)).convert("1"),
        PAGE.resize((160, 227)),
        PAGE.rotate(90, expand=True),
        ImageOps.invert(PAGE),
        np.hstack([PAGE, PAGE]),
        np.asarray(on_a_desk) * np.linspace(0.6, 1, on_a_desk.width) / 255,
        written(f"{ROW}\n{ROW}"),
        written("", (800, 1100)),
    ]
    for page in pages:
        assert "kraken -a -i page.png page.xml segment -bl" in refusal(page)


@pytest.mark.parametrize("text", ["7", "- 12 -", "et", ".", ""])
def test_a_short_word_or_a_page_number_is_a_line_however_large_and_grainy(text):
    for side in (140, 500):
        image = written(text, (3 * side // 2, side), side // 2)
        grain = np.random.default_rng(0).normal(0, 8, image.size[::-1])
        assert len(find_lines([image, ImageOps.invert(image), (image + grain).clip(0, 255)])) == 3


@pytest.mark.parametrize("name", ["scan.png", "document.pdf", "document.tif"])
def test_one_scan_among_good_lines_is_an_error_however_it_is_given(name):
    folder = write_lines(Path("lines"), glyph_lines(3))
    further = {"save_all": True, "append_images": [PAGE.copy()]} if "document" in name else {}
    (written("") if further else PAGE).save(folder / name, **further)
    Path("all.txt").write_text(f"lines/000.png\nlines/001.png\nlines/{name}\n")
    for inputs in (folder, "all.txt", [folder / "000.png", folder / name], [(folder / name, "a")]):
        assert str(folder / name) in commands(refusal(inputs))[-1 - bool(further)]
    with pytest.raises(jt.InputError, match="kraken -a"):
        jt.ocr.train(folder)


def test_a_thumbnail_is_no_second_page():
    line, thumbnail = written("a", (200, 48)), Image.new("L", (50, 12))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    line.save("line.tif", save_all=True, append_images=[thumbnail])
    assert len(find_lines("line.tif")) == 1


def test_the_command_quotes_the_name_and_replaces_no_file():
    name = "-it's $(a) scan"
    PAGE.save(f"{name}.png")
    expected = ["kraken", "-a", "-i", f"./{name}.png", f"./{name}.xml", "segment", "-bl"]
    assert commands(refusal(f"{name}.png")) == [expected]
    Path(f"{name}.xml").write_text("A transcription")
    assert commands(refusal(f"{name}.png"))[0][4] == f"./{name}.new.xml"


def test_one_pattern_stands_for_a_folder_of_nothing_but_scans():
    Path("box [1]").mkdir()
    files = [f"box [1]/{number}.png" for number in range(2)]
    for file in files:
        PAGE.save(file)
    ((*start, pattern, _, suffix, _, _),) = commands(refusal("box [1]"))
    assert start == ["kraken", "-a", "-I"] and suffix == ".xml"
    assert sorted(glob.glob(pattern)) == files  # noqa: PTH207 - as kraken does


def test_the_pages_of_a_pdf_are_kept_as_images_whatever_its_name():
    PAGE.save("my book", "PDF")
    assert commands(refusal("my book")) == [
        ["mkdir", "my book-pages"],
        ["pdftoppm", "-r", "300", "-png", "my book", "my book-pages/my book"],
        ["kraken", "-a", "-I", "my book-pages/*.png", "-o", ".xml", "segment", "-bl"],
    ]
    edit(write_page("alto", ["ab"]), "p.png", "/tmp/gone.png").rename("book.pdf_000000.xml")
    assert "kraken -f pdf deletes it" in find_lines("book.pdf_000000.xml")[0].problem


def test_a_folder_of_page_files_may_hold_scans_that_have_none_yet(caplog):
    write_page("alto", ["ab", "c"], folder=Path("project"))
    for name in ("p.png", "new.png", "notes.pdf"):
        PAGE.save(f"project/{name}")
    assert [line.text for line in find_lines("project")] == ["ab", "c"]
    assert "kraken -a -i project/new.png" in caplog.text and "project/notes.pdf" in caplog.text
    assert "p.png" not in caplog.text
    refusal(["project/p.xml", "project/new.png"])
    write_page("alto", [], folder=Path("project"))
    refusal("project")


def test_the_types_in_krakens_page_files_are_read():
    edit(write_page("page", ["ab"]), 'id="r"', 'id="r" custom="type {type:text;}"')
    assert find_lines("p.xml")[0].entry.region_types == ("text",)
