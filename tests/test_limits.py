"""Input past a limit is refused before it costs time or memory, and users' text stays text."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from lines import glyph_lines, write_lines
from PIL import Image
from regression import fit, linear

import jaxtrain as jt
from jaxtrain._tables._writing import write_table
from jaxtrain.forecast._io._options import DataOptions
from jaxtrain.forecast._io._read import read_panel
from jaxtrain.ocr._input import _prepare, _xml
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._line import Skipped
from jaxtrain.ocr._input._prepare import ImageSettings, prepared
from jaxtrain.ocr._input._transcriptions import with_texts
from jaxtrain.ocr._predictions import Reading
from jaxtrain.ocr._report import make_report

PAGE = (
    '<PcGts><Page imageFilename="p.png"><TextLine><Coords points="{}"/><Baseline points="{}"/>'
    "<TextEquiv><Unicode>{}</Unicode></TextEquiv></TextLine></Page></PcGts>"
)
BOX, BASE = "0,0 90,0 90,40 0,40", "0,30 90,30"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def only_line(inputs, **settings):
    (line,) = prepared(with_texts(find_lines(inputs), ".gt.txt"), ImageSettings(**settings))
    return line


def on_page(content):
    Image.new("L", (100, 50), 255).save("p.png")
    Path("p.xml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return only_line("p.xml")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_300, 13_200), (100_000, 100_000)])
def test_an_image_of_too_many_pixels_is_refused_by_its_header(size):
    Image.new("L", (8, 8)).save("a.png")
    content = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", *size) + content[24:29]
    Path("a.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    assert "over 175,000,000 pixels" in only_line([("a.png", "a")]).problem


@pytest.mark.parametrize("dewarp", [False, True])
def test_a_line_may_be_16384_pixels_wide(dewarp):
    assert only_line((np.zeros((3, 1024)), "a"), dewarp=dewarp).pixels.shape[1] == 16_384 + 32
    assert "too wide (16,400" in only_line((np.zeros((3, 1025)), "a"), dewarp=dewarp).problem


def test_a_huge_line_is_made_smaller_before_it_is_dewarped(monkeypatch):
    image = np.kron(glyph_lines(1)[0][0], np.ones((4, 4), np.uint8))
    expected = only_line((image[::2, ::2], "a"), dewarp=True).pixels
    monkeypatch.setattr(_prepare, "_MOST_PIXELS_TO_DEWARP", image.size / 3)
    np.testing.assert_array_equal(only_line((image, "a"), dewarp=True).pixels, expected)


@pytest.mark.parametrize(
    "dtd", ['[<!ENTITY e "inside">]', '[<!ENTITY e SYSTEM "other.txt">]', 'SYSTEM "other.dtd"']
)
def test_an_entity_is_never_expanded_or_fetched(dtd):
    Path("other.txt").write_text("outside")
    Path("other.dtd").write_text('<!ENTITY e "outside">')
    line = on_page(f"<!DOCTYPE PcGts {dtd}>" + PAGE.format(BOX, BASE, "&e;"))
    assert line.text is None and "remove the <!DOCTYPE>" in line.problem


def test_a_bare_doctype_and_character_references_are_read():
    assert on_page("<!DOCTYPE PcGts>" + PAGE.format(BOX, BASE, "&#233;&lt;")).text == "é<"
    assert "Entity 'e' not defined" in on_page(PAGE.format(BOX, BASE, "&e;")).problem
    Path("p.xml").write_text(PAGE.format(BOX, BASE, "a"))
    Path("notes.xml").write_text('<!DOCTYPE TEI SYSTEM "tei.dtd"><TEI/>')
    assert only_line(".").text == "a"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PAGE.format(BOX, BASE, "<b>" * 10_000), "Excessive depth"),
        (PAGE.format(BOX + " 0,20" * 10_000, BASE, "a"), "limit of 10,000 points"),
        (PAGE.format(BOX, " ".join([BASE] * 1000), "a"), "too long a baseline"),
    ],
    ids=["depth", "points", "baseline"],
)
def test_a_page_past_a_limit_is_refused(content, message):
    assert message in on_page(content).problem


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_xml_over_the_size_limit_is_refused_packed_or_not(pack, monkeypatch):
    content = PAGE.format(BOX, BASE, "a").encode() + b" " * 1000
    monkeypatch.setattr(_xml, "MOST_BYTES", len(content))
    assert on_page(pack(content)).text == "a"
    assert f"limit of {len(content):,} bytes" in on_page(pack(content + b" ")).problem


def test_a_book_is_no_transcription():
    write_lines(Path(), [(glyph_lines(1)[0][0], "a" * 100_000)])
    assert "limit of 100,000 bytes" in only_line("000.png").problem


def test_a_mistyped_year_does_not_make_a_century_of_minutes():
    Path("t.csv").write_text("ds,y\n2024-03-01 00:00,1\n2024-03-01 00:01,1\n2124-03-01 00:02,1\n")
    with pytest.raises(jt.JaxtrainError, match=r"line 4: 2124-03-01 00:02:00 leaves a gap"):
        read_panel("t.csv")


def test_rare_sales_of_many_items_are_read():
    days = pd.to_datetime(["2021-01-01", "2022-01-01", "2023-12-31"])
    rows = pd.DataFrame({"unique_id": np.arange(900) // 3, "ds": np.tile(days, 300), "y": 1})
    assert set(read_panel(rows, DataOptions(freq="D")).lengths) == {1095}


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "out.parquet"])
def test_a_table_is_written_as_its_name_says(name):
    write_table(frame := pd.DataFrame({"id": ["a,b"], "y": [1.5]}), name)
    read = {"out.tsv": pd.read_table, "out.parquet": pd.read_parquet}.get(name, pd.read_csv)
    assert read(name).to_dict() == frame.to_dict()
    with pytest.raises(jt.JaxtrainError, match=r"out\.json: a table is written as \.csv"):
        write_table(frame, "out.json")


@pytest.mark.parametrize("reader", [read_panel, jt.ocr.Codec.load, jt.experiments.read_tasks])
def test_endless_brackets_are_refused_with_the_files_name(reader):
    Path("deep.json").write_text("[" * 100_000)
    with pytest.raises(jt.JaxtrainError, match=r"deep\.json"):
        reader("deep.json")


def test_text_is_escaped_everywhere_in_a_report():
    skipped = [Skipped("<i>.png", problem="is <u>")]
    report = make_report([Reading("<b>.png", "<s>&", "<q>", 2)], skipped, lambda _: [None])
    report.write_html("report.html")
    page = Path("report.html").read_text()
    assert not any(tag in page for tag in ("<i>", "<u>", "<b>", "<s>", "<q>"))
    assert "&lt;b&gt;.png" in page and "&lt;u&gt;" in page


def test_text_never_becomes_a_formula_or_a_number_in_a_spreadsheet():
    names = ["=1+1", "{=A1}", "+1", "@A1", "#N/A", "007", "a\x07"]
    days = pd.date_range("2024-03-01", periods=7)
    frame = pd.DataFrame({"=id": names, "ds": days, "at": days.tz_localize("UTC"), "y": np.nan})
    write_table(frame, "out.XLSX")
    header, *rows = openpyxl.load_workbook("out.XLSX").active.iter_rows(max_col=4)
    assert {row[0].data_type for row in (header, *rows)} == {"s"}
    assert [row[0].value for row in rows] == [*names[:-1], "a\ufffd"]
    assert [cell.value for cell in rows[0][1:]] == [days[0], "2024-03-01T00:00:00+00:00", None]


@pytest.mark.parametrize("name", ["../x", "..", "a/b", "..\\x", "/x"])
def test_a_name_cannot_steer_a_path(name, tmp_path):
    task = {"model": "toys:Mean", "dataset": "toys:Numbers", "name": name}
    (recorder,) = jt.experiments.LocalTrainer("e", "a/b", progress=False)(task)
    for use in (
        jt.experiments.Experiment,
        jt.experiments.PoolTrainer,
        jt.experiments.Experiment().recorder,
        lambda name: recorder.save_artifact(name, "text"),
    ):
        with pytest.raises(jt.JaxtrainError, match="can't be called"):
            use(name)
    fit(linear(name), workdir="a/b/run", epochs=1)
    made = {
        str(path.relative_to(tmp_path)) for x in ("*", "*/*", "*/*/*") for path in tmp_path.glob(x)
    }
    assert made == {"a", "a/b", "a/b/e", "a/b/run"}
