import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from lines import drawn, glyph_lines, write_lines
from PIL import Image
from scipy import ndimage

import jaxtrain as jt
from jaxtrain._base import locked
from jaxtrain.ocr._augment import augment
from jaxtrain.ocr._batches import training_batches
from jaxtrain.ocr._input import _prepare
from jaxtrain.ocr._input._cache import with_pixels
from jaxtrain.ocr._input._cutting import cut
from jaxtrain.ocr._input._dewarp import _centre_line
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._line import Prepared, Region, usable
from jaxtrain.ocr._input._prepare import ImageSettings, prepared
from jaxtrain.ocr._input._transcriptions import with_texts

PIXELS = drawn("babc")


def read(inputs, suffix=".gt.txt", **settings):
    return list(prepared(with_texts(find_lines(inputs), suffix), ImageSettings(**settings)))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_kind_of_image_gives_the_same_pixels():
    grey = Image.fromarray(PIXELS)
    ink = Image.fromarray(np.dstack([0 * PIXELS] * 3 + [255 - PIXELS]))
    deep = Image.fromarray(PIXELS.astype(np.uint16) * 257)
    images = [*map(grey.convert, ("1", "P", "RGB", "LA")), ink, deep]
    for index, image in enumerate(images):
        image.save(f"{index}.png"), image.save(f"{index}.TIF")
    turned = Image.Exif()
    turned[0x0112] = 6
    grey.rotate(90, expand=True).save("turned.png", exif=turned)
    lines = find_lines([".", *images, PIXELS, PIXELS / 255, PIXELS > 0, PIXELS // 255])
    assert len(lines) == 23
    for line in prepared(lines, ImageSettings(padding=2)):
        np.testing.assert_array_equal(line.pixels[..., 0], np.pad(255 - PIXELS, ((0, 0), (2, 2))))


def read_image(image):
    (line,) = prepared(find_lines([(image, "x")]), ImageSettings(padding=0))
    return line


def in_every_form(array):
    """As an array, as a Pillow image in mode F or I, and as a TIFF file."""
    Image.fromarray(array).save("line.tif")
    return array, Image.fromarray(array), "line.tif"


def retag(file, tag, old, new):
    """Change a TIFF tag that Pillow would not write as asked."""
    before, after = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old, new))
    content = Path(file).read_bytes()
    assert content.count(before) == 1
    Path(file).write_bytes(content.replace(before, after))


@pytest.mark.parametrize(
    ("black", "white", "dtype"),
    [
        (-1, 1, np.float32),
        (-0.5, 0.5, np.float32),
        (-3.5, 0.25, np.float32),
        (-0.25, 3.5, np.float32),
        (-255, 0, np.float32),
        (0, 10, np.float32),
        (-128, 127, np.int32),
        (-32768, 32767, np.int32),
    ],
)
def test_values_on_an_unknown_scale_are_refused_with_their_range(black, white, dtype):
    for image in in_every_form(np.where(PIXELS, white, black).astype(dtype)):
        problem = read_image(image).problem
        assert f"from {black} to {white}" in problem and "black is 0 and white is 1" in problem


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int64, np.float16])
def test_a_signed_array_of_any_width_is_refused(dtype):
    assert "from -128 to 127" in read_image(np.where(PIXELS, 127, -128).astype(dtype)).problem


def test_training_stops_at_signed_lines():
    pairs = [(pixels / 127.5 - 1, text) for pixels, text in glyph_lines(4)]
    with pytest.raises(jt.JaxtrainError, match=r"image 1 .* from -1 to 1"):
        jt.ocr.train(pairs, progress=False)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_refused(value):
    array = PIXELS.astype(np.float32)
    array[3, 3] = value
    for image in in_every_form(array):
        assert "NaN or infinite" in read_image(image).problem


