"""Gathering the training and validation lines, and telling the user what they hold."""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from jaxtrain._base import InputError, note, some
from jaxtrain.data import checksum
from jaxtrain.layers import frames_needed
from jaxtrain.ocr import _ctc
from jaxtrain.ocr._design import Design
from jaxtrain.ocr._input._cache import with_pixels
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._line import EMPTY_TEXT, Line, check_most_usable, usable, widths_of
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._input._transcriptions import with_texts
from jaxtrain.ocr._options import OcrOptions
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._text import TextSettings, describe

# Holding out whole pages may cost this share of the lines more than was asked for.
_MOST_EXCESS = 0.4
_LEAST_OF_WANTED = 0.3  # With fewer lines than this in whole pages, single lines are held out.


def gather(
    inputs: Any, valid: Any, design: Design, options: OcrOptions
) -> tuple[dict[Line, str], list[Line], Recipe]:
    """Return the training lines with their displayed texts, the validation lines and the recipe."""
    notation = options.gt_suffix, options.encoding
    found, found_valid = (
        [] if given is None else with_texts(find_lines(given, *notation), *notation)
        for given in (inputs, valid)
    )
    found, found_valid = (
        options.chosen(found, among=found_valid),
        options.chosen(found_valid, among=found),
    )
    image = design.image_settings(found)
    found = with_pixels(found, image, "training", options.cache)
    check_most_usable(found, "training")
    lines = [line for line in found if not line.problem]
    held_out: list[Line] = []  # An ensemble's members have their folds.
    if valid is None and options.ensemble == 1:
        lines, held_out = split(lines, options.partition, options.seed)
    elif valid is not None:
        held_out = usable(
            with_pixels(found_valid, image, "validation", options.cache), "validation"
        )

    text = design.text_settings([line.text or "" for line in lines])
    displayed = as_displayed(lines, text)
    checked = with_room(displayed, design.recipe(displayed, image, text))
    failed = [line for line in found if line.problem]
    usable([*failed, *checked, *(held_out if valid is None else ())], "training")
    check_most_usable(checked, "training")
    displayed = {line: displayed[line] for line in checked if not line.problem}
    # Again, so that a skipped line leaves no character in the codec.
    return displayed, held_out, design.recipe(displayed, image, text)


def fingerprint(lines: Sequence[Line], recipe: Recipe) -> dict[str, Any]:
    """Scores on other lines could not be compared with the best so far, so a resume checks this."""
    texts = "\n".join(recipe.text.clean(line.text or "") for line in lines).encode(errors="replace")
    return {
        "lines": len(lines),
        "checksum": checksum([bytearray(texts), [x.pixels for x in lines]]),
    }


def as_kraken_cuts(lines: Iterable[Line], image: ImageSettings, cache: Any) -> dict[Line, Any]:
    """Return the pixels that kraken would make of each band, so that a model can learn both."""
    bands = [line for line in lines if image.band and line.region and line.has_baseline]
    if not bands:
        return {}
    bare = [line.with_(pixels=None) for line in bands]
    again = with_pixels(bare, dataclasses.replace(image, band=False), "training", cache)
    return {old: new.pixels for old, new in zip(bands, again, strict=True) if not new.problem}


def split(lines: Sequence[Line], share: float, seed: int) -> tuple[list[Line], list[Line]]:
    """Return about `share` of the lines and the rest. Pages stay whole where their sizes allow."""
    if len(lines) < 2:
        raise InputError("One line can't be split. Give more, or name validation lines (--valid).")
    wanted = max((1 - share) * len(lines), 1)
    held = _held_out([line.group or index for index, line in enumerate(lines)], wanted, seed)
    if sum(held) < _LEAST_OF_WANTED * wanted or all(held):
        held = _held_out(range(len(lines)), wanted, seed)
    return list(compress(lines, np.logical_not(held))), list(compress(lines, held))


def _held_out(groups: Sequence[Hashable], wanted: float, seed: int) -> list[bool]:
    """Flag about `wanted` lines, in whole groups."""
    sizes = list(collections.Counter(groups).items())
    room, count = min(wanted + _MOST_EXCESS * len(groups), len(groups) - 1), 0
    held: set[Hashable] = set()
    for index in np.random.default_rng(seed).permutation(len(sizes)):
        group, size = sizes[index]
        if (count + size / 2 < wanted or not held) and count + size <= room:
            held.add(group)
            count += size
    return [group in held for group in groups]


def folds(lines: Sequence[Line], count: int, seed: int) -> list[list[Line]]:
    """Share the lines out evenly. Pages stay whole where their sizes allow."""
    if len(lines) < count:
        raise InputError(f"{len(lines)} lines don't make {count} folds. Give a smaller --ensemble.")
    pages = collections.defaultdict(list)
    for index, line in enumerate(lines):
        pages[line.group or index].append(line)
    groups = list(pages.values())
    if max(map(len, groups)) > len(lines) / count:
        groups = [[line] for line in lines]
    parts: list[list[Line]] = [[] for _ in range(count)]
    for index in np.random.default_rng(seed).permutation(len(groups)):
        min(parts, key=len).extend(groups[index])
    return parts


def as_displayed(lines: Iterable[Line], settings: TextSettings) -> dict[Line, str]:
    """Return the text that a network learns for each line."""
    return {line: settings.for_line(line).to_display(line.text or "") for line in lines}


def with_room(texts: Mapping[Line, str], recipe: Recipe) -> list[Line]:
    """Fail the lines whose text can't be aligned with the frames that the network makes of them."""
    (network := recipe.build()).eval()
    shape = recipe.image.height, recipe.image.channels
    frames = _ctc.frames_given(network, widths_of(list(texts)), shape, recipe.classes)

    def check(line: Line, frames: int) -> Line:
        needed = frames_needed(labels_of(texts[line], recipe))
        if not needed:
            return line.failing(EMPTY_TEXT)
        problem = f"has a text too long for its image ({needed} frames needed, {frames} made)"
        return line.failing(problem) if needed > frames else line

    return list(map(check, texts, frames))


def labels_of(text: str, recipe: Recipe) -> np.ndarray:
    return np.array(recipe.codec.encode(text), np.int32)


def announce(
    lines: Mapping[Line, str], held_out: Sequence[Line], recipe: Recipe, *, verbose: bool
) -> None:
    def count(texts: Mapping[Line, str]) -> collections.Counter[str]:
        return collections.Counter(x for text in texts.values() for x in recipe.codec.split(text))

    alphabet = count(lines)
    note(
        f"Training on {len(lines)} lines with {len(alphabet)} different characters "
        f"({recipe.text.normalization}), and validating on {len(held_out)} lines."
    )
    if recipe.image.dewarp and not all(line.has_baseline for line in lines):
        note("Line images are levelled along their ink. --no-dewarp leaves them as they are.")
    if verbose:
        note("\n".join(f"{times:9}  {describe(entry)}" for entry, times in alphabet.most_common()))
    if unseen := sorted(set(count(as_displayed(held_out, recipe.text))) - set(alphabet)):
        note(f"Only in the validation lines: {some(map(describe, unseen), 50)}")
