"""Which lines a recogniser has learnt."""

from collections.abc import Iterable, Sequence

from jaxtrain._run import Learnt
from jaxtrain.ocr._input._digests import DigestSet, digest_of_bytes
from jaxtrain.ocr._input._line import Line
from jaxtrain.ocr._text import TextSettings

_TEXT = "text-"  # Starts the digest of a line of which only the text is known.
_DISTINCTIVE_LENGTH = 20  # A shorter text may turn up elsewhere by chance.


def learnt_from(lines: Iterable[Line]) -> Learnt:
    """Return the record of a model that was trained on these prepared lines."""
    return Learnt(lines=frozenset(line.digest for line in lines))


def learnt_from_texts(texts: Iterable[str]) -> Learnt:
    """Return the record of a model of which only the training text is known."""
    return Learnt(lines=frozenset(map(_digest_of_text, texts)), is_complete=False)


def are_learnt(lines: Sequence[Line], learnt: Learnt) -> list[bool]:
    """Say of each prepared line whether it is in the record."""
    known, texts = DigestSet(learnt.lines), [line.text or "" for line in lines]
    known_texts = {text for text in texts if _digest_of_text(text) in known}
    if all(len(text) < _DISTINCTIVE_LENGTH for text in known_texts):
        known_texts = set()  # Page numbers and the like recur in sets that have no line in common.
    return [x.digest in known or text in known_texts for x, text in zip(lines, texts, strict=True)]


def _digest_of_text(text: str) -> str:
    plain = TextSettings("NFKC").clean(text)
    return _TEXT + digest_of_bytes(plain.encode(errors="replace"))