@pytest.mark.parametrize("white", [1, 255, 4095, 65535])
@pytest.mark.parametrize("method", [Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
def test_ringing_from_resampling_leaves_ink_black_and_paper_light(white, method):
    sharp = Image.fromarray((PIXELS / 255 * white).astype(np.float32))
    ringing = np.asarray(sharp.resize((3 * sharp.width, 3 * sharp.height), method))
    assert ringing.min() < 0 and ringing.max() > white
    for image in in_every_form(ringing):
        darkness = read_image(image).pixels[..., 0]
        np.testing.assert_array_equal(darkness > 150, PIXELS == 0)


def test_a_dark_image_on_a_known_scale_is_read_as_dark():
    dark = PIXELS // 5
    for image in (dark / 255, dark.astype(np.uint16), dark.astype(np.uint16) * 257):
        np.testing.assert_array_equal(read_image(image).pixels[..., 0], 255 - dark)


def test_a_tiff_file_says_whether_its_samples_are_signed():
    sample_format = 339
    signed = np.where(PIXELS, 127, -128).astype(np.int8)
    Image.fromarray(signed.view(np.uint8)).save("8.tif", tiffinfo={sample_format: 2})
    assert "from -128 to 127" in read_image("8.tif").problem
    Image.fromarray((PIXELS * np.uint32(0x01010101)).view(np.int32)).save("32.tif")
    retag("32.tif", sample_format, 2, 1)
    np.testing.assert_array_equal(read_image("32.tif").pixels[..., 0], 255 - PIXELS)


@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535), np.float32(1)])
def test_a_tiff_file_may_have_white_at_zero(white):
    Image.fromarray((PIXELS == 0) * white).save("line.tif")
    retag("line.tif", 262, 1, 0)
    np.testing.assert_array_equal(read_image("line.tif").pixels[..., 0], 255 - PIXELS)


def test_transparency_in_16_bits_is_laid_on_white():
    Image.fromarray(np.where(PIXELS, 7, 0).astype(np.uint16)).save("line.png", transparency=7)
    np.testing.assert_array_equal(read_image("line.png").pixels[..., 0], 255 - PIXELS)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.dstack([PIXELS] * 3 + [np.ones(PIXELS.shape)]), "alpha up to 1;"),
        (np.dstack([PIXELS / 255, np.full(PIXELS.shape, 255)]), "alpha up to 255;"),
        (np.stack([PIXELS] * 3), "not (height, width[, channels])"),
        (PIXELS * 1j, "complex"),
        (np.zeros((0, 9)), "no pixels"),
    ],
)
def test_an_array_that_would_be_misread_says_why(array, message):
    assert message in read_image(array).problem


def test_images_pair_with_their_own_transcriptions():
    for name in ("p.1.png", "p.2.png", "p.bin.png", "q.nrm.png", "r.1.png"):
        Image.fromarray(PIXELS).save(name)
    Path("p.1.gt.txt").write_text("one\r\n", encoding="utf-16")
    Path("p.gt.txt").write_text(" \nplain\n\t\n\n", encoding="utf-8-sig")
    Path("q.gt.txt").write_text("né", encoding="utf-8")
    assert [line.text for line in read(".")] == ["one", None, "plain", "né", None]


def test_bad_lines_are_named_and_nothing_takes_their_place(caplog):
    pairs = glyph_lines(9)
    write_lines(Path(), pairs)
    Path("000.png").write_bytes(Path("000.png").read_bytes()[:60])
    Path("001.gt.txt").unlink()
    Path("002.gt.txt").write_text("two\nlines")
    Path("003.gt.txt").write_text(" \n")
    good = usable(read("."), "training")
    assert [line.text for line in good] == [text for _, text in pairs[4:]]
    for expected in ("4 of 9", "0.png is not a read", "1.png has no", "several", "an empty"):
        assert expected in caplog.text
    with pytest.raises(ValueError, match="4 of 5 training lines can't be used"):
        usable(read(".")[:5], "training")


def test_lines_that_nobody_has_transcribed_yet_may_be_most(caplog):
    write_lines(Path(), [(PIXELS, "a"), (PIXELS, ""), (PIXELS, ""), (PIXELS, "")])
    Path("003.gt.txt").unlink()
    assert len(usable(read("."), "training")) == 1 and "Skipped 3 of 4" in caplog.text
    with pytest.raises(ValueError, match="3 of 3 training lines can't be used"):
        usable(read(".")[1:], "training")


