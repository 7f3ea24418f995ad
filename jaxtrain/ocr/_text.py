"""Between a transcription and the text that a network learns."""

import dataclasses
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from jaxtrain.ocr import _bidi
from jaxtrain.ocr._input._line import Line

FORMS = ("NFC", "NFD", "NFKC", "NFKD", "none")


@dataclasses.dataclass(frozen=True)
class TextSettings:
    normalization: Any = "none"
    normalize_whitespace: bool = True
    reorder: bool = True
    base_dir: str = "auto"
    usual_dir: str | None = None  # Of the training text, if it has one. It settles mixed lines.

    def for_line(self, line: Line) -> "TextSettings":
        """Follow the direction that a page file states, unless one is set for all lines."""
        if self.base_dir == "auto" and line.entry and line.entry.direction:
            return dataclasses.replace(self, base_dir=line.entry.direction)
        return self

    def clean(self, text: str) -> str:
        """Return the text that is scored, in logical order."""
        if self.reorder and not text.isascii():
            text = "".join(character for character in text if not _bidi.is_control(character))
        return self._normalised(text)

    def to_display(self, text: str) -> str:
        """Return the text that is learnt, from left to right."""
        text = self._normalised(text)
        return self._spaced(_bidi.to_display(text, self._base(text))) if self.reorder else text

    def from_display(self, display: str, known: str | None = None) -> tuple[str, list[int]]:
        """Return the clean text of what was read, and each character's place in `display`.

        Several texts may look the same. `known` is the one that the display was made of.
        """
        text, places = display, list(range(len(display)))
        if self.reorder and known is not None:
            text, places = self._places_of(self._normalised(known))
        elif self.reorder:
            text, places = _bidi.to_logical(display, self._base(display))
        clean, origins = self.clean(text), []
        for _, start, end, clean_start, clean_end in Levenshtein.opcodes(text, clean).as_list():
            last = max(end - 1, 0)
            origins += [places[min(start + i, last)] for i in range(clean_end - clean_start)]
        return clean, origins

    def _places_of(self, text: str) -> tuple[str, list[int]]:
        base = self._base(text)
        shown, columns = _bidi.to_display(text, base), _bidi.columns_of(text, base)
        # Once direction marks are gone, spaces may have merged.
        places = [max(len(self._spaced(shown[: x + 1])) - 1, 0) for x in range(len(shown))]
        if self.normalize_whitespace:
            last = len(self._spaced(shown)) - 1
            places = [min(x + y.isspace(), last) for x, y in zip(places, shown, strict=True)]
        return "".join(text[index] for index in columns), [places[x] for x in columns.values()]

    def _normalised(self, text: str) -> str:
        if self.normalization != "none":
            text = unicodedata.normalize(self.normalization, text)
        return self._spaced(text)

    def _spaced(self, text: str) -> str:
        return " ".join(text.split()) if self.normalize_whitespace else text

    def _base(self, text: str) -> str:
        return (
            _bidi.direction_of(text, self.usual_dir) if self.base_dir == "auto" else self.base_dir
        )


def usual_form(texts: Sequence[str]) -> str:
    """Return NFC or NFD, whichever more of the texts are already in."""
    composed = sum(unicodedata.is_normalized("NFC", text) for text in texts)
    decomposed = sum(unicodedata.is_normalized("NFD", text) for text in texts)
    return "NFD" if decomposed > composed else "NFC"


def form_of_alphabet(alphabet: Collection[str]) -> str:
    """Return the Unicode form that a model with this alphabet was trained on, if it had one."""
    if not all(unicodedata.is_normalized("NFC", entry) for entry in alphabet):
        return "none"
    has_marks = any(unicodedata.combining(x) for entry in alphabet for x in entry)
    is_decomposed = all(unicodedata.is_normalized("NFD", entry) for entry in alphabet)
    return "NFD" if has_marks and is_decomposed else "NFC"


def describe(text: str) -> str:
    """Return text that a message can show: marks, spaces and controls go by their names."""
    visible = all(unicodedata.category(character)[0] in "LNPS" for character in text)
    names = (unicodedata.name(character, f"U+{ord(character):04X}") for character in text)
    return text if visible else " + ".join(names)
