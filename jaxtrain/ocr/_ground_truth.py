"""Gathering the training and validation lines, and telling the user what they hold."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain._base import LOG, InputError, note, some
from jaxtrain.data import checksum
from jaxtrain.layers import frames_needed
from jaxtrain.ocr import _ctc
from jaxtrain.ocr._batches import known_labels, ladder_width
from jaxtrain.ocr._design import Design
from jaxtrain.ocr._input._cache import with_pixels
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._line import (
    EMPTY_TEXT,
    Line,
    Prepared,
    Skipped,
    check_most_usable,
    is_untranscribed,
    only_skipped,
    usable,
    without_skipped,
)
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._input._transcriptions import with_texts
from jaxtrain.ocr._input._uncorrected import is_uncorrected, without_uncorrected
from jaxtrain.ocr._objective import decoded, has_own, loss_of
from jaxtrain.ocr._options import BatchOptions, OcrOptions
from jaxtrain.ocr._recipe import Recipe
from jaxtrain.ocr._splits import Parts, Splitter, in_parts
from jaxtrain.ocr._text import TextSettings, describe

Gathering = OcrOptions | BatchOptions


def gather(
    inputs: Any, valid: Any, design: Design, options: OcrOptions, splitter: Splitter
) -> tuple[dict[Prepared, str], list[Prepared], Recipe]:
    """Return the training lines with their displayed texts, the validation lines and the recipe.

    An ensemble that was given no validation lines gets none here, since its members have folds.
    """
    found, named = find_parts(inputs, valid, options)
    image, has_folds = design.image_settings(found), options.ensemble > 1
    lines, held_out, others = prepare_parts(
        found, named, image, options, splitter, holds_out=not has_folds, has_folds=has_folds
    )
    if any(map(is_uncorrected, held_out or lines)) and not options.allow_uncorrected:
        raise InputError(
            f"The lines to validate on, such as {(held_out or lines)[0].name}, have only a model's "
            "reading. Correct some pages, name other lines (--valid), or pass --allow-uncorrected "
            "(allow_uncorrected=True)."
        )
    text = design.text_settings([line.text for line in lines])
    displayed = as_displayed(lines, text)
    checked = with_room(displayed, design.recipe(displayed, image, text), shard=options.shard)
    usable([*others, *checked], "training")
    check_most_usable(checked, "training")
    displayed = {line: displayed[line] for line in without_skipped(checked)}
    # Again, so that a skipped line leaves no character in the codec.
    return displayed, held_out, design.recipe(displayed, image, text)


def find_parts(
    inputs: Any, valid: Any, options: Gathering, transcriptions: str = "required"
) -> tuple[list[Line], list[Line] | None]:
    """Return the lines that were named for training, and any for validation. No image is opened.

    `transcriptions` is that argument of `lines`.
    """
    notation = options.gt_suffix, options.encoding

    def find(given: Any) -> list[Line]:
        lines = find_lines(given, *notation)
        if transcriptions == "ignored":
            return [line.with_(text=None) for line in lines]
        return with_texts(lines, *notation)

    found, named = find(inputs), [] if valid is None else find(valid)
    found, named = options.chosen(found, among=named), options.chosen(named, among=found)
    if transcriptions != "required":
        found, named = _text_is_optional(found, options), _text_is_optional(named, options)
    elif not options.allow_uncorrected:
        found, named = without_uncorrected(found), without_uncorrected(named)
    if not options.fixed_splits:
        return found, None if valid is None else named
    unmarked = [line for line in found if line.part is None]
    if found and not unmarked:
        raise InputError(
            f"All lines, such as {found[0].name}, are marked for validation or testing. "
            "To train on them, pass --no-fixed-splits (fixed_splits=False)."
        )
    if len(unmarked) < len(found):
        marked = len(found) - len(unmarked)
        note(f"{marked} lines are marked for validation or testing.", options.progress)
    if valid is None:
        return unmarked, [line for line in found if line.part == "validation"] or None
    return unmarked, in_parts(named, "validation", None)


def _text_is_optional(lines: Sequence[Line], options: Gathering) -> list[Line]:
    """A line that nobody has transcribed is then no problem. A model's reading is no text."""

    def taken(line: Line) -> Line:
        if is_untranscribed(line):
            return line.as_found().with_(text=None)
        if is_uncorrected(line) and not options.allow_uncorrected:
            return line.with_(text=None)
        return line

    return list(map(taken, lines))


