"""Between the order in which text is typed (logical) and that in which it stands (display).

python-bidi resolves the levels. It lacks the rule for pairs of brackets, drops joiners and goes
only one way, so those parts are here.
"""

import itertools
import unicodedata
from collections.abc import Iterable
from typing import Any

from bidi import algorithm
from bidi.mirror import MIRRORED

_STRONG = {"L": "L", "R": "R", "AL": "R"}
_EXPLICIT = frozenset({"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"})
_DIRECTED = ("L", "R", "EN", "AN")  # Numbers count as right-to-left beside brackets.
_MARKS = "\u200e\u200f\u061c"


def is_control(character: str) -> bool:
    """Whether it only steers the order, and so leaves no trace in an image."""
    return character in _MARKS or unicodedata.bidirectional(character) in _EXPLICIT


def usual_direction(texts: Iterable[str], share: float = 0.85) -> str | None:
    """Return `L` or `R` if that share of the letters runs in it, or else None."""
    strong = [direction for text in texts for direction in _strong(text)]
    return next((x for x in "LR" if strong.count(x) >= share * len(strong)), None)


def direction_of(text: str, usual: str | None) -> str:
    """Return a line's base direction: that of both its ends, the usual one, or its majority's.

    Unicode's rule takes the first letter alone, but which end that is can't be told from an image.
    """
    strong = _strong(text)
    if strong and strong[0] == strong[-1]:
        return strong[0]
    return usual or usual_direction([text], 0.5) or "L"


def to_display(text: str, base: str) -> str:
    """Return the characters from left to right, with brackets as they look."""
    levels = _levels(text, base)
    order = _order(levels)
    return "".join(_mirrored(text[i], levels[i]) for i in order if not is_control(text[i]))


def columns_of(text: str, base: str) -> dict[int, int]:
    """Map the index of each character that is displayed to its place there, in logical order."""
    shown = (index for index in _order(_levels(text, base)) if not is_control(text[index]))
    return dict(sorted((index, column) for column, index in enumerate(shown)))


def to_logical(display: str, base: str) -> tuple[str, list[int]]:
    """Return a text that is displayed so, and each of its characters' place in the display."""
    columns, guesses = range(len(display)), []
    # The levels depend on the logical order, so guess it, and improve the guess until it fits.
    for level in (0, 1):
        places, level_at = _order([level] * len(display)), dict.fromkeys(columns, level)
        for _ in range(4):
            text = "".join(_mirrored(display[place], level_at[place]) for place in places)
            level_at = dict(zip(places, _levels(text, base), strict=True))
            places = _order([level_at[column] for column in columns])
            text = "".join(_mirrored(display[place], level_at[place]) for place in places)
            if to_display(text, base) == display:
                return text, places
            guesses.append((text, places))
    return guesses[0]


def _strong(text: str) -> list[str]:
    return [_STRONG[kind] for kind in map(unicodedata.bidirectional, text) if kind in _STRONG]


def _mirrored(character: str, level: int) -> str:
    return MIRRORED.get(character, character) if level % 2 else character


def _levels(text: str, base: str) -> list[int]:
    """Return each character's embedding level. Odd levels run from right to left."""
    kinds = [unicodedata.bidirectional(character) or "L" for character in text]
    level = int(base == "R")
    if not level and not {"R", "AL", "RLE", "RLO"} & set(kinds):
        return [0] * len(text)
    storage = algorithm.get_empty_storage() | {"base_level": level, "base_dir": base}
    characters: list[dict[str, Any]] = [
        {"ch": character, "level": level, "type": kind, "orig": kind}
        for character, kind in zip(text, kinds, strict=True)
    ]
    storage["chars"] = [x for x in characters if x["type"] not in ("LRI", "RLI", "FSI", "PDI")]
    algorithm.explicit_embed_and_overrides(storage)
    algorithm.resolve_weak_types(storage)
    for run in storage["runs"]:
        _pair_brackets(storage["chars"][run["start"] : run["start"] + run["length"]], run["sor"])
    algorithm.resolve_neutral_types(storage, False)
    algorithm.resolve_implicit_levels(storage, False)
    # A joiner stays with the character before it.
    for before, character in itertools.pairwise(characters):
        if character["orig"] == "BN" or character["orig"] in _EXPLICIT:
            character["level"] = before["level"]
    return [character["level"] for character in characters]


def _pair_brackets(run: list[dict[str, Any]], before: str) -> None:
    """Give both brackets of a pair one direction, by rule N0 of Unicode's algorithm."""
    pairs: list[tuple[int, int]] = []
    opened: list[int] = []
    for index, character in enumerate(x["ch"] if x["type"] == "ON" else " " for x in run):
        closers = [MIRRORED[run[start]["ch"]] for start in opened]
        if unicodedata.category(character) == "Ps" and character in MIRRORED:
            opened.append(index)
        elif character in closers:
            depth = len(closers) - 1 - closers[::-1].index(character)
            pairs.append((opened[depth], index))
            del opened[depth:]

    def directions(part: list[dict[str, Any]]) -> list[str]:
        return ["L" if x["type"] == "L" else "R" for x in part if x["type"] in _DIRECTED]

    for start, end in sorted(pairs):
        own, inside = "LR"[run[start]["level"] % 2], directions(run[start:end])
        if inside:
            context = [before, *directions(run[:start])][-1]
            run[start]["type"] = run[end]["type"] = own if own in inside else context


def _order(levels: list[int]) -> list[int]:
    """Reverse each stretch of one level or above, for every level from the top down to 1."""
    order = list(range(len(levels)))
    for level in range(max(levels, default=0), 0, -1):
        stretches = itertools.groupby(order, lambda index, level=level: levels[index] >= level)  # type: ignore[misc]
        order = [index for high, part in stretches for index in list(part)[:: -1 if high else 1]]
    return order
