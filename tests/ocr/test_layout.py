"""What a page file says of its lines: turns, directions, types, frames and where its truth is."""

from pathlib import Path

import pytest
from lines import QUICK, drawn, wired
from pages import PAGE, edit, write_page
from PIL import Image

import jaxtrain as jt
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._prepare import prepared

READER = wired()
SHOWN = ["ab c", "ca b", "bb ac"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(inputs, **options):
    return [line.text for line in READER.predict(inputs, **options)]


def turned_page(quarters, baseline=None, stated=""):
    """Write a page whose one line is turned anticlockwise, with its points."""
    image = Image.new("L", (400, 400), 255)
    image.paste(Image.fromarray(drawn("abc cba")), (40, 20))
    image.rotate(90 * quarters).save("p.png")

    def points(array):
        for _ in range(quarters):
            array = [(y, 400 - x) for x, y in array]
        return " ".join(f"{x},{y}" for x, y in array)

    inner = f'<Coords points="{points([(40, 20), (151, 20), (151, 67), (40, 67)])}"/>'
    if baseline:
        inner += f'<Baseline points="{points(baseline)}"/>'
    Path("p.xml").write_text(PAGE.format(f"<TextLine>{inner}</TextLine>"))
    return edit(Path("p.xml"), 'id="r"', f'id="r" {stated}')


@pytest.mark.parametrize("quarters", [1, 3])
@pytest.mark.parametrize("lean", [-1, 1])
def test_a_vertical_line_is_read_along_its_baseline(quarters, lean):
    assert texts(turned_page(quarters, [(40, 43), (151, 43 + lean)])) == ["abc cba"]


@pytest.mark.parametrize(("quarters", "angle"), [(1, 90), (2, 180), (3, -90), (3, 270)])
def test_a_turned_region_is_set_upright(quarters, angle):
    assert texts(turned_page(quarters, stated=f'orientation="{angle}"')) == ["abc cba"]


def test_the_turns_of_a_region_and_of_its_text_and_its_line_add_up():
    file = turned_page(3, stated='orientation="90" readingOrientation="90"')
    assert texts(edit(file, "<TextLine", '<TextLine orientation="90"')) == ["abc cba"]


def test_a_line_with_only_a_baseline_is_read_from_a_band():
    write_page("page", SHOWN)
    baselines = (f'<Baseline points="40,{y} 120,{y}"/>' for y in (62, 142, 222))
    Path("p.xml").write_text(PAGE.format("".join(f"<TextLine>{x}</TextLine>" for x in baselines)))
    lines = list(prepared(find_lines("p.xml"), READER._recipe.image))
    for line, baseline in zip(lines, (62, 142, 222), strict=True):
        top, bottom = line.edges[..., 1].min() - baseline, line.edges[..., 1].max() - baseline
        assert -80 < top <= -34 and 0 <= bottom < 40  # All its letters, and none of a neighbour's.


def test_the_pages_of_an_alto_file_are_the_frames_of_its_image():
    first = write_page("alto", ["ab c"], folder=Path("first")).read_text()
    write_page("alto", ["ca b"], folder=Path("second"))
    page = first[first.index("<Page") : first.index("</Layout>")]
    Path("p.xml").write_text(first.replace(page, 2 * page).replace("p.png", "p.tif"))
    with Image.open("first/p.png") as one, Image.open("second/p.png") as two:
        one.save("p.tif", save_all=True, append_images=[two])
    assert texts("p.xml") == ["ab c", "ca b"]


def test_images_may_lie_in_a_folder_beside_the_page_files():
    for kind in ("alto", "page"):
        write_page(kind, SHOWN, folder=Path(kind))
    Path("images").mkdir()
    Path("alto/p.png").rename("images/p.png")
    Path("page/p.png").unlink()
    assert texts("alto") == texts("page") == texts(".") == SHOWN


@pytest.mark.parametrize(
    ("kind", "region", "stated"),
    [
        ("alto", 'ID="r"', 'BASEDIRECTION="rtl"'),
        ("page", 'id="r"', 'readingDirection="right-to-left"'),
    ],
)
def test_a_line_runs_as_its_region_states(kind, region, stated):
    file, reader = write_page(kind, ["abc"]), wired(" ab.")
    assert reader.predict(file)[0].text == "ab."
    edit(file, region, f"{region} {stated}")
    assert reader.predict(file)[0].text == ".ab"
    assert reader.predict(file, base_dir="L")[0].text == "ab."


def test_old_ocr_beside_the_truth_is_not_truth():
    ocr = '<TextEquiv index="1" conf="0.9">'
    both = f'{ocr}<Unicode>cc</Unicode></TextEquiv><TextEquiv index="0">'
    file = edit(write_page("page", SHOWN[:2], ["ab c", "aa"]), "<TextEquiv>", both)
    report = READER.test(edit(file, "<TextEquiv>", ocr))
    assert (report["lines"], report["errors"], report["skipped"]) == (1, 0, 1)


def typed_page(kind):
    file = write_page(kind, SHOWN)
    if kind == "page":
        line = 'id="l1" custom="readingOrder {index:1;} structure {type:Heading;}"'
        return edit(file, 'id="l1"', line, 'id="r"', 'id="r" type="MainZone:column#2"')
    tags = '<OtherTag ID="t" LABEL="Heading"/><OtherTag ID="u" LABEL="MainZone:column#2"/>'
    edit(file, "<Layout>", f"<Tags>{tags}</Tags><Layout>")
    return edit(file, 'ID="l1"', 'ID="l1" TAGREFS="t"', 'ID="r"', 'ID="r" TAGREFS="u"')


@pytest.mark.parametrize("kind", ["alto", "page"])
def test_lines_are_chosen_by_their_types(kind):
    file = typed_page(kind)
    assert texts(file, line_type="Heading") == ["ca b"]
    assert texts(file, line_type=["Heading", "default"], region_type="MainZone") == SHOWN
    assert READER.test(file, line_type="default")["lines"] == 2
    with pytest.raises(ValueError, match=r"No line has the type 'heading'.*Heading, default"):
        READER.predict(file, line_type="heading")


def test_training_keeps_to_the_wanted_types():
    file = edit(typed_page("page"), "ab c", "xy z")
    recognizer = jt.ocr.train(file, valid=file, epochs=1, line_type="Heading", **QUICK)
    assert sorted(recognizer.codec.labels) == [" ", "a", "b", "c"]


def test_old_ocr_needs_no_confidence_and_shows_on_pages_that_nobody_has_corrected():
    ocr = '<TextEquiv index="1">'
    both = f'{ocr}<Unicode>cc</Unicode></TextEquiv><TextEquiv index="0">'
    untouched = write_page("page", ["ab"], ["bb"]).rename("q.xml")
    Path("p.png").rename("q.png")
    edit(untouched, "<TextEquiv>", ocr, "p.png", "q.png")
    edit(write_page("page", SHOWN[:2], ["ab c", "aa"]), "<TextEquiv>", both, "<TextEquiv>", ocr)
    report = READER.test(".")
    assert (report["lines"], report["errors"], report["skipped"]) == (1, 0, 2)
    assert READER.test(untouched)["lines"] == 1  # Alone, its lowest index is its truth.


def test_two_files_of_one_page_may_not_have_different_truths():
    write_page("alto", SHOWN).rename("a.xml")
    file = write_page("page", SHOWN)
    assert READER.test(".")["lines"] == 3
    edit(file, "ca b", "ca bb")
    with pytest.raises(ValueError, match=r"a\.xml and .*p\.xml have different texts"):
        READER.test(".")
    assert texts(".") == SHOWN


def test_a_comment_is_no_part_of_a_text():
    file = edit(write_page("page", ["ab c"]), "ab c", "a<!-- or c? -->b<![CDATA[ c]]>")
    assert READER.test(file).readings[0].truth == "ab c"


@pytest.mark.parametrize(
    ("starts", "order"),
    [
        (('ID="x" IDNEXT="z"', 'ID="y"', 'ID="z" IDNEXT="y"'), [0, 2, 1]),
        (('ID="x"', 'ID="y" IDNEXT="nowhere"', 'ID="z" IDNEXT="x"'), [1, 2, 0]),
        (('ID="x" IDNEXT="z"', 'ID="y" IDNEXT="x"', 'ID="z" IDNEXT="y"'), [0, 2, 1]),
    ],
    ids=["chain", "later start", "circle"],
)
def test_blocks_are_read_as_they_are_linked(starts, order):
    file = edit(write_page("alto", SHOWN), 'ID="r"', starts[0])
    for number in (1, 2):
        line = f'<TextLine ID="l{number}"'
        edit(file, line, f"</TextBlock><TextBlock {starts[number]}>{line}")
    READER.predict(file, write="out", plain_text=True)
    assert Path("out/p.txt").read_text().splitlines() == [SHOWN[x] for x in order]
