"""`jt.ocr.score`: a report on readings from anywhere."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

from jaxtrain._base import InputError, InputTypeError
from jaxtrain.ocr._input._line import Line, Skipped, only_skipped, usable
from jaxtrain.ocr._input._transcriptions import GT_SUFFIX, with_texts
from jaxtrain.ocr._options import LineOptions
from jaxtrain.ocr._predictions import Prediction, reading_of
from jaxtrain.ocr._report import Report, make_report
from jaxtrain.ocr._text import TextSettings, usual_form


def score(
    truths: Iterable[str | None],
    texts: Iterable[str | Prediction],
    *,
    normalization: str | None = None,
    normalize_whitespace: bool = True,
) -> Report:
    """Score readings against their transcriptions, counting as `Recognizer.test` does.

    As there, a line is skipped if it has no transcription or could not be read.

    Args:
        truths: Each line's transcription, or None. NaN, as in a frame's empty cell, is None.
        texts: What was read in each line, in logical order: a text or a `Prediction`.
        normalization: The Unicode form to count in. By default, that of most of `truths`, as a
            model that was trained on them would have it.
        normalize_whitespace: Make each run of whitespace one space, and drop it at the ends.

    Examples:
        >>> report = jt.ocr.score(["one line", "and  more"], ["one lime", "and more"])
        >>> report["errors"], report["chars"], report["wer"]
        (1, 16, 0.25)
    """
    options = LineOptions(normalization=normalization, normalize_whitespace=normalize_whitespace)
    truths, texts = _listed("truths", truths, str | None), _listed("texts", texts, str | Prediction)
    if len(truths) != len(texts):
        raise InputError(f"Give a text for each of the {len(truths)} truths; got {len(texts)}.")
    read = [
        text if isinstance(text, Prediction) else Prediction(f"line {number}", text)
        for number, text in enumerate(texts, start=1)
    ]
    lines = with_texts(list(map(_line_of, read, truths)), GT_SUFFIX)
    scored = usable(lines, "scored")
    settings = options.applied_to(TextSettings(usual_form([x.text or "" for x in scored])))
    readings = [
        reading_of(line, settings.clean(prediction.text), settings)
        for line, prediction in zip(lines, read, strict=True)
        if not isinstance(line, Skipped)
    ]
    return make_report(readings, only_skipped(lines), lambda indices: [None] * len(indices))


def _line_of(prediction: Prediction, truth: str | None) -> Line:
    line = Line(prediction.name, text=truth)
    return line.failing(prediction.problem) if prediction.problem else line


def _listed(name: str, items: Any, kind: Any) -> list[Any]:
    # A dict or a frame would give its keys, and a set has no order.
    is_unfit = isinstance(items, str | Mapping | Set) or getattr(items, "ndim", 1) != 1
    if is_unfit or not isinstance(items, Iterable):
        raise InputTypeError(f"{name} must be a list with a text for each line; got {items!r:.60}.")
    items = [None if isinstance(x, float) and math.isnan(x) else x for x in items]
    for number, item in enumerate(items, start=1):
        if not isinstance(item, kind):
            raise InputTypeError(f"{name} must be texts, and number {number} is {item!r:.60}.")
    return items
