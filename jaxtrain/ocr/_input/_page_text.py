"""The text of a line in an ALTO or PAGE file, and whether it is a transcription."""

import collections
import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from os.path import realpath
from pathlib import Path

from jaxtrain.ocr._input._line import Line, Text
from jaxtrain.ocr._input._xml import Element, numbers_of, tag_of, text_at


def alto_text(line: Element) -> Text:
    """Spaces are <SP> elements. A line without any has one between its words."""
    parts = list(line.iterchildren("{*}String", "{*}SP", "{*}HYP"))
    if not parts:
        return Text(None)
    gap = "" if line.find("{*}SP") is not None else " "
    before = {"String": gap, "SP": " ", "HYP": ""}
    content = "".join(before[tag_of(part)] + part.get("CONTENT", "") for part in parts)
    words = tuple(part.get("CONTENT", "") for part in parts if tag_of(part) != "SP")
    return Text(content.strip(" "), words)


def page_text(element: Element) -> Text:
    """Return a line's or a word's reading of the lowest index. Without any, its words make one."""
    words = [page_text(word) for word in element.iterchildren("{*}Word")]
    texts = tuple(word.content or "" for word in words)
    readings = readings_of(element)
    own = Text(None)
    if readings:
        first, *others = readings
        content = text_at(first, "{*}Unicode") or text_at(first, "{*}PlainText")
        indices = tuple(map(_index_of, others))
        own = Text(content, texts, _index_of(first), "conf" in first.attrib, indices)
    # With a confidence and no content, it is a program's reading that someone has emptied.
    if own.content or own.has_confidence or not any(texts):
        return own
    least_certain = max(words, key=lambda word: word.index)
    return dataclasses.replace(least_certain, content=" ".join(filter(None, texts)), words=texts)


def readings_of(element: Element) -> list[Element]:
    """Return its TextEquivs, with the one that counts first."""
    return sorted(element.iterchildren("{*}TextEquiv"), key=_index_of)


def _index_of(reading: Element) -> float:
    if stated := numbers_of(reading, "index"):
        return stated[0]
    return math.inf if "conf" in reading.attrib else 0


def truth_index(root: Element) -> int | None:
    """A reading with a confidence is a program's. Return the lowest index of any other."""
    typed = [x for x in root.iterfind(".//{*}TextLine/{*}TextEquiv") if "conf" not in x.attrib]
    indices = filter(None, (numbers_of(reading, "index") for reading in typed))
    return min((int(index) for (index,) in indices), default=None)


def is_old_ocr(text: Text, truth_index: int | None) -> bool:
    return truth_index is not None and text.index > truth_index


def without_old_ocr(lines: Sequence[Line]) -> list[Line]:
    """Take their text from the lines that have only a program's reading.

    OCR4all keeps that under a higher index than the truth. A page that nobody has corrected yet
    does not show this, but a line that has both, in another file of its folder, does.
    """
    known: dict[tuple[Path, float | None], int] = {}  # The truth's index, by folder and program's.
    for entry in (line.entry for line in lines if line.entry):
        if entry.text.index == entry.truth_index and not entry.text.has_confidence:
            for index in entry.text.other_indices:
                known[entry.file.parent, index] = entry.truth_index

    def judged(line: Line) -> Line:
        entry = line.entry
        if entry is None:
            return line
        if (entry.file.parent, entry.truth_index) in known:
            truth = known[entry.file.parent, entry.truth_index]
            entry = dataclasses.replace(entry, truth_index=truth)
        text = None if is_old_ocr(entry.text, entry.truth_index) else line.text
        return line.with_(entry=entry, text=text)

    return [judged(line) for line in lines]


def with_rivals_named(lines: Sequence[Line], left_out: Mapping[str, Sequence[Line]]) -> list[Line]:
    """Mark the lines of each page for which a file that was left out has text that they lack."""
    if not left_out:
        return list(lines)
    pages = collections.defaultdict(list)
    for line in lines:
        if line.entry and line.source:
            pages[realpath(line.source)].append(line)
    marked: dict[Line, Line] = {}
    for name, others in left_out.items():
        own = pages[realpath(others[0].source)]
        if _characters(others) - _characters(own):
            for line in own:
                assert line.entry is not None
                marked[line] = line.with_(entry=dataclasses.replace(line.entry, rival=name))
    return [marked.get(line, line) for line in lines]


def _characters(lines: Iterable[Line]) -> collections.Counter[str]:
    """Count letters and digits. Exports of one page differ in their order, spaces and hyphens."""
    entries = {line.entry for line in lines if line.entry}
    text = unicodedata.normalize("NFC", "".join(entry.text.content or "" for entry in entries))
    return collections.Counter(filter(str.isalnum, text))
