"""Cutting the test lines out of a corpus, which may spell them and break its rows otherwise."""

import collections
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from rapidfuzz.distance import Indel

_LEAST_LETTERS = 16  # A shorter text may turn up within a row by chance.
_LEAST_ALIKE = 0.8  # The share of a text's letters that a passage has, in the same order.
_SEED = 6  # A passage is compared with a text only if they have so many letters in a row in common.
_TEXTS_A_SEED = 3  # So the time does not grow with the corpus times the texts.


def without_texts(rows: Sequence[str], texts: Iterable[str]) -> tuple[list[str], int]:
    """Cut `texts` out of a corpus. Returns its remaining rows, and how many texts were found.

    Only letters and digits are compared, without case and accents. A short text has to be a whole
    row. A long one is found anywhere, also if some of its letters differ.
    """
    texts, rows = set(texts), [row for row in rows if row]
    letters = {ord(x): _letters_of(x) for x in set().union(*texts, *rows, "\n")}

    def key(text: str) -> str:
        return text.translate(letters) or text

    unwanted, keys = set(map(key, texts)), list(map(key, rows))
    found = unwanted.intersection(keys)
    corpus = "\n".join(row for row, own in zip(rows, keys, strict=True) if own not in unwanted)
    lengths = np.fromiter((len(letters[ord(x)]) for x in corpus), np.int8, len(corpus))
    letters_so_far = lengths.cumsum()
    long_texts = sorted(text for text in unwanted if len(text) >= _LEAST_LETTERS)
    pieces, kept_from = [], 0
    for start, text in sorted(_passages(corpus.translate(letters), long_texts)):
        first, last = letters_so_far.searchsorted([start + 1, start + len(text)])
        pieces.append(corpus[kept_from:first])
        kept_from = max(kept_from, last + 1)
        found.add(text)
    remaining = "\n".join([*pieces, corpus[kept_from:]]).split("\n")
    return [row for row in remaining if row], len(found)


def _letters_of(character: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", character).casefold()))


def _passages(corpus: str, texts: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the start of each passage that is much like one of the texts, and that text."""
    seeds = _seeds(texts)
    last_tried: dict[str, int] = {}
    for at in range(len(corpus)):
        for text, offset in seeds.get(corpus[at : at + _SEED], ()):
            start = max(at - offset, 0)
            if last_tried.get(text) == start:
                continue
            last_tried[text] = start
            if Indel.normalized_similarity(text, corpus[start : start + len(text)]) >= _LEAST_ALIKE:
                yield start, text


def _seeds(texts: Sequence[str]) -> dict[str, list[tuple[str, int]]]:
    """For short runs of letters, return a few texts that have them, and where. Each text is in."""
    seeds: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
    for text in texts:
        lists = [seeds[text[at : at + _SEED]] for at in range(len(text) - _SEED + 1)]
        rarest = np.argmin([len(others) for others in lists])
        for offset, others in enumerate(lists):
            if offset == rarest or len(others) < _TEXTS_A_SEED:
                others.append((text, offset))
    return seeds