@pytest.mark.parametrize("kind", ["bbox", "baseline"])
def test_a_data_set_of_ketos_gives_its_lines_and_straight_ones_are_not_dewarped(kind):
    write_lines(Path(), pairs := glyph_lines(2))
    rows = [{"im": Path(f"{i:03}.png").read_bytes(), "text": x} for i, (_, x) in enumerate(pairs)]
    table = pa.table(
        {"lines": rows}, metadata={"lines": f'{{"type": "kraken_recognition_{kind}"}}'}
    )
    with pa.ipc.new_file("set.arrow", table.schema) as writer:
        writer.write(table)
    expected = read(["000.png", "001.png"], dewarp=kind == "bbox")
    for line, plain in zip(read("set.arrow", dewarp=True), expected, strict=True):
        np.testing.assert_array_equal(line.pixels, plain.pixels)
        assert line.text == plain.text
    Path("set.arrow").write_bytes(b"other")
    with pytest.raises(ValueError, match=r"set\.arrow is not a data set of ketos"):
        read("set.arrow")


def test_a_large_character_is_no_page():
    character = np.full((300, 300), 255, np.uint8)
    character[np.arange(300) % 40 > 25, 30:270] = character[:, 140:160] = 0
    assert isinstance(read_image(character), Prepared)


def test_damaged_metadata_gets_one_line(caplog, recwarn):
    for name in "abc":
        exif = b"Exif\0\0II*\0\x08\0\0\0\x09\0" + name.encode()  # Nine entries are promised.
        Image.fromarray(PIXELS).save(f"{name}.png", exif=exif)
    lines = list(prepared(find_lines("."), ImageSettings()))
    assert [type(line) for line in lines] == [Prepared] * 3 and not recwarn
    (message,) = caplog.messages
    assert "damaged metadata in" in message and "a.png" in message and "\n" not in message


def test_plain_txt_files_beside_the_images_suggest_the_suffix():
    Image.fromarray(PIXELS).save("a.png")
    Path("a.txt").write_text("text")
    with pytest.raises(ValueError, match=r"--gt-suffix \.txt"):
        read(".")
    assert read(".", "txt")[0].text == "text"
    assert len(find_lines(["a.png", "a.txt"], ".txt")) == 1


def test_a_list_is_relative_to_itself_however_it_was_saved():
    write_lines(Path("set/é x"), glyph_lines(3))
    entries = ["é x\\000.png", '"e\u0301 x/001.png"', "", "# note", "gone.png"]
    entries.append(os.path.abspath("set/é x/002.png"))  # noqa: PTH100
    Path("set/list.txt").write_text("\r\n".join(entries), encoding="utf-16")
    lines = read("set/list.txt")
    assert [line.given for line in lines[:2]] == ["é x\\000.png", "e\u0301 x/001.png"]
    assert [bool(line.text) for line in lines] == [True, True, False, True]
    assert "line 5 of the list" in lines[2].problem


def test_litter_is_not_taken_for_lines():
    write_lines(Path("lines"), glyph_lines(2))
    write_lines(Path("lines/.ipynb_checkpoints"), glyph_lines(1))
    Path("lines/._000.png").touch()
    Path("lines/METS.xml").write_text("<mets/>")
    assert len(find_lines("lines")) == len(find_lines(sorted(Path("lines").glob("0*")))) == 2


def test_a_sliver_is_padded_and_a_blank_line_is_not_dewarped():
    lines = [(np.zeros((90, 1), np.uint8), "i"), (np.full((20, 40), 255, np.uint8), "-")]
    assert [x.pixels.shape[1] for x in read(lines, padding=0, dewarp=True)] == [32, 96]


