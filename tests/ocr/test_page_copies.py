"""What a page's copy keeps and what it drops, in the versions of ALTO and PAGE."""

from pathlib import Path

import pytest
from lines import wired
from lxml import etree
from pages import edit, write_page

READER = wired()


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_of(file, method="predict", **options):
    """Return the copy's root, without namespaces."""
    getattr(READER, method)(file, write="out", overwrite=True, **options)
    root = etree.parse("out/p.xml").getroot()
    for element in root.iter("*"):
        element.tag = etree.QName(element).localname
    return root


def reading(text, attributes=""):
    return f"<TextEquiv{attributes}><Unicode>{text}</Unicode></TextEquiv>"


def word(name, text, attributes="", inside=""):
    return (
        f'<Word id="{name}" {attributes}><Coords points="0,0 1,1"/>{inside}{reading(text)}</Word>'
    )


def with_words(shown, text, *words):
    return edit(write_page("page", [shown], [text]), "<TextEquiv>", "".join(words) + "<TextEquiv>")


def spans(root):
    """Return the left and right of each word, in the widths of a letter."""
    found = [
        (int(x.get("HPOS")), int(x.get("HPOS")) + int(x.get("WIDTH")))
        for x in root.iter("String", "HYP")
    ]
    for points in root.xpath("//Word/Coords/@points"):
        columns = [int(point.split(",")[0]) for point in points.split()]
        found.append((min(columns), max(columns)))
    return [(round((left - 40) / 16), round((right - 40) / 16)) for left, right in found]


def test_alto_drops_the_verdicts_on_a_replaced_text():
    file = write_page("alto", ["ab", "ca"], ["", "cc"])
    edit(file, '"p"', '"p" PC="1" ACCURACY="99"', '"r"', '"r" CS="true"')
    edit(file, '"l0"', '"l0" CS="true"', '"l1"', '"l1" CS="true"')
    root = copy_of(file, keep_text=True)
    assert root.xpath("//*[@CS or @PC or @ACCURACY]/@ID") == ["l1"]


def test_half_of_a_hyphenated_word_no_longer_spells_the_whole():
    file = write_page("alto", ["ab", "ca", "bb", "cc"], ["", "x", "y", "z"])
    for text, part, whole in [("", 1, "old"), ("x", 2, "old"), ("y", 1, "yz"), ("z", 2, "yz")]:
        content = f'CONTENT="{text}"'
        edit(file, content, f'{content} SUBS_TYPE="HypPart{part}" SUBS_CONTENT="{whole}"')
    assert copy_of(file, keep_text=True).xpath("//@SUBS_CONTENT") == ["yz", "yz"]


def test_a_reading_order_of_words_becomes_one_of_their_lines():
    order = (
        '<ReadingOrder><OrderedGroup ID="g"><ElementRef ID="e1" REF="c a"/>'
        '<UnorderedGroup ID="h"><ElementRef ID="e2" REF="b"/></UnorderedGroup></OrderedGroup>'
        "</ReadingOrder><Layout>"
    )
    file = edit(write_page("alto", ["ab c", "ca"]), "<Layout>", order, 'ID="l1"', "")
    edit(file, '"ab c"/>', '"ab" ID="a"/><SP/><String CONTENT="c" ID="b"/>', '"ca"', '"ca" ID="c"')
    root = copy_of(file)
    first, second = root.xpath("//TextLine/@ID")
    assert root.xpath("//@REF") == [f"{second} {first}"] and not root.xpath("//UnorderedGroup")
    for each in (file, "out/p.xml"):
        READER.predict(each, write="text", plain_text=True)
        assert Path("text/p.txt").read_text() == "ca\nab c\n"


def test_a_named_entity_goes_with_its_last_mention():
    tags = "".join(f'<NamedEntityTag ID="{x}" LABEL="{x}"/>' for x in ("Anna", "Rome"))
    file = write_page("alto", ["ab", "ca"], ["Anna", "Rome"])
    edit(file, "<Layout>", f'<Tags>{tags}<OtherTag ID="t" LABEL="Title"/></Tags><Layout>')
    edit(file, '"l0"', '"l0" TAGREFS="t Anna Rome"', 'T="Rome"', 'T="Rome" TAGREFS="Rome"')
    root = copy_of(file, line_type="Title")
    assert root.xpath("//Tags/*/@ID") == ["Rome", "t"] and root.xpath("//@TAGREFS") == ["t", "Rome"]


