"""The mapping between text and labels. Label 0 is CTC's blank."""

from collections.abc import Iterable, Sequence

import numpy as np


class Codec:
    """Gives each character of an alphabet one label."""

    def __init__(self, alphabet: Sequence[str]) -> None:
        self.alphabet = list(alphabet)
        self._labels = {character: label for label, character in enumerate(alphabet, start=1)}

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Codec":
        return cls(sorted(set().union(*texts)))

    @property
    def classes(self) -> int:
        """The size of the output layer, with the blank."""
        return len(self.alphabet) + 1

    def encode(self, text: str) -> np.ndarray:
        return np.array([self._labels[character] for character in text], np.int32)

    def decode(self, labels: Iterable[int]) -> str:
        return "".join(self.alphabet[label - 1] for label in labels)
