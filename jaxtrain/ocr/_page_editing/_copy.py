"""A page file's copy. All stays as it is, but the words and whatever spoke of a replaced text."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lxml import etree

from jaxtrain._base import LOG, some
from jaxtrain.ocr._input._pages import ROOTS
from jaxtrain.ocr._input._uncorrected import mark_uncorrected, uncorrected_in
from jaxtrain.ocr._input._xml import read_xml, tag_of
from jaxtrain.ocr._page_editing import _alto
from jaxtrain.ocr._page_editing._page import PageEditor
from jaxtrain.ocr._words import Word

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def with_words(
    file: Path,
    truth_index: int | None,
    words: Mapping[int, Sequence[Word]],
    *,
    is_new: bool,
    keep_text: bool = False,
) -> bytes:
    """Return the file's content in UTF-8, with `words` in the lines that have those numbers.

    Args:
        truth_index: The index under which a PAGE file keeps its transcriptions, if it has one.
        is_new: The words' text is a model's. Otherwise only their places are.
        keep_text: Leave a region's own text as it is, if it says more than its lines.
    """
    root = read_xml(file, ROOTS)
    elements = [line for page in root.iter("{*}Page") for line in page.iter("{*}TextLine")]
    lines = {
        elements[number]: [x._replace(text=_NOT_IN_XML.sub("\ufffd", x.text)) for x in own]
        for number, own in words.items()
    }
    uncorrected = uncorrected_in(root)
    if tag_of(root) == "alto" and is_new:
        _alto.replace_texts(root, lines)
    elif tag_of(root) == "alto":
        _alto.place_words(lines)
    elif is_new:
        PageEditor(root, truth_index).replace_texts(lines, keep_text=keep_text)
    elif kept := PageEditor(root, truth_index).place_words(lines):
        LOG.warning(
            "%s: these lines stay as they are, since they have tagged words that are not in "
            "their text: %s. Correct those words.",
            file,
            some(line.get("id", f"line {line.sourceline}") for line in kept),
        )
    if is_new and words:
        mark_uncorrected(root, uncorrected.union(words))
    content = etree.tostring(root.getroottree(), encoding="unicode")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{content}\n'.encode()