def test_a_line_that_is_read_as_empty_has_a_string_with_its_box():
    string = copy_of(write_page("alto", ["    "], ["old"])).find(".//String")
    box = {"HPOS": "40", "VPOS": "20", "WIDTH": "63", "HEIGHT": "47"}
    assert dict(string.attrib) == {"CONTENT": "", **box}


def test_a_space_has_the_box_between_its_words():
    first, space, second = copy_of(write_page("alto", ["ab c"])).xpath("//String | //SP")
    assert int(space.get("HPOS")) == int(first.get("HPOS")) + int(first.get("WIDTH"))
    assert int(space.get("HPOS")) + int(space.get("WIDTH")) == int(second.get("HPOS"))


def test_page_drops_the_tags_and_relations_of_a_replaced_text():
    file = with_words("ab c", "old", word("l0_w1", "old", inside='<Glyph id="g"/>'))
    ends = '<SourceRegionRef regionRef="g"/><TargetRegionRef regionRef="l0_w1"/>'
    custom = "readingOrder {index:0;} date {offset:1; length:2;} structure {type:heading;}"
    edit(file, "<TextRegion", f"<Relations><Relation>{ends}</Relation></Relations><TextRegion")
    edit(file, '"l0"', f'"l0" custom="{custom}"', '"r"', '"r" custom="sic {length:1; offset:0;}"')
    edit(file, "<Page", '<Metadata><TranskribusMetadata status="GT"/></Metadata><Page conf="1"')
    root = copy_of(file)
    assert root.xpath("//@custom") == ["readingOrder {index:0;} structure {type:heading;}"]
    assert not root.xpath("//Relations | //Glyph | //Page/@conf | //*[@status='GT']")


def test_a_regions_text_is_that_of_its_lines_in_their_order():
    file = write_page("page", ["ab", "ca"], ["", "kept"])
    edit(file, '"l0"', '"l0" index="1"', "<TextRegion", '<TextRegion id="outer"><TextRegion')
    edit(file, "</TextRegion>", 2 * (reading("kept") + reading("older") + "</TextRegion>"))
    assert copy_of(file, keep_text=True).xpath("//TextRegion/TextEquiv/*/text()") == ["kept\nab"]
    assert len(copy_of(file, "align").xpath("//TextRegion/TextEquiv")) == 4


def test_keep_text_spares_what_was_typed_for_a_whole_region():
    file = write_page("page", ["ab", "ca"], ["", ""])
    edit(file, "</TextRegion>", reading("typed") + "</TextRegion>")
    assert copy_of(file, keep_text=True).xpath("//TextRegion/TextEquiv/*/text()") == ["typed"]
    assert copy_of(file).xpath("//TextRegion/TextEquiv/*/text()") == ["ab\nca"]


def test_a_corrected_line_loses_its_confidence_and_its_words_get_its_index():
    file = with_words("ab c", "ab c", word("x", "ab"), word("y", "b"))
    edit(file, reading("ab c"), reading("ab c", ' index="0" conf="0.5"'))
    root = copy_of(file, "align")
    assert root.xpath("//Word[@id='y']/TextEquiv/@index") == ["0"] and not root.xpath("//@conf")
    assert copy_of(edit(file, ">b<", ">c<"), "align").xpath("//@conf") == ["0.5"]


@pytest.mark.parametrize("method", ["predict", "align"])
def test_early_page_has_points_and_a_plain_text_and_no_confidence(method):
    points = "".join(
        f'<Point x="{x}" y="{y}"/>' for x, y in [(40, 20), (103, 20), (103, 67), (40, 67)]
    )
    file = edit(
        write_page("page", ["ab c"]),
        "2019-07-15",
        "2010-03-19",
        "<Unicode>",
        "<PlainText/><Unicode>",
    )
    edit(file, ' points="40,20 103,20 103,67 40,67"/>', f">{points}</Coords>")
    root = copy_of(file, method)
    assert [[x.tag for x in each] for each in root.iter("TextEquiv")] == [
        ["PlainText", "Unicode"]
    ] * 3
    assert len(root.xpath("//Word/Coords/Point")) == 8 and not root.xpath("//@conf | //@points")


