from pathlib import Path

import pytest
from lines import TINY, glyph_lines, wired, write_lines
from machine import UP_TO_TWO
from pages import write_page


def test_a_ketos_command_line_trains_a_model_that_reads_scores_and_exports(jaxtrain):
    write_lines(Path("lines"), glyph_lines(16))
    Path("all.lst").write_text("\n".join(f"lines/{number:03}.png" for number in range(16)))
    Path("c.yaml").write_text(f"spec: '{TINY}'\nlrate: 0.02\naugment: no\nwarmup: 0\n")
    outcome = jaxtrain(
        "ocr train -t all.lst -e all.lst -f path -o run -N 3 -B 4 --lag 1 --quit dumb -u nfd "
        "--allow-learnt "
        f"--schedule 1cycle --optimizer Adam --config c.yaml --devices {UP_TO_TWO} --verbose --json"
    )
    assert outcome.json["epochs"] == 3
    assert "learns 16 of its 16 validation lines" in outcome.err
    assert "16 lines with 3 different characters (NFD)" in outcome.err

    Path("lines/002.png").write_bytes(b"")
    printed = jaxtrain("ocr predict run ./lines/003.png lines/002.png lines/001.png")
    names = [line.split("\t")[0] for line in printed.out.splitlines()]
    assert names == ["./lines/003.png", "lines/001.png"]
    assert "lines/002.png is not a readable image" in printed.err
    write_lines(Path("lines"), glyph_lines(16))
    line = jaxtrain("ocr predict run all.lst --beam 3 --ngram 3 --json").json["lines"][0]
    assert line["name"] == "lines/000.png" and len(line["confidences"]) == len(line["text"])

    assert "--allow-learnt" in jaxtrain("ocr test run lines").err
    assert "has learnt 16 of these" in jaxtrain("ocr test run lines --per-line lines.csv").out
    scores = jaxtrain("ocr test run lines --allow-learnt --json --html report.html").json
    assert {"cer", "wer", "chars", "errors", "lines", "skipped"} <= scores.keys()
    assert scores["cer"] == pytest.approx(outcome.json["best_value"])
    assert f"CER {scores['cer']:.2%}" in Path("report.html").read_text()
    assert jaxtrain("ocr export run model.safetensors").status == 0
    assert (
        f"CER {scores['cer']:.2%}"
        in jaxtrain("ocr test model.safetensors lines --allow-learnt").out
    )
    assert jaxtrain("ocr train lines --out run --resume -N 4 --json").json["epochs"] == 4
    assert "of kind 'ocr'" in jaxtrain("forecast predict run lines").err


def test_synth_writes_pairs_and_does_not_replace_them_unasked(jaxtrain):
    Path("text.txt").write_text("one\n\ntwo words\n")
    assert jaxtrain("ocr synth text.txt --out made --json").json["lines"] == 2
    assert Path("made/line-000002.gt.txt").read_text() == "two words\n"
    assert "--overwrite" in jaxtrain("ocr synth text.txt --out made").err
    assert "not a TrueType" in jaxtrain("ocr synth text.txt --out other --font text.txt").err


def test_a_page_is_filled_in_aligned_and_checked(jaxtrain):
    wired().export("m.safetensors")
    write_page("alto", ["ab c", "ca b", "bb ac"], ["ab c", "", "ccaa bb"])
    assert jaxtrain("ocr predict m.safetensors p.xml --write text --plain-text").status == 0
    assert Path("text/p.txt").read_text() == "ab c\nca b\nbb ac\n"
    assert jaxtrain("ocr predict m.safetensors p.xml --unsure").out.startswith("p.xml\t0.00")
    (page,) = jaxtrain("ocr predict m.safetensors p.xml --unsure --json").json["pages"]
    assert page == {"page": "p.xml", "doubt": pytest.approx(0, abs=0.01)}
    printed = jaxtrain("ocr align m.safetensors p.xml --write boxes").out
    assert "l0" not in printed and "p.xml#l2\thas a text that doesn't fit" in printed
    assert 'CONTENT="ab"' in Path("boxes/p.xml").read_text()
    assert jaxtrain("ocr test m.safetensors p.xml --per-line lines.csv").status == 0
    assert Path("lines.csv").read_text().splitlines()[1].startswith("p.xml#l2,ccaa bb,bb ac,")
    assert "The files have default" in jaxtrain("ocr test m.safetensors p.xml --line-type x").err
    assert "--beam" in jaxtrain("ocr predict m.safetensors p.xml --beam 1000000000").err
