"""Turning a transcription into the text that is learnt and scored."""

import dataclasses
import unicodedata
from collections.abc import Sequence
from typing import Any

FORMS = ("NFC", "NFD", "NFKC", "NFKD", "none")


@dataclasses.dataclass(frozen=True)
class TextSettings:
    normalization: Any = "none"

    def clean(self, text: str) -> str:
        """Normalise the Unicode form, trim the ends, and make each run of whitespace one space."""
        if self.normalization != "none":
            text = unicodedata.normalize(self.normalization, text)
        return " ".join(text.split())


def usual_form(texts: Sequence[str]) -> str:
    """Return NFC or NFD, whichever more of the texts are already in."""
    composed = sum(unicodedata.is_normalized("NFC", text) for text in texts)
    decomposed = sum(unicodedata.is_normalized("NFD", text) for text in texts)
    return "NFD" if decomposed > composed else "NFC"