def test_words_come_after_all_of_a_lines_guides_and_before_its_style():
    file = edit(write_page("page", ["ab"]), "<TextEquiv>", "<DescentLine/><TextEquiv>")
    line = copy_of(edit(file, "</TextEquiv>", "</TextEquiv><TextStyle/>")).find(".//TextLine")
    assert [x.tag for x in line] == ["Coords", "DescentLine", "Word", "TextEquiv", "TextStyle"]


def test_alignment_boxes_words_that_no_space_divides():
    words = word("x", "ab", 'language="French"'), word("y", "c"), word("z", "ba")
    root = copy_of(with_words("abc ba", "abc ba", *words), "align")
    assert root.xpath("//Word/@id") == ["x", "y", "z"] and root.xpath("//@language") == ["French"]
    assert spans(root) == [(0, 2), (2, 3), (4, 6)]


def test_a_tagged_word_with_a_space_stays_whole():
    words = word("x", "a"), word("y", "bc ba", 'custom="place {}"')
    assert spans(copy_of(with_words("a bc ba", "a bc ba", *words), "align")) == [(0, 1), (2, 7)]


def test_alignment_keeps_altos_strings_and_splits_only_those_with_spaces():
    strings = '"ab c" ID="x" WC="1"/><String CONTENT="b" ID="y"/><SP ID="z"/><String CONTENT="ca"/>'
    file = edit(write_page("alto", ["ab cb cab"]), '"ab cb cab"/>', f'{strings}<HYP CONTENT="b"/>')
    root = copy_of(file, "align")
    assert root.xpath("//TextLine/*/@ID") == ["x", "y", "z"] and not root.xpath("//@WC")
    assert spans(root) == [(0, 2), (3, 4), (4, 5), (6, 8), (8, 9)]
    assert READER.test("out/p.xml").readings[0].truth == "ab cb cab"


def test_splitting_a_string_keeps_the_spaces_that_are_only_implied():
    file = edit(write_page("alto", ["ab c ba"]), '"ab c ba"/>', '"ab c"/><String CONTENT="ba"/>')
    assert len(spans(copy_of(file, "align"))) == 3
    assert READER.test("out/p.xml").readings[0].truth == "ab c ba"


def test_words_follow_a_corrected_line_and_keep_their_ids():
    words = word("x", "ab", 'custom="place {}"'), word("y", "cc"), word("z", "ba")
    root = copy_of(with_words("ab c ba a", "ab c ba a", *words), "align")
    assert root.xpath("//Word/@id")[:3] == ["x", "y", "z"] and root.xpath("//@custom") == [
        "place {}"
    ]
    assert root.xpath("//Word//Unicode/text()") == ["ab", "c", "ba", "a"]


def test_a_line_that_would_lose_a_tagged_word_stays_as_it_is(caplog):
    file = with_words("ab c", "ab c", word("x", "cab", 'custom="place {}"'))
    READER.align(file, write="out")
    copy, original = (etree.tostring(etree.parse(x)) for x in ("out/p.xml", file))
    assert copy == original and "not in their text: l0" in caplog.text


def test_a_copy_never_replaces_the_text_of_the_ngrams():
    Path("p.txt").write_text("ab ab\n")
    options = {"write": ".", "plain_text": True, "overwrite": True, "ngram": 2}
    with pytest.raises(ValueError, match=r"would replace the input p\.txt"):
        READER.predict(write_page("page", ["ca"]), ngram_text="p.txt", **options)
    assert Path("p.txt").read_text() == "ab ab\n"


def test_pages_whose_copies_would_share_a_name_keep_their_folders():
    first = write_page("page", ["ab"], folder=Path("x"))
    second = write_page("page", ["ca"], folder=Path("y")).rename("y/p.XML")
    READER.predict([first, second], write="out", plain_text=True)
    assert [Path("out", x, "p.txt").read_text() for x in "xy"] == ["ab\n", "ca\n"]
