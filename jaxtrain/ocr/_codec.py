"""The mapping between text and labels. Label 0 is CTC's blank."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxtrain._base import InputError, PathLike, local_path
from jaxtrain._text import read_text

_MOST_LABELS = 1_000_000


class Codec:
    """Maps entries of one or more characters to one or more labels. The longest match wins.

    Args:
        entries: `{"a": [1], "ch": [2], "é": [3, 4]}`, or just the entries, to be numbered from 1.

    Examples:
        >>> codec = jt.ocr.Codec(["a", "c", "h", "ch"])
        >>> codec.split("chac")
        ['ch', 'a', 'c']
        >>> codec.encode("chac")
        [4, 1, 2]
        >>> codec.decode([4, 1, 2])
        'chac'
        >>> codec.classes  # With the blank.
        5
    """

    def __init__(self, entries: Mapping[str, Any] | Iterable[str]) -> None:
        if not isinstance(entries, Mapping):
            entries = {_text(entry): label for label, entry in enumerate(entries, start=1)}
        self.labels = {_text(entry): _labels(entry, value) for entry, value in entries.items()}
        if not self.labels:
            raise InputError("A codec needs at least one entry.")
        # Of entries with the same labels, the first is what they are read as.
        self._entries = {labels: entry for entry, labels in reversed(self.labels.items())}
        self._longest_entry = max(map(len, self.labels))
        self._longest_code = max(map(len, self._entries))

    @classmethod
    def load(cls, file: PathLike, *, encoding: str | None = None) -> "Codec":
        """Read a JSON object or list, as `Codec` takes them. kraken's codec files are such."""
        text = read_text(local_path(file), encoding)
        try:
            entries = json.loads(text)
            if not isinstance(entries, dict | list):
                raise InputError("It is not an object or a list.")
            return cls(entries)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f'{file} is not a codec, such as {{"a": [1], "ch": [2]}}. {error}'
            ) from None

    @property
    def classes(self) -> int:
        """The size of the output layer, with the blank."""
        return 1 + max(map(max, self._entries))

    def split(self, text: str) -> list[str]:
        """Cut text into entries, and single characters where no entry fits."""
        if self._longest_entry == 1:
            return list(text)
        return [text[start:end] for start, end in _matches(text, self.labels, self._longest_entry)]

    def encode(self, text: str) -> list[int]:
        """Return the labels of `text`. Raises for a character that the codec lacks."""
        try:
            return [label for entry in self.split(text) for label in self.labels[entry]]
        except KeyError as error:
            raise InputError(f"The codec has no label for {error} in {text!r}.") from None

    def decode(self, labels: Iterable[int]) -> str:
        """Return the text of a sequence of labels. Blanks and stray labels are left out."""
        return "".join(entry for entry, _, _ in self._spans(labels))

    def _spans(self, labels: Iterable[int]) -> list[tuple[str, int, int]]:
        """Return each entry with the start and end of its labels. Stray labels are left out."""
        codes = tuple(map(int, labels))
        return [
            (self._entries[codes[start:end]], start, end)
            for start, end in _matches(codes, self._entries, self._longest_code)
            if codes[start:end] in self._entries
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codec) and self.labels == other.labels

    def __repr__(self) -> str:
        return f"Codec({len(self.labels)} entries, {self.classes} classes)"


def extended(codec: Codec, entries: Iterable[str], first_label: int) -> Codec:
    """Return a codec in which each new entry has a new label."""
    new = sorted(set(entries) - set(codec.labels))
    return Codec(codec.labels | {entry: label for label, entry in enumerate(new, first_label)})


def reduced(codec: Codec, entries: Iterable[str]) -> Codec:
    """Return a codec of just these entries, with labels in the same order and without gaps."""
    wanted = set(entries)
    kept = {entry: labels for entry, labels in codec.labels.items() if entry in wanted}
    used = sorted({label for labels in kept.values() for label in labels})
    numbers = {old: new for new, old in enumerate(used, start=1)}
    return Codec({entry: [numbers[x] for x in labels] for entry, labels in kept.items()})


def respelt(codec: Codec, form: Any) -> Codec:
    """Return a codec whose entries are in this Unicode form, unless that would merge two."""
    labels = dict(codec.labels)
    for entry in codec.labels:
        if (spelling := unicodedata.normalize(form, entry)) not in labels:
            labels[spelling] = labels.pop(entry)
    return Codec(labels)


def _matches(items: Sequence, known: Mapping, longest: int) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(items):
        ends = range(min(start + longest, len(items)), start, -1)
        end = next((end for end in ends if items[start:end] in known), start + 1)
        yield start, end
        start = end


def _text(entry: Any) -> str:
    if not isinstance(entry, str) or not entry:
        raise InputError(f"A codec's entries are text; got {entry!r}.")
    return entry


def _labels(entry: str, value: Any) -> tuple[int, ...]:
    labels = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not labels or not all(type(label) is int and 0 < label < _MOST_LABELS for label in labels):
        raise InputError(
            f"The labels of {entry!r} must be whole numbers from 1, since 0 is the blank; "
            f"got {value!r}."
        )
    return labels
