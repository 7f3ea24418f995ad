"""Telling a model's readings in a page's copy from transcriptions, until someone corrects it.

A corrector leaves the lines that are right as they are, and some editors keep confidences. So only
a whole file can be known to be uncorrected: by a comment with a digest of all its lines' texts.
"""

import re
from collections.abc import Collection, Sequence

from lxml import etree

from jaxtrain.ocr._input._digests import digest_of_bytes
from jaxtrain.ocr._input._line import NO_TEXT, Line, without_skipped
from jaxtrain.ocr._input._page_text import alto_text, page_text
from jaxtrain.ocr._input._xml import Element, tag_of

_MARK = " jaxtrain: delete this comment once you have checked the lines {lines} (text {digest}) "
_PATTERN = re.compile(r" jaxtrain: .* the lines (\d+(?: \d+)*) \(text (\w+)\) ")
_PROBLEM = f"{NO_TEXT} (only a model's reading; correct the page, or pass --allow-uncorrected)"


def uncorrected_in(root: Element) -> set[int]:
    """Return the numbers, from 0, of the lines that a model read, if no text has changed since."""
    marks = list(filter(None, (_PATTERN.fullmatch(x.text or "") for x in _comments(root))))
    if not marks or marks[-1][2] != _digest(root):
        return set()
    return {int(number) - 1 for number in marks[-1][1].split()}


def mark_uncorrected(root: Element, numbers: Collection[int]) -> None:
    """Say that a model has read these lines, in place of whatever an earlier copy said."""
    lines = " ".join(str(number + 1) for number in sorted(numbers))
    text = _MARK.format(lines=lines, digest=_digest(root))
    earlier = [x for x in _comments(root) if _PATTERN.fullmatch(x.text or "")]
    if earlier:
        earlier[-1].text = text
    else:
        root.addprevious(etree.Comment(text))


def _comments(root: Element) -> list[Element]:
    return list(root.itersiblings(etree.Comment, preceding=True))


def _digest(root: Element) -> str:
    read = alto_text if tag_of(root) == "alto" else page_text
    texts = (" ".join((read(x).content or "").split()) for x in root.iter("{*}TextLine"))
    return digest_of_bytes("\n".join(texts).encode())


def is_uncorrected(line: Line) -> bool:
    return line.entry is not None and line.entry.is_uncorrected


def without_uncorrected(lines: Sequence[Line]) -> list[Line]:
    """Fail the lines that have only a model's reading. A set of nothing else is meant as it is."""
    if all(map(is_uncorrected, without_skipped(lines))):
        return list(lines)
    return [line.failing(_PROBLEM) if is_uncorrected(line) else line for line in lines]
