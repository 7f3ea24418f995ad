import numpy as np
import pytest
from PIL import Image, ImageDraw

from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._line import Prepared
from jaxtrain.ocr._input._prepare import ImageSettings, prepared
from jaxtrain.ocr._input._transcriptions import with_texts

# A bar of ink that climbs and falls, with a dot above its left end.
BASELINE = np.array([[50, 150], [250, 110], [450, 150]])
POLYGON = np.concatenate([BASELINE - [0, 40], np.add(BASELINE[::-1], [0, 10])])


def points(array):
    return " ".join(f"{x},{y}" for x, y in array)


def page_xml(*lines, size=(500, 300)):
    body = "".join(
        f'<TextLine id="l{number}"><Coords points="{points(polygon)}"/>'
        f'<Baseline points="{points(baseline)}"/><Word><TextEquiv><Unicode>no</Unicode></TextEquiv>'
        f'</Word><TextEquiv index="2"><Unicode>worse</Unicode></TextEquiv>'
        f'<TextEquiv index="1"><Unicode>é &amp; b</Unicode></TextEquiv></TextLine>'
        for number, (polygon, baseline) in enumerate(lines)
    )
    return (
        '<?xml version="1.0" encoding="UTF-8"?><PcGts xmlns="urn:any-version"><Page imageFilename='
        f'"C:\\scans\\p.png" imageWidth="{size[0]}" imageHeight="{size[1]}">{body}</Page></PcGts>'
    )


@pytest.fixture
def read(tmp_path):
    page = Image.new("L", (500, 300), 255)
    draw = ImageDraw.Draw(page)
    draw.line((BASELINE - [0, 5]).ravel().tolist(), 0, 8)
    draw.ellipse((60, 115, 72, 127), 0)
    draw.rectangle((200, 135, 300, 160), 0)  # Of another line, within the polygon's box.
    page.save(tmp_path / "p.png")

    def read(xml, encoding="utf-8", **settings):
        (tmp_path / "p.xml").write_text(xml, encoding=encoding)
        lines = with_texts(find_lines(tmp_path), ".gt.txt")
        return list(prepared(lines, ImageSettings(padding=0, **settings)))

    return read


@pytest.mark.parametrize("baseline", [BASELINE, BASELINE[::-1]])
def test_a_line_is_cut_by_its_polygon_and_straightened(read, baseline):
    (line,) = read(page_xml((POLYGON, baseline)))
    ink = line.pixels[..., 0] > 128
    assert line.text == "é & b" and line.name.endswith("p.xml#l0")
    assert ink[33, 20:-20].all() and not ink[42:].any()
    assert ink[:25, :40].any() and not ink[:25, 50:].any()


def test_the_surround_is_black_for_models_of_krakens_baseline_kind(read):
    triangle = (np.array([[10, 200], [400, 200], [10, 290]]), [[10, 280], [400, 280]])
    corners = [read(page_xml(triangle), black_surround=x)[0].pixels[-2, -2] for x in (False, True)]
    assert corners == [0, 255]


def test_alto_and_page_agree_in_any_unit_and_encoding(read):
    (expected,) = read(page_xml((POLYGON, BASELINE)))
    alto = (
        "<alto><Description><fileName>p.png</fileName></Description><Page "
        f'WIDTH="1000" HEIGHT="600"><TextLine ID="a" BASELINE="{points(2 * BASELINE)}"><Shape>'
        f'<Polygon POINTS="{points(2 * POLYGON).replace(",", " ")}"/></Shape><String CONTENT="é"/>'
        '<SP/><String CONTENT="&amp;"/><SP/><String CONTENT="b"/></TextLine></Page></alto>'
    )
    # An editor that saves a file again with a byte order mark leaves its declaration as it was.
    for encoding, declared in [("utf-8-sig", "UTF-8"), ("utf-16", "UTF-8"), ("cp1252", "cp1252")]:
        (line,) = read(f'<?xml version="1.0" encoding="{declared}"?>{alto}', encoding)
        assert line.text == expected.text
        np.testing.assert_array_equal(line.pixels, expected.pixels)


def test_a_page_that_is_not_in_its_declared_encoding_is_named(read):
    (line,) = read(page_xml((POLYGON, BASELINE)), "cp1252")
    assert "line 1, column" in line.problem and "encoding that it declares" in line.problem


def test_an_old_alto_line_is_its_box(read):
    (line,) = read(
        '<alto><Page><TextLine HPOS="200" VPOS="135" WIDTH="95" HEIGHT="23" BASELINE="150">'
        '<String CONTENT="a"/><String CONTENT="b"/><HYP CONTENT="-"/></TextLine></Page></alto>'
    )
    assert (line.text, line.pixels.shape, line.pixels.min()) == ("a b-", (48, 192, 1), 255)