def prepare_parts(
    found: list[Line],
    named: list[Line] | None,
    image: ImageSettings,
    options: Gathering,
    splitter: Splitter,
    *,
    holds_out: bool,
    has_folds: bool = False,
) -> tuple[list[Prepared], list[Prepared], Sequence[Line]]:
    """Prepare what `find_parts` gave, and share it out.

    Args:
        holds_out: Without `named` lines, a share of those that were `found` is to validate.
        has_folds: An ensemble's folds can validate, if the `named` lines can't.

    Returns:
        The lines to train on, those to validate on, and the others of `found`. Those are skipped
        or are its held-out share, and belong in the account of the skipped ones.
    """
    tried = with_pixels(found, image, "training", options.cache)
    check_most_usable(tried, "training")
    lines, failed = without_skipped(tried), only_skipped(tried)
    if named is not None:
        valid = usable(with_pixels(named, image, "validation", options.cache), "validation")
        return *_beside_named(lines, valid, options, splitter, has_folds), failed
    if not holds_out:
        return lines, [], failed
    lines, held_out = splitter.split(lines)
    if not held_out:
        raise splitter.why_not_split(lines)
    _name_pages(held_out, lines, options.progress)
    return lines, held_out, [*failed, *held_out]


def _beside_named(
    lines: list[Prepared],
    named: list[Prepared],
    options: Gathering,
    splitter: Splitter,
    has_folds: bool,
) -> Parts:
    """Return the lines to train and validate on, given that `named` may be among `lines`."""
    kept, held_out = splitter.apart(lines, named)
    if len(kept) < len(lines):
        count = len(lines) - len(kept)
        note(f"Left {count} lines out of training, as they are to validate.", options.progress)
    if held_out:
        return kept, held_out
    instead = "each member validates on its fold"
    if not has_folds:
        kept, held_out = splitter.split(lines)
        instead = f"{len(held_out)} of them are held out"
        if not held_out:
            instead = "there is no validation, and the loss chooses the best epoch"
    LOG.warning(
        "The validation lines are the training lines, so %s. To train and validate on all of "
        "them, pass --allow-learnt (allow_learnt=True).",
        instead,
    )
    _name_pages(held_out, kept, options.progress)
    return kept, held_out


def _name_pages(held_out: Sequence[Line], kept: Sequence[Line], enabled: bool) -> None:
    files = dict.fromkeys(line.entry.file for line in held_out if line.entry)
    if files:
        is_shared = any(line.entry and line.entry.file in files for line in kept)
        what = "some lines of " if is_shared else ""
        note(f"Held out {what}{some(map(str, files), 20)}.", enabled)


def fingerprint(lines: Sequence[Prepared], recipe: Recipe) -> dict[str, Any]:
    """Scores on other lines could not be compared with the best so far, so a resume checks this."""
    texts = "\n".join(recipe.text.clean(line.text) for line in lines).encode(errors="replace")
    return {
        "lines": len(lines),
        "checksum": checksum([bytearray(texts), [x.pixels for x in lines]]),
    }


def as_kraken_cuts(
    lines: Iterable[Prepared], image: ImageSettings, cache: Any
) -> dict[Prepared, Any]:
    """Return the pixels that kraken would make of each band, so that a model can learn both."""
    bands = [line for line in lines if image.band and line.region and line.has_baseline]
    if not bands:
        return {}
    bare = [line.as_found() for line in bands]
    again = with_pixels(bare, dataclasses.replace(image, band=False), "training", cache)
    pairs = zip(bands, again, strict=True)
    return {old: new.pixels for old, new in pairs if isinstance(new, Prepared)}


def as_displayed(lines: Iterable[Prepared], settings: TextSettings) -> dict[Prepared, str]:
    """Return the text that a network learns for each line."""
    return {line: settings.for_line(line).to_display(line.text) for line in lines}


def with_room(
    texts: Mapping[Prepared, str], recipe: Recipe, *, shard: bool
) -> list[Prepared | Skipped]:
    """Try the network, and fail the lines whose text doesn't fit the frames that CTC gets of them.

    A network with both its own loss and its own decoding has room for any text.
    """
    build = recipe.trial(shard=shard)
    widths = np.array([line.pixels.shape[1] for line in texts], np.int32)
    shape = recipe.image.height, recipe.image.channels
    own = [has_own(recipe.network_class, method) for method in ("loss", "decode")]
    frames = np.full(len(widths), np.inf)
    if not all(own):
        frames = _ctc.frames_given(build, widths, shape, recipe.classes)
    if any(own):
        jax.eval_shape(lambda: _try_methods(build(), shape, int(widths.max())))

    def check(line: Prepared, frames: int) -> Prepared | Skipped:
        needed = frames_needed(known_labels(texts[line], recipe.codec))
        if not needed:
            return line.failing(EMPTY_TEXT)
        problem = f"has a text too long for its image ({needed} frames needed, {frames} made)"
        return line.failing(problem) if needed > frames else line

    return list(map(check, texts, frames))


def _try_methods(net: Any, shape: tuple[int, int], width: int) -> None:
    """Raise before training, and not at its first validation, for results of a wrong shape."""
    net.eval()
    images, widths = jnp.zeros((3, shape[0], ladder_width(width), shape[1])), jnp.full(3, width)
    loss_of(net, images, widths, jnp.ones((3, 2), int))
    decoded(net, images, widths)


def announce(
    lines: Mapping[Prepared, str], held_out: Sequence[Prepared], recipe: Recipe, *, verbose: bool
) -> None:
    def count(texts: Mapping[Prepared, str]) -> collections.Counter[str]:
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
