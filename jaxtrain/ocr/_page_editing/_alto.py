"""Editing the lines of an ALTO file, within what all versions of its schema allow."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jaxtrain.ocr._input._pages import alto_points
from jaxtrain.ocr._input._xml import Element, numbers_of, tag_of
from jaxtrain.ocr._page_editing._elements import (
    new_element,
    new_id,
    prune,
    remove_attributes,
    replace,
)
from jaxtrain.ocr._words import Word, split_at_spaces

Lines = Mapping[Element, Sequence[Word]]
_BOX = ("HPOS", "VPOS", "WIDTH", "HEIGHT")
_OF_EACH_WORD = ("STYLEREFS", "TAGREFS", "PROCESSINGREFS", "LANG", "STYLE", "FONTSIZE", "CS")
_PARTS = ("{*}String", "{*}SP", "{*}HYP")


def replace_texts(root: Element, lines: Lines) -> None:
    """Give the lines a model's reading, and remove all that spoke of their old text."""
    _remove_substitutions(root, lines)
    _redirect_reading_order(root, lines)
    _remove_named_entities(root, lines)
    _remove_verdicts(lines)
    for line, words in lines.items():
        strings = [_new_string(line, word) for word in words]
        # The schema wants a String in each line, and importers want a box on each String.
        strings = strings or [new_element(line, "String", CONTENT="", **_box_of_line(line))]
        old = list(line.iterchildren(*_PARTS))
        replace(line, old, _spaced(strings), after=line.findall("{*}Shape"))


def _new_string(line: Element, word: Word) -> Element:
    box = _box_of_line(line) if word.corners is None else _box(word.corners)
    return new_element(line, "String", CONTENT=word.text, **box, WC=f"{word.confidence:.3f}")


def place_words(lines: Lines) -> None:
    """Set the boxes of the lines' Strings. `lines` has the content of each, split at its spaces."""
    for line, words in lines.items():
        remaining = iter(words)
        has_implied_spaces = line.find("{*}SP") is None and len(line.findall("{*}String")) > 1
        for part in list(line.iterchildren("{*}String", "{*}HYP")):
            own = [next(remaining) for _ in split_at_spaces(part.get("CONTENT", ""))]
            box = _box(own[0].corners)
            if tag_of(part) == "HYP":
                part.attrib.update({name: box[name] for name in _BOX if name != "HEIGHT"})
            elif len(own) > 1 and _can_be_split(part):
                strings = _split(part, own)
                spaced = strings if has_implied_spaces else _spaced(strings)
                replace(line, [], spaced[1:], after=[part])
            elif not _is_outlined(part):
                part.attrib.update(_box(np.vstack([word.corners for word in own])))


def _is_outlined(string: Element) -> bool:
    """Whether it has a box that its own shape or glyphs rely on."""
    details = list(string.iterchildren("{*}Shape", "{*}Glyph"))
    return bool(details and numbers_of(string, *_BOX))


def _can_be_split(string: Element) -> bool:
    """Glyphs, alternatives and substitutions belong to the content as a whole."""
    children = {tag_of(child) for child in string.iterchildren("*")}
    return children <= {"Shape"} and "SUBS_CONTENT" not in string.attrib


def _split(string: Element, words: Sequence[Word]) -> list[Element]:
    """Make a String the first of its words, and return it with new ones for the others."""
    replace(string, string.findall("{*}Shape"), [])
    remove_attributes(string, "WC", "CC")
    markup = {name: string.get(name) for name in _OF_EACH_WORD if name in string.attrib}
    strings = [string, *(new_element(string, "String", **markup) for _ in words[1:])]
    for each, word in zip(strings, words, strict=True):
        each.attrib.update({"CONTENT": word.text, **_box(word.corners)})
    return strings


def _spaced(strings: Sequence[Element]) -> list[Element]:
    """Put an SP between each two. It has the gap's box, but no HEIGHT, which ALTO 2.0 forbids."""
    parts = [strings[0]]
    for before, after in itertools.pairwise(strings):
        left, right = sorted([int(x.get(name)) for name in _BOX] for x in (before, after))
        start = left[0] + left[2]
        gap = {"HPOS": start, "VPOS": left[1], "WIDTH": max(right[0] - start, 0)}
        parts += [new_element(after, "SP", **{name: str(x) for name, x in gap.items()}), after]
    return parts


def _box(points: np.ndarray) -> dict[str, str]:
    corner = points.min(0)
    values = (*corner, *(points.max(0) - corner))
    return {name: str(round(value)) for name, value in zip(_BOX, values, strict=True)}


def _box_of_line(line: Element) -> dict[str, str]:
    if numbers_of(line, *_BOX):
        return {name: line.get(name) for name in _BOX}
    return _box(np.vstack([points for points in alto_points(line) if points is not None]))


def _remove_substitutions(root: Element, lines: Lines) -> None:
    """Each half of a hyphenated word spells out the whole, of which one half is now gone."""
    halves = [x for x in root.iter("{*}String") if x.get("SUBS_TYPE") in ("HypPart1", "HypPart2")]
    for pair in itertools.pairwise(halves):
        is_one_word = [half.get("SUBS_TYPE") for half in pair] == ["HypPart1", "HypPart2"]
        if is_one_word and any(half.getparent() in lines for half in pair):
            for half in pair:
                remove_attributes(half, "SUBS_TYPE", "SUBS_CONTENT")


def _redirect_reading_order(root: Element, lines: Lines) -> None:
    """Where it names words that are about to go, let it name their line, once."""
    owners = {x: line for line in lines for x in line.xpath("*[local-name() != 'Shape']//@ID")}
    references = root.xpath("//*[@REF]")
    taken = set(root.xpath("//@ID"))
    named = {name for reference in references for name in reference.get("REF").split()}
    for reference in references:
        names = []
        for name in reference.get("REF").split():
            line = owners.get(name)
            if line is None:
                names.append(name)
            elif line.get("ID") not in named:
                line.set("ID", line.get("ID") or new_id(f"{name}_line", taken))
                named.add(line.get("ID"))
                names.append(line.get("ID"))
        if names:
            reference.set("REF", " ".join(names))
        elif tag_of(reference) == "ElementRef":
            prune(reference)
        else:
            remove_attributes(reference, "REF")


def _remove_named_entities(root: Element, lines: Lines) -> None:
    """Untag the lines, and remove each entity that only they had."""
    entities = {tag.get("ID"): tag for tag in root.iter("{*}NamedEntityTag")}
    dropped = set()
    for element in (x for line in lines for x in line.iter("*") if x.get("TAGREFS")):
        names = element.get("TAGREFS").split()
        dropped.update(entities.keys() & names)
        element.set("TAGREFS", " ".join(name for name in names if name not in entities))
        if not element.get("TAGREFS"):
            remove_attributes(element, "TAGREFS")
    for name in dropped.difference(" ".join(root.xpath("//@TAGREFS")).split()):
        prune(entities[name])


def _remove_verdicts(lines: Lines) -> None:
    """CS says that a person has corrected a text. PC and ACCURACY say how good a page's is."""
    for element in {x for line in lines for x in (line, *line.iterancestors())}:
        remove_attributes(element, "CS", "PC", "ACCURACY")
