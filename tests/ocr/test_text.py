import json

import bidi
import pytest
from bidi.mirror import MIRRORED
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain as jt
from jaxtrain.ocr._bidi import usual_direction
from jaxtrain.ocr._codec import reduced
from jaxtrain.ocr._text import TextSettings, form_of_alphabet

RTL = TextSettings("NFC", usual_dir="R")


@pytest.mark.parametrize(
    ("logical", "display"),
    [
        ("אב (גד) ה.", ".ה (דג) בא"),
        ("אב 123 גד", "דג 123 בא"),
        ("אב abc (de) גד", "דג abc (de) בא"),
        ("abc אב גד", "דג בא abc"),
        ("abc אב גד de", "abc דג בא de"),
        ("ص 12-15", "15-12 ص"),
        ("می\u200cروم", "مور\u200cیم"),
        ("«بَت»", "«تَب»"),
        ("(12) 3.", ".3 (12)"),
        ("اب COVID-19 تث", "ثت COVID-19 با"),
        ("اب ۱۹۹۰\u200cها", "اه۱۹۹۰\u200c با"),
        ("plain (text)", "plain (text)"),
    ],
)
def test_text_is_learnt_as_it_stands_and_comes_back_as_it_is_typed(logical, display):
    assert RTL.to_display(logical) == display
    text, places = RTL.from_display(display)
    assert text == logical
    assert all(display[i] in (x, MIRRORED.get(x)) for x, i in zip(text, places, strict=True))


@given(st.text("אבعab12٣ .-()[]%", max_size=14), st.sampled_from("LR"))
def test_the_order_is_that_of_unicodes_algorithm(text, base):
    text, unmirrored = " ".join(text.split()), str.maketrans(")]", "([")
    ours = TextSettings(base_dir=base).to_display(text)
    theirs = " ".join(bidi.get_display(text, base_dir=base).split())
    assert ours.translate(unmirrored) == theirs.translate(unmirrored)


@given(st.text(max_size=12), st.sampled_from(["NFC", "NFKD", "none"]), st.sampled_from("LR"))
def test_any_text_gets_one_place_a_character(display, form, usual):
    settings = TextSettings(form, usual_dir=usual)
    text, places = settings.from_display(settings.to_display(display))
    assert len(text) == len(places)


def test_direction_marks_steer_the_order_but_are_not_learnt_or_scored():
    assert RTL.to_display("אב a\u200f b ג") == "ג b a בא"
    assert RTL.clean("\u202bאב\u202c\u200f") == "אב"


def test_in_a_bilingual_set_a_mixed_line_runs_as_most_of_its_letters_do():
    assert usual_direction(["abcd", "אבג"]) is None
    assert TextSettings().to_display("אבגד ab") == "ab דגבא"
    assert TextSettings().to_display("abcd אב") == "abcd בא"


def test_whitespace_and_reordering_can_be_left_alone():
    assert TextSettings("NFD").to_display(" é\u00a0\t b ") == "e\u0301 b"
    assert TextSettings(normalize_whitespace=False, reorder=False).to_display("אב  ג") == "אב  ג"


def test_an_alphabet_shows_its_unicode_form():
    alphabets = ["ae\u0301", "aé", "a", "a\u1f71"]
    assert [form_of_alphabet(x) for x in alphabets] == ["NFD", "NFC", "NFC", "none"]


def test_a_codec_maps_many_to_one_and_one_to_many(tmp_path):
    file = tmp_path / "codec.json"
    file.write_text('{"c": 1, "h": [2], "ch": [3], "é": [4, 5]}', encoding="utf-8-sig")
    codec = jt.ocr.Codec.load(file)
    assert codec.encode("chéhc") == [3, 4, 5, 2, 1]
    assert codec.decode([3, 4, 5, 4, 2, 9]) == "chéh"
    assert reduced(codec, ["h", "é"]).labels == {"h": (1,), "é": (2, 3)}


@pytest.mark.parametrize("content", ['{"a": [0]}', '{"a": []}', '{"": 1}', "{}", '"abc"', "{a"])
def test_a_bad_codec_file_is_named(content, tmp_path):
    (tmp_path / "codec.json").write_text(content)
    with pytest.raises(jt.JaxtrainError, match=r"codec\.json is not a codec"):
        jt.ocr.Codec.load(tmp_path / "codec.json")


@given(st.data(), st.lists(st.text(min_size=2, max_size=3), max_size=5), st.text(min_size=1))
def test_any_text_survives_a_codec_and_its_file(tmp_path_factory, data, longer, text):
    entries = data.draw(st.permutations(sorted({*longer, *text, *"".join(longer)})))
    sizes = data.draw(st.lists(st.integers(1, 3), min_size=len(entries), max_size=len(entries)))
    # Each has a first label of its own, and any further ones are shared.
    labels = {
        x: [i + 2, *[1] * (n - 1)] for i, (x, n) in enumerate(zip(entries, sizes, strict=True))
    }
    file = tmp_path_factory.getbasetemp() / "codec.json"
    file.write_text(json.dumps(labels))
    codec, text = jt.ocr.Codec.load(file), text.join(["", *longer, ""])
    assert codec == jt.ocr.Codec(labels)
    assert codec.decode(codec.encode(text)) == text
