"""Putting words and their boxes into the lines of an ALTO or PAGE file. All else stays as it is."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain._base import InputError
from jaxtrain.ocr._input._pages import index_of_the_truth
from jaxtrain.ocr._input._xml import read_xml, xml_text
from jaxtrain.ocr._words import Word

Element = Any  # Of lxml, which keeps the prefixes and comments that the standard library drops.
_OF_EACH_WORD = ("STYLEREFS", "TAGREFS", "LANG", "STYLE", "FONTSIZE", "CS")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def with_words(
    file: Path, encoding: str | None, words: Mapping[int, Sequence[Word]], *, is_new: bool
) -> bytes:
    """Return the file's content, with `words` in the lines that have those numbers.

    `is_new` says that their text is a model's. Otherwise only their places are.
    """
    from lxml import etree

    text = xml_text(file, encoding)
    parser = etree.XMLParser(encoding="utf-8", resolve_entities=False, strip_cdata=False)
    try:
        root = etree.fromstring(text.encode(), parser)
    except etree.XMLSyntaxError as error:
        raise InputError(f"{file} can't be copied ({error}). Export it again.") from None
    elements = [line for page in root.iter("{*}Page") for line in page.iter("{*}TextLine")]
    ids = set(root.xpath("//@id"))
    truth = index_of_the_truth(read_xml(file, ("alto", "PcGts"), encoding))
    for number, own in words.items():
        element = elements[number]
        own = [word._replace(text=_NOT_IN_XML.sub("\ufffd", word.text)) for word in own]
        if etree.QName(root).localname == "alto":
            _fill_alto(element, own, is_new)
        else:
            _fill_page(element, own, is_new, ids)
            if is_new and truth is not None:  # Or, once corrected, it would pass for old OCR.
                element.find("{*}TextEquiv").set("index", str(int(truth)))
    declaration = '<?xml version="1.0" encoding="UTF-8"?>\n' if text.startswith("<?xml") else ""
    return f"{declaration}{etree.tostring(root.getroottree(), encoding='unicode')}\n".encode()


def _fill_alto(line: Element, words: Sequence[Word], is_new: bool) -> None:
    strings, hyphen = line.findall("{*}String"), None if is_new else line.find("{*}HYP")
    texts = [word.text for word in words]
    if hyphen is not None:
        texts[-1] = texts[-1].removesuffix(hyphen.get("CONTENT", ""))
    if is_new or [string.get("CONTENT") for string in strings] != texts:
        old = [x for x in line.iterchildren("{*}String", "{*}SP", "{*}HYP") if x is not hyphen]
        # The schema wants a String in each line, and an SP only after one.
        whole = strings[0].attrib if len(strings) == 1 and not is_new else {}
        markup = {name: whole[name] for name in _OF_EACH_WORD if name in whole}
        strings = [_new(line, "String", CONTENT=text, **markup) for text in texts or [""]]
        spaced = [x for string in strings for x in (_new(line, "SP"), string)][1:]
        _replace(line, old, spaced, after=line.findall("{*}Shape"))
    for string, word in zip(strings, words, strict=False):
        corner = word.corners.min(0)
        box = (*corner, *(word.corners.max(0) - corner))
        for name, value in zip(("HPOS", "VPOS", "WIDTH", "HEIGHT"), box, strict=True):
            string.set(name, str(value))
        if is_new:
            string.set("WC", f"{word.confidence:.3f}")


def _fill_page(line: Element, words: Sequence[Word], is_new: bool, ids: set[str]) -> None:
    is_old = line.find("{*}Coords/{*}Point") is not None  # From before 2013, without confidences.

    def reading(text: str, confidence: float) -> Element:
        conf = {"conf": f"{confidence:.3f}"} if is_new and not is_old else {}
        (element := _new(line, "TextEquiv", **conf)).append(_new(line, "Unicode"))
        element[0].text = text
        return element

    def new_word(number: int, word: Word) -> Element:
        name = f"{line.get('id') or 'line'}_w{number}"
        while name in ids:
            name += "_"
        ids.add(name)
        element = _new(line, "Word", id=name)
        element.extend([_new(line, "Coords"), reading(word.text, word.confidence)])
        return element

    if line.find("{*}TextEquiv") is not None:  # That has the spaces.
        words = [word._replace(text=word.text.strip(" ")) for word in words]
    elements = line.findall("{*}Word")
    texts = [word.text for word in words]
    if is_new or [x.findtext("{*}TextEquiv/{*}Unicode") for x in elements] != texts:
        ids -= {element.get("id") for element in elements}
        old, elements = elements, [new_word(*each) for each in enumerate(words, start=1)]
        new = list(elements)
        if is_new:
            confidence = sum(word.confidence for word in words) / max(len(words), 1)
            old += line.findall("{*}TextEquiv")
            new.append(reading(" ".join(texts), confidence))
        before = line.iterchildren("{*}AlternativeImage", "{*}Coords", "{*}Baseline")
        _replace(line, old, new, after=list(before))
    for element, word in zip(elements, words, strict=True):
        if (coords := element.find("{*}Coords")) is None:
            element.insert(0, coords := _new(line, "Coords"))
        if is_old:
            coords[:] = [_new(line, "Point", x=str(x), y=str(y)) for x, y in word.corners]
        else:
            coords.set("points", " ".join(f"{x},{y}" for x, y in word.corners))


def _new(line: Element, tag: str, **attributes: str) -> Element:
    return line.makeelement(line.tag.removesuffix("TextLine") + tag, attributes)


def _replace(line: Element, old: list[Element], new: list[Element], after: list[Element]) -> None:
    """Put `new` behind the last of `after`, indented as the line's first child is."""
    indent, closing = line.text, line[-1].tail if len(line) else None
    for element in old:
        line.remove(element)
    place = line.index(after[-1]) + 1 if after else 0
    line[place:place] = new
    for element in (*after[-1:], *new):
        element.tail = indent
    if len(line):
        line[-1].tail = closing
