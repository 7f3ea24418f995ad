"""Which lines a recogniser has learnt."""

from collections.abc import Iterable, Sequence

from jaxtrain._run import Learnt
from jaxtrain.ocr._input._digests import DigestSet, digest_of_bytes
from jaxtrain.ocr._input._line import Measured
from jaxtrain.ocr._text import TextSettings

_TEXT = "text-"  # Starts the digest of a line of which only the text is known.
_DISTINCTIVE_LENGTH = 20  # A shorter text may turn up elsewhere by chance.


def learnt_from(lines: Iterable[Measured]) -> Learnt:
    """Return the record of a model that was trained on these lines."""
    return Learnt(lines=frozenset(line.digest for line in lines))


def learnt_from_texts(texts: Iterable[str]) -> Learnt:
    """Return the record of a model of which only the training text is known."""
    return Learnt(lines=frozenset(map(_digest_of_text, texts)), is_complete=False)


def are_learnt(lines: Sequence[Measured], learnt: Learnt) -> list[bool]:
    """Say of each line whether it is in the record."""
    known = DigestSet(learnt.lines)
    known_texts = {line.text for line in lines if _digest_of_text(line.text) in known}
    if all(len(text) < _DISTINCTIVE_LENGTH for text in known_texts):
        known_texts = set()  # Page numbers and the like recur in sets that have no line in common.
    return [line.digest in known or line.text in known_texts for line in lines]


def _digest_of_text(text: str) -> str:
    plain = TextSettings("NFKC").clean(text)
    return _TEXT + digest_of_bytes(plain.encode(errors="replace"))