def test_dewarping_levels_a_sloping_line():
    image = np.full((60, 600), 255, np.uint8)
    for x in range(600):
        image[12 + x // 20 : 20 + x // 20, x] = 0
    (line,) = read((image, "x"), dewarp=True, padding=0)
    ink = line.pixels[..., 0].astype(float)
    middle = np.array_split(np.arange(48) @ ink / ink.sum(axis=0).clip(1), 5)[1:-1]
    np.testing.assert_allclose([part.mean() for part in middle], 24, atol=3)


def test_the_cache_prepares_again_only_what_changed(monkeypatch):
    write_lines(Path("lines"), glyph_lines(4))
    opened, open_image = [], _prepare.open_image
    monkeypatch.setattr(_prepare, "open_image", lambda *x: opened.append(x[0]) or open_image(*x))

    def check():
        opened.clear()
        cached = with_pixels(find_lines("lines"), ImageSettings(), "training", "cache")
        names = sorted(path.name for path in opened)
        for line, fresh in zip(cached, read("lines"), strict=True):
            assert type(line) is type(fresh)
            if isinstance(fresh, Prepared):
                assert not isinstance(line.pixels, np.ndarray)  # They stay in the file.
                np.testing.assert_array_equal(np.asarray(line.pixels), fresh.pixels)
        return names

    assert len(check()) == 4
    assert check() == []
    before = Path("lines/002.png").stat()
    Image.fromarray(PIXELS[::-1]).save("lines/002.png")
    os.utime("lines/002.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert check() == ["002.png"]
    (file,) = Path("cache").iterdir()
    Path("lines/bad.png").touch()
    written = file.stat().st_ino
    assert (check(), file.stat().st_ino) == (["bad.png"], written)
    Path("lines/bad.png").unlink()
    content = bytearray(file.read_bytes())
    content[content.index(b"\xff" * 9)] = 7  # Ink, in one of the lines.
    file.write_bytes(content)
    assert len(check()) == 1
    for damaged in (content[: len(content) // 2], b"\x07" * 50 + content[50:], b""):
        file.write_bytes(damaged)
        assert len(check()) == 4


def test_cached_lines_stay_readable_from_threads_when_another_run_replaces_the_file():
    def cached():
        return with_pixels(find_lines("lines"), ImageSettings(), "training", "a #cache?")

    write_lines(Path("lines"), glyph_lines(4))
    first, expected = cached(), read("lines")
    write_lines(Path("lines"), glyph_lines(4, seed=1))
    cached()
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda line: np.asarray(line.pixels), first * 20)
    for pixels, line in zip(found, expected * 20, strict=True):
        np.testing.assert_array_equal(pixels, line.pixels)


def test_synth_replaces_only_the_lines_that_it_wrote():
    jt.ocr.synth(["one", "two", "three"], "made")
    jt.ocr.synth(["four", "five"], "made", overwrite=True)
    assert [line.text for line in read("made")] == ["four", "five"]
    with locked(Path("made")), pytest.raises(OSError, match="Another process"):
        jt.ocr.synth(["six"], "made", overwrite=True)
    Path("made/line-000002.gt.txt").write_text("corrected")
    Image.fromarray(PIXELS).save("made/line-000003.png")
    with pytest.raises(OSError, match=r"line-000002\.gt\.txt.*line-000003\.png"):
        jt.ocr.synth(["six"], "made", overwrite=True)
    assert [line.text for line in read("made")] == ["four", "corrected", None]


def test_a_band_grows_for_the_ink_in_its_polygon_and_shows_no_other_there():
    tall_letter = [(90, 100), (90, 40), (110, 40), (110, 100)]
    outline = [(0, 100), *tall_letter, (300, 100), (300, 130), (0, 130)]
    region = Region(np.array(outline, float), np.array([(0.0, 125), (300, 125)]), None)
    page = np.full((200, 300), 255, np.uint8)
    page[105:125, ::10] = 0
    page[60:70, 150:250] = 0  # Of the line above.

    def ink(**settings):
        line, _ = cut(Image.fromarray(page), region, black_surround=False, band=True, **settings)
        return line.height, (255 - np.asarray(line)).sum() / 255

    usual = ink(clip_band=True)
    assert ink() == usual
    page[50:60, 95:105] = 0
    assert ink(clip_band=True) == usual
    assert ink()[1] == pytest.approx(usual[1] + 100, abs=5)


def test_an_epoch_has_every_line_once_in_a_few_shapes():
    widths = np.random.default_rng(0).integers(32, 2000, 3001)
    images = [np.zeros((1, width, 1), np.uint8) for width in widths]
    stream = training_batches(images, np.arange(1, 3002)[:, None], 4, augmenters=None)
    batches = [x.take(np.arange(x.rows)) for x in stream.batches(np.random.default_rng(0))]
    assert sorted(np.concatenate([x["labels"][:, 0] for x in batches])) == list(range(1, 3002))
    assert len(batches) == stream.steps and len({x["images"].shape[2] for x in batches}) <= 8


@pytest.mark.parametrize("paper", [5, 150])
def test_augmentation_shows_dark_and_light_paper_and_keeps_the_ink_darker(paper):
    line = np.full((48, 300, 1), paper, np.uint8)
    line[15:35, 100:200] = paper + 90
    line[:, :16] = line[:, -16:] = 0
    changed = [jt.ocr.distort(line, np.random.default_rng(seed)) for seed in range(60)]
    papers = np.array([np.median(x[:, 35:65]) for x in changed])
    inks = np.array([np.median(x[20:30, 125:155]) for x in changed])
    assert papers.min() < 40 and papers.max() > 130
    assert (inks > papers + 15).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_augmentation_is_seeded_and_stays_within_its_width(channels):
    (line,) = read((PIXELS, "x"), channels=channels)
    first, again, *others = (
        augment(line.pixels, 100, np.random.default_rng(x)) for x in [0, *range(9)]
    )
    np.testing.assert_array_equal(first, again)
    assert len({image.tobytes() for image in others}) > 4
    assert all(x.shape[::2] == (48, channels) and x.shape[1] <= 100 for x in others)


def test_synth_is_seeded_wraps_and_skips_what_no_font_has(caplog):
    text = ["alpha beta gamma", "字", "δέλτα"]
    first, again = (jt.ocr.synth(text, out, max_length=10, count=4) for out in "ab")
    assert [line.text for line in read("a")] == ["alpha beta", "gamma", "δέλτα", "alpha beta"]
    assert first[0].read_bytes() == again[0].read_bytes() != first[3].read_bytes()
    assert "line 2 has characters that no one font has (字" in caplog.text


@pytest.mark.parametrize("shape", [(40, 300), (61, 90), (7, 5), (1, 30)])
def test_the_centre_line_is_that_of_plain_blurs(shape):
    rows, columns = shape
    ink = np.random.default_rng(0).random(shape) ** 40
    density = ndimage.gaussian_filter(ink, (rows / 2, rows), mode="constant")
    density += 1e-3 * ndimage.uniform_filter(density, (max(rows // 2, 1), columns), mode="constant")
    expected = ndimage.gaussian_filter1d(density.argmax(axis=0), 0.3 * rows)
    np.testing.assert_array_equal(_centre_line(ink), expected)


def test_a_named_encoding_serves_lists_and_transcriptions(tmp_path, caplog):
    Image.new("L", (60, 20)).save(tmp_path / "строка.png")
    (tmp_path / "строка.gt.txt").write_bytes("Север".encode("cp1251"))
    (tmp_path / "all.lst").write_bytes("строка.png\n".encode("cp1251"))
    lines = with_texts(find_lines(tmp_path / "all.lst", encoding="cp1251"), ".gt.txt", "cp1251")
    assert [line.text for line in lines] == ["Север"] and not caplog.text


def test_files_that_a_folder_leaves_out_are_named(tmp_path, caplog):
    for name in ("a.png", "b.pcx"):
        Image.new("L", (60, 20)).save(tmp_path / name)
    for name in ("a.gt.txt", "lost.gt.txt", "README.md"):
        (tmp_path / name).write_text("text")
    assert len(find_lines(tmp_path)) == 1
    assert "Left out 2 files" in caplog.text and "b.pcx" in caplog.text and "lost.gt" in caplog.text


def test_alternatives_take_a_lines_place_now_and_then_in_training_only():
    images, others = (
        [np.full((4, width, 1), x, np.uint8)] * 400 for width, x in [(40, 1), (90, 2)]
    )
    stream = training_batches(images, np.ones((400, 1)), 8, augmenters=None, alternatives=others)

    def first_pixels(rng):
        batches = [x.take(np.arange(x.rows)) for x in stream.batches(rng)]
        assert all(x["widths"].max() <= x["images"].shape[2] for x in batches)
        return np.concatenate([x["images"][:, 0, 0, 0] for x in batches])

    assert np.mean(first_pixels(np.random.default_rng(0)) == 2) == pytest.approx(0.15, abs=0.05)
    assert set(first_pixels(None)) == {1}


@pytest.mark.parametrize(("count", "is_loose"), [(40, True), (40, False), (9, True)])
def test_lines_are_dewarped_if_enough_of_them_show_that_their_crops_are_loose(count, is_loose):
    rng, pairs = np.random.default_rng(0), []
    for _ in range(count):
        writing = np.tile(np.repeat(np.uint8([0, 255]), 8), (24, 30))
        margins = rng.integers(4, 40, 2) if is_loose else (24, 24)
        pairs.append((np.pad(writing, (margins, (0, 0)), constant_values=255), "i" * 30))
    lines = with_texts(find_lines(pairs), ".gt.txt")
    assert _prepare.dewarping_helps(lines, ImageSettings()) == (is_loose and count == 40)