def test_a_stray_polygon_is_clipped_and_a_bad_one_is_named(read):
    polygons = [[], POLYGON[:2], POLYGON + 900, [[1, "x"]]]
    moved = np.add(POLYGON, [100, 0])
    stray, *bad = read(page_xml((moved, BASELINE), *((polygon, []) for polygon in polygons)))
    assert stray.source_width == pytest.approx(360, abs=15)
    reasons = ["empty polygon", "empty polygon", "off the page", "unreadable coordinates"]
    assert all(reason in line.problem for reason, line in zip(reasons, bad, strict=True))


def test_a_broken_page_is_named_and_its_image_is_not_a_line(read, tmp_path):
    (line,) = read(page_xml((POLYGON, BASELINE))[:-30])
    assert "not a readable page file" in line.problem and "line 1, column" in line.problem
    (tmp_path / "p.png").unlink()
    assert "has no page image" in read(page_xml((POLYGON, BASELINE)))[0].problem


def test_a_straightened_line_is_not_dewarped(read):
    plain, asked = (read(page_xml((POLYGON, BASELINE)), dewarp=x)[0] for x in (False, True))
    np.testing.assert_array_equal(plain.pixels, asked.pixels)


def test_a_page_is_turned_only_if_its_file_means_it_so(read, tmp_path):
    (expected,), exif = read(page_xml((POLYGON, BASELINE))), Image.Exif()
    exif[0x0112] = 6
    upright = Image.open(tmp_path / "p.png").copy()
    for stored in (upright, upright.rotate(90, expand=True)):
        stored.save(tmp_path / "p.png", exif=exif)
        np.testing.assert_array_equal(
            read(page_xml((POLYGON, BASELINE)))[0].pixels, expected.pixels
        )
    assert "500x400 against" in read(page_xml((POLYGON, BASELINE), size=(500, 400)))[0].problem


def test_a_page_counts_once_and_its_image_is_never_a_line(read, tmp_path, caplog):
    (tmp_path / "page").mkdir()
    (tmp_path / "page/p.xml").write_text(page_xml())
    (tmp_path / "mets.xml").write_text("<mets/>")
    assert read(page_xml()) == []
    (tmp_path / "page/p.xml").write_text(page_xml((POLYGON, BASELINE)), encoding="utf-8")
    assert len(read(page_xml((POLYGON, BASELINE)))) == len(find_lines(tmp_path.iterdir())) == 1
    assert "already read" in caplog.text


@pytest.mark.parametrize("kind", ["alto", "page"])
def test_the_real_pages_have_194_lines(real_data, kind):
    lines = with_texts(find_lines(real_data / "ocr/pages" / kind), ".gt.txt")
    assert [type(line) for line in prepared(lines, ImageSettings())] == [Prepared] * 194


FLAT = np.array([[50, 250], [450, 250]])
BOX = np.array([[50, 210], [450, 210], [450, 260], [50, 260]])


def draw_on_page(folder, *boxes):
    page = Image.new("L", (500, 300), 255)
    for box in boxes:
        ImageDraw.Draw(page).rectangle(box, 0)
    page.save(folder / "p.png")


def rows_with_ink(line):
    return np.flatnonzero((line.pixels[..., 0] > 128).any(axis=1))


def test_a_stray_corner_does_not_shrink_the_writing_in_a_band(read, tmp_path):
    draw_on_page(tmp_path, (60, 220, 440, 249))
    stray = np.insert(BOX, 1, [[400, 210], [410, 100], [420, 210]], axis=0)
    tidy, band, polygon = (
        len(rows_with_ink(read(page_xml((outline, FLAT)), band=band)[0]))
        for outline, band in [(BOX, True), (stray, True), (stray, False)]
    )
    assert tidy == pytest.approx(48 * 30 / 60, abs=2)  # The box is 50 high, and gains 5 a side.
    assert band > 0.85 * tidy and polygon < 0.45 * tidy


def test_a_band_shows_an_accent_that_the_polygon_leaves_out(read, tmp_path):
    draw_on_page(tmp_path, (200, 212, 220, 218))
    dented = np.insert(BOX, 1, [[190, 210], [190, 225], [230, 225], [230, 210]], axis=0)
    hidden, shown = (read(page_xml((dented, FLAT)), band=x)[0] for x in (False, True))
    assert not rows_with_ink(hidden).size and 3 < rows_with_ink(shown).mean() < 12
    # Words are boxed by these, and so stay within the polygon.
    np.testing.assert_allclose(shown.edges, hidden.edges, atol=1.5)


def test_a_band_at_the_edge_of_the_page_is_filled_with_paper(read, tmp_path):
    draw_on_page(tmp_path)
    for shift in ([-50, -210], [49, 39]):
        xml = page_xml((BOX + shift, FLAT + shift))
        assert read(xml, band=True, black_surround=True)[0].pixels.max() == 0
