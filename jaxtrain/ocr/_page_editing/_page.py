"""Editing the lines of a PAGE file, within what its version of the schema allows."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence

from rapidfuzz.distance import Levenshtein

from jaxtrain.ocr._input._layout import ordered_lines
from jaxtrain.ocr._input._page_text import is_old_ocr, page_text, readings_of
from jaxtrain.ocr._input._xml import Element, tag_of
from jaxtrain.ocr._page_editing._elements import (
    new_element,
    new_id,
    prune,
    remove_attributes,
    replace,
)
from jaxtrain.ocr._words import Word, letters_of, with_phrase

Lines = Mapping[Element, Sequence[Word]]
_BEFORE_WORDS = ("AlternativeImage", "Coords", "AscentLine", "MeanLine", "Baseline", "DescentLine")
# Transkribus writes tags into `custom`, such as "person {offset:10; length:4;}".
_TAG = re.compile(r"(?<![^}])[^{}]*\{[^{}]*\}")
_OFFSET, _ORDER = re.compile(r"[{;]\s*offset\s*:"), re.compile(r"readingOrder\s*\{[^{}]*\}")


class PageEditor:
    def __init__(self, root: Element, truth_index: int | None) -> None:
        self._root, self._truth_index = root, truth_index
        self._ids = set(root.xpath("//@id"))
        self._references: dict[str, list[Element]] = {}
        for reference in root.xpath("//*[@regionRef]"):
            self._references.setdefault(reference.get("regionRef"), []).append(reference)
        # Before 2013, points were elements, and a reading had a PlainText and no confidence.
        self._is_early = root.find(".//{*}Coords/{*}Point") is not None

    def replace_texts(self, lines: Lines, *, keep_text: bool) -> None:
        """Give the lines a model's reading, and remove all that spoke of their old text."""
        regions = {x for line in lines for x in line.iterancestors()}
        if keep_text:
            regions = {x for x in regions if not self._has_typed_text(x)}
        for line, words in lines.items():
            self._forget(line.iterchildren("{*}Word"))
            placed = [word for word in words if word.corners is not None]
            elements = [self._new_word(line, number) for number in range(len(placed))]
            for element, word in zip(elements, placed, strict=True):
                self._set_box(element, word)
                element.append(self._reading(word.text, word.confidence))
            confidence = sum(word.confidence for word in words) / max(len(words), 1)
            elements.append(self._reading(" ".join(word.text for word in words), confidence))
            _set_words(line, list(line.iterchildren("{*}Word", "{*}TextEquiv")), elements)
            _remove_tags(line, _OFFSET)
        for around in regions:
            self._update_text_of(around)
            _remove_tags(around, _OFFSET)
            remove_attributes(around, "conf")
        for state in self._root.iter("{*}TranskribusMetadata"):
            if lines and state.get("status") in ("DONE", "FINAL", "GT"):
                state.set("status", "IN_PROGRESS")

    def place_words(self, lines: Lines) -> list[Element]:
        """Set the boxes of the lines' words. Return the lines that would lose markup by that."""
        return [line for line, words in lines.items() if not self._place(line, words)]

    def _place(self, line: Element, words: Sequence[Word]) -> bool:
        """The line's text may have been corrected since it got its words, and they follow it."""
        old = line.findall("{*}Word")
        texts = [(page_text(element).content or "").strip() for element in old]
        for element, text in zip(old, texts, strict=True):
            if " " in text and self._has_markup(element):  # Such as the name of a place.
                words = with_phrase(words, text)
        edits = Levenshtein.editops(texts, [word.text.strip() for word in words])
        changed = {old[edit.src_pos] for edit in edits if edit.tag != "insert"}
        if any(self._has_markup(element) for element in changed):
            return False
        gone = {old[edit.src_pos] for edit in edits if edit.tag == "delete"}
        inserted = {edit.dest_pos for edit in edits if edit.tag == "insert"}
        self._forget(gone)
        kept = (element for element in old if element not in gone)
        has_own_text = any(x.text for x in line.iterfind("{*}TextEquiv/*"))  # With the spaces.
        is_corrected = letters_of("".join(texts)) != letters_of("".join(x.text for x in words))
        index = None
        for own in readings_of(line)[:1]:
            index = own.get("index")
            if old and is_corrected:
                remove_attributes(own, "conf")  # It was that of the earlier text.
        elements = []
        for number, word in enumerate(words):
            element = self._new_word(line, number) if number in inserted else next(kept)
            if number in inserted or element in changed:
                reading = self._reading(word.text.strip(" ") if has_own_text else word.text)
                if index is not None:
                    reading.set("index", index)
                stale = list(element.iterchildren("{*}Glyph", "{*}TextEquiv"))
                self._forget(stale)
                replace(element, stale, [reading], after=element.findall("{*}Coords"))
            if element.find("{*}Glyph") is None:  # Glyphs have to lie within their word.
                self._set_box(element, word)
            if gone or inserted:
                _remove_tags(element, _ORDER)
            elements.append(element)
        if elements != old:
            _set_words(line, old, elements)
        return True

    def _has_markup(self, word: Element) -> bool:
        children = {tag_of(child) for child in word.iterchildren("*")}
        return bool(
            children - {"Coords", "Glyph", "TextEquiv"}
            or set(word.attrib) - {"id", "custom"}
            or _ORDER.sub("", word.get("custom", "")).strip()
            or word.get("id") in self._references
        )

    def _forget(self, elements: Iterable[Element]) -> None:
        """Free the ids of elements that are about to go, and remove what refers to them."""
        for name in (name for element in elements for name in element.xpath(".//@id")):
            self._ids.discard(name)
            for reference in self._references.pop(name, ()):
                whole = next(reference.iterancestors("{*}Relation"), reference)
                if whole.getparent() is not None:  # A relation's other end may have gone before.
                    prune(whole)

    def _has_typed_text(self, region: Element) -> bool:
        """Whether someone has given a region text that its lines don't have."""
        own = page_text(region)
        if not own.content or own.has_confidence or is_old_ocr(own, self._truth_index):
            return False
        of_lines = "".join(page_text(x).content or "" for x in region.iter("{*}TextLine"))
        letters = collections.Counter(letters_of(own.content))
        return not letters <= collections.Counter(letters_of(of_lines))

    def _update_text_of(self, region: Element) -> None:
        """A region may repeat its lines' text. One that has regions within loses its own."""
        old = region.findall("{*}TextEquiv")
        if not old:
            return
        lines, new = ordered_lines(region), []
        if len(lines) == len(region.findall(".//{*}TextLine")):
            texts = [page_text(line) for line in lines]
            rows = ["" if is_old_ocr(x, self._truth_index) else x.content or "" for x in texts]
            new = [self._reading("\n".join(rows))]
        replace(region, old, new, after=region[: region.index(old[0])])

    def _new_word(self, line: Element, number: int) -> Element:
        name = new_id(f"{line.get('id') or 'line'}_w{number + 1}", self._ids)
        return new_element(line, "Word", id=name)

    def _reading(self, text: str, confidence: float | None = None) -> Element:
        reading = new_element(self._root, "TextEquiv")
        if self._truth_index is not None:  # Or, once corrected, it would pass for old OCR.
            reading.set("index", str(self._truth_index))
        if self._is_early:
            reading.append(new_element(reading, "PlainText"))
        elif confidence is not None:
            reading.set("conf", f"{confidence:.3f}")
        reading.append(new_element(reading, "Unicode"))
        reading[-1].text = text
        return reading

    def _set_box(self, element: Element, word: Word) -> None:
        coords = new_element(element, "Coords")
        if self._is_early:
            coords.extend(new_element(coords, "Point", x=str(x), y=str(y)) for x, y in word.corners)
        else:
            coords.set("points", " ".join(f"{x},{y}" for x, y in word.corners))
        images = element.findall("{*}AlternativeImage")
        replace(element, element.findall("{*}Coords"), [coords], after=images)


def _set_words(line: Element, old: Sequence[Element], new: Sequence[Element]) -> None:
    before = [child for child in line.iterchildren("*") if tag_of(child) in _BEFORE_WORDS]
    replace(line, old, new, after=before)


def _remove_tags(element: Element, mark: re.Pattern[str]) -> None:
    """Remove those of the tags in `custom` that have the mark."""
    custom = element.get("custom", "")
    if mark.search(custom):
        element.set("custom", _TAG.sub(lambda x: "" if mark.search(x[0]) else x[0], custom).strip())
        if not element.get("custom"):
            remove_attributes(element, "custom")
